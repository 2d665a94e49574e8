"""Simulate confidence-interval coverage and test size for each family and covariance type, with fixed seeds.

    python benchmarks/calibration.py [replicates]

Each data set has 600 rows and the model y ~ x + z, where the slope of x is 0.3 and that of z is 0. The
table shows how often the 95% interval of x covers 0.3, and how often the 5% test of z rejects.
"""

import sys

import numpy as np
import pandas as pd
from scipy import signal, special

import linfer as lf

ROW_COUNT, SLOPE = 600, 0.3
COPULA_DRAW_COUNT = 40  # draws per row, among which the copula selects one by rank
MIN_COVERAGE, MAX_COVERAGE, MIN_SIZE, MAX_SIZE = 93, 97, 3, 7  # percent; cells outside these limits are printed in bold
FAMILIES = {  # name: (family, function that samples the response at the linear predictor eta)
    "Gaussian": (lf.Gaussian(), lambda rng, eta: rng.normal(eta)),
    "Binomial": (lf.Binomial(), lambda rng, eta: rng.binomial(1, special.expit(eta))),
    "Poisson": (lf.Poisson(), lambda rng, eta: rng.poisson(np.exp(eta))),
    "Gamma": (lf.Gamma("log"), lambda rng, eta: rng.gamma(3, np.exp(eta) / 3)),
    "InverseGaussian": (lf.InverseGaussian("log"), lambda rng, eta: rng.wald(np.exp(eta), 8)),
    "Geometric": (lf.Geometric(), lambda rng, eta: rng.geometric(1 / (1 + np.exp(eta))) - 1),
    "QuasiPoisson": (lf.QuasiPoisson(), lambda rng, eta: rng.negative_binomial(np.exp(eta), 0.5)),
    "QuasiBinomial": (
        lf.QuasiBinomial(),
        lambda rng, eta: rng.binomial(8, rng.beta(5 * special.expit(eta), 5 * special.expit(-eta))) / 8,
    ),
    "NegativeBinomial": (lf.NegativeBinomial(), lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(eta) / 2))),
    "Tweedie": (lf.Tweedie(1.5), lambda rng, eta: rng.gamma(rng.poisson(2 * np.exp(eta / 2)), np.exp(eta / 2) / 2)),
    "Beta": (lf.Beta(), lambda rng, eta: rng.beta(8 * special.expit(eta), 8 * special.expit(-eta))),
}
COVARIANCES = {
    **{covariance_name: {"cov_type": covariance_name} for covariance_name in ("nonrobust", "HC0", "HC1", "HC2", "HC3")},
    "cluster": {"cov_type": "cluster", "cov_kwds": {"groups": "firm"}},
    "two-way": {"cov_type": "cluster", "cov_kwds": {"groups": ["firm", "year"]}},
    "HAC": {"cov_type": "HAC", "cov_kwds": {"maxlags": 6}},
}


def draw_noise(rng, covariance_name, data):
    """Return standard normal values with the dependence structure that ``covariance_name`` accounts for."""
    independent = rng.normal(size=ROW_COUNT)
    if covariance_name == "HAC":
        return signal.lfilter([np.sqrt(1 - 0.4**2)], [1, -0.4], independent)
    cluster_effects = [
        rng.normal(size=100)[data[name]]
        for name in {"cluster": ["firm"], "two-way": ["firm", "year"]}.get(covariance_name, [])
    ]
    return (independent + 0.7 * sum(cluster_effects)) / np.sqrt(1 + 0.49 * len(cluster_effects))


def run_replicate(name, covariance_name, rng):
    """Return whether the interval covers and the test rejects in one replicate. Dependence uses a Gaussian copula."""
    family, draw_response = FAMILIES[name]
    data = pd.DataFrame({"firm": np.arange(ROW_COUNT) // 6, "year": rng.integers(100, size=ROW_COUNT)})
    data["x"], data["z"] = draw_noise(rng, covariance_name, data), draw_noise(rng, covariance_name, data)
    eta = 0.2 + SLOPE * data.x.to_numpy()
    if covariance_name in ("cluster", "two-way", "HAC"):  # selection by rank preserves each row's marginal distribution
        ranks = (COPULA_DRAW_COUNT * special.ndtr(draw_noise(rng, covariance_name, data))).astype(int)
        data["y"] = np.sort(draw_response(rng, np.tile(eta, (COPULA_DRAW_COUNT, 1))), axis=0)[
            ranks, np.arange(ROW_COUNT)
        ]
    else:
        data["y"] = draw_response(rng, eta)
    if name == "Gaussian" and covariance_name.startswith("HC"):
        data["y"] = eta + (data.y - eta) * np.sqrt(1 + data.x**2 + data.z**2)
    fit = lf.glm("y ~ x + z", data, family).fit(**COVARIANCES[covariance_name])
    low, high = fit.conf_int().loc["x"]
    return low < SLOPE < high, fit.pvalues["z"] < 0.05


if __name__ == "__main__":
    replicate_count = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    print(f"| Family | {' | '.join(COVARIANCES)} |\n|:--|{'--:|' * len(COVARIANCES)}")
    for i, name in enumerate(FAMILIES):
        cells = []
        for j, covariance_name in enumerate(COVARIANCES):
            rng = np.random.default_rng([i, j])
            coverage, rejection_rate = 100 * np.mean(
                [run_replicate(name, covariance_name, rng) for _ in range(replicate_count)], axis=0
            )
            cell = f"{coverage:.1f} / {rejection_rate:.1f}"
            is_calibrated = MIN_COVERAGE <= coverage <= MAX_COVERAGE and MIN_SIZE <= rejection_rate <= MAX_SIZE
            cells.append(cell if is_calibrated else f"**{cell}**")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

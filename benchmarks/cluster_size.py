"""Simulate the size of 5% tests with few clusters, and the coverage of intervals with weak instruments.

python benchmarks/cluster_size.py [data set count]
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd

import linfer as lf

PERIOD_COUNT, MEAN_CLUSTER_ROWS = 8, 40
FORMULAS = {
    "Regressor varies within clusters": ("y ~ x", "gaussian"),
    "Treatment by cluster, unequal sizes": ("y ~ treated", "gaussian"),
    "Difference in differences, AR(1) errors": ("y ~ policy | cluster + period", "gaussian"),
    "Poisson difference in differences": ("count ~ policy | cluster + period", "poisson"),
    "Logit, treatment by cluster": ("I(y > 0) ~ treated", "binomial"),
}


def simulate_clusters(cluster_count, rng):
    """Return clusters whose sizes vary threefold, with autocorrelated shocks. Half are treated, to no effect."""
    sizes = (MEAN_CLUSTER_ROWS * rng.uniform(0.5, 1.5, cluster_count)).astype(int)
    cluster = np.repeat(np.arange(cluster_count), sizes)
    period = np.arange(len(cluster)) % PERIOD_COUNT
    correlation = 0.8 ** np.abs(np.subtract.outer(*[np.arange(PERIOD_COUNT)] * 2))
    shocks, x = rng.multivariate_normal(np.zeros(PERIOD_COUNT), correlation, (2, cluster_count))[:, cluster, period]
    data = pd.DataFrame({"cluster": cluster, "period": period, "treated": cluster % 2, "x": x})
    data["policy"] = data.treated * (period >= PERIOD_COUNT // 2)
    return data.assign(y=0.7 * shocks + rng.normal(size=len(data)), count=rng.poisson(np.exp(1 + 0.4 * shocks)))


def reject_null(formula, family, cluster_count, seed):
    """Return whether the usual formula, the default and the wild bootstrap reject."""
    model = lf.glm(formula, simulate_clusters(cluster_count, np.random.default_rng(seed)), family)
    warnings.simplefilter("ignore", lf.LinferWarning)
    usual, default = model.fit(cov_type="cluster", cluster="cluster"), model.fit(cluster="cluster")
    pvalues = usual.pvalues, default.pvalues, default.wild_bootstrap(reps=399, seed=seed)["pvalue"]
    return [values.iloc[-1] <= 0.05 for values in pvalues]


def cover_effect(strength, seed):
    """Return whether the Wald interval and the Anderson-Rubin set cover, with three instruments."""
    instruments, errors, noise = np.split(np.random.default_rng(seed).normal(size=(5, 200)), [3, 4])
    data = pd.DataFrame(instruments.T, columns=["z1", "z2", "z3"])
    data["d"] = strength * instruments.sum(axis=0) + errors[0]
    warnings.simplefilter("ignore", lf.LinferWarning)
    fit = lf.ols("y ~ [d ~ z1 + z2 + z3]", data.assign(y=data.d + errors[0] + 0.4 * noise[0])).fit()
    intervals = fit.conf_int().loc[["d"]].to_numpy(), fit.anderson_rubin_interval().to_numpy()
    return [((bounds[:, 0] <= 1) & (bounds[:, 1] >= 1)).any() for bounds in intervals]


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 2000)
    with ProcessPoolExecutor() as pool:

        def format_rates(function):
            rates = 100 * np.mean(list(pool.map(function, seeds, chunksize=50)), axis=0)
            return " / ".join(f"{rate:.1f}" for rate in rates)

        for name, model in FORMULAS.items():
            cells = [format_rates(partial(reject_null, *model, count)) for count in (6, 12, 30, 60)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        for strength in (0.02, 0.1, 0.5):
            print(f"| Instruments of strength {strength} | {format_rates(partial(cover_effect, strength))} |")

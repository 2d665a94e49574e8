"""Measure the default smooth's accuracy on known functions, in every family.

    python benchmarks/smooth_accuracy.py [replicates] [family ...]

Each data set has 400 rows and the model y ~ s(x) + s(z), where z has no effect. The first table gives the percentage
of rows whose 95% band covers the true linear predictor, and how often the 5% test of s(z) rejects. The second gives the
mean squared error on new data when the rows are dependent, for the default basis relative to k=10.
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from hard_cases import RESPONSES
from scipy import signal

import linfer as lf

ROW_COUNT = 400
TRUE_FUNCTIONS = {
    "flat": lambda x: 0 * x,
    "smooth": lambda x: np.sin(np.pi * x) + 0.5 * x - 0.5,
    "wiggly": lambda x: np.sin(12 * np.pi * x),
    "spiky": lambda x: 2 * np.exp(-(((x - 0.4) / 0.03) ** 2)) + x - 0.5,
}
FAMILIES = [
    "Gaussian",
    "Logit",
    "Poisson",
    "QuasiPoisson",
    "Negative binomial",
    "Gamma",
    "Inverse Gaussian",
    "Tweedie",
    "Beta",
]


def draw_clustered(rng, cluster_count, deviation):
    """Return x, which is constant within clusters, and errors that share a cluster effect."""
    clusters = rng.integers(cluster_count, size=ROW_COUNT)
    return rng.random(cluster_count)[clusters], deviation * rng.normal(size=cluster_count)[clusters] + rng.normal(
        size=ROW_COUNT
    )


def draw_autocorrelated(rng, correlation):
    """Return evenly spaced times, and AR(1) errors of unit variance."""
    errors = signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=2 * ROW_COUNT))
    return np.linspace(0, 1, ROW_COUNT), errors[ROW_COUNT:]


DEPENDENT_DESIGNS = {
    "40 clusters, ICC 0.2": partial(draw_clustered, cluster_count=40, deviation=0.5),
    "40 clusters, ICC 0.5": partial(draw_clustered, cluster_count=40, deviation=1),
    "100 clusters, ICC 0.5": partial(draw_clustered, cluster_count=100, deviation=1),
    **{f"AR(1), {value}": partial(draw_autocorrelated, correlation=value) for value in (0.3, 0.6, 0.9)},
}


def simulate_independent(replicate_count, family_name, truth):
    """Return the band's coverage and the test's size, in percent."""
    warnings.simplefilter("ignore", lf.LinferWarning)
    (family, draw_response), rng, scores = RESPONSES[family_name], np.random.default_rng(0), []
    family = lf.Tweedie() if family_name == "Tweedie" else family
    for _ in range(replicate_count):
        data = pd.DataFrame({"x": rng.random(ROW_COUNT), "z": rng.random(ROW_COUNT)})
        eta = 0.5 + TRUE_FUNCTIONS[truth](data.x) * (2 if family_name == "Gaussian" else 1)
        fit = lf.glm("y ~ s(x) + s(z)", data.assign(y=draw_response(rng, eta)), family).fit()
        band = fit.get_prediction(which="link").conf_int()
        scores.append([eta.between(band[0], band[1]).mean(), lf.anova(fit).loc["s(z)", "pvalue"] < 0.05])
    return 100 * np.mean(scores, axis=0)


def simulate_dependent(replicate_count, design):
    """Return the ratio of the default's mean squared error on a new data set to that of k=10."""
    warnings.simplefilter("ignore", lf.LinferWarning)
    rng, errors = np.random.default_rng(0), []
    for _ in range(replicate_count):
        draws = [DEPENDENT_DESIGNS[design](rng) for _ in range(2)]
        train, test = (pd.DataFrame({"x": x, "y": np.sin(2 * np.pi * x) + noise}) for x, noise in draws)
        fits = [lf.ols(f"y ~ s(x{option})", train).fit() for option in ("", ", k=10")]
        errors.append([np.mean((fit.predict(test) - test.y) ** 2) for fit in fits])
    return np.divide(*np.mean(errors, axis=0))


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 400
    print("| Family |", *(f"{name} |" for name in TRUE_FUNCTIONS))
    with ProcessPoolExecutor() as executor:
        for name in sys.argv[2:] or FAMILIES:
            cells = executor.map(partial(simulate_independent, count, name), TRUE_FUNCTIONS)
            print(f"| {name} |", *(f"{coverage:.1f} / {size:.1f} |" for coverage, size in cells), flush=True)
        ratios = executor.map(partial(simulate_dependent, count), DEPENDENT_DESIGNS)
        for design, ratio in zip(DEPENDENT_DESIGNS, ratios, strict=True):
            print(f"| {design} | {ratio:.3f} |")

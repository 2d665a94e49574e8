"""Coverage of the default 95% intervals of mixed models with few groups.

    python benchmarks/mixed_coverage.py [replicates]

``arm`` varies between the groups and has no effect, and ``x`` varies within them. Group sizes are unequal.
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import linfer as lf

SLOPE = 0.5
DEVIATIONS = (0.0, 0.4, 1.0)  # of the intercepts; the slopes have half of it
RESPONSES = {
    "gaussian": lambda rng, eta: rng.normal(eta),
    "poisson": lambda rng, eta: rng.poisson(np.exp(1 + eta)),
    "binomial": lambda rng, eta: rng.binomial(1, expit(eta)),
}
DESIGNS = [  # the family, the random term, the number of groups and their mean size
    ("gaussian", "(1 | g)", 6, 8),
    ("gaussian", "(1 | g)", 20, 8),
    ("gaussian", "(x | g)", 6, 12),
    ("gaussian", "(x | g)", 20, 12),
    ("poisson", "(1 | g)", 6, 8),
    ("poisson", "(1 | g)", 20, 8),
    ("poisson", "(x | g)", 6, 12),
    ("binomial", "(1 | g)", 6, 30),
    ("binomial", "(1 | g)", 50, 4),
]


def simulate_coverage(replicate_count, design, deviation):
    """Return the percentage of intervals that cover the coefficients of ``arm`` and of ``x``."""
    warnings.simplefilter("ignore", lf.LinferWarning)
    (family, term, group_count, mean_size), rng, covered = design, np.random.default_rng(0), []
    for _ in range(replicate_count):
        g = np.repeat(np.arange(group_count), rng.integers(2, 2 * mean_size - 1, group_count))
        x, (intercepts, slopes) = rng.normal(size=len(g)), deviation * rng.normal(size=(2, group_count))
        eta = intercepts[g] + (SLOPE + ("x" in term) * slopes[g] / 2) * x
        data = pd.DataFrame({"y": RESPONSES[family](rng, eta), "x": x, "g": g, "arm": g % 2})
        intervals = lf.glm(f"y ~ arm + x + {term}", data, family).fit().conf_int().to_numpy()[1:]
        covered.append(~((intervals[:, 0] > [0, SLOPE]) | (intervals[:, 1] < [0, SLOPE])))
    return 100 * np.mean(covered, axis=0)


if __name__ == "__main__":
    simulate = partial(simulate_coverage, int(sys.argv[1]) if sys.argv[1:] else 1000)
    with ProcessPoolExecutor() as executor:
        for design in DESIGNS:
            cells = executor.map(simulate, [design] * len(DEVIATIONS), DEVIATIONS)
            print("|", *(f"{item} |" for item in design), *(f"{a:.1f} / {b:.1f} |" for a, b in cells), flush=True)

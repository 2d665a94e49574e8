"""How often the 95% intervals of debiased() cover, with more columns than rows.

    python benchmarks/debiasing.py [replicates]

Columns are normal, with equal or AR(1) correlations. The nonzero coefficients are neighbours.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from scipy.special import expit

import linfer as lf

SETTINGS = [  # family, rows, columns, correlation structure, correlation, nonzero coefficients
    ("gaussian", 200, 400, "equal", 0.4, [1, -1] * 3),
    ("gaussian", 200, 400, "equal", 0.5, [0.25] * 10),
    ("gaussian", 100, 200, "equal", 0.8, [1] * 5),
    ("gaussian", 100, 300, "equal", 0.9, [1] * 3),
    ("gaussian", 100, 200, "AR(1)", 0.9, [0.5] * 5),
    ("poisson", 200, 300, "equal", 0.4, [0.5, -0.5] * 2),
    ("binomial", 300, 400, "equal", 0.6, [0.7] * 4),
]
DRAWS = {
    "gaussian": lambda rng, eta: rng.normal(eta),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "binomial": lambda rng, eta: rng.binomial(1, expit(eta)),
}


def simulate_setting(setting, replicate_count):
    """Return a setting's row of the table."""
    family, row_count, column_count, structure, correlation, nonzero = setting
    lags = np.abs(np.subtract.outer(range(column_count), range(column_count)))
    root = np.linalg.cholesky(correlation ** (lags if structure == "AR(1)" else lags > 0))
    truth, rng, covered = np.pad(nonzero, (0, column_count - len(nonzero))), np.random.default_rng(0), []
    for _ in range(replicate_count):
        X = rng.normal(size=(row_count, column_count)) @ root.T
        with lf.settings(threads=1):
            fit = lf.GLM(DRAWS[family](rng, X @ truth), lf.add_constant(X), family).fit(penalty=lf.Lasso(0.1))
            lower, upper = fit.debiased().conf_int().to_numpy()[1:].T
        covered.append((lower < truth) & (truth < upper))
    rates = [f"{100 * part.mean():.1f}" for part in np.split(np.array(covered), [len(nonzero)], axis=1)]
    cells = [family, row_count, column_count, f"{structure} {correlation}", f"{len(nonzero)} of {nonzero[0]}", *rates]
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    print("| Family | Rows | Columns | Correlation | Nonzero | Nonzero covered, % | Zero covered, % |")
    print("|:--|" + "--:|" * 6)
    replicate_count = int(sys.argv[1]) if len(sys.argv) > 1 else 60
    with ProcessPoolExecutor() as pool:
        for row in pool.map(partial(simulate_setting, replicate_count=replicate_count), SETTINGS):
            print(row, flush=True)

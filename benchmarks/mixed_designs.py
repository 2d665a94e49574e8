"""Fit seeded mixed models that are unbalanced, near-singular or badly scaled, and compare likelihoods with R's.

    python benchmarks/mixed_designs.py [count] [first seed]

Gaussian models are compared with lme4 and glmmTMB, and the others with glmmTMB at Laplace's approximation. R fits the
designs both as they are and before the units of x were changed, and its best likelihood counts. Needs Rscript.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import linfer as lf

TOLERANCE = 1e-3  # of the log-likelihood
RANDOM_TERMS = [
    "(1 | g)",
    "(x | g)",
    "(1 | g) + (0 + z | g)",
    "(x + z | g)",
    "(1 | g) + (1 | h)",
    "(1 | g) + (1 | g:h)",
    "(x | g) + (z | h)",
]
FAMILIES = {  # by name: linfer's family, glmmTMB's, and a sampler
    "reml": (lf.Gaussian(), "gaussian", lambda rng, eta: eta + rng.normal(size=len(eta))),
    "ml": (lf.Gaussian(), "gaussian", lambda rng, eta: eta + rng.normal(size=len(eta))),
    "binomial": (lf.Binomial(), "binomial", lambda rng, eta: 1 * (rng.random(len(eta)) < expit(eta))),
    "cloglog": (
        lf.Binomial("cloglog"),
        "binomial('cloglog')",
        lambda rng, eta: 1 * (rng.exponential(size=len(eta)) < np.exp(eta / 2)),
    ),
    "poisson": (lf.Poisson(), "poisson", lambda rng, eta: rng.poisson(np.exp(0.5 + eta / 2))),
    "negbin": (
        lf.NegativeBinomial(),
        "nbinom2",
        lambda rng, eta: rng.poisson(np.exp(1 + eta / 2) * rng.gamma(5, 0.2, len(eta))),
    ),
    "gamma": (lf.Gamma("log"), "Gamma('log')", lambda rng, eta: rng.gamma(3, np.exp(eta / 2))),
    "beta": (
        lf.Beta(),
        "beta_family",
        lambda rng, eta: rng.beta(20 * expit(eta / 3), 20 * expit(-eta / 3)).clip(1e-6, 1 - 1e-6),
    ),
}
R_SCRIPT = """
suppressMessages({{library(lme4); library(glmmTMB)}})
cases <- read.csv("{directory}/cases.csv")
get_likelihood <- function(fit) tryCatch(suppressMessages(suppressWarnings(
  if (inherits(fit, "glmmTMB")) -fit$fit$objective else as.numeric(logLik(fit)))), error = function(e) NA)
values <- parallel::mclapply(seq_len(nrow(cases)), mc.cores = 2, function(i) {{
  d <- read.csv(sprintf("{directory}/%d.csv", cases$seed[i]))
  f <- as.formula(cases$formula[i]); reml <- cases$name[i] == "reml"
  standard <- transform(d, x = standard_x); family <- eval(parse(text = cases$family[i]))
  shift <- if (reml) -log(sd(d$x) / sd(d$standard_x)) else 0
  best <- get_likelihood(glmmTMB(f, standard, family, REML = reml)) + shift
  if (cases$family[i] == "gaussian")
    best <- c(best, get_likelihood(lmer(f, d, REML = reml)), get_likelihood(lmer(f, standard, REML = reml)) + shift)
  suppressWarnings(max(best, na.rm = TRUE))
}})
writeLines(sprintf("%.8f", unlist(values)))
"""


def make_design(seed):
    """Return a frame, a formula and the name of a family."""
    rng = np.random.default_rng(seed)
    name = rng.choice(list(FAMILIES), p=[0.35, 0.2, 0.1, 0.05, 0.1, 0.1, 0.05, 0.05])
    terms, group_count = rng.choice(RANDOM_TERMS), int(rng.choice([4, 6, 12, 30, 80]))
    sizes = 1 + rng.geometric(1 / rng.choice([4, 10, 25]), group_count) - (rng.random(group_count) < 0.2)
    sizes[0] += 25
    g = np.repeat(np.arange(group_count), sizes)
    h, (x, z) = rng.integers(rng.choice([3, 5, 15]), size=len(g)), rng.normal(size=(2, len(g)))
    x += rng.choice([0, 2]) * rng.normal(size=group_count)[g]
    deviations = rng.choice([0, 0.1, 0.5, 1.5, 30 if name in ("reml", "ml") else 1], 5) * [1, 0.4, 0.4, 1, 1]
    correlation, draws = rng.choice([0, 0.7, -0.99, 1]), rng.normal(size=(5, group_count * 15))
    slopes = correlation * draws[0] + np.sqrt(1 - correlation**2) * draws[1]
    eta = 0.4 * x + deviations[0] * draws[0, g] + deviations[1] * slopes[g] * x * ("x" in terms)
    eta += deviations[2] * draws[2, g] * z * ("z | g" in terms) + deviations[3] * draws[3, h] * ("| h" in terms)
    eta += deviations[4] * draws[4, 15 * g + h] * ("g:h" in terms)
    origin, unit = [(0, 1), (0, 1e4), (2000, 1), (1e-2, 1e-5)][rng.integers(4)]
    y = FAMILIES[name][2](rng, eta)
    frame = pd.DataFrame({"y": y, "x": origin + unit * x, "standard_x": x, "z": z, "g": [f"g{i}" for i in g]})
    return frame.assign(h=[f"h{i}" for i in h]), f"y ~ x + z + {terms}", str(name)


def fit_design(frame, formula, name):
    family = FAMILIES[name][0]
    options = {"reml": name == "reml"} if isinstance(family, lf.Gaussian) else {"n_quadrature": 1}
    return lf.glm(formula, frame, family).fit(**options)


def compute_r_likelihoods(designs):
    """Return R's best log-likelihood of each of ``designs``, a dict by seed."""
    with tempfile.TemporaryDirectory() as directory:
        for seed, (frame, _, _) in designs.items():
            frame.to_csv(Path(directory, f"{seed}.csv"), index=False)
        cases = [(seed, formula, name, FAMILIES[name][1]) for seed, (_, formula, name) in designs.items()]
        pd.DataFrame(cases, columns=["seed", "formula", "name", "family"]).to_csv(Path(directory, "cases.csv"))
        (script := Path(directory, "run.R")).write_text(R_SCRIPT.format(directory=Path(directory).as_posix()))
        output = subprocess.run(["Rscript", script], capture_output=True, text=True, check=True).stdout
    return dict(zip(designs, map(float, output.split()), strict=True))


def compare_designs(designs, r_likelihoods):
    """Print each design that linfer refuses or fits worse than R, and the totals."""
    differences = []
    for seed, (frame, formula, name) in designs.items():
        try:
            differences.append(fit_design(frame, formula, name).llf - r_likelihoods[seed])
            if not differences[-1] > -TOLERANCE:
                print(f"{seed} {name} {formula}: {differences[-1]:.4f}")
        except lf.LinferError as error:
            print(f"{seed} {name} {formula}: {type(error).__name__}: {error}")
    differences = np.array(differences)
    worse, failed = (differences < -TOLERANCE).sum(), np.isinf(differences).sum()
    better = (differences > TOLERANCE).sum() - failed
    print(
        f"{len(differences)} of {len(designs)} fitted; {worse} worse than R, {better} better, {failed} where R failed"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", lf.LinferWarning)
    count, first_seed = (int(value) for value in [*sys.argv[1:], *["400", "0"][len(sys.argv) - 1 :]])
    seeded_designs = {seed: make_design(seed) for seed in range(first_seed, first_seed + count)}
    compare_designs(seeded_designs, compute_r_likelihoods(seeded_designs))

"""Check models with several linear predictors by simulation.

    python benchmarks/distribution_checks.py coverage [data set count]
    python benchmarks/distribution_checks.py optima [data set count]

The first gives the least and the greatest coverage of the 95% intervals in each part, on 500 rows. The second compares
the likelihoods of small, hard zero-inflated and hurdle fits with pscl's and glmmTMB's, and needs Rscript.
"""

import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import linfer as lf

ROW_COUNT, LIKELIHOOD_TOLERANCE = 500, 1e-3
MODELS = {
    "Zero-inflated Poisson": partial(lf.glm, "k ~ x", family="poisson", zero_inflation="~ z"),
    "Zero-inflated negative binomial": partial(lf.glm, "k ~ x", family="negative_binomial", zero_inflation="~ z"),
    "Negative binomial hurdle": partial(lf.glm, "k ~ x", family="negative_binomial", hurdle="~ z"),
    "Gamma hurdle": partial(lf.glm, "amount ~ x", family=lf.Gamma("log"), hurdle="~ z"),
    "Gaussian variance": partial(lf.glm, "y ~ x", dispersion="~ z"),
    "Gamma dispersion": partial(lf.glm, "size ~ x", family=lf.Gamma("log"), dispersion="~ z"),
    "Inverse Gaussian dispersion": partial(lf.glm, "size ~ x", family=lf.InverseGaussian("log"), dispersion="~ z"),
    "Tweedie dispersion": partial(lf.glm, "amount ~ x", family="tweedie", dispersion="~ z"),
    "Negative binomial theta": partial(lf.glm, "k ~ x", family="negative_binomial", dispersion="~ z"),
    "Beta precision": partial(lf.glm, "a ~ x", family="beta", dispersion="~ z"),
    "Ordinal": partial(lf.ordinal, "rating ~ x + z"),
    "Dirichlet": partial(lf.dirichlet, "a + b + c ~ x"),
    "Tobit": partial(lf.tobit, "clipped ~ x + z"),
}
R_SCRIPT = """
attempt <- function(fit) tryCatch(as.numeric(logLik(suppressWarnings(fit))), error = function(e) NA)
values <- parallel::mclapply(seq_len({count}) - 1, mc.cores = 2, function(seed) {{
  d <- read.csv(sprintf("{directory}/%d.csv", seed)); is_poisson <- seed %% 2 == 0; is_hurdle <- seed %% 5 == 0
  families <- list(poisson, glmmTMB::nbinom2)
  if (is_hurdle) families <- list(glmmTMB::truncated_poisson, glmmTMB::truncated_nbinom2)
  fit_pscl <- if (is_hurdle) pscl::hurdle else pscl::zeroinfl
  c(attempt(fit_pscl(k ~ x + z | x + z, d, dist = if (is_poisson) "poisson" else "negbin")),
    attempt(glmmTMB::glmmTMB(k ~ x + z, d, families[[2 - is_poisson]], ziformula = ~ x + z)))
}})
write.table(do.call(rbind, values), row.names = FALSE, col.names = FALSE, na = "nan")
"""


def make_pilot_data():
    """Return data whose fits serve as the true models."""
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, ROW_COUNT))
    mean, is_positive = np.exp(1.2 + x / 2), rng.random(ROW_COUNT) > expit(z - 0.7)
    shares, y = rng.standard_gamma([mean, np.full(ROW_COUNT, 3.0), 9 / mean]), rng.normal(x / 2, np.exp(z / 3))
    data = pd.DataFrame(dict(zip("abc", shares / shares.sum(axis=0), strict=True), x=x, z=z, y=y, clipped=y.clip(0)))
    data["size"], data["rating"] = rng.gamma(4, mean / 4), np.digitize(y, [-1, 0, 1])
    return data.assign(k=rng.poisson(data["size"]) * is_positive, amount=data["size"] * is_positive)


def simulate_coverage(count, name):
    """Return the table row of one model."""
    warnings.simplefilter("ignore", lf.LinferWarning)
    data = make_pilot_data()
    truth, covered = MODELS[name](data).fit(), []
    expected = np.ravel(truth.params, "F")
    for seed in range(count):
        bounds = MODELS[name](data.assign(**pd.DataFrame(truth.simulate(seed=seed)))).fit().conf_int()
        covered.append((bounds[0] <= expected) & (expected <= bounds[1]))
    rates = 100 * pd.DataFrame(covered).mean()
    is_first = ~rates.index.str.contains("[:|]") | rates.index.str.startswith("a:")
    cells = [
        f"{part.min():.1f} to {part.max():.1f}" if len(part) else "" for part in (rates[is_first], rates[~is_first])
    ]
    return f"| {name} | {' | '.join(cells)} |"


def make_counts(seed):
    """Return 40 to 400 counts, with anything from no excess zeros to mostly zeros."""
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([40, 100, 400]))
    x, z = rng.normal(size=(2, row_count))
    mean = np.exp(rng.uniform(-0.5, 2.5) + rng.normal(0, 0.5) * x) * rng.gamma(
        shape := rng.choice([0.7, 3, 100]), 1 / shape, row_count
    )
    is_positive = rng.random(row_count) > expit(rng.uniform(-4, 1) + rng.normal(0, 1) * z + rng.normal(0, 0.5) * x)
    return pd.DataFrame({"k": rng.poisson(mean) * is_positive, "x": x, "z": z})


def fit_counts(seed):
    warnings.simplefilter("ignore", lf.LinferWarning)
    zeros = {"zero_inflation" if seed % 5 else "hurdle": "~ x + z"}
    try:
        return lf.glm("k ~ x + z", make_counts(seed), ("poisson", "negative_binomial")[seed % 2], **zeros).fit().llf
    except lf.LinferError:
        return -np.inf


def compare_optima(count, pool):
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(count):
            make_counts(seed).to_csv(Path(directory, f"{seed}.csv"))
        (script := Path(directory, "run.R")).write_text(R_SCRIPT.format(count=count, directory=directory))
        output = subprocess.run(["Rscript", script], capture_output=True, text=True, check=True).stdout
    differences = np.array(list(pool.map(fit_counts, range(count))))[:, None] - np.loadtxt(output.splitlines())
    for peer, values in zip(("pscl", "glmmTMB"), differences.T, strict=True):
        worse = {
            seed: round(float(values[seed]), 3) for seed in np.flatnonzero(values < -LIKELIHOOD_TOLERANCE).tolist()
        }
        better_count, failed_count = (values > LIKELIHOOD_TOLERANCE).sum(), np.isnan(values).sum()
        print(f"{peer}: {better_count} better, {failed_count} where it failed, {len(worse)} worse: {worse}")


if __name__ == "__main__":
    with ProcessPoolExecutor() as executor:
        if sys.argv[1] == "optima":
            compare_optima(int(sys.argv[2]) if sys.argv[2:] else 400, executor)
        else:
            for row in executor.map(partial(simulate_coverage, int(sys.argv[2]) if sys.argv[2:] else 2000), MODELS):
                print(row, flush=True)

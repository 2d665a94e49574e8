"""Coverage of every model's default 95% interval where it is hard: few rows, tails, ties, boundaries, weak signals.

    python benchmarks/hard_cases.py [replicates] [name filter]

Each case draws seeded data with a known coefficient of ``x``. A smooth's coverage is that of its band across the rows.
An interval that does not exist, as under separation, counts as covering; the last column gives how often that is.
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from scipy import special, stats

import linfer as lf

SLOPE = 0.5
RESPONSES = {  # the family, and a draw at a linear predictor
    "Gaussian": (lf.Gaussian(), lambda rng, eta: rng.normal(eta)),
    "Gaussian, skewed errors": (lf.Gaussian(), lambda rng, eta: eta + rng.exponential(size=len(eta)) - 1),
    "Logit": (lf.Binomial(), lambda rng, eta: rng.binomial(1, special.expit(eta))),
    "Probit": (lf.Binomial("probit"), lambda rng, eta: rng.binomial(1, special.ndtr(eta))),
    "Poisson": (lf.Poisson(), lambda rng, eta: rng.poisson(np.exp(eta))),
    "QuasiPoisson": (lf.QuasiPoisson(), lambda rng, eta: rng.negative_binomial(np.exp(eta), 0.5)),
    "Negative binomial": (lf.NegativeBinomial(), lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(eta) / 2))),
    "Geometric": (lf.Geometric(), lambda rng, eta: rng.geometric(1 / (1 + np.exp(eta))) - 1),
    "Gamma": (lf.Gamma("log"), lambda rng, eta: rng.gamma(1, np.exp(eta))),
    "Inverse Gaussian": (lf.InverseGaussian("log"), lambda rng, eta: rng.wald(np.exp(eta), 8)),
    "Tweedie": (lf.Tweedie(1.5), lambda rng, eta: rng.gamma(rng.poisson(2 * np.exp(eta / 2)), np.exp(eta / 2) / 2)),
    "Beta": (lf.Beta(), lambda rng, eta: draw_beta(rng, eta, 5)),
    "Beta, precision 50": (lf.Beta(), lambda rng, eta: draw_beta(rng, eta, 50)),
}
ERRORS = {"normal": stats.norm, "t(3)": stats.t(3), "exponential": stats.expon}


def draw_beta(rng, eta, precision):
    return rng.beta(precision * special.expit(eta), precision * special.expit(-eta)).clip(1e-300, 1 - 1e-15)


def draw_predictors(rng, row_count):
    return pd.DataFrame({"x": rng.normal(size=row_count), "z": rng.normal(size=row_count)})


def check_interval(fit, name, true_value):
    """Return whether the default interval covers `true_value`, and whether it does not exist."""
    lower, upper = fit.conf_int().loc[name]
    return not (true_value < lower - 1e-9 or true_value > upper + 1e-9), np.isnan(lower + upper)


def run_glm(rng, response, row_count, intercept, name="x", method=None, slope=SLOPE):
    family, draw = RESPONSES[response]
    data = draw_predictors(rng, row_count)
    data["y"] = draw(rng, intercept + slope * data.x.to_numpy())
    return check_interval(lf.glm("y ~ x + z", data, family).fit(method), name, slope if name == "x" else intercept)


def run_smooth(rng, response, row_count, intercept, amplitude):
    family, draw = RESPONSES[response]
    x = rng.uniform(size=row_count)
    eta = intercept + amplitude * np.sin(2 * np.pi * x)
    band = lf.glm("y ~ s(x)", {"x": x, "y": draw(rng, eta)}, family).fit().get_prediction(which="link").conf_int()
    return np.mean((band[0] <= eta) & (eta <= band[1])), False


def run_quantile(rng, q, row_count, errors="normal", is_heteroskedastic=False):
    data, distribution = draw_predictors(rng, row_count), ERRORS[errors]
    noise = distribution.rvs(size=row_count, random_state=rng) - distribution.ppf(q)
    data["y"] = SLOPE * data.x + noise * (0.3 + data.x.abs() if is_heteroskedastic else 1)
    return check_interval(lf.quantreg("y ~ x + z", data).fit(q), "x", SLOPE)


def run_minority_quantile(rng, q, member_count, scale_ratio):
    """Of 500 rows, `member_count` form a group whose errors are `scale_ratio` times as large."""
    is_member = np.arange(500) < member_count
    data = {"x": 1.0 * is_member, "y": rng.normal(size=500) * np.where(is_member, scale_ratio, 1)}
    return check_interval(lf.quantreg("y ~ x", data).fit(q), "x", (scale_ratio - 1) * ERRORS["normal"].ppf(q))


def run_tied_quantile(rng, q, row_count, response, is_binary):
    """The response is discrete and independent of `x`, so every quantile has a slope of zero."""
    draws = {
        "ratings": lambda: rng.integers(1, 5, row_count),
        "counts": lambda: rng.poisson(3, row_count),
        "rounded": lambda: np.round(rng.normal(0, 10, row_count)),
        "half zeros": lambda: np.maximum(rng.normal(size=row_count), 0),
    }
    x = rng.integers(2, size=row_count) if is_binary else rng.normal(size=row_count)
    return check_interval(lf.quantreg("y ~ x", {"x": x, "y": draws[response]()}).fit(q), "x", 0)


def run_robust(rng, method, row_count, errors="normal", is_heteroskedastic=False):
    data = draw_predictors(rng, row_count)
    noise = ERRORS[errors].rvs(size=row_count, random_state=rng)
    data["y"] = SLOPE * data.x + noise * (0.3 + data.x.abs() if is_heteroskedastic else 1)
    return check_interval(lf.rlm("y ~ x + z", data).fit(method), "x", SLOPE)


def run_nonlinear(rng, row_count, noise):
    x = np.geomspace(0.1, 8, row_count)
    data = {"x": x, "y": 2 * x / (1 + x) + rng.normal(0, noise, row_count)}
    return check_interval(lf.nls("y ~ top * x / (half + x)", data, {"top": 2, "half": 1}).fit(), "half", 1)


def run_multinomial(rng, row_count, intercept):
    data = draw_predictors(rng, row_count)
    utilities = np.column_stack([0 * data.x, intercept + SLOPE * data.x, -SLOPE * data.x])
    data["y"] = (utilities + rng.gumbel(size=utilities.shape)).argmax(axis=1)
    return check_interval(lf.mnlogit("y ~ x + z", data).fit(), "1:x", SLOPE)


def run_two_period_panel(rng, unit_count):
    unit, period = np.divmod(np.arange(2 * unit_count), 2)
    data = pd.DataFrame({"unit": unit, "period": period, "x": unit % 2 * period})
    data["y"] = SLOPE * data.x + rng.normal(size=unit_count)[unit] + rng.normal(size=len(unit))
    fit = lf.ols("y ~ x + C(unit) + C(period)", data).fit(cov_type="cluster", cov_kwds={"groups": "unit"})
    return check_interval(fit, "x", SLOPE)


def list_cases():
    cases = {}
    for response in RESPONSES:
        cases[f"{response}, 30 rows"] = partial(run_glm, response=response, row_count=30, intercept=0.5)
    for response in ("Logit", "Poisson", "Negative binomial", "Tweedie", "Beta"):
        options = {"response": response, "row_count": 200, "intercept": -3, "name": "Intercept"}
        cases[f"{response}, mean near 0, intercept"] = partial(run_glm, **options)
    for row_count, intercept, slope in ((20, 0, 2), (50, 0, 4), (200, -4, 0.5)):
        options = {"response": "Logit", "row_count": row_count, "intercept": intercept, "slope": slope}
        cases[f"Firth, {row_count} rows, slope {slope}"] = partial(run_glm, method="firth", **options)
    smooths = [("Gaussian", 0, 0.5), ("Logit", 0, 1), ("Poisson", 1, 0.3), ("Negative binomial", 3, 0.4)]
    for response, intercept, amplitude in [*smooths, ("Beta, precision 50", 0, 0.2), ("Gamma", 0, 0.6)]:
        options = {"response": response, "row_count": 200, "intercept": intercept, "amplitude": amplitude}
        cases[f"Smooth, weak signal: {response}"] = partial(run_smooth, **options)
    for q, row_count in ((0.5, 50), (0.5, 500), (0.9, 300), (0.95, 100), (0.99, 1000), (0.99, 20_000)):
        cases[f"Quantile {q}, {row_count} rows"] = partial(run_quantile, q=q, row_count=row_count)
    for q in (0.5, 0.95):
        for errors in ("t(3)", "exponential"):
            cases[f"Quantile {q}, {errors} errors"] = partial(run_quantile, q=q, row_count=500, errors=errors)
        cases[f"Quantile {q}, heteroskedastic"] = partial(run_quantile, q=q, row_count=500, is_heteroskedastic=True)
    for q, member_count, scale_ratio in ((0.5, 25, 5), (0.9, 50, 4), (0.9, 120, 4)):
        label = f"Quantile {q}, a group of {member_count} rows with {scale_ratio} times the noise"
        cases[label] = partial(run_minority_quantile, q=q, member_count=member_count, scale_ratio=scale_ratio)
    for response, q in (("ratings", 0.5), ("counts", 0.75), ("rounded", 0.5), ("half zeros", 0.5)):
        for is_binary in (True, False):
            label = f"Quantile {q}, {response}, {'binary' if is_binary else 'continuous'} x"
            cases[label] = partial(run_tied_quantile, q=q, row_count=200, response=response, is_binary=is_binary)
    for method in ("m", "mm"):
        for row_count, errors in ((30, "normal"), (100, "t(3)"), (100, "exponential")):
            options = {"method": method, "row_count": row_count, "errors": errors}
            cases[f"Robust {method.upper()}, {row_count} rows, {errors} errors"] = partial(run_robust, **options)
    cases["Robust MM, heteroskedastic"] = partial(run_robust, method="mm", row_count=300, is_heteroskedastic=True)
    for row_count, noise in ((10, 0.1), (30, 0.3)):
        cases[f"Nonlinear, {row_count} rows, noise {noise}"] = partial(run_nonlinear, row_count=row_count, noise=noise)
    cases["Multinomial, 60 rows"] = partial(run_multinomial, row_count=60, intercept=0)
    cases["Multinomial, a rare class"] = partial(run_multinomial, row_count=300, intercept=-3)
    cases["Two-period panel, 40 clusters"] = partial(run_two_period_panel, unit_count=40)
    return cases


def simulate_case(name, replicate_count):
    """Return a case's row of the table."""
    warnings.simplefilter("ignore", lf.LinferWarning)
    rng, run = np.random.default_rng(list(name.encode())), list_cases()[name]
    with lf.settings(threads=1):
        coverage, undefined = 100 * np.mean([run(rng) for _ in range(replicate_count)], axis=0)
    cell = f"{coverage:.1f}" if coverage >= 90 else f"**{coverage:.1f}**"
    return f"| {name} | {cell} | {f'{undefined:.1f}' if undefined else ''} |"


if __name__ == "__main__":
    replicate_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    names = [name for name in list_cases() if len(sys.argv) < 3 or sys.argv[2] in name]
    print("| Case | Coverage, % | No interval, % |\n|:--|--:|--:|")
    with ProcessPoolExecutor() as pool:
        for row in pool.map(partial(simulate_case, replicate_count=replicate_count), names):
            print(row, flush=True)

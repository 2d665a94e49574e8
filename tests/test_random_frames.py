"""Fuzz tests: random formulas and frames give a result or a `LinferError`, and no unexpected warning."""

import os
import re
import warnings
from contextlib import nullcontext
from unittest import mock

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import linfer as lf
from linfer.solvers.steps import coordinate_descent

RUN_COUNT = int(os.environ.get("LINFER_RANDOM_RUNS", 2000))
SHARD_COUNT = 4
COLUMNS = {
    "normal": lambda rng, row_count: rng.normal(size=row_count),
    "positive": lambda rng, row_count: rng.lognormal(0, 2, row_count),
    "huge": lambda rng, row_count: 1.7e12 + 1e6 * rng.normal(size=row_count),
    "tiny": lambda rng, row_count: 1e-9 * rng.random(row_count),
    "int8": lambda rng, row_count: rng.integers(0, 127, row_count).astype("int8"),
    "few": lambda rng, row_count: pd.array(rng.integers(0, 3, row_count), "Int64"),
    "float32": lambda rng, row_count: rng.random(row_count).astype("float32"),
    "outlier": lambda rng, row_count: rng.standard_cauchy(row_count) ** 3,
    "flag": lambda rng, row_count: rng.random(row_count) < 0.3,
    "text": lambda rng, row_count: rng.choice(["a", "b", "c<", ""], row_count, p=[0.5, 0.3, 0.15, 0.05]),
    "category": lambda rng, row_count: pd.Categorical(rng.choice(["u", "v"], row_count), ["t", "v", "u"]),
    "date": lambda rng, row_count: pd.to_datetime(rng.integers(19000, 19400, row_count), unit="D"),
    "duration": lambda rng, row_count: pd.to_timedelta(rng.random(row_count), "D"),
    "constant": lambda rng, row_count: np.full(row_count, 0.1),
    "typed": lambda rng, row_count: rng.choice(["1", "2.5", "x"], row_count),
    "infinite": lambda rng, row_count: np.where(rng.random(row_count) < 0.02, np.inf, rng.random(row_count)),
}
TERMS = ["{0}"] * 14 + [
    "{0}:{1}",
    "{0}*{1}",
    "C({0})",
    "log({0})",
    "I({0}^2)",
    "I({0} > {1})",
    "I({0} - {1})",
    "center({0})",
]
TERMS += ["poly({0}, 2)", "bs({0}, df=4)", "s({0})", "s({0})", "offset({0})", "{0}.rank()", "0"]
TERMS += ["te({0}, {1})", "s({0}, bs='re')", "s({0}, by={1})", "s({0}, monotone='increasing')"]
GROUPED_TERMS = ["{0}", "s({0})", "s({0})", "ti({0}, {1})", "s({0}, bs='ps', shape='convex')", "ns({0}, df=3)"]
GROUPED_TERMS += ["s({0}, firm, bs='fs', k=4)", "s({0}, by=C(firm))", "(1 | firm)", "(1 | firm)", "({0} | firm)"]
RESPONSES = {
    "gaussian": ["normal", "huge", "flag", "constant", "outlier"],
    "binomial": ["flag", "category"],
    "poisson": ["few", "int8"],
    "gamma": ["positive", "tiny", "constant"],
    "quasipoisson": ["positive", "few"],
    "negative_binomial": ["few", "int8"],
    "inverse_gaussian": ["positive"],
    "beta": ["float32"],
}


NUMERIC_KINDS = ["normal", "positive", "huge", "tiny", "int8", "float32", "outlier"]
VALID_LINKS = {"binomial": ["probit", "cloglog", "log"], "beta": ["probit", "cloglog"]}
INVALID_FRACTION = 0.2  # fraction of cases with unrestricted column kind, size and link; most raise


def generate_case(rng, term_choices=TERMS):
    """Return a frame, a formula, a family's name and a link."""
    is_unrestricted, family = rng.random() < INVALID_FRACTION, str(rng.choice(list(RESPONSES)))
    row_count = rng.choice([1, 3, 10, 30, 80] if is_unrestricted else [15, 30, 80, 80])
    usable = list(COLUMNS) if is_unrestricted else [kind for kind in COLUMNS if kind not in ("typed", "infinite")]
    kinds = [*rng.choice(usable if is_unrestricted else NUMERIC_KINDS, 2), rng.choice(usable)]
    kinds.append(rng.choice(list(COLUMNS) if is_unrestricted and rng.random() < 0.25 else RESPONSES[family]))
    columns = {name: COLUMNS[kind](rng, row_count) for name, kind in zip("abcy", kinds, strict=True)}
    missing_mask = rng.random((row_count, len(columns))) < rng.choice([0, 0, 0.05])
    for name, is_missing in zip("abcy", missing_mask.T, strict=True):
        if is_missing.any():
            columns[name] = pd.Series(columns[name]).mask(is_missing)
    data = pd.DataFrame({**columns, "w": rng.integers(0, 4, row_count), "firm": rng.integers(0, 5, row_count)})
    data.index = rng.integers(0, row_count, row_count)
    terms = [str(rng.choice(term_choices)) for _ in range(rng.integers(1, 4))]
    takes_any_kind = [is_unrestricted or term in ("{0}", "{0}:{1}", "{0}*{1}", "s({0}, bs='re')") for term in terms]
    variables = [rng.permutation(list("abc" if any_kind else "ab")) for any_kind in takes_any_kind]
    formula = "y ~ " + " + ".join(term.format(*names) for term, names in zip(terms, variables, strict=True))
    links = ["log", "identity", "sqrt", "inverse"]
    links = [*links, "probit"] if is_unrestricted else VALID_LINKS.get(family, links)
    return data, formula, family, rng.choice([None] * 6 + links)


def run_glm_case(seed):
    data, formula, family, link = generate_case(rng := np.random.default_rng(seed))
    family = lf.models.glm.FAMILIES[family](link=link)
    options = {str(rng.choice(["weights", "freq_weights"])): "w"} if rng.random() < 0.25 else {}
    covariances = [{}] * 5 + [{"cov_type": "HC3"}, {"cov_type": "cluster", "cov_kwds": {"groups": "firm"}}]
    penalties = [lf.Lasso(0.05), lf.Ridge(0.1), lf.GroupLasso(0.05), lf.PrincipalComponents(1), lf.L0(0.02)]
    penalties.append(lf.Ridge("gcv"))
    fit_options = {"penalty": penalties[rng.integers(6)]} if rng.random() < 0.15 else covariances[rng.integers(7)]
    fit = lf.glm(formula, data, family, **options).fit(**fit_options)
    yield
    assert fit.converged and str(fit.summary()) and len(fit.predict(data.head(5))) == min(len(data), 5)
    calls = [lambda: fit.get_prediction(data.head(3)).summary_frame(), lambda: fit.get_influence().summary_frame()]
    calls += [fit.get_margeff, lambda: lf.anova(fit, typ=2), lambda: fit.evaluate(data)]
    calls += [fit.cov_params, fit.resid_quantile]
    calls[rng.integers(len(calls))]()


def run_other_loss_case(seed):
    data, formula, _, _ = generate_case(rng := np.random.default_rng(seed))
    formula = re.sub(r"\bs\((\w)\)", r"s(\1, df=2)", formula)
    options = {"freq_weights": "w"} if rng.random() < 0.2 else {}
    penalties = [lf.Lasso(0.05), lf.Ridge(0.1), lf.GroupLasso(0.05)]
    penalty = {"penalty": penalties[rng.integers(3)]} if rng.random() < 0.2 else {}
    classes = data.assign(y=rng.choice(list("pqr"), len(data)))
    separable = data.assign(y=data.a.rank() > len(data) / 2) if data.a.dtype != "category" else data
    fitters = [
        lambda: lf.quantreg(formula, data, **options).fit(rng.choice([0.01, 0.5, 0.8]), **penalty),
        lambda: lf.rlm(formula, data, rng.choice(["huber", "tukey"]), **options).fit(**penalty),
        lambda: lf.rlm(formula, data, **options).fit("mm"),
        lambda: lf.svr(formula, data, **options).fit(),
        lambda: lf.mnlogit(formula, classes, **options).fit(**penalty),
        lambda: lf.perceptron("y ~ b + a.rank()", separable, **options).fit(),
        lambda: lf.ols(formula, data, **options).fit(rng.choice(["gd", "sgd"])),
        lambda: lf.nls("y ~ p + q * exp(k * a)", data, {"p": 0, "q": 1, "k": 0.01}, **options).fit(),
    ]
    fit = fitters[rng.integers(len(fitters))]()
    yield
    assert str(fit.summary()) and len(fit.predict(data.head(5))) == min(len(data), 5) and len(fit.evaluate(data))
    if hasattr(fit, "get_margeff") and rng.random() < 0.3:
        fit.get_margeff()


def run_grouped_case(seed):
    """Fit smooths and random terms, with their smoothness selected, in every model that takes them."""
    data, formula, family, link = generate_case(rng := np.random.default_rng(seed), GROUPED_TERMS)
    classes = data.assign(y=rng.choice(list("pqr"), len(data)))
    fitters = [lambda: lf.glm(formula, data, lf.models.glm.FAMILIES[family](link=link)).fit()] * 3
    fitters += (
        []
        if "|" in formula or "convex" in formula
        else [
            lambda: lf.quantreg(formula, data).fit(rng.choice([0.02, 0.5, 0.8])),
            lambda: lf.rlm(formula, data).fit(rng.choice(["m", "mm"])),
            lambda: lf.mnlogit(formula, classes).fit(),
        ]
    )
    fit = fitters[rng.integers(len(fitters))]()
    yield
    assert fit.converged and str(fit.summary()) and len(fit.predict(data.head(5))) == min(len(data), 5)
    fit.get_prediction(data.head(3)).summary_frame()


def run_partitioned_case(seed):
    """Check that a fit to a Dask frame matches the in-memory fit when both succeed."""
    data, formula, family, _ = generate_case(np.random.default_rng(seed))
    expected = lf.glm(formula, data, family).fit()
    with dask.config.set({"scheduler": "sync", "dataframe.convert-string": False}):
        try:
            fit = lf.glm(formula, dd.from_pandas(data, 3, sort=False), family).fit()
        except lf.LinferError as error:
            assert "Dask" in str(error), error
            raise
        yield
        assert list(fit.params.index) == list(expected.params.index) and fit.nobs == expected.nobs
        assert fit.deviance == pytest.approx(
            expected.deviance, 1e-3, 1e-6 * (1 + np.nan_to_num(expected.null_deviance))
        )


# Cases without an attainable optimum, or with a response hundreds of link units from any fit. These may raise.
DIVERGENT_CASES = {
    ("run_glm_case", 453): "an offset of -601 under the log link, where the response is positive",
    ("run_glm_case", 465): "best subsets on separable classes",
    ("run_glm_case", 492): "no intercept, and a constant column of 3e24 under the inverse squared link",
    ("run_glm_case", 1240): "a penalised optimum on the boundary of the square root link",
    ("run_glm_case", 1252): "three rows that are fitted exactly, so that Beta's precision diverges",
    ("run_grouped_case", 13): "random effects under the identity link, with means near zero",
    ("run_grouped_case", 26): "more variances and curves than the 15 rows can determine",
    ("run_grouped_case", 259): "random effects under the log link, with probabilities near one",
    ("run_glm_case", 1558): "no intercept under the square root link, and a predictor near zero",
    ("run_glm_case", 1860): "a penalised optimum on the boundary of the square root link",
    ("run_other_loss_case", 33): "an exponential rate that diverges",
    ("run_other_loss_case", 566): "a penalised robust fit with a coefficient for each row",
}
# This case exhausts MAX_DESCENT_RESTARTS in each iteration. A limit of 10 gives the same error in 5% of the time.
RESTART_LIMITED_CASE = ("run_other_loss_case", 566)


def check_case_fits(run_case, seed):
    """Run a case, which yields once it has a fit. Only a `LinferError` other than `ConvergenceError` is allowed."""
    has_fit, case = False, (run_case.__name__, seed)
    restart_limit = mock.patch.object(coordinate_descent, "MAX_DESCENT_RESTARTS", 10)
    with warnings.catch_warnings(), restart_limit if case == RESTART_LIMITED_CASE else nullcontext():
        warnings.simplefilter("ignore", lf.LinferWarning)
        try:
            for _ in run_case(seed):
                has_fit = True
        except Exception as error:
            is_divergent = isinstance(error, lf.ConvergenceError) and case not in DIVERGENT_CASES
            if is_divergent or not isinstance(error, lf.LinferError):
                error.add_note(f"seed {seed}")
                raise
    return has_fit


@pytest.mark.parametrize(
    ("run_case", "case_count"),
    [
        (run_glm_case, RUN_COUNT),
        (run_other_loss_case, RUN_COUNT // 2),
        (run_grouped_case, RUN_COUNT // 5),
        (run_partitioned_case, RUN_COUNT // 10),
    ],
)
@pytest.mark.parametrize("shard", range(SHARD_COUNT))
def test_random_case_gives_result_or_clear_error(run_case, case_count, shard):
    assert np.mean([check_case_fits(run_case, seed) for seed in range(shard, case_count, SHARD_COUNT)]) > 0.5

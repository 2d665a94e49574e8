"""Test the solver against closed forms, optimality conditions and invariance properties."""

import multiprocessing
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close, make_dataset
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import linfer as lf
from linfer.objective.losses import HessianType, Likelihood

MODELS = [("y", "gaussian"), ("k", "poisson"), ("b", lf.Binomial("probit")), ("pos", lf.Gamma("log"))]
models, seeds = st.sampled_from(MODELS), st.integers(0, 10_000)


def fit_glm(model, data, rhs="x + z + g", **options):
    return lf.glm(f"{model[0]} ~ {rhs}", data, model[1], **options).fit()


@given(models, seeds, st.integers(7, 150), st.integers(1, 4))
def test_glm_invariant_to_row_order_chunks_and_threads(model, seed, chunk_rows, threads):
    data = make_dataset(seed=seed)
    expected = fit_glm(model, data, weights="w")
    with lf.settings(chunk_rows=chunk_rows, threads=threads):
        assert_fits_close(fit_glm(model, data.sample(frac=1, random_state=seed), weights="w"), expected)


@given(
    models,
    seeds,
    st.sampled_from([1e-9, 1.0, 1e12]),
    st.sampled_from([0.0, 2000.0, 1e6]),
    st.sampled_from(["", "0 + g +", "g + g:x +"]),
)
def test_glm_equivariant_to_scale_and_translation(model, seed, scale, origin, extra_terms):
    data = make_dataset(seed=seed)
    expected, fit = (
        fit_glm(model, frame, f"{extra_terms} x + z") for frame in (data, data.assign(x=(data.x + origin) * scale))
    )
    assert_allclose(
        [fit.params["x"] * scale, fit.bse["x"] * scale], [expected.params["x"], expected.bse["x"]], rtol=1e-6
    )
    assert_allclose(fit.get_prediction().se_mean, expected.get_prediction().se_mean, rtol=1e-6)


@given(models, seeds, st.sampled_from(["x + g", "center(x) + poly(z, 2)", "bs(x, df=5)", "g + s(x, k=6)"]))
def test_glm_frequency_weights_match_repeated_rows(model, seed, rhs):
    data = make_dataset(seed=seed)
    fit, expected = (
        fit_glm(model, data, rhs, freq_weights="w"),
        fit_glm(model, data.loc[data.index.repeat(data.w)], rhs),
    )
    assert_allclose(fit.predict(data, "link"), expected.predict(data, "link"), atol=1e-4)
    for name in ("nobs", "df_resid", "aic", "bic", "null_deviance", "scale"):
        assert getattr(fit, name) == pytest.approx(getattr(expected, name), rel=1e-4)
    if "s(x, k" not in rhs:
        assert_fits_close(fit, expected)


FAMILIES = [lf.Gaussian, lf.Binomial, lf.Poisson, lf.Gamma, lf.InverseGaussian, lf.Geometric]
FAMILIES += [
    lambda link: lf.NegativeBinomial(2.5, link),
    lambda link: lf.Tweedie(1.4, link),
    lambda link: lf.Beta(7, link),
]


@pytest.mark.parametrize("make_family", FAMILIES)
@pytest.mark.parametrize(
    "link", "identity log logit probit cloglog cauchit inverse inverse_squared sqrt canonical".split()
)
def test_likelihood_derivatives_match_finite_differences(make_family, link):
    loss = Likelihood(make_family(link))
    y, eta = np.array([0.2, 0.5, 0.9]), loss.family.link(np.array([0.4, 0.3, 0.6]))
    center, forward, backward = (
        loss.compute_derivatives_from_values(y, eta + step, HessianType.OBSERVED) for step in (0, 1e-6, -1e-6)
    )
    assert_allclose(center.score, (backward.value - forward.value) / 4e-6, rtol=1e-6)
    assert_allclose(
        1 if center.weight is None else center.weight, (backward.score - forward.score) / 2e-6, rtol=1e-5, atol=1e-8
    )


def solve_exact_least_squares(x, y, degree):
    """Return the polynomial coefficients, computed by Gauss-Jordan elimination in rational arithmetic."""
    powers = [[Fraction(float(v) ** k) for v in x] for k in range(degree + 1)]
    rows = [[sum(a * b for a, b in zip(p, q, strict=True)) for q in [*powers, [*map(Fraction, y)]]] for p in powers]
    for i in range(degree + 1):
        rows[i] = [v / rows[i][i] for v in rows[i]]
        rows = [r if j == i else [a - r[i] * b for a, b in zip(r, rows[i], strict=True)] for j, r in enumerate(rows)]
    return [float(row[-1]) for row in rows]


@pytest.mark.parametrize(("low", "high", "degree"), [(3, 9, 9), (1990, 2020, 4)])
def test_ols_ill_conditioned_polynomial_matches_exact_solution(low, high, degree):
    x = np.linspace(low, high, 61)
    y = np.sin(6 * x / (high - low)) + np.random.default_rng(0).normal(0, 0.01, 61)
    fit = lf.ols(f"y ~ poly(x, {degree}, raw=True)").fit()
    assert_allclose(fit.params, solve_exact_least_squares(x, y, degree), rtol=1e-5)


def assert_optimal(fit, model, y, weights=1.0):
    """Assert that the Poisson score is zero and that `fit.bse` matches the dense information matrix."""
    finite_mask = np.isfinite(fit.params.to_numpy())
    X, mu = model.exog.to_numpy()[:, finite_mask], fit.fittedvalues.to_numpy()
    covariance = np.linalg.inv((X.T * (weights * mu)) @ X)
    assert np.abs(covariance @ (X.T @ (weights * (y - mu))) / np.sqrt(covariance.diagonal())).max() < 1e-6
    assert_allclose(fit.bse[finite_mask], np.sqrt(covariance.diagonal()), rtol=1e-5)


@pytest.mark.parametrize(
    ("rows", "levels", "rhs"),
    [
        (12_000, 320, "x + g + h"),
        (12_000, 170, "0 + g + g:x + C(w)"),
        (70_000, 12, "g * C(w) + C(g, Sum):x + bs(z, df=9)"),
        (70_000, 12, "g + poly(age, 5, raw=True) + x"),
    ],
)
def test_poisson_large_block_design_is_optimal(rows, levels, rhs):
    data = make_dataset(rows, levels=levels).sort_values(["g", "x"])
    model = lf.poisson(f"k ~ {rhs}", data, weights="t")
    assert_optimal(model.fit(), model, data.k.to_numpy(), data.t.to_numpy())


@pytest.mark.parametrize("order", ["C", "F"])
def test_poisson_c_and_fortran_layouts_are_optimal(order):
    rng = np.random.default_rng(0)
    values = np.asarray(rng.normal(50, 1, (120_000, 21)), order=order)
    data = pd.DataFrame(values, copy=False).add_prefix("v").assign(k=rng.poisson(np.exp(0.3 * (values[:, 0] - 50))))
    model = lf.poisson("k ~ .", data)
    assert_optimal(fit := model.fit(), model, data.k.to_numpy())
    assert_fits_close(lf.GLM(data.k, lf.add_constant(values), "poisson").fit(), fit)


def test_poisson_subsampled_start_with_rare_level_and_outlier_is_optimal():
    data = make_dataset(150_000, levels=4).sort_values("k", ignore_index=True)
    data.loc[[70_001, 149_999], "g"], data.loc[149_999, "k"], data.loc[33, "x"] = "rare", 5000, 200
    model = lf.poisson("k ~ x + g", data)
    assert_optimal(model.fit(), model, data.k.to_numpy())


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, sparse.csr_matrix, sparse.csc_array])
def test_array_fit_matches_formula_fit(data, container):
    X = lf.add_constant(container(data[["x", "z"]].to_numpy()))
    for array_model, formula_model in [
        (lf.WLS(data.y, X, weights=data.w), lf.wls("y ~ x + z", data, weights="w")),
        (lf.GLM(data[["b", "k"]], X, "binomial"), lf.logit("cbind(b, k) ~ x + z", data)),
    ]:
        for cov_type in ("nonrobust", "HC3"):
            fit, expected = array_model.fit(cov_type=cov_type), formula_model.fit(cov_type=cov_type)
            assert_fits_close(fit, expected)
        assert fit.null_deviance == pytest.approx(expected.null_deviance)
        assert_allclose(fit.predict(X[:3]), expected.predict(data[:3]))


def test_ols_multiple_responses_match_separate_fits(data):
    joint_fit = lf.ols("y + log(pos) ~ x + g", data, weights="w").fit(cov_type="HC1")
    for name in ("y", "log(pos)"):
        single_fit = lf.ols(f"{name} ~ x + g", data, weights="w").fit(cov_type="HC1")
        assert_fits_close(joint_fit[name], single_fit)
        assert_allclose(
            [joint_fit.rsquared[name], *joint_fit.predict(data)[name]], [single_fit.rsquared, *single_fit.fittedvalues]
        )


def test_ols_sums_of_squares_and_test_r2_match_definitions(data):
    fit, test_data = lf.ols("y ~ x + g", data).fit(), make_dataset(seed=1)
    assert fit.centered_tss == pytest.approx(fit.ess + fit.ssr) == data.y.var() * 119
    assert fit.evaluate(test_data)["rsquared"] == pytest.approx(
        1 - ((test_data.y - fit.predict(test_data)) ** 2).sum() / (test_data.y.var() * 119)
    )


@pytest.mark.parametrize("model", MODELS)
def test_glm_later_aliased_column_is_dropped_and_not_estimable(data, model):
    data["total"] = 1e9 + data.x + data.z
    with pytest.warns(lf.RankWarning, match="'z'"):
        fit = fit_glm(model, data, "x + total + z")
    assert fit.df_resid == 117 and np.isnan(fit.params["z"])
    assert_allclose(fit.predict(data), fit_glm(model, data, "x + z").fittedvalues, rtol=1e-5)
    with pytest.warns(lf.RankWarning, match="not estimable"):
        assert fit.predict(data.assign(z=data.z + (data.index < 4))).isna().sum() == 4
    with pytest.warns(lf.RankWarning, match="not estimable"):
        assert np.isnan(fit.t_test("z = 0").pvalue)


def test_ols_nested_factor_is_aliased():
    data = make_dataset(9000, levels=400).assign(region=lambda data: "r" + data.g.str[-1])
    with pytest.warns(lf.RankWarning):
        fit = lf.ols("y ~ region + g + x", data).fit()
    assert list(fit.params.index[fit.params.isna()]) == [f"region[T.r{i}]" for i in range(1, 10)]
    assert fit.bse["x"] == pytest.approx(lf.ols("y ~ g + x", data).fit().bse["x"])


def test_ols_more_columns_than_rows_warns(data):
    with pytest.warns(lf.RankWarning, match=r"more columns \(5\) than rows \(4\)"):
        assert lf.ols("y ~ x + z + age + t", data.head(4)).fit().bse.isna().all()


def find_separable_rows(X, y):
    """Return the mask of separable rows, computed by one linear program over all rows."""
    A, n = X * (2 * y - 1)[:, None], len(y)
    cost, bounds = np.r_[np.zeros(X.shape[1]), -np.ones(n)], [(None, None)] * X.shape[1] + [(0, 1)] * n
    return optimize.linprog(cost, np.hstack([-A, np.eye(n)]), np.zeros(n), bounds=bounds).x[-n:] > 0.5


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_separation_detection_matches_linear_program(link):
    separated_count = 0
    for seed in range(120):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.ones(16), rng.integers(-2, 3, (16, 2)), rng.normal(size=16)])[:, : 3 + seed % 2]
        y = 1.0 * (X[:, 1] + X[:, 2] + rng.normal(size=16) > 0)
        with warnings.catch_warnings(record=True) as captured:
            warnings.simplefilter("always")
            fit = lf.GLM(y, X, lf.Binomial(link)).fit()
        expected = find_separable_rows(X, y)
        assert list(np.isinf(fit.predict(which="link"))) == list(expected), seed
        assert [w.category for w in captured] == [lf.SeparationWarning] * bool(expected.any())
        separated_count += expected.any()
    assert 20 < separated_count < 110


@pytest.mark.parametrize(("response", "family"), [("b", "binomial"), ("k", "quasipoisson"), ("k", "negative_binomial")])
@pytest.mark.parametrize(("rows", "levels"), [(300, 3), (30_000, 300)])
def test_glm_separated_reference_level_preserves_other_estimates(response, family, rows, levels):
    data = make_dataset(rows, levels=levels)
    reference_mask = data.g == data.g.min()
    data.loc[reference_mask, response] = 0
    with pytest.warns(lf.SeparationWarning, match="Intercept.*firth"):
        fit = lf.glm(f"{response} ~ g + x", data, family).fit()
    subset_fit = lf.glm(f"{response} ~ g + x", data[~reference_mask], family).fit()
    assert list(fit.params[:-1]) == [-np.inf] + [np.inf] * (levels - 1) and fit.pvalues[:-1].isna().all()
    assert_allclose(
        [fit.params["x"], fit.bse["x"], fit.deviance],
        [subset_fit.params["x"], subset_fit.bse["x"], subset_fit.deviance],
        rtol=1e-5,
    )
    assert_allclose(fit.predict(data), subset_fit.fittedvalues.reindex(data.index, fill_value=0), rtol=1e-5)


def test_logit_strong_effect_is_not_separation():
    x = np.r_[np.linspace(-50, -0.01, 500), 1e-3, -1e-3, np.linspace(0.01, 50, 500)]
    y = np.arange(len(x)) > 500  # noqa: F841
    assert 100 < lf.logit("y ~ x").fit().params["x"] < 1000


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("kind", ["log-binomial", "identity Poisson", "inverse gamma", "skewed gamma"])
def test_glm_difficult_data_converges_within_domain(kind, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 1, 40)
    family, y = {
        "log-binomial": (lf.Binomial("log"), 1.0 * (rng.random(40) < np.exp(2 * x - 2))),
        "identity Poisson": (lf.Poisson("identity"), rng.poisson(6 * x**2)),
        "inverse gamma": (lf.Gamma(), rng.gamma(1, np.exp(5 * x))),
        "skewed gamma": (lf.Gamma("log"), rng.gamma(0.05, np.exp(3 * x))),
    }[kind]
    fit = lf.glm("y ~ x", family=family).fit()

    def compute_deviance(b):
        with np.errstate(all="ignore"):
            mu = family.link.inverse(b[0] + b[1] * x)
            return family.deviance(y, mu).sum() if ((mu > 0) & (mu < family.bounds[1])).all() else 1e300

    assert compute_deviance(fit.params.to_numpy()) == pytest.approx(fit.deviance)
    assert fit.deviance < optimize.minimize(compute_deviance, fit.params, method="Nelder-Mead", tol=1e-10).fun + 1e-6


def test_fit_options_are_applied_or_rejected(data):
    model = lf.logit("b ~ x", data)
    with pytest.raises(lf.ConvergenceError) as captured:
        model.fit(maxiter=1)
    assert not captured.value.results.converged and "NOT CONVERGED" in str(captured.value.results)
    assert model.fit(start_params=model.fit().params).n_iter == 1
    for options in (
        {"method": "bfgs"},
        {"smoothing": "gcv"},
        {"cov_kwds": {"groups": "g"}},
        {"tol": -1},
        {"start_params": [1]},
    ):
        with pytest.raises(lf.LinferError):
            model.fit(**options)
    with pytest.raises(lf.LinferError, match="log link"):
        lf.ols("y ~ x", data, exposure="t")


def fit_slope(seed):
    with lf.settings(threads=2):
        return lf.poisson("k ~ x + g", make_dataset(140_000, seed, levels=16)).fit().params["x"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.default_threads
def test_fit_in_threads_and_after_fork_matches_serial():
    expected = [fit_slope(seed) for seed in range(3)]
    with lf.settings(threads=2), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fit_slope, range(3))) == expected
    if sys.platform == "linux":
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(fit_slope, [0]).get(60) == expected[0]

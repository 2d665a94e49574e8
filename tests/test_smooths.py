from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import make_dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import linfer as lf
from linfer.smooths.bases import BASES


def make_curve_data(true_function, n=400, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.random(n), "z": rng.random(n)})
    data["truth"] = true_function(data.x)
    return data.assign(y=data.truth + noise * rng.normal(size=n))


def compute_rmse(fit, data):
    return np.sqrt(np.mean((fit.fittedvalues - data.truth) ** 2))


@pytest.mark.parametrize("kind", ["cr", "cc"])
def test_spline_penalty_equals_integrated_squared_second_derivative(kind):
    rng = np.random.default_rng(0)
    basis, x = BASES[kind].learn(np.sort(rng.random(30) ** 2), 7), np.linspace(0, 1, 20001)
    x = basis.knots[0] + x * np.ptp(basis.knots)
    coef = rng.normal(size=basis.block("").size)
    second_derivatives = np.diff(coef @ basis.block("").expand(basis.evaluate("", x)), 2) / (x[1] - x[0]) ** 2
    assert (second_derivatives**2).sum() * (x[1] - x[0]) == pytest.approx(
        ((basis.roughness() @ coef) ** 2).sum(), rel=1e-2
    )


@pytest.mark.parametrize("kind", ["cr", "ps"])
def test_smooth_extrapolates_linearly(kind):
    data = make_curve_data(lambda x: np.sin(5 * x))
    fit = lf.ols(f"y ~ s(x, bs='{kind}')", data).fit()
    for grid, boundary in ((np.arange(2.0, 6), data.x.max()), (np.arange(-5.0, -1), data.x.min())):
        assert_allclose(np.diff(fit.predict({"x": grid})), fit.derivative(at=boundary)["derivative"].iloc[0], rtol=1e-2)
        assert_allclose(np.diff(fit.predict({"x": grid}), 2), 0, atol=1e-10)


@pytest.mark.parametrize("criterion", ["reml", "gcv"])
@pytest.mark.parametrize("formula", ["y ~ s(x, k=6) + te(z, t, k=3)", "k ~ s(x, k=6) + g"])
def test_criterion_derivatives_match_finite_differences(criterion, formula):
    family = "gaussian" if formula[0] == "y" else "poisson"
    working = lf.glm(formula, make_dataset(4000, levels=330), family).fit()._fit.data.solver_state
    function = replace(working.step_solver.smoothing, criterion=criterion).build_criterion().evaluate
    point = np.linspace(1, 2, len(working.penalty.sp))
    _, gradient, hessian = function(working.approximation, point)
    for j, step in enumerate(1e-4 * np.eye(len(point))):
        forward, backward = function(working.approximation, point + step), function(working.approximation, point - step)
        assert gradient[j] == pytest.approx((forward[0] - backward[0]) / 2e-4, rel=1e-4, abs=1e-6)
        assert_allclose(hessian[j], (forward[1] - backward[1]) / 2e-4, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("term", ["s(x, k=8) + s(z, by=h, k=5)", "te(x, z, k=4) + s(g, bs='re')", "s(x, z, k=12)"])
def test_smooth_freq_weights_match_repeated_rows(term):
    data = make_dataset(400, levels=20)
    small = lf.poisson(f"k ~ h + {term}", data.assign(n=300), freq_weights="n").fit()
    large = lf.poisson(f"k ~ h + {term}", pd.concat([data] * 300)).fit()
    assert_allclose(
        large.get_prediction(data).summary_frame().iloc[:, :2],
        small.get_prediction(data).summary_frame().iloc[:, :2],
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("response", "family"), [("y", "gaussian"), ("k", "poisson"), ("b", "binomial"), ("pos", lf.Gamma("log"))]
)
def test_backfit_matches_direct_fit(response, family):
    data = make_dataset(400).assign(near=lambda data: data.x + 0.4 * data.z, bent=lambda data: np.arcsinh(2 * data.x))
    model, cycles = lf.glm(f"{response} ~ g + s(bent, k=8) + s(near, k=8)", data, family), []
    direct, fit = model.fit(), model.fit("backfit", callback=cycles.append)
    assert_allclose(
        fit.get_prediction().summary_frame().iloc[:, :2], direct.get_prediction().summary_frame().iloc[:, :2], rtol=1e-4
    )
    assert_allclose(fit.edf, direct.edf, atol=1e-3)
    assert len(cycles) == len(fit.history) > 2 and fit.history["change"].iloc[-1] < 1e-7
    assert_allclose(cycles[-1].terms, fit.predict_terms(), atol=1e-6)


def test_kernel_smooth_matches_dense_backfitting():
    data = make_curve_data(lambda x: np.sin(6 * x), n=200).assign(w=lambda data: np.cos(9 * data.z) + data.x)
    fit = lf.ols("y ~ w + s(x, bs='kernel', bandwidth=0.05) + s(z, bs='kernel', bandwidth=0.2)", data).fit()
    linear = np.column_stack([np.ones(200), data.w])
    smoothers = [linear @ np.linalg.pinv(linear)]
    for x, bandwidth in ((data.x.to_numpy(), 0.05), (data.z.to_numpy(), 0.2)):
        kernel = np.exp(-0.5 * ((x[:, None] - x) / bandwidth) ** 2)
        kernel /= kernel.sum(axis=1, keepdims=True)
        smoothers.append(kernel - kernel.mean(axis=0))
    term_operators = np.zeros((3, 200, 200))
    for _ in range(150):
        for j, smoother in enumerate(smoothers):
            term_operators[j] = smoother @ (np.eye(200) - term_operators.sum(axis=0) + term_operators[j])
    hat = term_operators.sum(axis=0)
    assert_allclose(fit.predict(data), hat @ data.y, atol=4e-3)
    assert_allclose(fit.get_prediction().se_mean, np.sqrt(fit.scale * (hat**2).sum(axis=1)), rtol=0.02)
    assert_allclose(fit.get_influence().hat_matrix_diag, hat.diagonal(), rtol=0.03)


def test_kernel_and_spline_in_glm_fit_accurately():
    data = make_curve_data(lambda x: np.sin(8 * x), n=3000).assign(
        truth=lambda data: np.exp(1 + data.truth + data.z**2)
    )
    data["k"] = np.random.default_rng(0).poisson(data.truth)
    fit = lf.poisson("k ~ s(x, bs='kernel') + s(z)", data).fit()
    assert 0.005 < fit.bandwidth["s(x)"] < 0.04 and compute_rmse(fit, data) < 0.35


@settings(max_examples=25)
@given(
    st.integers(0, 1000), st.sampled_from(["increasing", "decreasing"]), st.sampled_from(["cr", "ps"]), st.booleans()
)
def test_monotone_smooth_is_monotone_beyond_data_range(seed, direction, kind, is_poisson):
    data = make_curve_data(lambda x: 1.0 * (x > 0.5) + 0.4 * np.sin(12 * x), 150, seed=seed).assign(
        k=lambda data: np.rint(np.exp(data.y + 1))
    )
    formula = f"{'k' if is_poisson else 'y'} ~ z + s(x, bs='{kind}', monotone='{direction}')"
    fit = lf.glm(formula, data, "poisson" if is_poisson else "gaussian").fit()
    steps = np.diff(fit.predict({"x": np.linspace(-3, 4, 5000), "z": 0}, "link"))
    assert (steps if direction == "increasing" else -steps).min() > -1e-10


def test_monotone_constraint_inactive_or_fully_active_gives_limit():
    data = make_curve_data(lambda x: np.exp(2 * x), noise=0.1)
    unconstrained, increasing, decreasing = (
        lf.ols(f"y ~ s(x, k=8, monotone={direction!r})", data).fit() for direction in (None, "increasing", "decreasing")
    )
    assert_allclose(increasing.fittedvalues, unconstrained.fittedvalues)
    assert_allclose([*decreasing.fittedvalues[:3], decreasing.edf.sum()], [data.y.mean()] * 3 + [0], atol=1e-7)


@pytest.mark.parametrize("cycles", [4, 8, 20])
def test_basis_dimension_increases_for_high_frequency(cycles):
    data = make_curve_data(lambda x: np.sin(2 * np.pi * cycles * x), n=1500)
    adaptive_fit, small = lf.ols("y ~ s(x) + s(z)", data).fit(), lf.ols("y ~ s(x, k=8)", data).fit()
    assert compute_rmse(adaptive_fit, data) < 0.09 and compute_rmse(small, data) > 0.3
    assert (
        adaptive_fit.check_smooths()["columns"]["s(z)"] == 9 and small.check_smooths()["pattern_pvalue"].iloc[0] < 1e-10
    )


@pytest.mark.parametrize("term", ["te(x, z)", "s(x, z)"])
def test_surface_basis_dimension_increases(term):
    data = make_curve_data(np.zeros_like, n=2500, noise=0.2).assign(
        truth=lambda data: np.sin(14 * data.x) * np.cos(12 * data.z)
    )
    assert compute_rmse(lf.ols(f"I(y + truth) ~ {term}", data).fit(), data) < 0.08


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: np.rint(3 * x),
        lambda x: np.exp(8 * x),
        lambda x: np.where(x == x.max(), 1e6, x),
        lambda x: x * (x > 0.8),
        lambda x: 1.7e12 + 1e8 * x,
    ],
)
@pytest.mark.parametrize("kind", ["cr", "kernel"])
def test_smooth_with_ties_skew_or_outliers_fits_accurately(transform, kind):
    data = make_curve_data(np.zeros_like, n=1000).assign(v=lambda data: transform(data.x))
    data["truth"] = np.sin(4 * data.v.rank(pct=True))
    assert compute_rmse(lf.ols(f"I(y + truth) ~ s(v, bs='{kind}')", data).fit(), data) < (0.06 if kind == "cr" else 0.2)


def test_smooth_df_and_sp_fix_smoothness(data):
    fit = lf.poisson("k ~ h + s(x, df=4.5) + s(z, by=h, df=2) + te(t, age, df=6) + s(g, bs='re')", data).fit()
    assert_allclose(fit.edf[:4], [4.5, 2, 2, 6], atol=1e-5)
    selected = lf.ols("y ~ s(x, k=7) + s(t, k=7)", data).fit()
    fixed = lf.ols("y ~ s(x, k=7, sp={}) + s(t, k=7, sp={})".format(*selected.sp), data).fit()
    assert_allclose(fixed.fittedvalues, selected.fittedvalues)
    assert lf.ols("y ~ s(x, k=7, sp=0)", data).fit().edf.iloc[0] == pytest.approx(6)


def test_smooth_terms_and_derivative_match_fit():
    data = make_curve_data(lambda x: np.sin(5 * x), n=2000, noise=0.1)
    fit = lf.ols("y ~ z + s(x)", data).fit()
    assert_allclose(fit.predict_terms(data).sum(axis=1) + fit.params["Intercept"], fit.fittedvalues, atol=1e-10)
    slope = fit.derivative("x", np.linspace(0.1, 0.9, 9))
    assert (np.abs(slope["derivative"] - 5 * np.cos(5 * slope.index)) < 4 * slope["se"]).all()
    assert fit.get_margeff().summary_frame().loc["x", "effect"] == pytest.approx(
        fit.derivative(at=data.x)["derivative"].mean()
    )


def test_smooth_collinear_terms_warn():
    data = make_curve_data(lambda x: np.sin(5 * x)).assign(twin=lambda data: data.x + 1e-3 * data.z)
    with pytest.warns(lf.RankWarning, match=r"linear part of s\(x\)"):
        assert_allclose(
            lf.ols("y ~ x + s(x)", data).fit().predict(data), lf.ols("y ~ s(x)", data).fit().fittedvalues, atol=1e-5
        )
    with pytest.warns(lf.LinferWarning, match="Concurvity"):
        fit = lf.ols("y ~ s(x) + s(twin)", data).fit()
    assert compute_rmse(fit, data) < 0.07 and fit.check_smooths()["concurvity"].min() > 0.99


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("s(g)", "'g' is not numeric"),
        ("s(I(0 * x))", "constant"),
        ("s(b)", "only 2 distinct"),
        ("s(w, k=5)", "k=5.*4 distinct"),
        ("s(x, bs='spline')", "bs='spline'"),
        ("s(x, m=3)", "no option 'm'"),
        ("s(x, knots=3)", "increasing numbers"),
        ("s(x, knots=[50, 60])", "between the knots"),
        ("s(x, k=5, knots=[-1, 0, 1])", "k=5, but there are 3 knots"),
        ("s(x, bs='tp', knots=[0, 1])", "knots= needs bs="),
        ("s(x, shape='round')", "shape='round'"),
        ("s(x, bs='fs')", "one variable and then the groups"),
        ("s(g, x, bs='fs')", "comes first"),
        ("s(x, 5)", "options by keyword"),
        ("s(x, df=3, sp=1)", "both fix"),
        ("s(x, k=5, df=8)", "between 1 and 4"),
        ("s(x, bs='cc', monotone='increasing')", "monotone="),
        ("s(x, bandwidth=1)", "is incompatible with"),
        ("s(x, z, bs='cr')", "one variable"),
        ("s(x, bs='re')", "needs a factor"),
    ],
)
def test_smooth_invalid_term_raises_with_term_name(data, term, message):
    with pytest.raises(lf.LinferError, match=message) as caught:
        lf.ols(f"y ~ {term}", data).fit()
    assert term in str(caught.value)


@pytest.mark.parametrize("which", ["link", "response"])
def test_plot_terms_has_one_panel_per_term(data, which):
    fit = lf.poisson("k ~ h + log(t) + s(x, by=h) + te(z, age) + s(g, bs='re')", data).fit()
    titles = [ax.get_title().split(", edf")[0] for ax in fit.plot_terms(which=which).axes if ax.get_title()]
    assert titles == ["s(x):h[no]", "s(x):h[yes]", "te(z, age)", "h", "log(t)", "s(g)"]


@pytest.mark.parametrize(
    ("term", "true_function", "max_rmse"),
    [
        ("s(x, monotone='increasing')", lambda data: 2 / (1 + np.exp(40 - 80 * data.x)), 0.06),
        ("s(x, bs='tp')", lambda data: np.sin(40 * np.pi * data.x), 0.12),
        ("s(x, bs='kernel')", lambda data: np.sin(40 * np.pi * data.x), 0.15),
        ("s(x, z)", lambda data: np.sin(8 * np.pi * data.x) * np.sin(8 * np.pi * data.z), 0.2),
    ],
)
def test_basis_dimension_increases_for_each_basis_type(term, true_function, max_rmse):
    data = make_curve_data(np.zeros_like, n=1000).assign(truth=true_function)
    assert compute_rmse(lf.ols(f"I(y + truth) ~ {term}", data).fit(), data) < max_rmse


def test_anova_linear_against_smooth_controls_type1_error():
    frames = [make_curve_data(lambda x: x, n=200, seed=seed) for seed in range(100)]
    pvalues = [
        lf.anova(lf.ols("y ~ x", data).fit(), lf.ols("y ~ s(x)", data).fit())["pvalue"].iloc[1] for data in frames
    ]
    assert np.mean(np.less(pvalues, 0.05)) <= 0.1


@pytest.mark.parametrize("family", ["poisson", lf.Tweedie(1.5)])
def test_smooth_zero_region_keeps_other_standard_errors(family):
    data = make_curve_data(np.zeros_like, n=1000).assign(
        k=lambda data: (data.x > 0.5) * np.random.default_rng(0).poisson(5, 1000)
    )
    assert 0.03 < lf.glm("k ~ s(x) + z", data, family).fit().bse["z"] < 0.15

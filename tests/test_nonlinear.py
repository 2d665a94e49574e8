"""Nonlinear least squares."""

import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close, make_dataset
from scipy import special
from scipy.optimize import least_squares

import linfer as lf
from linfer.linalg.dual import _DERIVATIVE_RULES, Dual

DECAY_FORMULA, START = "v ~ a + b * exp(-c * t)", {"a": 0, "b": 1, "c": 1}


def make_decay_data(row_count=120):
    data = make_dataset(row_count).drop(columns="b")
    return data.assign(v=1 + 5 * np.exp(-0.7 * data.t) + 0.1 * data.z)


@pytest.mark.parametrize("function", _DERIVATIVE_RULES, ids=lambda function: function.__name__)
def test_dual_derivatives_match_finite_differences(function):
    point = np.array([0.6, 0.35][: function.nin]) + (function is np.arccosh)
    actual = function(*(Dual(value, {j: 1.0}) for j, value in enumerate(point)))
    for j, step in enumerate(1e-6 * np.eye(len(point))):
        assert actual.partials[j] == pytest.approx((function(*point + step) - function(*point - step)) / 2e-6, abs=1e-8)


@pytest.mark.parametrize("method", ["lm", "gauss-newton", "newton"])
@pytest.mark.parametrize("row_count", [120, 60_000])
def test_nls_each_method_matches_scipy(method, row_count):
    data = make_decay_data(row_count)
    fit = lf.nls(DECAY_FORMULA, data, START, weights="w").fit(method)
    expected = least_squares(
        lambda p: np.sqrt(data.w) * (data.v - p[0] - p[1] * np.exp(-p[2] * data.t)),
        [1, 5, 0.7],
        "3-point",
        xtol=1e-14,
        ftol=1e-14,
    )
    np.testing.assert_allclose(fit.params, expected.x, rtol=1e-6)
    np.testing.assert_allclose(fit.cov_params(), np.linalg.inv(expected.jac.T @ expected.jac) * fit.scale, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3"}, {"cov_type": "cluster", "cov_kwds": {"groups": "age"}}])
def test_nls_linear_model_matches_ols(options):
    data = make_decay_data()
    fit = lf.nls("y ~ a + b * (h == 'yes') + c * log(t)", data, START, freq_weights="w", offset="z").fit(**options)
    ols_fit = lf.ols("y ~ h + log(t)", data, freq_weights="w", offset="z").fit(**options)
    assert_fits_close(fit, ols_fit)
    np.testing.assert_allclose(*(result.get_prediction(data.head()).summary_frame() for result in (fit, ols_fit)))
    np.testing.assert_allclose(
        *(result.get_margeff().summary_frame().iloc[:, :2] for result in (fit, ols_fit)), rtol=1e-6
    )
    np.testing.assert_allclose(*(result.get_influence().summary_frame() for result in (fit, ols_fit)), rtol=1e-6)


def test_nls_robust_linear_model_matches_rlm():
    data = make_decay_data()
    assert_fits_close(
        lf.nls("y ~ a + b * x + c * z", data, START, loss=lf.Tukey()).fit(), lf.rlm("y ~ x + z", data, lf.Tukey()).fit()
    )


def test_nls_callable_matches_formula(tmp_path):
    data = make_decay_data()

    def compute_decay_without_duals(t, a, b, c):
        return a + float(b) * np.exp(-np.asarray(c * t))

    for function in (lambda t, a, b, c: a + b * np.exp(-c * t), compute_decay_without_duals):
        fit = lf.nls(function, data, START, response="v").fit()
        assert_fits_close(fit, lf.nls(DECAY_FORMULA, data, START).fit())
    fit.save(tmp_path / "fit")
    np.testing.assert_allclose(lf.load(tmp_path / "fit", [compute_decay_without_duals]).predict(data), fit.fittedvalues)
    v, t = data.v, data.t  # noqa: F841
    assert_fits_close(lf.nls(DECAY_FORMULA, start=START).fit(), fit)


def test_nls_zero_base_and_overflow_converge():
    dose = np.repeat([0, 0.1, 1, 3, 10, 1e4], 3)
    data = pd.DataFrame({"dose": dose, "y": 2 * dose**0.7 / (3**0.7 + dose**0.7) + 0.01 * np.cos(np.arange(18))})
    fit = lf.nls("y ~ top / (1 + (half / dose) ^ hill)", data, {"top": 1, "half": 1, "hill": 1}).fit()
    np.testing.assert_allclose(fit.params, [2, 3, 0.7], rtol=0.03)
    data["y"] = special.expit(2 - dose) + 0.01 * np.cos(np.arange(18))
    np.testing.assert_allclose(
        lf.nls("y ~ 1 / (1 + exp(b * dose - a))", data, {"a": 1, "b": 2}).fit().params, [2, 1], rtol=0.03
    )


def test_nls_active_bound_is_enforced():
    data = make_decay_data()
    with pytest.warns(lf.LinferWarning, match="'c' lies on a bound"):
        fit = lf.nls(DECAY_FORMULA, data, START, bounds={"c": (0.9, None), "b": (0, 100)}).fit()
    np.testing.assert_allclose(fit.params, [*lf.ols("v ~ exp(-0.9 * t)", data).fit().params, 0.9])
    assert fit.conf_int(method="profile").loc["c", 0] == 0.9


def test_anova_nested_nls_gives_f_statistic():
    reduced, full = (
        lf.nls("v ~ b * exp(-c * t)", data := make_decay_data(), {"b": 1, "c": 1}).fit(),
        lf.nls(DECAY_FORMULA, data, START).fit(),
    )
    assert lf.anova(reduced, full)["statistic"].iloc[1] == pytest.approx((reduced.ssr - full.ssr) / full.scale)


@pytest.mark.parametrize(
    ("formula", "start", "message"),
    [
        ("v ~ a * exp(-rate * t)", {"a": 1}, "'rate' is not a column, and has no value in start"),
        ("v ~ a * exp(-x * t)", {"a": 1, "x": 1}, "'x' is both"),
        ("v ~ a * t", {"a": 1, "b": 1}, "does not use"),
        ("v ~ a * log(t - b)", {"a": 1, "b": 3}, "not finite at the start values.*where t is"),
        ("v ~ a * b * t", {"a": 1, "b": 1}, "cannot identify 'a', 'b'"),
        ("v ~ c + a * exp(b - t)", START | {"a": 1}, "cannot identify 'a', 'b'"),
        ("v ~ a + b * (t > 9)", {"a": 1, "b": 1}, "cannot identify 'b'"),
        ("v ~ a * g", {"a": 1}, "not one numeric column"),
        ("v ~ mean(a * t)", {"a": 1}, "other rows"),
        ("v ~ a * t", {"a": np.nan}, "start value of 'a'"),
        ("v ~ a * t", None, "requires start"),
        ("v ~ a * (t", {"a": 1}, "not a valid"),
    ],
)
def test_nls_invalid_input_raises(formula, start, message):
    rate = 2  # noqa: F841  (a local variable must not be used as a constant of the formula)
    with pytest.raises(lf.LinferError, match=message):
        lf.nls(formula, make_decay_data(), start).fit()


@pytest.mark.parametrize("seed", range(12))
def test_nls_breakpoint_model_reaches_local_minimum(seed):
    x = np.linspace(0, 10, 30)
    data = {"x": x, "y": 1 + 2 * np.maximum(x - 4, 0) + 0.5 * np.random.default_rng(seed).normal(size=30)}
    fit = lf.nls("y ~ a + b * maximum(x - c, 0)", data, {"a": 1, "b": 2, "c": 4.2}).fit()
    assert all(
        fit.ssr <= lf.ols(f"y ~ maximum(x - {fit.params['c'] + shift}, 0)", data).fit().ssr + 1e-10
        for shift in (-1e-3, 0, 1e-3)
    )

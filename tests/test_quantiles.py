"""Piecewise-linear costs against linear programming, and support vectors against their optimality conditions."""

import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close, make_dataset
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog, minimize

import linfer as lf

INVENTORY_LOSS = lf.PiecewiseLinear([-2, -0.5, 0, 1], [-3, -1, -0.2, 2, 6])


def solve_dual_linprog(X, y, cost, weights=None, lasso=None):
    """Return the minimum of the objective, computed from the dual linear programme."""
    weights, X = np.ones(len(y)) if weights is None else np.asarray(weights), sparse.csr_array(np.asarray(X))
    targets, columns = np.ravel(np.asarray(y) - cost.breaks[:, None]), [X.T] * len(cost.breaks)
    bounds = np.column_stack([0 * targets, np.outer(cost.jumps, weights).ravel()])
    if lasso is not None:
        targets, bounds = np.append(targets, 0 * lasso), np.vstack([bounds, np.outer(lasso, [-1, 1])])
        columns.append(sparse.eye_array(len(lasso)))
    solution = linprog(-targets, A_eq=sparse.hstack(columns), b_eq=-cost.slopes[0] * (X.T @ weights), bounds=bounds)
    return -solution.fun + cost.slopes[0] * weights @ y - weights.sum() * cost.jumps @ np.maximum(-cost.breaks, 0)


@given(
    st.integers(0, 10**6),
    st.integers(12, 300),
    st.sampled_from([0.001, 0.1, 0.5, 0.75, 0.99, INVENTORY_LOSS]),
    st.booleans(),
)
def test_quantreg_objective_matches_linprog(seed, n, q, ties):
    data = make_dataset(n, seed)
    data["y"] = data.k if ties else data.y + np.random.default_rng(seed).standard_cauchy(n)
    model = lf.quantreg("y ~ g + age" if ties else "y ~ g + age + x", data, weights="w")
    cost = q if q is INVENTORY_LOSS else lf.PiecewiseLinear.quantile(q)
    fit = model.fit(loss=cost)
    assert fit.objective == pytest.approx(solve_dual_linprog(model.exog, data.y, cost, data.w), rel=1e-9)
    assert fit.objective == pytest.approx(data.w @ cost(fit.resid)) and np.isfinite(fit.bse).all()


@pytest.mark.parametrize("q", [0.002, 0.5, 0.9, INVENTORY_LOSS])
@pytest.mark.parametrize("formula", ["y ~ x + z + g", "k ~ g + h", "zeros ~ x + z", "y ~ x + C(rare)", "wild ~ x + z"])
def test_quantreg_large_data_satisfies_subgradient_condition(formula, q):
    data = make_dataset(22_000, 1).sort_values("x")
    data = data.assign(
        zeros=data.k * (data.t > 3.5),
        rare=(data.t**8 < 1.01) + 2 * (data.t > 4.999),
        wild=data.y + np.exp(2 * data.x) * data.z**3,
    )
    model, cost = lf.quantreg(formula, data), q if q is INVENTORY_LOSS else lf.PiecewiseLinear.quantile(q)
    fit = model.fit(loss=cost)
    # Optimality: a subgradient, chosen for the rows at a breakpoint, must sum to zero.
    residuals, X = fit.resid.to_numpy(), model.exog.to_numpy()
    low, high = cost.slope(residuals - 1e-9), cost.slope(residuals + 1e-9)
    at_breakpoint = low < high
    rows, inverse_indices = np.unique(X[at_breakpoint], axis=0, return_inverse=True)
    bounds = np.column_stack([np.bincount(inverse_indices.ravel(), slopes[at_breakpoint]) for slopes in (low, high)])
    right_side = -low[~at_breakpoint] @ X[~at_breakpoint]
    assert linprog(np.zeros(len(rows)), A_eq=rows.T, b_eq=right_side, bounds=bounds, method="highs-ipm").success


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_quantreg_is_invariant_to_scale_shift_and_outliers(data, unit):
    fit = lf.quantreg("y ~ x + z", data).fit(0.3)
    rescaled_fit = lf.quantreg("y ~ x + z", data.assign(y=data.y * unit, x=(data.x + 1e6) / unit)).fit(0.3)
    np.testing.assert_allclose(rescaled_fit.tvalues[1:], fit.tvalues[1:], rtol=1e-6)
    outlier_fit = lf.quantreg("y ~ x + z", data.assign(y=data.y + 1e13 * (fit.resid > 1.5))).fit(0.3)
    np.testing.assert_allclose(outlier_fit.params, fit.params, rtol=1e-9)


@pytest.mark.parametrize("model", [lf.quantreg, lf.rlm])
def test_exact_fit_has_zero_standard_errors(data, model):
    for y, params in ((2 + 3 * data.x, [2, 3]), (0 * data.x, [0, 0]), (0 * data.x + 7, [7, 0])):
        fit = model("y ~ x", data.assign(y=y)).fit()
        np.testing.assert_allclose([*fit.params, *fit.bse], [*params, 0, 0], atol=1e-12)
        assert "x" in str(fit)


@pytest.mark.parametrize("model", [lf.quantreg, lf.rlm])
def test_freq_weights_and_offset_match_transformed_data(data, model):
    assert_fits_close(
        model("y ~ x + z", data, freq_weights="w", offset="t").fit(),
        model("I(y - t) ~ x + z", data.loc[data.index.repeat(data.w)]).fit(),
    )


def test_quantreg_multiple_quantiles_match_single_fits(data):
    model = lf.quantreg("y ~ x + z", data)
    fits = model.fit([0.25, 0.75])
    pd.testing.assert_series_equal(fits.params[0.75], model.fit(0.75).params, check_names=False)
    assert fits.predict(data.head()).shape == (5, 2) and len(fits.plot().axes) == 3 and "0.75" in str(fits)


@pytest.mark.parametrize("cov_type", ["kernel", "iid", "HC1"])
def test_quantreg_intervals_have_nominal_coverage(cov_type):
    fits = (lf.quantreg("y ~ x + z", make_dataset(400, seed)).fit(0.7, cov_type=cov_type) for seed in range(100))
    covered = [abs(fit.params["x"] - 0.5) < 1.96 * fit.bse["x"] for fit in fits]
    assert 0.85 < np.mean(covered) <= 1


@pytest.mark.parametrize("n", [150, 14_000])
def test_quantreg_lasso_matches_linprog(n):
    data = make_dataset(n)
    model = lf.quantreg("y ~ x + z + age + t + g", data)
    fit, X = model.fit(0.6, penalty=lf.Lasso(0.04)), model.exog
    strengths = 0.04 * n * X.std(ddof=0).to_numpy()
    assert fit.objective + strengths @ np.abs(fit.params) == pytest.approx(
        solve_dual_linprog(X, data.y, fit.loss, lasso=strengths), rel=1e-9
    )
    assert (fit.params == 0).any() and fit.params["x"] != 0


@pytest.mark.parametrize("alpha", [0.003, 0.03, 0.09])
def test_quantreg_group_lasso_reaches_minimum(data, alpha):
    model = lf.quantreg("y ~ g + x", data)
    fit, X = model.fit(penalty=lf.GroupLasso(alpha)), model.exog.to_numpy()

    def compute_objective(b):
        return np.abs(data.y.to_numpy() - X @ b).mean() / 2 + alpha * (
            np.sqrt(2) * (X[:, 1:3] @ b[1:3]).std() + (X[:, 3] * b[3]).std()
        )

    assert (
        compute_objective(fit.params.to_numpy())
        <= minimize(compute_objective, fit.params + 0.01, method="Nelder-Mead", tol=1e-12).fun + 1e-9
    )
    assert (fit.params.iloc[1:3] == 0).all() == (alpha == 0.09)


@pytest.mark.parametrize("model", [lf.quantreg, lf.rlm])
def test_smooth_with_outliers_keeps_df_and_accuracy(model):
    data = make_dataset(600)
    data["y"] = np.sin(1.5 * data.t) + 0.2 * data.z + 30 * (data.age > 76)
    fit = model("y ~ s(t, df=6) + x", data).fit()
    assert (
        fit.edf["s(t)"] == pytest.approx(6, abs=1e-4) and np.abs(fit.fittedvalues - np.sin(1.5 * data.t)).mean() < 0.06
    )
    assert lf.anova(fit)["pvalue"]["s(t)"] < 1e-10 and fit.plot_terms()


@pytest.mark.parametrize(("n", "epsilon", "C"), [(60, 0.3, 1.0), (80, 0.0, 0.01), (40, 1.0, 100.0), (15_000, 0.5, 0.1)])
def test_svr_satisfies_kkt_conditions(n, epsilon, C):
    data = make_dataset(n)
    model = lf.svr("y ~ x + z + age", data, epsilon=epsilon, C=C)
    fit, X = model.fit(), model.exog.to_numpy()
    residuals, tolerance = fit.resid.to_numpy(), 1e-7
    low, high = (1.0 * (v > epsilon) - (v < -epsilon) for v in (residuals - tolerance, residuals + tolerance))
    required_score, at_breakpoint = np.append(0, fit.params[1:]) / C - low[low == high] @ X[low == high], low < high
    duals = np.linalg.lstsq(X[at_breakpoint].T, required_score)[0]
    np.testing.assert_allclose(duals @ X[at_breakpoint], required_score, atol=1e-5)
    assert ((low[at_breakpoint] - 1e-6 <= duals) & (duals <= high[at_breakpoint] + 1e-6)).all()
    assert list(fit.support) == list(data.index[(low != 0) | (high != 0)])
    assert fit.objective == pytest.approx(
        (fit.params[1:] ** 2).sum() / 2 + C * np.maximum(np.abs(residuals) - epsilon, 0).sum()
    )


@pytest.mark.parametrize(("epsilon", "C"), [(0.1, 1.0), (0.5, 0.001), (9.0, 1.0)])
def test_svr_matches_sklearn(data, epsilon, C):
    from sklearn.svm import SVR

    fit, expected = (
        lf.svr("y ~ x + z", data, epsilon=epsilon, C=C).fit(),
        SVR(kernel="linear", epsilon=epsilon, C=C, tol=1e-9).fit(data[["x", "z"]], data.y),
    )
    np.testing.assert_allclose(fit.params, [*expected.intercept_, *expected.coef_[0]], atol=1e-5)
    assert list(fit.support) == list(expected.support_)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: lf.quantreg("y ~ x", data).fit(1), "q must be"),
        (lambda data: lf.quantreg("y ~ x", data).fit([0.5, 50]), "not 50"),
        (lambda data: lf.quantreg("y ~ x", data).fit([]), "q must be"),
        (lambda data: lf.quantreg("y ~ x", data).fit(0.5, loss=INVENTORY_LOSS), "either"),
        (lambda data: lf.PiecewiseLinear([0, 1], [-1, 2, 1]), "non-decreasing"),
        (lambda data: lf.PiecewiseLinear([0], [1, 2]), "no well-defined minimum"),
        (lambda data: lf.PiecewiseLinear([1, 0], [-1, 0, 1]), "strictly increasing"),
        (lambda data: lf.quantreg("y ~ s(x, shape='convex')", data), "without monotone= or shape="),
        (lambda data: lf.quantreg("y ~ x", data).fit(penalty=lf.L0(0.1)), "L0 is not supported"),
        (lambda data: lf.svr("y ~ x", data).fit().pvalues, "no standard errors"),
        (lambda data: lf.svr("y ~ x", data, C=0), "C must"),
    ],
)
def test_piecewise_linear_invalid_input_raises(data, call, message):
    with pytest.raises(lf.LinferError, match=message):
        call(data)


def test_svr_constant_response_fits_intercept_only():
    fit = lf.svr("y ~ x + z", make_dataset(40).assign(y=0.1)).fit()
    np.testing.assert_allclose(fit.params, [0.1, 0, 0], atol=1e-7)

"""Penalised fits against their optimality conditions, closed forms and exhaustive search."""

import itertools

import numpy as np
import pandas as pd
import pytest
from conftest import make_dataset
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import linfer as lf

PREDICTORS = "x + z + age + t + g + h"
MODELS = [("y", "gaussian"), ("k", "poisson"), ("b", "binomial"), ("pos", lf.Gamma("log")), ("k", "negative_binomial")]


def make_regression(n, p, seed=0, nonzero_count=5):
    rng = np.random.default_rng(seed)
    X = 0.6 * rng.normal(size=(n, 1)) + 0.8 * rng.normal(size=(n, p))
    true_coef = np.r_[np.resize([1.0, -1.0], nonzero_count), np.zeros(p - nonzero_count)]
    return X @ true_coef + rng.normal(size=n), X, true_coef


def compute_standardised_score(fit, X, y, weights):
    """Return the gradient of -deviance / (2 n), the coefficients and `X`, all on the standardised scale."""
    eta, mu, family = fit.predict(which="link").to_numpy(), fit.fittedvalues.to_numpy(), fit.family
    score = weights * (y - mu) * family.link.slope(eta, mu) / family.variance(mu) / weights.sum()
    centred = X - np.average(X, axis=0, weights=weights)
    std = np.sqrt(np.average(centred**2, axis=0, weights=weights))
    assert abs(score.sum()) < 1e-7
    return score @ centred / std, fit.params.to_numpy()[1:] * std, centred / std


@given(st.sampled_from(MODELS), st.integers(0, 999), st.sampled_from([0.0, 0.3, 1.0]), st.floats(1e-3, 0.3))
def test_elastic_net_satisfies_kkt_conditions(model, seed, l1_ratio, alpha):
    data = make_dataset(seed=seed)
    model, y = (
        lf.glm(f"{model[0]} ~ {PREDICTORS} + offset(z / 3)", data, model[1], weights="w"),
        data[model[0]].to_numpy(),
    )
    fit = model.fit(penalty=lf.ElasticNet(alpha, l1_ratio, weights={"age": 0, "t": 2}))
    negative_gradient, coef, _ = compute_standardised_score(fit, model.exog.to_numpy()[:, 1:], y, data.w.to_numpy())
    strength = alpha * np.array([{"age": 0, "t": 2}.get(name, 1) for name in fit.params.index[1:]])
    negative_gradient -= strength * (1 - l1_ratio) * coef
    assert_allclose(negative_gradient[coef != 0], (strength * l1_ratio * np.sign(coef))[coef != 0], atol=1e-6)
    assert (np.abs(negative_gradient) <= strength * l1_ratio + 1e-6).all()


@given(st.sampled_from(MODELS), st.integers(0, 999), st.floats(1e-2, 0.2))
def test_group_lasso_satisfies_kkt_conditions_for_any_contrast(model, seed, alpha):
    data = make_dataset(seed=seed, levels=5)
    models = [lf.glm(f"{model[0]} ~ {g} + bs(x, df=4) + z", data, model[1]) for g in ("g", "C(g, Sum)")]
    fit, other = (candidate.fit(penalty=lf.GroupLasso(alpha)) for candidate in models)
    assert_allclose(fit.fittedvalues, other.fittedvalues, rtol=1e-5)
    negative_gradient, coef, columns = compute_standardised_score(
        fit, models[0].exog.to_numpy()[:, 1:], data[model[0]].to_numpy(), np.ones(120)
    )
    for group in (slice(0, 4), slice(4, 8), slice(8, 9)):
        cholesky_factor = np.linalg.cholesky(columns[:, group].T @ columns[:, group] / 120)
        group_score, group_coef, bound = (
            np.linalg.solve(cholesky_factor, negative_gradient[group]),
            cholesky_factor.T @ coef[group],
            alpha * np.sqrt(len(cholesky_factor)),
        )
        assert np.linalg.norm(group_score) <= bound + 1e-6 and (coef[group].all() or not coef[group].any())
        assert_allclose(group_score * np.linalg.norm(group_coef), bound * group_coef, atol=1e-6)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_lasso_path_wide_design_is_optimal(to_matrix, family):
    y, X, _ = make_regression(80, 900)
    X[np.abs(X) < 0.7], y = 0, y if family == "gaussian" else 1.0 * (y > 0)
    model = lf.GLM(y, lf.add_constant(to_matrix(X)), family)
    path = model.fit_path(lf.Lasso())
    assert not path.params.iloc[0, 1:].any() and path.params.iloc[1, 1:].any()
    for alpha, coef in path.params.iterrows():
        negative_gradient = (
            (y - model.family.link.inverse(coef.iloc[0] + X @ coef.to_numpy()[1:])) @ X / (80 * X.std(axis=0))
        )
        assert np.abs(negative_gradient).max() == pytest.approx(alpha, rel=1e-2)


def test_group_lasso_multiple_responses_share_support(data):
    fit = lf.ols("y + log(pos) ~ x + z + age + t", data).fit(penalty=lf.GroupLasso(0.15))
    assert ((fit.params == 0).sum(axis=1) % 2 == 0).all() and (fit.params == 0).any(axis=None)
    X = data[["x", "z", "age", "t"]]
    score_norms = np.linalg.norm(((X - X.mean()) / X.std(ddof=0)).T @ fit.resid / 120, axis=1)
    assert_allclose(score_norms[fit.params["y"][1:] != 0], 0.15, rtol=1e-6)
    assert lf.ols("y + log(pos) ~ x + z + age", data).fit(penalty=lf.GroupLasso()).params.loc["x"].all()


@pytest.mark.parametrize(("n", "p"), [(100, 8), (40, 150)])
def test_ridge_posterior_matches_closed_form(n, p):
    y, X, _ = make_regression(n, p)
    X = lf.add_constant(X + 3)
    model, penalty_matrix = lf.OLS(y, X), n * np.diag(X.var(axis=0))
    fit, inverse = model.fit(penalty=lf.Ridge(0.3)), np.linalg.inv(X.T @ X + 0.3 * penalty_matrix)
    assert_allclose(fit.params, inverse @ X.T @ y, atol=1e-9)
    assert_allclose(fit.cov_params(), fit.scale * inverse, atol=1e-9)
    assert fit.df_model + 1 == pytest.approx(np.trace(inverse @ X.T @ X)) and "posterior" in str(fit.summary())
    assert_allclose(model.fit_path(lf.Ridge(), [3, 0.3]).params.loc[0.3], fit.params, atol=1e-9)

    def compute_evidence_criterion(log_alpha):
        matrix = X.T @ X + np.exp(log_alpha) * penalty_matrix
        return (
            (n - 1) * np.log(y @ y - y @ X @ np.linalg.solve(matrix, X.T @ y))
            + np.linalg.slogdet(matrix)[1]
            - p * log_alpha
        )

    best = optimize.minimize_scalar(compute_evidence_criterion, bounds=(-9, 6)).fun
    assert compute_evidence_criterion(np.log(model.fit(penalty=lf.Ridge("evidence")).alpha)) < best + 1e-4


@pytest.mark.parametrize(("n", "p"), [(100, 8), (40, 150)])
def test_principal_components_match_svd(n, p):
    y, X, _ = make_regression(n, p)
    standardised = (X - X.mean(axis=0)) / X.std(axis=0)
    components, model = np.linalg.svd(standardised)[2][:3].T, lf.OLS(y, lf.add_constant(X))
    expected = components @ np.linalg.lstsq(standardised @ components, y)[0] / X.std(axis=0)
    assert_allclose(model.fit(penalty=lf.PrincipalComponents(3)).params[1:], expected, atol=1e-9)
    assert (
        model.fit(penalty=lf.PrincipalComponents()).alpha
        == model.fit_path(lf.PrincipalComponents()).cross_validate()["mean"].idxmin()
    )


def test_l0_usually_matches_exhaustive_search():
    optimal_count = 0
    for seed in range(20):
        y, X, _ = make_regression(40, 8, seed)
        X = lf.add_constant(X)
        subsets = ([0, *subset] for size in range(9) for subset in itertools.combinations(range(1, 9), size))
        best = min(np.linalg.lstsq(X[:, s], y)[1][0] / 80 + 0.05 * (len(s) - 1) for s in subsets)
        fit = lf.OLS(y, X).fit(penalty=lf.L0(0.05))
        optimal_count += fit.ssr / 80 + 0.05 * np.count_nonzero(fit.params[1:]) < best + 1e-9
    assert optimal_count >= 19


@pytest.mark.parametrize("penalty", [lf.MCP, lf.SCAD, lf.Bridge, lf.L0])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_nonconvex_penalty_recovers_support_with_low_bias(penalty, family):
    y, X, true_coef = make_regression(600, 30)
    model = lf.GLM(y if family == "gaussian" else y > 0, lf.add_constant(X), family)
    fit = model.fit(penalty=penalty("bic"))
    assert list(fit.params[1:] != 0) == list(true_coef != 0)
    assert_allclose(fit.params[:6][1:], fit.refit().params[1:], rtol=0.15)


def test_cross_validate_matches_per_fold_fits(data):
    data.loc[:2, "g"], folds, alphas = "rare", np.arange(120) // 30, [0.2, 0.02]
    table = lf.poisson("k ~ g + x", data).fit_path(lf.Lasso(), alphas).cross_validate(folds)
    X = lf.poisson("k ~ g + x", data).exog
    for alpha in alphas:
        fits = [lf.GLM(data.k[folds != f], X[folds != f], "poisson").fit(penalty=lf.Lasso(alpha)) for f in range(4)]
        errors = [fit.evaluate((data.k[folds == f], X[folds == f]))["mean_deviance"] for f, fit in enumerate(fits)]
        assert_allclose(table.loc[alpha], [np.mean(errors), np.std(errors, ddof=1) / 2], rtol=1e-4)


def test_path_select_applies_rules_and_extends_grid(data):
    path = lf.ols(f"y ~ {PREDICTORS}", data).fit_path(lf.Lasso())
    table, best, one_se_fit = path.cross_validate(), path.select(), path.select("cv1se")
    assert (
        best.alpha
        == table["mean"].idxmin()
        == lf.ols(f"y ~ {PREDICTORS}", data).fit(penalty=lf.Lasso()).alpha
        < one_se_fit.alpha
    )
    assert path.plot("norm").axes[0].get_legend().get_texts()[0].get_text() == "x" and path.plot_validation()
    low_noise_model = lf.ols("I(1e4 * x + z + y / 100) ~ x + z + t", data)
    assert low_noise_model.fit(penalty=lf.Lasso()).params["z"] == pytest.approx(1, abs=0.02)


def test_lasso_handles_degenerate_columns_and_responses(data):
    expected = lf.ols("y ~ x + z", data).fit(penalty=lf.Lasso(0.05))
    fit = lf.ols("y ~ I(x + 1e9) + z + twin + one", data.assign(twin=data.z, one=0.1)).fit(penalty=lf.Lasso(0.05))
    assert_allclose(fit.fittedvalues, expected.fittedvalues, atol=1e-5)
    assert fit.params["one"] == 0 and list(lf.ols("y ~ x", data.assign(y=2.0)).fit(penalty=lf.Lasso()).params) == [2, 0]
    assert 0 < lf.logit("I(x > 0) ~ x + z", data).fit(penalty=lf.Lasso()).params["x"] < np.inf


def test_lasso_with_smooth_keeps_edf_and_round_trips(data, tmp_path):
    fit = lf.poisson("k ~ s(x) + z + age + t + h", data).fit(penalty=lf.Lasso(0.15))
    assert (fit.params == 0).any() and fit.edf["s(x)"] >= 1 and fit.plot_terms()
    for candidate in (fit, fit.refit()):
        candidate.save(tmp_path / "fit")
        loaded = lf.load(tmp_path / "fit")
        assert str(loaded.summary()) == str(candidate.summary()) and loaded.alpha == 0.15
        assert_allclose(loaded.predict(data), candidate.fittedvalues)


def test_lasso_inference_raises_and_suggests_debiased(data):
    fit = lf.ols(f"y ~ {PREDICTORS}", data).fit(penalty=lf.Lasso(0.1))
    inference_calls = [
        lambda f: f.pvalues,
        lambda f: f.conf_int(),
        lambda f: f.t_test("x"),
        lf.anova,
        lambda f: f.get_margeff(),
    ]
    for results, inference_call in itertools.product(
        (fit, fit.refit()), [*inference_calls, lambda f: f.get_prediction(data)]
    ):
        with pytest.raises(lf.LinferError, match="debiased"):
            inference_call(results)
    assert list(fit.refit().params.index) == list(fit.params.index[fit.params != 0])
    assert_allclose(fit.debiased().pvalues, lf.ols(f"y ~ {PREDICTORS}", data).fit().pvalues)


def test_debiased_intervals_wide_design_have_nominal_coverage():
    covered = []
    for seed in range(12):
        y, X, true_coef = make_regression(100, 150, seed)
        bounds = lf.OLS(y, lf.add_constant(X)).fit(penalty=lf.Lasso(0.1)).debiased().conf_int()[1:]
        covered.append(pd.Series(true_coef, bounds.index).between(bounds[0], bounds[1]))
    covered = np.array(covered)
    assert covered[:, :5].mean() > 0.85 and 0.92 < covered[:, 5:].mean() < 0.98


@pytest.mark.parametrize(
    "call",
    [
        lambda model: lf.Lasso(-1),
        lambda model: lf.Lasso("gcv"),
        lambda model: lf.ElasticNet(0.1, l1_ratio=1.5),
        lambda model: lf.Bridge(0.1, q=1),
        lambda model: model.fit(penalty=lf.Lasso(weights={"nothing": 0})),
        lambda model: model.fit(penalty=lf.Lasso(), cov_type="HC1"),
        lambda model: model.fit(penalty=lf.PrincipalComponents(5)),
        lambda model: model.fit_path(lf.Lasso()).cross_validate(121),
    ],
)
def test_penalty_invalid_arguments_raise(data, call):
    with pytest.raises(lf.LinferError):
        call(lf.ols("y ~ x + z", data))

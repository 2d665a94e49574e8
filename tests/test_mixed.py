"""Test mixed models against dense formulas, numerical integration and closed forms."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import linfer as lf
from linfer.inference.mixed.anova import compute_boundary_pvalue
from linfer.linalg.grouped import factorization, sparse
from linfer.solvers.mixed import fitting

DENTAL, SEIZURES = lf.datasets.load("dental"), lf.datasets.load("seizures")


def make_grouped_data(row_count=240, group_count=20, seed=0):
    """Return rows with the crossed groupings g and h, a between-group column arm, and a response for each family."""
    rng = np.random.default_rng(seed)
    g, h = rng.integers(group_count, size=row_count), rng.integers(7, size=row_count)
    x, z = rng.normal(size=(2, row_count))
    eta = 0.4 * x + 0.7 * rng.normal(size=group_count)[g] + 0.5 * rng.normal(size=7)[h]
    eta += 0.4 * rng.normal(size=group_count)[g] * x + 0.5 * np.sin(2 * z)
    return pd.DataFrame(
        {
            "g": g,
            "h": h,
            "x": x,
            "z": z,
            "arm": g % 2,
            "w": rng.integers(1, 4, row_count),
            "y": eta + rng.normal(size=row_count),
            "k": rng.poisson(rng.gamma(4, np.exp(eta) / 2)),
            "b": rng.binomial(1, special.expit(eta)),
            "positive": rng.gamma(3, np.exp(eta)),
            "fraction": rng.beta(10 * special.expit(eta), 10 * special.expit(-eta)),
        }
    )


DATA = make_grouped_data()


def build_response_covariance(fit, data, weights=1.0):
    """Return the dense covariance of the response, for effects that are an intercept or a column of `data`."""
    covariance = fit.scale * np.eye(len(data)) / np.asarray(weights)
    for name, block in fit.random_covariance.items():
        codes = data.groupby(name.split(":")).ngroup().to_numpy()
        values = data.assign(Intercept=1.0)[block.columns].to_numpy()
        covariance += (codes[:, None] == codes) * (values @ block.to_numpy() @ values.T)
    return covariance


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("terms", ["(1 | g)", "(x | g)", "(x || g)", "(x + z | g) + (1 | h)", "(1 | g/h)"])
def test_linear_fit_matches_dense_generalised_least_squares(terms, reml):
    fit = lf.mixedlm(f"y ~ x + {terms}", DATA, weights="w").fit(reml=reml)
    X, covariance = np.column_stack([np.ones(len(DATA)), DATA.x]), build_response_covariance(fit, DATA, DATA.w)
    information = X.T @ np.linalg.solve(covariance, X)
    coef = np.linalg.solve(information, X.T @ np.linalg.solve(covariance, DATA.y))
    llf = stats.multivariate_normal(X @ coef, covariance).logpdf(DATA.y)
    llf -= reml * np.linalg.slogdet(information / (2 * np.pi))[1] / 2
    assert_allclose(fit.params, coef, rtol=1e-6)
    assert_allclose(fit.cov_params(), np.linalg.inv(information), rtol=1e-5)
    assert fit.llf == pytest.approx(llf, abs=1e-5)
    assert_allclose(fit.resid, fit.scale / DATA.w * np.linalg.solve(covariance, DATA.y - X @ coef), atol=1e-5)


def test_balanced_design_matches_analysis_of_variance():
    fit = lf.mixedlm("distance ~ sex + age + (1 | child)", DENTAL).fit(tol=1e-13)
    between = lf.ols("distance ~ sex", DENTAL.groupby(["child", "sex"], as_index=False).distance.mean()).fit()
    within = lf.ols("distance ~ child + age", DENTAL).fit()
    assert_allclose([fit.scale, fit.cov_re.iloc[0, 0]], [within.scale, between.scale - within.scale / 4], rtol=1e-6)
    assert_allclose(fit.df_denom[["sex[T.male]", "age"]], [25, 80], rtol=1e-3)
    assert_allclose(fit.conf_int().loc["sex[T.male]"], between.conf_int().loc["sex[T.male]"], rtol=1e-4)
    assert fit.icc == pytest.approx(fit.cov_re.iloc[0, 0] / (fit.cov_re.iloc[0, 0] + fit.scale))


def test_default_quadrature_matches_numerical_integration():
    data = SEIZURES.assign(b=SEIZURES.seizures > 4, x=SEIZURES.visit, g=SEIZURES.patient)
    fit = lf.logit("b ~ x + (1 | g)", data).fit()
    deviation, llf = np.sqrt(fit.cov_re.iloc[0, 0]), 0.0
    effects = np.linspace(-9, 9, 601)
    for _, group in data.assign(eta=fit.predict(data, "link", random_effects=False)).groupby("g"):
        signed = (2 * group.b.to_numpy()[:, None] - 1) * (group.eta.to_numpy()[:, None] + deviation * effects)
        llf += np.log(integrate.trapezoid(special.expit(signed).prod(axis=0) * stats.norm.pdf(effects), effects))
    assert deviation > 2 and fit.llf == pytest.approx(llf, abs=1e-4)


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ x + s(z, k=6) + (x | g) + (1 | h)", lf.Gaussian(), {}),
        ("y ~ x + s(z, k=6) + (x | g)", lf.Gaussian(), {"reml": False}),
        ("b ~ x + (x | g) + (1 | h)", lf.Binomial("probit"), {}),
        ("k ~ x + s(z, k=6) + (1 | g)", lf.NegativeBinomial(), {"n_quadrature": 5}),
        ("positive ~ x + (1 | g) + (1 | h)", lf.Gamma("log"), {}),
        ("fraction ~ x + (1 | g)", lf.Beta(), {"n_quadrature": 3}),
        ("k ~ x + (1 | g)", lf.Tweedie(), {"n_quadrature": 1}),
    ],
)
def test_marginal_likelihood_gradient_matches_central_differences(formula, family, options, monkeypatch):
    starts, minimise = [], fitting.minimise_criterion
    monkeypatch.setattr(
        fitting, "minimise_criterion", lambda *arguments: starts.append(arguments[1]) or minimise(*arguments)
    )
    lf.glm(formula, DATA, family, weights=None if family.discrete else "w").fit(**options)
    likelihood, point = starts[0].likelihood, starts[0].point
    origin = likelihood.evaluate(point)
    errors = 1 / np.sqrt(origin.expected_information.diagonal())
    steps = np.diag(1e-3 * errors)
    differences = [likelihood.evaluate(point + step).value - likelihood.evaluate(point - step).value for step in steps]
    assert_allclose(origin.gradient * errors, np.array(differences) / 2e-3, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("formula", ["y ~ x + (x | g) + (1 | h)", "y ~ x + (1 | g) + (1 | g:h) + (z | h)"])
def test_sparse_factorization_matches_dense(formula, monkeypatch):
    expected = lf.mixedlm(formula, DATA).fit()
    monkeypatch.setattr(factorization, "MAX_DENSE_SIZE", 0)
    fit = lf.mixedlm(formula, DATA).fit()
    assert_fits_close(fit, expected)
    assert fit.llf == pytest.approx(expected.llf, abs=1e-8)
    assert_allclose(fit.random_effects_se["h"], expected.random_effects_se["h"], rtol=1e-5, atol=1e-8)


def test_iterative_factorization_is_within_a_small_fraction_of_a_standard_error(monkeypatch):
    data = make_grouped_data(3000, 300).assign(h=lambda data: data.h + 7 * (np.arange(3000) % 10))
    expected = lf.mixedlm("y ~ x + (1 | g) + (1 | h)", data).fit()
    monkeypatch.setattr(factorization, "MAX_DENSE_SIZE", 0)
    monkeypatch.setattr(sparse, "analyse_pattern", lambda pattern: None)
    fit = lf.mixedlm("y ~ x + (1 | g) + (1 | h)", data).fit()
    assert "iterative" in str(fit.summary())
    assert (abs(fit.params - expected.params) < 0.01 * expected.bse).all()
    assert_allclose(fit.bse, expected.bse, rtol=0.01)


@settings(max_examples=12)
@given(st.integers(0, 1000), st.integers(-6, 6), st.integers(-6, 6), st.floats(-1e4, 1e4))
def test_change_of_units_and_origin_preserves_fit(seed, x_exponent, y_exponent, origin):
    data = make_grouped_data(80, 8, seed)
    changed = data.assign(x=(data.x + origin) * 10.0**x_exponent, y=data.y * 10.0**y_exponent)
    expected, fit = (lf.mixedlm("y ~ x + (x | g)", frame).fit() for frame in (data, changed))
    assert_allclose(fit.fittedvalues / 10.0**y_exponent, expected.fittedvalues, atol=1e-3)
    assert fit.tvalues["x"] == pytest.approx(expected.tvalues["x"], rel=1e-3)


def test_zero_variance_is_exact_and_gives_least_squares():
    data = DATA.assign(y=DATA.y - DATA.groupby("g").y.transform("mean"))
    fit = lf.mixedlm("y ~ 1 + (1 | g)", data).fit()
    assert fit.is_singular and fit.cov_re.iloc[0, 0] == 0 and "singular" in str(fit.summary())
    assert_allclose(fit.bse, lf.ols("y ~ 1", data).fit().bse, rtol=1e-6)
    assert fit.variance_components().iloc[0, :2].tolist() == [0, 0]
    assert fit.test_random_effects()["pvalue"].iloc[0] == 1


def test_perfect_correlation_is_exact():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(10), 4), np.tile([-1.0, -1, 1, 1], 10)
    y = rng.normal(size=10)[g] * (2 + x) + np.tile([1, -1], 20) * rng.normal(size=20).repeat(2)
    fit = lf.mixedlm("y ~ x + (x | g)", pd.DataFrame({"y": y, "x": x, "g": g})).fit()
    assert fit.is_singular and fit.variance_components().loc[("g", "cor(Intercept, x)"), "estimate"] == 1


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + (1 | one)", r"\(1 \| one\)"),
        ("y ~ x + (1 | row)", r"\(1 \| row\).*one row"),
        ("y ~ x + (arm | g)", r"\(arm \| g\).*constant within"),
        ("y ~ x + (1 | g) + (x | g)", r"\(x \| g\)"),
        ("y ~ x + (1 | g) + (1 | copy)", "same term"),
        ("y ~ C(g) + (1 | g)", "either fixed or random"),
        ("arm ~ x + (1 | g)", "exactly"),
        ("y ~ x", "no random term"),
    ],
)
def test_unidentified_term_raises_error_naming_it(formula, message):
    with pytest.raises(lf.LinferError, match=message):
        lf.mixedlm(formula, DATA.assign(one=1, row=np.arange(len(DATA)), copy=DATA.g + 1)).fit()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("k ~ x + (1 | g)", {"reml": True}, "reml=True requires"),
        ("k ~ x + (x | g)", {"n_quadrature": 5}, "single scalar"),
        ("k ~ x", {"n_quadrature": 5}, "requires a random term"),
        ("k ~ x + (1 | g)", {"cov_type": "HC1"}, "cov_type='HC1'"),
        ("k ~ x + (1 | g)", {"penalty": lf.Lasso(0.1)}, "penalty="),
    ],
)
def test_inapplicable_option_raises(formula, options, message):
    with pytest.raises(lf.LinferError, match=message):
        lf.poisson(formula, DATA).fit(**options)


def test_groups_with_one_outcome_each_raise_separation():
    with pytest.raises(lf.LinferError, match="Separation"):
        lf.logit("arm ~ x + (1 | g)", DATA).fit()


def test_bar_inside_call_is_logical_or():
    fit = lf.ols("y ~ I((x > 1) | (z > 1))", DATA).fit()
    assert_fits_close(fit, lf.ols("y ~ either", DATA.assign(either=(DATA.x > 1) | (DATA.z > 1))).fit())


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({"groups": "g"}, "(1 | g)"),
        ({"groups": DATA.g.to_numpy(), "re_formula": "~x"}, "(x | g)"),
        ({"groups": "g", "re_formula": "1", "vc_formula": {"h": "0 + C(h)"}}, "(1 | g/h)"),
    ],
)
def test_statsmodels_arguments_match_formula_terms(options, terms):
    assert_fits_close(lf.mixedlm("y ~ x", DATA, **options).fit(), lf.mixedlm(f"y ~ x + {terms}", DATA).fit())


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("b", "binomial")])
def test_random_smooth_matches_random_term(response, family):
    fit, expected = (lf.glm(f"{response} ~ arm + {term}", DATA, family).fit() for term in ("s(g, bs='re')", "(1 | g)"))
    assert_fits_close(fit, expected)
    assert_allclose(fit.conf_int(), expected.conf_int())
    assert fit.sp.iloc[0] == pytest.approx(fit.scale / expected.cov_re.iloc[0, 0])


def test_frequency_weights_match_repeated_rows():
    fit = lf.poisson("k ~ x + (x | g)", DATA, freq_weights="w").fit()
    expected = lf.poisson("k ~ x + (x | g)", DATA.loc[DATA.index.repeat(DATA.w)]).fit()
    assert_fits_close(fit, expected, 1e-4)
    assert fit.llf == pytest.approx(expected.llf)


def test_prediction_for_unseen_group_includes_group_variance():
    fit = lf.mixedlm("distance ~ age + (age | child)", DENTAL).fit()
    new, row = pd.DataFrame({"age": [12], "child": ["unseen"]}), np.array([1, 12])
    population, unseen = (fit.get_prediction(new, random_effects=flag).summary_frame() for flag in (False, True))
    assert unseen["mean"].iloc[0] == pytest.approx(row @ fit.params)
    assert population["mean_se"].iloc[0] ** 2 == pytest.approx(row @ fit.cov_params() @ row)
    assert unseen["mean_se"].iloc[0] ** 2 == pytest.approx(row @ (fit.cov_params() + fit.cov_re) @ row)
    assert fit.predict(new[["age"]], random_effects=False).iloc[0] == pytest.approx(row @ fit.params)


def test_marginal_effect_describes_population():
    fit = lf.mixedlm("distance ~ age + (age | child)", DENTAL).fit()
    effect = fit.get_margeff().summary_frame().loc["age"]
    assert_allclose(effect[["effect", "se"]], [fit.params["age"], fit.bse["age"]], rtol=1e-6)


def test_likelihood_ratio_of_variance_refits_and_halves_pvalue():
    plain, mixed = lf.ols("y ~ x", DATA).fit(), lf.mixedlm("y ~ x + (1 | h)", DATA)
    table = lf.anova(plain, mixed.fit())
    statistic = 2 * (mixed.fit(reml=False).llf - plain.llf)
    assert_allclose(table.iloc[1][["statistic", "pvalue"]], [statistic, stats.chi2.sf(statistic, 1) / 2], rtol=1e-5)


def test_boundary_pvalue_of_correlated_slope_is_even_mixture():
    assert compute_boundary_pvalue(3.0, 2, 1) == pytest.approx(stats.chi2.sf(3.0, [1, 2]).mean())


@pytest.mark.parametrize("groups", [None, "child"])
def test_bootstrap_spread_matches_standard_errors(groups):
    fit = lf.mixedlm("distance ~ sex + (1 | child)", DENTAL).fit()
    resamples = fit.bootstrap(reps=100, groups=groups)
    assert_allclose(resamples.bse, fit.bse, rtol=0.25)
    # Without new labels, a child that is drawn twice would inflate the variance between children.
    assert_allclose(resamples.variance_components.mean(), fit.variance_components()["estimate"], rtol=0.12)


@pytest.mark.parametrize(
    ("formula", "family"), [("y ~ x + (x | g) + (1 | h)", "gaussian"), ("k ~ x + (x | g)", "poisson")]
)
def test_dask_frame_matches_pandas(formula, family):
    fit, expected = (lf.glm(formula, frame, family).fit() for frame in (dd.from_pandas(DATA, 3), DATA))
    assert_fits_close(fit, expected, 1e-4)
    assert_allclose(fit.random_effects["g"], expected.random_effects["g"], atol=1e-4)


def test_saved_and_pickled_fits_keep_their_inference(tmp_path):
    fit = lf.poisson("seizures ~ treatment + visit + (visit | patient)", SEIZURES).fit()
    fit.save(tmp_path / "fit.linfer")
    for copy in (lf.load(tmp_path / "fit.linfer"), pickle.loads(pickle.dumps(fit))):
        assert str(copy.summary()) == str(fit.summary())
        assert_allclose(copy.variance_components(), fit.variance_components(), rtol=1e-3)
        assert_allclose(*(model.get_prediction(SEIZURES.head()).conf_int() for model in (copy, fit)), rtol=1e-5)


def test_caterpillar_plot_draws_sorted_modes():
    fit = lf.mixedlm("distance ~ age + (1 | child)", DENTAL).fit()
    modes = np.sort(fit.random_effects["child"]["Intercept"])
    lines = fit.plot_random_effects().axes[0].lines
    assert any(len(line.get_xdata()) == len(modes) and np.allclose(line.get_xdata(), modes) for line in lines)


def test_between_group_interval_covers_with_six_groups():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        g = np.repeat(np.arange(6), rng.integers(3, 12, 6))
        data = pd.DataFrame({"g": g, "arm": g % 2, "y": rng.normal(size=6)[g] + rng.normal(size=len(g))})
        covered.append(lf.mixedlm("y ~ arm + (1 | g)", data).fit().pvalues["arm"] > 0.05)
    assert 0.915 <= np.mean(covered) <= 0.985  # a z test covers 88%


@pytest.mark.parametrize("seed", [0, 2, 7])
@pytest.mark.parametrize("terms", ["s(x, k=8) + s(z, k=8) + (1 | g)", "te(x, z, k=4) + (x | g) + (1 | h)"])
def test_generalised_additive_fit_converges_with_linear_smooths(terms, seed):
    data = make_grouped_data(seed=seed)
    fit = lf.logit(f"b ~ {terms}", data).fit()
    linear = lf.logit("b ~ x + z + (" + terms.split("+ (", 1)[1], data).fit()
    assert fit.llf >= linear.llf - 1e-3


def test_clustered_covariance_matches_marginal_sandwich():
    pairs = DENTAL[DENTAL.age.isin([8, 14])]
    fit = lf.mixedlm("distance ~ age + (1 | child)", pairs).fit(cov_type="cluster", cov_kwds={"groups": "child"})
    expected = lf.ols("distance ~ age", pairs).fit(cov_type="cluster", cov_kwds={"groups": "child"})
    assert_fits_close(fit, expected, 1e-5)  # the design is balanced, so both estimators are least squares


def test_parametric_bootstrap_keeps_satterthwaite_df():
    model = lf.mixedlm("distance ~ sex + (1 | child)", DENTAL)
    assert_allclose(model.fit(cov_type="bootstrap", cov_kwds={"reps": 10}).df_denom, 25, rtol=1e-4)


def test_bootstrap_clusters_that_split_groups_raise():
    with pytest.raises(lf.LinferError, match="split the levels of 'child'"):
        lf.mixedlm("distance ~ sex + (1 | child)", DENTAL).fit().bootstrap(groups=DENTAL.age)


def test_null_model_with_exposure_has_no_random_term():
    fit, expected = (lf.poisson(f"k ~ x{term}", DATA, exposure="w").fit() for term in (" + (1 | g)", ""))
    assert_allclose([fit.null_deviance, fit.llnull], [expected.null_deviance, expected.llnull])


def test_large_integer_groups_stay_distinct():
    fit = lf.mixedlm("y ~ x", DATA, groups=DATA.g.to_numpy() + 2**56).fit()
    assert fit.random_effects["Group"].index.tolist() == (np.arange(20) + 2**56).tolist()


@pytest.mark.parametrize(
    ("reduced", "full", "df"),
    [("1 | g", "0 + C(w) | g", 5), ("1 | g/w", "C(w) | g", 4), ("x | g", "poly(x, 2) | g", 3)],
)
def test_anova_recognises_nesting_by_span(reduced, full, df):
    fits = [lf.mixedlm(f"y ~ x + ({term})", DATA).fit(reml=False) for term in (reduced, full)]
    assert_allclose(lf.anova(*fits).iloc[1][["df", "statistic"]], [df, 2 * (fits[1].llf - fits[0].llf)], atol=1e-5)


def test_overdispersion_statistic_is_centred_under_poisson_model():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(100), 3)
    frames = [pd.DataFrame({"g": g, "k": rng.poisson(np.exp(1.5 + rng.normal(size=100)[g]))}) for _ in range(12)]
    statistics = [lf.poisson("k ~ 1 + (1 | g)", frame).fit().test_overdispersion().statistic for frame in frames]
    assert abs(np.mean(statistics)) < 1


def test_penalised_random_smooth_warns_of_conditional_inference():
    with pytest.warns(lf.LinferWarning, match="these groups only"):
        lf.ols("y ~ x + s(g, bs='re')", DATA).fit(smoothing="gcv")

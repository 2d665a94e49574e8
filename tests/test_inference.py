"""Inference against brute force, closed forms and SciPy."""

import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close, make_dataset
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import linfer as lf
from linfer.inference.means import compute_studentized_range_pvalue


def compute_reference_effect(fit, build_model, data, changed, base):
    """Return the mean prediction difference of `changed` and `base`, and its delta-method standard error."""
    designs = [build_model(pd.concat([data, frame])).exog.to_numpy()[len(data) :] for frame in (changed, base)]
    link, b = fit.family.link, fit.params.to_numpy()
    means = [link.inverse(X @ b) for X in designs]
    gradient = np.subtract(*(link.slope(X @ b, mu) @ X / len(data) for X, mu in zip(designs, means, strict=True)))
    return np.array([np.mean(means[0] - means[1]), np.sqrt(gradient @ fit.cov_params() @ gradient)])


@pytest.mark.parametrize(
    ("response", "family"), [("y", "gaussian"), ("k", "poisson"), ("b", "binomial"), ("b", lf.Binomial("cloglog"))]
)
def test_margeff_matches_finite_differences(response, family):
    data = make_dataset(900, levels=15)

    def build_model(frame):
        return lf.glm(f"{response} ~ x + g + z * h + I(z^2) + log(t)", frame, family)

    fit = build_model(data).fit(cov_type="HC1")
    effects = fit.get_margeff().summary_frame()[["effect", "se"]]
    for name in ("x", "z", "t"):
        expected = compute_reference_effect(
            fit, build_model, data, data.assign(**{name: data[name] + 1e-5}), data.assign(**{name: data[name] - 1e-5})
        )
        assert_allclose(effects.loc[name], expected / 2e-5, rtol=1e-5)
    assert_allclose(
        effects.loc["g[T.d]"],
        compute_reference_effect(fit, build_model, data, data.assign(g="d"), data.assign(g="a")),
        rtol=1e-5,
    )
    assert_allclose(
        effects.loc["h[T.yes]"],
        compute_reference_effect(fit, build_model, data, data.assign(h="yes"), data.assign(h="no")),
        rtol=1e-5,
    )
    subset = data[data.w == 2].assign(z=1.0)
    grouped = fit.get_margeff({"z": [0, 1]}, variables="h", by=data.w).summary_frame().loc[(2, 1, "h[T.yes]")]
    assert grouped["effect"] == pytest.approx(
        (fit.predict(subset.assign(h="yes")) - fit.predict(subset.assign(h="no"))).mean()
    )


def test_margeff_step_function_is_nan(data):
    with pytest.warns(lf.LinferWarning, match="no derivative in 'age'"):
        assert np.isnan(lf.ols("y ~ I(age > 40)", data).fit().get_margeff().effect)


def test_hypothesis_equivalent_forms_agree(data):
    fit = lf.ols("y ~ g + I(x^2) + z", data).fit()
    expected = fit.t_test(([0, 1, -2, 0, 1], 0.5))
    for hypothesis in ("g[T.b] - 2*g[T.c] + z = 0.5", "z + g[T.b] = 0.5 + g[T.c] * 2"):
        assert fit.t_test(hypothesis).pvalue == pytest.approx(expected.pvalue)
    assert fit.t_test("I(x^2)").sd == pytest.approx(fit.bse["I(x ^ 2)"])
    assert fit.t_test("exp(z) = 1").sd == pytest.approx(np.exp(fit.params["z"]) * fit.bse["z"])
    redundant = fit.f_test("g[T.b] = g[T.c] = 0, g[T.b] = 0")
    assert redundant.df_num == 2 and redundant.pvalue == pytest.approx(lf.anova(fit, typ=2).loc["g", "pvalue"])
    for hypothesis, message in [
        ("g[T.x] = 0", r"g\[T.[bc]\]"),
        ("z = 0, z = 1", "contradict"),
        ("z > 0", "equation"),
        ([1, 0], "5 columns"),
    ]:
        with pytest.raises(lf.LinferError, match=message):
            fit.wald_test(hypothesis)


def test_anova_type3_is_contrast_invariant(data):
    codings = ("g * h + g * x", "C(g, Treatment('c')) * C(h, Sum) + C(g, Treatment('c')) * x")
    assert_allclose(*(lf.anova(lf.poisson(f"k ~ {terms}", data).fit(), typ=3) for terms in codings), rtol=1e-6)


def test_anova_detects_nesting_from_column_space(data):
    data["merged"] = data.g == "c"
    for cov_type in ("nonrobust", "HC1"):
        reduced, full = (lf.ols(f, data).fit(cov_type=cov_type) for f in ("y ~ merged + I(x + z)", "y ~ g + x + z"))
        assert lf.anova(full, reduced)["statistic"].iloc[1] == pytest.approx(full.f_test("g[T.b] = 0, x = z").statistic)
    fit = lf.poisson("k ~ x + z", data).fit()
    for other, message in [
        (lf.poisson("k ~ t", data), "not nested"),
        (lf.poisson("k ~ x + offset(t)", data), "not nested"),
        (lf.poisson("k ~ x", data.iloc[1:]), "same rows"),
        (lf.glm("k ~ x", data, "geometric"), "family"),
    ]:
        with pytest.raises(lf.LinferError, match=message):
            lf.anova(other.fit(), fit)


@pytest.mark.parametrize(("means", "df"), [(3, 2), (5, 30), (40, 500), (4, np.inf)])
def test_studentized_range_pvalue_matches_scipy(means, df):
    q = np.array([0.5, 3, 6])
    assert_allclose(compute_studentized_range_pvalue(q, means, df), stats.studentized_range.sf(q, means, df), rtol=1e-5)


def test_pairwise_empty_cell_is_nan(data):
    with pytest.warns(lf.RankWarning):
        fit = lf.ols("y ~ g * h", data[(data.g != "c") | (data.h == "no")]).fit()
        assert list(np.isnan(fit.t_test_pairwise("g").pvalue)) == [False, True, True]


def test_cov_type_propagates_or_raises(data):
    model = lf.poisson("k ~ x + g", data)
    reference_fit, fit = model.fit(), model.fit(cov_type="cluster", cov_kwds={"groups": "age"})
    row = np.array([1, 0, 0, 2.0])
    assert fit.get_prediction({"x": [2], "g": ["a"]}, "link").se_mean[0] ** 2 == pytest.approx(
        row @ fit.cov_params() @ row
    )
    assert (
        lf.anova(fit, typ=2).loc["x", "statistic"]
        == pytest.approx(fit.tvalues["x"] ** 2)
        != reference_fit.tvalues["x"] ** 2
    )
    assert "clustered by age" in str(fit.summary())
    for call in (lambda: lf.anova(fit, test="lr"), lambda: fit.conf_int(method="profile")):
        with pytest.raises(lf.LinferError, match="cannot use the covariance"):
            call()
    with pytest.raises(lf.LinferError, match="two clusters"):
        model.fit(cov_type="cluster", cov_kwds={"groups": np.ones(120)})
    with pytest.raises(lf.LinferError, match="leverage of 1"):
        lf.ols("y ~ I(x == x.max())", data).fit(cov_type="HC3")


@pytest.mark.parametrize(("levels", "clusters"), [(20, 40), (20, 20_000), (200, 2000)])
def test_cluster_covariance_large_data_matches_dense_formula(levels, clusters):
    data = make_dataset(30_000, levels=levels).assign(firm=np.random.default_rng(1).integers(clusters, size=30_000))
    model = lf.poisson("k ~ x + g", data)
    fit, X = model.fit(cov_type="cluster", cov_kwds={"groups": "firm"}), model.exog
    cluster_scores, bread = (
        X.mul(fit.resid, axis=0).groupby(data.firm).sum(),
        np.linalg.inv(X.T @ X.mul(fit.fittedvalues, axis=0)),
    )
    factor = len(cluster_scores) / (len(cluster_scores) - 1) * 29_999 / fit.df_resid
    assert_allclose(
        fit.bse**2, factor * np.diag(bread @ (cluster_scores.T @ cluster_scores).to_numpy() @ bread), rtol=1e-6
    )
    assert fit.get_influence().hat_matrix_diag.sum() == pytest.approx(levels + 1)


@pytest.mark.parametrize(
    "options",
    [
        {"cov_type": "HC1"},
        {"cov_type": "HC3"},
        {"cov_type": "cluster", "cov_kwds": {"groups": "age"}},
        {"method": "firth"},
    ],
)
def test_freq_weights_match_repeated_rows(data, options):
    assert_fits_close(
        lf.logit("b ~ x", data, freq_weights="w").fit(**options),
        lf.logit("b ~ x", data.loc[data.index.repeat(data.w)]).fit(**options),
    )


def test_bootstrap_seeded_is_reproducible_and_near_sandwich():
    data = make_dataset(400).assign(firm=np.arange(400) // 5).assign(y=lambda data: data.y + np.sin(data.firm))
    model, groups = lf.ols("y ~ x", data), {"groups": "firm"}
    draws = model.fit().bootstrap(400, groups=data.firm, seed=1)
    assert_allclose(draws.bse, model.fit(cov_type="cluster", cov_kwds=groups).bse, rtol=0.12)
    assert_allclose(draws.bse, model.fit(cov_type="bootstrap", cov_kwds={"reps": 400, "seed": 1, **groups}).bse)
    assert_allclose(model.fit().bootstrap(400).conf_int(), model.fit(cov_type="HC0").conf_int(), atol=0.03)


SAMPLERS = {
    "poisson": lambda rng, mu: rng.poisson(30 * mu),
    "negative_binomial": lambda rng, mu: rng.poisson(20 * mu * rng.gamma(2, 0.5, len(mu))),
    "gamma": lambda rng, mu: rng.gamma(3, mu / 3),
    "inverse_gaussian": lambda rng, mu: rng.wald(mu, 4),
    "tweedie": lambda rng, mu: rng.gamma(rng.poisson(4 * np.sqrt(mu)), np.sqrt(mu) / 4),
    "beta": lambda rng, mu: rng.beta(9 * mu / (1 + mu), 9 / (1 + mu)),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_prediction_intervals_and_quantile_residuals_are_calibrated(name):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.uniform(-1, 1, 6000)}).assign(
        y=lambda data: SAMPLERS[name](rng, np.exp(0.5 * data.x.to_numpy()))
    )
    family = lf.models.glm.FAMILIES[name](link="logit" if name == "beta" else "log")
    fit, test_data = lf.glm("y ~ x", data[:3000], family).fit(), data[3000:]
    bounds = fit.get_prediction(test_data).conf_int(0.1, obs=True)
    assert 0.88 < test_data.y.between(bounds[0], bounds[1]).mean() < 0.94
    assert_allclose(fit.get_prediction(test_data[:50]).conf_int(0.1, obs=True), bounds[:50], rtol=1e-5)
    assert (bounds % 1 == 0).all(axis=None) == fit.family.discrete
    assert stats.kstest(fit.resid_quantile(), "norm").pvalue > 0.01


def test_firth_contingency_table_adds_half_to_cells():
    data = pd.DataFrame({"x": [0] * 10 + [1] * 8, "y": [0] * 10 + [1] * 5 + [0] * 3})
    fit = lf.logit("y ~ x", data).fit("firth")
    assert_allclose(fit.params, [np.log(0.5 / 10.5), np.log(5.5 / 3.5 * 10.5 / 0.5)], rtol=1e-7)

    def compute_penalised_deviance(a, b):
        p, q = special.expit([a, a + b])
        return -2 * (0.5 * np.log(p) + 10.5 * np.log(1 - p) + 5.5 * np.log(q) + 3.5 * np.log(1 - q))

    for bound in fit.conf_int(method="profile").loc["x"]:
        assert optimize.minimize_scalar(compute_penalised_deviance, args=(bound,)).fun - compute_penalised_deviance(
            *fit.params
        ) == pytest.approx(3.8415, abs=1e-3)


def test_profile_interval_under_separation_has_one_finite_bound():
    data = pd.DataFrame({"y": [0] * 10})
    with pytest.warns(lf.SeparationWarning):
        bounds = lf.poisson("y ~ 1", data).fit().conf_int(method="profile").iloc[0]
    assert list(bounds) == [-np.inf, pytest.approx(np.log(3.841459 / 20), abs=1e-4)]


def test_negative_binomial_without_overdispersion_matches_poisson(data):
    data["k"] = np.random.default_rng(0).binomial(6, 0.5, 120)
    fit, poisson = lf.glm("k ~ x", data, lf.NegativeBinomial()).fit(), lf.poisson("k ~ x", data).fit()
    assert fit.family.theta == np.inf and "not overdispersed" in str(fit.summary())
    assert_fits_close(fit, poisson)
    assert (
        poisson.test_overdispersion().pvalue
        > 0.9
        > 1e-3
        > lf.poisson("I(3 * k) ~ x", data).fit().test_overdispersion().pvalue
    )


def test_pseudo_rsquared_matches_definitions(data):
    fit, null = lf.logit("b ~ x", data).fit(), lf.logit("b ~ 1", data).fit()
    assert fit.pseudo_rsquared() == pytest.approx(1 - fit.llf / null.llf) == fit.pseudo_rsquared("deviance")
    assert fit.pseudo_rsquared("nagelkerke") == pytest.approx(
        fit.pseudo_rsquared("cox_snell") / (1 - np.exp(null.llf / 60))
    )


class ExponentialDistribution(lf.ExponentialFamily):
    bounds, natural_bounds = (0, np.inf), (-np.inf, 0)

    def log_partition(self, theta):
        return -np.log(-theta)

    def log_base_measure(self, y):
        return 0 * y


@pytest.mark.parametrize(("link", "sign"), [("canonical", -1), ("log", 1)])
def test_custom_exponential_family_matches_gamma(data, link, sign, tmp_path):
    fit, gamma = (
        lf.glm("pos ~ x", data, ExponentialDistribution(link)).fit(),
        lf.glm("pos ~ x", data, lf.Gamma(link)).fit(),
    )
    assert_allclose([sign * fit.params, fit.bse], [gamma.params, gamma.bse / np.sqrt(gamma.scale)], rtol=1e-6)
    assert fit.llf == pytest.approx(stats.expon.logpdf(data.pos, scale=fit.fittedvalues).sum())
    fit.save(tmp_path / "fit")
    assert_allclose(lf.load(tmp_path / "fit", [ExponentialDistribution]).predict(data), fit.fittedvalues)


def test_cluster_covariance_zero_variance_gives_nan_pvalues(data):
    with pytest.warns(lf.LinferWarning, match="zero or negative"):
        assert lf.ols("y ~ g", data).fit(cov_type="cluster", cov_kwds={"groups": "g"}).pvalues.isna().all()


def test_interval_levels_match_string_levels(data):
    data["band"] = pd.cut(data.z, 3)
    fit, reference_fit = (
        lf.ols("y ~ x * band", frame).fit()
        for frame in (data, data.assign(band=data.band.cat.rename_categories(["a", "b", "c"])))
    )
    np.testing.assert_allclose(fit.get_margeff().margeff, reference_fit.get_margeff().margeff)
    np.testing.assert_allclose(fit.t_test_pairwise("band").pvalue, reference_fit.t_test_pairwise("band").pvalue)

"""Models with several linear predictors: derivatives, optima, limits, and the calls that follow a fit."""

import pickle
import warnings
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import linfer as lf
from linfer.objective.distributions.dirichlet import Dirichlet
from linfer.objective.distributions.family import FamilyDistribution
from linfer.objective.distributions.ordinal import Ordinal
from linfer.objective.distributions.tobit import Tobit
from linfer.objective.links import LINKS
from linfer.objective.losses import HessianType

LOSSES = [
    *(
        FamilyDistribution(family, zeros)
        for family in (lf.Poisson(), lf.Geometric(), lf.NegativeBinomial())
        for zeros in ("inflation", "hurdle")
    ),
    FamilyDistribution(lf.Poisson("sqrt"), "inflation"),
    FamilyDistribution(lf.NegativeBinomial(), "hurdle", True),
    FamilyDistribution(lf.Gamma("log"), "hurdle", True),
    *(
        FamilyDistribution(family, None, True)
        for family in (
            lf.Gaussian(),
            lf.Gaussian("log"),
            lf.Gamma(),
            lf.InverseGaussian("log"),
            lf.Tweedie(),
            lf.Tweedie(1.3),
            lf.NegativeBinomial(),
            lf.Beta(),
        )
    ),
    *(
        Ordinal(LINKS[name], list(range(count)))
        for name, count in (("logit", 2), ("logit", 5), ("probit", 3), ("cloglog", 4))
    ),
    Dirichlet(["a", "b", "c"]),
    Tobit(0.0, 1.5),
]


def draw_predictors(loss, rng, row_count):
    eta = rng.uniform(0.2, 1.0, (len(loss.parameters), row_count))
    if loss.has_thresholds:
        eta[1:] = np.cumsum(eta[1:], axis=0) - 1
    for part, parameter in zip(eta, loss.parameters, strict=True):
        part[:] = part if parameter.is_reported else part[0]
    return eta


@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.name)
@given(st.integers(0, 10**6))
def test_derivatives_match_differences(loss, seed):
    rng, rows = np.random.default_rng(seed), SimpleNamespace(columns={})
    eta = draw_predictors(loss, rng, 12)
    rows.y = loss.draw(rng, rows, eta)
    _, score, weight, _ = loss.compute_derivatives(rows, eta, HessianType.OBSERVED)
    information = np.zeros((len(eta), *eta.shape))
    information[np.tril_indices(len(eta))] = weight
    for index, step in enumerate(1e-5 * np.eye(len(eta))[:, :, None]):
        forward, backward = (loss.compute_derivatives(rows, eta + change, None) for change in (step, -step))
        assert_allclose((backward.value - forward.value) / 4e-5, score[index], rtol=1e-5, atol=1e-6)
        assert_allclose(
            (backward.score - forward.score)[: index + 1] / 2e-5, information[index, : index + 1], rtol=1e-5, atol=1e-6
        )


@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.name)
@np.errstate(all="ignore")  # as in a solver; lookup tables have unused, undefined entries
def test_draws_agree_with_the_mean_the_score_and_the_cdf(loss):
    rng, rows = np.random.default_rng(0), SimpleNamespace(columns={})
    eta = np.repeat(draw_predictors(loss, rng, 1), 20_000, axis=1)
    rows.y = loss.draw(rng, rows, eta)
    observed = rows.y == np.arange(len(eta))[:, None] if loss.has_thresholds else rows.y
    for values in (observed - loss.compute_mean(rows, eta), loss.compute_derivatives(rows, eta, None).score):
        assert (np.abs(stats.ttest_1samp(values, 0, axis=1).statistic) < 4).all()
    if rows.y.ndim == 1:
        lower, upper = loss.compute_left_limit(rows, eta, rows.y), loss.compute_cdf(rows, eta, rows.y)
        assert stats.kstest(rng.uniform(lower, np.maximum(lower, upper)), "uniform").pvalue > 1e-3


def make_responses(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"x": rng.normal(size=row_count), "z": rng.normal(size=row_count), "h": rng.choice(list("pqr"), row_count)}
    )
    data["g"], data["f"], data["t"] = (
        np.arange(row_count) % 20,
        rng.integers(1, 4, row_count),
        rng.uniform(1, 2, row_count),
    )
    eta = 0.5 * data.x + 0.4 * (data.h == "q") + 0.5 * np.sin(data.g)
    is_positive = rng.random(row_count) > special.expit(data.z - 0.7)
    data["k"] = rng.poisson(np.exp(1 + eta) * rng.gamma(3, 1 / 3, row_count)) * is_positive
    data["y"], data["amount"] = rng.normal(eta, np.exp(data.z / 3)), rng.gamma(2, np.exp(eta)) * is_positive
    data["rating"] = pd.cut(
        eta + rng.logistic(size=row_count), [-99, -1, 0.3, 1.5, 99], labels=["low", "fair", "good", "best"]
    )
    shares = rng.standard_gamma(np.exp([1 + eta, 1.5 - 0 * eta, 1 - eta / 2]))
    return data.assign(clipped=data.y.clip(0, 1.5), **dict(zip("abc", shares / shares.sum(axis=0), strict=True)))


MODELS = {
    "inflated": lambda data, terms="", **options: lf.glm(
        f"k ~ x + h{terms}", data, lf.NegativeBinomial(), zero_inflation="~ z + h", **options
    ),
    "hurdle": lambda data, terms="", **options: lf.glm(
        f"k ~ x + h{terms}", data, lf.Poisson(), hurdle="~ z", **options
    ),
    "amounts": lambda data, terms="", **options: lf.glm(
        f"amount ~ x + h{terms}", data, lf.Gamma("log"), hurdle="~ z", **options
    ),
    "variance": lambda data, terms="", **options: lf.glm(f"y ~ x + h{terms}", data, dispersion="~ z", **options),
    "ordinal": lambda data, terms="", **options: lf.ordinal(f"rating ~ x + h{terms}", data, nominal="~ z", **options),
    "dirichlet": lambda data, terms="", **options: lf.dirichlet(f"a + b + c ~ x + z + h{terms}", data, **options),
    "tobit": lambda data, terms="", **options: lf.tobit(f"clipped ~ x + z + h{terms}", data, 0, 1.5, **options),
}
each_model = pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)


@each_model
def test_frequencies_partitions_and_chunks_change_nothing(build):
    data = make_responses()
    assert_fits_close(
        build(data, freq_weights="f").fit(cov_type="HC0"),
        build(data.loc[data.index.repeat(data.f)]).fit(cov_type="HC0"),
    )
    expected, fit = (build(frame).fit(cov_type="cluster", cluster="g") for frame in (data, dd.from_pandas(data, 2)))
    assert_fits_close(fit, expected)
    assert str(fit.summary()) == str(expected.summary())
    assert_allclose(fit.predict().compute(), expected.predict(), rtol=1e-6)
    with lf.settings(chunk_rows=90):
        assert_fits_close(build(data).fit(), build(data).fit(tol=1e-10))


@each_model
def test_saved_models_keep_their_results(build, tmp_path):
    data = make_responses()
    fit = build(data, " + s(t, k=5)").fit()
    fit.save(tmp_path / "fit")
    for model in (lf.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert str(model.summary()) == str(fit.summary())
        assert_allclose(model.get_prediction(data.head()).summary_frame(), fit.get_prediction().summary_frame().head())
        assert model.simulate(data, seed=1).equals(fit.simulate(seed=1))
        assert model.evaluate(data)["deviance"] == pytest.approx(-2 * fit.llf)


@each_model
def test_effects_and_means_are_those_of_the_predictions(build):
    data = make_responses()
    fit = build(data).fit()
    effects = fit.get_margeff(variables=["z", "h"]).summary_frame()["effect"]

    def average(**changes):
        return np.atleast_1d(fit.predict(data.assign(**changes)).mean())

    assert_allclose(
        effects.filter(regex=r"z'?\)?$"),
        (average(z=data.z + 1e-5) - average(z=data.z - 1e-5)) / 2e-5,
        rtol=1e-5,
        atol=1e-8,
    )
    assert_allclose(effects.filter(like="T.q"), average(h="q") - average(h="p"), atol=1e-10)
    means = fit.marginal_means("h").xs("q", level="h") if len(average()) > 1 else fit.marginal_means("h").loc["q"]
    prediction = fit.get_prediction({"h": ["q"], "x": [data.x.mean()], "z": [data.z.mean()]}).summary_frame()
    assert_allclose(np.ravel(means, "F"), prediction.iloc[0], rtol=1e-6)
    figures = (
        fit.plot_predictions("z"),
        fit.plot_coefficients(),
        fit.plot_terms(part="a" if "a" in fit.params else None),
    )
    assert all(figure.axes for figure in figures) and "AIC" in str(lf.compare([fit, fit]))


@each_model
def test_profile_intervals_and_anova_are_likelihood_ratios(build):
    data = make_responses(300)
    small, large = build(data).fit(), build(data, " + t").fit()
    statistic = 2 * (large.llf - small.llf)
    assert lf.anova(large, typ=2).loc["t", "statistic"] == pytest.approx(statistic, abs=1e-6)
    assert lf.anova(small, large)["statistic"].iloc[1] == pytest.approx(statistic)
    assert large.llnull < small.llf
    bounds = large.conf_int(method="profile")
    estimates = np.ravel(large.params, "F")
    assert ((bounds[0] < estimates) & (estimates < bounds[1])).all() and np.isfinite(bounds).all(axis=None)
    if "t" in bounds.index:
        restricted = build(data, f" + offset({bounds.loc['t', 1]} * t)").fit()
        assert 2 * (large.llf - restricted.llf) == pytest.approx(stats.chi2.isf(0.05, 1), rel=1e-3)


def test_prediction_errors_include_the_hidden_shape():
    data = make_responses()
    fit = lf.glm("k ~ x", data, lf.NegativeBinomial(), hurdle="~ z").fit()
    explicit = lf.glm("k ~ x", data, lf.NegativeBinomial(), hurdle="~ z", dispersion="~ 1").fit()
    assert list(fit.params.index) == list(explicit.params.index[:-1])
    assert fit.family.theta == pytest.approx(np.exp(explicit.params["theta:Intercept"]))
    assert fit.t_test([0, 1, 0, 0]).sd == pytest.approx(fit.bse["x"])

    def compute_mean(coef):
        mu, theta = np.exp(coef[0] + coef[1]), np.exp(coef[4])
        return special.expit(-coef[2] - coef[3]) * mu / stats.nbinom.sf(0, theta, theta / (theta + mu))

    gradient = optimize.approx_fprime(explicit.params.to_numpy(), compute_mean)
    expected = np.sqrt(gradient @ explicit.cov_params() @ gradient)
    assert fit.get_prediction({"x": [1], "z": [1]}).se_mean.item() == pytest.approx(expected, rel=1e-5)


def test_special_cases_equal_simpler_models():
    data = make_responses()
    logit = lf.logit("I(k > 0) ~ x + offset(t)", data).fit()
    assert_allclose(
        lf.ordinal("I(k > 0) ~ x + offset(t)", data).fit().params, [logit.params["x"], -logit.params["Intercept"]]
    )
    assert_allclose(lf.glm("k ~ 1", data, "poisson", hurdle="~ x + offset(-t)").fit().params[1:], -logit.params)
    least_squares, tobit = lf.ols("y ~ x", data).fit(), lf.tobit("y ~ x", data, None).fit()
    assert (*tobit.params, tobit.llf) == pytest.approx((*least_squares.params, least_squares.llf))
    fit = lf.glm("y ~ x", data, dispersion="~ z").fit()
    assert_allclose(fit.params[:2], lf.wls("y ~ x", data, weights=1 / fit.predict(which="scale")).fit().params)
    assert lf.dirichlet("a + I(1 - a) ~ 1", data).fit().llf == pytest.approx(lf.glm("a ~ 1", data, lf.Beta()).fit().llf)
    assert_fits_close(
        lf.tobit("clipped ~ x", data.assign(low=0, high=1.5), "low", "high").fit(),
        lf.tobit("clipped ~ x", data, 0, 1.5).fit(),
    )


@pytest.mark.parametrize("name", ["variance", "ordinal", "tobit", "inflated"])
def test_units_and_origins_of_columns_change_nothing(name):
    data = make_responses()
    fit, expected = MODELS[name](data.assign(x=1e9 + 1e3 * data.x, z=1e-7 * data.z)).fit(), MODELS[name](data).fit()
    assert (fit.llf, fit.tvalues["x"]) == pytest.approx((expected.llf, expected.tvalues["x"]))
    with pytest.warns(lf.RankWarning, match="'u'"):
        assert MODELS[name](data.assign(u=5.0), " + u").fit().llf == pytest.approx(expected.llf)


@pytest.mark.parametrize("terms", ["~ 1", "~ z"])
def test_no_excess_zeros_gives_the_limit(terms):
    data = make_responses().eval("k = k + 1")
    with pytest.warns(lf.SeparationWarning, match="no excess zeros"):
        fit = lf.glm("k ~ x", data, "poisson", zero_inflation=terms).fit()
    expected = lf.poisson("k ~ x", data).fit()
    assert fit.params["zero:Intercept"] == -np.inf
    assert (*fit.params[:2], *fit.bse[:2], fit.llf) == pytest.approx((*expected.params, *expected.bse, expected.llf))
    assert_allclose(
        fit.get_prediction().summary_frame(), expected.get_prediction().summary_frame().iloc[:, :4], rtol=1e-5
    )
    assert lf.anova(expected, fit)["pvalue"].iloc[1] == 1


def test_underdispersed_counts_give_an_infinite_theta():
    data = make_responses().eval("k = (k > 0) * (3 + f % 2)")
    with pytest.warns(lf.SeparationWarning, match="not overdispersed"):
        fit = lf.glm("k ~ x", data, lf.NegativeBinomial(), zero_inflation="~ z").fit()
    assert fit.family.theta == np.inf
    assert_fits_close(fit, lf.glm("k ~ x", data, "poisson", zero_inflation="~ z").fit(), 1e-4)


@pytest.mark.parametrize("level", ["p", "q"])
def test_separation_leaves_the_other_estimates(level):
    data = make_responses()
    data.loc[data.h == level, ["rating", "clipped"]] = "low", 0.0
    for name in ("ordinal", "tobit"):
        with pytest.warns(lf.SeparationWarning, match=r"h\[T.q\]"):
            fit = MODELS[name](data).fit()
        expected = MODELS[name](data[data.h != level]).fit()
        assert np.isinf(fit.params["h[T.q]"])
        assert (fit.params["x"], fit.bse["x"]) == pytest.approx((expected.params["x"], expected.bse["x"]), rel=1e-5)


def test_smooths_and_random_terms_of_a_hurdle_equal_the_logit():
    data = make_responses(600)
    data["k"] *= np.random.default_rng(0).random(600) < special.expit(2 * np.sin(data.g) + 2 * np.cos(2 * data.x) + 1)
    for terms, options in (("s(x, k=8)", {}), ("z + (1 | g)", {"n_quadrature": 1})):
        fit, expected = (
            lf.glm("k ~ z", data, "poisson", hurdle=f"~ {terms}").fit(),
            lf.logit(f"I(k == 0) ~ {terms}", data).fit(**options),
        )
        assert_allclose(fit.predict(which="zero"), expected.predict(), atol=2e-4)
        assert_allclose(fit.bse[2:], expected.bse, rtol=5e-3)
    assert_allclose(fit.random_effects["zero:g"], expected.random_effects["g"], atol=1e-3)
    assert_allclose(fit.variance_components(), expected.variance_components(), rtol=1e-2)


@pytest.mark.parametrize("name", ["inflated", "variance", "ordinal", "tobit"])
def test_random_terms_compose(name, tmp_path):
    data = make_responses()
    fixed, fit = MODELS[name](data).fit(), MODELS[name](data, " + (1 | g)").fit()
    table = lf.anova(fixed, fit)
    assert table["pvalue"].iloc[1] == pytest.approx(stats.chi2.sf(2 * (fit.llf - fixed.llf), 1) / 2)
    assert lf.anova(fit, typ=2).loc["x", "pvalue"] < 1e-3
    assert_allclose(fit.predict(data.assign(g=99)), fit.predict(data.drop(columns="g"), random_effects=False))
    fit.save(tmp_path / "fit")
    assert str(lf.load(tmp_path / "fit").summary()) == str(fit.summary())
    assert fit.get_prediction().summary_frame().notna().all(axis=None) and fit.plot_predictions("x").axes
    assert fit.get_margeff(variables=["x", "h"]).summary_frame().notna().all(axis=None) and len(fit.marginal_means("h"))


def test_proportional_odds_test_equals_the_nominal_fit():
    data = make_responses()
    fit, nominal = lf.ordinal("rating ~ x + h", data).fit(), lf.ordinal("rating ~ x", data, nominal="~ h").fit()
    assert_allclose(fit.test_proportional_odds().loc["h"], lf.anova(fit, nominal).iloc[1, 2:], rtol=1e-6)
    assert fit.t_test("low|fair = 0").effect == fit.params["low|fair"]
    assert_allclose(fit.t_test_pairwise("h").effect[:2], fit.params[["h[T.q]", "h[T.r]"]])


def test_count_models_are_compared_with_the_boundary():
    data = make_responses(60)
    fits = [
        lf.glm("k ~ x", data, family, **options).fit()
        for family, options in (
            ("poisson", {}),
            ("negative_binomial", {}),
            ("negative_binomial", {"zero_inflation": "~ 1"}),
        )
    ]
    table = lf.anova(*fits)
    assert_allclose(table["pvalue"][1:], stats.chi2.sf(2 * np.diff([fit.llf for fit in fits]), 1) / 2)
    with pytest.raises(lf.LinferError, match="not nested"):
        lf.anova(fits[0], lf.glm("k ~ x", data, "poisson", hurdle="~ 1").fit())


def test_probabilities_and_rootogram_of_a_glm():
    data = make_responses()
    fit = lf.poisson("k ~ x", data, exposure="t").fit()
    expected = stats.poisson.pmf(np.arange(data.k.max() + 1), fit.predict().to_numpy()[:, None])
    assert_allclose(fit.predict_probabilities(), expected, atol=1e-12)
    assert_allclose(fit.plot_rootogram(9).axes[0].lines[0].get_ydata() ** 2, expected.sum(axis=0)[:10])
    assert fit.simulate(data.assign(x=[np.nan, *data.x[1:]])).isna().sum() == 1


def test_missing_values_leave_all_formulas_and_unused_levels_are_reported():
    data = make_responses()
    data.loc[:9, "z"] = np.nan
    assert_fits_close(MODELS["inflated"](data).fit(), MODELS["inflated"](data.dropna()).fit())
    with pytest.warns(lf.LinferWarning, match="'fair'"):
        assert "low|good" in lf.ordinal("rating ~ x", data[data.rating != "fair"]).fit().params


def test_threshold_profile_equals_that_of_the_logit_intercept():
    data = make_responses(200).assign(
        event=lambda data: 1 * (data.y > data.y.median()), year=lambda data: data.x + 2000
    )
    ordinal, logit = (build("event ~ year", data).fit().conf_int(method="profile") for build in (lf.ordinal, lf.logit))
    assert_allclose(ordinal.loc["0|1"], -logit.loc["Intercept"][::-1], rtol=1e-5)


def test_profiles_of_close_thresholds_are_near_the_wald_intervals():
    data = make_responses(150).assign(level=lambda data: pd.qcut(data.y, 8, labels=False))
    fit = lf.ordinal("level ~ I(x + 5)", data).fit()
    assert_allclose(fit.conf_int(method="profile").sub(fit.conf_int()).div(fit.bse, axis=0), 0, atol=0.2)


def test_completely_separated_levels_give_infinite_estimates():
    x = np.random.default_rng(0).normal(size=80)
    with pytest.warns(lf.SeparationWarning):
        assert lf.ordinal("y ~ x", {"x": x, "y": np.digitize(x, [-1, 0, 0.5, 1])}).fit().params["x"] == np.inf


@pytest.mark.parametrize(("response", "family"), [("visits", "poisson"), ("I(visits / 2)", lf.Gamma("log"))])
def test_column_that_is_constant_above_a_hurdle_is_aliased(response, family):
    data = lf.datasets.load("visits").assign(seen=lambda data: (data.visits > 0) | (data.index % 3 == 0))
    with pytest.warns(lf.RankWarning, match="seen"):
        fit = lf.glm(f"{response} ~ diseases + seen", data, family, hurdle="~ diseases").fit()
    expected = lf.glm(f"{response} ~ diseases", data, family, hurdle="~ diseases").fit()
    assert_allclose([fit.params.dropna(), fit.bse.dropna()], [expected.params, expected.bse], rtol=1e-6)


def test_count_hurdle_means_are_at_the_mean_offset():
    data = lf.datasets.load("visits").assign(days=lambda data: 300.0 + data.index % 60)
    fit = lf.glm("visits ~ deductible", data, "poisson", hurdle="~ 1", exposure="days").fit()
    expected = fit.predict({"deductible": ["no", "yes"], "days": [stats.gmean(data.days)] * 2})
    assert_allclose(fit.marginal_means("deductible")["mean"], expected)
    assert_allclose(fit.plot_predictions("deductible").axes[0].lines[0].get_ydata(), expected)


def test_exponentiated_coefficients_are_named_for_their_meaning():
    data = make_responses(150).assign(level=lambda data: pd.qcut(data.y, 3, labels=False))
    data["share"] = (data.level + 1) / (4 + data.t)
    fits = lf.ordinal("level ~ x", data, "cloglog").fit(), lf.dirichlet("share + I(1 - share) ~ x", data).fit()
    names = [fit.summary(exponentiate=True).as_frame().columns[0] for fit in fits]
    assert names == ["inverse_hazard_ratio", "concentration_ratio"]
    assert fits[0].pseudo_rsquared() == pytest.approx(1 - fits[0].llf / fits[0].llnull)


def test_mnlogit_profile_equals_the_logit():
    data = make_responses(80)
    with warnings.catch_warnings(action="error"):
        bounds = [model("I(k > 0) ~ z", data).fit().conf_int(method="profile") for model in (lf.mnlogit, lf.logit)]
    assert_allclose(*bounds, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda data: lf.ordinal("h ~ x", data), "'h' is text"),
        (lambda data: lf.ordinal("h ~ x", data.astype({"h": "category"})), "unordered category"),
        (lambda data: lf.ordinal("C(h) ~ x", data), "is text"),
        (lambda data: lf.ordinal("h.str.upper() ~ x", data), "order of its levels"),
        (lambda data: lf.ordinal("y ~ x", data), "400 levels"),
        (lambda data: lf.ordinal("rating ~ x", data, nominal="~ x"), "in both"),
        (lambda data: lf.ordinal("rating ~ 0 + x", data), "cannot remove"),
        (lambda data: lf.dirichlet("a + b ~ x", data), "do not add up to 1 in the rows 0, "),
        (lambda data: lf.dirichlet("a + b + c ~ x", data.assign(a=data.a.mask(data.index == 7, 0))), "rows 7. Merge"),
        (lambda data: lf.dirichlet("a + b + c ~ x + offset(t)", data), "not supported"),
        (lambda data: lf.tobit("y ~ x", data), "below lower"),
        (lambda data: lf.tobit("I(0 * y) ~ x", data).fit(), "response varies"),
        (lambda data: lf.glm("y ~ x", data, zero_inflation="~ 1"), "requires Poisson"),
        (lambda data: lf.glm("k ~ x", data, "poisson", dispersion="~ z"), "dispersion= requires"),
        (lambda data: lf.glm("k ~ x", data, "poisson", hurdle="z"), "without a response"),
        (lambda data: lf.glm("k ~ x", data, "poisson", hurdle="~ 1", zero_inflation="~ 1"), "Choose one"),
        (lambda data: lf.glm("k ~ x", data, "poisson", hurdle="~ 1", weights="t"), "freq_weights"),
        (lambda data: lf.glm("amount ~ x", data, "poisson", hurdle="~ 1"), "must count events"),
    ],
)
def test_invalid_models_are_refused(build, message):
    with pytest.raises(lf.LinferError, match=message):
        build(make_responses())

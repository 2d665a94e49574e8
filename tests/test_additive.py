"""Test the marginal likelihood of additive models, their special terms, and the bands and plots of their curves."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close, make_dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal, stats

import linfer as lf
from linfer.inference import smooths as smooth_inference
from linfer.linalg import blocks
from linfer.linalg.level_gram import LevelGram
from linfer.solvers.marginal import smooths as marginal

DATA = make_dataset(300).assign(
    k=lambda data: np.floor(data.pos * 3 * np.exp(np.sin(2 * data.x))),
    y=lambda data: data.y + np.sin(2 * data.x),
    fraction=lambda data: data.pos / (1 + data.pos),
    c=lambda data: np.digitize(data.y, [2.5, 3.5]),
)


def make_curve_data(function, row_count=400, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random(row_count)
    return pd.DataFrame({"x": x, "truth": function(x), "y": function(x) + noise * rng.normal(size=row_count)})


def make_level_data(level_count=14, seed=0):
    """Return rows with a curve for each level of a. The last level has one row."""
    rng = np.random.default_rng(seed)
    a, z, x = np.append(rng.integers(level_count - 1, size=599), level_count - 1), rng.random(600), rng.normal(size=600)
    eta = np.sin(5 * z + a) + 0.3 * x
    return pd.DataFrame(
        {"a": pd.Categorical(a), "z": z, "x": x, "y": rng.normal(eta, 0.5), "k": rng.poisson(np.exp(1 + eta))}
    )


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda: lf.glm("b ~ s(x, k=6) + te(z, t, k=3)", DATA, lf.Binomial("probit")).fit(),
        lambda: lf.glm("k ~ s(x, k=6) + s(z, k=5)", DATA, lf.NegativeBinomial()).fit(),
        lambda: lf.glm("k ~ s(x, k=6)", DATA, lf.Tweedie()).fit(smoothing="ml"),
        lambda: lf.glm("pos ~ s(x, k=6)", DATA, lf.Gamma("log"), weights="w").fit(select=True),
        lambda: lf.glm("fraction ~ s(x, k=6)", DATA, lf.Beta()).fit(),
        lambda: lf.mnlogit("c ~ s(x, k=6) + z", DATA).fit(),
        lambda: lf.poisson("k ~ x + s(z, a, bs='fs', k=4)", make_level_data()).fit(),
    ],
    ids=["probit", "negative binomial", "tweedie", "gamma", "beta", "multinomial", "factor smooth"],
)
def test_marginal_likelihood_gradient_matches_central_differences(fit_model, monkeypatch):
    starts, minimise = [], marginal.minimise_criterion
    monkeypatch.setattr(marginal, "minimise_criterion", lambda *args: starts.append(args[1]) or minimise(*args))
    monkeypatch.setattr(marginal, "MODE_TOLERANCE", 1e-10)
    fit_model()
    start, likelihood = starts[0], starts[0].likelihood
    errors = 1 / np.sqrt(start.expected_information.diagonal())
    origin = likelihood.evaluate(start.point + 0.3 * errors, start)
    values = [
        [likelihood.evaluate(origin.point + h * step, origin).value for h in (1e-3, -1e-3)] for step in np.diag(errors)
    ]
    assert_allclose(origin.gradient * errors, np.subtract(*np.transpose(values)) / 2e-3, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("response", "family", "row_count"),
    [
        ("b", "binomial", 1200),
        ("k", "negative_binomial", 1200),
        ("pos", lf.Gamma("log"), 1200),
        ("b", "binomial", 90_000),
    ],
)
def test_early_stop_on_many_rows_is_within_a_hundredth_of_a_standard_error(response, family, row_count):
    data = make_dataset(row_count).assign(x=lambda data: np.exp(data.x), k=lambda data: np.floor(3 * data.pos))
    model = lf.glm(f"{response} ~ s(x, k=8) + s(z, k=6)", data, family)
    fit, exact = model.fit().get_prediction(which="link"), model.fit(tol=1e-10).get_prediction(which="link")
    assert np.max(np.abs(fit.predicted_mean - exact.predicted_mean) / exact.se_mean) < 0.01


@pytest.mark.filterwarnings("ignore::linfer.RankWarning")
@pytest.mark.parametrize(
    ("formula", "family"),
    [("y ~ a + x + s(z, by=a, k=5)", "gaussian"), ("k ~ s(x, k=4) + s(z, a, bs='fs', k=5)", "poisson")],
)
def test_level_gram_fit_matches_dense(formula, family, monkeypatch):
    data = make_level_data()
    monkeypatch.setattr("linfer.linalg.design.MAX_MATERIALIZED_ELEMENTS", 0)
    fit = lf.glm(formula, data, family).fit()
    monkeypatch.setattr(blocks, "MIN_REPEATED_LEVELS", 100)
    expected = lf.glm(formula, data, family).fit()
    assert isinstance(fit._fit.data.solver_state.approximation.gram, LevelGram)
    assert_allclose(*(model.get_prediction(data.head(40)).conf_int() for model in (fit, expected)), atol=1e-4)
    assert_allclose(lf.anova(fit).iloc[-5:-1], lf.anova(expected).iloc[-5:-1], rtol=1e-3, atol=1e-9)
    assert fit.aic == pytest.approx(expected.aic, abs=1e-2)


def test_probed_variance_component_test_matches_exact(monkeypatch):
    monkeypatch.setattr("linfer.linalg.design.MAX_MATERIALIZED_ELEMENTS", 0)
    model = lf.ols("y ~ x + s(z, a, bs='fs', k=5)", make_level_data())
    expected = lf.anova(model.fit()).iloc[-1]
    monkeypatch.setattr(smooth_inference, "MAX_SMOOTH_TEST_COLUMNS", 10)
    assert_allclose(lf.anova(model.fit()).iloc[-1][["df", "statistic"]], expected[["df", "statistic"]], rtol=0.03)


def test_factor_smooth_without_curvature_matches_random_slopes():
    data = lf.datasets.load("dental")
    fit = lf.ols("distance ~ age + s(age, child, bs='fs', k=3)", data).fit()
    expected = lf.mixedlm("distance ~ age + (center(age) || child)", data).fit()
    assert_allclose(fit.fittedvalues, expected.fittedvalues, atol=1e-3)


def test_interaction_is_centred_in_each_margin():
    fit = lf.ols("I(y + x * z) ~ s(x, k=5) + s(z, k=5) + ti(x, z, k=4)", DATA).fit()
    sums = [fit.predict_terms(DATA.assign(**{name: 0.7}))["ti(x, z)"].sum() for name in ("x", "z")]
    assert_allclose(sums, 0, atol=1e-8)
    assert fit.predict_terms()["ti(x, z)"].std() > 0.5


def test_selection_removes_smooth_without_effect():
    data = make_curve_data(lambda x: np.sin(6 * x))
    balanced = pd.concat([data.head(100).assign(z=z) for z in range(4)])  # y is exactly independent of z
    assert lf.ols("y ~ s(x, k=8) + s(z)", balanced).fit().edf["s(z)"] == pytest.approx(1, abs=0.01)
    assert lf.ols("y ~ s(x, k=8) + s(z)", balanced).fit(select=True).edf["s(z)"] < 0.01
    with pytest.raises(lf.LinferError, match="select=True requires"):
        lf.ols("y ~ s(x, df=3)", data).fit(select=True)


def test_cyclic_period_keeps_january_and_december_distinct():
    months = np.tile(np.arange(1, 13), 10)
    data = pd.DataFrame({"month": months, "y": np.sin(months * np.pi / 6) + 0.01 * np.sin(np.arange(120) ** 2)})
    fit = lf.ols("y ~ s(month, bs='cc', knots=[0.5, 12.5])", data).fit()
    assert_allclose(fit.predict({"month": [1, 12, 13]}), [0.5, 0, 0.5], atol=0.02)
    with pytest.warns(lf.LinferWarning, match=r"knots=\[0.5, 12.5\]"):
        lf.ols("y ~ s(month, bs='cc')", data)


@settings(max_examples=16)
@given(
    st.integers(0, 100), st.sampled_from(["cr", "ps"]), st.sampled_from([1, -1]), st.sampled_from([None, "increasing"])
)
def test_shape_constraint_holds_between_and_beyond_the_rows(seed, basis, sign, monotone):
    data = make_curve_data(lambda x: np.sin(7 * x + seed), 100, seed=seed)
    shape = "convex" if sign > 0 else "concave"
    fit = lf.ols(f"y ~ s(x, k=8, bs={basis!r}, shape={shape!r}, monotone={monotone!r})", data).fit()
    curve = fit.predict({"x": np.linspace(-0.5, 1.5, 400)})
    assert (sign * np.diff(curve, 2)).min() > -1e-9 and (monotone is None or np.diff(curve).min() > -1e-9)


def test_convex_constraint_that_does_not_bind_changes_nothing():
    data = make_curve_data(lambda x: np.exp(2 * x), noise=0.02)
    assert_fits_close(*(lf.ols(f"y ~ s(x, k=5{option})", data).fit() for option in (", shape='convex'", "")))


def test_p_spline_fits_curve_beside_far_outlier():
    data = make_curve_data(lambda x: np.sin(6 * x))
    data.loc[0, "x"] = 1e4
    fit = lf.ols("y ~ s(x, bs='ps')", data).fit()
    assert np.sqrt(np.mean((fit.fittedvalues - data.truth)[1:] ** 2)) < 0.1


@pytest.mark.parametrize("to_frame", [lambda data: data, lambda data: dd.from_pandas(data, 3)], ids=["pandas", "dask"])
@pytest.mark.parametrize(
    ("is_ordered", "terms", "curve_count"),
    [(True, "s(x, k=5) + s(x, by=g, k=5)", 2), (True, "s(x, by=g, k=5)", 3), (False, "s(x, by=g, k=5)", 3)],
)
def test_ordered_by_gives_differences_only_beside_reference(to_frame, is_ordered, terms, curve_count):
    data = DATA.assign(g=pd.Categorical(DATA.g, ordered=is_ordered))
    assert lf.ols(f"y ~ g + {terms}", to_frame(data)).fit().edf.index.str.contains(":g").sum() == curve_count


@pytest.mark.parametrize("terms", ["s(x, by=g, k=5)", "s(x, k=5) + s(x, by=g, k=5)"])
def test_difference_smooths_matches_difference_of_predictions(terms):
    fit = lf.poisson(f"k ~ g + {terms}", DATA.assign(g=pd.Categorical(DATA.g, ordered=True))).fit()
    table, x = fit.difference_smooths("g", at=[-1, 0.5]), [-1, 0.5]
    expected = fit.predict({"x": x, "g": ["c"] * 2}, "link") - fit.predict({"x": x, "g": ["a"] * 2}, "link")
    assert_allclose(table.loc["c - a", "difference"], expected)
    pairwise = fit.t_test_pairwise("g", at={"x": 0.5}).summary_frame()
    assert_allclose(table.xs(0.5, level="x")["se"], pairwise["se"])
    centred = fit.difference_smooths(at=x, group_means=False).loc["c - a", "difference"]
    assert_allclose(centred, expected - fit.params["g[T.c]"])
    assert [ax.get_title() for ax in fit.plot_difference_smooths().axes] == ["g: b - a", "g: c - a", "g: c - b"]


def test_simultaneous_band_of_a_line_through_its_centre_is_pointwise():
    fit = lf.ols("y ~ s(x, sp=1e12)", DATA).fit()
    assert_allclose(fit.predict_smooth(simultaneous=True), fit.predict_smooth(), rtol=0.03, atol=0.01)


def test_simultaneous_band_holds_posterior_curves():
    fit = lf.poisson("k ~ s(x, k=8)", DATA).fit()
    band = fit.predict_smooth(simultaneous=True)
    design = lf.poisson("k ~ s(x, k=8)", DATA).exog.to_numpy()[:, 1:]
    draws = np.random.default_rng(1).multivariate_normal(np.zeros(7), fit.cov_params().iloc[1:, 1:], 4000) @ design.T
    half_widths = np.interp(DATA.x, band.index, band["ci_upper"] - band["effect"])
    assert np.mean((np.abs(draws) < half_widths).all(axis=1)) == pytest.approx(0.95, abs=0.015)


def test_unconditional_band_is_wider_and_needs_selected_smoothness():
    fit = lf.ols("y ~ s(x, k=8)", DATA).fit()
    ratios = fit.get_prediction(unconditional=True).se_mean / fit.get_prediction().se_mean
    assert ratios.min() > 1 and 1.005 < ratios.mean() < 1.2
    with pytest.raises(lf.LinferError, match="unconditional=True requires"):
        lf.ols("y ~ s(x, df=3)", DATA).fit().derivative(unconditional=True)


def test_summary_names_select_one_curve():
    fit = lf.ols("y ~ g + s(x, by=g, k=5)", DATA).fit()
    assert_allclose(fit.derivative("s(x):g[b]"), fit.derivative("s(x):g").loc["s(x):g[b]"])
    assert [ax.get_title().split(",")[0] for ax in fit.plot_terms("s(x):g[b]").axes] == ["s(x):g[b]"]


def test_plot_terms_shares_scale_and_ignores_outlying_residual():
    data = DATA.assign(y=DATA.y.where(DATA.index != 7, 1e3))
    limits = {ax.get_ylim() for ax in lf.rlm("y ~ g + s(x, by=g, k=5)", data).fit().plot_terms("s(x):g").axes}
    assert len(limits) == 1 and np.abs(limits.pop()).max() < 10


def test_plot_terms_names_omitted_term():
    with pytest.warns(lf.LinferWarning, match="omits 'z:t'"):
        figure = lf.ols("y ~ s(x, g, bs='fs', k=4) + z:t", DATA).fit().plot_terms()
    assert len(figure.axes[0].lines) == 3


@pytest.mark.parametrize(
    ("fit_model", "errors", "level"),
    [
        (lambda data: lf.quantreg("y ~ s(x)", data).fit(0.9), stats.norm, 0.9),
        (lambda data: lf.rlm("y ~ s(x)", data).fit(), stats.cauchy, 0.5),
        (lambda data: lf.rlm("y ~ s(x)", data).fit("mm"), stats.t(2), 0.5),
    ],
    ids=["quantile", "m", "mm"],
)
@pytest.mark.parametrize(("cycle_count", "edf_range"), [(0, (1, 4)), (1, (4, 10)), (6, (18, 45))])
def test_selected_smoothness_follows_truth_for_other_losses(fit_model, errors, level, cycle_count, edf_range):
    data = make_curve_data(lambda x: np.sin(2 * np.pi * cycle_count * x), noise=0)
    fit = fit_model(data.assign(y=data.y + 0.3 * errors.rvs(size=400, random_state=1)))
    assert edf_range[0] - 1e-3 <= fit.edf.iloc[0] <= edf_range[1]
    assert np.sqrt(np.mean((fit.fittedvalues - data.truth - 0.3 * errors.ppf(level)) ** 2)) < 0.17


def test_two_class_smooth_matches_logit():
    assert_allclose(
        lf.mnlogit("b ~ s(x) + s(t)", DATA).fit().predict()[1], lf.logit("b ~ s(x) + s(t)", DATA).fit().predict(), 1e-4
    )


def test_basis_does_not_grow_for_autocorrelated_noise_but_does_for_season():
    rng, time = np.random.default_rng(0), np.linspace(0, 1, 400)
    noises = signal.lfilter([0.6], [1, -0.8], rng.normal(size=(10, 400)))
    sizes = [len(lf.ols("y ~ s(time)", {"time": time, "y": np.sin(6 * time) + noise}).fit().params) for noise in noises]
    assert np.sum(np.array(sizes) == 10) >= 9
    assert lf.ols("y ~ s(time)", {"time": time, "y": 3 * np.sin(40 * np.pi * time) + noises[0]}).fit().edf.iloc[0] > 40


def test_band_covers_spike():
    def compute_coverage(seed):
        data = make_curve_data(lambda x: 2 * np.exp(-(((x - 0.4) / 0.03) ** 2)), noise=0.5, seed=seed)
        band = lf.ols("y ~ s(x)", data).fit().get_prediction().conf_int()
        return data.truth.between(band[0], band[1]).mean()

    assert np.mean([compute_coverage(seed) for seed in range(30)]) > 0.92


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("k", "poisson")])
def test_likelihood_ratio_against_additive_model_integrates_its_smooths(response, family):
    data = DATA.assign(site=DATA.k % 2 + DATA.age // 10)
    additive, mixed = (lf.glm(f"{response} ~ s(x, k=6){term}", data, family) for term in ("", " + (1 | site)"))
    full = mixed.fit(**({"reml": False} if family == "gaussian" else {}))
    row = lf.anova(additive.fit(), full).iloc[1]
    assert row["df"] == 1 and row["statistic"] == pytest.approx(
        full.test_random_effects()["statistic"].iloc[0], abs=0.02
    )


@pytest.mark.parametrize("level", [0.98, 0.99])
def test_tail_quantile_smooth_does_not_trace_the_extremes(level):
    fits = [lf.quantreg("y ~ s(x)", make_curve_data(np.sqrt, 300, seed=seed)).fit(level) for seed in range(6)]
    new = make_curve_data(np.sqrt, 5000, seed=99)
    assert max(fit.edf.iloc[0] for fit in fits) < 7  # an unpenalised first basis has 9
    assert np.mean([(new.y < fit.predict(new)).mean() for fit in fits]) > level - 0.02


def test_quantile_smooth_of_mostly_zero_counts_is_flat():
    data = DATA.assign(y=DATA.k * (np.arange(300) % 3 == 0))
    fit = lf.quantreg("y ~ s(z)", data).fit(0.25)
    assert fit.edf.iloc[0] < 1.1 and np.abs(fit.fittedvalues).max() < 1e-6


def test_skewed_cycle_is_signal_and_autocorrelated_noise_is_noted():
    rng, time = np.random.default_rng(0), np.arange(114.0)
    amplitude = np.exp(0.5 * np.sin(time / 6))
    cycle = {"time": time, "y": np.exp(1.5 * amplitude * np.sin(time / 1.55) + 0.2 * rng.normal(size=114))}
    assert lf.ols("y ~ s(time)", cycle).fit().edf.iloc[0] > 25
    noise = {"time": np.arange(400), "y": signal.lfilter([1], [1, -0.8], rng.normal(size=400))}
    assert "autocorrelated noise" in str(lf.ols("y ~ s(time)", noise).fit().summary())


def test_smooth_that_separates_classes_warns():
    with pytest.warns(lf.SeparationWarning, match="almost perfectly"):
        lf.logit("I(abs(x) < 0.7) ~ s(x)", DATA[abs(abs(DATA.x) - 0.7) > 0.05]).fit()


def test_aliased_level_curve_has_no_test():
    with pytest.warns(lf.RankWarning, match="ordered category"):
        fit = lf.ols("y ~ g + s(x, k=5) + s(x, by=g, k=5)", DATA).fit()
    with pytest.warns(lf.RankWarning, match="no test"):
        assert lf.anova(fit)["pvalue"].drop("Residual", errors="ignore").isna().sum() == 1


def test_dates_serve_as_knots_and_points():
    data = DATA.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(300), "D"), index=np.arange(300))
    fit = lf.ols("y ~ s(day, bs='cc', knots=['2020-01-01', '2021-01-01'], k=6)", data).fit()
    expected = lf.ols("y ~ s(index, bs='cc', knots=[0, 366], k=6)", data).fit().predict_smooth(at=[31, 60])
    curve = fit.predict_smooth(at=["2020-02-01", "2020-03-01"])
    assert curve.index.tolist() == [pd.Timestamp("2020-02-01"), pd.Timestamp("2020-03-01")]
    assert_allclose(curve, expected, rtol=1e-5)


def test_multinomial_curve_is_log_odds_of_its_class():
    fit = lf.mnlogit("c ~ s(x, k=6)", DATA).fit()
    probabilities = fit.predict({"x": [-1, 1]})
    log_odds = np.log(probabilities[2] / probabilities[0])
    assert_allclose(fit.predict_smooth(2, at=[-1, 1])["effect"] + fit.params.loc["Intercept", 2], log_odds)
    assert fit.plot_terms(2).get_suptitle() == "2 against 0"

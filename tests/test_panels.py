"""Absorbed effects: equality with dummies, dropped rows, predictions, and the calls that follow a fit."""

import pickle
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import linfer as lf
from linfer.formula import limits
from linfer.inference import factor_effects
from linfer.inference.covariance import large_factor
from linfer.report import term_plots

pytestmark = pytest.mark.filterwarnings("ignore:With .* observations for each effect")
ABSORBED_AND_DUMMIES = [
    ("a", "C(a)"),
    ("a + b", "C(a) + C(b)"),
    ("b + a + c", "C(a) + C(b) + C(c)"),
    ("a + b:c", "C(a) + C(b):C(c)"),
    ("a + state:b + c", "C(a) + C(state):C(b) + C(c)"),
    ("a[t] + b", "C(a) + C(a):I(t - 2004) + C(b)"),
    ("a + c[t, z]", "C(a) + C(c) + C(c):I(t - 2004) + C(c):z"),
]


def make_panel(row_count=400, unit_count=20, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "a": rng.permutation(np.arange(row_count) % unit_count),
            "b": rng.integers(6, size=row_count),
            "c": rng.integers(3, size=row_count),
            "t": 2000 + rng.integers(9, size=row_count),
            "z": rng.normal(size=row_count),
            "w": rng.uniform(0.5, 2, row_count),
            "f": rng.integers(1, 4, row_count),
            "h": rng.choice(["p", "q", "r"], row_count),
        }
    )
    effects = 0.5 * np.sin(data.a) + 0.1 * data.b
    data["state"], data["x"] = data.a % 7, effects + rng.normal(size=row_count)
    eta = 0.4 * data.x + effects
    data["y"], data["k"] = (
        eta + rng.normal(size=row_count),
        rng.poisson(np.exp(1 + eta) * rng.gamma(4, 0.25, row_count)),
    )
    data["pos"], mean = rng.gamma(9, np.exp(eta / 2) / 9), 1 / (1 + np.exp(-eta / 2))
    return data.assign(event=1 * (rng.random(row_count) < mean), share=rng.beta(8 * mean, 8 * (1 - mean)))


def fit_quietly(model, **options):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(**options)


def assert_matches_dummies(fit, expected, rtol=1e-6):
    names = fit.params.index
    np.testing.assert_allclose(fit.params, expected.params[names], rtol=rtol, atol=1e-9)
    np.testing.assert_allclose(fit.bse, expected.bse[names], rtol=rtol)
    np.testing.assert_allclose(fit.pvalues, expected.pvalues[names], rtol=100 * rtol, atol=1e-12)
    np.testing.assert_allclose(fit.fittedvalues, expected.fittedvalues, rtol=rtol, atol=1e-7)
    assert fit.df_resid == pytest.approx(expected.df_resid, rel=rtol)


@given(
    st.integers(0, 10**6),
    st.sampled_from(ABSORBED_AND_DUMMIES),
    st.sampled_from([("y", "gaussian"), ("k", "quasipoisson"), ("pos", lf.Gamma("log"))]),
    st.sampled_from([{}, {"weights": "w"}, {"freq_weights": "f", "offset": "w"}]),
    st.sampled_from(["nonrobust", "HC1", "HC3"]),
)
def test_absorbing_equals_dummies(seed, terms, model, options, cov_type):
    data, (response, family) = make_panel(500, seed=seed), model
    fit = fit_quietly(lf.glm(f"{response} ~ x + h | {terms[0]}", data, family, **options), cov_type=cov_type)
    expected = fit_quietly(
        lf.glm(f"{response} ~ {terms[1]} + h + x", data.loc[fit.resid.index], family, **options), cov_type=cov_type
    )
    assert_matches_dummies(fit, expected)


@pytest.mark.parametrize(
    ("response", "family"),
    [
        ("k", lf.Poisson()),
        ("event", lf.Binomial()),
        ("event", lf.Binomial("probit")),
        ("pos", lf.Gamma()),
        ("pos", lf.InverseGaussian("log")),
        ("pos", lf.Gaussian("log")),
        ("k", lf.NegativeBinomial()),
        ("k", lf.Tweedie()),
        ("share", lf.Beta()),
    ],
    ids=str,
)
def test_every_family_equals_dummies(response, family):
    data = make_panel()
    fit, expected = (lf.glm(f"{response} ~ x {terms}", data, family).fit() for terms in ("| a + b", "+ C(a) + C(b)"))
    assert_matches_dummies(fit, expected, 1e-5)
    for name in ("llf", "llnull", "aic", "deviance", "null_deviance"):
        assert getattr(fit, name) == pytest.approx(getattr(expected, name), rel=1e-5)


@pytest.mark.parametrize("smooth", ["s(z, k=8)", "s(z, df=3)", "s(z, k=8, monotone='increasing')"])
def test_smooths_equal_dummies(smooth):
    data = make_panel().eval("y = y + sin(2 * z) / 2 + z")
    fit, expected = (lf.ols(f"y ~ x + {smooth} {terms}", data).fit() for terms in ("| a + b", "+ C(a) + C(b)"))
    assert_matches_dummies(fit, expected, 1e-4)
    assert "Absorbed" in str(fit.summary())


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("k", "poisson")])
def test_results_after_the_fit_equal_dummies(response, family):
    data = make_panel()
    fit, expected = (
        lf.glm(f"{response} ~ h + x + x:z {terms}", data, family).fit() for terms in ("| a + b", "+ C(a) + C(b)")
    )
    for compute, rtol in [
        (lambda fit: fit.get_prediction(data.head(9)).summary_frame(), 1e-6),
        (lambda fit: fit.get_influence().summary_frame(), 1e-5),
        (lambda fit: fit.get_influence().dfbetas[["x"]], 1e-4),
        (lambda fit: fit.conf_int(method="profile").loc[["x"]], 1e-5),
        (lambda fit: lf.anova(fit, typ=2).loc[["h", "x:z"]], 1e-5),
        (lambda fit: fit.get_margeff(variables=["x", "h"]).summary_frame()[["effect", "se"]], 2e-3),
        (lambda fit: fit.get_margeff({"z": 1}, variables="x").summary_frame()[["effect", "se"]], 2e-3),
        (lambda fit: fit.t_test_pairwise("h").summary_frame().iloc[:, :2], 1e-5),
    ]:
        np.testing.assert_allclose(compute(fit), compute(expected), rtol=rtol, atol=1e-7)
    for figure in (
        fit.plot_predictions("x", by="h"),
        fit.plot_terms("h"),
        fit.plot_diagnostics(),
        fit.plot_coefficients(),
    ):
        assert figure.axes


def test_anova_tests_absorbed_effects():
    data = make_panel()
    absorbed, dummies = (
        [lf.ols(f"y ~ x {terms}", data).fit() for terms in pair]
        for pair in (("", "| a", "| a + b"), ("", "+ C(a)", "+ C(a) + C(b)"))
    )
    np.testing.assert_allclose(lf.anova(*absorbed), lf.anova(*dummies), rtol=1e-7)
    with pytest.raises(lf.LinferError, match="not nested"):
        lf.anova(lf.ols("y ~ x | b", data).fit(), absorbed[1])


def test_badly_connected_levels_are_solved_exactly():
    rng = np.random.default_rng(1)
    firms = np.repeat(np.arange(1200) // 4, 4) + (np.tile(np.arange(4), 1200) == 3) * (rng.random(4800) < 0.7)
    data = pd.DataFrame({"worker": np.arange(4800) // 4, "firm": firms, "x": firms / 50 + rng.normal(size=4800)})
    data["y"] = data.x + firms / 10 + rng.normal(size=4800)
    fit = lf.ols("y ~ x | worker + firm", data).fit()
    used = data.loc[fit.resid.index]
    for name in ("worker", "firm"):
        assert fit.resid.groupby(used[name]).sum().abs().max() < 1e-7
    assert abs(fit.resid @ used.x) < 1e-6
    dummies = pd.get_dummies(used.firm).astype(float)
    rank = used.worker.nunique() + np.linalg.matrix_rank(dummies - dummies.groupby(used.worker).transform("mean"))
    assert fit.df_resid == len(used) - 1 - rank


def test_singletons_and_perfect_levels_are_dropped_in_turn_and_counted():
    data = make_panel()
    data.loc[data.a == 3, "k"] = 0
    chain = pd.DataFrame({"a": [90, 91, 91], "b": [50, 50, 0], "x": 1.0, "k": 2}, [900, 901, 902])
    fit = lf.glm("k ~ x | a + b", pd.concat([data, chain]), "poisson").fit(cluster="a")
    assert_fits_close(fit, lf.glm("k ~ x | a + b", data[data.a != 3], "poisson").fit(cluster="a"))
    assert "3 dropped as singletons; 20 dropped in perfectly fitted levels" in " ".join(str(fit.summary()).split())
    assert list(fit.resid.index) == list(data.index[data.a != 3])


def find_separated_rows(matrix, y):
    """Return the zero counts that some direction lowers without moving any positive count or raising any row."""
    zeros, width = matrix[y == 0], matrix.shape[1]
    result = linprog(
        np.append(np.zeros(width), -np.ones(len(zeros))),
        np.hstack([zeros, np.eye(len(zeros))]),
        np.zeros(len(zeros)),
        np.pad(matrix[y > 0], ((0, 0), (0, len(zeros)))),
        np.zeros((y > 0).sum()),
        [(None, None)] * width + [(0, 1)] * len(zeros),
    )
    return np.flatnonzero(y == 0)[result.x[width:] > 0.5]


@given(st.integers(0, 10**6))
def test_separated_rows_match_a_linear_programme(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"a": rng.integers(9, size=60), "b": rng.integers(7, size=60), "k": rng.poisson(0.45, 60)})
    data["x"], data["d"] = rng.normal(size=60), 1.0 * (rng.random(60) < 0.1)
    data["f"] = 2  # so that no row is a singleton
    separated = find_separated_rows(lf.ols("k ~ x + d + C(a) + C(b)", data).exog.to_numpy(), data.k.to_numpy())
    fit = fit_quietly(lf.glm("k ~ x + d | a + b", data, "poisson", freq_weights="f"))
    assert list(data.index.difference(fit.resid.index)) == list(separated)


def test_absorbed_and_collinear_regressors_are_nan():
    data = make_panel().eval("born = 1950 + a * 0.37").eval("age = t - born").eval("shifted = x + b / 3")
    with pytest.warns(lf.RankWarning, match="'born', 'age', 'shifted'.*absorbed effects"):
        fit = lf.ols("y ~ x + born + age + shifted | a + b + t", data).fit()
    expected = lf.ols("y ~ x | a + b + t", data).fit()
    assert fit.params.isna().tolist() == [False, True, True, True]
    assert fit.bse["x"] == pytest.approx(expected.bse["x"])
    np.testing.assert_allclose(fit.predict(data), expected.fittedvalues, atol=1e-7)
    with pytest.warns(lf.RankWarning, match="not estimable"):
        assert fit.predict(data.assign(born=1.0)).isna().all()


def test_effects_reproduce_predictions_and_unknown_sums_are_nan(tmp_path):
    data = make_panel()
    data["b"] += 10 * (data.a >= 10)  # two components
    fit = lf.ols("y ~ x | a[t] + b", data).fit()
    effects = fit.fixed_effects
    total = data.a.map(effects["a"]) + data.a.map(effects["a[t]"]) * data.t + data.b.map(effects["b"])
    np.testing.assert_allclose(total + fit.params["x"] * data.x, fit.fittedvalues, atol=1e-8)
    assert effects["b"][[0, 10]].tolist() == [0, 0]
    fit.save(tmp_path / "fit")
    new = pd.DataFrame({"x": 0.0, "t": 2020, "a": [0, 0, 99], "b": [1, 11, 1]})
    for model in (fit, lf.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        with pytest.warns(lf.RankWarning) as records:
            assert model.predict(new).isna().tolist() == [False, True, True]
        assert "level of 'a'" in str(records[0].message) and "connect" in str(records[1].message)
        assert str(model.summary()) == str(fit.summary())
        pd.testing.assert_series_equal(model.fixed_effects["b"], effects["b"])


@pytest.mark.parametrize("formula", ["y ~ x + h | a + b:c", "k ~ x | a[z] + b", "y ~ [x ~ z + w] | a"])
def test_dask_equals_memory(formula):
    data, family = make_panel(), "poisson" if formula[0] == "k" else "gaussian"
    data.loc[7, "a"] = 99
    for cluster in ("state", "a:b"):
        fit, expected = (
            fit_quietly(lf.glm(formula, frame, family), cluster=cluster) for frame in (dd.from_pandas(data, 3), data)
        )
        assert_fits_close(fit, expected)
        assert str(fit.summary()) == str(expected.summary())


def test_two_large_factors_are_absorbed_unasked(monkeypatch):
    data = make_panel()
    expected, ridge = lf.ols("y ~ x | a + b", data).fit(cluster="a"), lf.Ridge(1.0)
    penalised = lf.ols("y ~ x + C(a) + C(b)", data).fit(penalty=ridge)
    monkeypatch.setattr(limits, "MIN_ABSORBED_LEVELS", 5)
    model = lf.ols("y ~ x + C(a) + C(b)", data)
    assert_fits_close(model.fit(cluster="a"), expected)
    assert list(model.fit().fixed_effects) == ["C(a)", "C(b)"]
    pd.testing.assert_series_equal(model.fit(penalty=ridge).params, penalised.params)


@pytest.mark.filterwarnings("ignore:The variance", "ignore:A single cluster")
@pytest.mark.parametrize("options", [{"cov_type": "HC3"}, {"cluster": "a"}, {"cluster": "u"}, {"cluster": ["u", "a"]}])
@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("I(k + 1)", "poisson")])
def test_large_factor_results_equal_dense_ones(monkeypatch, tmp_path, options, response, family):
    data = make_panel(1600, 320).assign(u=np.arange(1600) % 97)

    def compute_results():
        fit = lf.glm(f"{response} ~ C(a) + x + h", data, family, weights="f").fit(**options)
        fit.save(tmp_path / "fit")
        band = np.array(
            [segment[:, 1] for segment in fit.plot_terms("a").axes[0].collections[0].get_segments() if len(segment)]
        )
        contrast = lf.load(tmp_path / "fit").t_test("C(a)[T.3] = C(a)[T.4]").sd
        return fit.cov_params(), contrast, fit.get_margeff().summary_frame().iloc[:, :2], band

    expected = compute_results()
    monkeypatch.setattr(large_factor, "MIN_FACTOR_LEVELS", 100)
    monkeypatch.setattr("linfer.inference.effect_averages.MIN_LEVELS", 100)
    monkeypatch.setattr(term_plots, "MAX_DENSE_LEVELS", 100)
    assert factor_effects.MIN_LEVELS > 320
    for actual, dense in zip(compute_results(), expected, strict=True):
        np.testing.assert_allclose(actual, dense, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("formula", ["y ~ C(a) + x + h", "y ~ x + h | a"])
def test_vif_with_a_large_factor_equals_its_definition(formula):
    fit = lf.ols(formula, make_panel(1600, 320)).fit()
    covariance = fit.cov_params().drop(index="Intercept", columns="Intercept", errors="ignore")
    for name, row in fit.vif().iterrows():
        mask = covariance.index.str.startswith(name)
        own, other, whole = (np.linalg.slogdet(covariance.loc[part, part])[1] for part in (mask, ~mask, mask | True))
        assert row["gvif"] == pytest.approx(np.exp(own + other - whole))


def test_event_study_omits_its_reference_and_plots_against_time():
    data = make_panel().eval("period = t - 2004").eval("treated = a < 10")
    fit = lf.ols("y ~ i(period, treated, ref=-1) | a + t", data).fit(cluster="a")
    periods = [-4, -3, -2, 0, 1, 2, 3, 4]
    columns = {f"e{index}": 1.0 * data.treated * (data.period == period) for index, period in enumerate(periods)}
    assert_fits_close(fit, lf.ols(f"y ~ {' + '.join(columns)} | a + t", data.assign(**columns)).fit(cluster="a"))
    lines = {tuple(line.get_xdata()): line.get_ydata() for line in fit.plot_coefficients().axes[0].lines}
    np.testing.assert_allclose(lines[tuple(periods)], fit.params)
    assert list(lines[(-1,)]) == [0]
    with pytest.raises(lf.LinferError, match="reference -9"):
        lf.ols("y ~ i(period, treated, ref=-9) | a", data)


def test_lags_follow_units_and_time_and_respect_gaps():
    data = pd.DataFrame(
        {"unit": list("ababaab"), "year": [2004, 2002, 2000, 2000, 2002, 2008, 2004], "y": np.arange(7.0)}
    )
    assert lf.ols("y ~ lag(y, by=unit, time=year)", data).exog.iloc[:, 1].to_dict() == {0: 4, 1: 3, 4: 2, 6: 1}
    assert lf.ols("y ~ lag(y, -2, by=unit, time=year)", data).exog.iloc[:, 1].to_dict() == {0: 5, 2: 0, 3: 6}
    with pytest.raises(lf.LinferError, match="repeat a time"):
        lf.ols("y ~ lag(y, time=year)", data)


def test_summary_and_comparison_show_effects_and_no_dummies():
    data = make_panel()
    fits = [lf.ols(formula, data).fit(cluster="a") for formula in ("y ~ x | a", "y ~ x | a + b")]
    for text in (str(fits[1].summary()), str(lf.compare(fits))):
        assert "Absorbed" in text and "Within R-squared" in text and "by a (20)" in text and "[T." not in text
    assert lf.ols("y ~ 1 | a", data).fit().rsquared == pytest.approx(lf.ols("y ~ C(a)", data).fit().rsquared)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x | a | b", {}, "one bar"),
        ("y ~ x |", {}, "one bar"),
        ("y ~ x | s(z)", {}, "Only factors"),
        ("y ~ x | z", {}, "fractional values"),
        ("y ~ x + (1 | b) | a", {}, "cannot be combined"),
        ("y ~ x | a", {"penalty": lf.Lasso()}, "does not support penalty"),
        ("y ~ x | a", {"method": "sgd"}, "does not support method"),
        ("y ~ x | a | x ~ z", {}, "Write instruments as"),
        ("y ~ x | C(z)", {}, "No rows are left"),
    ],
)
def test_invalid_panel_models_are_refused(formula, options, message):
    with pytest.raises(lf.LinferError, match=message):
        lf.ols(formula, make_panel()).fit(**options)


def test_evaluation_omits_rows_without_a_prediction():
    data = make_panel()
    fit = lf.ols("y ~ x | a", data[data.a > 0]).fit(cov_type="HC1")
    with pytest.warns(lf.RankWarning, match="20 rows"):
        assert fit.evaluate(data)[["nobs", "deviance"]].tolist() == pytest.approx([fit.nobs, fit.deviance])
    with pytest.raises(lf.LinferError, match="no robust variance"):
        fit.get_prediction().summary_frame()


def test_calendar_times_keep_their_gaps_and_month_codes_are_refused():
    months = pd.period_range("2020-10", periods=7, freq="M").delete(4)
    data = pd.DataFrame({"y": np.arange(6.0), "period": months, "end": months.end_time.normalize()})
    for name in ("period", "end"):
        assert list(lf.ols(f"y ~ lag(y, time={name})", data).exog.index) == [1, 2, 3, 5]
    with pytest.raises(lf.LinferError, match="202010"):
        lf.ols("y ~ lag(y, time=code)", data.assign(code=months.year * 100 + months.month))


def test_event_study_warns_of_controls_without_a_period():
    data = make_panel().eval("period = t - 2003 - a % 3")
    with pytest.warns(lf.LinferWarning, match="never treated"):
        lf.ols("y ~ i(period, ref=-1) | a", data.assign(period=data.period.where(data.a < 10))).fit()

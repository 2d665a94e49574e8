"""Defaults for unusual but valid inputs: grouped windows, periods, offsets as values, near ties, small groups."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import linfer as lf


@pytest.fixture
def panel():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"firm": np.repeat(["c", "a", "b"], 20), "x": rng.normal(size=60), "y": rng.normal(size=60)})
    return data.assign(year=pd.PeriodIndex([str(year) for year in range(1990, 2010)] * 3, freq="Y"))


@pytest.mark.parametrize("window", ["rolling(2)", "expanding()"])
def test_grouped_window_is_aligned_with_its_rows(panel, window):
    expected = panel.x.groupby(panel.firm).transform(lambda x: eval(f"x.{window}.mean()"))
    fit = lf.ols(f"y ~ x.groupby(firm).{window}.mean()", panel).fit()
    assert_allclose(fit.params, lf.ols("y ~ mean", panel.assign(mean=expected)).fit().params)


@pytest.mark.parametrize("term", ["I(year - year.min())", "I(year - year.mean())", "I((year - year.min()).dt.days)"])
def test_difference_of_periods_is_in_days(panel, term):
    assert_allclose(lf.ols(f"y ~ {term}", panel).fit().params.iloc[1], lf.ols("y ~ year", panel).fit().params.iloc[1])


@pytest.mark.parametrize("term", ["I(x.diff() ** 0.5)", "I((0 * x.diff()) / (x > 0))"])
def test_undefined_arithmetic_on_a_lag_is_an_error(panel, term):
    with pytest.raises(lf.LinferError, match="undefined"):
        lf.ols(f"y ~ {term}", panel)


@pytest.mark.parametrize("template", ["{} kilograms", "ILS {}", "{} years old", "{} USD/month"])
def test_amounts_with_long_units_are_an_error(template):
    with pytest.raises(lf.LinferError, match="amounts as text"):
        lf.ols("y ~ amount", {"amount": [template.format(i % 40) for i in range(200)], "y": np.arange(200.0)})


def test_deeply_nested_term_is_an_error(panel):
    for count in (600, 3000):
        with pytest.raises(lf.LinferError, match="nested too deeply"):
            lf.ols(f"y ~ I({'+'.join(['x'] * count)})", panel)


def test_two_by_two_table_gives_its_log_odds_ratio():
    table = {"arm": ["control", "drug"], "cured": [20, 45], "ill": [80, 55]}
    assert_allclose(lf.logit("cbind(cured, ill) ~ arm", table).fit().params.iloc[1], np.log(45 / 55 * 80 / 20))


def test_fits_with_a_nuisance_parameter_pickle(panel):
    beta = lf.glm("I(1 / (1 + exp(y))) ~ x", panel, lf.Beta()).fit()
    for fit in (beta, lf.rlm("y ~ x", panel).fit(method="mm")):
        assert_allclose(pickle.loads(pickle.dumps(fit)).bse, fit.bse)


@pytest.mark.parametrize("role", ["exposure", "offset"])
def test_offset_passed_as_values_varies_with_its_predictor(role):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"t": rng.uniform(0.5, 2, 200), "x": rng.normal(size=200), "y": rng.poisson(3, 200)})
    values = data.t if role == "exposure" else np.log(data.t)
    fit, expected = (
        lf.poisson("y ~ x + log(t)", data, **option).fit() for option in ({role: values}, {"exposure": "t"})
    )
    for at in ("overall", {"t": 2}):
        assert_allclose(fit.get_margeff(at).margeff, expected.get_margeff(at).margeff, rtol=1e-6)
    curves = [each.plot_predictions("t").axes[0].lines[0].get_ydata() for each in (fit, expected)]
    assert_allclose(*curves, rtol=1e-6)


@pytest.mark.parametrize("family", [lf.Poisson(), lf.NegativeBinomial(2.0)])
def test_rates_have_the_likelihood_of_their_counts(family):
    rng = np.random.default_rng(0)
    years = rng.choice([5, 40], 50)
    counts = rng.poisson(0.3 * years)
    fit = lf.glm("rate ~ 1", {"years": years, "rate": counts / years}, family, weights="years").fit()
    mean = years * fit.fittedvalues
    is_overdispersed = isinstance(family, lf.NegativeBinomial)
    distribution = stats.nbinom(2 * years, 2 * years / (2 * years + mean)) if is_overdispersed else stats.poisson(mean)
    assert_allclose([fit.llf, fit.llnull], distribution.logpmf(counts).sum())


@pytest.mark.parametrize(("term", "jitter", "max_edf"), [("s(x)", 1e-7, 20), ("s(x, z)", 0, 45)])
def test_basis_does_not_interpolate_groups_of_nearly_tied_rows(term, jitter, max_edf):
    rng, group, edfs = np.random.default_rng(0), np.arange(900) // 15, []
    for _ in range(5):
        x, z = rng.uniform(size=(2, 60))[:, group]
        y = np.sin(3 * x) + rng.normal(size=60)[group] + 0.3 * rng.normal(size=900)
        edfs.append(lf.ols(f"y ~ {term}", {"x": x + jitter * rng.normal(size=900), "z": z, "y": y}).fit().edf.iloc[0])
    assert np.quantile(edfs, 0.75) < max_edf


def test_pattern_within_declared_clusters_is_reported():
    x = np.linspace(0, 1, 600)
    model = lf.ols("y ~ s(x)", {"x": x, "y": np.sin(60 * x) + np.random.default_rng(0).normal(0, 0.3, 600)})
    with pytest.warns(lf.LinferWarning, match="pattern within the declared clusters.*set k="):
        model.fit(cov_type="cluster", cov_kwds={"groups": np.arange(600) // 60})


@pytest.mark.parametrize("member_count", [50, 120])
def test_quantile_interval_covers_contrast_of_noisy_group(member_count):
    rng, is_member = np.random.default_rng(0), np.arange(500) < member_count
    responses = rng.normal(size=(150, 500)) * np.where(is_member, 4, 1)
    matrix = lf.add_constant(1.0 * is_member)
    lower, upper = np.array([np.asarray(lf.QuantReg(y, matrix).fit(0.9).conf_int())[1] for y in responses]).T
    contrast = 3 * stats.norm.ppf(0.9)
    assert np.mean((lower <= contrast) & (contrast <= upper)) > 0.92

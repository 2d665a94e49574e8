"""Clustered and panel covariances, the wild bootstrap, and two-stage least squares, against their definitions."""

import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close
from scipy import stats
from test_panels import fit_quietly, make_panel

import linfer as lf
from linfer.inference.covariance import small_sample
from linfer.inference.wild_bootstrap import draw_weights


def compute_cr2(matrix, y, clusters, column):
    """Return one coefficient's CR2 standard error and degrees of freedom, from n-by-n matrices."""
    annihilator, weights = np.eye(len(y)) - matrix @ np.linalg.pinv(matrix), np.linalg.pinv(matrix)[column]
    loadings = []
    for rows in (clusters == cluster for cluster in np.unique(clusters)):
        values, vectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        vectors, values = vectors[:, values > 1e-9], values[values > 1e-9]
        loadings.append(annihilator[:, rows] @ (vectors / np.sqrt(values)) @ vectors.T @ weights[rows])
    products = np.array(loadings) @ np.transpose(loadings)
    return np.linalg.norm(np.array(loadings) @ y), np.trace(products) ** 2 / (products**2).sum()


@pytest.mark.parametrize("terms", ["+ C(a) + C(b)", "| a + b"])
@pytest.mark.parametrize("cluster", ["state", "b", "c", "t"])
def test_cr2_matches_its_definition(terms, cluster):
    data = make_panel(200)
    fit = fit_quietly(lf.ols(f"y ~ x {terms}", data, weights="w"), cluster=cluster)
    matrix, roots = lf.ols("y ~ C(a) + C(b) + x", data).exog.to_numpy(), np.sqrt(data.w.to_numpy())
    error, df = compute_cr2(matrix * roots[:, None], data.y.to_numpy() * roots, data[cluster].to_numpy(), -1)
    assert (fit.bse["x"], fit.t_test("x = 0").df_denom) == pytest.approx((error, df))
    assert fit.f_test("x = 0").pvalue == pytest.approx(fit.pvalues["x"])
    assert fit.cov_type.startswith("CR2")


@pytest.mark.parametrize("cluster_count", [3, 12])
def test_cr2_joint_test_of_means_is_hotellings(cluster_count):
    """With equal clusters and a mean for each of two responses, the exact test is Hotelling's T²."""
    data = pd.DataFrame(
        {"cluster": np.repeat(np.arange(cluster_count), 4), "h": np.tile(["p", "q"], 2 * cluster_count)}
    )
    data["y"] = np.random.default_rng(0).normal(size=len(data))
    means = data.groupby(["cluster", "h"]).y.mean().unstack()
    statistic = means.mean() @ np.linalg.solve(means.cov() / cluster_count, means.mean())
    df = cluster_count - 2
    test = lf.ols("y ~ 0 + h", data).fit(cluster="cluster").f_test(np.eye(2))
    assert (test.statistic, test.df_denom) == pytest.approx((statistic * df / (2 * (cluster_count - 1)), df))


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x + z | a + b"])
def test_cr3_is_the_jackknife_and_replaces_a_cr2_that_is_too_large(monkeypatch, formula):
    data = make_panel()
    fit = lf.ols(formula, data).fit(cov_type="CR3", cluster="state")
    deviations = [lf.ols(formula, data[data.state != state]).fit().params - fit.params for state in range(7)]
    np.testing.assert_allclose(fit.bse, np.linalg.norm(deviations, axis=0))
    monkeypatch.setattr(small_sample, "MAX_WORK", 0)
    assert_fits_close(lf.ols(formula, data).fit(cluster="state"), fit)
    with pytest.raises(lf.LinferError, match="CR3"):
        lf.ols(formula, data).fit(cov_type="CR2", cluster="state")


def test_cluster_option_selects_by_count_and_reads_combinations():
    data = make_panel()
    data.loc[3, "b"] = np.nan
    model, labels = lf.ols("y ~ x", data), data.a * 10 + data.b
    assert_fits_close(model.fit(cluster="a:b"), model.fit(cov_type="cluster", cov_kwds={"groups": labels}))
    assert model.fit(cov_type="cluster", cluster="state").cov_type == "clustered by state (7)"
    assert lf.rlm("y ~ x", data).fit(cluster="state").cov_type.startswith("CR3")
    assert lf.glm("k ~ x", data, "poisson").fit(cluster="state").t_test("x = 0").df_denom <= 6
    with pytest.raises(lf.LinferError, match="cluster= cannot be combined with cov_type='HC1'"):
        model.fit(cov_type="HC1", cluster="state")


def test_wild_bootstrap_equals_refitting_each_draw():
    data, formula = make_panel(150), "y ~ x + z | a + b"
    fit = lf.ols(formula, data).fit(cluster="state")
    null_fit = lf.ols("I(y - 0.3 * x) ~ z | a + b", data).fit()

    def compute_statistic(y):
        return abs(
            lf.ols(formula, data.assign(y=y)).fit(cov_type="cluster", cluster="state").t_test("x = 0.3").statistic
        )

    weights = draw_weights(7, 99, 0)
    draws = [compute_statistic(data.y + (row[data.state] - 1) * null_fit.resid) for row in weights]
    result = fit.wild_bootstrap("x = 0.3", reps=99).iloc[0]
    assert result["pvalue"] == np.mean(np.array(draws) >= compute_statistic(data.y) - 1e-8)
    for shift, is_rejected in ((1e-4, True), (-1e-4, False)):
        pvalue = fit.wild_bootstrap(f"x = {result['ci_upper'] + shift}", reps=99)["pvalue"].iloc[0]
        assert (pvalue <= 0.05) == is_rejected


def test_panel_covariances_match_their_definitions():
    data = make_panel().drop_duplicates(["a", "t"]).query("t != 2003").reset_index(drop=True)
    model = lf.ols("y ~ x", data)
    scores = np.linalg.pinv(model.exog)[1] * model.fit().resid.to_numpy()
    kernel, row_count = np.clip(1 - np.abs(data.t.to_numpy() - data.t.to_numpy()[:, None]) / 3, 0, 1), len(data)
    fit = model.fit(cov_type="driscoll-kraay", cov_kwds={"time": "t", "maxlags": 2})
    assert fit.bse["x"] ** 2 == pytest.approx(scores @ kernel @ scores * 8 / 7 * (row_count - 1) / (row_count - 2))
    fit = model.fit(cov_type="hac-panel", cluster="a", cov_kwds={"time": "t", "maxlags": 2})
    kernel *= data.a.to_numpy() == data.a.to_numpy()[:, None]
    assert fit.bse["x"] ** 2 == pytest.approx(scores @ kernel @ scores * row_count / (row_count - 2))


@pytest.mark.parametrize(("formula", "family"), [("pos ~ x | a", "poisson"), ("share ~ x", "binomial")])
def test_fractional_responses_need_a_robust_covariance(formula, family):
    data = make_panel()
    assert_fits_close(
        lf.glm(formula, data, family).fit(cov_type="HC1"), lf.glm(formula, data, f"quasi{family}").fit(cov_type="HC1")
    )
    with pytest.raises(lf.LinferError, match="must count events.*cov_type='HC1'"):
        lf.glm(formula, data, family).fit()


def make_instrumented_panel(strength=1.0):
    data, rng = make_panel(), np.random.default_rng(5)
    data["z2"], confounder = rng.normal(size=(2, len(data)))
    data["d"] = strength * (data.z + data.z2 / 2) + confounder + np.cos(data.a)
    return data.assign(y=data.y + data.d + confounder)


@pytest.mark.parametrize(
    "options",
    [{}, {"cov_type": "HC1"}, {"cov_type": "HC3"}, {"cluster": "state"}, {"cov_type": "cluster", "cluster": "a:b"}],
)
def test_absorbed_two_stages_equal_dummies_and_the_closed_form(options, tmp_path):
    data = make_instrumented_panel()
    fit, expected = (
        fit_quietly(lf.ols(f"y ~ x + [d ~ z + z2] {terms}", data, weights="w", offset="f"), **options)
        for terms in ("| a + b", "+ C(a) + C(b)")
    )
    regressors, instruments = (
        lf.ols(f"y ~ C(a) + C(b) + x + {terms}", data).exog.mul(data.w**0.5, axis=0) for terms in ("d", "z + z2")
    )
    projected = instruments.to_numpy() @ np.linalg.pinv(instruments) @ regressors.to_numpy()
    np.testing.assert_allclose(fit.params, (np.linalg.pinv(projected) @ ((data.y - data.f) * data.w**0.5))[-2:])
    np.testing.assert_allclose(fit.bse, expected.bse[["x", "d"]], rtol=1e-6)
    first_stage = fit_quietly(lf.ols("d ~ x + z + z2 | a + b", data, weights="w"), **options)
    fit.save(tmp_path / "fit")
    for model in (fit, lf.load(tmp_path / "fit")):
        assert_fits_close(model.first_stage["d"], first_stage)
        assert model.test_weak_instruments()["statistic"]["d"] == pytest.approx(
            first_stage.f_test("z = 0, z2 = 0").statistic
        )
        assert model.test_endogeneity().pvalue == pytest.approx(expected.test_endogeneity().pvalue)
        assert model.test_overidentification().pvalue == pytest.approx(
            expected.test_overidentification().pvalue, abs=0.03
        )
        assert str(model.summary()) == str(fit.summary())
    for bound in fit.anderson_rubin_interval(0.1).iloc[0]:
        restricted = fit_quietly(lf.ols(f"I(y - f - {bound} * d) ~ x + z + z2 | a + b", data, weights="w"), **options)
        assert restricted.f_test("z = 0, z2 = 0").pvalue == pytest.approx(0.1)


def test_hansen_test_equals_two_step_gmm():
    data = make_instrumented_panel()
    fit = lf.ols("y ~ x + [d ~ z + z2]", data).fit(cov_type="HC0")
    instruments, regressors = (lf.ols(f"y ~ x + {terms}", data).exog.to_numpy() for terms in ("z + z2", "d"))
    root = np.linalg.cholesky((instruments.T * fit.resid.to_numpy() ** 2) @ instruments)
    statistic = np.linalg.lstsq(
        *(np.linalg.solve(root, instruments.T @ part) for part in (regressors, data.y.to_numpy()))
    )[1][0]
    assert fit.test_overidentification().pvalue == pytest.approx(stats.chi2.sf(statistic, 1), abs=1e-3)


def test_weak_instruments_warn_and_give_an_unbounded_set():
    with pytest.warns(lf.LinferWarning, match="anderson_rubin_interval"):
        fit = lf.ols("y ~ x + [d ~ z]", make_instrumented_panel(0.0)).fit()
    assert np.isinf(fit.anderson_rubin_interval().to_numpy()).sum() == 2
    with pytest.raises(lf.LinferError, match="more instruments"):
        fit.test_overidentification()
    assert isinstance(fit.predict(pd.DataFrame({"x": [0.0], "d": [1.0]})).iloc[0], float)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ [d + x ~ z]", "not identified: it has 1 instrument for 'd', 'x'"),
        ("y ~ [d ~ state] | a", "0 instruments.*collinear"),
        ("y ~ [d ~ d]", "cannot be an instrument"),
        ("y ~ [d ~ I(2 * d)]", "'d' is endogenous"),
        ("y ~ I(d**2) + [d ~ z]", "'d' is endogenous"),
        ("y ~ [state ~ z] | a", "determine 'state' exactly"),
        ("y ~ x + [d ~ x]", "both a regressor and an instrument"),
        ("y ~ d:x + [d ~ z]", "outside the brackets"),
        ("y ~ x * [d ~ z]", "interaction"),
        ("y ~ [d ~ z] + [x ~ z2]", "one pair of brackets"),
        ("y ~ s(x) + [d ~ z]", "without s"),
    ],
)
def test_invalid_instruments_are_refused(formula, message):
    with pytest.raises(lf.LinferError, match=message):
        lf.ols(formula, make_instrumented_panel()).fit()


def test_few_treated_among_many_clusters_select_cr2_and_one_warns():
    data = make_panel(800, 80).eval("late = t > 2004")
    assert lf.ols("y ~ I(late * (a < 40)) | a + t", data).fit(cluster="a").cov_type == "clustered by a (80)"
    assert lf.ols("y ~ I(late * (a < 3)) | a + t", data).fit(cluster="a").cov_type.startswith("CR2")
    with pytest.warns(lf.LinferWarning, match="A single cluster determines"):
        lf.ols("y ~ I(late * (a < 1)) | a + t", data).fit(cluster="a")

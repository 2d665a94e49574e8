"""Test each cell of the feature table in docs/features.md."""

import pickle
import re
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pytest
from conftest import make_dataset
from numpy.testing import assert_allclose
from scipy import sparse, stats

import linfer as lf

TABLE_ROWS = [
    line.strip("|\n").split("|")
    for line in (Path(__file__).parents[1] / "docs" / "features.md").read_text().splitlines()
    if "|" in line
]
MODEL_NAMES = [cell.strip(" `") for cell in TABLE_ROWS[0][1:]]
CELLS = [
    (line[0].strip(), name, cell.strip())
    for line in TABLE_ROWS[2:]
    for name, cell in zip(MODEL_NAMES, line[1:], strict=True)
]
DATA = (
    make_dataset(150)
    .drop(columns="b")
    .assign(
        side=lambda data: data.x > 0.1,
        c=lambda data: np.minimum(data.k, 4) // 2,
        inflated=lambda data: (data.k + 1) * (data.index % 4 > 0),
        censored=lambda data: (data.y - data.y.quantile(0.2)).clip(0),
        share=lambda data: (data.k + 1) / (data.k + 2 + data.t),
        z_cubed=lambda data: data.z**3,
        small_offset=lambda data: data.z / 1e3,
    )
)
RESPONSES = {"glm": "k", "mnlogit": "c", "perceptron": "side", "ordinal": "c", "tobit": "censored"}
RESPONSES["dirichlet"] = "share + I(1 - share)"
DISTRIBUTION_MODELS = ("zero_inflation=", "ordinal", "dirichlet", "tobit")
ARRAY_CLASSES = {
    "ols": "OLS",
    "glm": "GLM",
    "quantreg": "QuantReg",
    "rlm": "RLM",
    "svr": "SVR",
    "nls": "NLS",
    "mnlogit": "MNLogit",
    "perceptron": "Perceptron",
}


COVARIANCES = {
    "HC0": None,
    "HC1": None,
    "cluster": {"groups": "age"},
    "CR3": {"groups": DATA.age % 20},
    "HAC": {"maxlags": 2},
    "hac-groupsum": {"time": "age"},
    "bootstrap": {"reps": 5},
}

# Each check calls the feature before any reference fit, so that an unsupported feature is what raises.


def build_model(name, extra_terms=" + h", data=DATA, **options):
    if name == "nls":
        start = {"a": 1, "b": 0.1} | ({"e": 0} if extra_terms else {})
        extra_terms = extra_terms.replace("+ h", "+ e * (h == 'no')").replace("+ s", "+ e * s")
        return lf.nls("y ~ a * exp(b * x)" + extra_terms, data, start, **options)
    if name == "zero_inflation=":
        return lf.glm(f"inflated ~ x{extra_terms}", data, "poisson", zero_inflation="~ 1", **options)
    if name == "glm":
        options["family"] = "poisson"
    return getattr(lf, name)(f"{RESPONSES.get(name, 'y')} ~ x{extra_terms}", data, **options)


def flatten_params(values):
    """Return `values` as a vector, class by class for mnlogit."""
    return np.ravel(values, order="F")


def check_arrays(name, container):
    X = lf.add_constant(DATA[["x"]].to_numpy())
    family = ["poisson"] if name == "glm" else []
    fit = getattr(lf, ARRAY_CLASSES.get(name, name.title()))(
        DATA[RESPONSES.get(name, "y")], container(X), *family
    ).fit()
    expected = build_model(name, "").fit().predict()
    assert_allclose(np.asarray(fit.predict(X), float), np.asarray(expected, float), rtol=1e-6)


def check_dask(name):
    fit = build_model(name, data=dd.from_pandas(DATA, 2)).fit()
    assert_allclose(fit.params, build_model(name).fit().params, 1e-6, 1e-9)


def check_weights(name):
    fit = build_model(name, weights="w", freq_weights="w").fit()
    assert str(fit) and fit.nobs == DATA.w.sum()
    if name == "perceptron":
        assert (fit.predict(DATA) == DATA.side).all()
    else:
        expected = build_model(name, data=DATA.loc[DATA.index.repeat(DATA.w)], weights="w").fit()
        assert_allclose(fit.params, expected.params, atol=1e-4)


def check_offset(name):
    fit = build_model(name, offset="small_offset").fit()
    assert str(fit)
    which = {"which": "link"} if name in ("glm", "perceptron", *DISTRIBUTION_MODELS) else {}
    difference = fit.predict(DATA, **which) - fit.predict(DATA.assign(small_offset=0.0), **which)
    assert_allclose(difference, DATA.small_offset, atol=1e-10)


def check_exposure(name):
    fit = build_model(name, exposure="t").fit()
    assert_allclose(fit.params, build_model(name, offset=np.log(DATA.t)).fit().params)


def check_smooth(name, term):
    fit = build_model(name, f" + {term}").fit()
    assert str(fit)
    if name in ("ols", "glm"):  # The linear term is in the null space of the penalty.
        assert fit.deviance <= build_model(name, " + t").fit().deviance * (1 + 1e-6)
    if "df=3" in term:
        assert_allclose(fit.edf, 3, atol=0.05)


def check_random_term(name):
    fit = build_model(name, " + (1 | g)").fit(**({"reml": False} if name == "ols" else {}))
    assert fit.llf >= build_model(name, "").fit().llf - 1e-6 and len(fit.random_effects["g"]) == 3


def check_absorbed_effects(name):
    fit = build_model(name, " + z | g").fit()
    assert_allclose(fit.params, build_model(name, " + z + g").fit().params[["x", "z"]], rtol=1e-6)


def check_instruments(name):
    assert build_model(name, " + [z ~ z_cubed]").fit().test_weak_instruments()["statistic"].item() > 10


def check_few_clusters(name):
    fit = build_model(name).fit(cov_type="CR2", cov_kwds={"groups": DATA.age % 8})
    assert (fit.bse > 0).all()


def check_wild_bootstrap(name):
    assert (
        build_model(name)
        .fit(cov_type="cluster", cov_kwds={"groups": "age"})
        .wild_bootstrap(reps=99)
        .notna()
        .all(axis=None)
    )


def check_penalty(name, penalty):
    fit = build_model(name).fit(penalty=penalty)
    fit.save("fit.linfer")
    loaded = lf.load("fit.linfer")
    assert str(loaded) == str(fit) and np.isfinite(fit.predict(DATA)).all(axis=None)
    assert_allclose(loaded.predict(DATA), fit.predict(DATA))
    if name in ("ols", "glm", "mnlogit"):
        assert fit.deviance >= build_model(name).fit().deviance * (1 - 1e-9)


def check_gradient_method(name, method):
    fit = build_model(name).fit(method=method)
    updated, expected = fit.partial_fit(DATA), build_model(name).fit()
    assert str(updated) and updated.nobs == 2 * len(DATA)
    assert np.max(np.abs(updated.params - expected.params) / expected.bse) < 0.5


def check_covariance(name, cov_type, cov_kwds=None):
    fit = build_model(name).fit(cov_type=cov_type, cov_kwds=cov_kwds)
    expected = build_model(name).fit()
    assert str(fit)
    assert_allclose(fit.params, expected.params, atol=1e-8)
    assert np.max(np.abs(np.log(fit.bse / expected.bse))) < np.log(10 if cov_type == "bootstrap" else 2)
    if cov_type == "HC1":
        ratio = fit.bse / build_model(name).fit(cov_type="HC0").bse
        assert_allclose(ratio, np.sqrt(len(DATA) / (len(DATA) - fit.params.size)), rtol=0.011)


def check_pvalues(fit):
    actual, statistic = fit.pvalues, np.abs(fit.params / fit.bse)
    if "quant" in type(fit).__name__.lower():  # The t distribution has fewer than df_resid degrees of freedom.
        assert (2 * stats.t.sf(statistic, fit.df_resid) < actual).all()
        assert (actual < 2 * stats.t.sf(statistic, 30)).all()
        return
    assert any(np.allclose(actual, 2 * null.sf(statistic), atol=0) for null in (stats.norm, stats.t(fit.df_resid)))


def check_f_test(fit):
    actual, params = fit.f_test(np.eye(fit.params.size)).fvalue, flatten_params(fit.params)
    assert actual == pytest.approx(params @ np.linalg.solve(fit.cov_params(), params) / params.size)


def check_mean_intervals(fit):
    bounds = np.asarray(fit.get_prediction().conf_int())
    lower, upper = np.split(bounds, 2, axis=1)
    mean = np.asarray(fit.predict()).reshape(lower.shape)
    assert (lower < mean).all() and (mean < upper).all()


def check_influence(fit):
    influence = fit.get_influence()
    assert influence.dfbetas.shape == (len(DATA), fit.params.size)
    assert influence.hat_matrix_diag.sum() == pytest.approx(fit.params.size)


def check_profile_intervals(fit):
    assert_allclose(fit.conf_int(method="profile"), fit.conf_int(), atol=0.25 * np.max(fit.bse.to_numpy()))


def check_observation_intervals(fit):
    bounds = np.asarray(fit.get_prediction(DATA).conf_int(obs=True))
    response = np.asarray(fit.fittedvalues + getattr(fit, "resid_response", fit.resid)).round(8)
    assert ((bounds[:, 0] <= response) & (response <= bounds[:, 1])).mean() == pytest.approx(0.95, abs=0.045)


def check_term_anova(fit, **options):
    table = lf.anova(fit, **options)
    assert table.loc["x", "df"] == table.loc["h", "df"] == fit.params.size // 3


def check_nested_anova(name):
    reduced, full = build_model(name, "").fit(), build_model(name).fit()
    assert lf.anova(reduced, full)["df"].iloc[-1] == full.params.size - reduced.params.size


def check_marginal_effects(fit):
    actual = fit.get_margeff(at={"x": [0, 1]}).margeff
    for x in (0, 1):
        upper, lower = (fit.predict(DATA.assign(x=x + step)) for step in (1e-5, -1e-5))
        for expected in np.ravel((upper - lower).mean() / 2e-5):
            assert np.min(np.abs(np.asarray(actual) - expected)) < 1e-5


def get_plotted_values(figure):
    """Return the x and y coordinates of all lines and markers in `figure`."""
    points = [line.get_xydata() for ax in figure.axes for line in ax.lines]
    points += [collection.get_offsets() for ax in figure.axes for collection in ax.collections]
    return np.concatenate([np.ravel(values) for values in points])


def check_coefficient_plot(fit):
    assert np.isclose(get_plotted_values(fit.plot_coefficients()), flatten_params(fit.params)[1]).any()


def check_prediction_plot(fit):
    x, actual = fit.plot_predictions("x").axes[0].lines[0].get_data()
    expected = fit.predict({"x": x, "h": [DATA.h.mode()[0]] * len(x)})
    assert_allclose(actual, np.asarray(expected).reshape(len(x), -1)[:, 0])


def check_diagnostic_plot(fit):
    plotted = get_plotted_values(fit.plot_diagnostics())
    candidates = (fit.predict(), np.log(fit.predict()))
    if isinstance(fit, lf.DistributionResults):
        candidates = (fit.predict(which="link"),)
    assert any(np.isclose(plotted, values.max()).any() for values in candidates)


def check_marginal_means(fit):
    actual = fit.marginal_means("h").iloc[:, 0]
    assert_allclose(actual, flatten_params(fit.predict({"x": [DATA.x.mean()] * 2, "h": ["no", "yes"]})))


def check_pairwise_test(fit):
    which = {"which": "link"} if isinstance(fit, lf.DistributionResults) else {}
    difference = fit.t_test_pairwise("h", **which).summary_frame().iloc[0, 0]
    assert abs(difference) == pytest.approx(abs(fit.params["h[T.yes]"]))


def check_information_criteria(fit):
    parameter_count = (fit.aic + 2 * fit.llf) / 2
    assert round(parameter_count, 6) in (fit.params.size, fit.params.size + 1)  # The scale may add a parameter.
    assert fit.bic == pytest.approx(-2 * fit.llf + parameter_count * np.log(len(DATA)))


def check_serialization(name):
    fit = build_model(name).fit()
    fit.save("fit.linfer")
    for loaded in (lf.load("fit.linfer"), pickle.loads(pickle.dumps(fit))):
        assert str(loaded) == str(fit) and loaded.predict(DATA).equals(fit.predict()) and type(loaded) is type(fit)
        assert loaded.evaluate(DATA).equals(fit.evaluate(DATA)) and lf.compare([fit, loaded]).as_latex()


def build_penalty_checks(*penalties):
    return [partial(check_penalty, penalty=penalty) for penalty in penalties]


def build_fit_checks(*checks):
    """Convert checks that take a fit into checks that take a model name."""
    return [lambda name, check=check: check(build_model(name).fit()) for check in checks]


FEATURE_CHECKS = {
    "Dask frames": [check_dask],
    "Arrays, dense or sparse": [partial(check_arrays, container=kind) for kind in (np.array, sparse.csr_array)],
    "`weights`, `freq_weights`": [check_weights],
    "`offset`": [check_offset],
    "`exposure`": [check_exposure],
    "`s(x)`, with its smoothness chosen or given": [
        partial(check_smooth, term=term) for term in ("s(t)", "s(t, df=3)")
    ],
    "Random terms": [check_random_term],
    "Absorbed effects": [check_absorbed_effects],
    "Instruments": [check_instruments],
    "CR2": [check_few_clusters],
    "The wild bootstrap": [check_wild_bootstrap],
    "Monotone, convex and kernel smooths": [partial(check_smooth, term="s(t, shape='convex')")],
    "Lasso, ridge, elastic net, group lasso, MCP, SCAD": build_penalty_checks(
        lf.Lasso("bic"), *(kind(0.05) for kind in (lf.Ridge, lf.ElasticNet, lf.GroupLasso, lf.MCP, lf.SCAD))
    ),
    "Bridge, L0": build_penalty_checks(lf.Bridge(0.05), lf.L0(0.01)),
    "Principal components": build_penalty_checks(lf.PrincipalComponents(1)),
    '`method="gd"`, `"sgd"`, `partial_fit`': [
        partial(check_gradient_method, method=method) for method in ("gd", "sgd")
    ],
    "Standard errors, Wald tests, intervals for the mean": build_fit_checks(
        check_pvalues, check_f_test, check_mean_intervals
    ),
    "HC0, HC1, cluster, CR3, HAC, bootstrap": [
        partial(check_covariance, cov_type=kind, cov_kwds=options) for kind, options in COVARIANCES.items()
    ],
    "HC2, HC3, influence": [
        *(partial(check_covariance, cov_type=kind) for kind in ("HC2", "HC3")),
        *build_fit_checks(check_influence),
    ],
    "Profile intervals": build_fit_checks(check_profile_intervals),
    "Intervals for a new observation": build_fit_checks(check_observation_intervals),
    "`anova` of terms": build_fit_checks(check_term_anova, partial(check_term_anova, typ=3, test="wald")),
    "`anova` of nested fits": [check_nested_anova],
    "Marginal effects, plots of coefficients and predictions": build_fit_checks(
        check_marginal_effects, check_coefficient_plot, check_prediction_plot
    ),
    "Marginal means": build_fit_checks(check_marginal_means),
    "Pairwise tests": build_fit_checks(check_pairwise_test),
    "`aic`, `bic`, `llf`": build_fit_checks(check_information_criteria),
    "`plot_diagnostics`": build_fit_checks(check_diagnostic_plot),
    "`predict`, `evaluate`, `summary`, `compare`, `save`": [check_serialization],
}


@pytest.mark.parametrize(("feature", "name", "cell"), CELLS)
def test_feature_table_cell_matches_behaviour(feature, name, cell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for check in FEATURE_CHECKS[feature]:
        if cell == "yes":
            check(name)
            continue
        with pytest.raises((lf.LinferError, AttributeError, TypeError)) as exc_info:
            check(name)
        assert exc_info.type is lf.LinferError or re.search("(Results|linfer'?|\\(\\)) has no", str(exc_info.value))

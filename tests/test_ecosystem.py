"""Test statsmodels and scikit-learn compatibility, optional dependencies and public docstrings."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import linfer as lf
from linfer.sklearn import FormulaClassifier, FormulaRegressor

# Each script is valid statsmodels code, with the formula API as smf and the array API as sm.
SCRIPTS = """
fit = smf.ols("y ~ x + C(g)", data=data).fit()
print(fit.summary())
fit.rsquared_adj, fit.f_pvalue, fit.conf_int(0.1)[0]
fit.predict(data.head())
fit.get_prediction(data.head()).summary_frame(alpha=0.1)["obs_ci_lower"]
fit.summary().as_latex()

fit = smf.ols("np.log(pos) ~ x * z + I(z ** 2)", data).fit(cov_type="HC3")
fit.t_test("x = z").pvalue
fit.f_test("x = 0, z = 0").fvalue

smf.wls("y ~ x", data=data, weights=1 / data.t).fit(cov_type="cluster", cov_kwds={"groups": data["age"]}).bse["x"]

fit = smf.logit("b ~ x + C(g, Treatment('b'))", data=data).fit()
np.exp(fit.params)
print(fit.get_margeff().summary())
fit.llnull

fit = smf.poisson("k ~ x + h", data=data, exposure=data.t).fit(maxiter=50)
fit.aic
fit.predict(data.head(2), exposure=data.t[:2])

X = sm.add_constant(data[["x", "z"]])
fit = sm.OLS(data.y, X).fit()
fit.params["const"]
fit.get_influence().hat_matrix_diag

sm.Logit(data.b, sm.add_constant(data[["x"]].to_numpy())).fit().predict([[1, 0.5]])
sm.Probit(data.b, data[["x"]]).fit(method="newton").llf

model = smf.quantreg("y ~ x", data)
[model.fit(q=q).conf_int().loc["x"] for q in (0.25, 0.75)]

fit = smf.rlm("y ~ x + z", data=data).fit()
fit.weights.min(), fit.scale, fit.params

fit = smf.mnlogit("w ~ x", data).fit()
print(fit.summary())
fit.params.shape, fit.predict(data.head())
""".split("\n\n")
UNSUPPORTED_SCRIPT_MESSAGES = {
    'smf.logit("b ~ x", data).fit(disp=0)': "Omit it",
    'smf.glm("k ~ x", data, family=sm.families.Poisson())': r"linfer.Poisson\(\)",
    'smf.glm("k ~ x", data, var_weights=data.w)': "Use weights=",
    'sm.stats.anova_lm(smf.ols("y ~ x", data).fit())': "linfer.anova",
    'smf.ols("y ~ x", data).fit_regularized(alpha=0.1)': "penalty=linfer.Lasso",
    'smf.ols("y ~ x", data).fit().predict(exog=data)': "new=",
    'smf.ols("y ~ x", data).fit().get_influence().cooks_distance': "cooks_d'",
    'smf.ols("y ~ x", data).fit().summary().as_csv()': "to_csv",
    'smf.logit("b ~ x", data).fit().prsquared': "pseudo_rsquared",
    'smf.negativebinomial("k ~ x", data)': "NegativeBinomial",
    'smf.rlm("y ~ x", data, M=None)': "loss=",
    'sm.Poisson(data.k, data[["x"]])': "GLM",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_statsmodels_script_runs_unchanged(script, data):
    exec(script, {"smf": lf, "sm": lf, "np": np, "data": data})


@pytest.mark.parametrize("script", UNSUPPORTED_SCRIPT_MESSAGES)
def test_statsmodels_unsupported_api_error_names_replacement(script, data):
    with pytest.raises((TypeError, AttributeError), match=UNSUPPORTED_SCRIPT_MESSAGES[script]):
        exec(script, {"smf": lf, "sm": lf, "data": data})


def test_sklearn_estimators_support_search_pipelines_and_weights(data):
    X = data[["x", "z", "g"]]
    search = GridSearchCV(FormulaRegressor(family="poisson"), {"formula": ["z", "g + s(x, k=5) + z"]}, cv=3).fit(
        X, data.k
    )
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(search)).predict(X), lf.poisson("k ~ g + s(x, k=5) + z", data).fit().predict()
    )
    for estimator in (
        FormulaRegressor("y ~ .", "quantreg", q=0.4, penalty=lf.Ridge(0.01)),
        FormulaRegressor("half(x0)", "rlm", loss=lf.Tukey(), variables={"half": lambda x: x / 2}),
        FormulaRegressor("a + exp(r * x0)", "nls", options={"start": {"a": 1, "r": 0.1}}),
    ):
        assert (
            cross_val_score(
                make_pipeline(SimpleImputer(), estimator), data[["x", "z"]].mask(data.t > 4.9), data.y, cv=3
            ).min()
            > -0.2
        )
    for y, model in (
        (data.x + data.y > 3, None),
        (np.sign((data.x + data.y - 3).round()), None),
        (np.where(data.x > 0, "up", "down"), "perceptron"),
    ):
        assert cross_val_score(FormulaClassifier("x", model), X, y, cv=3).mean() > 0.55
    assert set(FormulaClassifier("x").fit(X, data.g, sample_weight=1.0 * (data.g != "a")).predict(X)) == {"b", "c"}
    weighted = FormulaClassifier("x").fit(X, data.h, sample_weight=data.w)
    np.testing.assert_allclose(weighted.predict_proba(X)[:, 1], lf.logit("h ~ x", data, weights="w").fit().predict())


def test_missing_optional_dependency_error_gives_install_command():
    script = """
import sys; sys.modules.update(dict.fromkeys(["matplotlib", "sklearn", "dask", "pyarrow", "polars"]))
import linfer as lf
fit = lf.ols("price ~ age", lf.datasets.load("flats")).fit()
for use in (fit.plot_diagnostics, lambda: lf.sklearn):
    try: use()
    except ImportError as error: print(error)
"""
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "pip install matplotlib" in stdout and "pip install scikit-learn" in stdout


def test_public_names_have_docstrings(data):
    models = [
        lf.ols("y ~ x", data),
        lf.quantreg("y ~ x", data),
        lf.rlm("y ~ x", data),
        lf.svr("y ~ x", data),
        lf.mnlogit("w ~ x", data),
    ]
    models += [lf.nls("y ~ a * t", data, {"a": 1}), lf.perceptron("I(x > 0) ~ x", data)]
    fit = models[0].fit()
    result_objects = [
        fit.summary(),
        fit.get_prediction(),
        fit.get_influence(),
        fit.get_margeff(),
        models[0].fit_path(lf.Lasso()),
    ]
    namespaces = [lf, *map(type, [*models, *(model.fit() for model in models), *result_objects])]
    members = [
        (namespace, name, inspect.getattr_static(namespace, name))
        for namespace in namespaces
        for name in dir(namespace)
        if name[0] != "_"
    ]
    assert not [
        (namespace, name)
        for namespace, name, member in members
        if not inspect.getdoc(member) or isinstance(member, str | tuple | bool)
    ]

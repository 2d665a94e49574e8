"""Softmax regression, gradient methods and the perceptron."""

import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close, make_dataset
from scipy import sparse, special

import linfer as lf


def make_multiclass_dataset(row_count=300, seed=0):
    data = make_dataset(row_count, seed)
    noise = np.random.default_rng(seed + 1).gumbel(size=(3, row_count))
    return data.assign(
        c=np.array(["bus", "car", "tram"])[(noise + [0 * data.x, data.x + (data.h == "yes"), -data.z]).argmax(axis=0)]
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cov_type": "HC1"},
        {"cov_type": "HAC", "cov_kwds": {"maxlags": 2}},
        {"cov_type": "cluster", "cov_kwds": {"groups": "age"}},
    ],
)
def test_mnlogit_two_classes_matches_logit(data, options):
    fit, logit = (model("b ~ x + g + z + I(z^2)", data, weights="w").fit(**options) for model in (lf.mnlogit, lf.logit))
    np.testing.assert_allclose([fit.params[1], fit.bse[1]], [logit.params, logit.bse], rtol=1e-6)
    np.testing.assert_allclose(fit.get_margeff().summary_frame().loc[1], logit.get_margeff().summary_frame(), rtol=1e-5)
    np.testing.assert_allclose(
        fit.get_prediction(data).summary_frame().xs(1, axis=1, level=1),
        logit.get_prediction(data).summary_frame().iloc[:, :4],
        rtol=1e-6,
    )
    np.testing.assert_allclose(lf.anova(fit, typ=2), lf.anova(logit, typ=2), rtol=1e-5)


@pytest.mark.parametrize("row_count", [300, 40_000])
def test_mnlogit_invariant_to_reference_class_and_storage(row_count):
    data = make_multiclass_dataset(row_count)
    model = lf.mnlogit("c ~ x + z + h + g", data)
    fit, releveled_fit = (
        model.fit(),
        lf.mnlogit("c ~ x + z + h + g", data.assign(c=pd.Categorical(data.c, ["tram", "bus", "car"]))).fit(),
    )
    np.testing.assert_allclose((pd.get_dummies(data.c) - fit.predict()).T @ model.exog, 0, atol=1e-7)
    np.testing.assert_allclose(
        *(result.get_margeff().summary_frame().sort_index() for result in (fit, releveled_fit)), rtol=1e-5, atol=1e-12
    )
    assert fit.t_test("car:x = tram:x").sd == pytest.approx(releveled_fit.bse.loc["x", "car"])
    assert_fits_close(lf.MNLogit(data.c, sparse.csr_array(model.exog.to_numpy())).fit(), fit)
    assert (fit.predict_class(data) == fit.predict(data).idxmax(axis=1)).all()
    assert fit.evaluate(data)["deviance"] == pytest.approx(fit.deviance)


def test_mnlogit_marginal_effects_match_finite_differences():
    data = make_multiclass_dataset()
    fit, expression_fit = (lf.mnlogit(formula, data).fit() for formula in ("c ~ x + h", "c ~ I(x) + h"))
    np.testing.assert_allclose(
        fit.get_margeff().summary_frame(), expression_fit.get_margeff().summary_frame(), rtol=1e-6
    )
    finite_difference = (fit.predict(data.assign(x=data.x + 1e-6)) - fit.predict(data)).mean() / 1e-6
    np.testing.assert_allclose(fit.get_margeff(variables="x").margeff, finite_difference, atol=1e-6)


@pytest.mark.parametrize("absent", ["bus", "tram"])
def test_mnlogit_class_absent_from_level_reports_separation(absent):
    data = make_multiclass_dataset().query("not (g == 'c' and c == @absent)")
    with pytest.warns(lf.SeparationWarning, match=r"g\[T.c\]"):
        fit = lf.mnlogit("c ~ g + x", data).fit()
    assert fit.params.loc["g[T.c]", "tram"] == (np.inf if absent == "bus" else -np.inf)
    ridge_fit = lf.mnlogit("c ~ g + x", data).fit(penalty=lf.Ridge(1e-9))
    np.testing.assert_allclose(fit.params.drop("g[T.c]"), ridge_fit.params.drop("g[T.c]"), atol=1e-4)
    np.testing.assert_allclose(fit.bse.loc["x"], ridge_fit.bse.loc["x"], rtol=1e-3)
    np.testing.assert_allclose(fit.predict(data), ridge_fit.predict(data), atol=1e-4)
    assert (fit.predict(data)[absent][data.g == "c"] == 0).all() and "inf" in str(fit)


@pytest.mark.parametrize(
    "formula", ["species ~ bill_length + bill_depth", "species ~ island + bill_length", "species ~ ."]
)
def test_mnlogit_separated_penguins_matches_small_ridge(formula):
    penguins = lf.datasets.load("penguins").dropna()
    with pytest.warns(lf.SeparationWarning) if formula != "species ~ bill_length + bill_depth" else np.errstate():
        fit = lf.mnlogit(formula, penguins).fit()
    ridge_fit = lf.mnlogit(formula, penguins).fit(penalty=lf.Ridge(1e-9))
    np.testing.assert_allclose(fit.predict(penguins), ridge_fit.predict(penguins), atol=5e-3)


def test_mnlogit_aliased_columns_are_dropped():
    data = make_multiclass_dataset()
    with pytest.warns(lf.RankWarning):
        fit = lf.mnlogit("c ~ x + I(2 * x) + I(z + 1e7)", data).fit()
    np.testing.assert_allclose(fit.predict(data), lf.mnlogit("c ~ x + z", data).fit().predict(data), atol=1e-7)
    assert fit.params.iloc[2].isna().all()


def test_mnlogit_group_lasso_drops_term_from_all_classes():
    fit = lf.mnlogit("c ~ x + z + g + t + age", make_multiclass_dataset(600)).fit(penalty=lf.GroupLasso("cv1se"))
    assert (
        list(fit.params.index[(fit.params != 0).all(axis=1)])
        == ["Intercept", "x", "z"]
        == list(fit.refit().params.index)
    )
    assert (fit.params.drop(["Intercept", "x", "z"]) == 0).all(axis=None) and fit.debiased().pvalues.loc[
        "x", "car"
    ] < 1e-6


def test_mnlogit_wide_lasso_satisfies_kkt_conditions():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 400))
    y = (2 * X[:, :3] + rng.gumbel(size=(120, 3))).argmax(axis=1)
    fit = lf.MNLogit(y, lf.add_constant(X)).fit(penalty=lf.Lasso(0.08))
    scores = fit.resid.T @ (X / X.std(axis=0)) / 120
    assert (
        scores.abs().max(axis=None) == pytest.approx(0.08, rel=1e-5)
        and 3 <= (fit.params[1:] != 0).any(axis=1).sum() < 50
    )


MODELS = {
    "ols": lambda data: lf.ols("y ~ g + I(1e6 * x) + age + I(age^2)", data, weights="w"),
    "logit": lambda data: lf.logit("b ~ g + I(x / 1e4) + I(age + 2000)", data),
    "poisson": lambda data: lf.poisson("k ~ g + x + age", data, exposure="t"),
    "gamma": lambda data: lf.glm("pos ~ x + age", data, lf.Gamma("log")),
    "softmax": lambda data: lf.mnlogit("c ~ h + x + age", data),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("method", "tolerance"), [("gd", 1e-4), ("sgd", 0.2)])
@pytest.mark.parametrize("row_count", [150, 20_000])
def test_gradient_descent_unscaled_data_converges(name, method, tolerance, row_count):
    model = MODELS[name](make_multiclass_dataset(row_count))
    fit, expected = model.fit(method), model.fit()
    assert np.max(np.abs(fit.params - expected.params) / expected.bse) < tolerance
    assert (np.diff(fit.history["deviance"]) <= 1e-9 * fit.deviance).all() and "standard errors from it" in " ".join(
        str(fit).split()
    )
    np.testing.assert_allclose(fit.bse, expected.bse, rtol=0.05)


def test_gradient_descent_seed_and_step_are_applied_or_rejected(data):
    model = MODELS["logit"](data)
    assert model.fit("sgd", seed=1).params.equals(model.fit("sgd", seed=1).params)
    assert not model.fit("sgd", seed=2).params.equals(model.fit("sgd", seed=1).params)
    assert model.fit("gd", step=0.1).n_iter > model.fit("gd").n_iter and model.fit("sgd", batch_size=1).converged
    for method in ("gd", "sgd"):
        with pytest.raises(lf.LinferError, match="step=50"):
            MODELS["ols"](data).fit(method, step=50)
        with pytest.raises(lf.LinferError, match="fitted perfectly"):
            lf.logit("I(x > 0) ~ x", data).fit(method)
    with pytest.raises(lf.LinferError, match="seed= requires"):
        model.fit(seed=1)


@pytest.mark.parametrize("name", MODELS)
def test_partial_fit_batches_approximate_full_fit(name):
    data = make_multiclass_dataset(6000)
    fit, expected = MODELS[name](data[:500]).fit("sgd"), MODELS[name](data).fit()
    for start in range(500, 6000, 250):
        fit = fit.partial_fit(data[start : start + 250])
    assert (
        np.max(np.abs(fit.params - expected.params) / expected.bse) < 0.4 and fit.nobs == 6000 and "stream" in str(fit)
    )
    np.testing.assert_allclose(fit.bse, expected.bse, rtol=0.05)


@pytest.mark.parametrize("row_count", [20, 300, 5000])
def test_perceptron_separable_data_classifies_all_rows(row_count):
    data = make_dataset(row_count)
    data["side"] = np.where(data.x + data.age / 20 > 2.5, "up", "down")
    fit = lf.perceptron("side ~ x + age", data).fit()
    assert (fit.predict(data) == data.side).all() and fit.n_updates > 0 and fit.evaluate(data)["accuracy"] == 1
    assert " p " not in str(fit) and (special.expit(fit.predict(data, "link")) > 0.5).equals(data.side == "up")


def test_perceptron_inseparable_data_raises_with_best_fit():
    data = make_dataset(1000)
    with pytest.raises(lf.ConvergenceError, match="not linearly separable") as exc_info:
        lf.perceptron("b ~ x + z", data).fit()
    best = exc_info.value.results
    assert (
        best.mistakes
        == (best.predict(data) != data.b).sum()
        <= 1.05 * ((lf.logit("b ~ x + z", data).fit().predict() > 0.5) != data.b).sum()
    )


@pytest.mark.parametrize("model", [lf.mnlogit, lf.perceptron])
def test_classifier_invalid_response_raises(data, model):
    for values, message in (
        ("a", "single class|every row"),
        (1, "single class"),
        (data.y, "distinct values|two classes"),
    ):
        with pytest.raises(lf.LinferError, match=message):
            model("c ~ x", data.assign(c=values))


@pytest.mark.parametrize("seed", [8, 28, 3])
@pytest.mark.filterwarnings("ignore::linfer.SeparationWarning")
def test_mnlogit_separation_invariant_to_translation(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, 4))
    y = (4 * X @ rng.normal(size=(4, 3)) + rng.gumbel(size=(30, 3))).argmax(axis=1)
    np.testing.assert_allclose(
        *(lf.MNLogit(y, lf.add_constant(X + origin)).fit().predict() for origin in (0, 1e6)), atol=1e-6
    )

"""Save one model of every kind, family, link, basis and penalty, with the values that it must reproduce.

    python tests/data/make_saved_models.py tests/data/saved/version3.zip

Run this under a release, once for each format version. The archive holds a `.linfer` file for each model, and
`expected.json`. The tests open every archive with the current code.
"""

import json
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

import linfer as lf


def make_data():
    """Return 90 rows from closed forms, so that they do not depend on a random number generator."""
    index = np.arange(90)
    x, z, noise = np.sin(index * 1.7), np.cos(index * 0.83), np.sin(index**2 * 0.37)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": np.array(["a", "b", "c"])[index % 3],
            "site": np.digitize(noise + np.sin(index * 2.9), np.linspace(-1.2, 1.2, 7)),
            "day": pd.date_range("2020-01-01", periods=90),
            "w": 1.0 + index % 2,
            "y": 2 + x + 0.5 * z**2 + 0.4 * noise,
            "count": np.floor(np.exp(1 + 0.4 * x + noise)),
            "event": x + 2 * noise > 0,
            "fraction": 0.5 + 0.2 * x + 0.2 * noise,
            "amount": np.maximum(np.exp(x + noise) - 0.5, 0),
            "label": np.array(["p", "q", "r"])[np.digitize(x + 2 * noise, [-0.8, 0.8])],
        }
    )


def fit_models(data):
    """Return fitted models by name. Those whose name starts with `array` take the columns x and z."""
    responses = {"Poisson": "count", "QuasiPoisson": "count", "NegativeBinomial": "count", "Geometric": "count"}
    responses |= {"Binomial": "event", "QuasiBinomial": "fraction", "Beta": "fraction", "Tweedie": "amount"}
    responses |= {"Gaussian": "y", "Gamma": "y", "InverseGaussian": "y"}
    fits = {name: lf.glm(f"{y} ~ x + g", data, getattr(lf, name)()).fit() for name, y in responses.items()}
    for link in ("probit", "cloglog", "cauchit"):
        fits[link] = lf.glm("event ~ x", data, lf.Binomial(link)).fit()
    fits["sqrt"] = lf.glm("count ~ x", data, lf.Poisson("sqrt")).fit()
    fits["canonical"] = lf.glm("count ~ x", data, lf.NegativeBinomial(2, "canonical")).fit()
    for basis in ("cr", "cc", "ps", "tp", "kernel"):
        fits[basis] = lf.ols(f"y ~ s(x, bs='{basis}') + z", data).fit()
    terms = {
        "thin_plate": "s(x, z, k=10)",
        "tensor": "te(x, z, k=3)",
        "by": "g + s(x, by=g, k=4)",
        "random_effect": "x + s(g, bs='re')",
        "factor_smooth": "s(x, k=4) + s(x, C(day.dt.day % 12), bs='fs', k=3) + ti(x, z, k=3) + ns(z, df=2)",
        "monotone": "s(x, monotone='increasing', k=5)",
        "transformed_smooth": "s(exp(x), k=5)",
        "transforms": "poly(x, 2) + bs(z, df=4) + standardize(w) + I(x * z - x.mean()) + C(g, Sum) + day + offset(z)",
        "patsy_splines": "0 + cr(x, df=4) + cc(z, df=3, constraints='center') + center(w) + I(day.dt.month > 1):w",
        "aliased": "x + I(2 * x) + g * z",
    }
    fits |= {name: lf.ols(f"y ~ {right_side}", data).fit() for name, right_side in terms.items()}
    for name in ("Lasso", "Ridge", "ElasticNet", "GroupLasso", "MCP", "SCAD", "Bridge", "L0"):
        fits[name] = lf.ols("y ~ x + z + g", data).fit(penalty=getattr(lf, name)(0.05))
    for name in ("Huber", "Tukey", "Andrews", "Hampel", "Cauchy", "Meshalkin", "Barron"):
        fits[name] = lf.rlm("y ~ x", data, getattr(lf, name)()).fit()
    curve, start, matrix = "y ~ a * exp(b * x)", {"a": 2, "b": 0.5}, data[["x", "z"]]
    panel = data.iloc[np.arange(1020) % len(data)].reset_index(drop=True)
    panel = panel.assign(unit=panel.index // 2, pair=(panel.index + 1) // 2)
    streamed = lf.poisson("count ~ x", data[:50]).fit("sgd").partial_fit(data[50:])
    return fits | {
        "components": lf.ols("y ~ x + z + g", data).fit(penalty=lf.PrincipalComponents(2)),
        "linear_mixed": lf.mixedlm("y ~ x + (x | site) + (1 | g)", data).fit(),
        "generalised_mixed": lf.glm("count ~ x + s(z, k=4) + (1 | site)", data, lf.NegativeBinomial()).fit(),
        "absorbed": lf.poisson("count ~ x | site[z] + g", data).fit(cluster="site"),
        "instrumented": lf.ols("y ~ [x ~ z + w] | site", data).fit(cov_type="HC1"),
        "large_factor": lf.ols("y ~ x + C(unit)", panel).fit(cluster="pair"),
        "zero_inflated": lf.glm("count ~ x", data, lf.Poisson(), zero_inflation="~ z").fit(),
        "dispersion": lf.glm("y ~ s(x, k=4)", data, lf.Gaussian(), dispersion="~ z").fit(),
        "ordinal": lf.ordinal("site ~ x + g", data).fit(),
        "dirichlet": lf.dirichlet("fraction + I(1 - fraction) ~ x", data).fit(),
        "tobit": lf.tobit("amount ~ x", data).fit(),
        "refit": fits["Lasso"].refit(),
        "debiased": fits["Lasso"].debiased(),
        "clustered": lf.poisson("count ~ x", data, exposure="w").fit(cov_type="cluster", cov_kwds={"groups": "g"}),
        "weighted": lf.ols("y ~ x", data, weights="w").fit(cov_type="HC3"),
        "responses": lf.ols("y + amount ~ x", data).fit(),
        "trials": lf.logit("cbind(count, w) ~ x", data).fit(),
        "separated": lf.logit("I(event & (g != 'c')) ~ x + g", data).fit(),
        "firth": lf.logit("event ~ x + g", data).fit("firth"),
        "streamed": streamed,
        "mm": lf.rlm("y ~ x", data).fit("mm"),
        "quantile": lf.quantreg("y ~ x", data).fit(0.7),
        "quantiles": lf.quantreg("y ~ x", data).fit([0.25, 0.5]),
        "piecewise": lf.quantreg("y ~ x", data).fit(loss=lf.PiecewiseLinear([-0.2, 0.2], [-1, 0, 2])),
        "penalised_quantile": lf.quantreg("y ~ x + z", data).fit(penalty=lf.Lasso(0.05)),
        "svr": lf.svr("y ~ x", data).fit(),
        "nls": lf.nls(curve, data, start).fit(),
        "robust_nls": lf.nls(curve, data, start, loss="huber").fit(),
        "mnlogit": lf.mnlogit("label ~ x + g", data).fit(),
        "penalised_mnlogit": lf.mnlogit("label ~ x + g", data).fit(penalty=lf.Ridge(0.1)),
        "perceptron": lf.perceptron("I(x > z) ~ x + z", data).fit(),
        "array_least_squares": lf.OLS(data.y, matrix).fit(),
        "array_logit": lf.Logit(data.event.to_numpy(), matrix.to_numpy()).fit(),
    }


def read_values(name, fit, data):
    """Return the numbers of a fit that must survive saving. Those that its kind of model lacks are left out."""
    new = data[["x", "z"]].head(4) if name.startswith("array") else data.head(4)
    readers = {attribute: lambda attribute=attribute: getattr(fit, attribute) for attribute in ATTRIBUTES}
    readers |= {"predict": lambda: fit.predict(new), "conf_int": lambda: fit.conf_int()}
    readers |= {"summary": lambda: fit.summary().as_frame()}
    readers |= {"prediction": lambda: fit.get_prediction(new).conf_int()}
    values = {}
    for key, read in readers.items():
        try:
            values[key] = np.asarray(read(), float).ravel().tolist()
        except (AttributeError, TypeError, lf.LinferError):
            continue
    return values


ATTRIBUTES = ("params", "bse", "pvalues", "scale", "nobs", "df_resid", "aic", "null_deviance", "edf", "objective")

if __name__ == "__main__":
    warnings.simplefilter("ignore", lf.LinferWarning)
    frame, expected = make_data(), {}
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive:
        for model_name, results in fit_models(frame).items():
            results.save(path := Path(directory, f"{model_name}.linfer"))
            archive.write(path, path.name)
            expected[model_name] = read_values(model_name, lf.load(path), frame)
        archive.writestr("expected.json", json.dumps(expected))

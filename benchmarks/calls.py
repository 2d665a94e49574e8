"""Time each method of each model against statsmodels on many data shapes, and list the lowest speed ratios.

    python benchmarks/calls.py [shape ...] [--show 25]

Both libraries run in this process; each time is the minimum of a few runs. A ratio is statsmodels' time divided by
linfer's.
"""

import argparse
import io
import pickle
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf
from workloads import build_formula, make_data_generator

import linfer as lf

SLOW_CALL_SECONDS = 0.5  # a slower call is timed only once
MAX_MARGINAL_EFFECTS_COST = 3e7  # rows * parameters²; larger cases skip get_margeff


def define_shape(
    row_count, numeric_count, level_counts=(), extra_terms="", use_strings=False, transform=lambda data: data, **options
):
    """Return a function that generates a case's data, the formula from ``~`` on, and ``options``."""

    def make_case():
        data = make_data_generator("gaussian", numeric_count, level_counts, use_strings)(row_count)
        rng = np.random.default_rng(1)
        y = data.y - data.y.mean()
        data = data.assign(
            b=1 * (y > 0),
            k=rng.poisson(np.exp(y / 3)),
            c=np.digitize(y + rng.logistic(size=row_count), [-1, 1]),
            w=rng.uniform(1, 2, row_count),
        )
        return transform(data), build_formula(numeric_count, len(level_counts)).removeprefix("y") + extra_terms, options

    return make_case


SHAPES = {
    "100 rows": define_shape(100, 3, [3]),
    "100 rows, arrays": define_shape(100, 3, arrays=True),
    "100 rows, polars": define_shape(100, 3, [3], polars=True),
    "5,000 rows": define_shape(5000, 6, [8]),
    "1M rows, arrays": define_shape(1_000_000, 5, arrays=True, models=["ols", "logit", "poisson"]),
    "1M rows, polars": define_shape(1_000_000, 3, [4], use_strings=True, polars=True, models=["ols", "logit"]),
    "500 columns": define_shape(5000, 500, models=["ols", "logit"]),
    "text columns": define_shape(30_000, 2, [5, 12], use_strings=True),
    "two large factors": define_shape(15_000, 2, [150, 250], models=["ols", "poisson"]),
    "interactions": define_shape(20_000, 2, [4, 6], " + g0:g1 + g0:x1"),
    "splines": define_shape(30_000, 1, (), " + bs(w, df=8) + cr(x0, df=5, constraints='center') - x0"),
    "weights and gaps": define_shape(
        100_000, 6, [5], transform=lambda data: data.assign(x1=data.x1.mask(data.x2 > 1.5)), models=["wls"]
    ),
    "sorted rows": define_shape(60_000, 3, [6], transform=lambda data: data.sort_values(["g0", "y"])),
    "poor conditioning": define_shape(
        60_000, 2, (), " + I(w + 200) + I((w + 200)**2) + I((w + 200)**3)", models=["ols", "poisson"]
    ),
}
MODELS = {  # name: (response column, array constructor, statsmodels' fit options)
    "ols": ("y", "OLS", {}),
    "logit": ("b", "Logit", {"disp": 0}),
    "poisson": ("k", "Poisson", {"disp": 0}),
    "quantreg": ("y", "QuantReg", {}),
    "rlm": ("y", "RLM", {}),
    "mnlogit": ("c", "MNLogit", {"disp": 0}),
    "wls": ("y", "WLS", {}),
}


def measure_seconds(call, budget_seconds=0.05):
    """Return the minimum time of ``call`` in seconds, repeating it for at least ``budget_seconds``."""
    times = []
    while len(times) < 2 - (sum(times) > SLOW_CALL_SECONDS) or sum(times) < budget_seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def build_calls(name, data, formula_rhs, options, is_linfer, path):
    """Fit model ``name`` with linfer or statsmodels, and return the functions to time, by label."""
    y, array_constructor, statsmodels_options = MODELS[name]
    inputs = pl.from_pandas(data) if is_linfer and options.get("polars") else data
    if options.get("arrays"):
        inputs = lf.add_constant(data.filter(like="x").to_numpy())
        constructor = (
            (lambda y, X: lf.GLM(y, X, "poisson"))
            if is_linfer and name == "poisson"
            else getattr(lf if is_linfer else sm, array_constructor)
        )
        arguments, keywords = (data[y].to_numpy(), inputs), {}
    else:
        constructor = getattr(lf if is_linfer else smf, name)
        arguments, keywords = (y + formula_rhs, inputs), {"weights": data.w} if name == "wls" else {}

    def fit_model():
        fit = constructor(*arguments, **keywords).fit(**({} if is_linfer else statsmodels_options))
        return fit, fit.bse

    fit, first_row = fit_model()[0], inputs[:1]
    contrasts = np.eye(np.size(fit.params))[1:3]

    def format_summary():
        if is_linfer:
            fit._fit.statistics.clear()
        return str(fit.summary())

    timed_calls = {
        "fit": fit_model,
        "summary": format_summary,
        "predict one": lambda: fit.predict(first_row),
        "predict all": lambda: fit.predict(inputs),
        "conf_int": fit.conf_int,
        "t_test": lambda: fit.t_test(contrasts[:1]).pvalue,
        "wald_test": lambda: fit.wald_test(contrasts, scalar=True).pvalue,
        "save": (lambda: fit.save(path)) if is_linfer else lambda: fit.save(str(path)),
        "load": (lambda: lf.load(path)) if is_linfer else lambda: pickle.load(io.BytesIO(path.read_bytes())),
    }
    if name in ("ols", "wls", "logit", "poisson"):
        timed_calls["interval of one"] = lambda: fit.get_prediction(first_row).conf_int()
        timed_calls["intervals of all"] = lambda: fit.get_prediction(inputs).conf_int()
    if (
        name in ("logit", "poisson", "mnlogit")
        and len(data) * np.size(fit.params) ** 2 < MAX_MARGINAL_EFFECTS_COST
        and "(" not in formula_rhs
    ):
        timed_calls["effects"] = lambda: fit.get_margeff().margeff_se
    return timed_calls


def compare_shape(label, directory):
    """Yield ``(ratio, linfer seconds, shape, model, call)`` for each model and call on the shape ``label``."""
    data, formula_rhs, options = SHAPES[label]()
    for name in options.get("models", list(MODELS)[:-1]):
        linfer_calls, statsmodels_calls = (
            build_calls(name, data, formula_rhs, options, is_linfer, Path(directory, str(is_linfer)))
            for is_linfer in (True, False)
        )
        for call in linfer_calls:
            linfer_seconds = measure_seconds(linfer_calls[call])
            try:
                yield measure_seconds(statsmodels_calls[call]) / linfer_seconds, linfer_seconds, label, name, call
            except Exception as error:
                print(f"statsmodels fails: {label}, {name}, {call}: {error!r:.60}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="shape", help="; ".join(SHAPES))
    parser.add_argument("--show", type=int, default=25, help="number of lowest ratios to list")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        rows = sorted(row for label in arguments.shapes or SHAPES for row in compare_shape(label, directory))
    for ratio, linfer_seconds, *names in rows[: arguments.show]:
        print(f"{ratio:7.2f}x {1e3 * linfer_seconds:10.3f} ms  {', '.join(names)}")
    print(f"\n{'call':18}{'cases':>6}{'slower':>7}{'least':>8}{'median':>8}")
    for call in dict.fromkeys(row[-1] for row in rows):
        ratios = np.array([row[0] for row in rows if row[-1] == call])
        print(f"{call:18}{len(ratios):6}{(ratios < 1).sum():7}{ratios.min():8.2f}{np.median(ratios):8.1f}")

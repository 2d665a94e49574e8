"""Test that results on Dask DataFrames match results on pandas DataFrames."""

import gc
import io
import os
import pickle
import signal
import sys
import threading
import weakref

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from conftest import assert_fits_close, make_dataset
from distributed import Client, LocalCluster

import linfer as lf
from linfer import progress
from linfer.data import sketches


def make_irregular_dataset(n=3000):
    data = make_dataset(n, 3, levels=5).sort_values("g").reset_index(drop=True)
    data.loc[n // 3 : n // 2, "x"] = np.nan
    data.loc[::50, "w"] = 0
    data["when"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.age * 30, "D")
    return data.assign(
        c=np.array(["bus", "car", "tram"])[np.minimum(data.k, 5) // 2],
        fold=data.age % 4,
        v=5 * np.exp(-0.5 * data.t) + 0.1 * data.z,
    )


def make_partitioned_frame(data):
    """Split `data` into sorted partitions with differing categories; one is empty and one has x entirely missing."""
    n = len(data)
    boundaries = [0, 1, 1, n // 3, n // 2, 3 * n // 4, n]
    parts = [data.iloc[a:b].astype({"g": "category"}) for a, b in zip(boundaries, boundaries[1:], strict=False)]  # noqa: RUF007
    return dd.from_map(
        lambda i: parts[i],
        range(len(parts)),
        meta=dd.utils.clear_known_categories(parts[0].iloc[:0]),
        enforce_metadata=False,
    )


DATA = make_irregular_dataset()
MODELS = {
    "ols": lambda data: lf.ols(
        "y ~ g * x + center(z) + poly(age, 3) + bs(t, df=5) + when.dt.month", data, weights="w"
    ).fit(),
    "summaries": lambda data: lf.ols(
        "y ~ I((x - x.mean()) / x.std()) + C(t > median(t)) + I(age / age.max()) + poly(scale(z), 2)",
        data,
        freq_weights="w",
    ).fit(),
    "HC3": lambda data: lf.poisson("k ~ g + x", data, exposure="t").fit(cov_type="HC3"),
    "clusters": lambda data: lf.logit("h ~ g + z", data).fit(cov_type="cluster", cov_kwds={"groups": ["age", "fold"]}),
    "pairs": lambda data: lf.glm("cbind(k, b) ~ x + C(fold)", data, "quasibinomial").fit(),
    "negative binomial": lambda data: lf.glm("k ~ g + z", data, "negative_binomial", offset=data.t / 10).fit(),
    # Each profiled coefficient costs hundreds of passes. Two are refitted, and h uses the cubic expansion.
    "firth": lambda data: lf.logit("b ~ h + x", data).fit("firth"),
    "responses": lambda data: lf.ols("y + pos ~ x + g", data).fit(),
    "random effect": lambda data: lf.glm("pos ~ s(t, k=5) + s(g, bs='re')", data, lf.Gamma("log")).fit(),
    "smooths": lambda data: lf.glm(
        "I(pos * exp(sin(6 * t))) ~ s(t) + s(log(age), by=h, k=5) + te(x, z, k=4)",
        data,
        lf.Gamma("log"),
    ).fit(),
    "thin plate": lambda data: lf.ols("y ~ s(x, z, k=12) + s(t, monotone='increasing')", data).fit(),
    "softmax": lambda data: lf.mnlogit("c ~ g + x", data).fit(cov_type="cluster", cov_kwds={"groups": "age"}),
    "huber": lambda data: lf.rlm("y ~ g + x", data, freq_weights="w").fit(),
    "mm": lambda data: lf.rlm("y ~ z + x", data).fit("mm"),
    "curve": lambda data: lf.nls(
        "v ~ top * exp(-rate * t) + shift * (h == 'no')", data, {"top": 1, "rate": 1, "shift": 0}
    ).fit(),
    "quantile": lambda data: lf.quantreg("y ~ x + s(t, df=3)", data).fit(0.8),
    "descent": lambda data: lf.poisson("k ~ g + x", data).fit("gd", tol=1e-6),
}
RELAXED_RTOL = {
    "smooths": 1e-6,
    "random effect": 1e-6,
    "thin plate": 1e-5,
    "mm": 1e-4,
    "negative binomial": 1e-6,
    "huber": 1e-6,
    "quantile": 1e-5,
    "descent": 1e-5,
}


@pytest.mark.parametrize("name", MODELS)
def test_dask_fit_matches_pandas(name, tmp_path):
    fit, expected = MODELS[name](make_partitioned_frame(DATA)), MODELS[name](DATA)
    rtol = RELAXED_RTOL.get(name, 1e-8)
    assert list(fit.params.index) == list(expected.params.index)
    assert np.max(np.abs(fit.params - expected.params) / expected.bse.clip(1e-4)) < 10 * rtol
    np.testing.assert_allclose(fit.bse, expected.bse, rtol)
    assert str(fit) == str(expected) or name in RELAXED_RTOL or name == "curve"
    fit.save(tmp_path / "fit")
    np.testing.assert_allclose(
        lf.load(tmp_path / "fit").predict(DATA, **({"offset": 0} if "binomial" in name else {})),
        expected.predict(DATA, **({"offset": 0} if "binomial" in name else {})),
        100 * rtol,
        1e-7,
    )


def test_dask_fit_with_sampled_sketches_matches_pandas(monkeypatch):
    monkeypatch.setattr(sketches, "MAX_SKETCH_VALUES", 5000)
    data = make_irregular_dataset(40_000)
    for fit in (
        lambda data: lf.poisson("k ~ g + s(z, k=8)", data).fit(),
        lambda data: lf.quantreg("y ~ z + x", data).fit(0.9),
        lambda data: lf.rlm("y ~ z", data).fit(),
    ):
        actual, expected = fit(make_partitioned_frame(data)), fit(data)
        np.testing.assert_allclose([actual.params, actual.bse], [expected.params, expected.bse], 1e-5, 1e-6)
    fit, expected = (lf.ols("y ~ bs(z, df=6)", frame).fit() for frame in (make_partitioned_frame(data), data))
    assert np.max(np.abs(fit.params - expected.params) / expected.bse) < 0.03
    np.testing.assert_allclose(
        *(lf.svr("y ~ z", frame).fit().params for frame in (make_partitioned_frame(data), data)), rtol=1e-6
    )


def test_dask_inference_matches_pandas():
    def compute_outputs(data):
        small, fit = (lf.poisson(formula, data).fit() for formula in ("k ~ x", "k ~ g + x * z + log(age)"))
        effects = fit.get_margeff(), fit.get_margeff(by="g", at={"z": [0, 1]}, variables="x")
        tables = (
            lf.anova(fit, typ=2),
            lf.anova(small, fit),
            lf.anova(fit, test="score"),
            fit.marginal_means("g"),
            small.conf_int(method="profile"),
        )
        assert fit.plot_terms(["g", "log(age)"]) and fit.plot_predictions("x", by="g") and fit.plot_diagnostics()
        return *tables, fit.evaluate(data), *(effect.summary_frame() for effect in effects)

    for actual, expected in zip(compute_outputs(make_partitioned_frame(DATA)), compute_outputs(DATA), strict=True):
        assert list(actual.index) == list(expected.index)
        np.testing.assert_allclose(actual, expected, 1e-5)
    with pytest.raises(lf.LinferError, match="not nested"):
        lf.anova(*(lf.ols(formula, make_partitioned_frame(DATA)).fit() for formula in ("y ~ I(z^2)", "y ~ z + t")))


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_dask_path_and_cross_validation_match_pandas(family):
    paths = [
        lf.glm("b ~ g + x + z", data, family).fit_path(lf.Lasso(), [0.05, 0.02, 0.004])
        for data in (make_partitioned_frame(DATA), DATA)
    ]
    np.testing.assert_allclose(*(path.params for path in paths), atol=1e-5)
    for folds in (3, "fold"):
        np.testing.assert_allclose(*(path.cross_validate(folds) for path in paths), 1e-4)
    np.testing.assert_allclose(*(path.select("cv", folds=3).params for path in paths), atol=1e-8)


def test_dask_separation_and_aliasing_match_pandas():
    data = DATA.assign(k=DATA.k * (DATA.g != "e"), c=DATA.c.mask((DATA.g == "e") & (DATA.c == "tram"), "bus"))
    for fit in (
        lambda data: lf.poisson("k ~ g + x + I(2 * x)", data).fit(cov_type="cluster", cov_kwds={"groups": "age"}),
        lambda data: lf.mnlogit("c ~ g + x", data).fit(),
    ):
        with pytest.warns(lf.LinferWarning):
            assert_fits_close(fit(make_partitioned_frame(data)), fit(data))


def test_dask_row_outputs_are_lazy_and_writable(tmp_path):
    DATA.to_parquet(tmp_path / "in", row_group_size=700)
    frame = dd.read_parquet(tmp_path / "in", split_row_groups=True)
    fit, expected = (lf.glm("k ~ g + x", data, "quasipoisson", exposure="t").fit() for data in (frame, DATA))
    frame.assign(mean=fit.predict(frame)).to_parquet(tmp_path / "out")
    np.testing.assert_allclose(dd.read_parquet(tmp_path / "out")["mean"].compute(), expected.predict(DATA))
    for get_output in (
        lambda result, data: result.fittedvalues,
        lambda result, data: result.resid_deviance,
        lambda result, data: result.get_influence().summary_frame(),
        lambda result, data: result.get_prediction(data).conf_int(),
        lambda result, data: result.predict_terms(se=True)[1],
    ):
        np.testing.assert_allclose(get_output(fit, frame).compute(), get_output(expected, DATA), 1e-6)
    classes = lf.mnlogit("c ~ x", frame).fit()
    assert (classes.predict_class().compute().to_numpy() == classes.predict_class(DATA).dropna().to_numpy()).all()


def test_dask_prediction_aligns_with_input_rows(tmp_path):
    dd.from_pandas(DATA.dropna(), 3).to_parquet(tmp_path, partition_on=["g", "fold"])
    frame = dd.read_parquet(tmp_path)
    fit = lf.ols("y + pos ~ x + g", frame).fit()
    np.testing.assert_allclose(
        frame.assign(mean=fit["y"].predict(frame))["mean"].compute(), fit["y"].predict(frame.compute())
    )
    np.testing.assert_allclose(
        fit.get_prediction(frame).summary_frame().compute(), fit.get_prediction(frame.compute()).summary_frame()
    )


def make_read_logging_frame(data, reads):
    def read_partition(i, columns=None):
        reads.append(columns)
        return data.iloc[i::4][columns or data.columns]

    return dd.from_map(read_partition, range(4), meta=data.iloc[:0])


def test_dask_partition_is_freed_after_use():
    tables = []

    def read_partition(i):
        tables.append(weakref.ref(values := DATA.z.to_numpy(copy=True)))
        return pd.DataFrame({"z": values, "k": DATA.k, "g": DATA.g}, copy=False)

    gc.disable()
    try:
        fit = lf.poisson(
            "k ~ g + s(z) + center(z > 0)", dd.from_map(read_partition, range(3), meta=DATA[["z", "k", "g"]][:0])
        ).fit()
        assert fit.summary() and len(tables) > 9 and not any(table() is not None for table in tables)
    finally:
        gc.enable()


def test_dask_fit_limits_passes_and_columns_read():
    reads = []
    fit = lf.poisson("k ~ g + center(z)", make_read_logging_frame(make_irregular_dataset(40_000), reads)).fit()
    assert len(reads) == 4 * (1 + fit.n_iter) <= 24 and {*sum(reads, [])} == {"k", "g", "z"}  # noqa: RUF017


@pytest.mark.parametrize(
    ("modification", "formula"),
    [
        ({"z": np.inf}, "y ~ z"),
        ({"t": -1.0}, "y ~ log(t)"),
        ({"k": -2}, "k ~ z"),
        ({"k": 1.5}, "k ~ z"),
        ({"h": "No"}, "y ~ h"),
        ({"w": -1.0}, "y ~ z"),
        ({}, "y ~ absent"),
    ],
)
def test_dask_invalid_partition_raises_same_error_as_pandas(modification, formula):
    data, messages = DATA.astype({"k": float}), []
    for name, value in modification.items():
        data.loc[2901, name] = value
    for frame in (make_partitioned_frame(data), data):
        with pytest.raises(lf.LinferError) as exc_info:
            lf.glm(
                formula, frame, "poisson" if formula[0] == "k" else None, weights="w" if "w" in modification else None
            ).fit()
        messages.append(str(exc_info.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda data: lf.perceptron("b ~ z", data), "perceptron"),
        (lambda data: lf.ols("y ~ z", data).fit("sgd"), "sgd"),
        (lambda data: lf.ols("y ~ z", data).fit(cov_type="HAC", cov_kwds={"maxlags": 1}), "HAC"),
        (lambda data: lf.ols("y ~ z", data).fit().bootstrap(), "bootstrap"),
        (lambda data: lf.ols("y ~ z.rank()", data), "z.rank"),
        (lambda data: lf.ols("y ~ I(z / z.nunique())", data), "nunique"),
        (lambda data: lf.ols("y ~ z", data, weights=DATA.w), "weights"),
        (lambda data: lf.OLS(data.y, data[["z"]]), "formula"),
    ],
)
def test_dask_unsupported_feature_error_names_feature(call, name):
    with pytest.raises(lf.LinferError, match=name):
        call(make_partitioned_frame(DATA))


def test_dask_data_changed_between_passes_raises():
    for modification in (
        lambda part: part.sample(frac=0.9),
        lambda part: part.assign(y=np.random.default_rng().permutation(list(part.y))),
    ):
        with pytest.raises(lf.LinferError, match="earlier pass"):
            lf.ols("y ~ z", make_partitioned_frame(DATA).map_partitions(modification)).fit()
    assert_fits_close(
        lf.ols("y ~ z", make_partitioned_frame(DATA).map_partitions(lambda part: part.sample(frac=1))).fit(),
        lf.ols("y ~ z", DATA).fit(),
    )


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def capture_progress_output(stream, monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    MODELS["HC3"](make_partitioned_frame(DATA))
    return stream.getvalue()


def test_progress_bar_shown_only_on_tty(monkeypatch):
    assert "Pass 3, deviance" in capture_progress_output(FakeTerminal(), monkeypatch) and not capture_progress_output(
        io.StringIO(), monkeypatch
    )


def test_dask_fit_after_keyboard_interrupt_is_reusable():
    reads = []

    def read_partition(part):
        reads.append(0)
        if len(reads) == 60:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return part

    model = lf.ols("y ~ z + t", make_partitioned_frame(DATA).map_partitions(read_partition, meta=DATA.iloc[:0]))
    with pytest.raises(KeyboardInterrupt):
        model.fit(penalty=lf.Lasso())
    assert_fits_close(model.fit(), lf.ols("y ~ z + t", DATA).fit())


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_distributed_fit_after_worker_failure_matches_pandas(tmp_path, monkeypatch):
    def halve_values(x):
        return x / 2

    def exit_worker_once(part):
        with open(tmp_path / "reads", "a") as file:
            if file.tell() == 15:
                file.write("x"), file.flush(), os._exit(1)
            file.write("x")
        return part

    def compute_outputs(data):
        fit = lf.poisson("k ~ g + x + s(t, k=5)", data).fit()
        return (
            fit,
            fit.get_margeff().margeff,
            dask.compute(fit.resid)[0],
            lf.ols("y ~ x + z", data).fit(penalty=lf.Lasso()).params,
        )

    fit = lf.poisson("k ~ g + halve_values(x)", DATA).fit()
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=60
        ) as cluster,
        Client(cluster),
    ):
        assert_fits_close(
            lf.poisson(
                "k ~ g + halve_values(x)",
                make_partitioned_frame(DATA).map_partitions(exit_worker_once, meta=DATA.iloc[:0]),
            ).fit(),
            fit,
            1e-8,
        )
        assert (tmp_path / "reads").stat().st_size > 16
        for actual, expected in zip(
            compute_outputs(make_partitioned_frame(DATA))[1:], compute_outputs(DATA)[1:], strict=True
        ):
            np.testing.assert_allclose(actual, expected, 1e-6, 1e-8)
        with pytest.raises(lf.LinferError, match="infinite"):
            lf.ols("y ~ I(1 / b)", make_partitioned_frame(DATA))
        assert "deviance" in capture_progress_output(FakeTerminal(), monkeypatch)


def test_dask_fit_pickle_preserves_summary():
    fit = MODELS["HC3"](dd.from_pandas(DATA, 3))
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)

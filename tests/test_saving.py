import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import linfer as lf

DATA_DIRECTORY = Path(__file__).parent / "data"
MODELS = {
    "transforms": lambda data: lf.ols(
        "y ~ poly(x, 2) * C(g, Sum) + bs(z, df=4) + I(t - t.mean()) + pd.cut(age, [0, 40, 99])", data
    ).fit(),
    "dates": lambda data: lf.ols("y ~ I(when - when.min()) + C(when.dt.year) + C(w)", data).fit(),
    "clustered": lambda data: lf.logit("h ~ x + g", data, weights="w").fit(
        cov_type="cluster", cov_kwds={"groups": "age"}
    ),
    "shape": lambda data: lf.glm("k ~ x", data, lf.NegativeBinomial(), exposure="t").fit(),
    "several": lambda data: lf.ols("y + pos ~ x + s(z)", data).fit(),
    "splines": lambda data: lf.poisson(
        "k ~ s(x, monotone='increasing') + s(z, bs='ps', by=h) + s(t, bs='cc') + s(g, bs='re')", data
    ).fit(),
    "surfaces": lambda data: lf.ols("y ~ te(x, z) + s(t, age, k=10)", data).fit(),
    "kernel": lambda data: lf.ols("y ~ s(x, bs='kernel') + s(z)", data).fit(),
    "separated": lambda data: lf.poisson("I(k * (g != 'c')) ~ g + x + I(2 * x)", data).fit(),
}


def add_date_column(data):
    return data.assign(when=pd.Timestamp("2023-12-01", tz="Europe/Oslo") + pd.to_timedelta(data.age, "D"))


@pytest.mark.filterwarnings("ignore::linfer.LinferWarning")
@pytest.mark.parametrize("name", MODELS)
def test_save_round_trips_without_training_rows(data, tmp_path, name):
    data = add_date_column(data)
    fit = MODELS[name](data)
    fit.save(tmp_path / "fit")
    for restored in (lf.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert str(restored.summary()) == str(fit.summary())
        assert_allclose(restored.get_prediction(data[:5]).summary_frame(), fit.get_prediction(data[:5]).summary_frame())
    with pytest.raises(lf.LinferError, match="saved model holds none"):
        lf.load(tmp_path / "fit").resid  # noqa: B018
    with zipfile.ZipFile(tmp_path / "fit") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    is_stored = [value.tobytes() in content or repr(float(value)).encode() in content for value in data.x.to_numpy()]
    assert sum(is_stored) <= 10  # Knots can equal values of x.


def test_load_version1_in_new_process_matches_fit():
    """The file stores the fit of "stores ~ C(date > 2013) + center(age) + s(dist, k=10)" (Poisson, flats data)."""
    script = f"import linfer as lf; f = lf.load({str(DATA_DIRECTORY / 'version1.linfer')!r}); f.summary(); "
    script += "print(*f.predict(lf.datasets.load('flats')[:3]), f.t_test('center(age)').sd, f.aic)"
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    sp = lf.load(DATA_DIRECTORY / "version1.linfer").sp.iloc[0]  # that release selected it by the working model
    formula = f"stores ~ C(date > 2013) + center(age) + s(dist, k=10, sp={sp})"
    fit = lf.poisson(formula, lf.datasets.load("flats")).fit()
    assert_allclose(
        np.array(stdout.split(), float), [*fit.fittedvalues[:3], fit.bse["center(age)"], 1667.858], rtol=1e-5
    )


def replace_in_metadata(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in members["model.json"]
    members["model.json"] = members["model.json"].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"code": "np.log(t)"', json.dumps({"code": "open('ran', 'w')"})[1:-1]),
        ('"code": "np.log(t)"', json.dumps({"code": "t.to_csv('ran')"})[1:-1]),
        ('"code": "np.log(t)"', json.dumps({"code": "t.__class__"})[1:-1]),
        ('"code": "np.log(t)"', json.dumps({"code": "[v for v in t]"})[1:-1]),
        ('"numpy.log"', '"numpy.save"'),
    ],
)
def test_load_disallowed_formula_raises(data, tmp_path, old, new):
    lf.ols("y ~ np.log(t)", data).fit().save(tmp_path / "fit")
    with pytest.raises(lf.LinferError, match="not allowed"):
        lf.load(replace_in_metadata(tmp_path / "fit", old, new))


def test_load_custom_function_requires_functions_argument(data, tmp_path):
    def bend(x):
        return np.tanh(x)

    fit = lf.ols("y ~ bend(x)", data).fit()
    fit.save(tmp_path / "fit")
    with pytest.raises(lf.LinferError, match="functions={'bend': bend}"):
        lf.load(tmp_path / "fit")
    assert_allclose(lf.load(tmp_path / "fit", {"bend": bend}).predict(data), fit.fittedvalues)


def test_load_corrupt_or_newer_file_raises(data, tmp_path):
    path = tmp_path / "fit"
    lf.ols("y ~ x", data).fit().save(path)
    valid_bytes = path.read_bytes()
    for content in (
        b"",
        valid_bytes[:-40],
        valid_bytes[:200] + bytes([valid_bytes[200] ^ 1]) + valid_bytes[201:],
        pickle.dumps(1),
    ):
        path.write_bytes(content)
        with pytest.raises(lf.LinferError, match="damaged"):
            lf.load(path)
    path.write_bytes(valid_bytes)
    with pytest.raises(lf.LinferError, match="Upgrade"):
        lf.load(replace_in_metadata(path, '"version": 3', '"version": 99'))


def test_save_failure_preserves_existing_file(data, tmp_path, monkeypatch):
    def raise_disk_full(*args, **options):
        raise OSError("No space left on device")

    path = tmp_path / "fit"
    lf.ols("y ~ x", data).fit().save(path)
    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.raises(OSError, match="space"):
        lf.ols("y ~ z", data).fit().save(path)
    assert list(tmp_path.iterdir()) == [path] and "x" in lf.load(path).params


def test_pickle_excludes_unused_columns_and_scope(data):
    local_variable = "in the scope"  # noqa: F841
    fit = lf.ols("y ~ np.exp(x) + g", data.assign(note="unused remark")).fit(
        cov_type="cluster", cov_kwds={"groups": "age"}
    )
    content = pickle.dumps(fit)
    assert (
        b"unused remark" not in content
        and b"in the scope" not in content
        and data.z.to_numpy().tobytes() not in content
    )
    assert_allclose(pickle.loads(content).get_influence().summary_frame(), fit.get_influence().summary_frame())


def fit_version2_models():
    """Return the flats data and new fits of the models stored in data/version2.linfer."""
    flats, start = lf.datasets.load("flats"), {"a": 20, "b": 30, "c": 500}
    return flats, {
        "quantile": lf.quantreg("price ~ age + s(dist, df=3)", flats).fit(0.8),
        "svr": lf.svr("price ~ age", flats).fit(),
        "robust": lf.rlm("price ~ age", flats).fit("mm"),
        "curve": lf.nls("price ~ a + b * exp(-dist / c)", flats, start).fit(),
        "softmax": lf.mnlogit("I(stores // 4) ~ log(dist)", flats).fit(),
        "perceptron": lf.perceptron("I(age > 20) ~ age", flats).fit(),
        "stream": lf.ols("price ~ age", flats[:200]).fit("gd").partial_fit(flats[200:]),
    }


def test_load_version2_matches_fits():
    saved, (flats, fits) = lf.load(Path(__file__).parent / "data" / "version2.linfer"), fit_version2_models()
    for name, fit in fits.items():
        assert type(saved[name]) is type(fit) and fit.summary().title in str(saved[name])
        np.testing.assert_allclose(*(np.asarray(result.predict(flats), float) for result in (saved[name], fit)), 1e-5)

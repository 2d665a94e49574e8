"""Test input containers, dtypes and missing values: each matches the clean fit or raises a specific error."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import assert_fits_close
from numpy.testing import assert_allclose

import linfer as lf

FORMULA = "y ~ g + flag + x + I(age^2) + when + log(span)"
CONTAINERS = {
    "nullable": lambda data: data.convert_dtypes(),
    "arrow-backed": lambda data: pa.Table.from_pandas(data).to_pandas(types_mapper=pd.ArrowDtype),
    "objects": lambda data: data.astype(object),
    "polars": pl.from_pandas,
    "polars categorical": lambda data: pl.from_pandas(data).with_columns(pl.col("g").cast(pl.Categorical)),
    "arrow": pa.Table.from_pandas,
    "dict": lambda data: {name: data[name].tolist() for name in data},
    "decimals": lambda data: data.assign(x=[Decimal(v) for v in data.x]),
    "categories": lambda data: data.assign(g=pd.Categorical(data.g, ["unused", "a", "b", "c"], ordered=True)),
    "blank text": lambda data: data.assign(g=data.g.fillna("  ")),
    "zoned": lambda data: data.assign(when=data.when.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "date objects": lambda data: data.assign(when=data.when.dt.date),
    "repeated index": lambda data: data.set_axis(np.arange(len(data)) // 2),
    "multi-level index": lambda data: data.set_index(["h", "w"]),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_container_with_missing_values_matches_clean_fit(data, container):
    day = np.arange(len(data)) * 7 % 50
    clean = data.assign(flag=1.0 * (data.z > 0), when=19000.0 + day, span=data.w)
    typed = data.assign(
        flag=(data.z > 0).astype(object), when=pd.to_datetime(clean.when, unit="D"), span=pd.to_timedelta(data.w, "D")
    )
    for row, column in enumerate(["y", "g", "flag", "x", "age", "when", "span"]):
        typed[column] = typed[column].mask(typed.index == row, None)
    frame = CONTAINERS[container](typed)
    fit, expected = lf.ols(FORMULA, frame).fit(), lf.ols(FORMULA, clean.iloc[7:]).fit()
    assert_fits_close(fit, expected)
    assert_allclose(fit.predict(frame), [fit.predict(frame).iloc[0], *[np.nan] * 6, *expected.fittedvalues])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "Int8", "float16", "float32"])
def test_narrow_dtypes_do_not_overflow(data, dtype):
    formula = "y ~ age + I(age**3) + age:w + I(w - age)"
    assert_fits_close(lf.ols(formula, data.astype({"age": dtype, "w": dtype})).fit(), lf.ols(formula, data).fit())


def test_float32_sum_column_is_aliased(data):
    data = data.astype({"x": "float32", "z": "float32"})
    with pytest.warns(lf.RankWarning, match="total"):
        lf.ols("y ~ x + z + total", data.assign(total=data.x + data.z)).fit()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1.5", "2", "3", "n.a."], "numbers as text.*n.a."),
        (["1,5", "2,25", "3,0", "4"], "numbers as text"),
        (["$1,200", "$300", "$45", "$7"], "numbers as text"),
        ([1.5, 2, 3, "?"], r"numbers as text.*\?"),
        (["2024-01-05", "2024-02-01", "2023-12-31", "2024-03-09"], "dates as text"),
        (["01/02/2024", "03/02/2024", "13/02/2024", "09/03/2024"], "dates as text"),
        (["north", "North", "south", "east"], "'North', 'north'"),
        (["north", "north ", "south", "east"], "'north '"),
    ],
)
def test_ambiguous_text_requires_explicit_categorical(data, values, message):
    data["v"] = pd.Series(values * 30, dtype=object)
    for frame in (data, pl.from_pandas(data.astype({"v": str}))):
        with pytest.raises(lf.LinferError, match=message):
            lf.ols("y ~ v", frame)
    assert (
        len(lf.ols("y ~ C(v)", data).fit().params)
        == len(lf.ols("y ~ v", data.astype({"v": "category"})).fit().params)
        == 4
    )


def test_comparison_with_missing_value_drops_row(data):
    assert_fits_close(
        lf.ols("y ~ I(x > 0)", data.assign(x=data.x.mask(data.index < 9))).fit(),
        lf.ols("y ~ I(x > 0)", data.iloc[9:]).fit(),
    )


@pytest.mark.parametrize("option", ["weights", "freq_weights", "offset", "exposure"])
def test_missing_option_values_drop_rows(data, option):
    values = data.w.mask(data.index < 5)
    expected = lf.poisson("k ~ x", data.iloc[5:], **{option: "w"}).fit()
    for option_values in (
        values,
        values.sample(frac=1, random_state=0),
        values.to_numpy(),
        values.astype("Int64").tolist(),
    ):
        assert_fits_close(lf.poisson("k ~ x", data, **{option: option_values}).fit(), expected)


def test_missing_cluster_labels_drop_rows(data):
    data["firm"] = (data.age % 12).mask(data.index < 5)
    fits = [
        lf.ols("y ~ center(x)", frame).fit(cov_type="cluster", cov_kwds={"groups": "firm"})
        for frame in (data, data.iloc[5:])
    ]
    assert_fits_close(*fits)


def test_level_with_only_missing_responses_is_dropped(data):
    assert_fits_close(
        lf.ols("y ~ g", data.assign(y=data.y.mask(data.g == "a"))).fit(), lf.ols("y ~ g", data[data.g != "a"]).fit()
    )


def test_summary_reports_dropped_rows(data):
    data.loc[:2, "x"], data.loc[2:3, "g"], data.loc[9, "w"] = np.nan, None, 0
    text = " ".join(str(lf.ols("y ~ x + g", data, weights="w").fit().summary()).split())
    assert "115 used; 4 dropped for missing values in x (3), g (2); 1 dropped for zero weight" in text


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"x": np.inf}, {}, "'x' is infinite"),
        ({"x": np.nan}, {}, "No rows are left.*'x'"),
        ({"w": -1.0}, {"weights": "w"}, "weights='w' has negative"),
        ({"w": 0.0}, {"weights": "w"}, "weights are zero"),
        ({"w": 0.5}, {"freq_weights": "w"}, "integer counts of repeated rows"),
        ({"t": 0.0}, {"exposure": "t"}, "exposure 't' is zero"),
        ({"k": 0.5}, {}, "'k' has 0.5"),
        ({"k": -1}, {}, "'k' has -1"),
        ({"g": "a"}, {}, "'g' is 'a' in every row"),
        ({"x": [[1]] * 120}, {}, "neither numbers nor labels"),
        ({"x": [np.nan] + [1.0] * 119}, {"missing": "raise"}, "'x' in 1 row"),
        ({}, {"weights": [1, 2]}, "2 values for 120 rows"),
        ({}, {"weights": pd.Series(1.0, range(5, 125))}, "lacks the rows"),
        ({}, {"weights": "g"}, "must be numeric"),
    ],
)
def test_invalid_data_error_names_cause(data, change, options, message):
    with pytest.raises(lf.LinferError, match=message):
        lf.poisson("k ~ x + g", data.assign(**change), **options).fit()


def test_duplicate_column_name_raises(data):
    with pytest.raises(lf.LinferError, match="several columns named 'x'"):
        lf.ols("y ~ x", pd.concat([data, data.x], axis=1))


def test_predict_accepts_compatible_dtypes(data):
    data["size"], data["flag"] = (
        pd.Categorical(data.g.map({"a": "low", "b": "mid", "c": "high"}), ["low", "mid", "high"], True),
        data.z > 0,
    )
    fit = lf.ols("y ~ I(size >= 'mid') + C(w) + flag + age", data).fit()
    new_data = data.head(4).astype({"size": str, "w": int, "flag": int, "age": "category"})
    assert_allclose(fit.predict(new_data), fit.fittedvalues[:4])
    with pytest.raises(lf.LinferError, match="'age'.*text"):
        fit.predict(new_data.astype({"age": str}))
    with pytest.raises(lf.LinferError, match="'huge'"):
        fit.predict(new_data.assign(size="huge"))
    assert fit.predict(new_data.head(0)).empty and fit.predict(new_data.assign(age=None)).isna().all()


def test_predict_timezone_mismatch_raises(data):
    data["when"] = [datetime.datetime(2024, 1, 1) + datetime.timedelta(hours=7 * age) for age in data.age]
    zoned = data.assign(when=data.when.dt.tz_localize("UTC"))
    fit = lf.ols("y ~ when + when.dt.hour", zoned).fit()
    assert_allclose(fit.predict(zoned.assign(when=zoned.when.dt.tz_convert("Asia/Tokyo"))), fit.fittedvalues)
    with pytest.raises(lf.LinferError, match="tz_localize"):
        fit.predict(data)


def test_fit_and_input_data_share_no_mutable_state(data):
    data = data.astype({"g": "category"})
    original, weights, matrix = data.copy(), data.w.to_numpy(copy=True), data[["x", "z"]].to_numpy(copy=True)
    fit, array_fit = lf.poisson("k ~ x + g", data, weights=weights).fit(), lf.OLS(data.y, matrix).fit()
    pd.testing.assert_frame_equal(data, original)
    data.loc[:50, ["x", "k", "y"]], data.loc[:50, "g"], weights[:], matrix[:] = 0, "a", 1, 0
    params = fit.params
    params[:] = 0
    expected = lf.poisson("k ~ x + g", original, weights="w").fit()
    assert_fits_close(fit, expected)
    assert_allclose([*fit.resid_deviance, fit.aic], [*expected.resid_deviance, expected.aic])
    assert_allclose(array_fit.resid, lf.ols("y ~ 0 + x + z", original).fit().resid)
    with pytest.raises(AttributeError, match="immutable"):
        fit.params = params


def test_identifier_as_factor_raises():
    data = pd.DataFrame({"y": np.arange(100_000.0), "customer": [f"c{i}" for i in range(100_000)]})
    with pytest.raises(lf.LinferError, match=r"'C\(customer\)' has 99,999 columns"):
        lf.ols("y ~ C(customer)", data)


def test_large_integer_identifiers_stay_distinct(data):
    small_ids = (data.age % 20).astype("Int64").mask(data.index == 0)
    fits = [
        lf.ols("y ~ C(i % 2)", data.assign(i=i)).fit(cov_type="cluster", cov_kwds={"groups": "i"})
        for i in (small_ids, small_ids + 10**18)
    ]
    assert_fits_close(*fits)
    assert_fits_close(
        lf.ols("y ~ I(end - start)", data.assign(start=17 * 10**17, end=17 * 10**17 + data.age)).fit(),
        lf.ols("y ~ age", data).fit(),
    )


def test_float32_comparison_uses_decimal_value(data):
    data["dose"] = data.w / 10
    for term in ("I(dose > 0.3)", "C(dose)"):
        fit, expected = (lf.ols(f"y ~ {term}", frame).fit() for frame in (data.astype({"dose": "float32"}), data))
        assert_allclose(fit.predict(data), expected.fittedvalues)


@pytest.mark.parametrize("pattern", ["%d-%b-%Y", "%b %d, %Y", "%d %B %Y"])
def test_dates_with_month_names_raise(data, pattern):
    with pytest.raises(lf.LinferError, match="dates as text"):
        lf.ols("y ~ when", data.assign(when=pd.to_datetime(data.age, unit="D").dt.strftime(pattern)))

"""Data in any storage give the result of a clean frame, or an error that names the cause."""

import datetime
import unicodedata
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from conftest import assert_fits_close, make_dataset
from numpy.testing import assert_allclose

import linfer as lf


@pytest.fixture
def incomplete():
    data = make_dataset(200)
    return data.assign(y=data.y.mask(data.index % 5 == 2), x=data.x.mask(data.index % 17 == 3))


def lag_twice(values):
    return values.shift(2)


@pytest.mark.parametrize(
    "expression",
    [
        "x.shift(1)",
        "x.diff()",
        "z.cumsum()",
        "np.cumsum(z)",
        "z.rolling(3).mean()",
        "x.groupby(g).shift(1)",
        "x.shift(1).fillna(0)",
        "x.ffill()",
        "x.interpolate()",
        "x.fillna(x.groupby(g).transform('mean'))",
        "z.rank()",
        "lag_twice(x)",
        "g.shift(1)",
    ],
)
@pytest.mark.parametrize("template", ["y ~ {}", "y ~ age * {}"])
def test_term_that_reads_other_rows_equals_a_precomputed_column(incomplete, expression, template):
    column = eval(expression, globals(), dict(incomplete.items()))
    expected = lf.ols(template.format("lagged"), incomplete.assign(lagged=column)).fit()
    fit = lf.ols(template.format(expression), incomplete).fit()
    assert fit.nobs == expected.nobs
    assert_fits_close(fit, expected)


@pytest.mark.parametrize("term", ["I({} > 0)", "where({} > 0, 1, 2)", "poly({}, 2)", "s({})", "C(sign({}), Sum)"])
def test_function_of_a_lag_propagates_its_missing_values(incomplete, term):
    expected = lf.ols("y ~ " + term.format("lagged"), incomplete.assign(lagged=incomplete.x.shift())).fit()
    assert_allclose(lf.ols("y ~ " + term.format("x.shift()"), incomplete).fit().fittedvalues, expected.fittedvalues)


def test_logarithm_of_a_negative_difference_is_an_error(incomplete):
    with pytest.raises(lf.LinferError, match="infinite or undefined"):
        lf.ols("y ~ log(x.diff())", incomplete)


@pytest.mark.parametrize("term", ["z.fillna(z.ffill())", "z.fillna(z.groupby(g).transform('mean'))"])
def test_imputation_from_other_rows_predicts_only_complete_rows(term):
    data = make_dataset()
    fit = lf.ols(f"y ~ {term}", data).fit()
    assert_allclose(fit.predict(data.head()), fit.fittedvalues.head())
    with pytest.raises(lf.LinferError, match="fills missing values from other rows"):
        fit.predict(data.assign(z=data.z.mask(data.index == 9)))


@pytest.mark.parametrize("row_count", [100, 5000])
@pytest.mark.parametrize("template", ["USD {}", "R$ {}", "{} m²", "{}kg", "₩{}"])
def test_amounts_as_text_are_refused(template, row_count):
    data = make_dataset(row_count).assign(amount=[template.format(100 + i % 90) for i in range(row_count)])
    with pytest.raises(lf.LinferError, match="'amount'"):
        lf.ols("y ~ amount", data)


def test_text_with_a_level_for_most_rows_requires_a_declaration():
    data = make_dataset(30).assign(name=[f"id{i % 20}" for i in range(30)])
    with pytest.raises(lf.LinferError, match="20 distinct values in 30 rows"):
        lf.ols("y ~ name", data)
    assert_fits_close(lf.ols("y ~ name", data.astype({"name": "category"})).fit(), lf.ols("y ~ C(name)", data).fit())


def test_advice_for_a_decimal_comma_keeps_the_separator():
    with pytest.raises(lf.LinferError, match="decimal separator"):
        lf.ols("y ~ amount", make_dataset(40).assign(amount=["1038,5", "997,25"] * 20))


@pytest.mark.parametrize("dtype", [str, "category"])
def test_unicode_forms_of_a_word_are_one_level(dtype):
    composed, decomposed = (unicodedata.normalize(form, "Málaga") for form in ("NFC", "NFD"))
    data = make_dataset().assign(city=[composed, decomposed, "Oslo"] * 40).astype({"city": dtype})
    fit = lf.ols(f"y ~ C(city, Treatment('{decomposed}'))", data).fit()
    assert_allclose(fit.predict({"city": [decomposed, composed]}), data.y[data.city != "Oslo"].mean())


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv, pl.scan_csv, dd.read_csv])
def test_dot_omits_an_index_written_to_csv(read, tmp_path):
    make_dataset()[["y", "x"]].to_csv(tmp_path / "data.csv")
    assert lf.ols("y ~ .", read(tmp_path / "data.csv")).fit().params.index.tolist() == ["Intercept", "x"]


def test_arrow_table_from_pandas_equals_the_frame():
    data = make_dataset()[["y", "g", "age"]].astype({"g": pd.CategoricalDtype(["c", "a", "b"])}).set_index("age")
    assert_fits_close(lf.ols("y ~ .", pa.Table.from_pandas(data)).fit(), lf.ols("y ~ .", data).fit())


ARROW_ENCODINGS = {
    "string_view": lambda values: values.cast(pa.string_view()),
    "run_end": pc.run_end_encode,
    "dictionary": lambda values: values.dictionary_encode(),
    "null_in_dictionary": lambda values: values.dictionary_encode(null_encoding="encode"),
    "chunked_dictionary": lambda values: pa.chunked_array(
        [values[:2].dictionary_encode(), values[2:].dictionary_encode()]
    ),
}


@pytest.mark.parametrize("encoding", ARROW_ENCODINGS)
def test_arrow_encoding_does_not_change_a_factor(encoding):
    labels = ["z", "m", None, "a"] * 30
    data, encoded = make_dataset().assign(g=labels), ARROW_ENCODINGS[encoding](pa.array(labels))
    expected = lf.ols("y ~ g", data).fit()
    assert_fits_close(lf.ols("y ~ g", pa.table({"y": data.y, "g": encoded})).fit(), expected)
    assert_fits_close(lf.ols("y ~ g", {"y": data.y, "g": encoded}).fit(), expected)


def test_masked_column_vectors_drop_their_rows():
    data = make_dataset()
    y, weights = (np.ma.masked_where(data.g == level, data[name])[:, None] for level, name in ("ay", "bw"))
    expected = lf.ols("y ~ x", data[data.g == "c"], weights="w").fit()
    assert_fits_close(lf.OLS(y, lf.add_constant(data.x), weights).fit(), expected)
    assert_fits_close(lf.ols("y ~ x", {"y": y, "x": data.x}, weights=weights).fit(), expected)


def test_fiscal_period_keeps_its_quarters_after_saving(tmp_path):
    data = make_dataset().assign(period=pd.period_range("2001Q1", periods=120, freq="Q-JUN"))
    lf.ols("y ~ C(period.dt.quarter)", data).fit().save(tmp_path / "model.linfer")
    loaded = lf.load(tmp_path / "model.linfer")
    assert loaded.params["Intercept"] == pytest.approx(data.y[data.period.dt.quarter == 1].mean())
    assert_allclose(loaded.predict(data), data.groupby(data.period.dt.quarter).y.transform("mean"))


def test_positional_reference_counts_unused_levels():
    data = make_dataset().astype({"g": pd.CategoricalDtype(["unused", "a", "b", "c"])})
    assert lf.ols("y ~ C(g, Treatment(2))", data).fit().params.iloc[0] == pytest.approx(data.y[data.g == "b"].mean())
    with pytest.raises(lf.LinferError, match="'unused'"):
        lf.ols("y ~ C(g, Treatment(0))", data)


IDENTIFIER_TYPES = {
    "decimal": lambda codes: [None if code is None else Decimal(2**60 + code) for code in codes],
    "python": lambda codes: [None if code is None else 2**60 + code for code in codes],
    "python_beyond_64_bits": lambda codes: [None if code is None else 10**30 + code for code in codes],
    "UInt64": lambda codes: pd.array([None if code is None else 2**63 + code for code in codes], "UInt64"),
    "Int128": lambda codes: pl.Series([None if code is None else 2**100 + code for code in codes], dtype=pl.Int128),
    "arrow_decimal": lambda codes: pa.array([None if code is None else Decimal(10**20 + code) for code in codes]),
}


@pytest.mark.parametrize("storage", IDENTIFIER_TYPES)
def test_long_identifiers_stay_distinct(storage):
    codes = [None, *(i % 9 for i in range(119))]
    small = dict(make_dataset()[["y", "x"]].items()) | {"id": codes}
    large = small | {"id": IDENTIFIER_TYPES[storage](codes)}
    fit = lf.ols("y ~ C(id)", large).fit()
    assert_fits_close(fit, lf.ols("y ~ C(id)", small).fit())
    assert_allclose(fit.predict(large).dropna(), fit.fittedvalues)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": "id"}}
    assert_fits_close(lf.ols("y ~ x", large).fit(**options), lf.ols("y ~ x", small).fit(**options))


@pytest.mark.parametrize("year", [1066, 2500])
@pytest.mark.parametrize("build_frame", [pl.DataFrame, pa.table])
def test_dates_outside_the_nanosecond_range_fit_plot_and_save(year, build_frame, tmp_path):
    y, days = make_dataset().y.to_numpy(), np.arange(120) * 30
    frame = build_frame({"y": y, "day": [datetime.date(year, 1, 1) + datetime.timedelta(int(day)) for day in days]})
    fit = lf.ols("y ~ s(day, k=4)", frame).fit()
    assert_allclose(
        fit.get_margeff().margeff,
        lf.ols("y ~ s(day, k=4)", {"y": y, "day": days}).fit().get_margeff().margeff,
        rtol=1e-3,
    )
    assert fit.plot_predictions("day").axes and fit.plot_terms().axes
    fit.save(tmp_path / "model.linfer")
    assert_allclose(lf.load(tmp_path / "model.linfer").predict(frame), fit.fittedvalues)


def test_lazy_frame_collects_only_the_columns_in_use():
    data = make_dataset()
    query = pl.from_pandas(data).lazy().with_columns(invalid=pl.col("g").cast(pl.Int64))
    options = {"cov_type": "cluster", "cov_kwds": {"groups": "age"}}
    assert_fits_close(
        lf.ols("y ~ x", query, weights="w").fit(**options), lf.ols("y ~ x", data, weights="w").fit(**options)
    )


def test_lazy_frame_with_unstable_order_is_refused():
    query = pl.from_pandas(make_dataset()).lazy().sort(pl.col("x").shuffle())
    with pytest.raises(lf.LinferError, match="collect"):
        lf.ols("y ~ x", query).fit(cov_type="cluster", cov_kwds={"groups": "age"})


@pytest.mark.parametrize("wrap", [pl.DataFrame, pa.table, lambda columns: pd.DataFrame(columns, copy=False)])
def test_overwritten_buffer_is_copied_if_small_and_reported_if_large(wrap):
    for row_count in (100, 50_000):
        x, y = np.random.default_rng(0).normal(size=(2, row_count))
        expected, fit = compute_rsquared(x, y), lf.ols("y ~ x", wrap({"x": x, "y": y})).fit()
        y[:] = y[::-1].copy()
        if row_count == 100:
            assert fit.rsquared == pytest.approx(expected)
        else:
            with pytest.raises(lf.LinferError, match="data changed.*'y'"):
                fit.summary()


def compute_rsquared(x, y):
    return np.corrcoef(x, y)[0, 1] ** 2


def test_one_overwritten_value_in_a_large_polars_frame_is_reported():
    x, y = np.random.default_rng(0).normal(size=(2, 50_000))
    fit = lf.ols("y ~ x", pl.DataFrame({"x": x, "y": y})).fit()
    assert len(fit.resid) == 50_000
    x[12_345] *= -1
    with pytest.raises(lf.LinferError, match="data changed"):
        fit.predict()


def test_dask_frame_with_integer_column_names_equals_memory():
    data = make_dataset()[["y", "x", "g"]].astype({"g": "category"}).set_axis([0, 1, 2], axis=1)
    frame, expected = dd.from_pandas(data, 3), lf.ols("`0` ~ .", data).fit()
    fit = lf.ols("`0` ~ .", frame).fit()
    assert_fits_close(fit, expected)
    assert_allclose(fit.predict(frame).compute(), expected.fittedvalues)


def test_dask_weights_are_matched_or_refused(tmp_path):
    data = make_dataset(400)
    dd.from_pandas(data, 4).to_csv(tmp_path / "*.csv", index=False)
    frame, expected = dd.read_csv(tmp_path / "*.csv"), lf.ols("y ~ x", data, weights="w").fit()
    for weights in (frame.w * 1, dd.read_csv(tmp_path / "*.csv", usecols=["w"]).w):
        assert_fits_close(lf.ols("y ~ x", frame, weights=weights).fit(), expected)
    with pytest.raises(lf.LinferError, match="cannot be matched"):
        lf.ols("y ~ x", frame, weights=dd.from_pandas(data.w, 4))


@pytest.mark.parametrize("selection", [[], ["y"], ["t", "pos"], ["x", "g", "k"]])
@pytest.mark.parametrize("is_derived", [False, True])
def test_dask_row_results_stay_aligned_under_a_column_selection(selection, is_derived, tmp_path):
    data = make_dataset(800)
    dd.from_pandas(data, 8).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    frame, data = (table[table.age > 20].assign(u=1) if is_derived else table for table in (frame, data))
    fit, expected = (lf.ols("y ~ x + g", table, weights=table.w).fit() for table in (frame, data))
    computed = frame.assign(r=fit.resid, p=fit.predict(frame))[[*selection, "r", "p"]].compute()
    assert_allclose(computed[["r", "p"]].T, [expected.resid, expected.fittedvalues])

import numpy as np
import pandas as pd
import patsy
import pytest
from conftest import assert_fits_close, make_dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import linfer as lf

FACTORS = [
    *("x", "z", "g", "h", "flag", "C(level)", "np.log(age)", "I(x * z)", "I(x > 0)", "center(z)", "standardize(age)"),
    *("C(g, Sum)", "C(g, Poly)", "C(level, Helmert)", "C(g, Treatment('b'))", "C(h, levels=['yes', 'no'])"),
    *("bs(x, df=4)", "cr(z, df=3)", "cc(age, df=3, constraints='center')", "Q('z')"),
]
terms = st.lists(st.sampled_from(FACTORS), min_size=1, max_size=3, unique=True).flatmap(
    lambda factors: st.sampled_from([":", "*", "/"]).map(lambda operator: operator.join(factors))
)


@settings(max_examples=150)
@given(st.lists(terms, min_size=1, max_size=3), st.sampled_from(["", "0 + "]))
def test_design_matrix_matches_patsy(terms, intercept_prefix):
    data = make_dataset(40).assign(flag=lambda data: data.z > 0, level=lambda data: data.age % 4)
    formula = f"y ~ {intercept_prefix}{' + '.join(terms)}"
    expected = patsy.dmatrices(formula, data.astype({"g": object, "h": object}), return_type="dataframe")[1]
    design = lf.ols(formula, data).exog
    assert list(design.columns) == list(expected.columns)
    assert_allclose(design, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("extended", "plain"),
    [
        ("log(age) + sqrt(t) + sin(2 * pi * x)", "np.log(age) + np.sqrt(t) + np.sin(2 * np.pi * x)"),
        ("I(-x^2 + z)", "I(z - x * x)"),
        ("(x + z)^2", "x * z"),
        ("poly(x, 2, raw=True)", "x + I(x**2)"),
        ("I((x > 0) + (z > 0))", "I(1.0 * (x > 0) + 1.0 * (z > 0))"),
    ],
)
def test_formula_extensions_match_plain_syntax(data, extended, plain):
    assert_fits_close(lf.ols(f"y ~ {extended}", data).fit(), lf.ols(f"y ~ {plain}", data).fit())


@pytest.mark.parametrize("name", ["unit price", "class", "Sepal.Length", "größe", "µ", "C", "log", "pi", "a~b", "np"])
def test_formula_special_column_names_are_supported(data, name):
    quoted_name = name if name.replace(".", "").isidentifier() else f"`{name}`"
    renamed = data.rename(columns={"t": name})
    fit = lf.ols(f"y ~ C(g) + {quoted_name} + np.log({quoted_name})", renamed).fit()
    assert_fits_close(fit, lf.ols("y ~ g + t + log(t)", data).fit())
    assert fit.t_test(f"{name} = 0").pvalue == pytest.approx(fit.pvalues[name])
    assert_allclose(fit.predict(renamed), fit.fittedvalues)


def test_formula_dot_excludes_response_options_and_removed_columns(data):
    data = data[["k", "x", "z", "g", "t"]].assign(z=np.nan)
    assert_fits_close(
        lf.poisson("k ~ . - z", data, exposure="t").fit(), lf.poisson("k ~ g + x + offset(log(t))", data).fit()
    )


def test_formula_scope_variables_used_only_without_data(data):
    y, x, degree = data.y.to_numpy(), data.x.to_numpy(), 2  # noqa: F841
    fit = lf.ols("y ~ poly(x, degree)").fit()
    assert_fits_close(fit, lf.ols("y ~ poly(x, 2)", data).fit())
    with pytest.raises(lf.LinferError, match="no column 'x'"):
        fit.predict(data[["z"]])
    with pytest.raises(lf.LinferError, match="no column 'x'"):
        lf.ols("y ~ exp(x)", data[["y"]])


def test_formula_user_function_shadows_builtin(data):
    def log(values):
        return np.log(values + 10)

    assert_fits_close(lf.ols("y ~ log(x)", data).fit(), lf.ols("y ~ np.log(x + 10)", data).fit())


@pytest.mark.parametrize(
    "term",
    [
        "center(x)",
        "poly(x, 3)",
        "bs(x, df=5)",
        "cr(x, df=4) - 1",
        "I(x - x.mean())",
        "I(x / np.std(x))",
        "I(x > median(x))",
    ],
)
def test_predict_reuses_transform_state(data, term):
    fit = lf.ols(f"y ~ {term}", data).fit()
    assert_allclose(fit.predict(data.head(2)), fit.fittedvalues[:2])


@pytest.mark.parametrize(
    "term", ["x.rank()", "scale_by_max(x)", "pd.qcut(x, 3)", "np.cumsum(x)", "x.groupby(g).transform('mean')"]
)
def test_predict_column_dependent_term_raises(data, term):
    def scale_by_max(values):
        return values / values.max()

    fit = lf.ols(f"y ~ {term}", data).fit()
    with pytest.raises(lf.LinferError, match="whole column"):
        fit.predict(data.head(9))


def test_formula_fillna_retains_missing_rows(data):
    data.loc[:9, "x"] = np.nan
    assert_fits_close(lf.ols("y ~ x.fillna(0)", data).fit(), lf.ols("y ~ x", data.fillna(0)).fit())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ agee", "'agee'.*'age'"),
        ("y ~ . - agee", "'agee'"),
        ("y ~ x +", "does not parse"),
        ("y ~ (x", "does not parse"),
        ("y ~ x z", "not a valid expression"),
        ("x + z", "no response"),
        ("y ~ x^2", r"I\(x\^2\)"),
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y - x ~ z", r"I\(y - x\)"),
        ("y / t ~ z", r"I\(y / t\)"),
        ("y ~ y + x", "both sides"),
        ("y ~ logg(t)", "'logg'.*'log'"),
        ("y ~ log(x)", r"log\(x\).*undefined"),
        ("y ~ center(log(x))", "undefined"),
        ("y ~ log(g)", "'g' holds text"),
        ("y ~ s(x):g", "by=g"),
        ("y ~ x - offset(z)", "subtracts an offset"),
        ("y ~ I(x > 0 and z > 0)", "use &"),
        ("y ~ C(g, Treatment('q'))", "reference 'q'"),
        ("y ~ C(g, levels=['a', 'b'])", "'c'"),
        ("g ~ x", "labels"),
    ],
)
def test_formula_invalid_error_names_cause(data, formula, message):
    with pytest.raises(lf.LinferError, match=message):
        lf.ols(formula, data).fit()


def test_formula_thousand_terms_matches_lstsq():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(1500, 1001))).add_prefix("v")
    fit = lf.ols("v0 ~ " + " + ".join(data.columns[1:]), data).fit()
    assert_allclose(fit.params, np.linalg.lstsq(data.assign(v0=1.0), data.v0)[0], atol=1e-10)


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("w.map(table)", lambda data: data.w**2),
        ("I(x > table[1])", lambda data: data.x > 1),
        ("pmin(x, z, 0)", lambda data: np.minimum(np.minimum(data.x, data.z), 0)),
        ("np.where(incomplete.isna(), 0, incomplete)", lambda data: data.incomplete.fillna(0)),
        ("I(age.astype(str).str.endswith('1'))", lambda data: data.age % 10 == 1),
        ("np.array([x, z]).max(axis=0)", lambda data: np.maximum(data.x, data.z)),
    ],
)
def test_formula_expressions_match_pandas(data, term, values):
    table, data["incomplete"] = pd.Series([16.0, 9, 4, 1], [4, 3, 2, 1]), data.x.mask(data.z > 1)  # noqa: F841
    assert_allclose(
        lf.ols(f"y ~ {term}", data).fit().predict(data), lf.ols("y ~ v", data.assign(v=values(data))).fit().fittedvalues
    )


def test_formula_aggregates_use_frequency_weights(data):
    data["n"] = 1 + 5 * (data.x > 0)
    formula = "y ~ I(x > x.median()) + I(x - np.mean(x))"
    assert_fits_close(
        lf.ols(formula, data, freq_weights="n").fit(), lf.ols(formula, data.loc[data.index.repeat(data.n)]).fit()
    )

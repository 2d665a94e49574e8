import html
import re

import numpy as np
import pytest
from conftest import make_dataset
from matplotlib import pyplot
from numpy.testing import assert_allclose

import linfer as lf


def test_summary_fits_80_columns_and_keeps_small_values():
    data = make_dataset(3000, levels=60).assign(tiny_effect_of_a_long_name=lambda data: 1e9 * data.x)
    fit = lf.poisson("k ~ tiny_effect_of_a_long_name + g + h + s(z)", data, exposure="t").fit()
    text = str(fit.summary())
    assert max(map(len, text.splitlines())) <= 80 and len(text.splitlines()) < 45 and repr(fit) == text
    assert not re.search(r"0\.000\b", text) and "e-10" in text
    for expected_text in (
        "Poisson, log link",
        "g (reference: g0000): chi2(59)",
        "51 more",
        "s(z)",
        "Deviance",
        "AIC",
        "Dispersion",
    ):
        assert expected_text in text


def test_summary_exponentiate_labels_ratios(data):
    logit = lf.logit("h ~ x", data).fit()
    assert "odds ratio" in str(logit.summary(True)) and "h = yes" in str(logit.summary())
    assert "rate ratio" in str(lf.poisson("k ~ x", data).fit().summary(exponentiate=True))
    assert_allclose(
        logit.summary(True).as_frame()[["odds_ratio", "ci_upper"]].T, np.exp([logit.params, logit.conf_int()[1]])
    )
    with pytest.raises(lf.LinferError, match="probit"):
        lf.probit("h ~ x", data).fit().summary(True)


@pytest.mark.parametrize("make_report", [lambda fit: fit.summary(), lambda fit: lf.compare({"<i>&": fit, "b": fit})])
def test_report_escapes_level_names(data, make_report):
    level = "z<script>a_b&50%|$x$"
    report = make_report(lf.ols("y ~ g", data.replace({"g": {"b": level}})).fit())
    assert level in report.as_text() and html.escape(level) in report.as_html() and "<script>" not in report.as_html()
    assert r"\textless{}script\textgreater{}a\_b\&50\%\textbar{}\$x\$" in report.as_latex()
    assert r"&lt;script&gt;a\_b&amp;50%\|\$x\$" in report.as_markdown()
    assert f"g[T.{level}]" in report.as_frame().index


def test_compare_aligns_coefficients(data):
    reduced, full = lf.ols("y ~ x", data[:100]).fit(), lf.ols("y ~ z + x", data).fit()
    table = lf.compare([reduced, full])
    assert table.as_frame().loc["x", ("(2)", "se")] == full.bse["x"] and np.isnan(
        table.as_frame().loc["z", ("(1)", "estimate")]
    )
    assert "cannot be compared" in str(table).replace("\n ", "")


def test_plots_show_fitted_values_and_escaped_labels(data):
    fit = lf.poisson("k ~ `cost $a$` + g", data.rename(columns={"x": "cost $a$"})).fit()
    figure, (left, right) = pyplot.subplots(1, 2)
    assert fit.plot_coefficients(ax=left) is fit.plot_predictions("cost $a$", by="g", ax=right) is figure
    assert_allclose(left.lines[-1].get_xdata(), fit.params[1:])
    x, y = right.lines[1].get_data()
    assert_allclose(y, fit.predict({"cost $a$": x, "g": "b"}))
    assert right.get_xlabel() == r"cost \$a\$" and len(fit.plot_diagnostics().axes) == 4
    figure.canvas.draw()


def test_plot_diagnostics_large_data_limits_point_count():
    figure = lf.ols("y ~ x", make_dataset(100_000)).fit().plot_diagnostics()
    assert max(len(points.get_offsets()) for ax in figure.axes for points in ax.collections) < 5200

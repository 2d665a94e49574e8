"""Threads, memory limits, size limits, and what a saved file or a report may contain."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import patsy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import spatial
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

import linfer as lf
from linfer import runtime, system_limits
from linfer.formula.expansion import expand_terms
from linfer.report.latex import escape_latex
from linfer.sklearn import FormulaClassifier, FormulaRegressor
from linfer.smooths.knots import place_knots

WIDE_DATA = dict(
    zip(["y", *(f"v{j}" for j in range(25))], np.random.default_rng(0).normal(size=(26, 200)), strict=True)
)


@pytest.mark.default_threads
def test_settings_apply_to_the_calling_thread_and_its_passes():
    with lf.settings(memory=123, threads=2), ThreadPoolExecutor(1) as pool:
        assert pool.submit(runtime.get_memory_limit).result() > 1e6
        assert list(runtime.parallel_map(lambda _: runtime.get_memory_limit(), range(4))) == [123] * 4


@pytest.mark.default_threads
def test_thread_count_honours_external_limits(monkeypatch):
    monkeypatch.setattr(runtime, "count_usable_cores", lambda: 8)
    with threadpool_limits(1):
        assert runtime.get_thread_count() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "1,4")
    assert runtime.get_thread_count() == 1
    with lf.settings(threads=3):
        assert runtime.get_thread_count() == 3


@pytest.mark.parametrize("path", ["memory.max", "jobs/memory.max", "memory/jobs/a/memory.limit_in_bytes"])
def test_total_memory_honours_an_enclosing_control_group(path, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("4:memory:/jobs/a\n0::/jobs/a\n")
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_text("5000000\n")
    monkeypatch.setattr(system_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system_limits, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    assert system_limits.read_total_memory.__wrapped__() == 5_000_000


def test_fit_in_a_thread_finishes_after_the_main_thread():
    script = """
import threading, numpy as np, linfer as lf
def fit():
    threading.main_thread().join()
    with lf.settings(threads=2, chunk_rows=50):
        print(lf.ols("y ~ x", {"x": np.arange(500.0), "y": np.ones(500)}).fit().nobs)
threading.Thread(target=fit).start()
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    assert output.stdout == "500\n", output.stderr


def test_long_formula_leaves_the_recursion_limit_unchanged():
    limit = sys.getrecursionlimit()
    assert len(expand_terms(" + ".join(f"v{j}" for j in range(5000)))) == 5001
    assert sys.getrecursionlimit() == limit


FORMULAS = st.recursive(
    st.sampled_from(["a", "b", "c", "log( d)", "0", "1", "-1"]),
    lambda parts: st.tuples(
        st.sampled_from(["{} + {}", "{} - {}", "({}) * {}", "{}:({})", "{} / {}", "({} + {})**2"]), parts, parts
    ).map(lambda drawn: drawn[0].format(*drawn[1:])),
)


@given(FORMULAS)
def test_term_expansion_matches_patsy(formula):
    try:
        terms = patsy.ModelDesc.from_formula("~" + formula).rhs_termlist
    except (patsy.PatsyError, AssertionError):
        with pytest.raises(patsy.PatsyError):
            expand_terms(formula)
    else:
        assert expand_terms(formula) == [tuple(factor.code for factor in term.factors) for term in terms]


@pytest.mark.parametrize(
    ("right_side", "message"),
    [
        ("(.)**12", "more than 20,000 terms"),
        ("*".join(f"v{j}" for j in range(20)), "more than 20,000 terms"),
        (":".join(f"I(v{j} > 0)" for j in range(20)), "crosses 20 categorical"),
        ("poly(v0, 20000)", "limit is 100"),
        ("bs(v0, df=10**8)", "limit is 2,000"),
    ],
)
def test_oversized_formula_is_refused_with_its_limit(right_side, message):
    with pytest.raises(lf.LinferError, match=message):
        lf.ols(f"y ~ {right_side}", WIDE_DATA)


def test_oversized_bootstrap_is_refused_with_its_limit():
    with pytest.raises(lf.LinferError, match="limit of 1,000,000"):
        lf.ols("y ~ v0", WIDE_DATA).fit().bootstrap(10**10)


def test_thin_plate_knots_do_not_follow_a_single_row():
    points = np.random.default_rng(0).uniform(size=(2, 300))
    knots = place_knots(points, 160, 320)
    assert np.median(spatial.KDTree(knots.T).query(points.T)[0]) > 0.01
    points[:, 7] += 1e-3
    assert np.array_equal(place_knots(points, 160, 320), knots)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("β−1", r"$\beta$$-$1"), ("Zürich", r"Z\"{u}rich"), ("中", r"{\ifdefined\Umathcode 中\else {[}U+4E2D{]}\fi}")],
)
def test_latex_escapes_characters_outside_ascii(text, expected):
    assert escape_latex(text) == expected


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([FormulaRegressor(), FormulaClassifier()])
def test_adapter_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("link", ["cloglog", "probit"])
def test_decision_function_agrees_with_predict(link):
    X = np.column_stack([WIDE_DATA["v0"], WIDE_DATA["v1"]])
    classifier = FormulaClassifier(family=lf.Binomial(link)).fit(X, X[:, 0] + WIDE_DATA["y"] > 0)
    assert np.array_equal(classifier.decision_function(X) > 0, classifier.predict(X))

"""Test the documentation examples, the README output and the dataset descriptions."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import linfer as lf

ROOT = Path(__file__).parents[1]


def extract_code_blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize(
    "page",
    [path for path in sorted(ROOT.glob("docs/*.md")) if extract_code_blocks(path, "python")],
    ids=lambda path: path.name,
)
def test_docs_examples_run_and_produce_converged_fits(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    exec("\n".join(extract_code_blocks(page, "python")), namespace)
    assert capsys.readouterr().err == ""
    fits = {name: value for name, value in namespace.items() if type(value).__name__.endswith("Results")}
    searches = {name: value for name, value in namespace.items() if hasattr(value, "best_estimator_")}
    assert all(np.isfinite(search.cv_results_["mean_test_score"]).all() for search in searches.values())
    assert fits or searches, f"The examples in {page.name} define no results object or fitted search"
    assert [name for name, fit in fits.items() if not getattr(fit, "converged", True)] == []


def test_readme_example_matches_source_and_output(capsys):
    source = (ROOT / "docs" / "example.py").read_text()
    exec(source, {})
    assert extract_code_blocks(ROOT / "README.md", "python")[0] == source
    assert extract_code_blocks(ROOT / "README.md", "text")[0] == capsys.readouterr().out


@pytest.mark.parametrize("name", lf.datasets.names())
def test_dataset_description_lists_source_licence_and_columns(name):
    text = lf.datasets.describe(name)
    assert "Source:" in text and "Licence:" in text and all(column in text for column in lf.datasets.load(name))


def test_small_fit_imports_no_heavy_dependency():
    script = (ROOT / "docs" / "example.py").read_text()
    script += "import sys; assert not {'numba', 'matplotlib', 'scipy.stats', 'scipy.optimize'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0

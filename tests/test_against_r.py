"""linfer at its default settings against R's answers, which data/make_r.R computes."""

import json
from pathlib import Path

import numpy as np
import pytest

import linfer as lf

CASES = json.loads((Path(__file__).parent / "data" / "r.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_matches_r(name):
    case = CASES[name]
    scope = {"lf": lf, "np": np, **{data: lf.datasets.load(data) for data in lf.datasets.names()}}
    exec(case["code"], scope)
    for expression, expected in case["checks"].items():
        got = np.ravel(np.asarray(eval(expression, scope), float))
        expected = [np.nan if value == "NA" else value for value in expected]
        np.testing.assert_allclose(got, expected, case["rtol"], case["atol"], err_msg=expression)

"""Detection of expressions whose value for one row depends on other rows, by evaluating subsets of the rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from ..data.columns import Column
from ..errors import LinferError
from ..runtime import Array

# Evaluates the expression on row indices. The second argument names a column whose middle entry is set to missing.
SubsetEvaluator = Callable[[Array, str | None], Column]

STRIDED_ROWS = 40
NEIGHBOURHOOD_ROWS = 2001  # large enough to contain other rows of the middle row's group
RELATIVE_TOLERANCE = 1e-9  # vectorised and scalar code paths round differently
ABSOLUTE_TOLERANCE_RATIO = 1e-3  # absolute tolerance for values near zero, over RELATIVE_TOLERANCE * magnitude
INCOMPLETE_ROW_TRIALS = 3  # maximum number of incomplete rows that are evaluated singly


def find_row_dependence(evaluate: SubsetEvaluator, values: Column, inputs: Mapping[str, Column]) -> tuple[bool, bool]:
    """Return whether an expression is row-wise on complete rows, and whether it fills missing values from other rows.

    ``values`` are the expression's values on all rows, and ``inputs`` the columns that it reads.
    """
    is_complete = np.ones(len(values), bool)
    for column in inputs.values():
        is_complete &= True if column.missing_mask is None else ~column.missing_mask
    complete = np.flatnonzero(is_complete)
    first_column = np.nan_to_num(np.atleast_2d(values.values)[0], posinf=0, neginf=0)
    magnitude = float(np.abs(first_column).max())

    def is_reproduced(indices: Array, masked_column: str | None, expected: Column) -> bool:
        try:
            return _are_equal(evaluate(indices, masked_column), expected, magnitude)
        except LinferError:
            return False

    subsets = [complete[:: -max(len(complete) // STRIDED_ROWS, 2)]]
    if len(complete):
        subsets += [
            complete[[i]]
            for i in (first_column[complete].argmin(), first_column[complete].argmax(), len(complete) // 2)
        ]
    if not all(is_reproduced(indices, None, values.take(indices)) for indices in subsets if len(indices)):
        return False, False
    neighbourhood = np.arange(min(len(values), NEIGHBOURHOOD_ROWS))
    middle = neighbourhood[[len(neighbourhood) // 2]]
    for name in inputs:
        with suppress(LinferError):  # a function that rejects missing values does not impute them
            neighbourhood_value = evaluate(neighbourhood, name).take(middle)
            if neighbourhood_value.missing_mask is None and not is_reproduced(middle, name, neighbourhood_value):
                return True, True
    incomplete = np.flatnonzero(~is_complete)
    trial_indices = incomplete[:: len(incomplete) // INCOMPLETE_ROW_TRIALS + 1, None]
    return True, not all(is_reproduced(index, None, values.take(index)) for index in trial_indices)


def _are_equal(actual: Column, expected: Column, magnitude: float) -> bool:
    if actual.levels is None and expected.levels is None and actual.values.shape == expected.values.shape:
        absolute_tolerance = RELATIVE_TOLERANCE * ABSOLUTE_TOLERANCE_RATIO * magnitude
        return bool(np.allclose(actual.to_floats(), expected.to_floats(), RELATIVE_TOLERANCE, absolute_tolerance, True))
    if actual.values.ndim > 1 or expected.values.ndim > 1:
        return False
    left, right = (column.to_series().to_numpy(object, na_value=None).tolist() for column in (actual, expected))
    return bool(left == right)

"""Helpers that set variables to counterfactual values, for marginal effects and plots."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import Column, as_column, convert_days_to_timedelta
from ..errors import LinferError, suggest_name
from ..formula.spec import FormulaSpec
from ..solvers.mixed.estimate import MixedDetails
from .fit import Fit
from .statistics import saved_statistic


def require_formula_spec(fit: Fit, operation: str) -> FormulaSpec:
    """Return the formula specification of ``fit``, or raise an error that names ``operation``."""
    if not isinstance(fit.spec, FormulaSpec):
        raise LinferError(f"{operation} requires named variables. Fit the model with a formula.")
    return fit.spec


def check_variables(fit: Fit, names: Any) -> None:
    """Raise `LinferError` if any of ``names`` is not a variable of the model."""
    for name in names:
        if name not in fit.spec.variables:
            if isinstance(details := fit.estimate.details, MixedDetails) and name in details.groups:
                raise LinferError(
                    f"{name!r} is a grouping, and this result describes the population. For its levels use "
                    "random_effects, plot_random_effects or predict."
                )
            raise LinferError(f"{name!r} is not a variable of the model. {suggest_name(str(name), fit.spec.variables)}")


def make_constant_column(spec: FormulaSpec, name: str, value: Any, size: int) -> Column:
    """Return a column for variable ``name`` with ``value`` repeated ``size`` times."""
    return repeat_column(spec, name, [value], np.zeros(size, int))


def repeat_column(spec: FormulaSpec, name: str, values: Any, positions: np.ndarray) -> Column:
    """Return a column for variable ``name`` that contains ``values[positions]``, coerced to the variable's type."""
    series = pd.Series(list(values))
    if spec.types[name].kind == "category":  # levels can have any type, such as intervals
        series = series.astype(object).astype("category")
    if spec.types[name].kind.endswith("date") and series.dtype.kind != "M":
        series = pd.to_datetime(series)
    column = as_column(name, series)
    if column.missing_mask is not None:
        raise LinferError(f"The values for {name!r} contain a missing value.")
    return spec.coerce_types({name: column}, spec.list_expressions())[name].take(positions)


def shift_column(column: Column, amount: Any) -> Column:
    """Return a continuous ``column`` plus ``amount``. For dates, ``amount`` is in days."""
    original = None if column.kind == "number" else column.original + convert_days_to_timedelta(amount)
    return replace(
        column, values=column.values + np.asarray(amount, float), original=original, is_integer=False, exact_values=None
    )


def get_levels(fit: Fit, name: str) -> list[Any] | None:
    """Return the levels of a categorical variable in coding order, or None for a continuous variable."""
    spec = require_formula_spec(fit, "This operation")
    if spec.is_continuous(name):
        return None
    return (
        spec.get_coded_levels(name)
        or fit.require_training_data("This result").model_frame.columns[name].to_categorical().levels
    )


@saved_statistic("typical_values")
def get_reference_values(fit: Fit) -> dict[str, Any]:
    """Return the mean of each continuous variable, and the most frequent level of each factor."""
    spec, data = fit.spec, fit.require_training_data("This result")
    summaries = data.map_rows(lambda model_frame, rows: spec.summarize_variables(model_frame))

    def find_modal_level(name: str) -> Any:
        return max(
            data.model_frame.columns[name].to_categorical().levels or (),
            key=lambda level: summaries[name].get(level, 0),
        )

    return {
        name: find_modal_level(name)
        if isinstance(summary, dict)
        else data.model_frame.columns[name].convert_from_numeric(float(summary[0] / summary[1]))
        for name, summary in summaries.items()
    }

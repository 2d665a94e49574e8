"""Marginal effects: the average change of the prediction with a variable, through all terms that contain it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import Column, as_numeric_column
from ..data.model_frame import ModelFrame
from ..data.rows import Dataset
from ..errors import LinferError, check_choice
from ..objective.links import LINKS
from ..runtime import Array, ignore_float_errors
from . import scenarios
from .effect_averages import select_averager
from .factor_effects import FactorGradients, compute_factor_errors
from .fit import Fit
from .prediction import is_link_scale
from .wald import Contrasts, build_contrasts, compute_estimable_mask


class MarginalEffects(Contrasts):
    """Average marginal effects, with delta-method standard errors. See `summary_frame`."""

    @property
    def margeff(self) -> Array:
        """The marginal effects."""
        return self._effect.copy()

    @property
    def margeff_se(self) -> Array:
        """The standard errors of the marginal effects."""
        return self._sd.copy()


@ignore_float_errors
def compute_marginal_effects(
    fit: Fit, variables: Any, at: Any, by: Column | None, which: str, dummy: bool
) -> MarginalEffects:
    """Compute average derivatives for continuous variables, and contrasts with the reference level for factors.

    Parameters
    ----------
    variables
        A variable name, several names, or None for all the variables of the model.
    at
        None or "overall" for the observed values, "mean" for the means of the continuous variables, or a mapping
        from variable names to one or more values.
    by
        A categorical column. The effects are averaged within each of its levels.
    which
        The scale of the prediction: response or link.
    dummy
        Whether a 0/1 variable gets a discrete difference instead of a derivative.
    """
    data = fit.require_training_data("Marginal effects")
    link = LINKS["identity"] if is_link_scale(which) else fit.family.link
    names = fit.spec.variables if variables is None else [variables] if isinstance(variables, str) else list(variables)
    scenarios.check_variables(fit, names)
    if not names:
        raise LinferError("The model has no variable, so it has no marginal effect.")
    if fit.output_labels and is_link_scale(which):
        raise LinferError("The effects of this model are on the probabilities or shares. On the link scale use params.")
    settings, decisions, by_name = _list_settings(fit, at), dict[Any, Any](), None if by is None else by.name
    varied_names = [name for name in settings[0] if isinstance(at, Mapping) and np.ndim(at[name])]
    averager_type = select_averager(fit, is_link_scale(which))

    def sum_effects(local_fit: Fit, by: Column | None) -> dict[Any, list[Any]]:
        """Return ``[nobs, nobs * value, nobs * gradient]`` for each effect, over the rows of ``local_fit``."""
        sums, model_frame = {}, local_fit.require_in_memory_data("").model_frame
        for i, setting in enumerate(settings):
            columns, rows = dict(model_frame.columns), local_fit.rows
            if setting:
                spec = scenarios.require_formula_spec(fit, "at=")
                changes = {
                    name: scenarios.make_constant_column(spec, name, value, rows.size)
                    for name, value in setting.items()
                }
                columns = spec.replace_columns(columns, changes)
                offsets = {
                    link.role: as_numeric_column(link.role, link.evaluate(column.as_numeric(link.role)))
                    for name, column in changes.items()
                    for link in spec.get_offset_links(name)
                }
                changed_frame = replace(model_frame, options=model_frame.options | offsets)
                rows = fit.expand_predictors(
                    spec.build_dataset(changed_frame, spec.evaluate_predictors(columns, rows.size))
                )
            for group_key, indices in _iterate_groups(by):
                averager = averager_type(local_fit, link, columns, rows, indices, dummy, decisions.setdefault(i, {}))
                for label, value, gradient in itertools.chain.from_iterable(map(averager.compute_effects, names)):
                    for k, class_key in enumerate([(level,) for level in fit.output_labels] or [()]):
                        parts = (1, value[k], gradient[k]) if class_key else (1, value, gradient)
                        key = (*group_key, *(setting[name] for name in varied_names), *class_key, label)
                        sums[key] = [averager.rows.nobs * part for part in parts]
        return sums

    def sum_partition_effects(model_frame: ModelFrame, rows: Dataset) -> dict[Any, list[Any]]:
        columns = {column.name: column for column in (*model_frame.columns.values(), *model_frame.options.values())}
        return sum_effects(
            fit.with_rows(model_frame, rows), None if by_name is None else columns[by_name].to_categorical()
        )

    # For a Dask frame, representative rows determine the order of the effects and the treatment of each variable.
    totals = sum_effects(fit.with_representative_rows(), by)
    if fit.is_partitioned:
        totals |= data.map_rows(sum_partition_effects)
    if not totals:
        raise LinferError(f"{', '.join(map(repr, names))} took one value in the fit, so there is no effect to measure.")
    index_names = [
        *([] if by is None else [by.name]),
        *varied_names,
        *fit.spec.response.names[: bool(fit.output_labels)],
        None,
    ]
    effects = _build_effects(
        fit,
        {key: (1 / count * value, 1 / count * gradient) for key, (count, value, gradient) in totals.items()},
        index_names,
    )
    effects.note = fit.kind.population_note
    return effects


def _build_effects(fit: Fit, averages: dict[Any, tuple[Any, Any]], index_names: list[Any]) -> MarginalEffects:
    """Return the table of the ``averages``: a value and a gradient by key, or those of a large factor's levels."""

    def build_labels(keys: list[Any]) -> Any:
        return pd.MultiIndex.from_tuples(keys, names=index_names) if index_names[1:] else [name for (name,) in keys]

    single = {key: parts for key, parts in averages.items() if not isinstance(parts[1], FactorGradients)}
    values = np.array([value for value, _ in single.values()])
    gradients = np.array([gradient for _, gradient in single.values()]).reshape(len(single), len(fit.params))
    is_estimable = compute_estimable_mask(fit, gradients) | np.isnan(values)
    labels, values, errors, df, _ = build_contrasts(fit, build_labels(list(single)), values, gradients, is_estimable)
    if len(single) == len(averages):
        return MarginalEffects(labels, values, errors, df)
    single_rows, table_rows = iter(zip(single, values, errors, strict=True)), list[Any]()
    for key, (level_values, gradient) in averages.items():
        if key in single:
            table_rows.append(next(single_rows))
        else:
            level_keys = [(*key[:-1], label) for label in key[-1]]
            table_rows += zip(level_keys, level_values, compute_factor_errors(fit, gradient), strict=True)
    keys, *columns = zip(*table_rows, strict=True)
    values, errors = np.array(columns)
    return MarginalEffects(build_labels(list(keys)), values, errors, df)


def _list_settings(fit: Fit, at: Any) -> list[dict[str, Any]]:
    """Expand ``at`` into one mapping from variable name to value for each combination of values."""
    if isinstance(at, Mapping):
        scenarios.check_variables(fit, at)
        choices = [values if np.ndim(values) else [values] for values in at.values()]
        return [dict(zip(at, values, strict=True)) for values in itertools.product(*choices)]
    check_choice("at", at, (None, "overall", "mean"))
    if at != "mean":
        return [{}]
    scenarios.require_formula_spec(fit, "at=")
    return [
        {
            name: scenarios.get_reference_values(fit)[name]
            for name in fit.spec.variables
            if scenarios.get_levels(fit, name) is None
        }
    ]


def _iterate_groups(by: Column | None) -> Iterator[tuple[tuple[Any, ...], Array | None]]:
    """Yield the index key and row indices of each level of ``by``; without ``by``, ``((), None)`` for all rows."""
    if by is None:
        yield (), None
    else:
        yield from (((level,), np.flatnonzero(by.values == i)) for i, level in enumerate(by.levels or ()))

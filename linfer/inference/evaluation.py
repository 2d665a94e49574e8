"""Predictive performance of a fit on new data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..data.frames import Frame, is_partitioned
from ..data.model_frame import ModelFrame
from ..data.partitions import Partitions, attach_option_columns
from ..data.rows import Chunk, Dataset
from ..errors import LinferError
from ..formula.spec import list_required_columns
from ..runtime import Array, ignore_float_errors
from . import scenarios
from .absorbed.prediction import compute_estimable_eta
from .fit import Fit
from .prediction import compute_linear_predictor


def build_partitioned_dataset(
    fit: Fit, new_data: Any, row_options: Mapping[str, Any], with_response: bool = False
) -> tuple[Partitions, dict[str, str]]:
    """Return the columns of a Dask frame that ``fit`` needs, and the column name of each of ``row_options``."""
    spec, source_frame = scenarios.require_formula_spec(fit, "A Dask frame"), Frame(new_data)
    frame, option_columns = attach_option_columns(
        new_data, {role: value for role, value in row_options.items() if value is not None}
    )
    formula_columns = list(source_frame.read_columns(list_required_columns(spec.list_expressions(with_response))))
    source_columns = [name for name in spec.sources.values() if name and name in source_frame]
    columns = [*formula_columns, *option_columns.values(), *source_columns] or source_frame.names[:1]
    return Partitions(frame, columns), option_columns


def build_observed_dataset(fit: Fit, new_data: Any, row_options: Mapping[str, Any]) -> tuple[ModelFrame, Dataset]:
    """Return the complete cases of ``new_data``, with their responses and weights."""
    roles = [
        role for role in ("weights", "freq_weights") if role in fit.spec.sources or row_options.get(role) is not None
    ]
    model_frame, rows = fit.spec.read_new_data(new_data, row_options, with_response=True, optional=roles)
    for role in roles:
        if role not in model_frame.options:
            raise LinferError(f"The model has {role}, so the new data need them too: pass {role}=.")
    if rows.size:
        fit.kind.check_response(fit, rows)
    return model_frame, fit.expand_predictors(rows)


@ignore_float_errors
def evaluate_fit(fit: Fit, new_data: Any, row_options: Mapping[str, Any]) -> pd.Series:
    """Return ``nobs``, the accuracy or the R², RMSE and MAE, and any held-out loss of ``fit`` on ``new_data``."""
    if is_partitioned(new_data):
        (partitions, option_columns), detached_fit = (
            build_partitioned_dataset(fit, new_data, row_options, True),
            fit.with_rows(None, None),
        )
        sums = partitions.map_reduce(
            lambda partition: _sum_metrics(detached_fit, partition.table, option_columns),
            lambda a, b: np.vstack([a, b]),
        )
    else:
        sums = _sum_metrics(fit, new_data, row_options)
    if sums is None:
        raise LinferError("The new data have no complete row with a prediction to evaluate.")
    (nobs, weight_sum, _, _, correct_weight, squared_error, absolute_error, deviance) = sums.sum(axis=0)
    if fit.kind.is_classifier:
        metrics = {"accuracy": correct_weight / weight_sum}
    elif fit.output_labels:
        metrics = {}
    else:
        partition_weights, means, within_tss = sums[:, 1:4].T
        tss = within_tss.sum() + partition_weights @ (means - partition_weights @ means / weight_sum) ** 2
        metrics = {
            "rsquared": 1 - squared_error / tss if tss else np.nan,
            "rmse": np.sqrt(squared_error / weight_sum),
            "mae": absolute_error / weight_sum,
        }
    for name, value in fit.kind.label_held_out_loss(fit, deviance).items():
        metrics |= {name: value, f"mean_{name}": value / nobs}
    return pd.Series({"nobs": nobs} | metrics)


def _sum_metrics(fit: Fit, new_data: Any, row_options: Mapping[str, Any]) -> Array | None:
    """Return the sufficient statistics (1, 8) of ``new_data``, or None if no complete row has weight.

    The columns are the observation count, the weight sum, the mean response, and the weighted sums of the squared
    deviations from that mean, correct predictions, squared errors, absolute errors and unit losses.
    """
    _, rows = build_observed_dataset(fit, new_data, row_options)
    if not rows.size or not rows.weight_sum:
        return None
    if fit.spec.absorbed:  # rows without a prediction are counted in a warning, and left out
        rows = rows.take(np.flatnonzero(~np.isnan(compute_estimable_eta(fit, rows))))
        if not rows.size:
            return None
    mean = rows.map_reduce(lambda chunk: chunk.weighted_sum(np.atleast_2d(chunk.y)[0])) / rows.weight_sum
    rows = rows.with_columns(
        {
            "~eta": rows.map_concatenate(fit.compute_eta)
            if fit.has_stacked_design or fit.spec.absorbed
            else compute_linear_predictor(fit, rows)
        }
    )

    def sum_chunk(chunk: Chunk) -> Array:
        error, unit_loss = fit.kind.score_rows(fit, chunk, chunk.columns["~eta"])
        observation_count = chunk.frequency_weighted_sum(1.0 * (chunk.apply_weights(np.ones(chunk.size)) > 0))
        summands = ((np.atleast_2d(chunk.y)[0] - mean) ** 2, 1.0 * (error == 0), error**2, np.abs(error), unit_loss)
        return np.array([observation_count, *(chunk.weighted_sum(values) for values in summands)])

    nobs, *weighted_sums = rows.map_reduce(sum_chunk)
    return np.array([[nobs, rows.weight_sum, mean, *weighted_sums]])

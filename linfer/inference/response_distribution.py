"""The fitted distribution of each row's response: probabilities, simulation and quantile residuals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..data.rows import Chunk, Dataset
from ..errors import LinferError, check_choice, check_number
from ..objective.distributions.base import Distribution
from ..runtime import Array, check_memory, ignore_float_errors
from .fit import Fit

MIN_PROBABILITY, MAX_PROBABILITY = 1e-300, 1 - 1e-16  # keep normal quantiles finite


def _get_weight(chunk: Chunk) -> Any:
    return chunk.trials if chunk.trials is not None else chunk.precision


def is_discrete(fit: Fit) -> bool:
    loss = fit.estimate.loss
    return loss.is_discrete if isinstance(loss, Distribution) else fit.family.discrete


def compute_cdf_limits(fit: Fit, chunk: Chunk, values: Array) -> Array:
    """Return ``P(y < values)`` and ``P(y <= values)``, (2, rows)."""
    loss, family, eta = fit.estimate.loss, fit.family, fit.compute_eta(chunk)
    if isinstance(loss, Distribution):
        return np.array([loss.compute_left_limit(chunk, eta, values), loss.compute_cdf(chunk, eta, values)])
    mu, weight = family.link.inverse(eta), _get_weight(chunk)
    upper = family.cdf(values, mu, weight, fit.scale)
    if not family.discrete:
        return np.array([np.where(values == 0, 0, upper) if family.edges else upper, upper])
    return np.array([family.cdf(values - (1 / weight if family.is_rate else 1.0), mu, weight, fit.scale), upper])


@ignore_float_errors
def compute_quantile_residuals(fit: Fit, seed: int) -> Array:
    """Return randomised quantile residuals ``Phi⁻¹(F(y))``, shape (n,), where ``F`` is the fitted CDF.

    Where ``F`` is discontinuous at ``y``, the probability is drawn uniformly between its left and right limits.
    """
    fit.require_in_memory_data("resid_quantile")
    lower, upper = fit.rows.map_concatenate(lambda chunk: compute_cdf_limits(fit, chunk, chunk.y))
    probabilities = lower + np.random.default_rng(seed).random(len(lower)) * (upper - lower)
    return special.ndtri(np.clip(probabilities, MIN_PROBABILITY, MAX_PROBABILITY))


def compute_count_probabilities(fit: Fit, chunk: Chunk, counts: Array) -> Array:
    """Return the probabilities (counts, rows) of each number of events."""
    divisor = 1.0 if isinstance(fit.estimate.loss, Distribution) else _get_weight(chunk)
    return np.array(
        [np.diff(compute_cdf_limits(fit, chunk, np.full(chunk.size, count) / divisor), axis=0)[0] for count in counts]
    ).clip(0)


def require_counts(fit: Fit, operation: str) -> None:
    if not (is_discrete(fit) and fit.family.has_likelihood):
        raise LinferError(
            f"{operation} needs the distribution of a discrete response, and {fit.estimate.loss.name} has none."
        )


def _read_rows(fit: Fit, new: Any, row_options: Mapping[str, Any]) -> tuple[Dataset, Any, pd.Index]:
    """Return the complete rows of ``new``, the function that expands values to all rows, and those rows' index."""
    if new is None:
        if passed := [option for option, value in row_options.items() if value is not None]:
            raise LinferError(f"{passed[0]}= applies only to new data. Pass new= as well.")
        return fit.rows, np.asarray, fit.require_in_memory_data("This result").model_frame.index
    if fit.spec.response.is_paired and row_options.get("weights") is None:
        raise LinferError("The distribution of new rows depends on their trials. Pass those as weights=.")
    model_frame, rows = fit.spec.read_new_data(new, row_options, optional=["weights"])
    if not rows.size:
        raise LinferError("The new data have no row without missing values.")
    return fit.expand_predictors(rows), model_frame.expand_to_all_rows, model_frame.labels


@ignore_float_errors
def predict_probabilities(fit: Fit, new: Any, values: Any, row_options: Mapping[str, Any]) -> pd.DataFrame:
    """Return the probability of each of ``values``: by default the levels, or the counts up to the largest fitted."""
    require_counts(fit, "predict_probabilities")
    (rows, expand, index), levels = _read_rows(fit, new, row_options), fit.output_labels
    if values is None:
        values = levels or np.arange(round(find_largest_count(fit)) + 1)
    labels = list(values) if np.ndim(values) else [values]
    for label in labels:
        if levels:
            check_choice("values", label, levels)
        else:
            check_number("values", label, -1, integer=True)
    check_memory(3 * rows.size * len(labels), f"The probabilities of {len(labels):,} values", "Pass fewer as values=.")
    counts = np.array([levels.index(label) for label in labels] if levels else labels, float)
    probabilities = rows.map_concatenate(lambda chunk: compute_count_probabilities(fit, chunk, counts), len(counts))
    return pd.DataFrame(expand(probabilities).T, index, pd.Index(labels, tupleize_cols=False))


def read_counts(fit: Fit, chunk: Chunk) -> Array:
    """Return each row's number of events, or the index of its level."""
    return np.rint(chunk.y if isinstance(fit.estimate.loss, Distribution) else chunk.y * _get_weight(chunk))


def find_largest_count(fit: Fit) -> float:
    rows = fit.require_training_data("predict_probabilities without values=").problem.rows
    return rows.compute_range(lambda chunk: read_counts(fit, chunk))[1]


@ignore_float_errors
def simulate_responses(fit: Fit, new: Any, seed: int, row_options: Mapping[str, Any]) -> Any:
    """Return one random response for each row, at the estimates."""
    check_number("seed", seed, -1, integer=True)
    if not fit.family.has_likelihood:
        raise LinferError(f"{fit.family.name} has no distribution to simulate. Choose a family with a likelihood.")
    (rows, expand, index), loss, rng = (
        _read_rows(fit, new, row_options),
        fit.estimate.loss,
        np.random.default_rng(int(seed)),
    )
    eta, rows = rows.map_concatenate(fit.compute_eta), rows.materialize()
    chunk, response = Chunk(rows.design, rows.columns, rows.size), fit.spec.response
    if isinstance(loss, Distribution):
        draws = expand(loss.draw(rng, chunk, eta))
    else:
        draws = expand(fit.family.draw(rng, fit.family.link.inverse(eta), _get_weight(chunk), fit.scale))
    if response.is_joint:
        return pd.DataFrame(draws.T, index, fit.output_labels)
    if fit.output_labels:
        draws = pd.Categorical.from_codes(np.nan_to_num(draws, nan=-1).astype(int), fit.output_labels, ordered=True)
    return pd.Series(draws, index, name=response.names[0])

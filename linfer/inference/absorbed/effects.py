"""The absorbed effects as users read them, and the fit at their average."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from ...data.rows import Chunk
from ...formula.spec import Term
from ...linalg.absorbed.design import add_effects
from ...linalg.blocks import Block
from ...linalg.design import Design
from ...linalg.gram import Covariance
from ...runtime import Array
from ..fit import Fit
from .equations import get_absorbed_state

NULL_VECTOR_COUNT = 2  # a row that is not estimable passes for one with a probability of about 1e-8
NULL_VECTOR_TOLERANCE = 1e-12  # of their projection
ESTIMABILITY_TOLERANCE = 1e-4  # for null vectors whose entries are about 1


def normalise_effects(fit: Fit) -> Array:
    """Return the effects (m,) with a reference level of zero in each later grouping, as fixest reports them."""
    return get_absorbed_state(fit, "The effects").system.graph.normalise(fit.absorbed_estimates.effects)


def draw_null_vectors(fit: Fit) -> Array:
    """Return random ``v`` (k, m) with ``D v = 0``, scaled so that ``|d'v| > 1`` where a row ``d`` is not estimable."""
    system = get_absorbed_state(fit, "Prediction").system
    return system.draw_null_vectors(NULL_VECTOR_COUNT, NULL_VECTOR_TOLERANCE) / ESTIMABILITY_TOLERANCE


def label_effects(fit: Fit) -> dict[str, pd.Series]:
    """Return the effects by level: intercepts under a grouping's name, and slopes under ``name[variable]``."""
    effects, series = fit.get_statistic("normalised_effects"), {}
    for grouping, slices in zip(fit.spec.absorbed, fit.absorbed_design.slices, strict=True):
        names = [grouping.name, *(f"{grouping.name}[{effect}]" for effect in grouping.effect_names[1:])]
        for name, levels in zip(names, slices, strict=True):
            series[name] = pd.Series(effects[levels], grouping.build_index(), name=name, copy=True)
    return series


def add_intercept(fit: Fit) -> Fit:
    """Return the same fit with a last coefficient for the mean effect, and with the effects centred.

    The fitted mean at the columns' means is uncorrelated with the coefficients, and has its model-based variance.
    """
    spec, estimate, details, size = fit.spec, fit.estimate, fit.absorbed_estimates, len(fit.spec.names)

    def extend_design(design: Design) -> Design:
        return replace(design, blocks=(*design.blocks, Block(())), intercept=size)

    def extend_directions(directions: Array) -> Array:
        return np.concatenate([directions, -(details.column_means @ directions)[None]])

    def extend_covariance(covariance: Covariance, scale: float) -> Covariance:
        right = None if covariance.right_factor is None else extend_directions(covariance.right_factor)
        mean_error = np.append(np.zeros(size), np.sqrt(scale / details.weight_sum))
        return Covariance(extend_directions(covariance.left_factor), None, right).add_outer_product(mean_error)

    effects = details.effects.copy()
    effects[fit.absorbed_design.slices[0][0]] -= details.mean_effect
    smoothing, null_vector = estimate.smoothing, estimate.null_space_vector
    if smoothing is not None and smoothing.biases is not None:
        smoothing = replace(smoothing, biases=extend_directions(smoothing.biases))
    robust = fit.robust and replace(fit.robust, covariance=extend_covariance(fit.robust.covariance, fit.scale))
    if robust is not None and robust.moments is not None:
        robust.moments = replace(robust.moments, root=extend_directions(robust.moments.root))
    data = fit.data and replace(
        fit.data, problem=replace(fit.data.problem, rows=fit.rows.with_design(extend_design(fit.rows.design)))
    )
    return replace(
        fit,
        spec=replace(
            spec,
            names=[*spec.names, "Intercept"],
            terms=[*spec.terms, Term("Intercept", (), size, size + 1, -1)],
            design=extend_design(spec.design),
        ),
        estimate=replace(
            estimate,
            coef=np.append(estimate.coef, details.mean_effect),
            cov_unscaled=extend_covariance(estimate.cov_unscaled, 1.0),
            edf=np.append(estimate.edf, 1.0),
            aliased=np.append(estimate.aliased, False),
            null_space_vector=None if null_vector is None else extend_directions(null_vector),
            smoothing=smoothing,
            details=replace(details, effects=effects, rank=details.rank - 1, mean_effect=0.0),
        ),
        robust=robust,
        data=data,
    )


def sum_effect_gradients(fit: Fit, chunk: Chunk, weights: Array) -> Array:
    """Return the gradient (p,) of the weighted sum of the rows' effects, which move as the coefficients do.

    ``fit`` comes from `add_intercept`, so the mean effect is held fixed.
    """
    table = get_absorbed_state(fit, "Marginal effects").within_columns.table
    slopes = add_effects(
        np.zeros((table.shape[1], chunk.size)), fit.absorbed_design.read(chunk.columns, chunk.size), table
    )
    return np.append(slopes @ weights + fit.absorbed_estimates.column_means * weights.sum(), 0.0)

"""Adaptive Gauss-Hermite quadrature over one scalar random effect (Liu and Pierce 1994).

For a level with the mode ``u``, the curvature ``H`` and ``Q(u) = deviance + u²``, the nodes are
``u + z sqrt(scale / H)``. The criterion is Laplace's plus the *correction* ::

    -2 log sum(weight * exp((z² - (Q(node) - Q(u)) / scale) / 2))
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from ...objective.losses import Likelihood
from ...runtime import Array
from .design import RandomChunk
from .modes import EffectObjective

MAX_NODE_VALUES = 2**16  # rows times nodes that are evaluated at once, few enough to stay in cache


class QuadratureCorrection(NamedTuple):
    """The correction, and its partial derivatives.

    Attributes
    ----------
    mode_gradient, log_curvature_gradient
        The derivatives (levels,) in each mode and in the logarithm of each curvature.
    variance_gradient, coef_gradient, shape_gradient, log_scale_gradient
        The derivatives in the relative variance, the coefficients (p,), the shape and the log dispersion, at fixed
        curvatures and modes of ``b``.
    """

    value: float
    mode_gradient: Array
    log_curvature_gradient: Array
    variance_gradient: float
    coef_gradient: Array
    shape_gradient: float
    log_scale_gradient: float


def compute_quadrature_correction(
    objective: EffectObjective,
    effects: Array,
    variances: Array,
    scale: float,
    node_count: int,
    shifted_losses: Sequence[tuple[float, Likelihood]],
) -> QuadratureCorrection:
    """Return the correction at the modes ``effects``, which have the inverse curvatures ``variances``, both (levels,).

    ``shifted_losses`` holds the weights and losses of a finite difference in the shape, if that is estimated.
    """
    design, loss, coef, root = objective.design, objective.loss, objective.coef, float(objective.roots.root[0][0, 0])
    standard_nodes, weights = special.roots_hermitenorm(node_count)
    standard_nodes, weights = standard_nodes[weights > 0, None], weights[weights > 0, None]
    offsets = np.vstack([np.zeros(len(effects)), standard_nodes * np.sqrt(scale * variances)])  # the mode comes first
    nodes = effects + offsets

    def iterate_derivatives(random_chunk: RandomChunk, row_loss: Likelihood) -> Iterator[tuple[slice, Array, Array]]:
        """Yield batches of nodes, with each row's weighted deviance and score there, (nodes, rows)."""
        chunk = random_chunk.chunk
        fixed_eta, batch_size = chunk.compute_eta(coef), max(MAX_NODE_VALUES // chunk.size, 1)
        for start in range(0, len(nodes), batch_size):
            batch = slice(start, start + batch_size)
            eta = fixed_eta + random_chunk.matvec([root * nodes[batch, None]])
            value, score, _, _ = row_loss.compute_derivatives_from_values(np.tile(chunk.y, len(eta)), eta.ravel(), None)
            if not np.isfinite(value.sum() + score.sum()):  # a node outside the domain has zero density
                is_valid = np.isfinite(value + score)
                value, score = np.where(is_valid, value, np.inf), np.where(is_valid, score, 0)
            yield batch, chunk.apply_weights(value.reshape(eta.shape)), chunk.apply_weights(score.reshape(eta.shape))

    def sum_by_level(row_loss: Likelihood, random_chunk: RandomChunk) -> Array:
        """Return the deviance and the score of each level at each node, (2, nodes, levels)."""
        sums, codes = np.empty((2, *nodes.shape)), random_chunk.levels[0].codes.astype(np.intp)
        slopes = random_chunk.levels[0].values
        for batch, values, scores in iterate_derivatives(random_chunk, row_loss):
            for target, summands in zip(sums, (values, scores if slopes is None else scores * slopes), strict=True):
                target[batch] = [np.bincount(codes, row, len(effects)) for row in summands]
        return sums

    deviances, scores = design.map_reduce(partial(sum_by_level, loss))
    objectives = (deviances + nodes**2) / scale
    excess = objectives[1:] - objectives[0]
    log_terms = np.log(weights / weights.sum()) + (standard_nodes**2 - excess) / 2
    terms = np.exp(log_terms - (largest := log_terms.max(axis=0)))
    totals = terms.sum(axis=0)
    # A derivative of the correction is its posterior mean over the nodes, minus its value at the mode.
    contrasts = np.vstack([-np.ones(len(effects)), terms / totals])

    def sum_coef_scores(random_chunk: RandomChunk) -> Array:
        codes, total = random_chunk.levels[0].codes, np.zeros(random_chunk.chunk.size)
        for batch, _, row_scores in iterate_derivatives(random_chunk, loss):
            total += np.einsum("ki,ki->i", contrasts[batch].take(codes, axis=1), row_scores)
        return random_chunk.chunk.X.rmatvec(total)

    def sum_contrast(values: Array) -> float:
        return float((contrasts * values).sum(where=contrasts != 0))

    slopes = 2 * (nodes - root * scores) / scale
    mode_gradient = (contrasts * slopes).sum(axis=0)
    log_curvature_gradient = -(contrasts * slopes * offsets).sum(axis=0) / 2
    shape_gradient = sum(
        weight * sum_contrast(design.map_reduce(partial(sum_by_level, shifted))[0])
        for weight, shifted in shifted_losses
    )
    return QuadratureCorrection(
        value=-2 * float((largest + np.log(totals)).sum()),
        mode_gradient=mode_gradient,
        log_curvature_gradient=log_curvature_gradient,
        variance_gradient=-sum_contrast(nodes * scores) / (root * scale) - mode_gradient @ effects / (2 * root**2),
        coef_gradient=-2 * design.map_reduce(sum_coef_scores) / scale,
        shape_gradient=shape_gradient / scale,
        log_scale_gradient=-sum_contrast(objectives) - float(log_curvature_gradient.sum()),
    )

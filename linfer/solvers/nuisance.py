"""Nuisance parameters whose estimation error affects the coefficients: the Beta precision and the MM scale."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..data.rows import Chunk, Dataset
from ..linalg.gram import Covariance
from ..objective.extended_families import ExtendedFamily
from ..objective.families import Family
from ..objective.losses import Likelihood
from ..runtime import Array


@dataclass(frozen=True, eq=False)
class Nuisance:
    """The efficient score of a row is ``x * score - loading * compute_score(row)``.

    Attributes
    ----------
    compute_score
        The nuisance parameter's estimating function for each row of a chunk, (rows,), without prior weights.
    loading
        The cross derivative (p,) divided by the derivative with respect to the nuisance parameter.
    inverse
        The coefficients' block of the inverse joint information: the bread for the efficient score.
    variance_adjustment
        Added to the sum of squared nuisance scores by ``cov_type="lmrob"``.
    """

    compute_score: Callable[[Chunk], Array]
    loading: Array
    inverse: Covariance
    variance_adjustment: float = 0.0


def sum_shape_information(rows: Dataset, family: Family, compute_eta: Callable[[Chunk], Array]) -> tuple[Array, float]:
    """Return the Fisher information between the coefficients and a correlated shape, (p,), and that of the shape."""
    assert isinstance(family, ExtendedFamily)

    def sum_chunk(chunk: Chunk) -> tuple[Array, float]:
        mu = family.link.inverse(eta := compute_eta(chunk))
        cross_information, information = family.compute_expected_shape_information(mu)
        cross_sums = chunk.X.rmatvec(chunk.apply_weights(cross_information * family.link.slope(eta, mu)))
        return cross_sums, chunk.weighted_sum(information)

    cross_information, information = rows.map_reduce(sum_chunk)
    return cross_information, information


def build_shape_nuisance(
    rows: Dataset, loss: Likelihood, coef: Array, inverse: Covariance, lost_information: float = 0.0
) -> tuple[Nuisance, Array]:
    """Return the nuisance of a correlated shape, and the ``u`` (p,) that makes the covariance ``inverse + u u'``.

    ``lost_information`` is the part of the shape's information that absorbed effects take.
    """
    cross, information = sum_shape_information(rows, loss.family, lambda chunk: chunk.compute_eta(coef))
    information, regression = information - lost_information, inverse.matvec(cross)
    direction = regression / np.sqrt(information - cross @ regression)
    compute_score = partial(_compute_shape_score, loss.family, coef)
    return Nuisance(compute_score, cross / information, inverse.add_outer_product(direction)), direction


def _compute_shape_score(family: Family, coef: Array, chunk: Chunk) -> Array:
    assert isinstance(family, ExtendedFamily)
    return family.compute_shape_derivatives(chunk.y, family.link.inverse(chunk.compute_eta(coef)), 1.0, 1.0).score[0]

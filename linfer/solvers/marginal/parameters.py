"""The parameter vector of the marginal likelihood.

In order, it holds the covariances of the effects, the variance ``scale / sp`` of each smooth, any shape parameter, any
dispersion, and, unless they are profiled out, the coefficients. The variances enter linearly, so that zero is an
ordinary point of the feasible set.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...linalg.grouped.effects import GroupEffects
from ...runtime import Array
from .cones import build_symmetric_basis, decompose_covariance

VARIANCE_FLOOR = 1e-8  # relative to a level's sampling variance; keeps the root of a singular matrix invertible


class CovarianceBlock(NamedTuple):
    """A covariance matrix: its grouping's index, its ``effects`` in that grouping and its ``parameters``."""

    term: str
    grouping: int
    effects: slice
    parameters: slice
    level_count: int

    @property
    def size(self) -> int:
        return self.effects.stop - self.effects.start


class CovarianceRoots(NamedTuple):
    """For each grouping, ``L`` with ``L L'`` equal to its relative covariance, raised to the floor.

    ``inverse`` is the inverse of ``L``. ``exact`` has zero columns in place of those on the floor.
    """

    root: list[Array]
    inverse: list[Array]
    exact: list[Array]

    @property
    def transposed(self) -> list[Array]:
        return [root.T for root in self.root]

    @property
    def inverse_transposed(self) -> list[Array]:
        return [inverse.T for inverse in self.inverse]


class ParameterLayout:
    """The slices of the parameter vector.

    Attributes
    ----------
    bases
        For each grouping, the derivatives (parameters, q, q) of its covariance in its ``grouping_slices``.
    variances
        The covariances and the smooths' variances.
    """

    def __init__(
        self, groupings: Sequence[GroupEffects], smooth_count: int, has_shape: bool, has_scale: bool, coef_count: int
    ) -> None:
        self.blocks, self.bases, self.grouping_slices = list[CovarianceBlock](), list[Array](), list[slice]()
        stop = 0
        for index, grouping in enumerate(groupings):
            grouping_start, bases = stop, []
            for term, effects in grouping.blocks:
                block_basis = build_symmetric_basis(effects.stop - effects.start)
                bases.append(np.zeros((len(block_basis), grouping.design.size, grouping.design.size)))
                bases[-1][:, effects, effects] = block_basis
                parameters = slice(stop, stop + len(block_basis))
                self.blocks.append(CovarianceBlock(term, index, effects, parameters, grouping.level_count))
                stop += len(block_basis)
            self.bases.append(np.concatenate(bases))
            self.grouping_slices.append(slice(grouping_start, stop))
        offsets = list(itertools.accumulate([0, stop, smooth_count, has_shape, has_scale, coef_count]))
        self.covariances, self.smooths, self.shape, self.scale, self.coef = (slice(*ends) for ends in pairwise(offsets))
        self.variances, self.size = slice(0, self.smooths.stop), offsets[-1]
        self.has_shape, self.has_scale = has_shape, has_scale
        self.cones = [(block.parameters, block.size) for block in self.blocks if block.size > 1]

    def get_scale(self, point: Array) -> float:
        return float(point[self.scale.start]) if self.has_scale else 1.0

    def build_covariances(self, point: Array) -> list[Array]:
        """Return each grouping's covariance matrix (q, q)."""
        pairs = zip(self.grouping_slices, self.bases, strict=True)
        return [np.tensordot(point[indices], basis, 1) for indices, basis in pairs]

    def build_diagonal_point(self, variances: Sequence[float]) -> Array:
        """Return a vector with covariances that are multiples of the identity, and zeros elsewhere."""
        point = np.zeros(self.size)
        for indices, basis, variance in zip(self.grouping_slices, self.bases, variances, strict=True):
            point[indices] = variance * basis.trace(axis1=1, axis2=2)
        return point

    def compute_roots(self, point: Array, level_information: Sequence[float]) -> CovarianceRoots:
        """Return the roots of the covariances divided by the dispersion.

        ``level_information`` is each grouping's mean diagonal entry of ``Z'WZ``, which sets the floor.
        """
        roots = CovarianceRoots(*([np.zeros(basis.shape[1:]) for basis in self.bases] for _ in range(3)))
        scale = self.get_scale(point)
        for block in self.blocks:
            eigenvalues, eigenvectors = decompose_covariance(point[block.parameters], block.size)
            floor = VARIANCE_FLOOR / level_information[block.grouping]
            deviations, index = np.sqrt(np.maximum(eigenvalues / scale, floor)), (block.effects, block.effects)
            roots.root[block.grouping][index] = root = eigenvectors * deviations
            roots.inverse[block.grouping][index] = (eigenvectors / deviations).T
            roots.exact[block.grouping][index] = root * (eigenvalues > 0)
        return roots

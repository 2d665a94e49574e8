"""Nadaraya-Watson smooths, stored as values on a grid so that the cost is linear in the number of rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..errors import LinferError
from ..linalg.blocks import Block, Columns, PiecewisePolynomialInput
from ..runtime import Array
from .bases import SmoothBasis, find_knot_intervals

MAX_NODES = 1000
MAX_SQUARED_DISTANCE = 600  # in squared bandwidths; keeps kernel weights from underflowing
COARSE_NODES, FINE_NODES = 160, 800  # the fine grid is used if cross-validation selects the minimum bandwidth
NODES_PER_BANDWIDTH = 6  # keeps the binning error well under 1%
MIN_NODES_PER_BANDWIDTH = 1.5  # a coarser grid cannot resolve the kernel
MIN_GRID_INTERVALS = 30  # over the data range, however large the bandwidth
COARSENING_FACTOR = 1.3  # growth of the spacing while the grid exceeds MAX_NODES


@dataclass(eq=False)
class KernelGrid(SmoothBasis, name="kernel"):
    """Unpenalised linear interpolation between nodes near the data, with constant extrapolation."""

    nodes: Array

    @classmethod
    def learn(cls, distinct: Array, k: int) -> Self:
        """Build a grid for cross-validation, with about ``k`` nodes between the 1st and 99th percentiles."""
        low, high = np.quantile(distinct, [0.01, 0.99])
        return cls._build_grid(distinct, (high - low) / k, 8)

    @classmethod
    def from_bandwidth(cls, distinct: Array, bandwidth: float) -> Self:
        """Build a grid fine enough that binning changes the smooth by well under 1%."""
        basis = cls._build_grid(
            distinct, min(bandwidth / NODES_PER_BANDWIDTH, (distinct[-1] - distinct[0]) / MIN_GRID_INTERVALS), 18
        )
        if np.diff(basis.nodes).min() > bandwidth / MIN_NODES_PER_BANDWIDTH:
            raise LinferError(
                f"bandwidth={bandwidth:g} is too small for values from {distinct[0]:g} to {distinct[-1]:g}"
            )
        return basis

    @classmethod
    def _build_grid(cls, distinct: Array, spacing: float, margin: int) -> Self:
        """Build a regular grid of the nodes within ``margin`` steps of a value, coarsened to at most `MAX_NODES`."""
        while True:
            cells = np.floor((distinct - distinct[0]) / spacing + 0.5)
            cells = cells[np.append(True, np.diff(cells) > 0)]
            node_indices = (
                np.unique(cells[:, None] + np.arange(-margin, margin + 1)) if len(cells) <= MAX_NODES else cells
            )
            if len(node_indices) <= MAX_NODES:
                return cls(distinct[0] + spacing * node_indices)
            spacing, margin = COARSENING_FACTOR * spacing, max(int(margin / COARSENING_FACTOR), 2)

    def evaluate(self, key: str, x: Array) -> Columns:
        return find_knot_intervals(key, x, self.nodes)

    def block(self, key: str) -> Block:
        values = np.eye(len(self.nodes))
        polynomial_coef = np.zeros((len(values) + 1, 2, len(values)))
        polynomial_coef[0, 0], polynomial_coef[1:, 0], polynomial_coef[1:-1, 1] = (
            values[0],
            values,
            np.diff(values, axis=0),
        )
        return Block(
            (PiecewisePolynomialInput(key, len(polynomial_coef), 2),), polynomial_coef.reshape(-1, len(values))
        )

    def roughness(self) -> Array:
        return np.empty((0, len(self.nodes)))


class KernelSmoother(NamedTuple):
    """A Nadaraya-Watson smoother whose coefficients are its values at ``nodes``."""

    columns: Array  # boolean mask over the design's columns
    nodes: Array
    bandwidth: float | None
    is_cross_validated: bool  # whether the bandwidth is cross-validated

    def build_matrix(self, node_weights: Array, bandwidth: float | None = None) -> Array:
        """Return the matrix that maps ``B'W r`` to the centred smooth; ``node_weights`` is ``B'W 1``."""
        squared_distances = ((self.nodes[:, None] - self.nodes) / (bandwidth or self.bandwidth)) ** 2
        squared_distances[:, node_weights <= 0] = np.inf
        weights = np.exp(
            -0.5 * np.minimum(squared_distances - squared_distances.min(axis=1, keepdims=True), MAX_SQUARED_DISTANCE)
        )
        weights /= (weights @ node_weights)[:, None]
        return weights - node_weights @ weights / node_weights.sum()

"""Thin plate regression splines (Wood 2003): radial basis functions truncated to their leading eigenvectors."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import lstsq

from ..errors import LinferError
from ..linalg.blocks import Block, Columns, Numbers
from ..runtime import Array, parallel_map, serial_blas
from .bases import SmoothBasis
from .knots import place_knots

KNOTS_PER_COLUMN = 4  # at least, so that the leading eigenvectors are resolved
MAX_KNOTS = 320  # unless k needs more; evaluating a row costs time in proportion
KNOT_WEIGHT = 0.03  # least squares weight of the knots; enough to determine the functions between the nodes
RANK_TOLERANCE = 1e-15  # relative rank cutoff of the least squares problem in _transfer_weights
MIN_SQUARED_DISTANCE = 1e-300  # keeps the square root and the logarithm finite
MIN_RELATIVE_ENERGY = 1e-14  # floor on the penalty eigenvalues, which are divisors
ROUNDING_STEPS_PER_IQR = 301  # resolution to which coordinates are rounded before binning
COARSENING_FACTOR = 1.2  # reduction of the bin count while there are too many nodes
MAX_DENSE_EIGEN_SIZE = 300  # Lanczos iteration is only used for larger matrices,
LANCZOS_SIZE_RATIO = 6  # and only if their size exceeds this multiple of k
MAX_SAMPLE_POINTS = 20_000  # more unique points are subsampled with a constant stride
SMALL_SAMPLE_SIZE = 2000  # up to this many points, the eigendecomposition uses more nodes
MAX_NODES_SMALL_SAMPLE = 1000
MAX_NODES_LARGE_SAMPLE = 500
ROWS_PER_TASK = 8192  # unit of parallel work
ROWS_PER_BATCH = 256  # bounds the size of the temporary (knots, rows) matrix


def _get_penalty_order(variable_count: int) -> int:
    """Return the order ``m`` of the derivatives that the penalty integrates."""
    return (variable_count + 1) // 2 + 1


def _list_null_space_exponents(variable_count: int) -> Array:
    """Return the exponents (monomials, variables) of the unpenalised monomials, with the constant first."""
    order = _get_penalty_order(variable_count)
    return np.array(
        [powers for powers in itertools.product(range(order), repeat=variable_count) if sum(powers) < order]
    )


def _evaluate_polynomials(points: Array) -> Array:
    """Evaluate the unpenalised monomials at ``points`` (variables, n). The result has shape (monomials, n)."""
    return np.array(
        [
            np.prod([x**k for x, k in zip(points, powers, strict=True)], axis=0)
            for powers in _list_null_space_exponents(len(points))
        ]
    )


def _evaluate_radial_basis(knots: Array, points: Array) -> Array:
    """Return the radial functions (knots, points) of the distances ``r``. Both inputs have one row per variable.

    The function is ``r**(2m - d)``, times ``log r`` if the dimension ``d`` is even. With the orders ``m`` used here,
    it is always proportional to ``r³`` or ``r² log r``.
    """
    squares = np.vstack([-2 * knots, (knots**2).sum(axis=0), np.ones(knots.shape[1])]).T
    squares = np.dot(squares, np.vstack([points, np.ones(points.shape[1]), (points**2).sum(axis=0)]))
    np.maximum(squares, MIN_SQUARED_DISTANCE, out=squares)
    squares *= np.sqrt(squares) if len(knots) % 2 else np.log(squares)
    return squares


def _bin_points(points: Array, max_nodes: int) -> tuple[Array, Array]:
    """Bin ``points`` (variables, n) on a lattice, to bound the cost of the eigendecomposition.

    Returns the nodes (variables, m) of the occupied cells, with ``m <= max_nodes``, and the point count of each.
    """
    coordinates = []
    for x in points:
        step = (np.subtract(*np.quantile(x, [0.75, 0.25])) or np.ptp(x)) / ROUNDING_STEPS_PER_IQR
        coordinates.append(np.unique(np.rint(x / step) * step, return_inverse=True))
    bin_count = 2 * max_nodes
    while True:  # averaging rank and value limits both the count and the width of a bin
        positions = [
            np.arange(len(values)) / len(values) + (values - values[0]) / np.ptp(values) for values, _ in coordinates
        ]
        cells = [
            (position * bin_count / 2).astype(int)[ranks]
            for position, (_, ranks) in zip(positions, coordinates, strict=True)
        ]
        occupied, counts = np.unique(np.ravel_multi_index(cells, [bin_count] * len(points)), return_counts=True)
        if len(occupied) <= max_nodes:
            break
        bin_count = int(bin_count / COARSENING_FACTOR)
    means = [
        np.bincount(cell, values[ranks]) / np.bincount(cell).clip(1)
        for cell, (values, ranks) in zip(cells, coordinates, strict=True)
    ]
    bin_indices = np.unravel_index(occupied, [bin_count] * len(points))
    return np.array([mean[indices] for mean, indices in zip(means, bin_indices, strict=True)]), counts


def _transfer_weights(nodes: Array, weights: Array, knots: Array) -> Array:
    """Return the radial weights (m, columns) on ``knots`` that best reproduce the ``weights`` on ``nodes``.

    The functions are matched by least squares at the nodes and, with less weight, at the knots. They may differ by a
    polynomial, which the basis spans anyway.
    """
    sites = np.hstack([nodes, knots])
    site_weights = np.repeat([1.0, KNOT_WEIGHT], [nodes.shape[1], knots.shape[1]])[:, None]
    polynomials = _evaluate_polynomials(knots)
    # Only weights orthogonal to the polynomials have finite bending energy.
    constraint_basis = np.linalg.qr(polynomials.T, "complete")[0][:, len(polynomials) :]
    radial_columns = _evaluate_radial_basis(knots, sites).T @ constraint_basis
    design = np.hstack([radial_columns, _evaluate_polynomials(sites).T]) * site_weights
    targets = _evaluate_radial_basis(nodes, sites).T @ weights * site_weights
    solution = lstsq(design, targets, cond=RANK_TOLERANCE, lapack_driver="gelsy", check_finite=False)[0]
    return constraint_basis @ solution[: constraint_basis.shape[1]]


def _compute_leading_eigenpairs(matrix: Array, k: int) -> tuple[Array, Array]:
    """Return the ``k`` eigenvalues of largest magnitude of a symmetric ``matrix``, and their eigenvectors."""
    if len(matrix) > MAX_DENSE_EIGEN_SIZE and LANCZOS_SIZE_RATIO * k < len(matrix):
        from scipy.sparse.linalg import eigsh

        return eigsh(matrix, k, v0=np.cos(np.arange(len(matrix))))
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    leading = np.argsort(-np.abs(eigenvalues))[:k]
    return eigenvalues[leading], eigenvectors[:, leading]


@dataclass(eq=False)
class ThinPlate(SmoothBasis, name="tp"):
    """Isotropic smooth of one or more variables, penalised by its bending energy."""

    centre: Array
    scale: float  # common scale of the centred variables
    knots: Array
    weights: Array  # of the radial functions in each penalised column
    sqrt_penalty: Array  # square roots of the diagonal penalty on those columns
    is_multivariate = True

    @classmethod
    def get_dimension_defaults(cls, variables: int) -> tuple[int, int]:
        null_space_size = len(_list_null_space_exponents(variables))
        return null_space_size + 1, null_space_size + (8, 27, 100)[min(variables, 3) - 1]

    @classmethod
    def learn(cls, distinct: Array, k: int) -> Self:
        points = distinct[:, :: distinct.shape[1] // MAX_SAMPLE_POINTS + 1]
        centre, scale = points.mean(axis=1, keepdims=True), float(points.std(axis=1).max())
        points = (points - centre) / scale
        max_nodes = MAX_NODES_SMALL_SAMPLE if points.shape[1] <= SMALL_SAMPLE_SIZE else MAX_NODES_LARGE_SAMPLE
        nodes, counts = _bin_points(points, max(max_nodes, KNOTS_PER_COLUMN * k))
        sqrt_counts, polynomials = np.sqrt(counts), _evaluate_polynomials(nodes)
        if len(counts) <= len(polynomials):
            raise LinferError("the values are too close together for a thin plate spline")
        eigenvalues, eigenvectors = _compute_leading_eigenpairs(
            _evaluate_radial_basis(nodes, nodes) * np.outer(sqrt_counts, sqrt_counts), k
        )
        weights = sqrt_counts[:, None] * eigenvectors
        constraint_basis = np.linalg.svd(polynomials @ weights)[2][len(polynomials) :].T
        energies, rotation = np.linalg.eigh(constraint_basis.T * eigenvalues @ constraint_basis)
        energies = np.maximum(np.abs(energies), MIN_RELATIVE_ENERGY * np.abs(energies).max())
        # The nodes lie close to the rows, so the basis is expressed on other knots before it is stored.
        max_knots = max(MAX_KNOTS, KNOTS_PER_COLUMN * k)
        knots = place_knots(points, max_knots // 2, max_knots)
        with serial_blas:  # NumPy and SciPy each have a BLAS, whose idle threads compete
            weights = _transfer_weights(nodes, weights @ constraint_basis @ rotation / energies, knots)
        return cls(centre, scale, knots, weights, energies**-0.5)

    def evaluate(self, key: str, x: Array) -> Columns:
        points = (x - self.centre) / self.scale
        null_space_size = len(_list_null_space_exponents(len(points)))
        out = np.empty((null_space_size + len(self.sqrt_penalty), points.shape[1]))
        out[:null_space_size] = _evaluate_polynomials(points)

        def evaluate_rows(first_row: int) -> None:
            for start in range(first_row, min(first_row + ROWS_PER_TASK, points.shape[1]), ROWS_PER_BATCH):
                batch = slice(start, start + ROWS_PER_BATCH)
                out[null_space_size:, batch] = np.dot(
                    self.weights.T, _evaluate_radial_basis(self.knots, points[:, batch])
                )

        parallel_map(evaluate_rows, range(0, points.shape[1] or 1, ROWS_PER_TASK))
        return {key: out}

    def block(self, key: str) -> Block:
        return Block((Numbers(key, len(_list_null_space_exponents(len(self.knots))) + len(self.sqrt_penalty)),))

    def roughness(self) -> Array:
        return np.hstack(
            [
                np.zeros((len(self.sqrt_penalty), len(_list_null_space_exponents(len(self.knots))))),
                np.diag(self.sqrt_penalty),
            ]
        )

    def constant(self) -> Array:
        return np.eye(self.block("").size)[0]

"""Smooth bases: each maps variables to design columns and defines a roughness penalty on their coefficients."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from ..linalg.blocks import CODE_DTYPE, Block, Columns, PiecewisePolynomialInput
from ..runtime import Array

# With few knots and many rows, branch-free comparisons are faster than a binary search.
LINEAR_SEARCH_MAX_KNOTS = 100
LINEAR_SEARCH_MIN_ROWS = 1000
PSPLINE_MARGIN = 0.001  # fraction of the data range added at each end, so that all values are inside the knots
ZERO_CURVATURE = 1e-9  # relative to that at the adjacent knots; a smaller one is rounding error
BASES: dict[str, type[SmoothBasis]] = {}


class SmoothBasis(ABC):
    """Basis with a roughness penalty. Subclass it with ``name=`` to register it as ``s(x, bs=name)``.

    A subclass must be a dataclass of plain data, so that it can be saved with the model.
    """

    is_multivariate: ClassVar[bool] = False  # whether it takes several variables

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            BASES[name] = cls

    @classmethod
    def get_dimension_defaults(cls, variables: int) -> tuple[int, int]:
        """Return the minimum and the initial basis dimension ``k`` for this number of ``variables``."""
        return 3, 10

    @classmethod
    @abstractmethod
    def learn(cls, distinct: Array, k: int) -> Self:
        """Build a basis of dimension ``k`` from the sorted unique values ``distinct``.

        ``distinct`` has shape (points,), or (variables, points) if ``is_multivariate``.
        """

    @abstractmethod
    def evaluate(self, key: str, x: Array) -> Columns:
        """Return the input columns of `block` for ``x``, which has the same layout as ``distinct`` in `learn`."""

    @abstractmethod
    def block(self, key: str) -> Block:
        """Return the design block of the basis functions."""

    @abstractmethod
    def roughness(self) -> Array:
        """Return a matrix ``D`` of full row rank such that the penalty is ``|D coef|²``."""

    def constant(self) -> Array | None:
        """Return the coefficients of the constant function if it is unpenalised, and otherwise None."""
        return np.ones(self.block("").size)


@dataclass(eq=False)
class Spline(SmoothBasis):
    """Twice continuously differentiable cubic splines, extrapolated linearly beyond the knots."""

    knots: Array
    extra_function_count: ClassVar[int] = 0  # the number of basis functions minus that of knots

    @abstractmethod
    def evaluate_at_knots(self) -> tuple[Array, Array]:
        """Return the values and the second derivatives of the basis functions, each of shape (knots, functions)."""

    def constant(self) -> Array:
        return np.ones(len(self.knots) + self.extra_function_count)

    def evaluate(self, key: str, x: Array) -> Columns:
        return find_knot_intervals(key, x, self.knots)

    def block(self, key: str) -> Block:
        values, second_derivatives = self.evaluate_at_knots()
        squared_widths = np.diff(self.knots)[:, None] ** 2
        polynomial_coef = np.zeros((len(self.knots) + 1, 4, values.shape[1]))
        polynomial_coef[1:, 0] = values
        polynomial_coef[1:-1, 1] = (
            np.diff(values, axis=0) - squared_widths * (2 * second_derivatives[:-1] + second_derivatives[1:]) / 6
        )
        polynomial_coef[1:-1, 2] = squared_widths * second_derivatives[:-1] / 2
        polynomial_coef[1:-1, 3] = squared_widths * np.diff(second_derivatives, axis=0) / 6
        polynomial_coef[0, :2] = polynomial_coef[1, :2]
        polynomial_coef[-1, 1] = np.arange(4) @ polynomial_coef[-2]
        return Block(
            (PiecewisePolynomialInput(key, len(polynomial_coef)),), polynomial_coef.reshape(-1, values.shape[1])
        )


def find_knot_intervals(key: str, x: Array, knots: Array) -> Columns:
    """Return the knot interval of each ``x`` and its local coordinate, in units of the interval width.

    Intervals 0 and ``len(knots)`` lie outside the knots, and use the width of the adjacent interval.
    """
    if len(knots) < LINEAR_SEARCH_MAX_KNOTS and len(x) > LINEAR_SEARCH_MIN_ROWS:
        intervals = np.zeros(len(x), np.uint8)
        for knot in knots:
            intervals += (x >= knot).view(np.uint8)
    else:
        intervals = np.searchsorted(knots, x, side="right")  # type: ignore[assignment]
    intervals, widths = intervals.astype(np.intp), np.diff(knots)
    t = x - np.append(knots[0], knots).take(intervals)
    t /= np.concatenate([widths[:1], widths, widths[-1:]]).take(intervals)
    return {key: t, key + "/cell": intervals.astype(CODE_DTYPE)}


def _compute_quantiles(sorted_values: Array, count: int) -> Array:
    """Return ``count`` evenly spaced quantiles of ``sorted_values``, from the minimum to the maximum."""
    positions = np.linspace(0, len(sorted_values) - 1, count)
    lower_index = np.minimum(positions.astype(int), len(sorted_values) - 2)
    return sorted_values[lower_index] + (positions - lower_index) * (
        sorted_values[lower_index + 1] - sorted_values[lower_index]
    )


def _build_continuity_system(widths: Array) -> tuple[Array, Array]:
    """Return ``B`` and ``D`` such that ``B f'' = D f`` at the knots makes a periodic spline's slope continuous."""
    size = len(widths)
    identity, cyclic_shift = np.eye(size), np.eye(size)[(np.arange(size) + 1) % size]
    differences, sums = cyclic_shift - identity, cyclic_shift + identity
    band = (sums.T * widths) @ sums / 6 + np.diag(widths + widths[np.arange(size) - 1]) / 6
    return band, -(differences.T / widths) @ differences


class CubicRegression(Spline, name="cr"):
    """Natural cubic splines parameterised by their values at quantile knots, penalised by the integral of ``f''²``."""

    @classmethod
    def learn(cls, distinct: Array, k: int) -> Self:
        return cls(_compute_quantiles(distinct, k))

    def _build_natural_system(self) -> tuple[Array, Array]:
        band, differences = _build_continuity_system(np.append(np.diff(self.knots), 1.0))
        return band[1:-1, 1:-1], differences[1:-1]  # the end knots have f'' = 0 and no continuity condition

    def evaluate_at_knots(self) -> tuple[Array, Array]:
        second_derivatives = np.zeros((len(self.knots),) * 2)
        second_derivatives[1:-1] = np.linalg.solve(*self._build_natural_system())
        return np.eye(len(self.knots)), second_derivatives

    def roughness(self) -> Array:
        band, differences = self._build_natural_system()
        return np.linalg.solve(np.linalg.cholesky(band), differences)


class CyclicCubic(Spline, name="cc"):
    """Cubic splines whose period is the range of the knots. The penalty is the integral of ``f''²``."""

    extra_function_count = -1

    @classmethod
    def get_dimension_defaults(cls, variables: int) -> tuple[int, int]:
        return 4, 10

    @classmethod
    def learn(cls, distinct: Array, k: int) -> Self:
        return cls(_compute_quantiles(distinct, k))

    def evaluate(self, key: str, x: Array) -> Columns:
        start, stop = self.knots[0], self.knots[-1]
        is_outside = (x < start) | (x > stop)
        return super().evaluate(key, np.where(is_outside, start + (x - start) % (stop - start), x))

    def evaluate_at_knots(self) -> tuple[Array, Array]:
        wrapped_indices = np.append(np.arange(len(self.knots) - 1), 0)
        return np.eye(len(wrapped_indices) - 1)[wrapped_indices], np.linalg.solve(
            *_build_continuity_system(np.diff(self.knots))
        )[wrapped_indices]

    def roughness(self) -> Array:
        band, differences = _build_continuity_system(np.diff(self.knots))
        _, singular_values, right_vectors = np.linalg.svd(np.linalg.solve(np.linalg.cholesky(band), differences))
        return singular_values[:-1, None] * right_vectors[:-1]


class PSpline(Spline, name="ps"):
    """Cubic B-splines on equally spaced knots. The penalty is the sum of squared second differences."""

    extra_function_count = 2

    @classmethod
    def get_dimension_defaults(cls, variables: int) -> tuple[int, int]:
        return 4, 10

    @classmethod
    def learn(cls, distinct: Array, k: int) -> Self:
        margin = PSPLINE_MARGIN * (distinct[-1] - distinct[0])
        return cls(np.linspace(distinct[0] - margin, distinct[-1] + margin, k - 2))

    def evaluate_at_knots(self) -> tuple[Array, Array]:
        second_differences = self.roughness()
        return np.eye(len(self.knots) + 2)[1:-1] + second_differences / 6, second_differences / (
            self.knots[1] - self.knots[0]
        ) ** 2

    def roughness(self) -> Array:
        return np.diff(np.eye(len(self.knots) + 2), 2, axis=0)


def build_shape_constraints(block: Block, monotone: str | None, shape: str | None) -> Array:
    """Return a matrix ``A`` such that ``A coef >= 0`` gives the spline its direction and curvature everywhere.

    On each interval the derivative is a quadratic, which is non-negative if its Bernstein coefficients are. The second
    derivative is linear, so its values at the knots decide.
    """
    polynomial_coef, rows = block.get_coding_matrix().reshape(block.cells, 4, -1), []
    if monotone:
        slopes = np.vstack([polynomial_coef[1:, 1], polynomial_coef[1:-1, 1] + polynomial_coef[1:-1, 2]])
        rows.append(slopes if monotone == "increasing" else -slopes)
    if shape:
        curvatures = np.vstack([polynomial_coef[1:-1, 2], polynomial_coef[-2, 2] + 3 * polynomial_coef[-2, 3]])
        norms = np.abs(curvatures).max(axis=1)
        curvatures = curvatures[norms > ZERO_CURVATURE * norms[[1, -2]].min()]  # a natural spline's ends have none
        rows.append(curvatures if shape == "convex" else -curvatures)
    return np.vstack(rows)

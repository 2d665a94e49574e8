"""What the optimiser needs of a criterion at one point, and the same in the factors of its covariance matrices."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from ...runtime import Array
from .cones import FeasibleSet, build_symmetric_basis, decompose_covariance


class Evaluation(Protocol):
    """A criterion, on the scale of ``-2 llf``, and its derivatives at ``point``.

    Attributes
    ----------
    noise
        The rounding or sampling error of ``value``.
    relative_scales
        Converts a change of each parameter to a relative change of a variance.
    feasible_set
        The set for the next step.
    """

    point: Array
    value: float
    noise: float
    gradient: Array
    expected_information: Array
    relative_scales: Array
    feasible_set: FeasibleSet

    @property
    def average_information(self) -> Array: ...


EvaluationType = TypeVar("EvaluationType", bound=Evaluation)


@dataclass(eq=False)
class FactorEvaluation:
    """The `Evaluation` ``base`` in the coordinates of a `FactorChart`.

    ``jacobian`` is the derivative of the original parameters, and ``curvature`` the Hessian's term from their second
    derivatives.
    """

    base: Any
    point: Array
    jacobian: Array
    curvature: Array
    feasible_set: FeasibleSet

    def __post_init__(self) -> None:
        self.value, self.noise, self.gradient = self.base.value, self.base.noise, self.base.gradient @ self.jacobian
        self.expected_information = self.jacobian.T @ self.base.expected_information @ self.jacobian + self.curvature
        self.relative_scales = np.zeros(len(self.point))  # the Hessian is nearly constant, so every step is informative

    @property
    def average_information(self) -> Array:
        return self.expected_information


class FactorChart:
    """Coordinates in which each covariance matrix is ``U L L' U'``, for its eigenvectors ``U`` at ``origin``.

    ``L`` is lower triangular with a column for each positive eigenvalue, so the rank cannot increase. Its entries come
    first, followed by the parameters outside the cones.
    """

    def __init__(self, origin: Evaluation) -> None:
        self._is_plain, self._cones, entries = np.ones(len(origin.point), bool), [], []
        for indices, size in origin.feasible_set.cones:
            eigenvalues, eigenvectors = decompose_covariance(origin.point[indices], size)
            rows, columns = np.tril_indices(size, m=int(np.count_nonzero(eigenvalues)))
            self._cones.append((indices, eigenvectors.T @ build_symmetric_basis(size) @ eigenvectors, rows, columns))
            entries.append(np.diag(np.sqrt(eigenvalues))[rows, columns])
            self._is_plain[indices] = False
        self._entry_count = sum(map(len, entries))
        self.start = self._convert(origin, np.concatenate([*entries, origin.point[self._is_plain]]))

    def _iterate_factors(self, point: Array) -> Iterator[tuple[slice, slice, Array, Array, Array, Array]]:
        """Yield each matrix's slices of the original and of these coordinates, rotated basis, ``L`` and its indices."""
        start = 0
        for indices, basis, rows, columns in self._cones:
            entries, factor = slice(start, start + len(rows)), np.zeros(basis.shape[1:])
            factor[rows, columns], start = point[entries], entries.stop
            yield indices, entries, basis, factor, rows, columns

    def evaluate(
        self, evaluate: Callable[[Array, Any], Any], point: Array, previous: FactorEvaluation
    ) -> FactorEvaluation | None:
        """Call ``evaluate`` at the original parameters that ``point`` represents."""
        original = np.empty(len(self._is_plain))
        original[self._is_plain] = point[self._entry_count :]
        for indices, _, basis, factor, _, _ in self._iterate_factors(point):
            original[indices] = np.tensordot(basis, factor @ factor.T)
        if (base := evaluate(original, previous.base)) is None:
            return None
        new_norm, norm = (np.linalg.norm(values[~self._is_plain]) for values in (base.point, original))
        ratio = new_norm / norm if norm else 1.0  # the evaluation may have rescaled the point
        return self._convert(base, np.append(np.sqrt(ratio) * point[: self._entry_count], base.point[self._is_plain]))

    def _convert(self, base: Evaluation, point: Array) -> FactorEvaluation:
        jacobian, curvature = np.zeros((len(base.point), len(point))), np.zeros((len(point), len(point)))
        jacobian[self._is_plain, self._entry_count :] = np.eye(len(point) - self._entry_count)
        for indices, entries, basis, factor, rows, columns in self._iterate_factors(point):
            jacobian[indices, entries] = 2 * (basis @ factor)[:, rows, columns]
            eigenvalues, eigenvectors = np.linalg.eigh(np.tensordot(base.gradient[indices], basis, 1))
            positive_gradient = eigenvectors * np.maximum(eigenvalues, 0) @ eigenvectors.T
            curvature[entries, entries] = 2 * positive_gradient[np.ix_(rows, rows)] * (columns[:, None] == columns)
        unbounded, (lower, upper, _) = np.full(self._entry_count, np.inf), base.feasible_set
        feasible_set = FeasibleSet(
            np.append(-unbounded, lower[self._is_plain]), np.append(unbounded, upper[self._is_plain]), []
        )
        return FactorEvaluation(base, point, jacobian, curvature, feasible_set)

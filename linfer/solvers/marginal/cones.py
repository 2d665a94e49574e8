"""The feasible set of the marginal likelihood's parameters, and the minimum of a quadratic on it.

A covariance matrix is stored as its coordinates in `build_symmetric_basis`. Feasible matrices are positive
semidefinite, and the other parameters lie between bounds.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from ...runtime import Array

MAX_ITERATIONS = 100  # of the semismooth Newton method, which usually needs fewer than five
RESIDUAL_TOLERANCE = 1e-12  # of the projected gradient step, relative to the scaled point
STEP_FRACTION = 0.9  # of the largest gradient step for which the envelope is convex
MAX_BACKTRACKS = 30
MIN_EIGENVALUE_RATIO = 1e-13  # to the largest eigenvalue of a covariance; smaller ones are rounding error


@lru_cache
def build_symmetric_basis(size: int) -> Array:
    """Return an orthonormal basis (size (size + 1) / 2, size, size) of the symmetric matrices."""
    rows, columns = np.tril_indices(size)
    basis, indices = np.zeros((len(rows), size, size)), np.arange(len(rows))
    basis[indices, rows, columns] = basis[indices, columns, rows] = np.where(rows == columns, 1, np.sqrt(0.5))
    return basis


def build_symmetric_matrix(coordinates: Array, size: int) -> Array:
    return np.dot(coordinates, build_symmetric_basis(size).reshape(len(coordinates), -1)).reshape(size, size)


def decompose_covariance(coordinates: Array, size: int) -> tuple[Array, Array]:
    """Return the descending eigenvalues of a covariance, zero where they are rounding error, and its eigenvectors."""
    if size == 1:
        return np.maximum(coordinates, 0), np.ones((1, 1))
    eigenvalues, eigenvectors = np.linalg.eigh(build_symmetric_matrix(coordinates, size))
    eigenvalues[eigenvalues < MIN_EIGENVALUE_RATIO * abs(eigenvalues[-1])] = 0
    return eigenvalues[::-1], eigenvectors[:, ::-1]


class FeasibleSet(NamedTuple):
    """Bounds on each parameter, and the slice and matrix size of each covariance matrix with several effects."""

    lower: Array
    upper: Array
    cones: list[tuple[slice, int]]

    def contains(self, point: Array) -> bool:
        """Return whether ``point`` is strictly inside the set."""
        return bool(((point > self.lower) & (point < self.upper)).all()) and not any(
            lapack.dpotrf(build_symmetric_matrix(point[indices], size))[1] for indices, size in self.cones
        )

    def project(self, point: Array) -> tuple[Array, Array]:
        """Return the nearest feasible point, and the Jacobian of that projection."""
        projected = point.clip(self.lower, self.upper)
        jacobian = np.diag(1.0 * (projected == point))
        for indices, size in self.cones:
            eigenvalues, eigenvectors = np.linalg.eigh(build_symmetric_matrix(point[indices], size))
            clipped = np.maximum(eigenvalues, 0)
            rotated = (eigenvectors.T @ build_symmetric_basis(size) @ eigenvectors).reshape(-1, size * size)
            projected[indices] = rotated[:, :: size + 1] @ clipped
            # The divided differences of max(x, 0) at each pair of eigenvalues.
            magnitudes = np.abs(eigenvalues)
            slopes = (clipped[:, None] + clipped) / (magnitudes[:, None] + magnitudes + np.finfo(float).tiny)
            jacobian[indices, indices] = rotated * slopes.ravel() @ rotated.T
        return projected, jacobian


def minimise_quadratic(hessian: Array, gradient: Array, origin: Array, feasible_set: FeasibleSet) -> tuple[Array, bool]:
    """Return the feasible minimiser of a convex quadratic around ``origin``, and whether a constraint binds.

    The constrained case is Newton's method on the forward-backward envelope (Patrinos and Bemporad 2013). Its result
    is a projection, so a variance on the boundary is exactly zero.
    """
    scales = np.sqrt(hessian.diagonal())
    for indices, _ in feasible_set.cones:  # one scale for a whole matrix preserves its cone
        scales[indices] = scales[indices].mean()
    hessian, gradient = hessian / np.outer(scales, scales), gradient / scales
    unconstrained = origin - np.linalg.solve(hessian, gradient) / scales
    if feasible_set.contains(unconstrained):
        return unconstrained, False
    scaled_set = FeasibleSet(feasible_set.lower * scales, feasible_set.upper * scales, feasible_set.cones)
    origin, step_size = origin * scales, STEP_FRACTION / np.linalg.eigvalsh(hessian)[-1]
    identity = np.eye(len(origin))

    def take_projected_step(point: Array) -> tuple[float, Array, Array]:
        """Return the envelope's value at ``point``, the projected gradient step from it, and its Jacobian."""
        change = point - origin
        slope = gradient + hessian @ change
        projected, jacobian = scaled_set.project(point - step_size * slope)
        residual = point - projected
        return change @ (gradient + slope) / 2 + residual @ (residual / (2 * step_size) - slope), projected, jacobian

    point = origin
    value, projected, jacobian = take_projected_step(point)
    for _ in range(MAX_ITERATIONS):
        direction = np.linalg.solve(identity - jacobian @ (identity - step_size * hessian), projected - point)
        if np.abs(direction).max() <= RESIDUAL_TOLERANCE * (1 + np.abs(point).max()):
            break
        for _ in range(MAX_BACKTRACKS):
            trial = take_projected_step(point + direction)
            if trial[0] < value:
                break
            direction /= 2
        else:
            break
        point, (value, projected, jacobian) = point + direction, trial
    is_at_lower, is_at_upper = projected <= scaled_set.lower, projected >= scaled_set.upper
    return np.select([is_at_lower, is_at_upper], [feasible_set.lower, feasible_set.upper], projected / scales), True

"""The sampling covariance of the marginal likelihood's parameters, from differences of its exact gradient."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from ...linalg.factorization import CholeskyFactorization, NotPositiveDefiniteError
from ...runtime import Array
from ..marginal.cones import build_symmetric_basis, build_symmetric_matrix, decompose_covariance
from ..marginal.optimiser import make_positive_definite
from ..marginal.parameters import CovarianceBlock
from .likelihood import LikelihoodEvaluation

MIN_DIFFERENCE_STEP, MAX_DIFFERENCE_STEP = 2e-5, 2e-3  # in standard errors; the larger where modes are iterated
MAX_DIFFERENCED_COEFFICIENTS = 30  # with more, the working information is used if a few directions confirm it
PROBE_COUNT = 3
PROBE_TOLERANCE = 0.02  # relative error of a variance; half that of a standard error


def compute_parameter_covariance(optimum: LikelihoodEvaluation) -> Array:
    """Return twice the inverse Hessian of the criterion, (size, size).

    The smoothing parameters, and a shape at its limit, are held fixed. A singular covariance matrix keeps its rank.
    """
    layout, information = optimum.likelihood.layout, optimum.expected_information
    blocks = [_describe_block(optimum, block) for block in layout.blocks]
    is_free = (optimum.point > optimum.feasible_set.lower) & (optimum.point < optimum.feasible_set.upper)
    auxiliary = [index for index in range(layout.shape.start, layout.scale.stop) if is_free[index]]
    auxiliary_directions = np.eye(layout.size)[auxiliary]
    directions = np.vstack([*(block.directions for block in blocks), auxiliary_directions])
    combinations = block_diag(*(block.combinations for block in blocks), np.eye(len(auxiliary)))
    tangents = combinations @ directions
    is_needed = combinations.any(axis=0)
    products = combinations[:, is_needed] @ _multiply_hessian(optimum, directions[is_needed])
    curvature = block_diag(*(block.curvature for block in blocks), np.zeros((len(auxiliary),) * 2))

    coef_tangents, coef_hessian = _compute_coefficient_hessian(optimum)
    cross = products @ coef_tangents.T
    hessian = np.block([[products @ tangents.T + curvature, cross], [cross.T, coef_hessian]])
    tangents = np.vstack([tangents, coef_tangents])
    try:
        root = CholeskyFactorization((hessian + hessian.T) / 2).inverse_root
    except NotPositiveDefiniteError:  # the criterion is flat to rounding error in some direction
        root = CholeskyFactorization(make_positive_definite(tangents @ information @ tangents.T)).inverse_root
    root = tangents.T @ root
    return 2 * root @ root.T


class _BlockTangents(NamedTuple):
    """The directions in which one covariance matrix can move.

    Attributes
    ----------
    directions
        Positive semidefinite directions (k, size), in which a difference stays feasible.
    combinations
        The combinations (t, k) of them that keep the matrix's rank.
    curvature
        What the curvature of the set of such matrices adds to the Hessian, (t, t).
    """

    directions: Array
    combinations: Array
    curvature: Array


def _describe_block(optimum: LikelihoodEvaluation, block: CovarianceBlock) -> _BlockTangents:
    likelihood, layout = optimum.likelihood, optimum.likelihood.layout
    eigenvalues, eigenvectors = decompose_covariance(optimum.point[block.parameters], block.size)
    sampling_variance = layout.get_scale(optimum.point) / likelihood.level_information[block.grouping]
    lengths = np.sqrt(eigenvalues + sampling_variance)
    axes, rank = (eigenvectors * lengths).T, np.count_nonzero(eigenvalues)
    pairs = list(itertools.combinations_with_replacement(range(block.size), 2))
    vectors = np.array([axes[a] if a == b else axes[a] + axes[b] for a, b in pairs])
    directions = np.zeros((len(pairs), layout.size))
    directions[:, block.parameters] = np.einsum("ka,kb,pab->kp", vectors, vectors, build_symmetric_basis(block.size))
    tangent_pairs, combinations = [pair for pair in pairs if pair[0] < rank], np.eye(len(pairs))
    for index, (a, b) in enumerate(pairs):
        if a != b:
            combinations[index, [pairs.index((a, a)), pairs.index((b, b))]] = -1
    # Moving the entry (a, b) by t, for b in the null space, adds t² / eigenvalue[a] to the entry (b, b).
    gradient = axes @ build_symmetric_matrix(optimum.gradient[block.parameters], block.size) @ axes.T
    curvature = np.zeros((len(tangent_pairs),) * 2)
    for (i, (a, b)), (j, (other_a, other_b)) in itertools.product(enumerate(tangent_pairs), repeat=2):
        if a == other_a and min(b, other_b) >= rank:
            curvature[i, j] = 2 * gradient[b, other_b] * lengths[a] ** 2 / eigenvalues[a]
    return _BlockTangents(directions, combinations[: len(tangent_pairs)], curvature)


def _compute_coefficient_hessian(optimum: LikelihoodEvaluation) -> tuple[Array, Array]:
    """Return directions (p, size) that whiten the working information of the coefficients, and the Hessian in them."""
    layout = optimum.likelihood.layout
    count = layout.coef.stop - layout.coef.start
    tangents = np.zeros((count, layout.size))
    if count:
        tangents[:, layout.coef] = optimum.mode.factor.schur.inverse_root.T
    working_hessian = tangents @ optimum.expected_information @ tangents.T
    if count > MAX_DIFFERENCED_COEFFICIENTS:
        probes = np.vstack([np.eye(count)[0], np.random.default_rng(0).choice([-1.0, 1.0], (PROBE_COUNT, count))])
        expected = probes @ working_hessian
        errors = _multiply_hessian(optimum, probes @ tangents) @ tangents.T - expected
        if (np.linalg.norm(errors, axis=1) < PROBE_TOLERANCE * np.linalg.norm(expected, axis=1)).all():
            return tangents, working_hessian
    return tangents, _multiply_hessian(optimum, tangents) @ tangents.T


def _multiply_hessian(optimum: LikelihoodEvaluation, directions: Array) -> Array:
    """Return ``directions @ hessian``, (k, size), by forward differences."""
    products = directions @ optimum.expected_information
    layout = optimum.likelihood.layout
    length = np.sqrt(optimum.noise) if layout.coef.start == layout.size else np.inf
    for direction, product in zip(directions, products, strict=True):
        step = np.clip(length, MIN_DIFFERENCE_STEP, MAX_DIFFERENCE_STEP) / np.sqrt(abs(product @ direction))
        if (trial := optimum.likelihood.evaluate(optimum.point + step * direction, optimum)) is not None:
            product[:] = (trial.gradient - optimum.gradient) / step
    return products

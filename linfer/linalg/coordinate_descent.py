"""Group coordinate descent with soft thresholding, on a Gram matrix."""

import numpy as np

from ..runtime import Array
from .jit import compile_kernel

THRESHOLD_TOLERANCE = 1e-11  # keeps a group at zero if it exceeds its threshold only by rounding error
LCG_MULTIPLIER, LCG_INCREMENT, LCG_MODULUS = 1103515245, 12345, 2**31  # generator for a reproducible shuffle


@compile_kernel
def run_coordinate_descent(
    gram: Array,
    negative_gradient: Array,
    coef: Array,
    group_starts: Array,
    curvature_bounds: Array,
    l1: Array,
    l2: Array,
    tolerance: float,
    max_sweeps: int,
) -> bool:
    """Minimise a quadratic plus ``l1 |b| + l2 |b|² / 2`` for each group ``b``; return whether it converged.

    Sweeps over the nonzero groups alternate with full sweeps, the last of which checks the optimality conditions.

    Parameters
    ----------
    gram
        Hessian of the quadratic, shape (columns, columns).
    negative_gradient, coef
        Shape (responses, columns); both are updated in place. The gradient excludes the penalty.
    group_starts
        Group ``g`` consists of the columns from ``group_starts[g]`` up to ``group_starts[g + 1]``.
    curvature_bounds
        Upper bound on the curvature of each group. Groups with a bound of 0 are skipped.
    tolerance
        Convergence requires ``curvature_bounds[g] * change**2 <= tolerance`` for every update of a full sweep.
    """
    is_full_sweep, is_active = True, np.zeros(len(curvature_bounds), np.bool_)
    order, rng_state = np.arange(len(curvature_bounds)), 1
    for _ in range(max_sweeps):
        max_decrease = 0.0
        for i in range(len(order) - 1, 0, -1):  # shuffle: a fixed order converges slowly on correlated columns
            rng_state = (rng_state * LCG_MULTIPLIER + LCG_INCREMENT) % LCG_MODULUS
            swap_index = (rng_state >> 8) % (i + 1)
            order[i], order[swap_index] = order[swap_index], order[i]
        for g in order:
            if curvature_bounds[g] <= 0 or not (is_full_sweep or is_active[g]):
                continue
            norm_squared = 0.0
            for k in range(len(coef)):
                for j in range(group_starts[g], group_starts[g + 1]):
                    norm_squared += (curvature_bounds[g] * coef[k, j] + negative_gradient[k, j]) ** 2
            norm = np.sqrt(norm_squared)
            is_active[g] = norm > l1[g] * (1 + THRESHOLD_TOLERANCE)
            shrinkage = (1 - l1[g] / norm) / (curvature_bounds[g] + l2[g]) if is_active[g] else 0.0
            for k in range(len(coef)):
                score, first = negative_gradient[k], group_starts[g]
                changes = (
                    np.empty(group_starts[g + 1] - first) if group_starts[g + 1] - first > 1 else curvature_bounds[:0]
                )
                for j in range(len(changes)):  # a group's coefficients are updated simultaneously
                    changes[j] = (
                        shrinkage * (curvature_bounds[g] * coef[k, first + j] + score[first + j]) - coef[k, first + j]
                    )
                for j in range(first, group_starts[g + 1]):
                    change = (
                        changes[j - first]
                        if len(changes)
                        else shrinkage * (curvature_bounds[g] * coef[k, j] + score[j]) - coef[k, j]
                    )
                    if change != 0:
                        coef[k, j] = coef[k, j] + change if is_active[g] else 0.0
                        max_decrease, column = max(max_decrease, curvature_bounds[g] * change * change), gram[j]
                        for i in range(len(score)):
                            score[i] -= change * column[i]
        if max_decrease <= tolerance and is_full_sweep:
            return True
        is_full_sweep = max_decrease <= tolerance
    return False

"""Detection of separation: rows that infinite coefficients would fit perfectly.

A direction ``v`` separates if ``x'v`` is zero for every row, except that it may point outward for rows whose response
is on the boundary of its range (a zero count, a 0 or a 1). The estimate exists unless there is such a direction. The
IRLS steps identify candidate rows; a null space computation and a linear programme confirm them.
"""

from __future__ import annotations

import numpy as np

from ..data.rows import Chunk, Dataset
from ..errors import LinferError
from ..objective.losses import Likelihood
from ..runtime import Array, check_memory
from .preconditioning import Reparameterization, compute_centred_basis, compute_rank_revealing_basis

SEPARATION_CANDIDATE = "~suspect"
LP_FEASIBILITY_TOLERANCE = 1e-10  # the tightest that HiGHS accepts
SEPARATED_DEVIANCE = 1e-3  # per observation; a binary fit below it classifies its rows perfectly, through its smooths
PERFECT_FIT_DEVIANCE = 1e-9  # a boundary row with a smaller unit deviance is a candidate for separation
MIN_OUTWARD_STEP = 0.01  # so is a row whose linear predictor the step moves outward by more than this
MARGIN_TOLERANCE = 1e-7  # a smaller relative margin does not count as positive
MIN_RELATIVE_MARGIN = 1e-9  # this fraction of the largest margin is scaled to at most 1
NOISE_SAFETY_FACTOR = 4  # rounding error in the other rows is scaled to at most the reciprocal of this
MIN_SIGNAL_TO_NOISE = 1e4  # required ratio of the largest margin to that rounding error
PROBE_MAGNITUDE = 1e100  # large enough that any nonzero entry of ``X`` gives a product above 1
TINY = 1e-300  # keeps divisors positive
MAX_ORTHONORMALISED_COLUMNS = 100  # limits the cost of the SVD
RANK_TOLERANCE = 1e-13  # singular values below this fraction of the largest are rounding error
INITIAL_CUTS, MAX_NEW_CUTS = 2000, 1000  # keep the linear programmes small


def find_separating_direction(
    rows: Dataset, loss: Likelihood, coef: Array, step: Array, excluded: Array, precision: Array | None
) -> Array | None:
    """Return a separating direction that is zero in the ``excluded`` columns, or None.

    ``coef`` is the current iterate and ``step`` its next change; both have shape (columns,).
    """

    def is_candidate(chunk: Chunk) -> Array:
        signs = loss.compute_separation_signs(chunk.y)
        is_perfect_fit = loss.family.evaluate(chunk.y, chunk.compute_eta(coef)).deviance < PERFECT_FIT_DEVIANCE
        return (signs * chunk.X.matvec(step) > MIN_OUTWARD_STEP) | (is_perfect_fit & (signs != 0))

    marked_rows = rows.with_columns({SEPARATION_CANDIDATE: rows.compute_column(is_candidate)})
    candidate_rows = marked_rows.filter(lambda chunk: chunk.columns[SEPARATION_CANDIDATE])
    if not candidate_rows.size:
        return None
    other_rows = marked_rows.filter(lambda chunk: ~chunk.columns[SEPARATION_CANDIDATE])
    null_space = _RowNullSpace(other_rows, excluded, precision)
    if not null_space.size:
        return None
    null_vector = null_space.draw_vector()
    affected_rows = candidate_rows.filter(lambda chunk: np.abs(chunk.X.matvec(null_vector)) > 1)
    if not affected_rows.size:
        return None

    def compute_margin_range(direction: Array) -> tuple[float, float]:
        return affected_rows.compute_range(
            lambda chunk: loss.compute_separation_signs(chunk.y) * chunk.X.matvec(direction)
        )

    direction = null_space.build_vector(step[null_space.pivots])  # usually the step is already a certificate
    min_margin, max_margin = compute_margin_range(direction)
    if not min_margin > MARGIN_TOLERANCE * max_margin > 0:
        check_memory(
            3 * affected_rows.size * null_space.size, "Deciding separation", "Merge the rare levels of the factors."
        )
        vectors = null_space.build_vector(np.eye(null_space.size))
        in_memory_rows = affected_rows.require_in_memory("Deciding separation")
        cone = in_memory_rows.map_concatenate(
            lambda chunk: loss.compute_separation_signs(chunk.y) * chunk.X.matvec(vectors), width=null_space.size
        )
        weights = _find_interior_ray(cone.T)
        if weights is None:
            return None
        direction = null_space.build_vector(weights)
        max_margin = compute_margin_range(direction)[1]
    noise = other_rows.compute_range(lambda chunk: np.abs(chunk.X.matvec(direction)))[1] if other_rows.size else 0.0
    divisor = max(MIN_RELATIVE_MARGIN * max_margin, NOISE_SAFETY_FACTOR * noise)
    return direction / divisor if max_margin > MIN_SIGNAL_TO_NOISE * noise else None


class _RowNullSpace:
    """The directions that leave the linear predictors of ``rows`` unchanged."""

    def __init__(self, rows: Dataset, excluded: Array, precision: Array | None) -> None:
        self.basis: Reparameterization | None = None
        self.pivots = self.empty = ~excluded
        if rows.size:
            penalised_mask = np.zeros_like(excluded)
            self.basis = compute_rank_revealing_basis(
                rows, compute_centred_basis(rows, excluded, precision), penalised_mask, precision
            )
            self.pivots, self.empty = self.basis.null_space.aliased, self.basis.null_space.empty
        self.size = int(self.pivots.sum())

    def build_vector(self, weights: Array) -> Array:
        """Return the null vector whose entries at ``pivots`` are ``weights``."""
        if self.basis is not None:
            return self.basis.null_space.get_null_vector(weights)
        out = np.zeros((len(self.pivots), *weights.shape[1:]))
        out[self.pivots] = weights
        return out

    def draw_vector(self) -> Array:
        """Return a null vector that changes by more than 1 every linear predictor that any null vector changes."""
        if self.basis is not None:
            return self.basis.null_space.draw_null_vector()
        return self.build_vector(PROBE_MAGNITUDE * np.random.default_rng(0).uniform(1, 2, self.size))


def _find_interior_ray(cone: Array) -> Array | None:
    """Return ``c`` with ``cone @ c >= 0``, strictly in as many rows as possible, or None if in none.

    Each round maximises the sum over the rows that are not yet positive, and adds violated rows as cutting planes.
    """
    transform = np.diag(1 / np.maximum(np.abs(cone).max(axis=0), TINY))
    # Orthonormal columns make the tolerances independent of units and origin.
    if cone.shape[1] <= MAX_ORTHONORMALISED_COLUMNS:
        _, singular_values, right_vectors = np.linalg.svd(np.linalg.qr(cone @ transform, mode="r"), full_matrices=False)
        is_nonzero = singular_values > RANK_TOLERANCE * singular_values[0]
        transform = transform @ right_vectors[is_nonzero].T / singular_values[is_nonzero]
    cone = cone @ transform
    cone /= np.linalg.norm(cone, axis=1, keepdims=True)
    ray, is_pending = np.zeros(cone.shape[1]), np.ones(len(cone), bool)
    is_cut = np.zeros(len(cone), bool)
    is_cut[:: max(len(cone) // INITIAL_CUTS, 1)] = True
    while is_pending.any():
        objective = cone[is_pending].sum(axis=0)
        solution = _maximize_in_cone(objective, cone[is_cut])
        margins = cone @ solution
        violated = np.flatnonzero((margins < -LP_FEASIBILITY_TOLERANCE) & ~is_cut)
        if len(violated):
            is_cut[violated[np.argsort(margins[violated])[:MAX_NEW_CUTS]]] = True
        elif (margins[is_pending] > MARGIN_TOLERANCE).any():
            ray, is_pending = ray + solution, is_pending & (margins <= MARGIN_TOLERANCE)
        else:
            break
    return None if is_pending.all() else transform @ ray


def _maximize_in_cone(objective: Array, cone: Array) -> Array:
    """Return the ``c`` in the unit box that maximises ``objective @ c`` subject to ``cone @ c >= 0``.

    The programme is feasible and bounded, so any status but success is a numerical failure of the method.
    """
    from scipy.optimize import linprog

    options = {"primal_feasibility_tolerance": LP_FEASIBILITY_TOLERANCE}
    for method in ("highs", "highs-ipm"):
        result = linprog(-objective, -cone, np.zeros(len(cone)), bounds=(-1, 1), method=method, options=options)
        if result.status == 0:
            return result.x
    raise LinferError(
        f"The linear programme that tests for separation failed ({result.message}), so the estimates may not exist. "
        "Use a penalty such as Ridge(), or method='firth' for a logit."
    )

"""The choice of a step solver for a model's smooths."""

from __future__ import annotations

from ...runtime import check_memory
from ..preconditioning import Reparameterization
from ..smoothing import Smoothing
from .backfitting import Backfitting
from .constrained import InequalityConstrainedNewton
from .newton import StepSolver

BACKFIT_MATRIX_COUNT = 8  # dense (p, p) matrices that backfitting allocates at its peak


def create_step_solver(smoothing: Smoothing | None, basis: Reparameterization) -> StepSolver:
    """Return the step solver for ``smoothing``, in the coordinates of ``basis``."""
    if smoothing is None:
        return StepSolver()
    smoothing, size = smoothing.reparameterize(basis), basis.design.size
    if smoothing.backfit is not None:
        check_memory(BACKFIT_MATRIX_COUNT * size**2, f"Backfitting {size:,} columns", "Fit directly.")
        return Backfitting(
            smoothing=smoothing, to_model_coordinates=basis.to_model_coordinates, **smoothing.backfit._asdict()
        )
    if smoothing.constraints is not None:
        return InequalityConstrainedNewton(smoothing=smoothing, constraints=smoothing.constraints)
    return StepSolver(smoothing=smoothing)

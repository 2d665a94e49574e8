"""The interface of a step solver, and Newton's step, which is its default."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from ...linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ...objective.penalties import NO_PENALTY, Penalty, SmoothingPenalty
from ...runtime import Array
from ..estimate import SmoothingEstimate
from ..smoothing import Smoothing

MAX_ROUNDING_AMPLIFICATION = 1e4  # limit on variance inflation * predicted decrease / remaining deviance


class Step(NamedTuple):
    """A coefficient update and its predicted decrease in the penalised deviance."""

    change: Array
    predicted_decrease: float


@dataclass(eq=False)
class StepSolver:
    """Newton's step for a quadratic approximation plus ``penalty``. Subclasses constrain, damp or replace it.

    Attributes
    ----------
    smoothing
        If set, it selects the penalty again in each iteration.
    accepts_any_start
        Whether any coefficients are a valid initial value.
    """

    penalty: Penalty = NO_PENALTY
    smoothing: Smoothing | None = None

    accepts_any_start: ClassVar[bool] = True

    @property
    def is_adaptive(self) -> bool:
        """Whether `update` changes the penalty."""
        return self.smoothing is not None

    @property
    def has_objective(self) -> bool:
        """Whether steps decrease the penalised deviance, so that a line search applies."""
        return True

    def update(self, approximation: QuadraticApproximation, optimise: bool = True) -> Self:
        """Return the solver tuned to ``approximation``. Unless ``optimise``, free ``sp`` only get initial values."""
        if self.smoothing is None:
            return self
        return replace(self, penalty=self.smoothing.select_penalty(approximation, self.penalty, optimise))

    def fix_smoothness(self, sp: Array) -> Self:
        """Return the solver that keeps the smoothing parameters ``sp``."""
        assert self.smoothing is not None
        penalty = SmoothingPenalty(sp @ self.smoothing.penalty_diagonals, sp=sp)
        return replace(self, penalty=penalty, smoothing=replace(self.smoothing, fixed_sp=sp, targets=[]))

    def compute_information(self, gram: BlockGram) -> BlockGram:
        """Return the matrix of the linear system that gives the step."""
        return self.penalty.compute_information(gram)

    def compute_step(self, approximation: QuadraticApproximation) -> Step:
        """Return the step to the minimum of ``approximation`` plus the penalty."""
        score = self.penalty.compute_score(approximation)
        change = self.compute_information(approximation.gram).inverse.matvec(score)
        return Step(change, float(np.vdot(change, score)))

    def scale_step(self, approximation: QuadraticApproximation, step: Step, length: float) -> Array:
        """Return the coefficient update for ``step`` shortened to the fraction ``length``."""
        return length * step.change

    def is_step_exact(self, approximation: QuadraticApproximation, step: Step) -> bool:
        """Return whether, for a quadratic loss, ``step`` is accurate enough to need no iterative refinement."""
        information = self.compute_information(approximation.gram)
        variance_inflation = (information.inverse.variances * information.diagonal()).max(initial=1.0)
        remaining_deviance = approximation.deviance - step.predicted_decrease
        return bool(step.predicted_decrease * variance_inflation < MAX_ROUNDING_AMPLIFICATION * remaining_deviance)

    def compute_covariance(self, gram: BlockGram, coef: Array) -> tuple[Covariance, Array]:
        """Return the unscaled covariance, and the degrees of freedom (p,) that each coefficient loses."""
        inverse, ridge = self.compute_information(gram).inverse, self.penalty.ridge
        return inverse, np.zeros(gram.size) if ridge is None else ridge * inverse.variances

    def get_smoothing_estimate(self) -> SmoothingEstimate | None:
        """Return the selected smoothness, or None for a model without smooths."""
        return SmoothingEstimate(self.penalty.sp) if isinstance(self.penalty, SmoothingPenalty) else None

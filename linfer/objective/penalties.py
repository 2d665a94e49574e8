"""Penalties: functions of the coefficients that are added to the deviance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..linalg.gram import BlockGram, QuadraticApproximation
from ..runtime import Array


@dataclass(frozen=True, eq=False)
class Penalty:
    """The quadratic penalty ``sum(ridge * coef**2)``, or no penalty if ``ridge`` is None."""

    ridge: Array | None = None

    def evaluate(self, coef: Array) -> float:
        """Return the penalty at ``coef``, of shape (p,) or (p, responses)."""
        return 0.0 if self.ridge is None else float(np.vdot(self.ridge * coef.T, coef.T))

    def compute_score(self, approximation: QuadraticApproximation) -> Array:
        """Return the penalised score, ``score - ridge * coef``."""
        if self.ridge is None:
            return approximation.score
        return approximation.score - (self.ridge * approximation.coef.T).T

    def compute_information(self, gram: BlockGram) -> BlockGram:
        """Return the penalised information matrix, ``gram + diag(ridge)``."""
        return gram if self.ridge is None else gram.add_diagonal(self.ridge)


@dataclass(frozen=True, eq=False, kw_only=True)
class SmoothingPenalty(Penalty):
    """The smooths' penalty at the smoothing parameters ``sp``, which have been updated ``update_count`` times."""

    sp: Array
    update_count: int = 0


NO_PENALTY = Penalty()

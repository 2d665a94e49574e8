"""The input and the final state of a solver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..data.rows import Dataset
from ..linalg.design import Design
from ..linalg.gram import BlockGram, Covariance, QuadraticApproximation
from ..linalg.grouped.effects import GroupEffects
from ..linalg.nonlinear_design import NonlinearDesign
from ..linalg.stacked import StackedDesign
from ..objective.losses import Loss
from ..objective.penalties import Penalty
from ..runtime import Array
from .aliasing import TermColumns
from .estimate import Estimate
from .irls import Control
from .nuisance import Nuisance
from .preconditioning import (
    Reparameterization,
)
from .smoothing import Smoothing
from .start import INITIAL_ETA
from .steps.newton import StepSolver


class Instruments(NamedTuple):
    """The first stage's ``design``, with masks of its ``excluded`` columns and of the model's ``endogenous`` ones."""

    design: Design
    excluded: Array
    endogenous: Array
    endogenous_names: list[str]


@dataclass(eq=False)
class Problem:
    """All inputs that determine an estimate. A refit uses a modified copy.

    Attributes
    ----------
    omitted
        Mask of the columns whose coefficients are fixed at zero.
    precision
        Each column's relative rounding error, if any is stored with less precision than float64.
    """

    rows: Dataset
    loss: Loss
    control: Control = field(default_factory=Control)
    smoothing: Smoothing | None = None
    omitted: Array | None = None
    precision: Array | None = None
    method: str = "irls"

    options: dict[str, Any] = field(default_factory=dict)  # specific to the method
    terms: Sequence[TermColumns] = ()  # to choose among aliased columns
    groupings: Sequence[GroupEffects] = ()  # the random effects
    select_solver: Callable[[str], Solver] | None = None  # by method; None selects maximum likelihood by IRLS
    absorbed: Sequence[GroupEffects] = ()
    instruments: Instruments | None = None

    def with_initial_eta(self, eta: Any) -> Problem:
        """Return the problem with a warm start near the linear predictor ``eta``, or unchanged if that is None."""
        return self if eta is None else replace(self, rows=self.rows.with_columns({INITIAL_ETA: eta}))

    def with_initial_coef(self, coef: Array) -> Problem:
        """Return the problem with a warm start near ``coef``."""
        if self.absorbed:  # the coefficients alone give no useful linear predictor
            return self
        if isinstance(self.rows.design, StackedDesign | NonlinearDesign):
            # These solvers start from coefficients, not from a linear predictor.
            return replace(self, options=self.options | {"start": coef})
        return self.with_initial_eta(self.rows.compute_column(lambda chunk: chunk.compute_eta(coef)))

    def with_fixed_hyperparameters(self, estimate: Estimate) -> Problem:
        """Return the problem with its shape, scale and smoothing parameters fixed at those of ``estimate``."""
        smoothing = self.smoothing
        if smoothing is not None and estimate.smoothing is not None:
            smoothing = smoothing.with_fixed_smoothness(estimate.smoothing)
        return replace(self, loss=estimate.loss.with_fixed_nuisance(), smoothing=smoothing)

    @cached_property
    def penalised(self) -> Array:
        """Mask of the columns that a smoothing penalty identifies."""
        return np.zeros(self.rows.design.size, bool) if self.smoothing is None else self.smoothing.penalised


@dataclass(eq=False)
class SolverState:
    """A fit in the solver's coordinates, on the rows that are not separated."""

    rows: Dataset
    basis: Reparameterization
    approximation: QuadraticApproximation  # with the expected information
    step_solver: StepSolver
    coef: Array
    cov_unscaled: Covariance
    nuisance: Nuisance | None = None
    design_gram: BlockGram | None = None  # X'WX, where the solver computed it for its start
    marginal_criterion: float | None = None  # -2 llf up to a constant, where it selected the smoothness
    first_stages: Sequence[Any] = ()  # of two-stage least squares
    second_stage_rows: Dataset | None = None  # the same model's rows, with the first stages' fitted values

    @property
    def penalty(self) -> Penalty:
        return self.step_solver.penalty

    def add_random_offset(self, rows: Dataset) -> Dataset:
        """Return ``rows`` with the fitted random effects, if there are any, added to their offset."""
        return rows

    def to_estimate(
        self, loss: Loss, deviance: float, shrinkage: Array, history: list[float], converged: bool
    ) -> Estimate:
        """Return the fit in the model's coordinates. ``shrinkage`` is the degrees of freedom that each column loses."""
        basis, aliased = self.basis, self.basis.null_space.aliased
        return Estimate(
            coef=basis.to_model_coordinates(self.coef),
            cov_unscaled=basis.to_model_covariance(self.cov_unscaled),
            loss=loss,
            deviance=deviance,
            edf=~(basis.omitted | aliased) - basis.scatter(shrinkage),
            aliased=aliased,
            history=history,
            converged=converged,
            penalty=self.penalty.evaluate(self.coef),
            null_space_vector=basis.null_space.draw_null_vector() if aliased.any() else None,
            smoothing=self.step_solver.get_smoothing_estimate(),
        )


SolverOutput = tuple[Estimate, SolverState | None]  # the state is None if every row is separated
Solver = Callable[[Problem], SolverOutput]

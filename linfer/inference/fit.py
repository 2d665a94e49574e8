"""`Fit`: a specification with its estimate. All inference functions take one."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..data.model_frame import ModelFrame, RowCounts
from ..data.rows import OFFSET, Chunk, Dataset
from ..errors import ConvergenceError, LinferError
from ..formula.spec import Spec, Term
from ..linalg.absorbed.design import AbsorbedDesign
from ..linalg.gram import Covariance
from ..linalg.grouped.effects import GroupEffects
from ..linalg.stacked import StackedDesign, format_offset_key
from ..objective.families import Family
from ..objective.losses import Likelihood
from ..runtime import Array
from ..solvers.absorbed.within import AbsorbedDetails
from ..solvers.dispatch import solve_problem
from ..solvers.estimate import Estimate
from ..solvers.irls import Control
from ..solvers.mixed.estimate import MixedDetails
from ..solvers.shape import MEAN_COLUMN
from .covariance.moments import ClusterMoments
from .model_kind import MODEL_KINDS, ModelKind
from .predictors import LinearPredictor
from .records import PenaltyInfo, RobustCovariance, StreamState, TrainingData
from .requirements import require_valid_inference
from .statistics import STATISTICS, FrozenStatistics

INTEGER_RANK_TOLERANCE = 1e-9  # without smoothing, a total edf this close to an integer is that integer
MIN_DF_RESID = 1e-8  # fewer residual degrees of freedom are zero up to rounding error
MIN_VARIANCE_RATIO = 1e-10  # to the model-based variance; a smaller robust variance is zero up to rounding error


@dataclass(eq=False)
class Fit:
    """A fitted model: its coefficients, degrees of freedom, covariance and training data."""

    kind: ModelKind
    spec: Spec
    estimate: Estimate
    counts: RowCounts
    nobs: float
    method: str = "irls"
    robust: RobustCovariance | None = None
    statistics: dict[str, Any] = field(default_factory=dict)
    data: TrainingData | None = None
    penalty_info: PenaltyInfo | None = None
    partial_fit_count: int = 0  # the number of batches after the first
    stream_state: StreamState | None = None

    serialize_by_value = True  # sent to Dask workers by value

    # Coefficients

    @cached_property
    def predictors(self) -> list[LinearPredictor]:
        return self.kind.list_predictors(self)

    @property
    def has_stacked_design(self) -> bool:
        """Whether the linear predictors are labelled, and per-row values have an axis for them."""
        return self.predictors[-1].label is not None

    @cached_property
    def output_labels(self) -> list[Any]:
        """The labels of a prediction's columns, such as classes; empty if a prediction is one number."""
        return self.kind.list_outputs(self)

    @cached_property
    def names(self) -> list[str]:
        """A name for each coefficient."""
        return [name for predictor in self.predictors for name in predictor.names]

    @cached_property
    def finite_mask(self) -> Array:
        """A mask (p,) of the coefficients that have a finite estimate."""
        return np.isfinite(self.params)

    @cached_property
    def params(self) -> Array:
        return self.estimate.params

    @property
    def reported_mask(self) -> Array | slice:
        """The columns that results report."""
        if self.spec.parts:
            return self.kind.find_reported_columns(self)
        return (
            slice(None)
            if self.penalty_info is None or self.penalty_info.reported_mask is None
            else self.penalty_info.reported_mask
        )

    @property
    def family(self) -> Family:
        return self.estimate.loss.family

    @property
    def has_intercept(self) -> bool:
        return self.spec.design.intercept is not None

    @property
    def intercept_count(self) -> int:
        """The number of linear predictors that have an intercept."""
        return sum(predictor.spec.design.intercept is not None for predictor in self.predictors)

    def get_term_columns(self, term: Term) -> Array:
        """Return the indices of the coefficients of ``term``, over all linear predictors."""
        return np.array([j for predictor in self.predictors for j in predictor.get_term_columns(term.name)], int)

    @cached_property
    def smooth_components(self) -> list[tuple[str, Term, slice]]:
        """The label, term and coefficients of each smooth component, over all linear predictors."""
        return [component for predictor in self.predictors for component in predictor.smooth_components]

    def select_predictor(self, index: int) -> Self:
        """Return the coefficients of one linear predictor as a separate fit, for reports."""
        if not self.has_stacked_design:
            return self
        columns, penalty_info = self.predictors[index].columns, self.penalty_info
        penalty_info = penalty_info and replace(
            penalty_info,
            penalised_mask=penalty_info.penalised_mask[columns],
            reported_mask=None if penalty_info.reported_mask is None else penalty_info.reported_mask[columns],
        )
        data = self.data and replace(
            self.data,
            problem=replace(self.data.problem, rows=self._select_predictor_rows(index)),
        )
        predictor, statistics = self.predictors[index], self.statistics
        if predictor.spec.smooths:
            pairs = zip(predictor.spec.smooth_components, predictor.smooth_components, strict=True)
            tests = {label: self.get_statistic("smooth_tests")[full] for (label, _, _), (full, _, _) in pairs}
            statistics = {"smooth_tests": tests}
        if self.method == "firth":  # the profile of a term is that of all predictors, so one has only a Wald test
            statistics = statistics | {"profile_term_ratios": {}}
        return replace(
            self,
            statistics=statistics,
            kind=MODEL_KINDS["likelihood"],
            spec=self.predictors[index].spec,
            estimate=replace(
                self.estimate.select(columns), loss=Likelihood(self.kind.get_predictor_family(self, index))
            ),
            robust=self.robust and replace(self.robust, covariance=self.robust.covariance.select(columns)),
            penalty_info=penalty_info,
            data=data,
        )

    def _select_predictor_rows(self, index: int) -> Dataset:
        """Return the rows with the design and the offset of the linear predictor at ``index``."""
        rows, key = self.rows.with_design(self.rows.design.predictors[index]), format_offset_key(index)
        if not index or {OFFSET, key}.isdisjoint(rows.columns):
            return rows
        return rows.with_columns(
            {OFFSET: rows.compute_column(lambda chunk: np.zeros(chunk.size) + chunk.columns.get(key, 0.0))}
        )

    def expand_predictors(self, rows: Dataset) -> Dataset:
        """Return ``rows``, which have the design of ``spec``, with that of all the linear predictors."""
        if not self.has_stacked_design:
            return rows
        specs = [predictor.spec for predictor in self.predictors]
        designs = [rows.design if spec is self.spec else spec.design.select_storage(rows.size) for spec in specs]
        return rows.with_design(StackedDesign(designs))

    @property
    def random_estimates(self) -> MixedDetails:
        """The estimates of a mixed model's random part."""
        return self.estimate.get_details(MixedDetails)

    @property
    def group_effects(self) -> list[GroupEffects]:
        return [grouping.effects for grouping in self.spec.groupings]

    @property
    def absorbed_estimates(self) -> AbsorbedDetails:
        return self.estimate.get_details(AbsorbedDetails)

    @cached_property
    def absorbed_design(self) -> AbsorbedDesign:
        return AbsorbedDesign([grouping.effects for grouping in self.spec.absorbed])

    def select_groupings(self, names: Collection[str] = ()) -> Self:
        """Return the fit that predicts with the random effects of the groupings ``names``, and with zero for others."""
        groupings = [grouping for grouping in self.spec.groupings if grouping.name in names]
        if len(groupings) == len(self.spec.groupings):
            return self
        return replace(self, spec=replace(self.spec, groupings=groupings))

    def compute_eta(self, chunk: Chunk) -> Array:
        """Return the linear predictor of a chunk of training rows; infinite for separated rows."""
        eta, separation = chunk.compute_eta(self.estimate.coef), self.estimate.separation
        if self.spec.groupings:
            eta += self.random_estimates.compute_random_part(self.group_effects, chunk)
        if self.spec.absorbed:
            eta += self.absorbed_design.matvec(chunk.columns, chunk.size, self.absorbed_estimates.effects)
        if separation is not None:
            for margin in chunk.X.matvec(separation.directions)[::-1]:
                eta = np.where(np.abs(margin) > 1, np.copysign(np.inf, margin), eta)
        return eta

    # Degrees of freedom and covariance

    @property
    def supports_inference(self) -> bool:
        """Whether the coefficients estimate population parameters; false for support vectors and the perceptron."""
        return self.kind.inference_alternative is None

    @property
    def has_tests(self) -> bool:
        """Whether the coefficients have valid tests."""
        return self.supports_inference and (self.penalty_info is None or self.penalty_info.kind == "debiased")

    @property
    def has_standard_errors(self) -> bool:
        """Whether the coefficients have standard errors, or a ridge's posterior standard deviations."""
        return self.has_tests or (self.penalty_info is not None and self.penalty_info.kind == "posterior")

    @cached_property
    def rank(self) -> float:
        """The effective number of coefficients."""
        total = float(self.estimate.edf.sum())
        return (
            round(total)
            if self.estimate.smoothing is None and abs(total - round(total)) < INTEGER_RANK_TOLERANCE
            else total
        )

    @property
    def df_model(self) -> float:
        return self.rank - self.intercept_count

    @property
    def random_edf(self) -> float:
        """The effective degrees of freedom of the random effects."""
        details = self.estimate.details
        return details.edf if isinstance(details, MixedDetails) else 0

    @property
    def absorbed_rank(self) -> float:
        """The number of absorbed effects that are identified."""
        details = self.estimate.details
        return details.rank if isinstance(details, AbsorbedDetails) else 0

    @property
    def df_resid(self) -> float:
        return self.nobs - self.rank - self.random_edf - self.absorbed_rank

    @property
    def df_resid_unseparated(self) -> float:
        """The residual degrees of freedom of the rows that are not separated."""
        separation = self.estimate.separation
        return self.df_resid - (0 if separation is None else separation.observation_count - separation.lost_rank)

    @property
    def df_test(self) -> float:
        """The denominator degrees of freedom of t and F tests; infinite for z and chi-square."""
        if not self.family.has_scale and not (self.robust is not None and self.robust.is_small_sample):
            return np.inf
        return self.df_resid_unseparated if self.robust is None else self.robust.df

    @property
    def cluster_moments(self) -> ClusterMoments | None:
        """What gives each contrast its own degrees of freedom under CR2."""
        return None if self.robust is None else self.robust.moments

    @cached_property
    def coefficient_df(self) -> Any:
        """The degrees of freedom of the coefficients' t tests: one number, or an array (p,)."""
        return self.kind.compute_contrast_df(self, None)

    @cached_property
    def scale(self) -> float:
        """The dispersion: Pearson's estimate, or 1 where it is known."""
        if not self.family.has_scale:
            return 1.0
        if self.estimate.dispersion is not None:
            return self.estimate.dispersion
        df = self.df_resid_unseparated
        return np.float64(self.get_statistic("pearson_chi2")) / df if df > MIN_DF_RESID else np.nan

    @cached_property
    def covariance(self) -> Covariance:
        """The covariance of the coefficients that every test, interval and prediction uses."""
        require_valid_inference(self, "Standard errors", "posterior", "refit")
        return self.kind.compute_model_covariance(self) if self.robust is None else self.robust.covariance

    @cached_property
    def bse(self) -> Array:
        variances = self.covariance.variances
        return self.compute_standard_errors(
            np.where(self.finite_mask, variances, np.nan), lambda: self.estimate.cov_unscaled.variances
        )

    def compute_standard_errors(self, variances: Array, compute_unscaled_variances: Callable[[], Array]) -> Array:
        """Return the square roots of ``variances``, with NaN where one is negative.

        A robust variance also gives NaN if it is negligible relative to the model-based one.
        ``compute_unscaled_variances`` returns the model-based variances at unit dispersion.
        """
        min_variance = 0.0 if self.robust is None else MIN_VARIANCE_RATIO * self.scale * compute_unscaled_variances()
        return np.sqrt(np.where(variances >= min_variance, variances, np.nan))

    # Training data

    @property
    def is_partitioned(self) -> bool:
        return self.data is not None and not self.data.problem.rows.is_in_memory

    def with_rows(self, model_frame: ModelFrame | None, rows: Dataset | None) -> Self:
        """Return the same estimate with a subset of its rows, or with none. Its statistics are frozen."""
        if self.data is None or model_frame is None or rows is None:
            return replace(self, data=None, statistics=FrozenStatistics(self.statistics))
        data = replace(self.data, model_frame=model_frame, problem=replace(self.data.problem, rows=rows))
        return replace(self, data=data, statistics=FrozenStatistics(self.statistics))

    def require_in_memory_data(self, operation: str) -> TrainingData:
        """Return the training data; raise an error that names ``operation`` unless they are in memory."""
        data = self.require_training_data(operation)
        data.problem.rows.require_random_access(operation)
        return data

    def require_training_data(self, operation: str) -> TrainingData:
        """Return the in-memory or partitioned training data, or raise an error that names ``operation``."""
        if self.penalty_info is not None and not self.penalty_info.supports_prediction:
            raise LinferError(
                f"{operation} is not available: debiased estimates are for tests and intervals. Use the penalised fit."
            )
        if self.data is None:
            origin = "streamed" if self.partial_fit_count else "saved"
            raise LinferError(
                f"{operation} needs the rows of the fit, and a {origin} model holds none. "
                "Pass new data where the call takes it, fit again, or pickle the results instead."
            )
        if self.data.snapshot is not None:
            self.data.snapshot.verify_if_due()
        return self.data

    @property
    def rows(self) -> Dataset:
        return self.require_training_data("This result").problem.rows

    @cached_property
    def finite_rows(self) -> Dataset:
        """The rows that are not separated, with their fitted means."""
        rows = (
            self.rows
            if self.estimate.separation is None
            else self.rows.filter(lambda chunk: np.isfinite(self.compute_eta(chunk)))
        )
        return rows.with_columns(
            {MEAN_COLUMN: rows.compute_column(lambda chunk: self.family.link.inverse(self.compute_eta(chunk)))}
        )

    def with_representative_rows(self) -> Self:
        """Return the fit with in-memory rows for plotting: for a Dask frame, its representative rows."""
        data = self.require_training_data("This plot")
        if not self.is_partitioned:
            return self
        self.scale, self.get_statistic("typical_values")  # cached first, since they need all the rows
        return self.with_rows(*data.problem.rows.get_representative_rows(data.model_frame))

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle. A fit to a Dask frame drops its training data, as a saved model does."""
        return vars(self.drop_training_data() if self.is_partitioned else self)

    def drop_training_data(self) -> Fit:
        """Compute every statistic that needs the training data, and return the fit without the data."""
        if self.data is not None:
            for key in (*STATISTICS, *self.kind.saved_statistics):
                self.get_statistic(key)
        if "first_stages" not in self.statistics:
            return replace(self, data=None)
        stages = {name: stage.drop_training_data() for name, stage in self.statistics["first_stages"].items()}
        return replace(self, data=None, statistics=self.statistics | {"first_stages": stages})

    def get_statistic(self, key: str) -> Any:
        """Return a shared statistic, or one of the kind's ``saved_statistics``, computing it on first use."""
        if key not in self.statistics:
            with np.errstate(all="ignore"):
                self.statistics[key] = (STATISTICS.get(key) or self.kind.saved_statistics[key])(self)
        return self.statistics[key]

    def refit(self, **changes: Any) -> Self:
        """Refit with ``changes`` to the fields of the `Problem`."""
        data = self.require_training_data("Refitting")
        problem = replace(self.kind.build_refit_problem(self, data.problem), **changes)
        if problem.method in ("gd", "sgd"):
            problem = replace(problem, method="irls", control=Control())
        estimate, state = solve_problem(problem)
        if not estimate.converged:
            raise ConvergenceError("A refit that this result needs did not converge. Fit with a larger maxiter.")
        return replace(
            self, estimate=estimate, robust=None, statistics={}, data=replace(data, problem=problem, solver_state=state)
        )

    def refit_restricted(self, **changes: Any) -> Fit:
        """Refit under a restriction, for a likelihood ratio. A shape correlated with the mean is re-estimated."""
        return self.refit(**changes, **({"loss": self.estimate.loss} if self.family.has_correlated_shape else {}))

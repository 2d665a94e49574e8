"""The `ModelKind` shared by least squares, GLMs and additive models."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from ..data.rows import Chunk
from ..inference.coefficients import PROFILE_STATISTICS
from ..inference.fit import Fit
from ..inference.goodness import compute_adjusted_rsquared, compute_rsquared, fit_null_model, get_pearson_chi2
from ..inference.likelihood import compute_log_likelihood, compute_null_log_likelihood
from ..inference.model_kind import Description, ModelKind
from ..inference.shape import get_shape_standard_error
from ..inference.wald import test_overall
from ..linalg.gram import Covariance
from ..objective.extended_families import ExtendedFamily, NegativeBinomial
from ..objective.families import Poisson
from ..objective.regularisers import Regulariser
from ..report.descriptions import describe_criteria, describe_deviance, format_test
from ..report.tables import format_number
from ..results.core import CoreResults
from ..results.factory import PenalisedLeastSquaresResults, PenalisedResults
from ..results.regression import LeastSquaresResults, Results
from ..runtime import Array
from ..solvers.estimate import LikelihoodDetails
from ..solvers.gradient import GRADIENT_METHODS, solve_gradient_descent
from ..solvers.likelihood import maximise_likelihood
from ..solvers.problem import Solver

# Overdispersion is reported if Pearson chi2 / df exceeds both thresholds.
MIN_OVERDISPERSION_RATIO = 1.5  # a smaller excess has little effect on standard errors
MIN_OVERDISPERSION_Z = 4  # standard deviations above 1; the ratio's is about sqrt(2 / df)


class LikelihoodKind(ModelKind, name="likelihood"):
    """Models that minimise a family's deviance over one linear predictor."""

    has_likelihood = has_response_distribution = has_cluster_leverage = True
    saved_statistics: ClassVar[Mapping[str, Callable[[Fit], Any]]] = PROFILE_STATISTICS

    def select_solver(self, method: str) -> Solver:
        return solve_gradient_descent if method in GRADIENT_METHODS else maximise_likelihood

    def check_regulariser(self, regulariser: Regulariser, allow_discontinuous: bool = True) -> None:
        """Accept every penalty and rule."""

    def compute_log_likelihood(self, fit: Fit) -> float:
        return compute_log_likelihood(fit, fit.finite_rows, fit.estimate.deviance)

    def compute_null_deviance(self, fit: Fit) -> float:
        return fit_null_model(fit)[1]

    def compute_null_log_likelihood(self, fit: Fit) -> float:
        return compute_null_log_likelihood(fit)

    def compute_model_covariance(self, fit: Fit) -> Covariance:
        covariance, details = super().compute_model_covariance(fit), fit.estimate.details
        if (smoothing := fit.estimate.smoothing) is not None and smoothing.biases is not None:
            covariance = covariance.add_outer_product(smoothing.biases)
        if isinstance(details, LikelihoodDetails) and details.shape_direction is not None:
            return covariance.add_outer_product(details.shape_direction)
        return covariance

    def score_rows(self, fit: Fit, chunk: Chunk, eta: Array) -> tuple[Array, Array]:
        mu = fit.family.link.inverse(eta)
        return chunk.y - mu, np.where(chunk.y == mu, 0, fit.family.deviance(chunk.y, mu))

    def create_results(self, fit: Fit) -> CoreResults:
        if fit.estimate.loss.is_quadratic:
            return (LeastSquaresResults if fit.penalty_info is None else PenalisedLeastSquaresResults)(fit)
        return (Results if fit.penalty_info is None else PenalisedResults)(fit)

    def describe(self, fit: Fit) -> Description:
        return _describe_likelihood(fit)

    def list_measures(self, fit: Fit) -> dict[str, float]:
        if not fit.estimate.loss.is_quadratic or self.is_nonlinear:
            return super().list_measures(fit)
        return {"R-squared": compute_rsquared(fit), "Adjusted R-squared": compute_adjusted_rsquared(fit)}

    def list_notes(self, fit: Fit) -> list[str]:
        return _list_family_notes(fit)


def describe_family(fit: Fit) -> str:
    """Return the family's name, link and any shape parameter, for a summary."""
    family = fit.family
    text = f"{family.name}, {family.link.name} link"
    if not isinstance(family, ExtendedFamily) or family.name == "Geometric":
        return text
    note = "estimated" if family.estimated else "fixed"
    if np.isfinite(error := get_shape_standard_error(fit)):
        note = f"std err {format_number(error, 3)}"
    return f"{text}, {family.shape_name} = {format_number(family.shape)} ({note})"


def _describe_likelihood(fit: Fit) -> Description:
    """Return the summary's title, header items and footer items."""
    family, is_quadratic, footer_items = fit.family, fit.estimate.loss.is_quadratic, [describe_deviance(fit)]
    if fit.spec.smooths:
        title = "Additive model" if is_quadratic else "Generalised additive model"
    elif is_quadratic and fit.kind.is_nonlinear:
        title = "Nonlinear least squares"
    elif is_quadratic:
        title = "Weighted least squares" if "weights" in fit.spec.sources else "Least squares"
    else:
        title = "Firth's logistic regression" if fit.method == "firth" else "Generalised linear model"
    if is_quadratic and not fit.kind.is_nonlinear and not fit.partial_fit_count:
        rsquared_text = (
            f"{format_number(compute_rsquared(fit))} (adjusted {format_number(compute_adjusted_rsquared(fit))})"
        )
        footer_items.append(
            ("R-squared", rsquared_text + ", uncentred" * (not fit.has_intercept and not fit.spec.absorbed))
        )
        if not fit.spec.smooths and fit.penalty_info is None and not np.isnan((test := test_overall(fit)).statistic):
            footer_items.append(("All terms", format_test(test)))
    if is_quadratic:
        dispersion = f"{format_number(fit.scale)} (residual standard error {format_number(np.sqrt(fit.scale))})"
    elif family.has_scale:
        dispersion = f"{format_number(fit.scale)} (estimated)"
    else:
        ratio = get_pearson_chi2(fit) / fit.df_resid_unseparated if fit.df_resid_unseparated > 0 else np.nan
        dispersion = f"1 (fixed; Pearson chi2 / df = {format_number(ratio, 3)})"
    return Description(
        title,
        [("Family", describe_family(fit))] * (not fit.kind.is_nonlinear),
        [*footer_items, ("Dispersion", dispersion), *describe_criteria(fit)],
    )


def _list_family_notes(fit: Fit) -> list[str]:
    """Return summary notes on a boundary optimum, an infinite ``theta`` and Poisson overdispersion."""
    notes = []
    if isinstance(details := fit.estimate.details, LikelihoodDetails) and details.on_boundary:
        notes.append(
            "The optimum is on the boundary: a fitted mean is at the edge of its range, so Wald tests are unreliable."
        )
    if isinstance(fit.family, NegativeBinomial) and fit.family.theta == np.inf:
        notes.append("The counts are not overdispersed, so theta is infinite and the fit is Poisson's.")
    assumes_poisson_variance = (
        isinstance(fit.family, Poisson)
        and not fit.family.has_scale
        and fit.robust is None
        and fit.df_resid_unseparated > 0
        and fit.has_tests
    )
    if assumes_poisson_variance and get_pearson_chi2(fit) / fit.df_resid_unseparated > max(
        MIN_OVERDISPERSION_RATIO, 1 + MIN_OVERDISPERSION_Z * np.sqrt(2 / fit.df_resid_unseparated)
    ):
        remedy = " or QuasiPoisson" if fit.spec.groupings else ", QuasiPoisson or cov_type='HC1'"
        notes.append(
            f"The counts look overdispersed, so the standard errors are too small. Consider NegativeBinomial{remedy}."
        )
    return notes

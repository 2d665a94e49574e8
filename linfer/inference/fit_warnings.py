"""Warnings about a fit. Each is both emitted and shown as a note in the summary."""

from __future__ import annotations

import numpy as np

from ..errors import LinferWarning, RankWarning, SeparationWarning, format_count, format_list
from ..objective.families import Binomial
from ..solvers.separation import SEPARATED_DEVIANCE
from .fit import MIN_DF_RESID, Fit
from .goodness import get_log_likelihood
from .smooths import get_concurve_smooths

MAX_LISTED_NAMES = 10  # keeps a warning short


def collect_warnings(fit: Fit) -> list[tuple[type[Warning], str]]:
    """Return the category and message of each warning: aliasing, concurvity, separation and others."""
    estimate, warnings = fit.estimate, list[tuple[type[Warning], str]]()
    if estimate.aliased.any():
        names = format_list(_list_column_names(fit, estimate.aliased), MAX_LISTED_NAMES)
        cause = "Each is constant, empty or a combination of other columns."
        if fit.spec.absorbed:
            cause = (
                "Each is constant within absorbed levels, or a combination of the absorbed effects and other columns."
            )
        if len(estimate.aliased) > fit.counts.used and fit.penalty_info is None:
            cause = (
                f"The model has more columns ({len(estimate.aliased):,}) than rows ({fit.counts.used:,}), "
                "so the data cannot determine them all. Use fewer terms, or a penalty."
            )
        smooths = [
            fit.spec.smooths[term.name] for _, term, columns in fit.smooth_components if estimate.aliased[columns].any()
        ]
        if len(fit.spec.smooths) > 1 and any(len(smooth.labels) > 1 for smooth in smooths):
            cause += " For differences from a common smooth, make the by= factor an ordered category."
        warnings.append((RankWarning, f"Aliased, and left out with NaN as the estimate: {names}. {cause}"))
    elif (
        fit.df_resid_unseparated < MIN_DF_RESID
        and fit.family.has_scale
        and estimate.separation is None
        and fit.penalty_info is None
        and fit.supports_inference
    ):
        warnings.append(
            (LinferWarning, "The model has as many coefficients as observations, so its standard errors are NaN.")
        )
    if fit.spec.smooths and (concurve := get_concurve_smooths(fit)):
        warnings.append(
            (
                LinferWarning,
                f"Concurvity: other terms nearly determine {format_list(concurve)}. Predictions are valid, "
                "but the shape and test of each such term are not. Keep one of the variables; see check_smooths().",
            )
        )
    if fit.has_tests and (random := [name for name, smooth in fit.spec.smooths.items() if not smooth.bases]):
        warnings.append(
            (
                LinferWarning,
                f"With these options {format_list(random)} is a penalised factor and not a random term, so tests, "
                "means, effects and plots describe these groups only. For the population, fit (1 | g) by ols or glm.",
            )
        )
    is_classification = isinstance(fit.family, Binomial) and fit.kind.has_likelihood and estimate.separation is None
    if fit.spec.smooths and is_classification and estimate.deviance < SEPARATED_DEVIANCE * fit.nobs and _is_binary(fit):
        warnings.append(
            (
                SeparationWarning,
                "Separation: the smooths fit every row almost perfectly, so their sizes, intervals and tests mean "
                "little. For a finite fit give df=, or use fewer terms.",
            )
        )
    warnings += [(LinferWarning, message) for message in fit.kind.list_warnings(fit)]
    if estimate.separation is not None and (messages := fit.kind.describe_limit(fit)) is not None:
        warnings += [(SeparationWarning, message) for message in messages]
    elif estimate.separation is not None:
        observations = format_count(estimate.separation.observation_count, "observation")
        names = format_list(_list_column_names(fit, estimate.separation.unbounded), MAX_LISTED_NAMES)
        consequence, remedy = fit.kind.describe_separation(fit)
        warnings.append(
            (
                SeparationWarning,
                f"Separation: {observations} {consequence}, so there is no finite "
                f"estimate of {names}. "
                f"The other estimates are valid. For finite estimates merge levels, or use {remedy}.",
            )
        )
    return warnings


def _list_column_names(fit: Fit, mask: np.ndarray) -> list[str]:
    """Return the names of the ``mask`` columns. Columns of a smooth are reported once, as its linear part."""
    names = {j: fit.names[j] for j in np.flatnonzero(mask)}
    for label, _, columns in fit.smooth_components:
        names.update({j: f"the linear part of {label}" for j in names if columns.start <= j < columns.stop})
    return list(dict.fromkeys(names.values()))


def _is_binary(fit: Fit) -> bool:
    """Return whether each row has one outcome, judged by the likelihood, which is then 1 at the saturated fit."""
    return -get_log_likelihood(fit) < SEPARATED_DEVIANCE * fit.nobs and fit.estimate.deviance < 1

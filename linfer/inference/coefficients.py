"""Default tests and intervals of coefficients: Wald, or profile penalised likelihood for Firth's method."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..errors import ConvergenceError
from ..runtime import Array, ignore_float_errors
from .distributions import compute_critical_value
from .firth_profile import FirthProfile
from .fit import Fit

DEFAULT_ALPHA = 0.05  # the level of the saved statistic "profile_bounds"
SAVED_PROFILE_ALPHAS = (0.5, 0.2, 0.1, 0.01, 0.001)  # also saved; a saved model interpolates other levels


def uses_profile(fit: Fit) -> bool:
    """Return whether default tests and intervals come from Firth's penalised likelihood. Older files hold none."""
    is_available = fit.data is not None or fit.statistics.get("profile_statistics") is not None
    return fit.method == "firth" and fit.robust is None and fit.estimate.converged and is_available


def _compute_term_ratios(profile: FirthProfile, fit: Fit) -> dict[str, float]:
    """Return the penalised likelihood ratio statistic of each term with several finite coefficients."""
    columns = {term.name: fit.get_term_columns(term) for term in fit.spec.terms}
    columns = {name: indices[fit.finite_mask[indices]] for name, indices in columns.items()}
    return {name: profile.compute_ratio(indices) for name, indices in columns.items() if len(indices) > 1}


def _compute_other_bounds(profile: FirthProfile, fit: Fit) -> dict[float, Array]:
    """Return the profile intervals (p, 2) for each of `SAVED_PROFILE_ALPHAS` at which they can be computed."""
    bounds = {}
    for alpha in SAVED_PROFILE_ALPHAS:
        with suppress(ConvergenceError):  # far in a tail; a saved model then extrapolates
            bounds[alpha] = profile.compute_bounds(compute_critical_value(alpha, np.inf))
    return bounds


def _compute_if_profiled(compute: Callable[[FirthProfile, Fit], Any], fit: Fit) -> Any:
    return compute(FirthProfile(fit), fit) if uses_profile(fit) else None


PROFILE_STATISTICS: dict[str, Callable[[Fit], Any]] = {
    "profile_statistics": partial(_compute_if_profiled, lambda profile, fit: profile.compute_statistics()),
    "profile_bounds": partial(
        _compute_if_profiled, lambda profile, fit: profile.compute_bounds(compute_critical_value(DEFAULT_ALPHA, np.inf))
    ),
    "profile_term_ratios": partial(_compute_if_profiled, _compute_term_ratios),
    "other_profile_bounds": partial(_compute_if_profiled, _compute_other_bounds),
}


@ignore_float_errors
def compute_default_statistics(fit: Fit) -> Array:
    """Return the t or z statistic (p,) behind each p-value."""
    return fit.get_statistic("profile_statistics") if uses_profile(fit) else fit.params / fit.bse


def compute_wald_bounds(fit: Fit, alpha: float) -> Array:
    """Return ``params -+ critical value * bse``, (p, 2)."""
    return fit.params[:, None] + np.outer(fit.bse * compute_critical_value(alpha, fit.coefficient_df), [-1, 1])


@ignore_float_errors
def compute_default_bounds(fit: Fit, alpha: float) -> Array:
    """Return the default interval (p, 2) of each coefficient, at the level ``1 - alpha``."""
    if not uses_profile(fit):
        return compute_wald_bounds(fit, alpha)
    cutoff = compute_critical_value(alpha, np.inf)
    if alpha == DEFAULT_ALPHA:
        return fit.get_statistic("profile_bounds").copy()
    return FirthProfile(fit).compute_bounds(cutoff) if fit.data is not None else _interpolate_bounds(fit, cutoff)


def _interpolate_bounds(fit: Fit, cutoff: float) -> Array:
    """Interpolate the bounds that a saved model holds, as a function of the signed root."""
    from scipy.interpolate import Akima1DInterpolator

    saved = {
        0.0: np.column_stack([fit.params] * 2),
        compute_critical_value(DEFAULT_ALPHA, np.inf): fit.get_statistic("profile_bounds"),
    }
    saved |= {
        compute_critical_value(alpha, np.inf): bounds
        for alpha, bounds in fit.get_statistic("other_profile_bounds").items()
    }
    cutoffs, bounds = sorted(saved), np.array([saved[key] for key in sorted(saved)])
    interpolate = Akima1DInterpolator(cutoffs, np.nan_to_num(bounds), method="makima")
    slope = (bounds[-1] - bounds[-2]) / (cutoffs[-1] - cutoffs[-2])
    return interpolate(min(cutoff, cutoffs[-1])) + slope * max(cutoff - cutoffs[-1], 0)

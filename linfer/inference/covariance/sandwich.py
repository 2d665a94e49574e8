"""Sandwich covariances: ``H⁻¹ M H⁻¹``, for the bread ``H`` and an estimate ``M`` of the scores' covariance."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ...errors import LinferError, LinferWarning, format_count, format_list, warn
from ...linalg.gram import Covariance
from ...runtime import Array, check_memory
from ...solvers.problem import SolverState
from ..fit import Fit
from ..records import RobustCovariance
from ..requirements import require_no_kernel_smooths
from .equations import EstimatingEquations
from .large_factor import LargeFactorEquations, has_large_factor
from .nesting import count_nested_df

LEVERAGE_EXPONENTS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}  # of 1 / (1 - leverage), on each squared score
MIN_VARIANCE_RATIO = 1e-10  # to the model's variance; a smaller one is zero up to rounding error


class Meat(NamedTuple):
    """An estimate (p, p) of the scores' covariance, its name in a summary, and its degrees of freedom."""

    label: str
    matrix: Array
    df: float


def compute_sandwich(
    fit: Fit,
    state: SolverState,
    cov_type: str,
    estimate_meat: Callable[[EstimatingEquations], Meat],
    build_equations: Callable[[Fit, SolverState], EstimatingEquations] | None = None,
) -> RobustCovariance:
    """Return the sandwich with the given meat, by default on the estimating equations of the fit's kind."""
    check_sandwich(fit, cov_type)
    if build_equations is None and cov_type in (*LEVERAGE_EXPONENTS, "cluster") and has_large_factor(state):
        build_equations = LargeFactorEquations
    else:
        size = state.rows.design.size
        check_memory(
            6 * size**2, f"A robust covariance of {size:,} coefficients", "Absorb the largest factor: y ~ x | g."
        )
    equations = (build_equations or fit.kind.build_estimating_equations)(fit, state)
    meat = estimate_meat(equations)
    covariance = equations.compute_model_covariance(meat.matrix)
    warn_of_degenerate_variances(fit, covariance, meat.label)
    return RobustCovariance(meat.label, covariance, min(meat.df, equations.df))


def check_sandwich(fit: Fit, cov_type: str) -> None:
    """Raise if ``fit`` has no estimating equations, or no residuals."""
    require_no_kernel_smooths(fit, f"cov_type={cov_type!r}", "Use cov_type='bootstrap'.")
    if fit.df_resid_unseparated <= 0:
        raise LinferError(f"cov_type={cov_type!r} needs more observations than coefficients.")


def warn_of_degenerate_variances(fit: Fit, covariance: Covariance, label: str) -> None:
    is_degenerate = covariance.variances < MIN_VARIANCE_RATIO * fit.scale * fit.estimate.cov_unscaled.variances
    if (is_degenerate := is_degenerate & fit.finite_mask).any():
        names = format_list(np.array(fit.names)[is_degenerate].tolist())
        warn(
            f"The variance ({label}) is zero or negative for {names}, "
            "so those standard errors are NaN. That happens to a term with a column for each cluster, and with two "
            "ways of clustering.",
            LinferWarning,
        )


def estimate_independent_meat(equations: EstimatingEquations, cov_type: str) -> Meat:
    """Return the meat of HC0 to HC3 (MacKinnon and White 1985)."""
    matrix, df = equations.sum_independent(LEVERAGE_EXPONENTS[cov_type], cov_type), equations.fit.df_resid_unseparated
    return Meat(cov_type, matrix * (equations.rows.nobs / df if cov_type == "HC1" else 1), df)


def estimate_autocorrelated_meat(equations: EstimatingEquations, lag_count: int) -> Meat:
    """Return the meat of Newey and West (1987)."""
    return Meat(
        f"HAC, {format_count(lag_count, 'lag')}",
        equations.sum_autocorrelated(lag_count),
        equations.fit.df_resid_unseparated,
    )


def estimate_clustered_meat(equations: EstimatingEquations, clusterings: Mapping[str, Any]) -> Meat:
    """Return the clustered meat; for several ``clusterings`` by inclusion and exclusion (Cameron et al. 2011)."""
    rows = equations.rows
    terms, counts = [], []
    groups = list(clusterings.values())
    for way_count in range(1, len(groups) + 1):
        for subset in itertools.combinations(groups, way_count):
            count, products = equations.sum_clustered(subset)
            if count < 2:
                raise LinferError(
                    f"Clustered standard errors need at least two clusters, but {format_list(clusterings)} gives one."
                )
            counts.append(count)
            terms.append(products * ((-1) ** (way_count + 1) * count / (count - 1)))
    df_resid = equations.fit.df_resid_unseparated + count_nested_df(equations.fit, list(clusterings.values()))
    df_resid += equations.fit.random_edf  # the scores are marginal, so only the fixed effects use degrees of freedom
    label = " and ".join(f"{name} ({count:,})" for name, count in zip(clusterings, counts, strict=False))
    return Meat(f"clustered by {label}", reduce(operator.add, terms) * ((rows.nobs - 1) / df_resid), min(counts) - 1)


def compute_lmrob_covariance(fit: Fit, state: SolverState) -> RobustCovariance | None:
    """Return the covariance of ``robustbase::lmrob``, or None for an exact fit, which has no scale."""
    if (nuisance := state.nuisance) is None or fit.df_resid_unseparated <= 0:
        return None

    def estimate_meat(equations: EstimatingEquations) -> Meat:
        adjustment = nuisance.variance_adjustment * np.outer(nuisance.loading, nuisance.loading)
        return Meat("sandwich, as lmrob", equations.sum_independent(0, "lmrob") + adjustment, fit.df_resid_unseparated)

    return compute_sandwich(fit, state, "lmrob", estimate_meat)

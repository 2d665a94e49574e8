"""The values of ``cov_type``, and the estimator that each selects."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...runtime import ignore_float_errors
from ...solvers.problem import SolverState
from ..bootstrap import run_bootstrap
from ..fit import Fit
from ..mixed.bootstrap import run_mixed_bootstrap
from ..records import CovarianceChoice, RobustCovariance
from .panel import estimate_cross_sectional_meat, estimate_within_unit_meat
from .sandwich import (
    Meat,
    compute_sandwich,
    estimate_autocorrelated_meat,
    estimate_clustered_meat,
    estimate_independent_meat,
)
from .small_sample import (
    TooManyColumnsError,
    compute_adjusted_covariance,
    compute_effective_df,
    compute_jackknife,
    count_clusters,
)

HETEROSKEDASTICITY_ROBUST_TYPES = (
    "HC0",
    "HC1",
    "cluster",
    "CR3",
    "HAC",
    "hac-groupsum",
    "hac-panel",
    "bootstrap",
)  # those that any loss can have
COVARIANCE_TYPES = {  # each with the keys of cov_kwds that it requires, and those that it allows
    **dict.fromkeys(("nonrobust", "density", "kernel", "iid", "lmrob", "HC0", "HC1", "HC2", "HC3"), ((), ())),
    **dict.fromkeys(("cluster", "CR2", "CR3"), (("groups",), ())),
    "hac-groupsum": (("time",), ("maxlags",)),
    "hac-panel": (("groups", "time"), ("maxlags",)),
    "HAC": (("maxlags",), ()),
    "bootstrap": ((), ("reps", "seed", "groups")),
}
COVARIANCE_ALIASES = {"ker": "kernel", "driscoll-kraay": "hac-groupsum"}
AUTOMATIC_CLUSTERS = "clusters"  # the kind of choice that ``cluster=`` makes on its own
MIN_EFFECTIVE_CLUSTERS = 8  # degrees of freedom, below which the usual 95% interval covers under 90%
MAX_CHECKED_CLUSTERS, MAX_CHECKED_ROWS, MAX_CHECKED_COLUMNS = 1000, 200_000, 50  # keep that check to milliseconds
MAX_FEW_CLUSTERS = 50  # with up to this many, the usual formula's intervals can be far too short


@ignore_float_errors
def compute_robust_covariance(fit: Fit, choice: CovarianceChoice) -> RobustCovariance | None:
    """Return the covariance of ``fit`` for ``choice``, or None to use the model-based covariance."""
    state = fit.require_training_data("A robust covariance").solver_state
    if choice.kind == "nonrobust" or state is None:
        return None
    if choice.kind == AUTOMATIC_CLUSTERS:
        return _compute_default_clustered(fit, state, choice)
    if choice.kind == "CR2":
        return compute_adjusted_covariance(fit, state, choice.groups, "CR2")
    if choice.kind == "CR3":
        with suppress(TooManyColumnsError):
            if fit.kind.has_cluster_leverage:
                return compute_adjusted_covariance(fit, state, choice.groups, "CR3")
        return compute_jackknife(fit, choice.groups)
    if choice.kind in fit.kind.covariance_estimators:
        return fit.kind.covariance_estimators[choice.kind](fit, state)
    if choice.kind == "bootstrap":
        draws = (run_mixed_bootstrap if fit.spec.groupings else run_bootstrap)(
            fit, next(iter(choice.groups.values()), None), **choice.options
        )
        cluster_suffix = "".join(f", by {name}" for name in choice.groups)
        return RobustCovariance(
            f"bootstrap of {draws.reps:,} resamples{cluster_suffix}",
            draws.covariance(),
            draws.df if fit.spec.groupings else min(draws.df, fit.df_resid_unseparated),
        )
    return compute_sandwich(fit, state, choice.kind, _select_meat(choice))


def _compute_default_clustered(fit: Fit, state: SolverState, choice: CovarianceChoice) -> RobustCovariance | None:
    """Return the usual clustered covariance or, with few clusters, CR2. Where that is unavailable, return CR3."""
    first, *others = choice.groups.values()
    if others or (
        (count := count_clusters(fit, first)) > MAX_FEW_CLUSTERS and not _is_dominated(fit, state, choice, count)
    ):
        return compute_robust_covariance(fit, replace(choice, kind="cluster"))
    with suppress(TooManyColumnsError):
        if fit.kind.has_cluster_leverage:
            return compute_adjusted_covariance(fit, state, choice.groups, "CR2")
    return compute_jackknife(fit, choice.groups)


def _is_dominated(fit: Fit, state: SolverState, choice: CovarianceChoice, cluster_count: int) -> bool:
    """Return whether a few of many clusters determine some coefficient. Only small models are checked."""
    is_small = (
        cluster_count <= MAX_CHECKED_CLUSTERS
        and fit.rows.size <= MAX_CHECKED_ROWS
        and len(fit.params) <= MAX_CHECKED_COLUMNS
    )
    if not (is_small and fit.kind.has_cluster_leverage):
        return False
    with suppress(TooManyColumnsError):
        df = compute_effective_df(fit, state, choice.groups, MAX_CHECKED_COLUMNS)
        return bool((df[fit.finite_mask] < MIN_EFFECTIVE_CLUSTERS).any())
    return False


def _select_meat(choice: CovarianceChoice) -> Callable[..., Meat]:
    lag_count = choice.options.get("maxlags")
    if choice.kind == "hac-groupsum":
        return partial(estimate_cross_sectional_meat, periods=choice.periods, lag_count=lag_count)
    if choice.kind == "hac-panel":
        return partial(estimate_within_unit_meat, units=choice.groups, periods=choice.periods, lag_count=lag_count)
    if choice.kind == "cluster":
        return partial(estimate_clustered_meat, clusterings=choice.groups)
    if choice.kind == "HAC":
        return partial(estimate_autocorrelated_meat, lag_count=int(choice.options["maxlags"]))
    return partial(estimate_independent_meat, cov_type=choice.kind)

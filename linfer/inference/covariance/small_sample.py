"""Clustered covariances that correct for leverage: CR2, and CR3, which is the jackknife."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ...data.rows import Chunk
from ...errors import LinferError, LinferWarning, format_list, warn
from ...linalg.gram import Covariance
from ...objective.losses import HessianType
from ...progress import iterate_with_progress
from ...runtime import Array
from ...solvers.problem import SolverState
from ..fit import Fit
from ..records import RobustCovariance
from .equations import CLUSTER_KEY
from .moments import ClusterMoments
from .nesting import is_nested_in_clusters
from .sandwich import check_sandwich, warn_of_degenerate_variances

MAX_GRAM_ELEMENTS = 3e7  # of all the clusters' Gram matrices
MAX_UNOBSERVED_SHARE = 0.5  # of a coefficient's variance
MAX_WORK = 1e11  # rows times the squared number of columns
UNIT_LEVERAGE_TOLERANCE = 1e-9  # a direction that one cluster alone determines has no residual, and is left out


class TooManyColumnsError(LinferError):
    """The clusters' Gram matrices would take too much time or memory."""


@dataclass(eq=False)
class ClusterSums:
    """Each cluster's ``grams`` (clusters, k, k) and ``scores`` (clusters, k), in coordinates with unit information.

    ``root`` (p, r) maps the first r coordinates to the coefficients. The others belong to absorbed effects.
    """

    name: str
    grams: Array
    scores: Array
    root: Array


def get_single_clustering(clusterings: Mapping[str, Any], operation: str) -> tuple[str, Any]:
    if len(clusterings) != 1:
        raise LinferError(f"{operation} supports one way of clustering; got {format_list(clusterings)}. Choose one.")
    return next(iter(clusterings.items()))


def list_clusters(fit: Fit, clusters: Any) -> Array:
    """Return the distinct keys in the column ``clusters``."""
    rows = fit.rows.with_columns({CLUSTER_KEY: clusters})
    return pd.unique(rows.collect(lambda partition: [pd.unique(partition.columns[CLUSTER_KEY])])[0])


def count_clusters(fit: Fit, clusters: Any) -> int:
    return int(clusters.max()) + 1 if isinstance(clusters, np.ndarray) else len(list_clusters(fit, clusters))


def sum_by_cluster(
    fit: Fit, state: SolverState, clusterings: Mapping[str, Any], operation: str, max_width: float = np.inf
) -> ClusterSums:
    """Return the sums of one clustering. Effects that are nested in the clusters need no coordinates."""
    name, clusters = get_single_clustering(clusterings, operation)
    if (cluster_count := count_clusters(fit, clusters)) < 2:
        raise LinferError(f"Clustered standard errors need at least two clusters, but {name!r} gives one.")
    equations = fit.kind.build_estimating_equations(fit, state)
    rows, loss, coef = equations.attach_columns({CLUSTER_KEY: clusters}), fit.estimate.loss, state.coef

    def check_width(width: int) -> None:
        if width > max_width or cluster_count * width**2 > MAX_GRAM_ELEMENTS or rows.size * width**2 > MAX_WORK:
            raise TooManyColumnsError(
                f"{operation} is too large: {cluster_count:,} clusters, {rows.size:,} rows and {width:,} columns and "
                "effects that are not nested in the clusters. Use cov_type='CR3' or 'cluster'."
            )

    root, whiten = equations.build_whitening(lambda block: is_nested_in_clusters(rows, block), check_width)

    def sum_chunk(chunk: Chunk) -> dict[Any, list[Array]]:
        _, score, weight, _ = loss.compute_derivatives(chunk, chunk.compute_eta(coef), HessianType.EXPECTED)
        weights, order = chunk.compute_working_weights(weight), np.argsort(chunk.columns[CLUSTER_KEY], kind="stable")
        columns, scores = whiten(chunk).T[order], chunk.apply_weights(score)[order]
        weighted = columns if weights is None else columns * weights[order, None]
        keys, starts = np.unique(chunk.columns[CLUSTER_KEY][order], return_index=True)
        parts = zip(keys.tolist(), map(slice, starts, [*starts[1:], None]), strict=True)
        return {key: [weighted[part].T @ columns[part], scores[part] @ columns[part]] for key, part in parts}

    sums = rows.map_reduce(sum_chunk)
    grams, scores = (np.array(part) for part in zip(*(sums[key] for key in sorted(sums)), strict=True))
    return ClusterSums(name, grams, scores, state.basis.to_model_coordinates(root))


def compute_adjusted_covariance(
    fit: Fit, state: SolverState, clusterings: Mapping[str, Any], cov_type: str
) -> RobustCovariance:
    """Return CR2 or CR3, with a warning about any coefficient whose variance they cannot estimate."""
    check_sandwich(fit, cov_type)
    sums = sum_by_cluster(fit, state, clusterings, f"cov_type={cov_type!r}")
    robust, is_unobserved = _adjust_residuals(fit, state, sums, cov_type)
    warn_of_degenerate_variances(fit, robust.covariance, robust.label)
    if is_unobserved.any():
        warn(
            f"A single cluster determines {format_list(np.array(fit.names)[is_unobserved].tolist())}, as when only one "
            "is treated, so those clustered standard errors are far too small. No clustered test of them is valid.",
            LinferWarning,
        )
    return robust


def compute_effective_df(fit: Fit, state: SolverState, clusterings: Mapping[str, Any], max_width: float) -> Array:
    """Return CR2's degrees of freedom of each coefficient, or 0 where a single cluster determines it."""
    check_sandwich(fit, "CR2")
    sums = sum_by_cluster(fit, state, clusterings, "cluster=", max_width)
    robust, is_unobserved = _adjust_residuals(fit, state, sums, "CR2")
    assert robust.moments is not None
    return np.where(is_unobserved, 0, robust.moments.compute_df(None))


def _adjust_residuals(fit: Fit, state: SolverState, sums: ClusterSums, cov_type: str) -> tuple[RobustCovariance, Array]:
    """Multiply each cluster's residuals by ``I - H`` to the power -1/2 for CR2, or -1 for CR3.

    Also return a mask of the coefficients whose variance is mostly in directions that have no residuals.
    """
    (leverages, vectors), width = np.linalg.eigh(sums.grams), sums.root.shape[1]
    complements = np.where(leverages < 1 - UNIT_LEVERAGE_TOLERANCE, 1 - leverages, np.inf)
    multipliers = complements ** (-0.5 if cov_type == "CR2" else -1.0)

    def apply_function(values: Array) -> Array:
        """Return the first rows of each cluster's matrix with the eigenvalues ``values``."""
        return (vectors[:, :width] * values[:, None]) @ vectors.swapaxes(1, 2)

    influences = np.einsum("grk,gk->rg", apply_function(multipliers), sums.scores)
    covariance = Covariance(sums.root @ (np.transpose(np.linalg.qr(influences.T, mode="r")) if width else influences))
    if (ridge := state.penalty.ridge) is not None:  # the smooths' prior accounts for smoothing bias
        prior_root = state.cov_unscaled.matvec(np.eye(len(ridge))[:, ridge > 0] * np.sqrt(fit.scale * ridge[ridge > 0]))
        covariance = covariance.add_outer_product(state.basis.to_model_coordinates(prior_root))
    label = f"{cov_type}, clustered by {sums.name} ({len(leverages):,})"
    unobserved = sums.root @ apply_function(1.0 * np.isinf(complements))[:, :, :width].sum(axis=0)
    is_unobserved = (unobserved * sums.root).sum(axis=1) > MAX_UNOBSERVED_SHARE * (sums.root**2).sum(axis=1)
    if cov_type == "CR3":
        return RobustCovariance(label, covariance, len(leverages) - 1, is_small_sample=True), is_unobserved
    variances = apply_function(leverages * multipliers**2)[:, :, :width]
    moments = ClusterMoments(sums.root, variances, apply_function(leverages * multipliers))
    typical_df = np.median(moments.compute_df(None)[fit.finite_mask]) if fit.finite_mask.any() else len(leverages) - 1
    return RobustCovariance(f"{label}, Satterthwaite df", covariance, float(typical_df), True, moments), is_unobserved


def compute_jackknife(fit: Fit, clusterings: Mapping[str, Any]) -> RobustCovariance:
    """Return CR3 by refitting without each cluster. A coefficient that some refit cannot estimate gets NaN."""
    name, clusters = get_single_clustering(clusterings, "cov_type='CR3'")
    problem = fit.require_training_data("The jackknife").problem
    rows, keys = problem.rows.with_columns({CLUSTER_KEY: clusters}), list_clusters(fit, clusters).tolist()
    if len(keys) < 2:
        raise LinferError(f"Clustered standard errors need at least two clusters, but {name!r} gives one.")

    def build_predicate(key: Any) -> Callable[[Chunk], Array]:
        return lambda chunk: chunk.columns[CLUSTER_KEY] != key

    deviations = np.empty((len(fit.params), len(keys)))
    for index, key in enumerate(iterate_with_progress(keys, "Jackknife")):
        estimate = fit.refit(rows=rows.filter(build_predicate(key)), omitted=fit.estimate.aliased).estimate
        is_changed = ~np.isfinite(estimate.params)
        if estimate.null_space_vector is not None:
            is_changed |= estimate.null_space_vector != 0
        deviations[:, index] = np.where(is_changed, np.nan, estimate.coef - fit.estimate.coef)
    covariance = Covariance(np.where(np.isnan(deviations).any(axis=1, keepdims=True), 0, deviations))
    label = f"CR3, clustered by {name} ({len(keys):,})"
    warn_of_degenerate_variances(fit, covariance, label)
    return RobustCovariance(label, covariance, len(keys) - 1, is_small_sample=True)

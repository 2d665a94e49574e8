"""The parametric and the cluster bootstrap of a mixed model. Each resample estimates the variances again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ...data.grouping import is_nested, renumber_codes
from ...data.rows import FREQUENCY, WEIGHTS, Dataset, Y, take_rows
from ...errors import LinferError
from ...runtime import Array
from ...solvers.estimate import Estimate
from ...solvers.problem import Problem
from ..bootstrap import Bootstrap, check_unit_count, collect_draws
from ..fit import Fit
from .components import build_component_index, compute_component, list_components


@dataclass(frozen=True, repr=False)
class MixedBootstrap(Bootstrap):
    """Coefficients and variance components refitted to resamples."""

    _components: pd.DataFrame

    @property
    def variance_components(self) -> pd.DataFrame:
        """The standard deviations and correlations, with a row for each resample that could be fitted."""
        return self._components.copy()


def run_mixed_bootstrap(fit: Fit, groups: Array | None, reps: int = 999, seed: int = 0) -> MixedBootstrap:
    """Refit to responses simulated from the fit or, given the cluster codes ``groups`` (n,), to resampled clusters."""
    problem, components, component_draws = fit.require_in_memory_data("The bootstrap").problem, list_components(fit), []
    if groups is None and not fit.family.has_likelihood:
        raise LinferError(f"{fit.family.name} has no distribution to simulate. Resample clusters with groups=.")
    draw_changes = _build_simulator(fit) if groups is None else _build_cluster_sampler(problem, groups)

    def refit_resample(generator: np.random.Generator) -> Estimate:
        estimate = fit.refit(omitted=fit.estimate.aliased, **draw_changes(generator)).estimate
        component_draws.append([compute_component(estimate, component) for component in components])
        return estimate

    draws = collect_draws(fit, refit_resample, reps, seed)
    table = pd.DataFrame(component_draws, columns=build_component_index(components))
    return MixedBootstrap(draws, fit.params, fit.names, np.inf if groups is None else int(groups.max()), table)


def _copy_rows(rows: Dataset, indices: Array) -> Dataset:
    """Return the rows at ``indices``, which may repeat."""
    return Dataset(rows.design, {key: take_rows(values, indices) for key, values in rows.columns.items()}, len(indices))


def _build_simulator(fit: Fit) -> Callable[[np.random.Generator], dict[str, Any]]:
    """Return a function that draws new random effects and responses, as changes to the problem."""
    rows, family, groupings = fit.rows, fit.family, fit.group_effects
    if FREQUENCY in rows.columns:  # each repeated observation gets its own response
        rows = _copy_rows(rows, np.repeat(np.arange(rows.size), rows.columns[FREQUENCY].astype(np.intp)))
        rows = rows.with_columns(
            {WEIGHTS: rows.columns[WEIGHTS] / rows.columns[FREQUENCY], FREQUENCY: np.ones(rows.size)}
        )
    fixed_eta, weights = rows.map_concatenate(fit.select_groupings().compute_eta), rows.columns.get(WEIGHTS, 1.0)
    family.draw(np.random.default_rng(0), family.link.inverse(fixed_eta), weights, fit.scale)  # raises if it cannot

    def simulate(generator: np.random.Generator) -> dict[str, Any]:
        eta = fixed_eta
        for grouping in groupings:
            covariance = fit.random_estimates.groups[grouping.name].covariance
            deviations = np.sqrt(covariance.diagonal()) + np.finfo(float).tiny
            eigenvalues, eigenvectors = np.linalg.eigh(covariance / deviations / deviations[:, None])
            root = deviations[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
            effects = root @ generator.standard_normal((len(root), grouping.level_count))
            eta = eta + grouping.read(rows.columns, rows.size).matvec(effects)
        mu = family.link.inverse(eta)
        if not ((mu >= family.bounds[0]) & (mu <= family.bounds[1])).all():
            raise LinferError("A simulated mean is outside the family's range.")
        return {"rows": rows.with_columns({Y: np.asarray(family.draw(generator, mu, weights, fit.scale), float)})}

    return simulate


def _build_cluster_sampler(problem: Problem, groups: Array) -> Callable[[np.random.Generator], dict[str, Any]]:
    """Return a function that resamples clusters. In a cluster that is drawn twice, nested levels get new labels."""
    rows, order, sizes = problem.rows, np.argsort(groups, kind="stable"), np.bincount(groups)
    members = np.split(order, np.cumsum(sizes)[:-1])
    nested_keys = {grouping.key for grouping in problem.groupings if is_nested(rows.columns[grouping.key], groups)}
    if not nested_keys:
        raise LinferError(
            f"The clusters in groups= split the levels of {problem.groupings[0].name!r}, so they are not independent. "
            "Use coarser clusters, or omit groups= for the parametric bootstrap."
        )
    cluster_count = check_unit_count(len(members))

    def resample(generator: np.random.Generator) -> dict[str, Any]:
        drawn = generator.integers(cluster_count, size=cluster_count)
        resampled = _copy_rows(rows, np.concatenate([members[cluster] for cluster in drawn]))
        draw_indices, groupings = np.repeat(np.arange(cluster_count), sizes[drawn]), []
        for grouping in problem.groupings:
            codes = resampled.columns[grouping.key]
            codes = renumber_codes(
                draw_indices * grouping.level_count + codes if grouping.key in nested_keys else codes
            )
            resampled = resampled.with_columns({grouping.key: codes})
            groupings.append(replace(grouping, level_count=int(codes.max()) + 1))
        return {"rows": resampled, "groupings": groupings}

    return resample

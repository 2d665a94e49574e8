"""The estimates of a mixed model's random part, in the model's coordinates, and their values on rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...data.rows import Chunk
from ...linalg.grouped.effects import GroupEffects, LevelRows
from ...runtime import Array
from ..estimate import Details
from .likelihood import LikelihoodEvaluation


@dataclass(frozen=True, eq=False)
class GroupEstimate:
    """The effects of one grouping. Arrays by level have a further, last entry for a level that the fit did not have.

    Attributes
    ----------
    covariance
        The covariance (q, q) of a level's effects.
    modes, mode_covariances
        The conditional modes (q, levels + 1), and their covariances given the coefficients, (q, q, levels + 1).
    mode_root
        The change (k, q, levels + 1) of the modes for each column of the root of the coefficients' covariance.
    edf
        The effective degrees of freedom of each covariance block.
    is_singular
        Whether each covariance block is singular.
    """

    covariance: Array
    modes: Array
    mode_covariances: Array
    mode_root: Array
    edf: list[float]
    is_singular: list[bool]


@dataclass(frozen=True, eq=False)
class PairEstimate:
    """The conditional covariances (q, r, pairs + 1) of the effects of two groupings, for levels that share a row.

    ``keys`` holds the sorted ``left level * (right level count + 1) + right level``. The last covariance is zero.
    """

    left: str
    right: str
    keys: Array
    covariances: Array


@dataclass(frozen=True, eq=False)
class MixedDetails(Details):
    """Results of maximising a marginal likelihood.

    Attributes
    ----------
    criterion
        ``-2 llf``. For a family without a shape or dispersion to estimate, it lacks the saturated likelihood.
    is_restricted
        Whether it is the REML criterion.
    node_count
        The number of quadrature nodes: 1 for Laplace's approximation, and 0 where the likelihood is exact.
    parameter_count
        The unpenalised coefficients and all other estimated parameters.
    log_determinant_error
        The standard error of ``criterion``, if an iterative method estimated it.
    """

    groups: dict[str, GroupEstimate]
    pairs: list[PairEstimate]
    criterion: float
    is_restricted: bool
    node_count: int
    parameter_count: int
    log_determinant_error: float

    @property
    def edf(self) -> float:
        """The effective degrees of freedom of all the random effects."""
        return sum(sum(group.edf) for group in self.groups.values())

    def compute_random_part(self, groupings: Sequence[GroupEffects], chunk: Chunk) -> Array:
        """Return ``Z b`` for ``groupings``: (rows,), or (predictors, rows) for a stacked design."""
        total = np.zeros((len(chunk.design.predictors), chunk.size))
        for grouping in groupings:
            total[grouping.predictor] += grouping.read(chunk.columns, chunk.size).matvec(
                self.groups[grouping.name].modes
            )
        return total if len(total) > 1 else total[0]

    def compute_prior_variances(self, groupings: Sequence[GroupEffects], chunk: Chunk) -> Array:
        """Return the variance (rows,) of ``Z b`` for new levels."""
        variances = np.zeros(chunk.size)
        for grouping in groupings:
            values = grouping.design.build_matrix(chunk.columns, chunk.size).dense
            variances += np.einsum("qi,qi->i", self.groups[grouping.name].covariance @ values, values)
        return variances

    def project_rows(self, groupings: Sequence[GroupEffects], chunk: Chunk, coef_root: Array) -> Array:
        """Return the change (k, rows) of ``X coef + Z b`` for each column of the covariance's ``coef_root`` (p, k)."""
        projections = chunk.X.matvec(coef_root)
        for grouping in groupings:
            projections += grouping.read(chunk.columns, chunk.size).matvec(self.groups[grouping.name].mode_root)
        return projections

    def compute_conditional_variances(self, groupings: Sequence[GroupEffects], chunk: Chunk) -> Array:
        """Return the variance (rows,) of ``Z b`` given the data and the coefficients."""
        levels = {grouping.name: grouping.read(chunk.columns, chunk.size) for grouping in groupings}
        variances = np.zeros(chunk.size)
        for name, rows in levels.items():
            variances += rows.compute_bilinear_forms(self.groups[name].mode_covariances, rows.values)
        for pair in self.pairs:
            if pair.left in levels and pair.right in levels:
                left, right = levels[pair.left], levels[pair.right]
                keys = left.codes.astype(np.int64) * self.groups[pair.right].modes.shape[1] + right.codes
                indices = np.searchsorted(pair.keys, keys)
                indices[pair.keys.take(indices, mode="clip") != keys] = len(pair.keys)
                variances += 2 * LevelRows(indices, left.values).compute_bilinear_forms(pair.covariances, right.values)
        return variances


def build_group_estimates(
    optimum: LikelihoodEvaluation, effects: Array, coef_root: Array
) -> tuple[dict[str, GroupEstimate], list[PairEstimate]]:
    """Convert the spherical ``effects`` (m,) and their uncertainty. ``coef_root`` (p, k) is in solver coordinates."""
    likelihood, mode = optimum.likelihood, optimum.mode
    design, pattern, layout = likelihood.design, likelihood.pattern, likelihood.layout
    scale, inverse_blocks = layout.get_scale(optimum.point), optimum.inverse.random_blocks
    to_model = [transform @ root for transform, root in zip(design.transforms, mode.roots.exact, strict=True)]
    modes = pattern.split(pattern.multiply_effects(to_model, effects))
    spherical_root = np.dot(-coef_root.T, mode.factor.regression.T)
    mode_roots = pattern.split(pattern.multiply_effects(to_model, spherical_root))
    covariances = pattern.transform([np.sqrt(scale) * matrix for matrix in to_model], inverse_blocks)
    working_root = (
        spherical_root
        if layout.coef.start == layout.size
        else np.dot(mode.factor.schur.inverse_root.T, mode.factor.regression.T)
    )
    variances = pattern.split(pattern.get_diagonal(inverse_blocks) + np.einsum("km,km->m", working_root, working_root))
    groups = {}
    for k, (grouping, transform) in enumerate(zip(design.groupings, design.transforms, strict=True)):
        covariance = transform @ layout.build_covariances(optimum.point)[k] @ transform.T
        has_variance = np.asarray(mode.roots.exact[k].any(axis=0))
        effect_edf = (1 - variances[k]).sum(axis=1) * has_variance
        groups[grouping.name] = GroupEstimate(
            covariance,
            _append_level(modes[k], 0.0),
            _append_level(covariances[k], covariance),
            _append_level(mode_roots[k], 0.0),
            [float(effect_edf[block].sum()) for _, block in grouping.blocks],
            [not has_variance[block].all() for _, block in grouping.blocks],
        )
    pairs = []
    for pair, blocks in list(zip(pattern.pairs, covariances, strict=True))[len(groups) :]:
        left, right = design.groupings[pair.left], design.groupings[pair.right]
        keys = pair.left_levels * (right.level_count + 1) + pair.right_levels
        pairs.append(PairEstimate(left.name, right.name, keys, _append_level(blocks, 0.0)))
    return groups, pairs


def _append_level(values: Array, last: Array | float) -> Array:
    extended = np.empty((*values.shape[:-1], values.shape[-1] + 1))
    extended[..., :-1], extended[..., -1] = values, last
    return extended

"""The leverage of absorbed effects, and the estimating equations that allow for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from ...data.rows import Chunk
from ...errors import LinferError
from ...linalg.absorbed.design import add_effects
from ...linalg.absorbed.system import EffectSystem
from ...linalg.blocks import Block, CategoricalInput
from ...runtime import Array, check_memory
from ...solvers.absorbed.within import AbsorbedState
from ..covariance.equations import EstimatingEquations
from ..fit import Fit

MAX_INVERTED_EFFECTS = 3000  # outside the largest grouping; each row's leverage takes work in proportion
BLOCK_ELEMENTS = 2**19  # rows times effects that are held at once


def get_absorbed_state(fit: Fit, operation: str) -> AbsorbedState:
    state = fit.require_training_data(operation).solver_state
    assert isinstance(state, AbsorbedState)
    return state


class EffectVariances:
    """The variances ``d'(D'WD)⁻d`` of rows' sums of effects, at known coefficients and unit dispersion."""

    def __init__(self, system: EffectSystem) -> None:
        graph = system.graph
        if len(graph.rest) > MAX_INVERTED_EFFECTS:
            raise LinferError(
                f"This result needs each row's leverage, which is limited to {MAX_INVERTED_EFFECTS:,} absorbed effects "
                f"besides those of the largest factor; the model has {len(graph.rest):,}. For standard errors of the "
                "coefficients use cov_type='HC1' or cluster=."
            )
        check_memory(3 * graph.design.size * len(graph.rest), "The leverage of the absorbed effects", "Absorb fewer.")
        self._design, self._root, self._inverse_totals = (
            graph.design,
            system.compute_rest_root(),
            system.inverse_leading,
        )
        self._leading_key = graph.leading_grouping.key

    def compute(self, chunk: Chunk) -> Array:
        effects = self._design.read(chunk.columns, chunk.size)
        variances, step = (
            self._inverse_totals[chunk.columns[self._leading_key]],
            BLOCK_ELEMENTS // (self._root.shape[1] + 1),
        )
        for rows in (slice(start, start + step) for start in range(0, chunk.size, step)):
            out = np.zeros((len(variances[rows]), self._root.shape[1])).T
            variances[rows] += (add_effects(out, [effect.select(rows) for effect in effects], self._root) ** 2).sum(
                axis=0
            )
        return variances


class AbsorbedEquations(EstimatingEquations):
    """The equations of the within design. Leverage adds that of the effects."""

    state: AbsorbedState

    @cached_property
    def _effect_variances(self) -> EffectVariances:
        return EffectVariances(self.state.system)

    def compute_unscaled_variances(self, chunk: Chunk) -> Array:
        return super().compute_unscaled_variances(chunk) + self._effect_variances.compute(chunk)

    def build_whitening(
        self, is_nested: Callable[[Block], bool], check_width: Callable[[int], None]
    ) -> tuple[Array, Callable[[Chunk], Array]]:
        system, graph = self.state.system, self.state.system.graph
        leading, root = graph.leading_grouping, self.state.cov_unscaled.left_factor
        blocks = [Block((CategoricalInput(grouping.key, grouping.level_count),)) for grouping in graph.design.groupings]
        if all(map(is_nested, blocks)):
            return super().build_whitening(is_nested, check_width)
        level_count = 0 if is_nested(blocks[graph.design.groupings.index(leading)]) else leading.level_count
        check_width(root.shape[1] + len(graph.rest) + level_count)
        check_memory(
            3 * graph.design.size * len(graph.rest), "The leverage of the absorbed effects", "Use cov_type='cluster'."
        )
        leading_root = np.zeros((graph.design.size, level_count))
        np.fill_diagonal(leading_root[graph.leading], np.sqrt(system.inverse_leading))
        effect_root, design = np.hstack([system.compute_rest_root(), leading_root]), graph.design

        def whiten(chunk: Chunk) -> Array:
            columns = np.zeros((chunk.size, root.shape[1] + effect_root.shape[1])).T
            columns[: root.shape[1]] = chunk.X.matvec(root)
            add_effects(columns[root.shape[1] :], design.read(chunk.columns, chunk.size), effect_root)
            return columns

        return root, whiten

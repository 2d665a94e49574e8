"""The pattern of levels in the rows: its order by the leading factor, its components, and the rank that they imply."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ...runtime import Array
from ..blocks import CODE_DTYPE
from .design import AbsorbedDesign, EffectRows

CONSTANT_SLOPE_TOLERANCE = 1e-26  # of a level's raw sum of squares; a smaller centred one is rounding error


class LevelGraph:
    """All the rows of ``D``, which is split as ``[L R]``: the intercepts of the largest grouping, and the rest.

    Attributes
    ----------
    effects, intercepts
        The rows of every effect, and of the intercepts alone.
    row_counts
        The number of rows (m,) of each column's level.
    leading, rest
        The columns of ``L`` as a slice, and those of ``R`` as indices.
    starts, order
        Where each leading level begins among the sorted rows, and their order; None if they are already sorted.
    codes, values
        The sorted rows of ``R``, as `multiply_schur_complement` takes them. Slopes are centred within their level.
    slope_centres
        For each slope: its columns, those of its intercepts, and the mean by level.
    """

    def __init__(self, design: AbsorbedDesign, effects: list[EffectRows]) -> None:
        from . import kernels

        self.design, self.effects = design, effects
        self.intercepts = [effect for effect in effects if effect.values is None]
        self.row_counts = np.empty(design.size, int)
        for intercept, slices in zip(self.intercepts, design.slices, strict=True):
            counts = kernels.count_levels(intercept.codes, count_levels(intercept))
            self.row_counts[slices[0].start : slices[-1].stop] = np.tile(counts, len(slices))
        leading = max(self.intercepts, key=count_levels)
        self.leading, self.rest = leading.levels, np.delete(np.arange(design.size), leading.levels)
        self.leading_grouping = max(design.groupings, key=lambda grouping: grouping.level_count)
        self.starts = np.append(0, np.cumsum(self.row_counts[self.leading]))
        is_sorted = (leading.codes[1:] >= leading.codes[:-1]).all()
        self.order = None if is_sorted else kernels.group_rows(leading.codes, count_levels(leading))[1]
        others = [effect for effect in effects if effect is not leading]
        offsets = np.searchsorted(self.rest, [effect.levels.start for effect in others]).astype(CODE_DTYPE)
        self.codes = tuple(
            self.sort_rows(effect.codes) + offset for effect, offset in zip(others, offsets, strict=True)
        )
        self.slope_centres: list[tuple[slice, slice, Array]] = []
        self.values = None
        if len(effects) > len(self.intercepts):
            self.values = np.array([self.sort_rows(self._centre_values(effect)) for effect in others])

    def sort_rows(self, values: Array) -> Array:
        return values if self.order is None else values.take(self.order, mode="clip")

    def _centre_values(self, effect: EffectRows) -> Array:
        """Return an effect's values (n,), and record the centres of a slope. A constant slope variable becomes zero."""
        if effect.values is None:
            return np.ones(len(effect.codes))
        codes, values, level_count = effect.codes, effect.values[0], count_levels(effect)
        centres = np.zeros(level_count)
        for _ in range(2):  # the second round removes the rounding error of the first
            centres += np.bincount(codes, values - centres[codes], level_count) / self.row_counts[effect.levels].clip(1)
        intercepts = next(slices[0] for slices in self.design.slices if effect.levels in slices)
        self.slope_centres.append((effect.levels, intercepts, centres))
        centred = values - centres[codes]
        centred_squares, squares = (np.bincount(codes, column**2, level_count) for column in (centred, values))
        is_constant = centred_squares <= CONSTANT_SLOPE_TOLERANCE * squares
        self.row_counts[effect.levels][is_constant] = 0
        return np.where(is_constant[codes], 0.0, centred)

    def centre_sums(self, sums: Array) -> Array:
        """Convert ``D'v`` (..., m) to the sums of the centred slopes, in place."""
        for slopes, intercepts, centres in self.slope_centres:
            sums[..., slopes] = (sums[..., slopes] - centres * sums[..., intercepts]) * (self.row_counts[slopes] > 0)
        return sums

    def uncentre_effects(self, effects: Array) -> Array:
        """Convert the effects (..., m) of centred slopes to those of ``D``, in place."""
        for slopes, intercepts, centres in self.slope_centres:
            effects[..., intercepts] -= centres * effects[..., slopes]
        return effects

    @cached_property
    def component_rank(self) -> int:
        """An upper bound on the rank of ``D``, which is exact for the intercepts of up to two groupings.

        Each grouping loses one column for each component that it forms with the earlier grouping that gives the most.
        """
        intercepts, lost_count = sorted(self.intercepts, key=count_levels, reverse=True), 0
        for index, effect in enumerate(intercepts[1:], 1):
            is_used, levels = self.row_counts[effect.levels] > 0, np.arange(count_levels(effect))
            lost_count += max(int((is_used & (_label(other, effect) == levels)).sum()) for other in intercepts[:index])
        return int(np.count_nonzero(self.row_counts)) - lost_count

    def normalise(self, effects: Array) -> Array:
        """Return equivalent ``effects`` (m,), in which each later grouping's first level in a component is zero."""
        effects, first = effects.copy(), self.intercepts[0]
        for effect in self.intercepts[1:]:
            shifts, first_shifts = effects[effect.levels][_label(first, effect)], np.zeros(count_levels(first))
            first_shifts[first.codes] = shifts[effect.codes]
            effects[effect.levels] -= shifts
            effects[first.levels] += first_shifts
        return effects


def count_levels(effect: EffectRows) -> int:
    return effect.levels.stop - effect.levels.start


def _label(other: EffectRows, effect: EffectRows) -> Array:
    """Return the first level of ``effect`` in the component of each, as the levels of ``other`` connect them."""
    from . import kernels

    return kernels.label_components(other.codes, count_levels(other), effect.codes, count_levels(effect))

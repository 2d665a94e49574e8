"""Mapping of a regulariser's named weights and groups to design columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import LinferError
from ..formula.spec import Spec
from ..objective.regularisers import GroupLasso, Regulariser
from ..solvers.path import PenaltySpec


def as_regulariser(penalty: Any) -> Regulariser:
    """Return ``penalty`` as a `Regulariser` instance; a class is instantiated with its defaults."""
    penalty = penalty() if isinstance(penalty, type) and issubclass(penalty, Regulariser) else penalty
    if not isinstance(penalty, Regulariser):
        raise LinferError(f"penalty must be a regulariser such as Lasso() or Ridge(0.1), not {penalty!r}.")
    return penalty


def _get_column_slice(spec: Spec, name: Any) -> slice:
    """Return the column slice for a column name, a term name or an integer column index."""
    if isinstance(name, int | np.integer) and 0 <= name < len(spec.names):
        return slice(name, name + 1)
    if name in spec.names:
        index = spec.names.index(name)
        return slice(index, index + 1)
    return spec.get_term(name).columns


def build_penalty_weights(spec: Spec, regulariser: Regulariser) -> PenaltySpec:
    """Build the per-column penalty weights and, for `GroupLasso`, the group indices.

    The intercept has weight zero. So do smooths, which have their own roughness penalties.
    """
    if any(smooth.is_kernel or smooth.constraints is not None for smooth in spec.smooths.values()):
        raise LinferError("penalty= cannot be combined with kernel or monotone smooths.")
    weights = np.ones(len(spec.names))
    for term in spec.smooth_terms:
        weights[term.columns] = 0
    if spec.design.intercept is not None:
        weights[spec.design.intercept] = 0
    unpenalised_mask = weights == 0
    for name, weight in regulariser.weights.items():
        if weight and unpenalised_mask[_get_column_slice(spec, name)].any():
            raise LinferError(
                f"{name!r} is the intercept or a smooth, which penalty= does not apply to. Remove it from weights=."
            )
        weights[_get_column_slice(spec, name)] = weight
    if not weights.any():
        raise LinferError("The model has no column to penalise: the intercept and smooths are excluded from penalty=.")
    if not isinstance(regulariser, GroupLasso):
        return PenaltySpec(regulariser, weights)
    groups = _assign_groups(spec, regulariser.groups, unpenalised_mask)
    for group in np.flatnonzero(np.bincount(groups) > 1):
        if len(set(weights[groups == group]) - {0}) > 1:
            raise LinferError(
                f"The group of {spec.names[(groups == group).argmax()]!r} has several different weights. "
                "Use one weight per group."
            )
    return PenaltySpec(regulariser, weights, groups)


def _assign_groups(spec: Spec, user_groups: Any, unpenalised_mask: np.ndarray) -> np.ndarray:
    """Return each column's group index, of shape (p,). By default each term is one group.

    ``user_groups`` holds lists of term or column names, or one label per column. Labels may omit the columns in
    ``unpenalised_mask``.
    """
    groups = np.repeat(np.arange(len(spec.terms)), [term.stop - term.start for term in spec.terms])
    user_groups = list(
        user_groups.values() if isinstance(user_groups, Mapping) else () if user_groups is None else user_groups
    )
    if user_groups and not any(isinstance(item, list | tuple | range | np.ndarray) for item in user_groups):
        if len(user_groups) not in (len(groups), (~unpenalised_mask).sum()):
            raise LinferError(
                f"groups has {len(user_groups)} labels for {len(groups)} columns. "
                "Pass one label per column, or lists of names."
            )
        labelled_columns = ~unpenalised_mask if len(user_groups) < len(groups) else slice(None)
        groups[labelled_columns] = len(groups) + np.unique(user_groups, return_inverse=True)[1]
        return groups
    for i, members in enumerate(user_groups):
        for name in [members] if isinstance(members, str) else members:
            if (groups[_get_column_slice(spec, name)] >= len(spec.terms)).any():
                raise LinferError(f"{name!r} is in two groups. Groups cannot overlap.")
            groups[_get_column_slice(spec, name)] = len(spec.terms) + i
    return groups

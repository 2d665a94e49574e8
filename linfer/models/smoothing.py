"""Assembly of a specification's smooth terms into the solver's smoothing penalty."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from ..errors import LinferError, check_choice
from ..formula.spec import Spec, Term
from ..runtime import Array
from ..smooths.kernel import KernelSmoother
from ..solvers.smoothing import BackfitOptions, Smoothing


def build_stacked_smoothing(
    specs: list[Spec], criterion: str | None, method: str, has_scale: bool, nobs: float
) -> Smoothing | None:
    """Return `build_smoothing` of the linear predictors ``specs`` together. Each has its own smoothing parameters."""
    if not any(spec.smooths for spec in specs):
        return build_smoothing(specs[0], criterion, method, has_scale, nobs)
    parts = [build_smoothing(spec, criterion, method, has_scale, nobs) if spec.smooths else None for spec in specs]
    template = next(filter(None, parts))
    unpenalised = (
        replace(template, penalty_diagonals=np.empty((0, len(spec.names))), fixed_sp=np.empty(0), targets=[])
        for spec in specs
    )
    return reduce(Smoothing.append, (part or empty for part, empty in zip(parts, unpenalised, strict=True)))


def build_smoothing(spec: Spec, criterion: str | None, method: str, has_scale: bool, nobs: float) -> Smoothing | None:
    """Build the smoothing penalty over all design columns, or return None if ``spec`` has no smooths.

    ``criterion`` is ``"reml"``, ``"ml"``, ``"gcv"`` or None (REML).
    """
    if not spec.smooths:
        if criterion is not None or method == "backfit":
            option = "smoothing=" if criterion else "method='backfit'"
            raise LinferError(f"{option} requires an s() term, but the formula has none.")
        return None
    if criterion is not None and not any(
        len(smooth.penalty_diagonals) and not (smooth.df or smooth.sp) for smooth in spec.smooths.values()
    ):
        raise LinferError("smoothing= requires a penalised spline without df= or sp=, but the formula has none.")
    criterion = "reml" if criterion is None else str(criterion).lower()
    check_choice("smoothing", criterion, ("reml", "ml", "gcv"))
    column_count = len(spec.names)

    def pad_to_design(term: Term, rows: Array) -> Array:
        """Zero-pad ``rows`` from shape (m, term columns) to (m, p)."""
        padded = np.zeros((len(rows), column_count), rows.dtype)
        padded[:, term.columns] = rows
        return padded

    penalty_diagonals, fixed_sp, df_targets, constraints, term_masks, kernels = [], list[float](), [], [], [], []
    for term in spec.smooth_terms:
        smooth, mask = spec.smooths[term.name], pad_to_design(term, np.ones((1, term.stop - term.start), bool))[0]
        if smooth.df is not None:
            component_sp_indices = np.split(
                len(fixed_sp) + np.arange(len(smooth.penalty_diagonals)), len(smooth.labels)
            )
            null_space_dimension = (~smooth.penalty_diagonals.any(axis=0)).sum() / len(component_sp_indices)
            df_targets += [(sp_indices, smooth.df - null_space_dimension) for sp_indices in component_sp_indices]
        penalty_diagonals.append(pad_to_design(term, smooth.penalty_diagonals))
        fixed_sp += smooth.sp or [np.nan] * len(smooth.penalty_diagonals)
        constraints += [] if smooth.constraints is None else [pad_to_design(term, smooth.constraints)]
        if smooth.is_kernel:
            kernels.append(KernelSmoother(mask, smooth.nodes, smooth.bandwidth, smooth.bandwidth is None))
        else:
            term_masks.append(mask)
    options: dict[str, Any] = {
        "penalty_diagonals": np.vstack(penalty_diagonals),
        "fixed_sp": np.array(fixed_sp),
        "targets": df_targets,
    }
    options |= {"criterion": criterion, "has_scale": has_scale, "nobs": nobs}
    if method != "backfit":
        return Smoothing(constraints=np.vstack(constraints) if constraints else None, **options)
    if constraints:
        raise LinferError(
            "Monotone, convex and concave smooths cannot be combined with method='backfit' or kernel smooths."
        )
    if kernels and spec.design.intercept is None:
        raise LinferError("Kernel smooths are centred, so the model requires an intercept.")
    return Smoothing(backfit=BackfitOptions(term_masks, kernels), **options)

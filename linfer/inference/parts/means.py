"""Marginal means of a `Distribution`: its output at the average of each linear predictor over the reference grid."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ...data.rows import Chunk
from ...errors import LinferError
from ...objective.distributions.tobit import LIMIT_KEYS
from ...runtime import Array, ignore_float_errors
from ..distributions import compute_critical_value
from ..fit import Fit
from ..means import build_reference_grid
from ..scenarios import require_formula_spec
from ..wald import build_contrasts, compute_estimable_mask
from .prediction import compute_output_bounds, get_distribution, resolve_output


@ignore_float_errors
def evaluate_cells(fit: Fit, focal: Any, at: dict[str, Any], which: str) -> tuple[pd.Index, Array, Array, Array]:
    """Return the cells, and their outputs (outputs, cells), gradients (outputs, cells, p) and estimability (cells,)."""
    if which == "response" and not require_formula_spec(fit, "").row_inputs.keys().isdisjoint(LIMIT_KEYS):
        raise LinferError("The limits vary by row, so the censored response has no marginal mean. Use which='latent'.")
    (index, design_rows), loss = build_reference_grid(fit, focal, at), get_distribution(fit)
    eta = np.array([design_rows[:, part.columns] @ fit.estimate.coef[part.columns] for part in fit.predictors])
    eta[0] += fit.get_statistic("reference_offset") * (which == "response")
    cells = Chunk(fit.spec.design, {}, len(index))
    sizes = [len(predictor.names) for predictor in fit.predictors]
    jacobian = np.repeat(loss.compute_output_jacobian(cells, eta, which), sizes, axis=0).transpose(1, 2, 0)
    return (
        index,
        loss.compute_outputs(cells, eta, which),
        jacobian * design_rows,
        compute_estimable_mask(fit, design_rows),
    )


def compute_marginal_means(fit: Fit, focal: Any, at: dict[str, Any], which: str, alpha: float) -> pd.DataFrame:
    """Return the mean, standard error and interval of each cell, and of each output if there are several."""
    which = resolve_output(fit, which)
    index, values, gradients, is_estimable = evaluate_cells(fit, focal, at, which)
    frames = []
    for output_values, output_gradients in zip(values, gradients, strict=True):
        _, means, errors, df, _ = build_contrasts(fit, index, output_values, output_gradients, is_estimable)
        bounds = compute_output_bounds(
            get_distribution(fit).get_output_link(which), means, errors, compute_critical_value(alpha, df)
        )
        frames.append(pd.DataFrame({"mean": means, "se": errors, "ci_lower": bounds[0], "ci_upper": bounds[1]}, index))
    frame = frames[0] if len(frames) == 1 else pd.concat(frames, keys=fit.output_labels, names=fit.spec.response.names)
    is_at_mean_offset = which == "response" and fit.get_statistic("reference_offset")
    notes = [fit.kind.population_note, "at the mean offset" if is_at_mean_offset else None]
    frame.columns.name = "; ".join(filter(None, notes)) or None
    return frame

"""Per-term contributions to the linear predictor."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..data.rows import Chunk, Dataset
from ..formula.groupings import Grouping
from ..formula.spec import Spec, Term
from ..linalg.gram import Covariance
from ..runtime import Array
from .fit import Fit


def build_term_design(spec: Spec, term: Term, row_count: int) -> Any:
    """Return the design restricted to the columns of ``term``, with storage selected for ``row_count`` rows."""
    column_mask = np.zeros(len(spec.names), bool)
    column_mask[term.columns] = True
    return spec.design.select(column_mask).select_storage(row_count)


def compute_term_contributions(
    spec: Spec, rows: Dataset, coef: Array, covariance: Covariance | None = None
) -> dict[str, Array]:
    """Return ``X_j b_j``, shape (n,), by term name for each term except the intercept.

    If ``covariance`` is given, return the standard errors of these contributions instead.
    """
    contributions = {}
    for term in (term for term in spec.terms if term.factors and term.stop > term.start):
        term_covariance = None if covariance is None else covariance.select(term.columns)

        def compute_chunk(
            chunk: Chunk, columns: slice = term.columns, term_covariance: Covariance | None = term_covariance
        ) -> Array:
            return (
                chunk.X.matvec(coef[columns])
                if term_covariance is None
                else np.sqrt(chunk.X.compute_variances(term_covariance))
            )

        term_rows = rows.with_design(build_term_design(spec, term, rows.size))
        contributions[term.name] = (
            term_rows.map_concatenate(
                compute_chunk, 0 if term_covariance is None else term_rows.design.get_variance_width(term_covariance)
            )
            if rows.size
            else np.empty(0)
        )
    return contributions


def predict_terms(fit: Fit, new: Any, se: bool) -> Any:
    """Return a frame of term contributions or, if ``se`` is true, that frame and one of standard errors."""
    if new is None:
        rows, model_frame = fit.rows, None
        index = fit.require_in_memory_data("Predicting without new data").model_frame.index
    else:
        model_frame, rows = fit.spec.read_new_data(
            new, {option: 1.0 for option in ("offset", "exposure") if option in fit.spec.sources}
        )
        index = model_frame.labels
    coef = np.where(fit.finite_mask | fit.estimate.aliased, fit.estimate.coef, np.nan)
    tables = [
        compute_term_contributions(fit.spec, rows, coef, covariance) for covariance in [None, fit.covariance][: 1 + se]
    ]
    if se:
        tables[1] = {name: np.where(np.isnan(tables[0][name]), np.nan, values) for name, values in tables[1].items()}
    for grouping in fit.spec.groupings if rows.size else ():
        for term in dict.fromkeys(term for term, _, _ in grouping.blocks):
            for table, values in zip(
                tables, rows.map_concatenate(partial(_compute_random_term, fit, grouping, term)), strict=False
            ):
                table[term] = values
    frames = [
        pd.DataFrame(
            {
                name: values if model_frame is None else model_frame.expand_to_all_rows(values)
                for name, values in table.items()
            },
            index,
        )
        for table in tables
    ]
    return tuple(frames) if se else frames[0]


def _compute_random_term(fit: Fit, grouping: Grouping, term: str, chunk: Chunk) -> Array:
    """Return the contribution of one random ``term`` and its standard error, (2, rows)."""
    estimate, levels = fit.random_estimates.groups[grouping.name], grouping.effects.read(chunk.columns, chunk.size)
    is_in_term = np.repeat(
        [name == term for name, _, _ in grouping.blocks], [stop - start for _, start, stop in grouping.blocks]
    )
    levels = levels._replace(values=levels.get_values() * is_in_term[:, None])
    variances = levels.compute_bilinear_forms(estimate.mode_covariances, levels.values)
    variances += fit.scale * (levels.matvec(estimate.mode_root) ** 2).sum(axis=0)
    return np.array([levels.matvec(estimate.modes), np.sqrt(variances)])

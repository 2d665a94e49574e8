"""Summary tables of a fit."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..errors import LinferError, check_number, format_list
from ..formula.coding import format_column_label
from ..formula.spec import Term
from ..inference.coefficients import compute_default_bounds, compute_default_statistics, uses_profile
from ..inference.distributions import compute_two_sided_pvalue
from ..inference.fit import Fit
from ..inference.fit_warnings import collect_warnings
from ..inference.smooths import get_smoothing_description
from ..inference.wald import test_smooth, test_term
from ..objective.distributions.base import UnitScale
from ..objective.extended_families import NegativeBinomial
from ..objective.families import Binomial, Poisson
from .descriptions import describe_model, format_test, format_test_df
from .tables import Report, Row, Table, format_number, format_pvalue

MAX_UNABRIDGED_LEVELS = 25  # a term with more coefficients is abridged
ABRIDGED_LEVELS = 8  # coefficients shown for an abridged term
MAX_TABLE_ROWS = 300  # a longer table is truncated to half this length
MAX_LISTED_COLUMNS = 8  # column names listed in one header item
EXCLUSION_TEXTS = {
    "singleton": "as singletons",
    "perfect_fit": "in perfectly fitted levels",
    "separated": "as separated",
}
DF_COLUMN = 2  # where each coefficient has its own degrees of freedom, they follow the standard error
MAX_FIXED_POINT_STATISTIC = 1e4  # larger test statistics are shown to three significant digits


def build_coefficient_frame(fit: Fit, alpha: float, exponentiate: bool) -> pd.DataFrame:
    """Return each coefficient's estimate, standard error, test statistic, p-value and ``1 - alpha`` interval.

    ``exponentiate`` transforms the estimate and the interval. The standard error stays on the log scale.
    """
    with np.errstate(all="ignore"):
        params = fit.params
        bse = fit.bse if fit.has_standard_errors else np.full(len(params), np.nan)
        statistic = compute_default_statistics(fit) if fit.has_tests else np.full(len(params), np.nan)
        check_number("alpha", alpha, 0, 1)
        lower, upper = compute_default_bounds(fit, alpha).T if fit.has_standard_errors else (bse, bse)
        transform = np.exp if exponentiate else np.asarray
        columns = [
            transform(params),
            bse,
            statistic,
            compute_two_sided_pvalue(statistic, fit.coefficient_df),
            transform(lower),
            transform(upper),
        ]
    names = [
        get_ratio_name(fit).replace(" ", "_") if exponentiate else "estimate",
        "se",
        "statistic",
        "pvalue",
        "ci_lower",
        "ci_upper",
    ]
    if np.ndim(fit.coefficient_df):
        columns, names = [*columns, fit.coefficient_df], [*names, "df"]
    return pd.DataFrame(np.array(columns).T, fit.names, names)


def get_ratio_name(fit: Fit) -> str:
    """Return the name of an exponentiated coefficient, such as "odds ratio". Raise `LinferError` if it has none."""
    if fit.spec.parts:
        indices = [k for k, part in enumerate(fit.predictors) if np.array(fit.reported_mask)[part.columns].any()]
        names = {
            get_ratio_name(fit.select_predictor(index)) for index in indices if not fit.predictors[index].is_threshold
        }
        return names.pop() if len(names) == 1 else "ratio"
    family = fit.family
    if isinstance(family, UnitScale) and family.ratio_name:
        return family.ratio_name
    if family.link.name == "log":
        is_count_family = isinstance(family, Poisson | NegativeBinomial)
        return "rate ratio" if is_count_family else "risk ratio" if isinstance(family, Binomial) else "mean ratio"
    if family.link.name in ("logit", "cloglog"):
        return "odds ratio" if family.link.name == "logit" else "hazard ratio"
    if (
        family.link.name == "identity"
        and not fit.kind.is_nonlinear
        and fit.spec.response.names[0].removeprefix("np.").startswith("log(")
    ):
        return "ratio"
    raise LinferError(f"exponentiate=True requires a log, logit or cloglog link; got {family.link.name}.")


def build_summary(fit: Fit, alpha: float = 0.05, exponentiate: bool = False) -> Report:
    """Build the summary report of ``fit``, with ``1 - alpha`` confidence intervals."""
    name, header_items, footer_items, extra_tables = describe_model(fit)
    if fit.spec.parts:
        tables, frame = _build_part_tables(fit, alpha, exponentiate)
    elif fit.has_stacked_design:
        frame, parts = build_coefficient_frame(fit, alpha, exponentiate), {}
        for index, (label, part_columns) in enumerate((part.label, part.columns) for part in fit.predictors):
            part = fit.select_predictor(index)
            parts[label] = _build_coefficient_tables(
                part, alpha, exponentiate, format_column_label(label), frame.iloc[part_columns].set_axis(part.names)
            )
        tables = [table for part_tables, _ in parts.values() for table in part_tables]
        frame = pd.concat({level: part_frame for level, (_, part_frame) in parts.items()})
        has_terms = len(fit.spec.terms) > len(fit.spec.smooths) + fit.has_intercept and fit.df_model > 0
        if fit.has_tests and len(parts) > 1 and has_terms and len(fit.spec.terms) <= MAX_TABLE_ROWS:
            tables.append(_build_joint_test_table(fit))
    else:
        tables, frame = _build_coefficient_tables(fit, alpha, exponentiate)
    return Report(
        f"{name}: {fit.spec.title}",
        header_items + _build_header_items(fit),
        [*tables, *extra_tables],
        frame,
        footer_items,
        _build_notes(fit),
    )


def _build_part_tables(fit: Fit, alpha: float, exponentiate: bool) -> tuple[list[Table], pd.DataFrame]:
    """Return the tables of each reported linear predictor, with all thresholds in one, and their frame."""
    frame, is_reported = build_coefficient_frame(fit, alpha, exponentiate), np.array(fit.reported_mask)
    tables, threshold_rows = list[Table](), list[Row]()
    for index, predictor in enumerate(fit.predictors):
        for _, _, columns in predictor.smooth_components:
            is_reported[columns] = False
        if not (is_reported[predictor.columns].any() or predictor.spec.smooths):
            continue
        part, heading = (
            fit.select_predictor(index),
            "thresholds" if predictor.is_threshold else str(predictor.label or ""),
        )
        if predictor.is_threshold:
            part = replace(part, spec=replace(part.spec, names=predictor.names))
        omitted_mask = ~np.array(fit.reported_mask)[predictor.columns]
        part_tables = _build_coefficient_tables(
            part, alpha, exponentiate, heading, frame.iloc[predictor.columns], omitted_mask
        )[0]
        if predictor.is_threshold:
            threshold_rows += [row for row in part_tables[0].rows if row.cells]
            part_tables = [Table(part_tables[0].header, threshold_rows)] * (index == len(fit.predictors) - 1)
        tables += part_tables
    return tables, frame[is_reported]


def _build_joint_test_table(fit: Fit) -> Table:
    """Build the table of Wald tests of each term across all linear predictors."""
    tests = [test_term(fit, term) for term in fit.spec.terms if term.factors and term.name not in fit.spec.smooths]
    return Table(
        ("all classes" if fit.kind.is_classifier else "all predictors", "df", "chi2", "p"),
        [Row(t.name, (f"{t.df_num:g}", format_number(t.statistic), format_pvalue(t.pvalue))) for t in tests],
    )


def _build_coefficient_tables(
    fit: Fit, alpha: float, exponentiate: bool, heading: str = "", frame: Any = None, omitted_mask: Any = None
) -> tuple[list[Table], pd.DataFrame]:
    """Return the tables of parametric and smooth terms, and the frame of the reported parametric coefficients.

    One of several linear predictors brings its ``frame`` from the whole fit, and a mask of the coefficients to omit.
    """
    frame = build_coefficient_frame(fit, alpha, exponentiate) if frame is None else frame
    parametric_terms = [term for term in fit.spec.terms if term.name not in fit.spec.smooths]
    header: tuple[str, ...] = (
        heading,
        get_ratio_name(fit) if exponentiate else "estimate",
        "se(log)" if exponentiate else "std err",
        "z" if np.all(frame.get("df", fit.coefficient_df) == np.inf) else "t",
        "p",
        f"[{50 * alpha:g}%",
        f"{100 - 50 * alpha:g}%]",
    )
    if "df" in frame:
        header = (*header[: DF_COLUMN + 1], "df", *header[DF_COLUMN + 1 :])
    values, zeroed_mask = frame.to_numpy(), _get_zeroed_mask(fit) if omitted_mask is None else omitted_mask
    rows = [
        row
        for term in parametric_terms
        if not zeroed_mask[term.columns].all()
        for row in _build_term_rows(fit, term, values, zeroed_mask)
    ]
    if len(rows) > MAX_TABLE_ROWS:
        rows = [
            *rows[: MAX_TABLE_ROWS // 2],
            Row(f"... {len(rows) - MAX_TABLE_ROWS // 2:,} more lines; see as_frame()"),
        ]
    if not fit.has_tests:
        kept_columns = [0, 1, 4, 5] if fit.has_standard_errors else [0]
        header = (heading, *(header[1:][j].replace("std err", "post. sd") for j in kept_columns))
        rows = [row._replace(cells=tuple(row.cells[j] for j in kept_columns if row.cells)) for row in rows]
        frame = frame.iloc[:, kept_columns]
    tables = [Table(header, rows)] * bool(rows) + ([_build_smooth_table(fit, heading)] if fit.spec.smooths else [])
    column_indices = [j for term in parametric_terms for j in range(term.start, term.stop)]
    frame = frame.iloc[
        column_indices if isinstance(fit.reported_mask, slice) else [j for j in column_indices if fit.reported_mask[j]]
    ]
    return tables, frame


def _get_zeroed_mask(fit: Fit) -> np.ndarray:
    """Return a mask of the coefficients that the penalty set to zero. It is all False if the fit has tests."""
    if fit.penalty_info is None or fit.has_tests:
        return np.zeros(len(fit.params), bool)
    return fit.penalty_info.penalised_mask & (fit.params == 0)


def _build_term_rows(fit: Fit, term: Term, values: np.ndarray, zeroed_mask: np.ndarray) -> list[Row]:
    """Build the table rows of ``term``, under a heading if it has several columns or is a categorical main effect."""
    count = term.stop - term.start
    is_grouped = count > 1 or (bool(term.references) and len(term.factors) == 1)
    rows = []
    if is_grouped:
        references = ", ".join(term.references.values())
        test = test_term(fit, term) if count > 1 and fit.has_tests else None
        test_text = f": {format_test(test)}" if test and not np.isnan(test.statistic) else ""
        rows.append(Row(term.name + (f" (reference: {references})" if references else "") + test_text))
    column_indices = (term.start + np.flatnonzero(~zeroed_mask[term.columns])).tolist()
    count = len(column_indices)
    for j in column_indices if count <= MAX_UNABRIDGED_LEVELS else column_indices[:ABRIDGED_LEVELS]:
        estimate, standard_error, statistic, pvalue, low, high, *df = values[j].tolist()
        cells: tuple[str, ...] = (
            format_number(estimate),
            format_number(standard_error),
            f"{statistic:.2f}" if abs(statistic) < MAX_FIXED_POINT_STATISTIC else format_number(statistic, 3),
            format_pvalue(pvalue),
            format_number(low),
            format_number(high),
        )
        cells = (*cells[:DF_COLUMN], *map(format_test_df, df), *cells[DF_COLUMN:])
        if not fit.finite_mask[j]:
            cells = ("aliased" if fit.estimate.aliased[j] else format_number(estimate), *[""] * (len(cells) - 1))
        rows.append(Row(fit.spec.names[j], cells, is_grouped))
    return rows + [Row(f"... {count - ABRIDGED_LEVELS:,} more in params", (), True)] * (count > MAX_UNABRIDGED_LEVELS)


def _build_smooth_table(fit: Fit, heading: str) -> Table:
    """Build the table of smooth terms: effective degrees of freedom, column count and, if available, the test."""
    rows, heading = [], f"{heading}: smooth" if heading else "smooth"
    for name, _, columns in fit.spec.smooth_components:
        test, edf = test_smooth(fit, name), abs(fit.estimate.edf[columns].sum())
        cells = (
            f"{edf:.2f}",
            f"{columns.stop - columns.start:,}",
            f"{test.df_num:.2f}",
            format_number(test.statistic),
            format_pvalue(test.pvalue),
        )
        rows.append(Row(name, cells))
    if not fit.has_tests:
        return Table((heading, "edf", "columns"), [row._replace(cells=row.cells[:2]) for row in rows])
    return Table(
        (heading, "edf", "columns", "test df", "chi2" if np.all(fit.coefficient_df == np.inf) else "F", "p"), rows
    )


def _build_header_items(fit: Fit) -> list[tuple[str, str]]:
    """Return the header items common to all models: rows, weights, offsets, penalty, smoothing and covariance."""
    counts, items = fit.counts, []
    rows_text = f"{counts.used:,} used"
    if fit.nobs != counts.used:
        rows_text += f", standing for {fit.nobs:,.0f} observations"
    if counts.missing_counts:
        missing = [f"{name} ({count:,})" for name, count in counts.missing_counts.items()]
        missing_text = ", ".join(missing[:MAX_LISTED_COLUMNS])
        if len(missing) > MAX_LISTED_COLUMNS:
            missing_text += f" and {len(missing) - MAX_LISTED_COLUMNS} more columns"
        missing_count = counts.total - counts.used - counts.zero_weight_count - sum(counts.excluded_counts.values())
        rows_text += f"; {missing_count:,} dropped for missing values in {missing_text}"
    if counts.zero_weight_count:
        rows_text += f"; {counts.zero_weight_count:,} dropped for zero weight"
    rows_text += "".join(f"; {count:,} dropped {EXCLUSION_TEXTS[key]}" for key, count in counts.excluded_counts.items())
    items.append(("Rows", rows_text))
    labels = {"weights": "Weights", "freq_weights": "Frequency", "offset": "Offset", "exposure": "Exposure"}
    items += [(labels[role], source or "given as values") for role, source in fit.spec.sources.items()]
    if fit.penalty_info is not None:
        items.append(
            (
                "Penalty",
                fit.penalty_info.description + "; then refitted without it" * (fit.penalty_info.kind == "refit"),
            )
        )
        if (zeroed_mask := _get_zeroed_mask(fit)).any() or fit.penalty_info.kind == "refit":
            count = fit.penalty_info.penalised_mask.sum()
            zeroed_names = format_list(np.array(fit.names)[zeroed_mask].tolist(), MAX_LISTED_COLUMNS)
            zeros_text = f"; at zero: {zeroed_names}" * bool(zeroed_mask.any())
            items.append(("Chosen", f"{count - zeroed_mask.sum():,} of {count:,} penalised columns{zeros_text}"))
    if fit.spec.smooths:
        items.append(("Smooths", get_smoothing_description(fit)))
    if uses_profile(fit):
        items.append(("Tests", "z, p and intervals from the penalised likelihood"))
    return items + ([("Standard errors", fit.robust.label)] if fit.robust else [])


def _build_notes(fit: Fit) -> list[str]:
    """Return the warnings and notes shown below the summary."""
    notes = [message for _, message in collect_warnings(fit)]
    estimate = fit.estimate
    if not fit.has_tests and fit.supports_inference:
        posterior_note = (
            "Standard errors and intervals are posterior, under the ridge's normal prior. " * fit.has_standard_errors
        )
        notes.append(f"{posterior_note}Ordinary p-values are not valid after a penalty. debiased() gives valid tests.")
    if estimate.smoothing is not None and (names := estimate.smoothing.serial_names):
        notes.append(
            f"The residuals along {format_list(names)} look like autocorrelated noise, so the basis was not enlarged. "
            "If that pattern is signal, give a larger k. If not, the standard errors need cov_type='HAC'."
        )
    if not estimate.converged:
        notes.append("NOT CONVERGED: these numbers are the last iterate, and no estimate.")
    return notes + fit.kind.list_notes(fit)

"""Side-by-side regression tables for several fits."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ..inference.fit import Fit
from ..inference.goodness import compute_aic, compute_bic, get_log_likelihood
from ..inference.mixed.components import compute_component, list_components
from .descriptions import describe_absorbed_terms
from .summary import MAX_UNABRIDGED_LEVELS, build_coefficient_frame, get_ratio_name
from .tables import Report, Row, Table, format_number

SIGNIFICANCE_LEVELS = (0.05, 0.01, 0.001)  # a p-value gets one star for each level that it is below


def build_comparison(fits: dict[str, Fit], exponentiate: bool, stars: bool) -> Report:
    """Build a table with one column for each of ``fits``, which are keyed by label.

    Smooths and terms with more than `MAX_UNABRIDGED_LEVELS` columns are summarised in one row each.
    """
    frames = {label: build_coefficient_frame(fit, 0.05, exponentiate) for label, fit in fits.items()}
    coefficient_names, term_summaries = dict[str, None](), dict[str, dict[str, str]]()
    for label, fit in fits.items():
        is_reported = np.zeros(len(fit.names), bool)
        is_reported[fit.reported_mask] = True
        for term in fit.spec.all_terms if fit.spec.parts else fit.spec.terms:
            columns = fit.get_term_columns(term)
            if term.name in fit.spec.smooths:
                term_summaries.setdefault(term.name, {})[label] = f"edf {fit.estimate.edf[columns].sum():.1f}"
            elif term.stop - term.start > MAX_UNABRIDGED_LEVELS:
                term_summaries.setdefault(term.name, {})[label] = f"{term.stop - term.start:,} terms"
            else:
                coefficient_names.update(
                    dict.fromkeys(fit.names[j] for j in columns if is_reported[j] or not fit.spec.parts)
                )
        if fit.spec.parts:
            frames[label] = frames[label][is_reported]
            order = {name: index for index, name in enumerate(fit.names)}
            coefficient_names = dict.fromkeys(sorted(coefficient_names, key=lambda name: order.get(name, -1)))
    rows = []
    for name in coefficient_names:
        cells = [
            _format_estimate_cells(frame.loc[name], exponentiate, stars) if name in frame.index else ("", "")
            for frame in frames.values()
        ]
        rows += [
            Row(name, tuple(estimate_text for estimate_text, _ in cells)),
            Row("", tuple(uncertainty_text for _, uncertainty_text in cells)),
        ]
    rows += [Row(name, tuple(texts.get(label, "") for label in fits)) for name, texts in term_summaries.items()]
    measures = [_list_measures(fit, any(other.spec.parts for other in fits.values())) for fit in fits.values()]
    rows += _build_random_rows(fits)
    for i, key in enumerate(dict.fromkeys(key for fit_measures in measures for key in fit_measures)):
        values = [fit_measures.get(key, "") for fit_measures in measures]
        if key not in ("Response", "Family", "Standard errors") or len(set(values)) > 1:
            texts = tuple(
                value if isinstance(value, str) else format_number(value, 4 if abs(value) < 10 else 5)
                for value in values
            )
            rows.append(Row(key, texts, ruled=not i))
    first_fit = next(iter(fits.values()))
    ratio_names = " or ".join(dict.fromkeys(get_ratio_name(fit) + "s" for fit in fits.values())) if exponentiate else ""
    note = f"{ratio_names.capitalize()}, with 95% intervals." if exponentiate else "Standard errors in parentheses."
    if first_fit.robust and len({fit_measures["Standard errors"] for fit_measures in measures}) == 1:
        note += f" Standard errors: {first_fit.robust.label}."
    notes = [note + " * p < 0.05, ** p < 0.01, *** p < 0.001." * stars]
    if (
        len({(fit.nobs, fit_measures["Response"]) for fit, fit_measures in zip(fits.values(), measures, strict=True)})
        > 1
    ):
        notes.append("The models differ in their rows or response, so their measures of fit cannot be compared.")
    is_restricted = [bool(fit.spec.groupings) and fit.random_estimates.is_restricted for fit in fits.values()]
    if any(is_restricted) and not (all(is_restricted) and len({frozenset(fit.names) for fit in fits.values()}) == 1):
        notes.append("The AIC and BIC of a REML fit compare only fits with the same fixed effects. Use reml=False.")
    title = "Models of " + ", ".join(dict.fromkeys(str(fit_measures["Response"]) for fit_measures in measures))
    return Report(title, [], [Table(("", *fits), rows)], pd.concat(frames, axis=1), [], notes)


def _build_random_rows(fits: dict[str, Fit]) -> list[Row]:
    """Return a row for each variance component of any mixed fit, and for each grouping's level count."""
    texts, counts = dict[str, dict[str, str]](), dict[str, dict[str, str]]()
    for label, fit in fits.items():
        for component in list_components(fit) if fit.spec.groupings else ():
            value = format_number(compute_component(fit.estimate, component), 3)
            texts.setdefault(f"{component.group}: {component.label}", {})[label] = value
        for name, count in describe_absorbed_terms(fit).items():
            counts.setdefault(f"Absorbed: {name}", {})[label] = count
        for grouping in fit.spec.groupings:
            counts.setdefault(f"Groups: {grouping.name}", {})[label] = f"{grouping.effects.level_count:,}"
    names = [*sorted(texts, key=lambda name: name == "Residual: sd"), *counts]
    return [
        Row(name, tuple((texts | counts)[name].get(label, "") for label in fits), ruled=name == names[0])
        for name in names
    ]


def _format_estimate_cells(row: pd.Series, exponentiate: bool, stars: bool) -> tuple[str, str]:
    """Return the estimate's cell and the cell below it: the standard error, or the interval if ``exponentiate``."""
    star_count = sum(row["pvalue"] < level for level in SIGNIFICANCE_LEVELS)
    estimate = format_number(row.iloc[0], 3) + "*" * star_count * stars
    if np.isnan(row["se"]):
        return estimate, ""
    if exponentiate:
        return estimate, f"[{format_number(row['ci_lower'], 3)}, {format_number(row['ci_upper'], 3)}]"
    return estimate, f"({format_number(row['se'], 3)})"


def _list_measures(fit: Fit, shows_likelihood: bool) -> dict[str, Any]:
    """Return the entries of ``fit`` in a table that compares several models."""
    measures: dict[str, Any] = {
        "Observations": f"{fit.nobs:,.0f}",
        "Response": fit.spec.response.names[0],
        "Family": fit.estimate.loss.name,
        "Standard errors": "model" if fit.robust is None else fit.robust.label,
    }
    measures |= {} if fit.spec.parts else fit.kind.list_measures(fit)
    if fit.kind.has_likelihood and fit.family.has_likelihood:
        measures |= {"Log-likelihood": get_log_likelihood(fit)} if shows_likelihood else {}
        measures |= {"AIC": compute_aic(fit), "BIC": compute_bic(fit)}
    return measures

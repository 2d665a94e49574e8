"""The plot of the coefficients of ``i()`` terms against time."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..formula.coding import format_column_label
from ..formula.factors import Factor
from ..formula.spec import FormulaSpec, Term
from ..inference.fit import Fit
from .canvas import create_figure, escape_mathtext, set_labels, set_level_ticks
from .summary import build_coefficient_frame, get_ratio_name

DODGE_WIDTH = 0.4  # of the smallest gap between periods, shared by the series


def find_period_factor(fit: Fit, term: Term) -> Factor | None:
    """Return the ``i()`` factor of ``term``, if it has one and at most one column for each of its levels."""
    if not isinstance(fit.spec, FormulaSpec) or fit.has_stacked_design:
        return None
    factors = [fit.spec.factors[name] for name in term.factors if name.startswith("i(")]
    return factors[0] if len(factors) == 1 and term.stop - term.start < len(factors[0].levels or ()) else None


def plot_event_study(fit: Fit, terms: list[Term], exponentiate: bool, alpha: float, ax: Any) -> Any:
    """Plot each period's coefficient with its interval. The reference period is an open marker at no effect."""
    frame, null_value = build_coefficient_frame(fit, alpha, exponentiate), float(exponentiate)
    figure, (ax, *_) = create_figure(ax)
    ax.axhline(null_value, color="0.5", linewidth=1)
    time_names = list[str]()
    for index, term in enumerate(terms):
        factor, part = find_period_factor(fit, term), frame.iloc[term.columns]
        assert factor is not None and factor.levels is not None
        time_names += factor.expression.columns
        labels = [f"{factor.name}[{format_column_label(level)}]" for level in factor.levels]
        is_estimated = np.array([any(label in name for name in part.index) for label in labels])
        is_numeric = all(isinstance(level, int | float) for level in factor.levels)
        positions = np.array(factor.levels, float) if is_numeric else np.arange(float(len(labels)))
        gap, times = np.diff(np.sort(positions)).min(), positions[is_estimated]
        # A distant reference, such as the code of the units that are never treated, is no period.
        is_reference = ~is_estimated & (np.abs(positions[:, None] - times).min(axis=1) <= np.ptp(times) + gap)
        shift, color = DODGE_WIDTH * gap * ((index + 0.5) / len(terms) - 0.5), f"C{index}"
        ax.vlines(times + shift, part["ci_lower"], part["ci_upper"], color=color)
        ax.plot(times + shift, part.iloc[:, 0], "o", color=color, label=escape_mathtext(term.name))
        for position in positions[is_reference]:
            ax.axvline(position, color="0.5", linewidth=1, linestyle=":")
            ax.plot(position + shift, null_value, "o", color=color, markerfacecolor="white")
        if is_numeric:
            ax.locator_params("x", integer=True)
        else:
            set_level_ticks(ax, [str(level).removesuffix(" 00:00:00") for level in factor.levels])
    if len(terms) > 1:
        ax.legend(frameon=False)
    if exponentiate:
        ax.set_yscale("log")
    quantity = f"{get_ratio_name(fit) if exponentiate else 'coefficient'}, with {100 * (1 - alpha):g}% interval"
    set_labels(ax, ", ".join(dict.fromkeys(time_names)), quantity, fit.spec.response.names[0])
    return figure

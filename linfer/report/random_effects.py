"""The summary table and the caterpillar plot of a mixed model's random effects."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import LinferError, check_choice
from ..formula.groupings import Grouping
from ..inference.distributions import compute_critical_value
from ..inference.fit import Fit
from ..inference.mixed.components import compute_component, list_components
from .canvas import MAX_PANELS, create_figure, escape_mathtext, set_labels
from .tables import Row, Table, format_number

MAX_LEVEL_LABELS = 40  # with more levels the axis shows ranks
MAX_DRAWN_LEVELS = 2000  # with more, levels at evenly spaced ranks are drawn


def build_random_table(fit: Fit) -> Table:
    """Return each grouping's level count, standard deviations, and correlations with its earlier effects."""
    components = {component: compute_component(fit.estimate, component) for component in list_components(fit)}
    has_correlations, rows = any(len(component.effects) == 2 for component in components), []
    for grouping in fit.spec.groupings:
        values = {
            component.effects: value for component, value in components.items() if component.group == grouping.name
        }
        rows.append(Row(f"{grouping.name} ({grouping.effects.level_count:,} groups)"))
        for a, name in enumerate(grouping.effect_names):
            correlations = ", ".join(f"{values[b, a]:.3f}" for b in range(a) if (b, a) in values)
            rows.append(Row(name, (format_number(values[a,]), correlations)[: 1 + has_correlations], indented=True))
    for component, value in components.items():
        if not component.effects:
            rows.append(Row("Residual", (format_number(value), "")[: 1 + has_correlations]))
    return Table(("random effects", "std dev", "correlation")[: 2 + has_correlations], rows)


def plot_random_effects(fit: Fit, groups: Any, alpha: float, ax: Any) -> Any:
    """Plot the sorted conditional modes of the groupings named ``groups``, with a panel for each effect."""
    groupings = {grouping.name: grouping for grouping in fit.spec.groupings}
    names = list(groupings) if groups is None else [groups] if isinstance(groups, str) else list(groups)
    for name in names:
        check_choice("groups", name, groupings)
    panels = [(groupings[name], effect) for name in names for effect in range(len(groupings[name].effect_names))]
    if not 0 < len(panels) <= MAX_PANELS:
        raise LinferError(f"The plot would have {len(panels)} panels. Select 1 to {MAX_PANELS} with groups=.")
    column_count = min(len(panels), 2 if len(panels) == 4 else 3)
    label_count = max(min(grouping.effects.level_count, MAX_LEVEL_LABELS) for grouping, _ in panels)
    size = (4.4, max(3.4, 1.2 + 0.16 * label_count))
    figure, axes = create_figure(ax, -(-len(panels) // column_count), column_count, size, len(panels))
    for panel, (grouping, effect) in zip(axes, panels, strict=False):
        draw_caterpillar(panel, fit, grouping, effect, alpha)
    return figure


def draw_caterpillar(ax: Any, fit: Fit, grouping: Grouping, effect: int, alpha: float) -> None:
    """Draw one effect's conditional modes in increasing order, with ``1 - alpha`` intervals."""
    estimate = fit.random_estimates.groups[grouping.name]
    modes, errors = estimate.modes[effect, :-1], np.sqrt(np.maximum(estimate.mode_covariances[effect, effect, :-1], 0))
    ranks = np.unique(np.linspace(0, len(modes) - 1, MAX_DRAWN_LEVELS).round().astype(int))
    levels, is_labelled = np.argsort(modes, kind="stable")[ranks], len(modes) <= MAX_LEVEL_LABELS
    half_widths = compute_critical_value(alpha, np.inf) * errors[levels]
    ax.axvline(0, color="0.5", linewidth=1)
    ax.hlines(ranks, modes[levels] - half_widths, modes[levels] + half_widths, "C0", alpha=1 if is_labelled else 0.3)
    ax.plot(modes[levels], ranks, "o", color="C0", markersize=4 if is_labelled else 1)
    if is_labelled:
        labels = [
            ":".join(map(str, label)) if isinstance(label, tuple) else label for label in grouping.build_index()[levels]
        ]
        ax.set_yticks(ranks, [escape_mathtext(label) for label in labels], fontsize="small")
    x_label = f"conditional mode, with {100 * (1 - alpha):g}% interval"
    set_labels(ax, x_label, grouping.name if is_labelled else f"rank of {grouping.name}", grouping.effect_names[effect])

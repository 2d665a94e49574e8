"""Table data model, with renderers for text, HTML, LaTeX and Markdown."""

from __future__ import annotations

import html
import re
import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..statsmodels_hints import AttributeHintMixin
from .latex import escape_latex

TEXT_WIDTH = 80
MIN_RULE_WIDTH = 60  # of the horizontal rules in text output
MIN_LABEL_WIDTH = 12  # if less is available, the table exceeds TEXT_WIDTH instead
MIN_FIXED_POINT, MAX_FIXED_POINT = 1e-3, 1e8  # magnitudes outside this range use scientific notation
MIN_PVALUE = 1e-99  # smaller p-values would need a three-digit exponent


class Row(NamedTuple):
    """Table row. If ``cells`` is empty, the label spans all columns."""

    label: str
    cells: tuple[str, ...] = ()
    indented: bool = False
    ruled: bool = False  # whether a horizontal rule is drawn above the row


@dataclass
class Table:
    """Column headings and rows of formatted text."""

    header: tuple[str, ...]
    rows: list[Row]


def format_number(value: float, digits: int = 4) -> str:
    """Format ``value`` to about ``digits`` significant digits, so that a small value never appears as zero."""
    if not np.isfinite(value):
        return "NaN" if np.isnan(value) else f"{value}"
    if value == 0:
        return "0"
    if 10 ** (digits - 1) <= abs(value) < MAX_FIXED_POINT:
        return f"{value:.0f}"
    return (
        f"{value:#.{digits}g}".rstrip(".")
        if MIN_FIXED_POINT <= abs(value) < MAX_FIXED_POINT
        else f"{value:.{digits - 2}e}"
    )


def format_pvalue(value: float) -> str:
    """Format a p-value, which never appears as zero."""
    if value < MIN_FIXED_POINT:
        return "<1e-99" if value < MIN_PVALUE else f"{value:.1e}"
    return "NaN" if np.isnan(value) else f"{value:.4f}"


@dataclass(repr=False)
class Report(AttributeHintMixin):
    """Title, header items, tables, footer items and notes. Prints as text, and displays as HTML in a notebook."""

    title: str
    facts: list[tuple[str, str]]
    tables: list[Table]
    frame: pd.DataFrame
    closing: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def as_frame(self) -> pd.DataFrame:
        """Return the values of the main table, unrounded and unabridged."""
        return self.frame.copy()

    def as_text(self) -> str:
        """Render as plain text, within 80 columns where the names allow."""
        tables = [_render_text_table(table) for table in self.tables]
        width = max([len(lines[0]) for lines in tables] + [MIN_RULE_WIDTH])
        lines = [*_wrap_text(self.title), "=" * width, *_render_text_items(self.facts)]
        for table in tables:
            lines += ["-" * width] * (lines[-1] != "=" * width) + [table[0], "-" * width, *table[1:]]
        if self.closing:
            lines += ["-" * width, *_render_text_items(self.closing)]
        lines += ["=" * width] + [line for note in self.notes for line in _wrap_text(note)]
        return "\n".join(line.rstrip() for line in lines)

    def as_html(self) -> str:
        """Render as an HTML fragment."""

        def render_cell(tag: str, text: str, style: str, attributes: str = "") -> str:
            return f'<{tag}{attributes} style="padding:1px 8px;{style}">{html.escape(text)}</{tag}>'

        def render_items(pairs: list[tuple[str, str]]) -> list[str]:
            rows = [
                f"<tr>{render_cell('th', key, _LEFT_STYLE)}{render_cell('td', value, _LEFT_STYLE)}</tr>"
                for key, value in pairs
            ]
            return [_TABLE_TAG, *rows, "</table>"] if pairs else []

        parts = [
            '<div class="linfer tex2jax_ignore mathjax_ignore">',
            f"<p><b>{html.escape(self.title)}</b></p>",
            *render_items(self.facts),
        ]
        for table in self.tables:
            header_cells = [
                render_cell("th", text, (_RIGHT_STYLE if i else _LEFT_STYLE) + "border-bottom:1px solid")
                for i, text in enumerate(table.header)
            ]
            parts += [_TABLE_TAG, f"<thead><tr>{''.join(header_cells)}</tr></thead><tbody>"]
            for row in table.rows:
                rule = "border-top:1px solid;" * row.ruled
                colspan = "" if row.cells else f' colspan="{len(table.header)}"'
                style = (
                    rule + _LEFT_STYLE + "padding-left:24px;" * row.indented + "font-style:italic;" * (not row.cells)
                )
                cells = "".join(render_cell("td", text, rule + _RIGHT_STYLE) for text in row.cells)
                parts.append(f"<tr>{render_cell('td', row.label, style, colspan)}{cells}</tr>")
            parts.append("</tbody></table>")
        parts += render_items(self.closing) + [f"<p><small>{html.escape(note)}</small></p>" for note in self.notes]
        return "\n".join([*parts, "</div>"])

    def as_latex(self) -> str:
        """Render as a LaTeX ``table``, which requires the booktabs package."""

        def render_items(pairs: list[tuple[str, str]]) -> list[str]:
            rows = [rf"{_format_latex(key)} & {_format_latex(value)} \\" for key, value in pairs]
            return [r"\begin{tabular}{lp{0.7\linewidth}}", *rows, r"\end{tabular}\par\medskip"] if pairs else []

        lines = [
            r"\begin{table}[htbp]",
            r"\centering\small",
            rf"\caption{{{_format_latex(self.title)}}}",
            *render_items(self.facts),
        ]
        for table in self.tables:
            column_count = len(table.header)
            lines += [rf"\begin{{tabular}}{{l{'r' * (column_count - 1)}}}", r"\toprule"]
            lines += [" & ".join(map(_format_latex, table.header)) + r" \\", r"\midrule"]
            for row in table.rows:
                label = r"\quad " * row.indented + _format_latex(row.label)
                cells = [label, *(_format_latex(text, is_numeric=True) for text in row.cells)]
                spanning_cell = rf"\multicolumn{{{column_count}}}{{l}}{{\itshape {label}}}"
                lines += [r"\midrule"] * row.ruled + [(" & ".join(cells) if row.cells else spanning_cell) + r" \\"]
            lines += [r"\bottomrule", r"\end{tabular}\par\medskip"]
        lines += render_items(self.closing) + [rf"{{\footnotesize {_format_latex(note)}\par}}" for note in self.notes]
        return "\n".join([*lines, r"\end{table}"])

    def as_markdown(self) -> str:
        """Render as GitHub Flavored Markdown."""

        def render_row(cells: list[str]) -> str:
            return f"| {' | '.join(cells)} |"

        def render_items(pairs: list[tuple[str, str]]) -> str:
            return "\n".join(f"- {_escape_markdown(key)}: {_escape_markdown(value)}" for key, value in pairs)

        blocks = [f"**{_escape_markdown(self.title)}**", render_items(self.facts)]
        for table in self.tables:
            empty_cells = [""] * (len(table.header) - 1)
            lines = [
                render_row([_escape_markdown(text) for text in table.header]),
                render_row([":--"] + ["--:"] * len(empty_cells)),
            ]
            for row in table.rows:
                label = "&emsp;" * row.indented + _escape_markdown(row.label)
                cells = [*map(_escape_markdown, row.cells)] or empty_cells
                lines.append(render_row([label, *cells]))
            blocks.append("\n".join(lines))
        return "\n\n".join(filter(None, [*blocks, render_items(self.closing), *map(_escape_markdown, self.notes)]))

    __str__ = __repr__ = as_text
    _repr_html_ = as_html


_LEFT_STYLE, _RIGHT_STYLE = "text-align:left;", "text-align:right;white-space:nowrap;"
_TABLE_TAG = '<table style="border-collapse:collapse;margin:8px 0">'


def _replace_control_characters(text: str) -> str:
    """Replace control characters and line separators with spaces."""
    return re.sub(r"[\x00-\x1f\x7f\u2028\u2029]", " ", text)


def _format_latex(text: str, is_numeric: bool = False) -> str:
    """Escape ``text`` for LaTeX. Hyphens become minus signs if ``is_numeric``, and never form a dash ligature."""
    text = escape_latex(_replace_control_characters(text))
    return text.replace("-", "$-$") if is_numeric else text.replace("--", "-{}-")


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|$~#])", r"\\\1", html.escape(_replace_control_characters(text), quote=False))


def _wrap_text(text: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        _replace_control_characters(text),
        TEXT_WIDTH,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _render_text_items(items: list[tuple[str, str]]) -> list[str]:
    """Render ``(key, value)`` items as wrapped lines with aligned values."""
    width = max([len(key) for key, _ in items], default=0) + 2
    return [line for key, value in items for line in _wrap_text(f"{key + ':':{width}}{value}", " " * width)]


def _render_text_table(table: Table) -> list[str]:
    """Render ``table`` as lines of text, with the header first."""
    rows = [Row(table.header[0], table.header[1:]), *table.rows]
    labels = ["  " * row.indented + _replace_control_characters(row.label) for row in rows]
    widths = [max(len(row.cells[j]) for row in rows if row.cells) for j in range(len(table.header) - 1)]
    max_label_width = max(len(label) for label, row in zip(labels, rows, strict=True) if row.cells)
    padding = 2 if max_label_width + sum(widths) + 2 * len(widths) <= TEXT_WIDTH else 1
    available_width = TEXT_WIDTH - sum(widths) - padding * len(widths)
    # Labels longer than label_width get a separate line.
    label_width = min(max_label_width, available_width) if available_width >= MIN_LABEL_WIDTH else max_label_width
    lines = []
    for label, row in zip(labels, rows, strict=True):
        cells = "".join(
            _replace_control_characters(text).rjust(width + padding)
            for text, width in zip(row.cells, widths, strict=False)
        )
        lines += ["-" * (label_width + sum(widths) + padding * len(widths))] * row.ruled
        if row.cells and len(label) <= label_width:
            lines.append(label.ljust(label_width) + cells)
        else:
            lines += [label, " " * label_width + cells] if row.cells else _wrap_text(label, "    ")
    return lines

"""Checks that a text column is meant as levels, and is not numbers, dates or identifiers stored as text."""

from __future__ import annotations

import re
import unicodedata
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import LinferError, format_list

if TYPE_CHECKING:
    from .columns import Column

MAX_INSPECTED_LEVELS = 2000
MIN_AMOUNT_LEVELS = 30  # fewer distinct amounts with a unit, such as doses of "10 mg", are plausible levels

_CURRENCY_SIGN = "[$¢-¥֏৳฿₠-⃀﷼￥]"
_DIGITS = r"[-+−]?[.,]?\d[\d.,'’_\s]*([eE][-+]?\d+)?"
_NUMBER = re.compile(rf"[<>~≤≥(]?\s*[-+−]?{_CURRENCY_SIGN}?\s*{_DIGITS}\s*([%)]|{_CURRENCY_SIGN})?")
_CURRENCY_CODE = (
    rf"([A-Z]{{1,3}}{_CURRENCY_SIGN}|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|AUD|CAD|NZD|HKD|SGD|SEK|NOK|DKK|PLN|CZK|HUF|RUB"
    r"|TRY|BRL|MXN|ZAR|KRW|AED|ILS|SAR|THB|TWD|IDR|MYR|PHP|VND|NGN|EGP|PKR|ARS|CLP|COP|RON|UAH|(kr|Kr|Rs|Fr|Rp)\.?)"
)
_UNIT = r"(°|[^\W\d_])[^\s\d]{0,7}[23]?|[a-z]+( [a-z]+){0,3}|[^\s\d]+/[^\s\d]+"  # "m2", "years old", "USD/month"
_AMOUNT = re.compile(rf"{_CURRENCY_CODE}\s*{_DIGITS}(\.?[-–])?|{_DIGITS}\s*({_UNIT})")
_DECIMAL_COMMA = re.compile(r"\d,(\d{1,2}|\d{4,})(\D|$)|\d\.\d{3}[.,]\d|(^|\D)0,\d")
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"(\d{{4}}[-/]\d\d?([-/]\d\d?)?|(\d\d?[- ])?{_MONTH}([- ]\d\d?,?)?[- ](\d\d){{1,2}}"
    r"|\d\d?[-/.]\d\d?[-/.]\d{2,4})([T ]\d\d?:\d\d.*)?"
)


def normalize_text(value: Any) -> Any:
    """Return a string in Unicode's composed form (NFC), and any other value unchanged."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) and not value.isascii() else value


def quote_name(name: str) -> str:
    """Return a column's name as a formula spells it."""
    return name if name.isidentifier() or name.endswith(")") else f"`{name}`"


def sort_unparsable_first(levels: list[Any]) -> list[Any]:
    """Order some of ``levels`` for a message, starting with those that ``float`` rejects."""
    return sorted(levels[:MAX_INSPECTED_LEVELS], key=_is_parsable)


def check_text_levels(column: Column) -> None:
    """Raise `LinferError` if a text ``column``, without unused levels, holds mostly numbers, amounts or dates."""
    if column.kind != "text" or column.levels is None:
        return
    levels = column.levels[:: len(column.levels) // MAX_INSPECTED_LEVELS + 1]
    patterns = {"dates": _DATE, "numbers": _NUMBER} | ({"amounts": _AMOUNT} if len(levels) > MIN_AMOUNT_LEVELS else {})
    for content, pattern in patterns.items():
        matches = np.array([bool(pattern.fullmatch(level.strip())) for level in levels], bool)
        if not matches.any():
            continue
        row_fraction = matches[column.values].mean() if len(levels) == len(column.levels) else 0.0
        if max(matches.mean(), row_fraction) > 0.5:
            matching = sort_unparsable_first([level for level, match in zip(levels, matches, strict=True) if match])
            others = [level for level, match in zip(levels, matches, strict=True) if not match]
            remedy = (
                "Convert it with pandas.to_datetime." if content == "dates" else _format_conversion_advice(matching)
            )
            raise LinferError(
                f"Column {column.name!r} holds {content} as text, such as {format_list(matching, 3)}"
                + (f", beside {format_list(others)}" if others else "")
                + f". {remedy} If these are meant as levels, {_format_declaration_advice(column.name)}."
            )
    check_level_spelling(column, _format_declaration_advice(column.name))


def check_level_spelling(column: Column, remedy: str = "give the column a category type") -> None:
    """Raise `LinferError` for a text ``column`` whose levels differ only in letter case or outer whitespace."""
    if column.kind != "text" or column.levels is None:
        return
    if len({level.strip().casefold() for level in column.levels}) == len(column.levels):
        return
    spellings: dict[str, list[str]] = {}
    for level in column.levels:
        spellings.setdefault(level.strip().casefold(), []).append(level)
    variants = "; ".join([format_list(group) for group in spellings.values() if len(group) > 1][:4])
    raise LinferError(
        f"Column {column.name!r} has levels that differ only in letter case or outer spaces: {variants}. "
        f"Clean it with .str.strip().str.lower(). If they are meant to differ, {remedy}."
    )


def check_level_count(name: str, levels: list[Any], observation_count: float) -> None:
    """Raise `LinferError` for a text predictor with more distinct values than half the observations."""
    if 2 * len(levels) > observation_count and len(levels) > 1:
        raise LinferError(
            f"Column {name!r} is text with {len(levels):,} distinct values in {observation_count:,.0f} rows, such as "
            f"{format_list(levels[:3])}. If it holds amounts, convert it to numbers; if it is an identifier, remove it "
            f"from the formula. If these are meant as levels, {_format_declaration_advice(name)}."
        )


def _format_declaration_advice(name: str) -> str:
    return f"write C({quote_name(name)}) or give the column a category type"


def _format_conversion_advice(examples: list[str]) -> str:
    """Return conversion advice that never has the user delete a decimal separator."""
    if all(map(_is_parsable, examples)):
        return "Convert it with pandas.to_numeric."
    if any(_DECIMAL_COMMA.search(example) for example in examples):
        separators = "The comma is a decimal separator: read the file with decimal=',' and thousands='.'. "
    elif any("," in example for example in examples):
        separators = "Read the file with thousands=',' if the comma groups digits, or with decimal=',' if not. "
    else:
        separators = ""
    return f"{separators}Remove any unit or sign, and convert it with pandas.to_numeric."


def _is_parsable(text: Any) -> bool:
    try:
        float(text)
    except (TypeError, ValueError):
        return False
    return True

"""Selection of the rows that a model uses, and their weights and offsets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field
from functools import cached_property, reduce

import numpy as np
import pandas as pd

from ..errors import LinferError, format_count, format_list
from ..runtime import Array, parallel_map
from .columns import Column, is_finite
from .rows import EXCLUSION_REASONS, FREQUENCY, OFFSET, WEIGHTS, add_nested
from .text import check_level_spelling

ROW_OPTIONS = ("weights", "freq_weights", "offset", "exposure")
MIN_PARALLEL_ROWS = 50_000  # shorter columns do not repay the thread pool's overhead
MAX_REPORTED_COLUMNS = 8  # keeps the message about missing values short


@dataclass
class RowCounts:
    """Counts of input, used and dropped rows.

    ``missing_counts`` is by column, so a row can count in several. ``excluded_counts`` is by the reason for which a
    fit has no use for complete rows.
    """

    total: int
    used: int
    zero_weight_count: int = 0
    missing_counts: dict[str, int] = field(default_factory=dict)
    excluded_counts: dict[str, int] = field(default_factory=dict)

    def __add__(self, other: RowCounts) -> RowCounts:
        return RowCounts(*add_nested(astuple(self), astuple(other)))


@dataclass(eq=False)
class ModelFrame:
    """The usable rows of the input data.

    Attributes
    ----------
    labels
        The index of all input rows.
    keep_mask
        True for each usable input row, or None if all are usable.
    columns
        The data columns by name, restricted to the usable rows.
    options
        The columns of the `ROW_OPTIONS` that were passed, restricted likewise.
    """

    labels: pd.Index
    keep_mask: Array | None
    columns: dict[str, Column]
    options: dict[str, Column]
    counts: RowCounts

    @cached_property
    def index(self) -> pd.Index:
        """The labels of the usable rows."""
        return self.labels if self.keep_mask is None else self.labels[self.keep_mask]

    @property
    def size(self) -> int:
        return self.counts.used

    def drop_rows(self, mask: Array, reason_counts: Mapping[str, int] | None = None) -> ModelFrame:
        """Drop the rows in ``mask`` (size,). Without ``reason_counts`` they count as rows of zero weight."""
        keep_mask = np.ones(len(self.labels), bool) if self.keep_mask is None else self.keep_mask.copy()
        keep_mask[keep_mask] = ~mask
        count = int(mask.sum())
        counts = self.counts + RowCounts(0, -count, 0 if reason_counts else count, {}, dict(reason_counts or {}))
        return ModelFrame(
            self.labels, keep_mask, _filter_columns(self.columns, ~mask), _filter_columns(self.options, ~mask), counts
        )

    def exclude_rows(self, reasons: Array) -> ModelFrame:
        """Drop the rows whose entry of ``reasons`` (size,) is a nonzero index into `EXCLUSION_REASONS`."""
        counts = np.bincount(reasons).tolist()
        reason_counts = {
            reason: count for reason, count in zip(EXCLUSION_REASONS, counts, strict=False) if reason and count
        }
        return self.drop_rows(reasons > 0, reason_counts) if reason_counts else self

    def expand_to_all_rows(self, values: Array) -> Array:
        """Expand the last axis of ``values`` from the usable rows to all input rows, filling with NaN."""
        if self.keep_mask is None:
            return values
        expanded = np.full((*values.shape[:-1], len(self.keep_mask)), np.nan)
        expanded[..., self.keep_mask] = values
        return expanded

    def encode_groups(self, column: Column) -> Column:
        """Restrict ``column``, which covers all input rows, to the usable rows and encode it as levels."""
        column = column if self.keep_mask is None else column.take(self.keep_mask)
        if column.missing_mask is not None:
            raise LinferError(
                f"Column {column.name!r} has missing values in the fitted rows. Drop those rows and refit."
            )
        column = column.to_categorical()
        check_level_spelling(column)
        return column

    def get_option(self, role: str) -> Array | None:
        """Return the validated values of ``role``, one of `ROW_OPTIONS`, or None if it was not passed."""
        if role not in self.options:
            return None
        column = self.options[role]
        values = np.asarray(column.as_numeric(role), float)
        label = role if column.name == role else f"{role}={column.name!r}"
        if column.kind.endswith("date"):
            raise LinferError(f"{label} contains dates. Pass numbers or durations.")
        if not is_finite(values):
            raise LinferError(f"{label} has infinite values. Drop those rows, or set them to NaN.")
        if role != "offset" and values.min(initial=0) < 0:
            raise LinferError(f"{label} has negative values, such as {values.min():g}. Correct or drop those rows.")
        if role == "freq_weights" and (fractional_mask := values != np.rint(values)).any():
            fractions = format_list(np.unique(values[fractional_mask])[:3])
            raise LinferError(
                f"{label} must be integer counts of repeated rows, but has {fractions}. "
                "For precision or sampling weights use weights=."
            )
        return values

    def build_weight_columns(self) -> dict[str, Array]:
        """Return the solver's weight, frequency and offset columns, omitting those that are absent.

        The weight is ``weights * freq_weights``, and the offset is ``offset + log(exposure)``.
        """
        weights, frequency, offset, exposure = map(self.get_option, ROW_OPTIONS)
        with np.errstate(divide="ignore"):
            columns = {
                WEIGHTS: _combine_optional(np.multiply, weights, frequency),
                FREQUENCY: frequency,
                OFFSET: _combine_optional(np.add, offset, None if exposure is None else np.log(exposure)),
            }
        return {key: values for key, values in columns.items() if values is not None}


def _combine_optional(operation: np.ufunc, left: Array | None, right: Array | None) -> Array | None:
    """Return ``operation(left, right)``, or the other operand if one is None."""
    if left is None:
        return right
    return left if right is None else operation(left, right)


def _filter_columns(columns: Mapping[str, Column], keep_mask: Array) -> dict[str, Column]:
    """Restrict each column to the rows in ``keep_mask``."""
    index = np.flatnonzero(keep_mask)
    if len(index) < MIN_PARALLEL_ROWS or not columns:
        return {name: column.take(index) for name, column in columns.items()}
    return dict(zip(columns, parallel_map(lambda column: column.take(index), list(columns.values())), strict=True))


def select_complete_rows(
    labels: pd.Index, columns: dict[str, Column], required: Iterable[str], options: dict[str, Column]
) -> ModelFrame:
    """Build a model frame of the rows with no missing value in a ``required`` column or in ``options``."""
    checked_columns = [*(columns[name] for name in required), *options.values()]
    missing_masks = {column.name: column.missing_mask for column in checked_columns if column.missing_mask is not None}
    if not missing_masks:
        return ModelFrame(labels, None, columns, options, RowCounts(len(labels), len(labels)))
    keep_mask = ~reduce(np.logical_or, missing_masks.values())
    counts = RowCounts(
        len(labels), int(keep_mask.sum()), 0, {name: int(mask.sum()) for name, mask in missing_masks.items()}
    )
    return ModelFrame(
        labels, keep_mask, _filter_columns(columns, keep_mask), _filter_columns(options, keep_mask), counts
    )


def select_fitted_rows(model_frame: ModelFrame, missing: str) -> ModelFrame:
    """Select the rows of positive weight, which a fit uses, and validate them with `check_row_counts`."""
    model_frame = select_weighted_rows(model_frame)
    check_row_counts(model_frame.counts, missing)
    return model_frame


def check_row_counts(counts: RowCounts, missing: str) -> None:
    """Raise `LinferError` if no rows are usable, or if values are missing and ``missing`` is ``"raise"``."""
    missing_summary = ", ".join(
        f"{name!r} in {format_count(count, 'row')}"
        for name, count in list(counts.missing_counts.items())[:MAX_REPORTED_COLUMNS]
    )
    if missing_summary and missing == "raise":
        raise LinferError(f"Values are missing: {missing_summary}. Fill them, or use missing='drop'.")
    if not counts.used:
        causes = [f"values are missing for {missing_summary}"] if missing_summary else []
        if counts.zero_weight_count:
            causes.append("the weights are zero")
        if counts.excluded_counts:
            causes.append("each is alone in an absorbed level, or can be fitted perfectly")
        raise LinferError(f"No rows are left to fit: {' and '.join(causes) or 'the data has none'}.")


def select_weighted_rows(model_frame: ModelFrame) -> ModelFrame:
    """Drop the rows of zero weight. A zero exposure in a remaining row raises `LinferError`."""
    for role in ("weights", "freq_weights"):
        if model_frame.size and (weights := model_frame.get_option(role)) is not None and not weights.all():
            model_frame = model_frame.drop_rows(weights == 0)
    if not model_frame.size:
        return model_frame
    if (exposure := model_frame.get_option("exposure")) is not None and not exposure.all():
        raise LinferError(
            f"The exposure {model_frame.options['exposure'].name!r} is zero in "
            f"{format_count(int((exposure == 0).sum()), 'row')}, "
            "where no event is possible. Drop those rows."
        )
    return model_frame

"""Construction of a smooth term on the training rows: its bases, centring, penalties and constraints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ..data.columns import Column
from ..data.sketches import DistinctValueSketch
from ..errors import LinferError, LinferWarning, format_count, warn
from ..linalg.blocks import Block, Columns
from ..runtime import Array, check_memory
from ..smooths import thin_plate  # noqa: F401  (registers bs="tp")
from ..smooths.bases import BASES, build_shape_constraints
from ..smooths.kernel import COARSE_NODES, FINE_NODES, KernelGrid
from ..smooths.smooth import Smooth
from .factors import build_factor
from .random_terms import build_group_factor
from .smooth_calls import SmoothCall
from .smooth_terms import SmoothTerm

TAIL_QUANTILES = (0.05, 0.95)  # delimit the central range of a variable's distinct values
MAX_RANGE_RATIO = 15  # full range over central range, beyond which a P-spline puts no knots among the outliers
MAX_THINNED_VALUES = 300  # distinct values at which a basis is evaluated to scale its penalty
DEFAULT_TENSOR_K = 5  # initial dimension of each margin of te()
MAX_AUTOMATIC_K = 320  # limit on automatic growth of the basis for one margin
MAX_AUTOMATIC_TENSOR_COLUMNS = 400  # the same limit for the product of the margins of te()
KNOT_SEPARATION = 1e-9  # relative to the period; closer values count as one
CALENDAR_PERIODS = (7, 12, 24, 52, 53, 60, 360, 365, 366)  # whole numbers with this many values are probably a cycle


@dataclass(eq=False)
class PartitionedSmoothState:
    """The statistics that a smooth needs from all partitions.

    ``distinct`` has the distinct values of each argument, followed by any joint ones. The first `build_smooth_term`
    sets ``compute_partition_sums``, which maps a partition's model frame to column sums. Once their total is stored in
    ``sums``, a second call centres the smooth.
    """

    distinct: list[Any]
    compute_partition_sums: Any = None
    sums: Array | None = None

    def compute_sums(self, term: SmoothTerm, smooth: Smooth) -> Array:
        """Set ``compute_partition_sums`` and return the column ``sums``, or ones while they are unknown."""
        self.compute_partition_sums = lambda model_frame: smooth.compute_column_sums(
            term.evaluate(model_frame.columns, model_frame.size),
            model_frame.size,
            model_frame.get_option("freq_weights"),
        )
        return np.ones(smooth.block.size) if self.sums is None else self.sums


def build_smooth_term(
    call: SmoothCall, columns: Mapping[str, Column], row_count: int, freq_weights: Array | None
) -> tuple[SmoothTerm, Smooth, Columns]:
    """Fit the smooth ``call`` on the training rows.

    Returns
    -------
    term : SmoothTerm
        The serialisable state.
    smooth : Smooth
        The design block, with its penalties and constraints.
    inputs : Columns
        The block's input arrays on the training rows.
    """
    term, values = _fit_factors(call, columns, row_count, freq_weights)
    try:
        if matrix_factors := [factor.name for factor in term.factors if factor.width]:
            raise LinferError(f"{matrix_factors[0]!r} has several columns")
        margins = _fit_margins(term, call, values, row_count) if call.basis_names != ["re"] else []
        inputs = term.read_inputs(values)
        smooth = Smooth.from_tensor_product(margins) if margins else _build_random_effect(term)
        if _needs_centring(term, call, values):
            state = call.partitioned_state
            sums = (
                state.compute_sums(term, smooth)
                if state
                else smooth.compute_column_sums(inputs, row_count, freq_weights)
            )
            smooth = Smooth.from_interaction(margins, sums) if call.is_interaction else smooth.centre(sums)
        if call.select:
            smooth = smooth.penalise_null_space()
        if call.monotone or call.shape:
            smooth.constraints = build_shape_constraints(smooth.block, call.monotone, call.shape)
            term.restriction = " and ".join(filter(None, [call.monotone and "monotone", call.shape]))
        _check_smoothness(call, smooth, len(term.labels))
    except LinferError as error:
        raise LinferError(f"In {call.text}: {str(error).rstrip('.')}.") from None
    if term.by is not None:
        smooth = _multiply_by_levels(term, call, smooth)
    term.penalty_diagonals, term.constraints = smooth.penalty_diagonals, smooth.constraints
    term.sp = call.sp and call.sp * (len(smooth.penalty_diagonals) // len(call.sp))
    return term, smooth, inputs


def _fit_factors(
    call: SmoothCall, columns: Mapping[str, Column], row_count: int, freq_weights: Array | None
) -> tuple[SmoothTerm, list[Array]]:
    """Return the term without its bases, and the values of its factors."""
    is_group = call.basis_names == ["re"] and len(call.arguments) == 1
    fitted = [build_factor(argument, columns, row_count, freq_weights, is_group) for argument in call.arguments]
    term = SmoothTerm(call.name, [factor for factor, _, _ in fitted], None, df=call.df, bandwidth=call.bandwidth)
    if call.by is not None:
        if call.shares_smoothness and term.arguments[0].levels is not None:
            raise LinferError(f"In {call.text}: the numeric variable comes first, as in s(x, g, bs='fs').")
        fitted.append(
            (build_group_factor if call.shares_smoothness else build_factor)(call.by, columns, row_count, freq_weights)
        )
        term.by, term.shares_smoothness = fitted[-1][0], call.shares_smoothness
        is_ordered = call.by.is_column and columns[call.by.columns[0]].is_ordered and len(term.curve_levels) > 1
        term.first_level = int(is_ordered and call.has_reference and not call.shares_smoothness)
    first_column, *other_columns = [columns[name] for argument in call.arguments for name in argument.columns]
    is_transform = not other_columns and not call.arguments[0].is_column
    if is_transform and first_column.kind == "number" and first_column.exact_values is None:
        term.variable_range = (float(np.nanmin(first_column.to_floats())), float(np.nanmax(first_column.to_floats())))
    return term, [values for _, values, _ in fitted]


def _needs_centring(term: SmoothTerm, call: SmoothCall, values: list[Array]) -> bool:
    """Return whether the smooth contains an unpenalised constant that the intercept or a factor would repeat."""
    if not term.bases or term.is_kernel or term.shares_smoothness:
        return False
    has_constant = all(basis.constant() is not None for basis in term.bases)
    has_varying_coefficient = term.by is not None and term.by.levels is None and np.ptp(values[-1].astype(float)) > 0
    return has_constant and (call.is_interaction or not has_varying_coefficient)


def _multiply_by_levels(term: SmoothTerm, call: SmoothCall, smooth: Smooth) -> Smooth:
    """Return ``smooth`` times its ``by`` variable, or times the indicator of each level that has a curve."""
    block = smooth.block
    check_memory(
        len(term.curve_levels) ** 2 * max(4 * block.size**2, 2 * block.cells * block.width),
        f"The term {call.text!r}",
        "Merge levels, or lower k.",
    )
    by_block = term.build_unconstrained_block(len(term.arguments))
    return smooth.multiply_by(by_block.select(np.arange(by_block.size) >= term.first_level), term.shares_smoothness)


def _build_random_effect(term: SmoothTerm) -> Smooth:
    """Return the product block of the term's arguments, with an identity penalty."""
    levels = [factor.levels for factor in term.arguments if factor.levels is not None]
    if not levels or any(isinstance(level, float) and level % 1 for level in levels[0]) or len(levels[0]) < 2:
        raise LinferError(
            "a random effect needs a factor with several levels. For random slopes write s(C(g), x, bs='re')"
        )
    block = Block.product([term.build_unconstrained_block(i) for i in range(len(term.arguments))])
    return Smooth(block, np.ones((1, block.size)))


def _fit_margins(term: SmoothTerm, call: SmoothCall, values: list[Array], row_count: int) -> list[Smooth]:
    """Fit the bases, store them with their dimensions and ranges on ``term``, and return a smooth for each."""
    for factor, x in zip(term.arguments, values, strict=False):
        if factor.levels is not None:
            raise LinferError(
                f"{factor.name!r} is not numeric. Add it as a plain term, or as a random effect with bs='re'"
            )
        term.data_ranges.append((float(x.min()), float(x.max())))
        if term.data_ranges[-1][0] == term.data_ranges[-1][1]:
            raise LinferError(f"{factor.name!r} is constant in the rows used. Remove the term")
    basis_types = [BASES[name] for name in call.basis_names]
    variables_per_margin, smooths = len(term.arguments) // len(basis_types), []
    margins = term.evaluate_margins(values, [basis_type.is_multivariate for basis_type in basis_types])
    for i, (basis_type, x) in enumerate(zip(basis_types, margins, strict=True)):
        distinct = (
            DistinctValueSketch.from_values(x).values
            if call.partitioned_state is None
            else call.partitioned_state.distinct[-1 if variables_per_margin > 1 else i]
        )
        distinct, key = distinct.reshape(*x.shape[:-1], -1), f"{term.name}/{i}"
        if basis_type is KernelGrid:
            return [_fit_kernel_grid(term, call, distinct, key)]
        spanned = _select_knot_span(call, i, distinct)
        k, max_k = _choose_basis_dimension(
            call, i, *basis_type.get_dimension_defaults(variables_per_margin), spanned.shape[-1]
        )
        term.k.append(k)
        term.max_k.append(max_k)
        check_memory(
            8 * (4 ** len(term.k) * prod(term.k) ** 2 + row_count * k * basis_type.is_multivariate),
            f"A basis of {prod(term.k):,} columns",
            "Lower k.",
        )
        knots = call.knots[i]
        basis = basis_type.learn(spanned if knots is None or len(knots) == 2 else knots, k)
        points = spanned[..., :: spanned.shape[-1] // MAX_THINNED_VALUES + 1]
        smooth = Smooth.from_basis(basis, key, points)
        if call.shares_smoothness:
            smooth = smooth.make_random(np.asarray(smooth.block.expand(basis.evaluate(key, points))))
        term.bases.append(basis)
        smooths.append(smooth)
    return smooths


def _fit_kernel_grid(term: SmoothTerm, call: SmoothCall, distinct: Array, key: str) -> Smooth:
    if call.bandwidth:
        term.bases.append(KernelGrid.from_bandwidth(distinct, call.bandwidth))
    else:
        term.k, term.max_k = call.basis_dimension or [COARSE_NODES], [FINE_NODES]
        term.bases.append(KernelGrid.learn(distinct, term.k[0]))
    block = term.bases[0].block(key)
    return Smooth(block, np.empty((0, block.size)))


def _select_knot_span(call: SmoothCall, i: int, distinct: Array) -> Array:
    """Return the sorted values that the knots of margin ``i`` span. Beyond them a spline is linear or periodic."""
    knots, basis_name = call.knots[i], call.basis_names[i]
    if knots is not None and len(knots) == 2:
        values = knots[0] + (distinct - knots[0]) % np.ptp(knots) if basis_name == "cc" else distinct
        margin = KNOT_SEPARATION * np.ptp(knots)  # wrapping repeats values, up to rounding error
        values = np.sort(values[(values > knots[0] + margin) & (values < knots[1] - margin)])
        if not len(values):
            raise LinferError(f"no value of {call.arguments[i].name!r} lies between the knots. Check their units")
        return np.concatenate([knots[:1], values[np.diff(values, prepend=-np.inf) > margin], knots[1:]])
    if knots is not None and basis_name != "cc" and not ((distinct > knots[0]) & (distinct < knots[-1])).any():
        raise LinferError(f"no value of {call.arguments[i].name!r} lies between the knots. Check their units")
    if basis_name == "ps":
        low, high = np.quantile(distinct, TAIL_QUANTILES, method="nearest")
        if np.ptp(distinct) > MAX_RANGE_RATIO * (high - low):
            if call.k is None:
                return distinct[(distinct >= 2 * low - high) & (distinct <= 2 * high - low)]
            warn(
                f"In {call.text}, outliers leave nearly all the values between two of the evenly spaced knots. Omit k, "
                "give the ends as knots=, or use bs='cr'.",
                LinferWarning,
            )
    if basis_name == "cc" and knots is None and call.basis_dimension is None:
        _warn_of_calendar_period(call, call.arguments[i].name, distinct)
    return distinct


def _warn_of_calendar_period(call: SmoothCall, name: str, distinct: Array) -> None:
    first, last = distinct[0], distinct[-1]
    if first in (0, 1) and last - first + 1 in CALENDAR_PERIODS and not (distinct % 1).any():
        warn(
            f"In {call.text} the period is the range of {name!r}, so {first:g} and {last:g} get the same value. If "
            f"they are neighbours in the cycle, write knots=[{first - 0.5:g}, {last + 0.5:g}].",
            LinferWarning,
        )


def _choose_basis_dimension(
    call: SmoothCall, i: int, min_k: int, default_k: int, distinct_count: int
) -> tuple[int, int]:
    """Return ``k`` for margin ``i``, and its limit for automatic growth."""
    subject = (
        f"{call.arguments[i].name!r} has" if len(call.basis_names) == len(call.arguments) else "the variables have"
    )
    if (knots := call.knots[i]) is not None and len(knots) > 2:
        if len(knots) < min_k:
            raise LinferError(f"this basis needs two knots, for its ends, or at least {min_k}")
        return len(knots), len(knots)
    if call.k is not None:
        if call.k[i] < min_k:
            raise LinferError(f"k must be at least {min_k}")
        if call.k[i] > distinct_count:
            raise LinferError(
                f"k={call.k[i]}, but {subject} only {format_count(distinct_count, 'distinct value')}. "
                "Lower k, or omit it"
            )
        return call.k[i], call.k[i]
    if distinct_count < min_k:
        raise LinferError(
            f"{subject} only {distinct_count} distinct values, and this smooth needs {min_k}. Add it as a plain term"
        )
    margin_count = len(call.basis_names)
    k = call.basis_dimension[i] if call.basis_dimension else default_k if margin_count == 1 else DEFAULT_TENSOR_K
    k = min(max(k, int((2 * (call.df or 0) + 2) ** (1 / margin_count))), distinct_count)
    if call.df or call.sp or call.shares_smoothness:
        return k, k
    max_columns = MAX_AUTOMATIC_K if margin_count == 1 else MAX_AUTOMATIC_TENSOR_COLUMNS
    return k, max(k, min(distinct_count, int(max_columns ** (1 / margin_count))))


def _check_smoothness(call: SmoothCall, smooth: Smooth, component_count: int) -> None:
    """Raise `LinferError` if ``sp`` has the wrong length or ``df`` is out of range for the basis."""
    penalty_count, unpenalised_count = len(smooth.penalty_diagonals), int((~smooth.penalty_diagonals.any(axis=0)).sum())
    if call.sp is not None and len(call.sp) not in (1, penalty_count, penalty_count * component_count):
        raise LinferError(f"sp has {len(call.sp)} values for {penalty_count * component_count} penalties")
    if call.df is not None and not unpenalised_count <= call.df <= smooth.block.size:
        raise LinferError(
            f"df must lie between {unpenalised_count} and {smooth.block.size} for this basis. Change df or k"
        )

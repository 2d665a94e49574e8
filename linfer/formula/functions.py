"""Built-in functions that a formula can call without an import."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy import special

from ..data.columns import as_column
from ..data.order import compute_quantiles
from ..data.periods import find_lagged_rows
from ..errors import LinferError, check_number
from ..runtime import Array, check_memory
from .limits import MAX_SPLINE_COLUMNS, check_degree

DISTINCT_SCREEN_ROWS = 1000  # leading rows that usually have enough distinct values, which avoids a full sort


@dataclass(frozen=True)
class StatefulTransform:
    """A transform whose state is fitted on the training data and reused on new data.

    ``fit(x, freq_weights, *args)`` returns a serialisable state dict, and ``apply(x, **state)`` returns the columns.
    """

    fit: Callable[..., dict[str, Any]]
    apply: Callable[..., Array]


@dataclass
class Categorised:
    """The result of ``C()``: values marked as categorical."""

    data: Any
    contrast: Any = None
    levels: Any = None


@dataclass
class OmittedLevels:
    """The contrast of ``i()``: an indicator for each level but the ``references``, in any interaction."""

    references: list[Any]


def _make_indicators(x: Any, *, ref: Any = None) -> Categorised:
    return Categorised(x, OmittedLevels(list(ref) if isinstance(ref, list | tuple) else [ref]))


def _lag(x: Any, periods: int = 1, *, time: Any = None, by: Any = None) -> pd.Series:
    """Return ``x`` in the same unit ``by``, ``periods`` earlier in ``time``; missing if there is no such row."""
    if time is None:
        raise LinferError("time= is required, as in lag(x, 1, by=unit, time=year). For the previous row use x.shift(1)")
    check_number("The number of periods", periods, -np.inf, integer=True)
    times = as_column("time", time)
    units = None if by is None else as_column("by", by)
    return (
        pd.Series(x).reset_index(drop=True).reindex(find_lagged_rows(times, units, int(periods))).reset_index(drop=True)
    )


def as_numbers(values: Any) -> Any:
    """Convert values for arithmetic: booleans to 0 and 1, dates and durations to days."""
    if isinstance(values, pd.Timedelta | np.timedelta64):
        return values / np.timedelta64(1, "D")
    if isinstance(values, np.ndarray) and values.dtype.kind == "b":
        return values.astype(float)
    if isinstance(values, pd.Series) and values.dtype != float:
        return pd.Series(as_column("the operand", values).as_numeric("Arithmetic"), values.index, float)
    return values


def _fit_standardize(
    x: Array, freq_weights: Array | None, center: bool = True, rescale: bool = True, ddof: int = 0
) -> dict[str, Any]:
    """Return the ``shift`` and ``scale`` of ``standardize()``."""
    mean = np.average(x, axis=0, weights=freq_weights)
    count = len(x) if freq_weights is None else freq_weights.sum()
    std = np.sqrt(np.average((x - mean) ** 2, axis=0, weights=freq_weights) * count / (count - ddof))
    return {"shift": mean if center else 0.0, "scale": std if rescale else 1.0}


def _fit_poly(x: Array, freq_weights: Array | None, degree: int = 1, raw: bool = False) -> dict[str, Any]:
    """Return the recurrence coefficients of polynomials that are orthonormal over the observations.

    With ``t = x - origin``, ``norms[k + 1] * p[k + 1] = (t - centres[k]) * p[k] - norms[k] * p[k - 1]``.
    """
    check_degree(degree, 1)
    if raw:
        return {"centres": np.zeros(int(degree)), "norms": None}
    if len(np.unique(x[:DISTINCT_SCREEN_ROWS])) <= degree and len(np.unique(x)) <= degree:
        raise LinferError(f"a polynomial of degree {degree} needs more than {degree} distinct values")
    weights = np.ones(len(x)) if freq_weights is None else freq_weights
    origin = np.average(x, weights=weights)
    x, centres, norms = x - origin, [], [np.sqrt(weights.sum())]
    previous, current = np.zeros(len(x)), np.full(len(x), 1 / norms[0])
    for _ in range(int(degree)):
        centres.append(np.dot(weights * current**2, x))
        unnormalised = (x - centres[-1]) * current - norms[-1] * previous
        norms.append(np.sqrt(np.dot(weights, unnormalised**2)))
        previous, current = current, unnormalised / norms[-1]
    return {"centres": np.array(centres), "norms": np.array(norms), "origin": origin}


def _evaluate_poly(x: Array, centres: Array, norms: Array | None, origin: float = 0.0) -> Array:
    """Return the polynomial basis (n, degree) at ``x``. If ``norms`` is None, return raw powers."""
    if norms is None:
        return (x ** np.arange(1, len(centres) + 1)[:, None]).T
    columns = [np.zeros(len(x)), np.full(len(x), 1 / norms[0])]
    for k, centre in enumerate(centres):
        columns.append(((x - origin - centre) * columns[-1] - norms[k] * columns[-2]) / norms[k + 1])
    return np.array(columns[2:]).T


def _count_interior_knots(df: int | None, knots: Any, extra_columns: int, row_count: int) -> int:
    """Return the validated number of interior knots, for a basis with ``extra_columns`` more columns than that."""
    if df is None and knots is None:
        raise LinferError("df= or knots= is required")
    knot_count = len(knots) if df is None else int(df) - extra_columns
    if knot_count < 0 or (knots is not None and knot_count != len(knots)):
        raise LinferError(
            f"df must be {'at least ' * (knots is None)}{extra_columns + (0 if knots is None else len(knots))}"
        )
    if knot_count + extra_columns > MAX_SPLINE_COLUMNS:
        raise LinferError(
            f"the basis has {knot_count + extra_columns:,} columns, and the limit is {MAX_SPLINE_COLUMNS:,}. Lower df"
        )
    check_memory(
        2 * row_count * (knot_count + extra_columns),
        f"a basis of {knot_count + extra_columns:,} columns",
        "Lower df, or use s()",
    )
    return knot_count


def _fit_bs(
    x: Array,
    freq_weights: Array | None,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> dict[str, Any]:
    """Return the state of ``bs()``. By default the interior knots are quantiles of ``x``."""
    check_degree(degree, 0)
    knot_count = _count_interior_knots(df, knots, degree + include_intercept, len(x))
    interior_knots = (
        compute_quantiles(x, freq_weights, np.linspace(0, 1, knot_count + 2)[1:-1]) if knots is None else knots
    )
    lower, upper = x.min() if lower_bound is None else lower_bound, x.max() if upper_bound is None else upper_bound
    if not (lower < upper and all(lower <= knot <= upper for knot in interior_knots)):
        raise LinferError(f"the knots must lie within a non-empty range; the bounds are {lower:g} to {upper:g}")
    knot_vector = np.sort(np.concatenate([[lower, upper] * (degree + 1), interior_knots])).astype(float)
    return {"knots": knot_vector, "degree": int(degree), "first": int(not include_intercept)}


def _evaluate_bs(x: Array, knots: Array, degree: int, first: int) -> Array:
    """Evaluate B-splines by de Boor's recurrence, and return the columns from index ``first`` on.

    Beyond the bounds the outermost polynomial pieces are extrapolated, as in R.
    """
    # BSpline.design_matrix adds a 0.2 s import, and gives other values at an upper bound that is also an interior knot.
    basis_size = len(knots) - degree - 1
    nonempty_intervals = np.flatnonzero(np.diff(knots) > 0)
    interval = np.clip(np.searchsorted(knots, x, "right") - 1, nonempty_intervals[0], nonempty_intervals[-1])
    values = [np.ones(len(x))]
    for order in range(1, degree + 1):
        next_values = [np.zeros(len(x))]
        for j, value in enumerate(values):
            left, right = knots[interval + j + 1 - order], knots[interval + j + 1]
            scaled_value = value / (right - left)
            next_values[-1] += (right - x) * scaled_value
            next_values.append((x - left) * scaled_value)
        values = next_values
    basis = np.zeros((basis_size, len(x)))
    for j, value in enumerate(values):
        basis[interval - degree + j, np.arange(len(x))] = value
    return basis[first:].T


def _fit_ns(
    x: Array,
    freq_weights: Array | None,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> dict[str, Any]:
    """Return the state of ``ns()``: cubic B-splines, and their combinations without curvature at the bounds."""
    knot_count = _count_interior_knots(df, knots, 1, len(x))
    if knots is None:
        is_inside = (x >= (-np.inf if lower_bound is None else lower_bound)) & (
            x <= (np.inf if upper_bound is None else upper_bound)
        )
        weights = None if freq_weights is None else freq_weights[is_inside]
        knots = compute_quantiles(x[is_inside], weights, np.linspace(0, 1, knot_count + 2)[1:-1])
    knot_vector = _fit_bs(x, None, None, knots, 3, False, lower_bound, upper_bound)["knots"]
    if knot_count and (knot_vector[4] == knot_vector[0] or knot_vector[-5] == knot_vector[-1]):
        raise LinferError("a knot equals a bound, as happens when many values are tied there. Lower df, or give knots=")
    curvatures = _differentiate_at_bounds(knot_vector)[1]
    return {"knots": knot_vector, "combinations": np.linalg.qr(curvatures.T, mode="complete")[0][:, 2:]}


def _differentiate_at_bounds(knots: Array) -> tuple[Array, Array]:
    """Return the first and second derivatives (2, columns) at the two bounds of cubic B-splines without the first."""
    derivatives = np.zeros((2, 2, len(knots) - 4))
    for side, (near, far) in enumerate([knots[4:6] - knots[0], knots[-5:-7:-1] - knots[-1]]):
        outermost = derivatives[:, side, :3] if side == 0 else derivatives[:, side, :-4:-1]
        outermost[:] = np.array([[-3, 3, 0], [6 / near, -6 / near - 6 / far, 6 / far]]) / near
    return derivatives[0, :, 1:], derivatives[1, :, 1:]


def _evaluate_ns(x: Array, knots: Array, combinations: Array) -> Array:
    """Return R's natural spline basis (n, df), which is linear beyond the bounds."""
    inside = np.clip(x, knots[0], knots[-1])
    excess = np.column_stack([np.minimum(x - inside, 0), np.maximum(x - inside, 0)])
    return (_evaluate_bs(inside, knots, 3, 1) + excess @ _differentiate_at_bounds(knots)[0]) @ combinations


def _make_cubic_spline_transform(basis: Any, is_cyclic: bool) -> StatefulTransform:
    """Wrap patsy's unpenalised ``cr`` or ``cc``, with the knots and constraints as serialisable state."""

    def fit_spline(
        x: Array,
        freq_weights: Array | None,
        df: int | None = None,
        knots: Any = None,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        constraints: Any = None,
    ) -> dict[str, Any]:
        is_centred = isinstance(constraints, str) and constraints == "center"
        constraint_count = 0 if constraints is None else 1 if is_centred else len(np.atleast_2d(constraints))
        knot_count = _count_interior_knots(df, knots, 2 - is_cyclic - constraint_count, len(x))
        lower, upper = x.min() if lower_bound is None else lower_bound, x.max() if upper_bound is None else upper_bound
        if knots is None:
            knots = np.quantile(np.unique(x[(lower <= x) & (x <= upper)]), np.linspace(0, 1, knot_count + 2)[1:-1])
        state = {"knots": np.asarray(knots, float), "lower_bound": lower, "upper_bound": upper}
        if is_centred:
            constraints = np.average(basis(x, **state), axis=0, weights=freq_weights)
        return {**state, "constraints": None if constraints is None else np.atleast_2d(constraints)}

    return StatefulTransform(fit_spline, basis)


def _identity(x: Any) -> Any:
    return x


def _log(x: Any, base: float | None = None) -> Any:
    return np.log(as_numbers(x)) if base is None else np.log(as_numbers(x)) / np.log(base)


_STANDARDIZE = StatefulTransform(_fit_standardize, lambda x, shift, scale: (x - shift) / scale)

RESERVED: dict[str, Any] = {"C": Categorised, "I": _identity, "offset": _identity, "i": _make_indicators}
CONTRASTS = {name: getattr(patsy, name) for name in ("Treatment", "Sum", "Poly", "Helmert", "Diff", "ContrastMatrix")}
_UFUNCS = (
    "exp expm1 log2 log10 log1p sqrt cbrt square sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh "
    "arcsinh arccosh arctanh abs sign floor ceil minimum maximum power hypot isnan"
)
ROW_WISE: dict[str, Any] = {
    **RESERVED,
    **CONTRASTS,
    **{name: getattr(np, name) for name in (*_UFUNCS.split(), "where", "clip", "round")},
    **{
        "asin": np.arcsin,
        "acos": np.arccos,
        "atan": np.arctan,
        "pmin": lambda *x: reduce(np.minimum, x),
        "pmax": lambda *x: reduce(np.maximum, x),
    },
    **{"log": _log, "ifelse": np.where, "logit": special.logit, "expit": special.expit, "factor": Categorised},
    "center": StatefulTransform(lambda x, weights: _fit_standardize(x, weights, rescale=False), _STANDARDIZE.apply),
    "standardize": _STANDARDIZE,
    "scale": _STANDARDIZE,
    "poly": StatefulTransform(_fit_poly, _evaluate_poly),
    "bs": StatefulTransform(_fit_bs, _evaluate_bs),
    "ns": StatefulTransform(_fit_ns, _evaluate_ns),
    "cr": _make_cubic_spline_transform(patsy.cr, is_cyclic=False),
    "cc": _make_cubic_spline_transform(patsy.cc, is_cyclic=True),
}
FUNCTIONS: dict[str, Any] = {
    **ROW_WISE,
    "lag": _lag,
    **{name: getattr(np, name) for name in ("mean", "median", "quantile")},
    **{
        name: getattr(builtins, name)
        for name in ("int", "float", "str", "bool", "len", "list", "range", "min", "max", "sum")
    },
}
CONSTANTS = {"pi": np.pi, "inf": np.inf, "nan": np.nan, "TRUE": True, "FALSE": False}

_ALLOWED_LIBRARY_FUNCTIONS = {
    "numpy": "where clip round around select isin digitize interp nan_to_num column_stack array asarray linspace "
    "arange "
    "mean median std var min max sum quantile percentile timedelta64 datetime64 float64",
    "pandas": "cut qcut isna notna isnull notnull to_datetime to_numeric to_timedelta Timestamp Timedelta",
}


def get_library_function(name: str) -> Any:
    """Return the pure NumPy, SciPy or pandas function ``name`` if a saved model may use it, else None."""
    module, _, attribute = name.rpartition(".")
    if attribute in ("str", "bytes", "object"):  # accessing these names makes NumPy warn
        return None
    function = getattr({"numpy": np, "pandas": pd, "scipy.special": special}.get(module), attribute, None)
    return (
        function
        if isinstance(function, np.ufunc) or attribute in _ALLOWED_LIBRARY_FUNCTIONS.get(module, "").split()
        else None
    )


def get_library_name(function: Any) -> str | None:
    """Return the name under which `get_library_function` or `FUNCTIONS` gives ``function``, or None."""
    short_name = getattr(function, "__name__", "")
    names = [f"{module}.{short_name}" for module in ("numpy", "scipy.special", "pandas")]
    library_name = next((name for name in names if get_library_function(name) is function), None)
    return library_name or next((name for name, candidate in FUNCTIONS.items() if candidate is function), None)

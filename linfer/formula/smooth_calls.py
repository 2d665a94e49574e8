"""Parsing and validation of the arguments and options of ``s()``, ``te()`` and ``ti()``."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..data.columns import read_numeric_values
from ..errors import LinferError, check_choice, check_number, suggest_name
from ..runtime import Array
from ..smooths.bases import BASES
from .binding import Scope, bind_expression, evaluate_constant
from .expressions import Expression
from .syntax import format_code, parse_python

OPTIONS = ("k", "bs", "by", "df", "sp", "knots", "monotone", "shape", "bandwidth")
KNOT_BASES = ("cr", "cc", "ps")  # those that take knots=
_INCOMPATIBLE_OPTIONS = {
    "re": ("k", "knots", "monotone", "shape", "bandwidth"),
    "fs": ("by", "df", "monotone", "shape", "bandwidth"),
    "kernel": ("k", "df", "sp", "knots", "monotone", "shape", "by"),
}


@dataclass(eq=False)
class SmoothCall:
    """An unfitted smooth. ``basis_names``, ``k`` and ``knots`` have one entry per margin.

    Attributes
    ----------
    is_interaction
        Whether the main effects of the margins are excluded, as in ``ti()``.
    shares_smoothness
        Whether the curves of ``by`` are random, with one set of smoothing parameters, as in ``bs="fs"``.
    has_reference
        Whether another term fits the same variables without ``by``.
    select
        Whether the part that the roughness does not penalise gets a penalty of its own.
    basis_dimension
        The dimension that the fit has requested for each margin, if ``k`` is not given.
    """

    text: str
    name: str
    arguments: list[Expression]
    by: Expression | None
    basis_names: list[str]
    k: list[int] | None
    df: float | None
    sp: list[float] | None
    monotone: str | None
    bandwidth: float | None
    knots: list[Array | None]
    shape: str | None = None
    is_interaction: bool = False
    shares_smoothness: bool = False
    has_reference: bool = False
    select: bool = False
    basis_dimension: list[int] | None = None
    partitioned_state: Any = None  # see `smooth_builder.PartitionedSmoothState`

    @property
    def expressions(self) -> list[Expression]:
        return self.arguments + ([] if self.by is None else [self.by])

    @property
    def is_selectable(self) -> bool:
        """Whether the term is a spline whose smoothness is estimated."""
        return self.basis_names[0] not in ("re", "kernel") and self.df is None and self.sp is None


@lru_cache(maxsize=256)
def _split_call(code: str) -> tuple[str, list[str], dict[str, str]]:
    """Return a call's function name, and the source of its positional and keyword arguments."""
    call = parse_python(code)
    assert isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
    return (
        call.func.id,
        [ast.unparse(arg) for arg in call.args],
        {str(k.arg): ast.unparse(k.value) for k in call.keywords},
    )


def bind_smooth(code: str, scope: Scope) -> SmoothCall:
    """Resolve a smooth's names and validate its options."""
    function, sources, option_sources = _split_call(code)
    arguments = [bind_expression(source, scope) for source in sources]
    by = bind_expression(option_sources["by"], scope) if "by" in option_sources else None
    name = format_code(f"{function}({', '.join(sources)})") + (f":{by.name}" if by else "")
    try:
        if unknown_options := [option for option in option_sources if option not in OPTIONS]:
            raise LinferError(f"there is no option {unknown_options[0]!r}. {suggest_name(unknown_options[0], OPTIONS)}")
        if not arguments or not all(argument.columns for argument in arguments) or len(set(sources)) < len(sources):
            raise LinferError("pass one or more distinct variables first, and options by keyword, as in s(x, k=20).")
        options = {
            option: evaluate_constant(source, scope) for option, source in option_sources.items() if option != "by"
        }
        options = {option: value for option, value in options.items() if value is not None}
        margin_count = 1 if function == "s" else len(arguments)
        basis_names = _broadcast_option(
            "bs", options.get("bs", "cr" if margin_count == len(arguments) else "tp"), margin_count
        )
        k = _broadcast_option("k", options["k"], margin_count) if "k" in options else None
        sp = options.get("sp")
        _validate_options(options | ({"by": by} if by else {}), basis_names, k, len(arguments), function)
        if shares_smoothness := basis_names == ["fs"]:
            basis_names, arguments, by = ["cr"], arguments[:1], arguments[1]
        knots = _read_knots(options.get("knots"), basis_names, k)
    except LinferError as error:
        raise LinferError(f"In {format_code(code)}: {error}") from None
    return SmoothCall(
        format_code(code),
        name,
        arguments,
        by,
        basis_names,
        k and [int(dimension) for dimension in k],
        options.get("df"),
        None if sp is None else np.ravel(sp).tolist(),
        options.get("monotone"),
        options.get("bandwidth"),
        knots,
        options.get("shape"),
        is_interaction=function == "ti",
        shares_smoothness=shares_smoothness,
    )


def relate_smooths(calls: dict[str, SmoothCall], terms: Collection[tuple[str, ...]]) -> dict[str, SmoothCall]:
    """Set ``has_reference``, and name a smooth by its full text if its variables do not identify it."""
    names = [call.name for call in calls.values()]
    fitted = [{argument.code for argument in call.arguments} for call in calls.values() if call.by is None]
    fitted += [set(term) for term in terms]
    return {
        code: replace(
            call,
            name=call.text if names.count(call.name) > 1 else call.name,
            has_reference={argument.code for argument in call.arguments} in fitted,
        )
        for code, call in calls.items()
    }


def _read_knots(value: Any, basis_names: list[str], k: list[int] | None) -> list[Array | None]:
    """Return the validated knots of each margin. Two knots give only the ends."""
    if value is None:
        return [None] * len(basis_names)
    values = [value] if len(basis_names) == 1 else value
    if not isinstance(values, list | tuple) or len(values) != len(basis_names):
        raise LinferError("knots= needs a list or None for each margin, as in knots=[[0, 24], None].")
    knots = []
    for i, (basis_name, entry) in enumerate(zip(basis_names, values, strict=True)):
        points = None
        if entry is not None:
            try:
                points = read_numeric_values(entry)
            except (TypeError, ValueError):
                points = np.empty(0)
            if not (points.ndim == 1 and len(points) > 1 and np.isfinite(points).all() and (np.diff(points) > 0).all()):
                raise LinferError(f"knots= needs two or more increasing numbers or dates, not {entry!r}.")
            if basis_name not in KNOT_BASES or (basis_name == "ps" and len(points) > 2):
                raise LinferError("knots= needs bs='cr' or 'cc'. With bs='ps' it takes only the two ends.")
            if len(points) > 2 and k is not None and k[i] != len(points):
                raise LinferError(f"k={k[i]}, but there are {len(points)} knots. Omit k.")
        knots.append(points)
    return knots


def _broadcast_option(option: str, value: Any, margin_count: int) -> list[Any]:
    """Return one value of ``option`` per margin, repeating a scalar."""
    values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value] * margin_count
    if len(values) != margin_count:
        raise LinferError(
            f"{option} has {len(values)} values, and needs one" + f" or {margin_count}" * (margin_count > 1) + "."
        )
    return values


def _validate_options(
    options: dict[str, Any], basis_names: list[str], k: list[int] | None, variable_count: int, function: str
) -> None:
    """Raise `LinferError` if an option is invalid or conflicts with another."""
    for basis_name in basis_names:
        check_choice("bs", basis_name, [*BASES, "re", "fs"])
    for dimension in k or ():
        check_number("k", dimension, 0, integer=True)
    for option in {"df", "bandwidth"}.intersection(options):
        check_number(option, options[option], 0)
    for value in np.ravel(options.get("sp", [])).tolist():
        if value != 0:
            check_number("sp", value, 0)
    check_choice("monotone", options.get("monotone"), (None, "increasing", "decreasing"))
    check_choice("shape", options.get("shape"), (None, "convex", "concave"))
    basis_name = basis_names[0]
    incompatible = _INCOMPATIBLE_OPTIONS.get(basis_name, ("bandwidth",))
    if conflicts := [option for option in incompatible if option in options]:
        raise LinferError(f"{conflicts[0]}= is incompatible with bs={basis_name!r}. Remove one.")
    if "df" in options and "sp" in options:
        raise LinferError("df= and sp= both fix the smoothness. Pass only one.")
    if function != "s" and {"re", "fs", "kernel"}.intersection(basis_names):
        raise LinferError("a tensor product's margins must be splines.")
    if basis_name == "fs" and variable_count != 2:
        raise LinferError("bs='fs' takes one variable and then the groups, as in s(x, g, bs='fs').")
    if function == "s" and variable_count > 1 and basis_name in BASES and not BASES[basis_name].is_multivariate:
        raise LinferError(f"bs={basis_name!r} takes one variable. Use te() or bs='tp'.")
    for option in ("monotone", "shape"):
        if option in options and (variable_count > 1 or basis_name not in ("cr", "ps")):
            raise LinferError(f"{option}= needs one variable and bs='cr' or 'ps'.")

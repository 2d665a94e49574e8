"""Hypotheses as text, such as ``"x1 = 0, g[T.b] = 2 * g[T.c]"``, or as matrices."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import LinferError, suggest_name
from ..runtime import Array
from .functions import ROW_WISE
from .syntax import parse_python

COMPLEX_STEP = 1e-150  # small enough that the truncation error is below rounding error
INVERSE_COMPLEX_STEP = 1e150

_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WORD = re.compile(r"[^\s=,+\-*/^()\[]+(\[[^\]]*\])?")


class Hypotheses(NamedTuple):
    """Functions of the coefficients: their ``values`` (q,), ``gradients`` (q, p) and ``null_values`` (q,)."""

    labels: list[str]
    values: Array
    gradients: Array
    null_values: Array


def parse_hypotheses(hypotheses: Any, names: list[str], coef: Array) -> Hypotheses:
    """Evaluate ``hypotheses`` at ``coef``: a string, list of strings, dict of values, matrix, or (matrix, values)."""
    if isinstance(hypotheses, dict):
        hypotheses = [f"{name} = {value}" for name, value in hypotheses.items()]
    if isinstance(hypotheses, list | tuple) and hypotheses and all(isinstance(item, str) for item in hypotheses):
        hypotheses = ", ".join(hypotheses)
    if isinstance(hypotheses, str):
        return _parse_hypothesis_text(hypotheses, names, coef)
    matrix, null_values = (
        hypotheses
        if isinstance(hypotheses, tuple) and len(hypotheses) == 2 and np.ndim(hypotheses[0])
        else (hypotheses, 0.0)
    )
    try:
        if hasattr(matrix, "reindex"):  # align pandas input by coefficient name
            matrix = matrix.to_frame().T if matrix.ndim == 1 else matrix
            matrix = matrix.reindex(columns=names, fill_value=0) if set(matrix.columns) <= set(names) else None
        matrix = np.atleast_2d(np.asarray(matrix, float))
        null_values = np.broadcast_to(np.ravel(null_values).astype(float), len(matrix))
        is_valid = matrix.shape[1:] == (len(names),) and np.isfinite(matrix).all() and len(matrix) > 0
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise LinferError(f"A hypothesis is text such as '{names[-1]} = 0', or a matrix with {len(names)} columns.")
    return Hypotheses([f"c{i}" for i in range(len(matrix))], matrix @ coef, matrix, np.asarray(null_values))


def _parse_hypothesis_text(text: str, names: list[str], coef: Array) -> Hypotheses:
    """Parse comma-separated equations, and evaluate each with its gradient at ``coef``."""
    source, used_indices = _substitute_coefficients(text, names)
    tree = parse_python(f"[{re.sub('=+', '==', source)}]")
    labels, values, gradients, null_values = [], [], [], []
    for item in tree.elts if isinstance(tree, ast.List) else []:
        sides = [item.left, *item.comparators] if isinstance(item, ast.Compare) else [item, ast.Constant(0)]
        for left, right in zip(sides, sides[1:], strict=False):  # noqa: RUF007
            is_right_constant = "_b" not in ast.unparse(right)
            function = _compile_function(left if is_right_constant else ast.BinOp(left, ast.Sub(), right), text)
            gradient = np.zeros(len(names))
            for j in used_indices:  # a complex step gives the derivative to rounding error
                perturbed = {k: coef[k] + COMPLEX_STEP * 1j * (k == j) for k in used_indices}
                gradient[j] = np.imag(function(perturbed)) * INVERSE_COMPLEX_STEP
            label = ast.unparse(left if is_right_constant else ast.BinOp(left, ast.Sub(), right))
            labels.append(re.sub(r"_b\[(\d+)\]", lambda match: names[int(match[1])], label))
            values.append(function({k: coef[k] for k in used_indices}))
            gradients.append(gradient)
            null_values.append(_compile_function(right, text)({}) if is_right_constant else 0.0)
            if "_b" not in label:
                raise LinferError(f"The hypothesis {text!r} has a part that names no coefficient.")
    if not labels:
        raise LinferError(f"The hypothesis {text!r} is empty. Write, for example, '{names[-1]} = 0'.")
    return Hypotheses(labels, np.array(values, float), np.array(gradients), np.array(null_values, float))


def _compile_function(node: ast.expr, text: str) -> Callable[[dict[int, Any]], Any]:
    """Compile ``node`` to a function of the coefficients by index. ``text`` is for error messages."""
    code = compile(ast.unparse(node), "<hypothesis>", "eval")

    def function(coef: dict[int, Any]) -> Any:
        try:
            with np.errstate(all="ignore"):
                return eval(code, {"__builtins__": {}, **_FUNCTIONS, "_b": coef}) + 0.0
        except (TypeError, NameError, ArithmeticError) as error:
            raise LinferError(f"The hypothesis {text!r} cannot be evaluated: {error}.") from None

    return function


_FUNCTIONS: dict[str, Any] = {
    **{name: ROW_WISE[name] for name in ("exp", "expm1", "log", "log10", "log1p", "sqrt", "sin", "cos", "tanh")},
    "expit": lambda x: 1 / (1 + np.exp(-x)),
}


def _substitute_coefficients(text: str, names: list[str]) -> tuple[str, list[int]]:
    """Replace each coefficient name by ``_b[index]``, and return the text and the indices used.

    The longest matching name is taken, and spaces are ignored.
    """
    compact_text = re.sub(r"[\s`]", "", text)
    candidates = [(key, j) for j, name in enumerate(names) if (key := re.sub(r"[\s`]", "", name)) in compact_text]
    candidates.sort(key=lambda pair: (-len(pair[0]), names[pair[1]] not in text))
    pieces, used_indices, offset = [], [], 0
    while offset < len(compact_text):
        remainder = compact_text[offset:]
        name_match = next(
            ((key, j) for key, j in candidates if re.match(re.escape(key) + r"($|[=<>!≤≥≠,+\-*/^)])", remainder)),
            None,
        )
        token = _NUMBER.match(remainder) or _WORD.match(remainder)
        word = token[0] if token else remainder[0]
        if name_match:
            used_indices.append(name_match[1])
            word = name_match[0]
        elif re.search("[<>!≤≥≠]", word.partition("[")[0]):
            raise LinferError(f"The hypothesis {text!r} must be an equation. Tests are two-sided.")
        elif (
            token
            and token.re is _WORD
            and not (word.removeprefix("np.") in _FUNCTIONS and remainder[len(word) :][:1] == "(")
        ):
            raise LinferError(f"The model has no coefficient {word!r}. {suggest_name(word, names)}")
        pieces.append(f"_b[{name_match[1]}]" if name_match else word.removeprefix("np."))
        offset += len(word)
    return "".join(pieces), sorted(set(used_indices))

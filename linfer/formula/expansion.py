"""Expansion of a formula's operators into terms, with patsy's semantics.

patsy tokenises and parses. Its own evaluator recurses once for each term and has no size limit, so the parse tree is
evaluated here: iteratively, in time linear in the number of terms, and only up to `MAX_TERMS`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import patsy
from patsy.parse_formula import parse_formula

from ..errors import LinferError
from .limits import MAX_TERMS

Factors = tuple[str, ...]
Terms = dict[frozenset[str], Factors]  # in order of first appearance; the order of a term's factors does not matter


@dataclass
class _Operand:
    """The value of a subexpression. ``intercept`` is True if it adds one, False if it removes it, else None."""

    terms: Terms = field(default_factory=dict)
    intercept: bool | None = None


def expand_terms(right_side: str) -> list[Factors]:
    """Return the terms of a formula's right side as tuples of factor source; the intercept is ``()``.

    Raises ``patsy.PatsyError`` for invalid syntax, and `LinferError` if there are more than `MAX_TERMS` terms.
    """
    nodes = [parse_formula("~" + right_side).args[-1]]
    for node in nodes:  # breadth first, so every operand follows its operator
        nodes.extend(node.args[:1] if node.type == "**" else node.args)
    values: dict[int, _Operand] = {}
    for node in reversed(nodes):
        operands = [values.pop(id(child)) for child in node.args if id(child) in values]
        values[id(node)] = _evaluate_node(node, operands)
    result = values[id(nodes[0])]
    return ([] if result.intercept is False else [()]) + list(result.terms.values())


def _evaluate_node(node: Any, operands: list[_Operand]) -> _Operand:
    """Apply the operator of a parse-tree ``node`` to its evaluated ``operands``."""
    if node.type == "PYTHON_EXPR":
        return _Operand(_collect_terms([(patsy.EvalFactor(node.token.extra).code,)]))
    if node.type in ("ZERO", "ONE"):
        return _Operand(intercept=node.type == "ONE")
    if node.type == "NUMBER":
        raise patsy.PatsyError("a number other than 0 or 1 is allowed only after ** or inside a call such as I()")
    if node.type == "~":
        raise patsy.PatsyError("there is more than one ~")
    if node.type in ("+", "-"):
        return _evaluate_sum(node, operands)
    if any(operand.intercept for operand in operands):
        raise patsy.PatsyError(f"the intercept cannot be an operand of {node.type}")
    left = list(operands[0].terms.values())
    if node.type == "**":
        return _Operand(_expand_power(left, node.args[1]))
    right = list(operands[1].terms.values())
    if node.type == "/":
        return _Operand(_collect_terms(chain(left, _multiply_terms([tuple(chain(*left))], right))))
    main_effects = chain(left, right) if node.type == "*" else ()
    return _Operand(_collect_terms(chain(main_effects, _multiply_terms(left, right))))


def _evaluate_sum(node: Any, operands: list[_Operand]) -> _Operand:
    """Evaluate unary or binary ``+`` and ``-``. The left operand is updated in place."""
    is_addition, last_type = node.type == "+", node.args[-1].type
    if len(operands) == 1:
        if not is_addition and last_type not in ("ZERO", "ONE"):
            raise patsy.PatsyError("a leading minus is allowed only before 0 or 1")
        return operands[0] if is_addition else _Operand(intercept=last_type == "ZERO")
    left, right = operands
    if last_type == "ZERO":
        left.intercept = not is_addition
    elif right.intercept:
        left.intercept = is_addition
    for key, factors in right.terms.items():
        if is_addition:
            left.terms.setdefault(key, factors)
        else:
            left.terms.pop(key, None)
    return left


def _expand_power(base: list[Factors], exponent: Any) -> Terms:
    """Return all interactions of up to ``exponent`` of the ``base`` terms."""
    text = exponent.token.extra if exponent.type in ("ONE", "NUMBER") else ""
    if not text.isdecimal() or int(text) < 1:
        raise patsy.PatsyError("** requires a positive integer")
    terms = _collect_terms(base)
    products = base
    for _ in range(min(int(text), len(base)) - 1):
        products = list(_collect_terms(_multiply_terms(base, products)).values())
        terms = _collect_terms(chain(terms.values(), products))
    return terms


def _multiply_terms(left: list[Factors], right: list[Factors]) -> Iterable[Factors]:
    return (first + second for first in left for second in right)


def _collect_terms(candidates: Iterable[Factors]) -> Terms:
    """Remove repeated terms and repeated factors, stopping as soon as the limit is exceeded."""
    terms: Terms = {}
    for factors in candidates:
        if (key := frozenset(factors)) not in terms:
            terms[key] = tuple(dict.fromkeys(factors))
            if len(terms) > MAX_TERMS:
                raise LinferError(
                    f"The formula's interactions expand to more than {MAX_TERMS:,} terms, which is the limit. "
                    "Lower the order of the interactions, as in (a + b + c)**2, or cross fewer variables."
                )
    return terms

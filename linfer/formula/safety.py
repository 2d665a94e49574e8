"""The allow-list that a formula from a file must pass before any of it is evaluated."""

from __future__ import annotations

import ast

from .expressions import Expression
from .source import get_attribute_path, get_quoted_column, is_column_reference
from .syntax import parse_python

_ALLOWED_NODES = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.keyword, ast.Constant),
    *(ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Subscript, ast.Slice),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context),
)
# Side-effect-free column attributes. Methods that accept a function name as a string, such as apply, are excluded.
_ALLOWED_ATTRIBUTES = frozenset(
    """
    abs astype between clip combine_first
    fillna isin isna isnull notna notnull map mask replace round where values to_numpy
    add sub mul div truediv floordiv mod pow eq ne lt le gt ge
    mean median min max sum std var quantile count nunique rank cumsum cumprod cummax cummin shift diff
    dt year quarter month day hour minute second weekday dayofweek day_of_week dayofyear day_of_year days
    day_name month_name total_seconds normalize date
    str lower upper title casefold strip lstrip rstrip len startswith endswith contains slice cat codes
    """.split()
)


def find_disallowed_syntax(expression: Expression) -> str | None:
    """Describe the first construct in ``expression`` that a saved model may not use, or return None."""
    bound_names = {*expression.functions, *expression.constants}

    def visit(node: ast.AST, is_called: bool) -> str | None:
        path = get_attribute_path(node)
        if get_quoted_column(node) is not None:
            return None
        if path is not None and not is_column_reference(path, is_called, expression.columns):
            return None if ".".join(path) in bound_names else f"the name {'.'.join(path)!r}"
        if isinstance(node, ast.Attribute):
            return visit(node.value, False) if node.attr in _ALLOWED_ATTRIBUTES else f"the attribute {node.attr!r}"
        if not isinstance(node, (ast.Name, *_ALLOWED_NODES)):
            return f"a Python {type(node).__name__}"
        violations = (visit(child, child is getattr(node, "func", None)) for child in ast.iter_child_nodes(node))
        return next(filter(None, violations), None)

    return visit(parse_python(expression.code), False)

"""Static analysis of a factor's source, and its compilation to calls of evaluation helpers."""

from __future__ import annotations

import ast
from collections.abc import Container
from functools import lru_cache
from typing import Any, NamedTuple

from ..data.text import normalize_text
from .syntax import parse_python, unescape_name

MODULE_NAMES = ("np", "numpy", "pd", "pandas")
_MISSING_VALUE_HANDLERS = {"fillna", "isna", "notna", "isnull", "notnull", "isnan", "nan_to_num", "combine_first"}


_PARTIAL_OPERATORS = {ast.Div: "truediv", ast.Pow: "pow", ast.Mod: "mod", ast.FloorDiv: "floordiv"}  # can give NaN
_TIME_ARITHMETIC = frozenset({"diff", "sub", "mean", "median", "std"})
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
# Methods and NumPy functions whose value for a row depends on the rows before or after it.
_SEQUENTIAL_FUNCTIONS = frozenset(
    "shift diff pct_change cumsum cumprod cummax cummin cumcount rolling expanding ewm roll gradient".split()
)


class NameUse(NamedTuple):
    """One use of a name in the source. ``path`` is the name followed by any attributes."""

    path: tuple[str, ...]
    is_called: bool
    is_option: bool  # inside a keyword argument


class CompiledExpression(NamedTuple):
    code: Any
    nullable_columns: frozenset[str]  # columns inside a call that handles missing values
    cast_columns: frozenset[str]  # columns inside astype(), where integers must stay integers to format as text
    operand_columns: frozenset[str]  # columns that are direct operands of a comparison or of arithmetic
    column_call_ids: frozenset[str]  # ids of the calls that read a column
    uses_methods: bool
    is_sequential: bool  # whether it calls a lag, a cumulative function or a window
    measures_time: bool  # whether a period column stands for its start date


def get_attribute_path(node: ast.AST) -> tuple[str, ...] | None:
    """Return the components of a dotted name such as ``np.log``, or None for any other node."""
    if isinstance(node, ast.Name):
        return (unescape_name(node.id),)
    head = get_attribute_path(node.value) if isinstance(node, ast.Attribute) else None
    return (*head, node.attr) if head and isinstance(node, ast.Attribute) else None


def get_quoted_column(node: ast.AST) -> str | None:
    """Return the name in patsy's ``Q("name")``, or None for any other node."""
    if isinstance(node, ast.Call) and get_attribute_path(node.func) == ("Q",) and len(node.args) == 1:
        return str(node.args[0].value) if isinstance(node.args[0], ast.Constant) else None
    return None


def _find_local_names(tree: ast.AST) -> set[str]:
    """Return the names bound inside ``tree``, such as lambda arguments and comprehension variables."""
    nodes = list(ast.walk(tree))
    assigned_names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return assigned_names | {node.arg for node in nodes if isinstance(node, ast.arg)}


@lru_cache(maxsize=4096)
def find_name_uses(code: str) -> tuple[NameUse, ...]:
    """Return the uses of non-local names in ``code``."""
    tree = parse_python(code)
    local_names, uses = _find_local_names(tree), []

    def visit(node: ast.AST, is_called: bool, is_option: bool) -> None:
        quoted_name = get_quoted_column(node)
        if path := ((quoted_name,) if quoted_name is not None else get_attribute_path(node)):
            if path[0] not in local_names:
                uses.append(NameUse(path, is_called, is_option))
            return
        for child in ast.iter_child_nodes(node):
            is_keyword = isinstance(node, ast.keyword) and node.arg != "by"
            visit(child, isinstance(node, ast.Call) and child is node.func, is_option or is_keyword)

    visit(tree, False, False)
    return tuple(uses)


def is_column_reference(path: tuple[str, ...], is_called: bool, columns: Container[str]) -> bool:
    """Return whether ``path`` starts with a column. A called bare name or a module prefix is not a column."""
    if len(path) == 1:
        return not is_called and path[0] in columns
    return path[0] in columns and path[0] not in MODULE_NAMES


@lru_cache(maxsize=4096)
def compile_expression(code: str, columns: tuple[str, ...]) -> CompiledExpression:
    """Rewrite and compile ``code``, and record how it uses ``columns``."""
    tree = parse_python(code)
    measures_time = _measures_time(tree)
    rewriter = _ExpressionRewriter(columns, _find_local_names(tree))
    body = ast.fix_missing_locations(ast.Expression(rewriter.visit(tree)))
    return CompiledExpression(
        compile(body, "<formula>", "eval"),
        frozenset(rewriter.nullable_columns),
        frozenset(rewriter.cast_columns),
        frozenset(rewriter.operand_columns),
        frozenset(rewriter.column_call_ids),
        rewriter.uses_methods,
        rewriter.is_sequential,
        measures_time,
    )


def _make_helper_call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


def _make_subscript(mapping: str, key: str) -> ast.Subscript:
    return ast.Subscript(ast.Name(mapping, ast.Load()), ast.Constant(key), ast.Load())


class _ExpressionRewriter(ast.NodeTransformer):
    """Routes names, calls and arithmetic through the helpers of `Expression._evaluate_code`."""

    def __init__(self, columns: tuple[str, ...], local_names: set[str]) -> None:
        self.columns, self.local_names = columns, local_names
        self.nullable_columns: set[str] = set()
        self.cast_columns: set[str] = set()
        self.operand_columns: set[str] = set()
        self.column_call_ids: set[str] = set()
        self.uses_methods, self.is_sequential = bool(local_names), False
        self._call_count = self._column_read_count = 0
        self._missing_handler_depth = self._categorical_depth = self._nested_scope_depth = self._cast_depth = 0

    def _rewrite_column(self, name: str) -> ast.expr:
        self._column_read_count += 1
        if self._missing_handler_depth:
            self.nullable_columns.add(name)
        if self._cast_depth:
            self.cast_columns.add(name)
        return _make_helper_call("_values", ast.Constant(name))

    def _rewrite_name(self, node: ast.expr, is_called: bool = False) -> Any:
        path = get_attribute_path(node)
        if path is not None and path[0] not in self.local_names:
            if not is_column_reference(path, is_called, self.columns):
                return _make_subscript("_named", ".".join(path))
            if len(path) == 1:
                return self._rewrite_column(path[0])
        self.uses_methods = True
        return self.generic_visit(node)

    visit_Name = visit_Attribute = visit_Subscript = _rewrite_name

    def _visit_nested_scope(self, node: ast.expr) -> Any:
        """Visit a lambda or comprehension. Calls inside it run many times, so they get no fitted state."""
        self._nested_scope_depth += 1
        self.generic_visit(node)
        self._nested_scope_depth -= 1
        return node

    visit_Lambda = visit_ListComp = visit_GeneratorExp = _visit_nested_scope

    def visit_Call(self, node: ast.Call) -> Any:
        if (quoted := get_quoted_column(node)) is not None:
            return self._rewrite_column(quoted)
        self._call_count += 1
        call_id, previous_read_count = str(self._call_count), self._column_read_count
        name = getattr(node.func, "attr", getattr(node.func, "id", None))
        handles_missing, is_categorical = name in _MISSING_VALUE_HANDLERS, name == "C"
        self._missing_handler_depth += handles_missing
        self._categorical_depth += is_categorical
        is_cast = name == "astype" and isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Name)
        self._cast_depth += is_cast
        first_argument = get_attribute_path(node.args[0]) if is_categorical and node.args else None
        function = (
            self._rewrite_name(node.func, is_called=True) if get_attribute_path(node.func) else self.visit(node.func)
        )
        args = [self.visit(arg) for arg in node.args]
        if first_argument is not None and len(first_argument) == 1 and first_argument[0] in self.columns:
            args[0] = _make_subscript("_columns", first_argument[0])  # skips the conversion to pandas
        keywords = [self.visit(keyword) for keyword in node.keywords]
        self._missing_handler_depth -= handles_missing
        self._categorical_depth -= is_categorical
        self._cast_depth -= is_cast
        if self._nested_scope_depth:
            return ast.Call(function, args, keywords)
        if self._column_read_count > previous_read_count:
            self.column_call_ids.add(call_id)
            self.is_sequential |= name in _SEQUENTIAL_FUNCTIONS and isinstance(node.func, ast.Attribute)
            self.is_sequential |= name == "lag" and any(option.arg == "time" for option in node.keywords)
        return ast.Call(ast.Name("_call", ast.Load()), [ast.Constant(call_id), function, *args], keywords)

    def _record_operands(self, *nodes: ast.expr) -> None:
        paths = [get_attribute_path(node) for node in nodes]
        if not self._categorical_depth:
            self.operand_columns.update(
                path[0] for path in paths if path and len(path) == 1 and path[0] in self.columns
            )

    def visit_Compare(self, node: ast.Compare) -> Any:
        self._record_operands(node.left, *node.comparators)
        self.generic_visit(node)
        if len(node.ops) > 1 or type(node.ops[0]) not in _COMPARISONS:
            return node
        return _make_helper_call(
            "_compare", ast.Constant(_COMPARISONS[type(node.ops[0])]), node.left, node.comparators[0]
        )

    def visit_Constant(self, node: ast.Constant) -> Any:
        return ast.Constant(normalize_text(node.value))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self._record_operands(node.left, node.right)
        self.generic_visit(node)
        self.uses_methods |= isinstance(node.op, ast.MatMult)
        if not isinstance(node.op, ast.BitAnd | ast.BitOr):
            converter_name = "_addend" if isinstance(node.op, ast.Add | ast.Sub | ast.Mod | ast.FloorDiv) else "_number"
            node.left, node.right = (
                _make_helper_call(converter_name, node.left),
                _make_helper_call(converter_name, node.right),
            )
        if operation := _PARTIAL_OPERATORS.get(type(node.op)):
            return _make_helper_call("_partial_operator", ast.Constant(operation), node.left, node.right)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.USub):
            node.operand = _make_helper_call("_addend", node.operand)
        return node


def _measures_time(tree: ast.expr) -> bool:
    """Return whether ``tree`` subtracts or averages, for which a period is its start date, and reads no calendar."""
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    if any(node.attr == "dt" and isinstance(node.value, ast.Name) for node in attributes):
        return False
    return any(isinstance(node, ast.Sub) for node in nodes) or any(node.attr in _TIME_ARITHMETIC for node in attributes)

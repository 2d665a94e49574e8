"""Nonlinear formulas, whose right side is an expression in columns and parameters.

Maximal parameter-free subexpressions become ordinary factors, which are fitted and evaluated once.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..data.frames import Frame
from ..data.model_frame import ModelFrame
from ..errors import LinferError, format_count, format_list, suggest_name
from ..linalg.blocks import CODE_DTYPE, Columns
from ..linalg.dual import Dual
from ..linalg.nonlinear_design import NonlinearDesign
from ..runtime import Array
from .binding import Scope, bind_expression
from .builder import Formula, find_scope_columns
from .expressions import Expression
from .factors import build_factor
from .functions import CONSTANTS, ROW_WISE, as_numbers
from .missing_values import apply_operator
from .source import compile_expression, find_name_uses, is_column_reference
from .spec import FormulaSpec, Term
from .syntax import format_code, parse_formula, parse_python, unescape_name

TRIAL_ROWS = 50  # maximum number of strided rows on which the model is validated
SINGLE_ROW_TRIALS = 7  # rows that are evaluated one at a time
START_PERTURBATION = 1e-3  # relative change of the start values; absolute for a start of zero
# Tolerances of the row-wise check; vectorised and scalar code paths round differently.
RELATIVE_TOLERANCE = 1e-9
SCALED_ABSOLUTE_TOLERANCE = 1e-12  # multiplied by the largest absolute value


@dataclass(eq=False)
class Equation:
    """An expression in ``_v0, _v1, ...`` for the ``variables``, and ``_p0, _p1, ...`` for the ``parameters``.

    ``linear`` marks a set of parameters in which the expression is jointly linear.
    """

    expression: Expression
    variables: list[str]
    parameters: list[str]
    linear: list[bool]

    def __call__(self, columns: Columns, parameters: Sequence[Any]) -> Any:
        def read_values(name: str) -> Any:
            if name[1] == "p":
                return parameters[int(name[2:])]
            column = columns[self.variables[int(name[2:])]]
            return column.astype(bool if column.dtype == CODE_DTYPE else float, copy=False)

        expression = self.expression
        namespace = {
            "__builtins__": {},
            "_values": read_values,
            "_named": expression.build_namespace(),
            "_partial_operator": apply_operator,
            "_number": as_numbers,
            "_addend": as_numbers,
            "_compare": apply_operator,
        }
        namespace["_call"] = lambda call_id, function, /, *args, **kwargs: function(*args, **kwargs)
        return eval(compile_expression(expression.code, expression.columns).code, namespace)


@dataclass(eq=False)
class NonlinearSpec(FormulaSpec):
    """The specification of a nonlinear model: one term per parameter, each of which reads every variable."""

    def is_main_effect_only(self, term: Term, name: str) -> bool:
        return False

    def get_coded_levels(self, name: str) -> list[Any] | None:
        return None


@dataclass(eq=False)
class NonlinearFormula(Formula):
    """A nonlinear formula with resolved names, and its design at the start values."""

    nonlinear_design: NonlinearDesign

    @staticmethod
    def from_equation(
        text: str, data: Any, variables: Mapping[str, Any], reserved: list[str], start: dict[str, float], bounds: Array
    ) -> NonlinearFormula:
        """Resolve each name in ``text`` to a column, a parameter, a function, or a constant such as ``pi``."""
        left, tilde, right = text.partition("~")
        if not tilde or not right.strip():
            raise LinferError(f"The formula {text!r} needs two sides, as in 'y ~ a * exp(b * x)'.")
        parse_python("q".join(right.split("`")[::2]))  # its syntax error is clearer than patsy's
        wrapped_formula = f"{left}~ 0 + I({right})"
        data_variables = (
            {name: value for name, value in variables.items() if name not in start} if data is None else variables
        )
        frame = Frame(
            find_scope_columns(parse_formula(wrapped_formula, ()), data_variables, reserved) if data is None else data
        )
        parsed, scope = parse_formula(wrapped_formula, frame), Scope(frame, variables)
        frame.infer_index([use.path[0] for code in parsed.responses for use in find_name_uses(code)])
        _check_names(parsed.terms[0][0], frame, list(start), variables)
        columns = frozenset(use.path[0] for use in find_name_uses(parsed.terms[0][0]) if use.path[0] in frame)
        code, subexpressions, linear_mask = _split_equation(parsed.terms[0][0], tuple(start), columns)
        factors = {
            source: replace(bind_expression(source, scope), allows_infinite=not source.isidentifier())
            for source in subexpressions
        }
        placeholders = [f"_v{i}" for i in range(len(factors))] + [f"_p{j}" for j in range(len(start))]
        expression = bind_expression(code, Scope(Frame(dict.fromkeys(placeholders, 0.0)), variables))
        equation = Equation(expression, [factor.name for factor in factors.values()], list(start), list(linear_mask))
        design = NonlinearDesign(
            (), function=equation, params=np.array(list(start.values())), lower_bounds=bounds[0], upper_bounds=bounds[1]
        )
        return NonlinearFormula(
            text, frame, parsed, [bind_expression(code, scope) for code in parsed.responses], factors, {}, [], design
        )

    def build_spec(
        self, model_frame: ModelFrame, response: Any, sources: dict[str, str | None]
    ) -> tuple[FormulaSpec, dict[str, Any]]:
        freq_weights = model_frame.get_option("freq_weights")
        fitted_factors = [
            build_factor(expression, model_frame.columns, model_frame.size, freq_weights)
            for expression in self.factors.values()
        ]
        for factor, _, _ in fitted_factors:
            if factor.width or factor.levels not in (None, [False, True]):
                example = f"a + b * ({factor.name} == {factor.levels[-1]!r})" if factor.levels else "a * x + b * x**2"
                raise LinferError(
                    f"{factor.name!r} is not one numeric column. Give each level or column a parameter, "
                    f"as in {example}."
                )
        evaluated = {factor.name: values for factor, values, _ in fitted_factors}
        names = self.nonlinear_design.function.parameters
        terms = [Term(name, tuple(evaluated), j, j + 1, j) for j, name in enumerate(names)]
        design = _validate_design(self.nonlinear_design, evaluated, model_frame)
        factors = {factor.name: factor for factor, _, _ in fitted_factors}
        return NonlinearSpec(
            " ".join(self.text.split()),
            names,
            terms,
            design,
            response,
            sources,
            {},
            factors,
            [],
            self.infer_column_types(model_frame),
        ), evaluated


def _check_names(code: str, frame: Frame, parameters: list[str], variables: Mapping[str, Any]) -> None:
    """Raise `LinferError` for ambiguous or unknown names in ``code``, and for unused ``parameters``.

    A number in the caller's scope is not accepted as a constant, since it may be a parameter omitted from ``start``.
    """
    if conflicting_names := [name for name in parameters if name in frame]:
        raise LinferError(
            f"{format_list(conflicting_names)} is both a parameter in start= and a column of the data. "
            "Rename the parameter."
        )
    used_names = [path[0] for path, is_called, _ in find_name_uses(code) if len(path) == 1 and not is_called]
    for path, is_called, is_option in find_name_uses(code):
        name = path[0]
        if len(path) == 1 and not (
            is_called
            or is_option
            or name in frame
            or name in (*parameters, *CONSTANTS)
            or callable(variables.get(name))
        ):
            raise LinferError(
                f"{name!r} is not a column, and has no value in start=. If it is a parameter, add it there; if it is "
                f"a constant, write its value in the formula. {suggest_name(name, [*frame, *parameters])}"
            )
    if unused_parameters := [name for name in parameters if name not in used_names]:
        raise LinferError(
            f"start= has {format_list(unused_parameters)}, which {format_code(code[2:-1])!r} does not use. Remove it."
        )


@lru_cache(maxsize=256)
def _split_equation(
    code: str, parameters: tuple[str, ...], columns: frozenset[str]
) -> tuple[str, tuple[str, ...], list[bool]]:
    """Split ``I(...)`` into source with placeholders, the subexpressions replaced, and the linear-parameter mask."""
    splitter = _EquationSplitter(parameters, columns)
    tree = splitter.visit(parse_python(code).args[0])  # type: ignore[attr-defined]
    return ast.unparse(tree), tuple(splitter.subexpressions), _find_linear_parameters(tree, len(parameters))


class _EquationSplitter(ast.NodeTransformer):
    """Substitutes placeholders for parameters, and for maximal parameter-free ``subexpressions`` that read columns."""

    def __init__(self, parameters: tuple[str, ...], columns: frozenset[str]) -> None:
        self.parameters, self.columns, self.subexpressions = parameters, columns, dict[str, int]()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name) and unescape_name(node.id) in self.parameters:
            return ast.Name(f"_p{self.parameters.index(unescape_name(node.id))}")
        if isinstance(node, ast.expr):
            name_uses = find_name_uses(code := ast.unparse(node))
            if not any(use.path[0] in self.parameters and not use.is_called for use in name_uses):
                if not any(is_column_reference(use.path, use.is_called, self.columns) for use in name_uses):
                    return node
                source = code if code.isidentifier() else f"I({code})"
                index = self.subexpressions.setdefault(source, len(self.subexpressions))
                return ast.Name(f"_v{index}")
        if isinstance(node, ast.Call):
            node.args, node.keywords = (
                [self.visit(arg) for arg in node.args],
                [self.visit(keyword) for keyword in node.keywords],
            )
            return node
        return self.generic_visit(node)


def _find_linear_parameters(tree: ast.expr, parameter_count: int) -> list[bool]:
    """Return a mask of parameters, selected greedily in order, in which ``tree`` is jointly linear."""

    def compute_degree(node: ast.AST, linear_names: set[str]) -> int:
        """Return the degree of ``node`` in ``linear_names``. A result of 2 or more means nonlinear."""
        if isinstance(node, ast.Name):
            return int(node.id in linear_names)
        degrees = [compute_degree(child, linear_names) for child in ast.iter_child_nodes(node)]
        operator = getattr(node, "op", None)
        if isinstance(operator, ast.Add | ast.Sub | ast.USub):
            return max(degrees)
        return (
            sum(degrees)
            if isinstance(operator, ast.Mult) or (isinstance(operator, ast.Div) and not degrees[-1])
            else 2 * any(degrees)
        )

    linear_names: set[str] = set()
    for name in (f"_p{j}" for j in range(parameter_count)):
        linear_names |= {name} if compute_degree(tree, linear_names | {name}) == 1 else set()
    return [f"_p{j}" in linear_names for j in range(parameter_count)]


def _validate_design(design: NonlinearDesign, evaluated: Columns, model_frame: ModelFrame) -> NonlinearDesign:
    """Check on a subset of rows that the model is real-valued and row-wise. Return it with ``has_autodiff`` set."""
    indices = np.arange(model_frame.size)[:: model_frame.size // TRIAL_ROWS + 1]
    if not _is_elementwise(design.function.expression):
        extreme_indices = [index for values in evaluated.values() for index in (values.argmin(), values.argmax())]
        indices = np.union1d(indices, extreme_indices).astype(int)
    subset = {key: values[indices] for key, values in evaluated.items()}
    try:
        is_complex = np.iscomplexobj(design.function(subset, design.params))
        is_row_wise = is_complex or _is_row_wise(design, subset, len(indices))
    except Exception as error:
        raise LinferError(
            f"The model cannot be evaluated on {format_count(len(indices), 'row')} at the start= values: "
            f"{str(error).rstrip('.')}. It must take arrays and return one number for each row; "
            "for a conditional write where(condition, a, b)."
        ) from error
    if is_complex:
        raise LinferError("The model returns complex values. Return real values, such as abs(z) or real(z).")
    if not is_row_wise:
        raise LinferError(
            "The model's value for a row depends on the other rows, as with t / t.max() or cumsum(). "
            "Compute that part as a column, or write its value as a constant."
        )
    try:
        has_autodiff = isinstance(
            design.function(subset, [Dual(value, {j: 1.0}) for j, value in enumerate(design.params)]), Dual
        )
    except Exception:  # a user-defined function may raise any exception on a Dual
        has_autodiff = False
    return replace(design, has_autodiff=has_autodiff)


def _is_row_wise(design: NonlinearDesign, columns: Columns, row_count: int) -> bool:
    """Return whether rows evaluated one at a time get the same values as when all of ``columns`` are evaluated.

    A perturbed parameter vector is tested too, since a start such as an exponent of zero can hide the dependence.
    """

    def evaluate(indices: Array, params: Array) -> Array:
        return design.build_matrix(
            {key: values[indices] for key, values in columns.items()}, len(indices)
        ).compute_predictor(params)

    if _is_elementwise(design.function.expression):
        evaluate(np.arange(row_count), design.params)
        return True
    perturbed = np.clip(
        design.params * (1 + START_PERTURBATION) + START_PERTURBATION * (design.params == 0),
        design.lower_bounds,
        design.upper_bounds,
    )
    trial_indices = np.unique(np.linspace(0, row_count - 1, SINGLE_ROW_TRIALS).astype(int))
    for params in (design.params, perturbed):
        batch_values = evaluate(np.arange(row_count), params)[trial_indices]
        single_row_values = np.concatenate([evaluate(index, params) for index in trial_indices[:, None]])
        absolute_tolerance = SCALED_ABSOLUTE_TOLERANCE * np.nanmax(np.abs(batch_values), initial=0)
        if not np.allclose(single_row_values, batch_values, RELATIVE_TOLERANCE, absolute_tolerance, equal_nan=True):
            return False
    return True


def _is_elementwise(expression: Expression) -> bool:
    """Return whether the expression is only arithmetic and ufuncs."""
    functions = [function.resolve() for function in expression.functions.values()]
    uses_methods = compile_expression(expression.code, expression.columns).uses_methods
    return not uses_methods and all(isinstance(f, np.ufunc) or f in (np.where, ROW_WISE["log"]) for f in functions)

"""Construction of a specification and its design inputs from a formula and a frame."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import pandas as pd

from ..data.columns import Column
from ..data.frames import Frame
from ..data.model_frame import ModelFrame
from ..data.rows import OFFSET
from ..data.text import check_level_count
from ..errors import LinferError
from ..linalg.stacked import format_offset_key
from ..objective.distributions.base import MAIN_PART
from ..runtime import Array, parallel_map
from .binding import Scope, bind_expression
from .design_builder import build_design
from .expressions import Expression
from .factors import Factor, build_factor
from .limits import check_factor_sizes
from .offset_links import find_offset_links
from .random_terms import FittedFactor, build_group_factor, build_groupings, convert_random_smooth
from .response import ResponseOptions, build_response
from .smooth_builder import build_smooth_term
from .smooth_calls import SmoothCall, bind_smooth, relate_smooths
from .source import find_name_uses
from .spec import ColumnType, FormulaSpec, find_computed_columns, list_required_columns, sum_offsets
from .syntax import SMOOTH_FUNCTIONS, ParsedFormula, RandomTerm, Terms, get_called_name, parse_formula

MAX_TABLE_LEVELS = 30  # a table of counts or weighted means may have one row for each of this many text levels
PARALLEL_SMOOTH_ROWS = 50_000  # above this many rows, smooth terms are built in parallel


class FormulaPart(NamedTuple):
    """The right side of a further formula, which describes another linear predictor."""

    terms: Terms
    random_terms: tuple[RandomTerm, ...]


@dataclass(eq=False)
class Formula:
    """A formula with resolved names, and the frame that it reads."""

    text: str
    frame: Frame
    parsed: ParsedFormula
    responses: list[Expression]
    factors: dict[str, Expression]
    smooths: dict[str, SmoothCall]
    offsets: list[Expression]
    _: KW_ONLY
    effect_factors: dict[str, Expression] = field(default_factory=dict)  # those to the left of a bar
    group_factors: dict[str, Expression] = field(default_factory=dict)  # those to the right of one
    parts: dict[str, FormulaPart] = field(default_factory=dict)  # in the order of the linear predictors
    row_inputs: dict[str, list[Expression]] = field(default_factory=dict)  # each is summed into a column, by its key
    title_suffix: str = ""  # describes the parts
    has_categorical_response: bool = False  # whether the response is treated as categorical
    absorbs_large_factors: bool = False  # whether `build_spec` may raise `LargeFactorsError`
    row_count: int | None = None  # total row count, if the specification is built from representative rows
    observation_count: float | None = None  # the same total, weighted by freq_weights

    @staticmethod
    def from_string(text: str, data: Any, variables: Mapping[str, Any], reserved: list[str]) -> Formula:
        """Resolve the formula ``text`` against ``data``, or against the caller's ``variables`` if ``data`` is None."""
        data = find_scope_columns(parse_formula(text, ()), variables, reserved) if (is_scope := data is None) else data
        frame = data if isinstance(data, Frame) else Frame(data)
        parsed, scope = parse_formula(text, frame, reserved + frame.stored_index_names), Scope(frame, variables)
        frame.infer_index([use.path[0] for code in parsed.responses for use in find_name_uses(code)])
        for name in parsed.removed:
            if name not in frame and not is_scope:
                raise frame.make_missing_column_error(name)
        codes = dict.fromkeys(code for term in parsed.terms + parsed.instrument_terms for code in term)
        effect_codes = dict.fromkeys(
            code for term in parsed.grouped_terms for effect in term.effects for code in effect
        )
        group_codes = dict.fromkeys(code for term in parsed.grouped_terms for code in term.groups)
        if repeated_codes := [code for code in parsed.responses if code in codes | effect_codes | group_codes]:
            name = bind_expression(repeated_codes[0], scope).name
            raise LinferError(f"{name!r} is on both sides of {text!r}. Remove it from the right side.")
        smooth_codes = {code for code in codes if get_called_name(code) in SMOOTH_FUNCTIONS}
        return Formula(
            text,
            frame,
            parsed,
            [bind_expression(code, scope) for code in parsed.responses],
            {code: bind_expression(code, scope) for code in codes if code not in smooth_codes},
            relate_smooths({code: bind_smooth(code, scope) for code in codes if code in smooth_codes}, parsed.terms),
            [bind_expression(code, scope) for code in parsed.offsets],
            effect_factors={code: bind_expression(code, scope) for code in effect_codes},
            group_factors={code: bind_expression(code, scope) for code in group_codes},
        )

    def with_part(self, name: str, other: Formula) -> Formula:
        """Return the formula with the right side of ``other`` as its next part, which is called ``name``."""
        for code, call in other.smooths.items():
            if any(call.name == known.name and code != known_code for known_code, known in self.smooths.items()):
                raise LinferError(f"{call.name} has different options in two formulas. Give it the same in both.")
        offset_key = format_offset_key(len(self.parts) + 1)
        return replace(
            self,
            parts=self.parts | {name: FormulaPart(other.parsed.terms, other.parsed.random_terms)},
            factors=other.factors | self.factors,
            smooths=other.smooths | self.smooths,
            effect_factors=other.effect_factors | self.effect_factors,
            group_factors=other.group_factors | self.group_factors,
            row_inputs=self.row_inputs | ({offset_key: other.offsets} if other.offsets else {}),
        )

    def with_random_smooths(self) -> Formula:
        """Return the formula with each ``s(..., bs="re")`` whose variance is estimated rewritten as a random term."""
        calls = {
            code: call for code, call in self.smooths.items() if call.basis_names == ["re"] and not (call.df or call.sp)
        }
        if not calls:
            return self
        terms = [convert_random_smooth(call, self.frame) for call in calls.values()]
        expressions = {expression.code: expression for call in calls.values() for expression in call.expressions}
        parsed = self.parsed._replace(
            terms=tuple(term for term in self.parsed.terms if calls.keys().isdisjoint(term)),
            random_terms=(*self.parsed.random_terms, *terms),
        )
        effect_factors = {code: expressions[code] for term in terms for effect in term.effects for code in effect}
        return replace(
            self,
            parsed=parsed,
            smooths={code: call for code, call in self.smooths.items() if code not in calls},
            effect_factors=self.effect_factors | effect_factors,
            group_factors=self.group_factors | {code: expressions[code] for term in terms for code in term.groups},
        )

    def with_absorbed_factors(self, codes: Sequence[str]) -> Formula:
        """Return the formula in which the main effects of the factors ``codes`` are absorbed, and not columns."""
        expressions = {code: self.factors[code] for code in codes}
        absorbed = [RandomTerm(expression.name, ((),), (code,), False) for code, expression in expressions.items()]
        parsed = self.parsed._replace(
            terms=tuple(term for term in self.parsed.terms if expressions.keys().isdisjoint(term)),
            absorbed_terms=(*absorbed, *self.parsed.absorbed_terms),
        )
        factors = {code: expression for code, expression in self.factors.items() if code not in expressions}
        return replace(
            self,
            parsed=parsed,
            factors=factors,
            group_factors=self.group_factors | expressions,
            absorbs_large_factors=False,
        )

    @property
    def expressions(self) -> list[Expression]:
        smooth_expressions = [expression for call in self.smooths.values() for expression in call.expressions]
        random_expressions = [*self.effect_factors.values(), *self.group_factors.values()]
        offsets = [*self.offsets, *(expression for inputs in self.row_inputs.values() for expression in inputs)]
        return [*self.responses, *self.factors.values(), *offsets, *smooth_expressions, *random_expressions]

    def map_expressions(self, function: Callable[[Expression], Expression]) -> Formula:
        """Return the formula with ``function`` applied to each of its expressions."""
        calls = {
            code: replace(call, arguments=list(map(function, call.arguments)), by=call.by and function(call.by))
            for code, call in self.smooths.items()
        }
        return replace(
            self,
            responses=list(map(function, self.responses)),
            factors={code: function(expression) for code, expression in self.factors.items()},
            offsets=list(map(function, self.offsets)),
            row_inputs={key: list(map(function, inputs)) for key, inputs in self.row_inputs.items()},
            smooths=calls,
            effect_factors={code: function(expression) for code, expression in self.effect_factors.items()},
            group_factors={code: function(expression) for code, expression in self.group_factors.items()},
        )

    def with_basis_dimensions(self, dimensions: dict[str, list[int]]) -> Formula:
        """Return the formula with the basis ``dimensions`` given by smooth name."""
        return replace(
            self,
            smooths={
                code: replace(call, basis_dimension=dimensions.get(call.name, call.basis_dimension))
                for code, call in self.smooths.items()
            },
        )

    def with_selection(self) -> Formula:
        """Return the formula in which the linear part of each smooth is penalised too."""
        calls = {code: call for code, call in self.smooths.items() if call.is_selectable}
        if not calls:
            raise LinferError("select=True requires a spline without df= or sp=, but the formula has none.")
        return replace(self, smooths=self.smooths | {code: replace(call, select=True) for code, call in calls.items()})

    def read_columns(self, option_names: Sequence[str] = ()) -> tuple[Formula, dict[str, Column], list[str]]:
        """Read the data, and evaluate the terms that depend on other rows before any row is dropped.

        ``option_names`` are further columns to prefetch, because they will be read next.

        Returns
        -------
        formula : Formula
            The formula with its row-dependent terms marked.
        columns : dict of str to Column
            The data columns and the values of those terms.
        required : list of str
            The keys of the columns in which a missing value drops the row.
        """
        self.frame.prefetch([*list_required_columns(self.expressions), *option_names])
        columns, row_count = self.frame.read_columns(list_required_columns(self.expressions)), len(self.frame.index)
        value_keys = []

        def classify(expression: Expression) -> Expression:
            expression = expression.classify(columns, row_count)
            if expression.reads_other_rows:
                expression, columns[expression.value_key] = expression.evaluate_all_rows(columns, row_count)
                value_keys.append(expression.value_key)
            return expression

        formula = self if all(e.is_column for e in self.expressions) else self.map_expressions(classify)
        return formula, columns, list_required_columns(formula.expressions, required=True) + value_keys

    def build_response(self, model_frame: ModelFrame, response_options: ResponseOptions) -> Any:
        return build_response(
            self.responses, self.parsed.is_paired, response_options, model_frame.columns, model_frame.size
        )

    def build_spec(
        self, model_frame: ModelFrame, response: Any, sources: dict[str, str | None]
    ) -> tuple[FormulaSpec, dict[str, Any]]:
        """Fit the factors, smooths and offsets on ``model_frame``. Return the specification and its design inputs."""
        freq_weights = model_frame.get_option("freq_weights")
        training_data = (model_frame.columns, model_frame.size, freq_weights)
        fitted_factors = {code: build_factor(expression, *training_data) for code, expression in self.factors.items()}
        calls = list(self.smooths.values())
        map_function = parallel_map if model_frame.size > PARALLEL_SMOOTH_ROWS and calls else map
        smooths = dict(
            zip(self.smooths, map_function(lambda call: build_smooth_term(call, *training_data), calls), strict=True)
        )
        by_factors = [term.by for term, _, _ in smooths.values() if term.by is not None and not term.shares_smoothness]
        observation_count = self.observation_count or (model_frame.size if freq_weights is None else freq_weights.sum())
        is_aggregated = response.is_paired or "weights" in sources
        for factor in [*(factor for factor, _, _ in fitted_factors.values()), *by_factors]:
            is_count_table = is_aggregated and len(factor.levels or ()) <= MAX_TABLE_LEVELS
            if factor.is_undeclared_text and not is_count_table:
                check_level_count(factor.name, factor.levels or [], observation_count)
        if self.absorbs_large_factors:
            check_factor_sizes(self._count_main_effect_levels(fitted_factors), bool(self.parsed.absorbed_terms))
        evaluated: dict[str, Any] = {factor.name: values for factor, values, _ in fitted_factors.values()}
        for _, _, smooth_inputs in smooths.values():
            evaluated.update(smooth_inputs)
        offsets = [_fit_offset(expression, *training_data) for expression in self.offsets]
        if offsets:
            evaluated[OFFSET] = sum_offsets([values for _, values in offsets])
        title, row_count = " ".join(self.text.split()) + self.title_suffix, self.row_count or model_frame.size

        def build_stage(formula_terms: Terms) -> FormulaSpec:
            codes = {code for term in formula_terms for code in term}
            factors = {code: fitted for code, fitted in fitted_factors.items() if code in codes}
            return FormulaSpec(
                title,
                *build_design(formula_terms, factors, smooths, row_count, bool(self.parsed.absorbed_terms)),
                response,
                sources,
                {term.name: term for code, (term, _, _) in smooths.items() if code in codes},
                {factor.name: factor for factor, _, _ in factors.values()},
                [factor for factor, _ in offsets],
                self.infer_column_types(model_frame),
            )

        spec = build_stage(self.parsed.terms)
        effects = {
            code: fitted_factors.get(code) or build_factor(expression, *training_data)
            for code, expression in self.effect_factors.items()
        }
        groups = {
            code: build_group_factor(expression, *training_data) for code, expression in self.group_factors.items()
        }
        if self.parsed.grouped_terms:
            groupings, group_inputs = build_groupings(self.parsed.grouped_terms, effects, groups)
            spec.groupings, spec.absorbed = ((), groupings) if self.parsed.absorbed_terms else (groupings, ())
            evaluated.update(group_inputs)
        if response.is_joint or self.parts:
            spec.parts = {MAIN_PART: replace(spec, groupings=())}
            spec.parts |= {name: replace(build_stage(part.terms), offsets=[]) for name, part in self.parts.items()}
            spec.factors = {factor.name: factor for factor, _, _ in fitted_factors.values()}
            spec.smooths = {term.name: term for term, _, _ in smooths.values()}
        for index, (name, part) in enumerate(self.parts.items(), 1):
            groupings, group_inputs = build_groupings(part.random_terms, effects, groups, f"{name}:", index)
            spec.groupings = [*spec.groupings, *groupings]
            evaluated.update(group_inputs)
        for key, expressions in self.row_inputs.items():
            inputs = [_fit_offset(expression, *training_data) for expression in expressions]
            spec.row_inputs[key], evaluated[key] = [factor for factor, _ in inputs], sum_offsets([v for _, v in inputs])
        if self.parsed.instrument_terms:
            exogenous = tuple(term for term in self.parsed.terms if term not in self.parsed.endogenous_terms)
            spec.first_stage = replace(
                build_stage(exogenous + self.parsed.instrument_terms), absorbed=spec.absorbed, offsets=[]
            )
        if None in sources.values():
            spec.inferred_offset_links = find_offset_links(model_frame, sources, spec.variables)
        return spec, evaluated

    def _count_main_effect_levels(self, fitted_factors: dict[str, FittedFactor]) -> dict[str, int]:
        """Return the level count of each factor with default contrasts that is an exogenous term, and in no other."""
        parsed = self.parsed
        other_codes = {code for term in parsed.terms if len(term) > 1 for code in term}
        other_codes.update(*parsed.endogenous_terms, *parsed.instrument_terms)
        return {
            code: len(factor.levels)
            for code, (factor, _, contrast) in fitted_factors.items()
            if factor.levels and contrast is None and code not in other_codes
        }

    def infer_column_types(self, model_frame: ModelFrame) -> dict[str, ColumnType]:
        computed = find_computed_columns(self.expressions)
        return {
            name: ColumnType.from_column(column, name in computed)
            for name, column in model_frame.columns.items()
            if name in self.frame
        }


def find_scope_columns(parsed: ParsedFormula, variables: Mapping[str, Any], reserved: list[str]) -> dict[str, Any]:
    """Return the caller's variables that act as columns: vectors as long as the response, and bare names."""
    columns: dict[str, Any] = {name: variables[name] for name in reserved if name in variables}
    length = None
    for code in parsed.codes:
        for path, is_called, _ in find_name_uses(code):
            value: Any = variables.get(path[0])
            is_vector = pd.api.types.is_list_like(value) and hasattr(value, "__len__") and not hasattr(value, "columns")
            if is_vector and not (is_called and len(path) == 1) and not isinstance(value, dict):
                length = len(value) if length is None else length
                if len(value) == length or code.isidentifier():
                    columns[path[0]] = value
    return columns


def _fit_offset(
    expression: Expression, columns: Mapping[str, Column], row_count: int, freq_weights: Array | None
) -> tuple[Factor, Array]:
    expression, value = expression.fit_transforms(columns, row_count, freq_weights)
    if not isinstance(value, Column) or value.values.ndim > 1:
        raise LinferError(f"{expression.name!r} must be one numeric column.")
    return Factor(expression), value.as_numeric(expression.name)

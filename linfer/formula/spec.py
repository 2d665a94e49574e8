"""Model specifications: the serialisable state that maps data to a design matrix."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.columns import CONTINUOUS_KINDS, Column, as_numeric_column
from ..data.frames import Frame
from ..data.model_frame import ModelFrame, select_complete_rows
from ..data.rows import OFFSET, TRIALS, WEIGHTS, Dataset
from ..errors import LinferError, suggest_name
from ..linalg.blocks import Block, BlockInput
from ..linalg.design import Design
from ..runtime import Array, check_memory
from .expressions import Expression
from .factors import Factor
from .groupings import Grouping
from .offset_links import OffsetLink
from .response import Response
from .smooth_terms import SmoothTerm


@dataclass
class Term:
    """A model term: design columns ``start:stop``, and its index ``order`` in the formula as written."""

    name: str
    factors: tuple[str, ...]
    start: int
    stop: int
    order: int
    references: dict[str, str] = field(default_factory=dict)  # reference level by factor
    subterms: list[tuple[tuple[str, ...], tuple[bool, ...]]] = field(default_factory=list)  # see `coding.Subterm`
    reference_columns: list[int] = field(default_factory=list)  # term-relative, for factors coded at full rank

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)


@dataclass(eq=False)
class Spec(ABC):
    """Column names, terms and design of a model.

    Attributes
    ----------
    sources : dict
        Maps each row option of the model (weights, offset, ...) to its column name, or to None if passed as values.
    groupings : sequence of Grouping
        The random terms. ``names``, ``terms`` and ``design`` cover only the other terms.
    absorbed : sequence of Grouping
        The absorbed effects, which take the place of the intercept.
    first_stage : FormulaSpec or None
        For two-stage least squares, the exogenous terms and the instruments. The terms that it lacks are endogenous.
    parts : dict of FormulaSpec
        For several linear predictors, each formula alone. This specification then reads the variables of them all,
        and has the terms of the first.
    """

    title: str
    names: list[str]
    terms: list[Term]
    design: Design
    response: Response
    sources: dict[str, str | None]
    smooths: dict[str, SmoothTerm]
    groupings: Sequence[Grouping] = field(default=(), kw_only=True)
    absorbed: Sequence[Grouping] = field(default=(), kw_only=True)
    first_stage: FormulaSpec | None = field(default=None, kw_only=True)
    parts: dict[str, FormulaSpec] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def read_columns(self, new_data: Any, with_response: bool) -> tuple[Frame, dict[str, Column], list[str]]:
        """Return ``new_data`` as a frame, the columns that the model reads, and those that must be complete."""

    @abstractmethod
    def evaluate_predictors(self, columns: Mapping[str, Column], row_count: int) -> dict[str, Any]:
        """Return the design's input arrays and the formula's offset, by key."""

    def read_new_data(
        self,
        new_data: Any,
        row_options: Mapping[str, Any],
        *,
        with_response: bool = False,
        optional: Iterable[str] = (),
    ) -> tuple[ModelFrame, Dataset]:
        """Return the model frame and dataset of the complete rows of ``new_data``.

        Parameters
        ----------
        row_options : mapping
            The offset, exposure and other per-row options that the caller passed.
        with_response : bool
            Whether to read the response too.
        optional : iterable of str
            Row options that are read if available, and otherwise omitted.
        """
        frame, columns, required = self.read_columns(new_data, with_response)
        options = {}
        for role in ("offset", "exposure", *optional):
            value, source = row_options.get(role), self.sources.get(role)
            if value is not None and role not in self.sources and role not in optional:
                raise LinferError(f"{role}= was given, but the model was fitted without one.")
            if value is None and source is not None and (source in frame or role not in optional):
                value = source
            if value is not None:
                options[role] = frame.resolve_column(value, role)
            elif role in self.sources and role not in optional:
                raise LinferError(
                    f"The model's {role} was given as values, so new data need values too: pass {role}= here, "
                    f"or fit with {role}= set to a column name."
                )
        model_frame = select_complete_rows(frame.index, columns, required, options)
        evaluated = self.evaluate_predictors(model_frame.columns, model_frame.size) if model_frame.size else {}
        if with_response and model_frame.size:
            evaluated.update(self.response.evaluate(model_frame.columns, model_frame.size))
        return model_frame, self.build_dataset(model_frame, evaluated)

    def build_dataset(self, model_frame: ModelFrame, evaluated: Mapping[str, Any]) -> Dataset:
        """Combine the ``evaluated`` variables with the weights and offsets of ``model_frame``."""
        columns = {**evaluated, **model_frame.build_weight_columns()} if model_frame.options else dict(evaluated)
        if OFFSET in evaluated and columns[OFFSET] is not evaluated[OFFSET]:
            columns[OFFSET] = columns[OFFSET] + evaluated[OFFSET]
        if TRIALS in columns:
            columns[WEIGHTS] = columns[TRIALS] * columns.get(WEIGHTS, 1.0)
        design = self.design.select_storage(model_frame.size)
        if not model_frame.size:
            return Dataset(design, columns, model_frame.size)
        return Dataset(*design.merge_strided_columns(columns), model_frame.size)

    def get_rounding_errors(self, columns: Mapping[str, Column]) -> Array | None:
        """Return each design column's relative rounding error, or None if no column is float16 or float32."""
        epsilons = {name: np.finfo(c.values.dtype).eps for name, c in columns.items() if c.values.dtype.char in "ef"}
        return np.array([epsilons.get(name, 0.0) for name in self.names], float) if epsilons else None

    def get_term(self, name: str) -> Term:
        """Return the term called ``name``, ignoring spaces, or the only term of the variable ``name``."""
        compact_name = str(name).replace(" ", "")
        terms = self.all_terms if self.parts else self.terms
        matches = [term for term in terms if term.name.replace(" ", "") == compact_name]
        matches = matches or [
            term for term in self.smooth_terms if compact_name.startswith(term.name.replace(" ", "")[:-1] + ",")
        ]
        matches = matches or [term for term in terms if self.get_term_variables(term) == [name]]
        if len(matches) != 1:
            raise LinferError(
                f"The model has no term {name!r}. {suggest_name(str(name), [t.name for t in self.terms])}"
            )
        return matches[0]

    def find_columns_outside(self, other: Spec) -> Array:
        """Return a mask (p,) of the columns whose terms ``other`` lacks."""
        mask, other_terms = np.zeros(len(self.names), bool), {frozenset(term.factors) for term in other.terms}
        for term in self.terms:
            mask[term.columns] = frozenset(term.factors) not in other_terms
        return mask

    def get_term_variables(self, term: Term) -> list[str]:
        """Return the names of the data columns that ``term`` reads."""
        return list(term.factors)

    @cached_property
    def all_terms(self) -> list[Term]:
        """The terms of all the formulas, in their order. Each occurs once."""
        terms: dict[str, Term] = {}
        for spec in self.parts.values() or [self]:
            for term in sorted(spec.terms, key=lambda term: term.order):
                terms.setdefault(term.name, term)
        return list(terms.values())

    @cached_property
    def terms_by_variable(self) -> dict[str, list[Term]]:
        """The terms that read each variable, in formula order."""
        terms_by_name: dict[str, list[Term]] = {}
        for term in self.all_terms:
            for name in self.get_term_variables(term):
                terms_by_name.setdefault(name, []).append(term)
        return terms_by_name

    @property
    def variables(self) -> list[str]:
        return list(self.terms_by_variable)

    def is_main_effect_only(self, term: Term, name: str) -> bool:
        """Return whether ``term`` is the untransformed variable ``name`` and no offset reads that variable."""
        return True

    def summarize_variables(self, model_frame: ModelFrame) -> dict[str, Any]:
        """Return the sum and count of each continuous variable, and the counts by level of each other variable."""
        return {}

    def build_balanced_design(self) -> Design | None:
        """Return the design with sum-to-zero contrasts in interactions, or None if that changes no test."""
        return None

    @cached_property
    def smooth_components(self) -> list[tuple[str, Term, slice]]:
        """The label, term and column slice of each smooth. A ``by`` factor gives one component per level."""
        components = []
        for term in self.smooth_terms:
            labels = self.smooths[term.name].labels
            width = (term.stop - term.start) // len(labels)
            components += [
                (label, term, slice(term.start + i * width, term.start + (i + 1) * width))
                for i, label in enumerate(labels)
            ]
        return components

    @cached_property
    def smooth_terms(self) -> list[Term]:
        return [term for term in self.terms if term.name in self.smooths]


@dataclass
class ColumnType:
    """A column's type in the training data. New data must match it, so that expressions keep their meaning."""

    kind: str
    order: list[Any] | None = None  # category order, kept if an expression may compare categories
    zone: str | None = None
    period: str | None = None

    @staticmethod
    def from_column(column: Column, is_computed: bool) -> ColumnType:
        zone = str(column.original.dt.tz) if column.kind == "zoned date" else None
        order = column.levels if is_computed and column.kind == "category" else None
        return ColumnType(column.kind, order, zone, column.period)

    def coerce(self, column: Column, is_computed: bool) -> Column:
        """Convert a new ``column`` to this type. ``is_computed`` is whether an expression computes with its values."""
        if column.missing_mask is not None and column.missing_mask.all():
            return column
        if self.kind == column.kind == "date":
            return replace(column, period=self.period)
        if self.kind == column.kind == "zoned date" and is_computed:
            return replace(column, original=column.original.dt.tz_convert(self.zone))
        if self.kind == "number" and column.levels is not None and column.kind != "text":
            return as_numeric_column(column.name, column.as_numeric(f"Column {column.name!r}"))
        if self.kind != column.kind and self.kind in CONTINUOUS_KINDS:
            remedy = {"number": "pandas.to_numeric", "duration": "pandas.to_timedelta"}.get(
                self.kind, "pandas.to_datetime"
            )
            raise LinferError(
                f"Column {column.name!r} had the type {self.kind} in the fit, but has the type {column.kind} "
                "in the new data, for example "
                f"{column.to_series().dropna().iloc[0]!r}. Convert it with {remedy}"
                + (" and .dt.tz_localize." if "zoned" in self.kind + column.kind else ".")
            )
        order = [False, True] if self.kind == "boolean" else self.order
        if not is_computed or (order is None and column.kind == self.kind):
            return column
        if order is None:
            if column.levels is None:
                raise LinferError(
                    f"Column {column.name!r} had the type text in the fit, "
                    f"but has the type {column.kind} in the new data."
                )
            return replace(column, kind="text", original=None)
        observed_mask = np.ones(len(column), bool) if column.missing_mask is None else ~column.missing_mask
        codes = np.full(len(column), len(order), np.uint32)
        codes[observed_mask] = column.take(observed_mask).encode_levels(order, column.name)
        return Column(column.name, self.kind, codes, column.missing_mask, order)


@dataclass(eq=False)
class FormulaSpec(Spec):
    """The specification of a model built from a formula and its data."""

    factors: dict[str, Factor]
    offsets: list[Factor]
    types: dict[str, ColumnType]
    inferred_offset_links: tuple[OffsetLink, ...] = ()
    row_inputs: dict[str, list[Factor]] = field(default_factory=dict)  # further offsets and limits, by column key

    def list_expressions(self, with_response: bool = False) -> list[Expression]:
        """Return the expressions of the right side, and of the response if ``with_response``."""
        factors = [*self.factors.values(), *self.offsets, *(self.response.factors if with_response else ())]
        factors += [factor for smooth in self.smooths.values() for factor in smooth.factors]
        factors += [factor for inputs in self.row_inputs.values() for factor in inputs]
        groupings = (*self.groupings, *self.absorbed)
        factors += [factor for grouping in groupings for factor in (*grouping.factors, *grouping.effect_factors)]
        return [factor.expression for factor in factors]

    def read_columns(self, new_data: Any, with_response: bool) -> tuple[Frame, dict[str, Column], list[str]]:
        expressions, frame = self.list_expressions(with_response), Frame(new_data)
        if frame.dask_frame is not None:
            raise LinferError("This call requires in-memory data, not a Dask frame. Pass one partition at a time.")
        columns = frame.read_columns(list_required_columns(expressions))
        return frame, self.coerce_types(columns, expressions), list_required_columns(expressions, required=True)

    def coerce_types(self, columns: Mapping[str, Column], expressions: list[Expression]) -> dict[str, Column]:
        """Convert ``columns`` to their types in the training data."""
        computed_columns = find_computed_columns(expressions)
        return {name: self.types[name].coerce(column, name in computed_columns) for name, column in columns.items()}

    def evaluate_predictors(
        self, columns: Mapping[str, Column], row_count: int, only: str | None = None
    ) -> dict[str, Any]:
        """Return the design's inputs and the formula's offset, or just those that depend on the column ``only``."""

        def is_selected(factors: list[Factor]) -> bool:
            return only is None or any(only in factor.expression.columns for factor in factors)

        inputs = {
            name: factor.evaluate(columns, row_count) for name, factor in self.factors.items() if is_selected([factor])
        }
        for smooth in self.smooths.values():
            if is_selected(smooth.factors):
                inputs.update(smooth.evaluate(columns, row_count))
        for grouping in (*self.groupings, *self.absorbed):
            if is_selected([*grouping.factors, *grouping.effect_factors]):
                inputs.update(grouping.evaluate(columns, row_count))
        for key, offsets in ({OFFSET: self.offsets} | self.row_inputs).items():
            if offsets and is_selected(offsets):
                inputs[key] = sum_offsets([factor.evaluate(columns, row_count) for factor in offsets])
        return inputs

    def get_offset_links(self, name: str) -> list[OffsetLink]:
        """Return those of ``offset=`` and ``exposure=`` that vary with the column ``name``."""
        by_name = [OffsetLink(role, name) for role in ("offset", "exposure") if self.sources.get(role) == name]
        return by_name + [link for link in self.inferred_offset_links if link.variable == name]

    def replace_columns(self, columns: Mapping[str, Column], changes: Mapping[str, Column]) -> dict[str, Column]:
        """Return ``columns`` with ``changes``, and without the stored values of terms that read a changed column."""
        stale_keys = {e.value_key for e in self.list_expressions() if not changes.keys().isdisjoint(e.columns)}
        return {name: column for name, column in {**columns, **changes}.items() if name not in stale_keys}

    def evaluate_term_predictors(self, term: Term, columns: Mapping[str, Column], row_count: int) -> Mapping[str, Any]:
        """Return the input arrays of the blocks of ``term``."""
        if term.name in self.smooths:
            return self.smooths[term.name].evaluate(columns, row_count)
        return {name: self.factors[name].evaluate(columns, row_count) for name in term.factors}

    def is_main_effect_only(self, term: Term, name: str) -> bool:
        offset_columns = list_required_columns(factor.expression for factor in self.offsets)
        is_in_offset = name in offset_columns or self.get_offset_links(name)
        if term.name in self.smooths or len(term.factors) > 1 or is_in_offset or self.parts:
            return False
        return self.factors[term.name].expression.is_levels_of(name)

    def get_coded_levels(self, name: str) -> list[Any] | None:
        """Return the levels of the variable ``name`` if a term uses it directly as a factor, else None."""
        factors = (factor for term in self.terms_by_variable.get(name, ()) for factor in self.get_term_factors(term))
        return next((f.levels for f in factors if f.levels is not None and f.expression.is_levels_of(name)), None)

    def is_continuous(self, name: str) -> bool:
        return self.types[name].kind in CONTINUOUS_KINDS and self.get_coded_levels(name) is None

    def summarize_variables(self, model_frame: ModelFrame) -> dict[str, Any]:
        summaries, freq_weights = dict[str, Any](), model_frame.get_option("freq_weights")
        effects = [factor.expression for grouping in self.groupings for factor in grouping.effect_factors]
        for name in list_required_columns(replace(self, groupings=()).list_expressions() + effects):
            column = model_frame.columns[name]
            weights = (
                freq_weights
                if column.missing_mask is None or freq_weights is None
                else freq_weights[~column.missing_mask]
            )
            column = column if column.missing_mask is None else column.take(~column.missing_mask)
            if len(column) and self.is_continuous(name):
                count = len(column) if weights is None else weights.sum()
                summaries[name] = [
                    column.values.sum(dtype=float) if weights is None else weights @ column.values,
                    count,
                ]
            elif len(column):
                column = column.to_categorical()
                summaries[name] = dict(
                    zip(column.levels or (), np.bincount(column.values, weights).tolist(), strict=False)
                )
        return summaries

    def build_balanced_design(self) -> Design | None:
        interacting_factors = {name for term in self.terms if len(term.factors) > 1 for name in term.factors}
        if not any(self.factors[name].levels for name in interacting_factors):
            return None
        blocks = list(self.design.blocks)
        for i, block in enumerate(blocks):
            names = [block_input.key for block_input in block.inputs]
            if interacting_factors.intersection(names):
                term = next(term for term in self.terms if term.start <= self.design.block_slices[i].start < term.stop)
                full_rank_flags = next(
                    is_full_rank for factors, is_full_rank in term.subterms if list(factors) == names
                )
                blocks[i] = Block.product(
                    [
                        _build_sum_coded_block(block_input, is_full_rank)
                        for block_input, is_full_rank in zip(block.inputs, full_rank_flags, strict=True)
                    ]
                )
                if blocks[i].size != block.size:
                    raise LinferError(f"Type 3 tests need a full set of contrasts for {term.name!r}. Use typ=2.")
        return replace(self.design, blocks=tuple(blocks))

    def get_term_factors(self, term: Term) -> list[Factor]:
        """Return the factors of ``term``; for a smooth, its arguments and ``by`` variable."""
        return self.smooths[term.name].factors if term.name in self.smooths else [self.factors[f] for f in term.factors]

    def get_term_variables(self, term: Term) -> list[str]:
        return list_required_columns([factor.expression for factor in self.get_term_factors(term)])


def _build_sum_coded_block(block_input: BlockInput, is_full_rank: bool) -> Block:
    """Return a block with sum-to-zero contrasts, or with no contrasts for a single cell or full-rank coding."""
    if block_input.cells == 1 or is_full_rank:
        return Block((block_input,))
    check_memory(2 * block_input.cells**2, f"Type 3 tests of {block_input.key!r}", "Use typ=2.")
    return Block((block_input,), np.vstack([np.eye(block_input.cells - 1), -np.ones(block_input.cells - 1)]))


def list_required_columns(expressions: Iterable[Expression], required: bool = False) -> list[str]:
    """Return the columns that ``expressions`` read; if ``required``, only those that must have no missing value."""
    return list(dict.fromkeys(name for e in expressions for name in (e.required_columns if required else e.columns)))


def find_computed_columns(expressions: Iterable[Expression]) -> set[str]:
    """Return the columns that ``expressions`` compute with, as opposed to using them bare or in ``C()``."""
    return {name for e in expressions if not e.is_column for name in e.columns if not e.is_levels_of(name)}


def sum_offsets(offsets: list[Array]) -> Array:
    """Return the sum of a formula's offsets."""
    return np.asarray(offsets[0], float) if len(offsets) == 1 else np.sum(offsets, axis=0, dtype=float)

"""The state of a fitted smooth term, and its evaluation on new rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..data.columns import Column
from ..linalg.blocks import Block, CategoricalInput, Columns, Numbers
from ..runtime import Array
from ..smooths.bases import SmoothBasis
from ..smooths.kernel import KernelGrid
from .coding import format_column_label
from .factors import Factor


@dataclass(eq=False)
class SmoothTerm:
    """The serialisable state of a smooth. A random effect has no bases: its arguments are its columns.

    Attributes
    ----------
    data_ranges : list of (float, float)
        The minimum and maximum of each numeric argument.
    k, max_k : list of int
        The basis dimension of each margin, and its limit for automatic growth, which equals ``k`` if ``k`` was given.
    variable_range : (float, float) or None
        For a smooth of a transform of one numeric column, the minimum and maximum of that column.
    first_level : int
        The index of the first level of ``by`` that has a curve: 1 for differences from the reference level.
    shares_smoothness : bool
        Whether the curves of ``by`` form one component, as in ``bs="fs"``.
    restriction : str
        What ``constraints`` impose, for the summary.
    """

    name: str
    arguments: list[Factor]
    by: Factor | None
    bases: list[SmoothBasis] = field(default_factory=list)
    data_ranges: list[tuple[float, float]] = field(default_factory=list)
    k: list[int] = field(default_factory=list)
    max_k: list[int] = field(default_factory=list)
    penalty_diagonals: Array = field(default_factory=lambda: np.empty((0, 0)))
    constraints: Array | None = None
    df: float | None = None
    sp: list[float] | None = None
    bandwidth: float | None = None
    variable_range: tuple[float, float] | None = None
    first_level: int = 0
    shares_smoothness: bool = False
    restriction: str = "monotone"

    @property
    def factors(self) -> list[Factor]:
        return self.arguments + ([] if self.by is None else [self.by])

    @property
    def is_kernel(self) -> bool:
        return bool(self.bases) and isinstance(self.bases[0], KernelGrid)

    @property
    def nodes(self) -> Array:
        """The grid nodes of a kernel smooth."""
        assert isinstance(self.bases[0], KernelGrid)
        return self.bases[0].nodes

    @property
    def curve_levels(self) -> range:
        """The indices of the levels of ``by`` that have a curve; one index without a ``by`` factor."""
        return range(self.first_level, len((self.by and self.by.levels) or [None]))

    @property
    def curve_labels(self) -> list[str]:
        """The name of each curve."""
        levels = self.by and self.by.levels
        return [f"{self.name}[{format_column_label(levels[i])}]" for i in self.curve_levels] if levels else [self.name]

    @property
    def labels(self) -> list[str]:
        """The names of the components, each of which has its own smoothness and test."""
        return [self.name] if self.shares_smoothness else self.curve_labels

    def evaluate(self, columns: Mapping[str, Column], row_count: int) -> Columns:
        """Return the input arrays of the term's block on new rows."""
        return self.read_inputs([factor.evaluate(columns, row_count) for factor in self.factors])

    def read_inputs(self, values: list[Array]) -> Columns:
        """Return the input arrays of the term's block from the ``values`` of its `factors`."""
        inputs = {f"{self.name}/{i}": x for i, x in enumerate(values) if not self.bases or i == len(self.arguments)}
        margins = self.evaluate_margins(values, [basis.is_multivariate for basis in self.bases])
        for i, (basis, x) in enumerate(zip(self.bases, margins, strict=True)):
            inputs.update(basis.evaluate(f"{self.name}/{i}", x))
        return inputs

    def evaluate_margins(self, values: list[Array], multivariate_flags: list[bool]) -> list[Array]:
        """Return each margin's argument values, of shape (d, n) for a multivariate basis and (n,) otherwise."""
        if len(multivariate_flags) == 1 and multivariate_flags[0]:
            return [np.array(values[: len(self.arguments)], float)]
        return [
            np.asarray(x[None] if is_multivariate else x, float)
            for x, is_multivariate in zip(values, multivariate_flags, strict=False)
        ]

    def build_unconstrained_block(self, i: int) -> Block:
        """Return the block of ``factors[i]``, without contrasts."""
        levels, key = self.factors[i].levels, f"{self.name}/{i}"
        return Block((Numbers(key) if levels is None else CategoricalInput(key, len(levels)),))

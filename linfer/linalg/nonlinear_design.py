"""A nonlinear model as a design whose matrix is the Jacobian at given parameters."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..runtime import Array
from .blocks import Columns
from .design import Design
from .dual import Dual, get_partials, get_value
from .matrix import Dense, Matrix

RELATIVE_STEP = 3e-6  # about the cube root of the machine precision
MAX_NONLINEARITY = 1e-4  # second over first difference; the truncation error is about its square
MIN_SIGNAL_TO_NOISE = 1e8  # first difference over its rounding error
STEP_FACTOR = 30.0
MIN_STEP_ULPS = 100  # keeps the next smaller step representable
MAX_STEP_ADJUSTMENTS = 8
CHUNK_ELEMENTS = 2**17  # target number of Jacobian entries per chunk
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 2048, 32_768  # the minimum amortises the overhead per chunk


@dataclass(eq=False)
class NonlinearDesign(Design):
    """``function(columns, parameters)`` linearised at ``params``, between ``lower_bounds`` and ``upper_bounds``.

    ``has_autodiff`` says whether ``function`` accepts `Dual` parameters; otherwise finite differences are used.
    """

    function: Any = None
    params: Array = field(default_factory=lambda: np.empty(0))
    lower_bounds: Array = field(default_factory=lambda: np.empty(0))
    upper_bounds: Array = field(default_factory=lambda: np.empty(0))
    has_autodiff: bool = True

    def __post_init__(self) -> None:
        self.block_slices = []
        self.size = len(self.params)
        self._block_column_count = len(self.params)
        self.keys = self.function.variables

    def with_params(self, params: Array) -> NonlinearDesign:
        return replace(self, params=params)

    def select_storage(self, rows: int) -> NonlinearDesign:
        return self

    def merge_strided_columns(self, columns: Columns) -> tuple[Design, Columns]:
        return self, columns

    def get_chunk_rows(self, extra_width: int = 0) -> int:
        return max(min(CHUNK_ELEMENTS // (self.size + extra_width), MAX_CHUNK_ROWS), MIN_CHUNK_ROWS)

    def build_matrix(self, columns: Columns, rows: int) -> Matrix:
        return JacobianMatrix(self, columns, rows)


class JacobianMatrix(Matrix):
    """A chunk of a `NonlinearDesign`. The Jacobian is computed on first use, together with the function's value."""

    def __init__(self, design: NonlinearDesign, columns: Columns, rows: int) -> None:
        self.size = design.size
        self.rows = rows
        self.dense_indices = slice(None)
        self.cells = []
        self._design, self._variables = design, columns
        self._value: Any = None

    def _evaluate(self, parameters: Any) -> Any:
        return self._design.function(self._variables, parameters)

    def compute_predictor(self, coef: Array) -> Array:
        is_cached = self._value is not None and coef is self._design.params
        return np.array(np.broadcast_to(self._value if is_cached else self._evaluate(coef), self.rows), float)

    @cached_property
    def columns(self) -> Dense:  # type: ignore[override]
        design, jacobian = self._design, np.zeros((self.size, self.rows))
        if design.has_autodiff:
            result = self._evaluate([Dual(value, {j: 1.0}) for j, value in enumerate(design.params)])
            self._value = get_value(result)
            for j, partial in get_partials(result).items():
                jacobian[j] = partial
        # Finite differences also replace entries such as 0 * inf, which have a limit.
        if not (design.has_autodiff and np.isfinite(np.vdot(jacobian, jacobian))):
            jacobian = np.where(
                np.isfinite(jacobian) & design.has_autodiff,
                jacobian,
                [*map(self._compute_finite_difference, range(self.size))],
            )
        return Dense(jacobian)

    def _compute_finite_difference(self, j: int) -> Array:
        """Return the derivative (rows,) in parameter ``j`` by a central difference.

        The first step is relative to the parameter's magnitude, which depends on its origin. It is then rescaled until
        the second difference is small relative to the first, and the first is large relative to rounding error.
        """
        design, center = self._design, self.compute_predictor(self._design.params)
        value, noise = design.params[j], np.finfo(float).eps * np.linalg.norm(center)
        step = RELATIVE_STEP * (abs(value) or 1.0)
        for _ in range(MAX_STEP_ADJUSTMENTS):
            endpoints = np.clip([value + step, value - step], design.lower_bounds[j], design.upper_bounds[j])
            above, below = (
                self.compute_predictor(np.where(np.arange(self.size) == j, endpoint, design.params))
                for endpoint in endpoints
            )
            derivative = (above - below) / (endpoints[0] - endpoints[1] or 1.0)
            first, second = np.linalg.norm(above - below), np.linalg.norm(above - 2 * center + below)
            is_one_sided = endpoints[0] != value + step or endpoints[1] != value - step
            is_nonlinear = (
                not is_one_sided and not second <= MAX_NONLINEARITY * first + MIN_SIGNAL_TO_NOISE**0.5 * noise
            )
            if is_nonlinear and step > MIN_STEP_ULPS * np.spacing(abs(value)):
                step /= STEP_FACTOR
            elif first < MIN_SIGNAL_TO_NOISE * noise and step < RELATIVE_STEP and not is_nonlinear:
                step *= STEP_FACTOR**2
            else:
                break
        return derivative

    def compute_weighted_hessian(self, v: Array) -> Array:
        """Return ``sum_i v[i] H_i``, where ``H_i`` is the Hessian of row ``i`` in the parameters."""
        result = self._evaluate([Dual(Dual(value, {j: 1.0}), {j: 1.0}) for j, value in enumerate(self._design.params)])
        out = np.zeros((self.size, self.size))
        for j, partial in get_partials(result).items():
            for k, second in get_partials(partial).items():
                out[j, k] = np.nansum(v * second)
        return out

"""Regularisers accepted by ``fit(penalty=...)``.

The objective is ``deviance / (2 n) + sum of weight * P(|b|)``, where ``n`` is the sum of the row weights and the
columns are standardised with divisor ``n``. For a group, ``|b|`` is the norm of its orthonormalised coefficients.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ..errors import LinferError, check_choice, check_number
from ..runtime import Array

MIN_L1_RATIO = 1e-3  # keeps the largest alpha of a path finite when there is no L1 term


class Regulariser:
    """Penalty on the magnitude of the coefficients.

    Parameters
    ----------
    alpha : float or {"cv", "cv1se", "bic"}
        Penalty strength, or the rule that selects it: minimum ten-fold cross-validation error, the strongest
        penalty within one standard error of that minimum, or minimum BIC.
    weights : dict, optional
        Penalty factor by term or column name. The default is 1, and 0 leaves the term unpenalised.
    """

    rules: ClassVar[tuple[str, ...]] = ("cv", "cv1se", "bic")
    convex: ClassVar[bool] = True
    # Whether a coefficient jumps from zero to a non-zero value, so that the gradient cannot detect its entry.
    has_discontinuous_threshold: ClassVar[bool] = False
    is_sparse: ClassVar[bool] = True
    l1_ratio = 1.0

    def __init__(self, alpha: float | str = "cv", *, weights: Mapping[str, float] | None = None) -> None:
        if isinstance(alpha, str):
            check_choice("alpha", alpha, self.rules)
        elif alpha != 0:
            check_number("alpha", alpha, 0)
        if not isinstance(weights, Mapping | None):
            raise LinferError("A penalty's weights must be a dict keyed by term or column, such as {'age': 0}.")
        for name, weight in (weights or {}).items():
            if weight != 0:
                check_number(f"The penalty weight of {name!r}", weight, 0)
        self.alpha, self.weights = alpha, dict(weights or {})

    def value(self, size: Array, alpha: Array) -> Array:
        """Return ``P`` at the absolute coefficients ``size``, with the elementwise strengths ``alpha``."""
        return alpha * size * (self.l1_ratio + (1 - self.l1_ratio) / 2 * size)

    def slope(self, size: Array, alpha: Array) -> Array:
        """Return the derivative of ``P`` without its ridge term. The tangent with this slope majorises that part."""
        return alpha * self.l1_ratio

    def compute_entry_alpha(self, abs_gradient: Array, curvature: Any) -> Array:
        """Return the ``alpha`` below which a coefficient becomes non-zero, from the loss's derivatives at zero."""
        return abs_gradient / max(self.l1_ratio, MIN_L1_RATIO)

    def __repr__(self) -> str:
        parameters = {key: value for key, value in vars(self).items() if key not in ("alpha", "weights", "groups")}
        return type(self).__name__ + "".join(f", {key} = {value:g}" for key, value in parameters.items())


class Lasso(Regulariser):
    """``P = alpha |b|``, which gives exact zeros. See `Regulariser` for the parameters."""


class ElasticNet(Regulariser):
    """``P = alpha (l1_ratio |b| + (1 - l1_ratio) b² / 2)``, which selects correlated columns together."""

    def __init__(
        self, alpha: float | str = "cv", l1_ratio: float = 0.5, *, weights: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(alpha, weights=weights)
        if l1_ratio not in (0, 1):
            check_number("l1_ratio", l1_ratio, 0, 1)
        self.l1_ratio = l1_ratio


class Ridge(Regulariser):
    """``P = alpha b² / 2``: a normal prior, whose posterior gives the intervals.

    ``alpha`` may also be ``"gcv"``, or ``"evidence"`` to maximise the marginal likelihood.
    """

    rules = (*Regulariser.rules, "gcv", "evidence")
    is_sparse, l1_ratio = False, 0.0


class GroupLasso(Regulariser):
    """``P = alpha sqrt(columns) |b|`` for each term, which is selected as a whole and jointly for all responses.

    ``groups`` defines the groups of terms or columns: a list of lists of names, or a label for each column.
    """

    def __init__(
        self,
        alpha: float | str = "cv",
        groups: Sequence[Any] | Mapping[Any, Any] | None = None,
        *,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(alpha, weights=weights)
        self.groups = groups


class MCP(Regulariser):
    """Minimax concave penalty: the lasso's slope decreases to zero at ``gamma * alpha``. The optimum is local."""

    convex = False
    linear_segment_end: ClassVar[int] = 0  # the slope equals the lasso's up to this value of |b| / alpha

    def __init__(
        self, alpha: float | str = "cv", gamma: float | None = None, *, weights: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(alpha, weights=weights)
        self.gamma = (3.7 if self.linear_segment_end else 3.0) if gamma is None else gamma
        check_number("gamma", self.gamma, 1 + self.linear_segment_end)

    def value(self, size: Array, alpha: Array) -> Array:
        size = np.minimum(size, self.gamma * alpha)
        excess = np.maximum(size - self.linear_segment_end * alpha, 0)
        return alpha * size - excess**2 / (2 * (self.gamma - self.linear_segment_end))

    def slope(self, size: Array, alpha: Array) -> Array:
        return np.clip((self.gamma * alpha - size) / (self.gamma - self.linear_segment_end), 0, alpha)


class SCAD(MCP):
    """Smoothly clipped absolute deviation: `MCP` with a constant slope up to ``alpha``. The optimum is local."""

    linear_segment_end = 1


class Bridge(Regulariser):
    """``P = alpha |b| ** q`` with ``q < 1``, which is sparser than the lasso. The optimum is local."""

    convex, has_discontinuous_threshold = False, True

    def __init__(
        self, alpha: float | str = "cv", q: float = 0.5, *, weights: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(alpha, weights=weights)
        check_number("q", q, 0, 1)
        self.q = q

    def value(self, size: Array, alpha: Array) -> Array:
        return np.where(size > 0, alpha * size**self.q, 0)

    def slope(self, size: Array, alpha: Array) -> Array:
        return np.where(size > 0, alpha * self.q * size ** (self.q - 1.0), np.inf)

    def compute_entry_alpha(self, abs_gradient: Array, curvature: Any) -> Array:
        entry_size = abs_gradient / curvature * (2 - 2 * self.q) / (2 - self.q)  # |b| just after the jump from zero
        return curvature * entry_size ** (2 - self.q) / (2 - 2 * self.q)


class L0(Bridge):
    """``P = alpha`` for each non-zero coefficient: best-subset selection by additions, removals and swaps.

    The optimum is local.
    """

    q = 0.0

    def __init__(self, alpha: float | str = "cv", *, weights: Mapping[str, float] | None = None) -> None:
        Regulariser.__init__(self, alpha, weights=weights)


class PrincipalComponents(Regulariser):
    """Regression on the first ``k`` principal components of the standardised columns.

    ``k`` is a number, or one of the rules of `Regulariser`. A weight of 0 excludes a term from the components.
    """

    is_sparse, l1_ratio = False, 0.0

    def __init__(self, k: int | str = "cv", *, weights: Mapping[str, float] | None = None) -> None:
        if not isinstance(k, str):
            check_number("k", k, -1, integer=True)
        super().__init__(k, weights=weights)
        if not set(self.weights.values()) <= {0, 1}:
            raise LinferError(
                "PrincipalComponents accepts only weights of 1 or 0; 0 excludes a term from the components."
            )

    def value(self, size: Array, alpha: Array) -> Array:
        return 0 * size

"""The average marginal effects of a large factor, in time and memory linear in its levels."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..linalg.blocks import Block
from ..linalg.design import Design
from ..linalg.gram import Covariance
from ..runtime import Array
from .fit import Fit

MIN_LEVELS = 500  # with fewer, the dense gradients are small


@dataclass(eq=False)
class FactorGradients:
    """The gradients of the levels' means: ``interpolation @ node_gradients``, plus ``slopes`` in each one's dummy.

    They stand for the contrasts with the level ``reference``. The factor has the design ``block`` at ``columns``.
    """

    interpolation: Array
    node_gradients: Array
    slopes: Array
    block: Block
    columns: slice
    reference: int

    def __rmul__(self, factor: float) -> FactorGradients:
        return replace(self, node_gradients=factor * self.node_gradients, slopes=factor * self.slopes)

    def __add__(self, other: FactorGradients) -> FactorGradients:
        return replace(
            self, node_gradients=self.node_gradients + other.node_gradients, slopes=self.slopes + other.slopes
        )

    def to_array(self) -> Array:
        """Return the contrasts' gradients (levels - 1, p)."""
        gradients = self.interpolation @ self.node_gradients
        gradients[:, self.columns] += self.slopes[:, None] * self.block.get_coding_matrix()
        return np.delete(gradients - gradients[self.reference], self.reference, axis=0)

    def compute_variances(self, covariance: Covariance) -> Array:
        """Return the contrasts' variances (levels - 1,)."""
        level_count, reference_dummy = len(self.slopes), np.zeros(self.node_gradients.shape[1])
        reference_dummy[self.columns] = self.block.encode(1.0 * (np.arange(level_count) == self.reference))
        shared = np.vstack([self.node_gradients, reference_dummy])
        loadings = np.column_stack(
            [
                self.interpolation - self.interpolation[self.reference],
                np.full(level_count, -self.slopes[self.reference]),
            ]
        )
        products = covariance.matvec(shared.T)
        dummies = Design((self.block,)).build_matrix(
            {self.block.inputs[0].key: np.arange(level_count, dtype=np.uint32)}, level_count
        )
        cross_terms = loadings @ (shared @ products) + 2 * self.slopes[:, None] * self.block.decode(
            products[self.columns]
        )
        variances = (loadings * cross_terms).sum(axis=1) + self.slopes**2 * dummies.compute_variances(
            covariance.select(self.columns)
        )
        return np.delete(variances, self.reference)


def compute_factor_errors(fit: Fit, gradients: FactorGradients) -> Array:
    """Return the standard errors of the contrasts."""
    return fit.compute_standard_errors(
        gradients.compute_variances(fit.covariance), lambda: gradients.compute_variances(fit.estimate.cov_unscaled)
    )


def has_plain_contrasts(fit: Fit) -> bool:
    """Return whether every contrast is estimable and has the same degrees of freedom, so its variance is enough."""
    return fit.estimate.null_space_vector is None and not np.ndim(fit.coefficient_df) and fit.has_tests

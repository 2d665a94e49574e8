"""Classification losses: softmax (multinomial) and perceptron."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..runtime import Array
from .families import Binomial
from .losses import Derivatives, HessianType, Loss, Observations

EXCLUDED_CLASSES = "~barred"  # column key: mask of the classes that separation excludes in each row
MIN_BOUNDARY_DISTANCE = 1e-300  # a probability of zero still counts as inside the domain


@dataclass(eq=False)
class Softmax(Loss):
    """Multinomial deviance ``-2 log p[y]``, where ``p`` is proportional to ``exp(eta)``.

    ``eta`` has shape (classes, n), or (classes - 1, n) if the first class is the reference, with ``eta = 0``. The
    weights have one row for each pair ``j >= k`` of rows of ``eta``, in the order of ``numpy.tril_indices``.
    """

    classes: int
    family, name = Binomial(), "Softmax"

    @cached_property
    def has_canonical_link(self) -> bool:
        return True

    @cached_property
    def attainable_bounds(self) -> dict[float, float]:
        return {0.0: -np.inf, 1.0: np.inf}

    def prepend_reference_class(self, eta: Array) -> Array:
        """Return a copy of ``eta`` with shape (classes, n), adding zeros for the reference class if it is absent."""
        return np.concatenate([np.zeros((self.classes - len(eta), eta.shape[1])), eta])

    def compute_probabilities(self, eta: Array, excluded_mask: Array | None = None) -> Array:
        """Return the class probabilities, shape (classes, n). They are zero where ``excluded_mask`` is True."""
        probabilities = self.prepend_reference_class(eta)
        if excluded_mask is not None:
            probabilities[excluded_mask] = -np.inf
        probabilities -= probabilities.max(axis=0)
        np.exp(probabilities, out=probabilities)
        probabilities /= probabilities.sum(axis=0)
        return probabilities

    def compute_derivatives(self, rows: Observations, eta: Array, hessian_type: HessianType | None) -> Derivatives:
        probabilities = self.compute_probabilities(eta, rows.columns.get(EXCLUDED_CLASSES))
        first_class = self.classes - len(eta)
        one_hot = rows.y == np.arange(self.classes)[:, None]
        modelled_probabilities, weight = probabilities[first_class:], None
        if hessian_type is not None:
            weight = self.compute_score_outer_products(modelled_probabilities)
            np.negative(weight, out=weight)
            weight[np.cumsum(np.arange(1, len(modelled_probabilities) + 1)) - 1] += modelled_probabilities
        value = -2 * np.log(np.einsum("ki,ki->i", probabilities, one_hot.astype(float)))
        return Derivatives(
            value,
            one_hot[first_class:] - modelled_probabilities,
            weight,
            float(probabilities.min()) + MIN_BOUNDARY_DISTANCE,
        )

    def compute_score_outer_products(self, score: Array) -> Array:
        return np.concatenate([row * score[: j + 1] for j, row in enumerate(score)])


@dataclass(eq=False)
class PerceptronLoss(Loss):
    """Zero-one loss: 1 where ``(2 y - 1) eta <= 0``. The score is the perceptron update, ``2 y - 1`` in those rows."""

    family, name = Binomial(), "Perceptron"

    def compute_derivatives(self, rows: Observations, eta: Array, hessian_type: HessianType | None) -> Derivatives:
        label_sign = 2 * rows.y - 1
        misclassified = 1.0 * (label_sign * eta <= 0)
        return Derivatives(misclassified, label_sign * misclassified, None)

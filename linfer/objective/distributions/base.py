"""The interface of a distribution whose parameters each have a linear predictor."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...errors import LinferError
from ...linalg.stacked import list_pairs
from ...runtime import Array
from ..families import Family, Gaussian
from ..links import Link
from ..losses import Derivatives, HessianType, Loss, Observations

MAIN_PART = "mean"  # the name of the main formula's part
RELATIVE_STEP = 1e-5  # of a central difference, near the cube root of the machine precision

Average = Callable[[Callable[[Any], Array]], Array]  # gives the mean over the observations of a function of a chunk


class UnitScale(Gaussian):
    """Stands for the family of a predictor that has only a link. Its tests are z tests."""

    has_scale = False

    def __init__(self, link: str | Link | None = None, ratio_name: str | None = None) -> None:
        super().__init__(link)
        self.ratio_name = ratio_name


class Parameter(NamedTuple):
    """A linear predictor: the formula ``part`` that has its terms, and the ``label`` of its coefficients.

    ``family`` has its link. Unless ``is_reported``, it is a constant that ``params`` omits. With
    ``ignores_zeros``, the likelihood of a row whose response is zero does not depend on it.
    """

    part: str
    label: str | None
    family: Family
    is_reported: bool = True
    ignores_zeros: bool = False


class LogDensity(NamedTuple):
    """Each row's log density (n,), its ``score`` (k, n), and minus its second derivatives.

    Those are (k, k, n), or (pairs, n) for the lower triangle. They may be None where they are not needed.
    """

    value: Array
    score: Array
    information: Any


class Start(NamedTuple):
    """Constant linear predictors (k,). The search continues from the fit of any ``surrogate`` that starts there."""

    eta: Array
    surrogate: Distribution | None = None


class Distribution(Loss):
    """Minus twice the log-likelihood, as a function of ``eta`` (k, n).

    Attributes
    ----------
    parameters
        The k linear predictors.
    output_labels
        The columns of a prediction, or none if it is one number.
    has_thresholds
        Whether the later predictors' intercepts take the place of the first one's.
    """

    parameters: list[Parameter]
    has_canonical_link = True  # the observed information is the only one in use
    has_thresholds: ClassVar[bool] = False
    is_discrete = False

    @property
    def family(self) -> Family:  # type: ignore[override]
        return UnitScale(self.parameters[0].family.link)

    @property
    def is_truncated(self) -> bool:
        """Whether a log link fails to make the mean proportional to an exposure."""
        return False

    @property
    def output_labels(self) -> list[Any]:
        return []

    @property
    def output_names(self) -> list[str]:
        """The values of ``which`` that `compute_outputs` takes, besides "response" and "link"."""
        return []

    @abstractmethod
    def compute_log_density(self, rows: Observations, eta: Array, needs_information: bool) -> LogDensity:
        """Return the log density and its derivatives. It is NaN or infinite outside the domain."""

    @abstractmethod
    def list_starts(self, average: Average) -> list[Start]:
        """Return the points from which to search. The best optimum is kept."""

    @abstractmethod
    def compute_mean(self, rows: Observations, eta: Array) -> Array:
        """Return the mean of the response, (1, n), or that of each of `output_labels`."""

    @abstractmethod
    def get_mean_link(self) -> Link:
        """Return the scale on which intervals for the mean are symmetric."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, rows: Observations, eta: Array) -> Array:
        """Return a random response for each row."""

    def compute_cdf(self, rows: Observations, eta: Array, values: Array) -> Array:
        """Return ``P(y <= values)`` for each row."""
        raise LinferError(f"{self.name} has no distribution function of one response.")

    def compute_left_limit(self, rows: Observations, eta: Array, values: Array) -> Array:
        """Return ``P(y < values)`` for each row."""
        return self.compute_cdf(rows, eta, values - self.is_discrete)

    def validate_response(self, rows: Observations, name: str) -> None:
        """Raise `LinferError` if the response, called ``name``, has a value outside the support."""

    def compute_outputs(self, rows: Observations, eta: Array, which: str) -> Array:
        """Return the prediction (outputs, n) that ``which`` selects."""
        if which == "response":
            return self.compute_mean(rows, eta)
        if which == "link":
            return eta[:1]
        index = self._find_parameter(which)
        return self.parameters[index].family.link.inverse(eta[index])[None]

    def get_output_link(self, which: str) -> Link:
        """Return the scale on which intervals for the prediction ``which`` are symmetric."""
        if which in ("response", "link"):
            return self.get_mean_link() if which == "response" else UnitScale().link
        return self.parameters[self._find_parameter(which)].family.link

    def _find_parameter(self, which: str) -> int:
        return next((index for index, parameter in enumerate(self.parameters) if parameter.label == which), 0)

    def compute_output_jacobian(self, rows: Observations, eta: Array, which: str) -> Array:
        """Return the derivatives (k, outputs, n) of `compute_outputs` in the linear predictors."""
        return self._differentiate(lambda point: self.compute_outputs(rows, point, which), eta)

    def compute_determinant_slopes(self, rows: Observations, eta: Array, covariances: Array) -> Array:
        """Return the derivatives (k, n) of ``trace(W V)`` in ``eta``, for each row's ``covariances`` (pairs, n)."""
        multiplicities = 2 - np.equal(*list_pairs(len(eta)))[:, None]
        weighted = multiplicities * covariances
        return self._differentiate(
            lambda point: (self.compute_derivatives(rows, point, HessianType.OBSERVED).weight * weighted).sum(axis=0),
            eta,
        )

    def get_difference_scales(self, eta: Array) -> Array:
        """Return the changes (k, n) or (k, 1) of the linear predictors over which the density changes appreciably."""
        return np.ones((len(eta), 1))

    def _differentiate(self, function: Callable[[Array], Array], eta: Array) -> Array:
        steps, derivatives = RELATIVE_STEP * self.get_difference_scales(eta), []
        for index, step in enumerate(steps):
            forward, backward = eta.copy(), eta.copy()
            forward[index] += step
            backward[index] -= step
            derivatives.append((function(forward) - function(backward)) / (forward[index] - backward[index]))
        return np.array(derivatives)

    def compute_derivatives(self, rows: Observations, eta: Array, hessian_type: HessianType | None) -> Derivatives:
        value, score, information = self.compute_log_density(rows, eta, hessian_type is not None)
        if hessian_type is None:
            return Derivatives(-2 * value, score, None)
        pairs = list_pairs(len(eta))
        weight = information if information.ndim == 2 else information[pairs]
        if hessian_type is HessianType.CLIPPED_OBSERVED:
            weight = np.abs(weight) * np.equal(*pairs)[:, None]
        return Derivatives(-2 * value, score, weight)

    def compute_score_outer_products(self, score: Array) -> Array:
        left, right = list_pairs(len(score))
        return score[left] * score[right]

"""Link functions ``eta = g(mu)``, which map the mean to the linear predictor."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from ..errors import check_choice
from ..runtime import Array

RELATIVE_STEP = 1e-5  # central difference step, relative to |eta|
MIN_STEP_SCALE = 1e-3  # keeps that step positive at eta = 0
MAX_EXPONENT = 700  # exp overflows or underflows not far beyond this
MAX_PROBIT_ETA = 37  # the normal tail probability underflows not far beyond this
MAX_CLOGLOG_ETA = 6.5  # exp(-exp(eta)) underflows not far beyond this


class Link(ABC):
    """Link function. A subclass defines the link, its inverse and the derivative of the inverse (`slope`)."""

    @property
    def name(self) -> str:
        """Name shown in summaries."""
        return next((name for name, link in LINKS.items() if link == self), type(self).__name__.lower())

    @abstractmethod
    def __call__(self, mu: Array) -> Array:
        """Return ``eta = g(mu)``."""

    @abstractmethod
    def inverse(self, eta: Array) -> Array:
        """Return the mean ``mu`` at ``eta``."""

    @abstractmethod
    def slope(self, eta: Array, mu: Array) -> Array:
        """Return ``d mu / d eta``."""

    def inverse_second_derivative(self, eta: Array, mu: Array) -> Array:
        """Return ``d² mu / d eta²``, by default from a central difference of `slope`."""
        step = RELATIVE_STEP * np.maximum(np.abs(eta), MIN_STEP_SCALE)
        above, below = (self.slope(shifted_eta, self.inverse(shifted_eta)) for shifted_eta in (eta + step, eta - step))
        return (above - below) / (2 * step)

    def inverse_and_complement(self, eta: Array) -> tuple[Array, Array]:
        """Return ``mu`` and ``1 - mu``, each to full relative precision where the link allows."""
        mu = self.inverse(eta)
        return mu, 1 - mu

    def differentiate_inverse(self, eta: Array) -> tuple[Array, Array, Array, Array]:
        """Return `inverse_and_complement`, `slope` and `inverse_second_derivative` together."""
        mu, complement = self.inverse_and_complement(eta)
        return mu, complement, self.slope(eta, mu), self.inverse_second_derivative(eta, mu)

    def clip_to_monotone_range(self, bound: Array, eta: Array) -> Array:
        """Clip an interval's ``bound`` to the range around ``eta`` on which the inverse link is monotone."""
        return bound

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"<{self.name} link>"


class Identity(Link):
    """``eta = mu``."""

    def __call__(self, mu: Array) -> Array:
        return mu

    def inverse(self, eta: Array) -> Array:
        return eta

    def slope(self, eta: Array, mu: Array) -> Array:
        return np.ones_like(eta)

    def inverse_second_derivative(self, eta: Array, mu: Array) -> Array:
        return np.zeros_like(eta)


class Log(Link):
    """``eta = log(mu)``."""

    def __call__(self, mu: Array) -> Array:
        return np.log(mu)

    def inverse(self, eta: Array) -> Array:
        return np.exp(eta)

    def slope(self, eta: Array, mu: Array) -> Array:
        return mu

    def inverse_second_derivative(self, eta: Array, mu: Array) -> Array:
        return mu

    def inverse_and_complement(self, eta: Array) -> tuple[Array, Array]:
        return np.exp(np.maximum(eta, -MAX_EXPONENT)), -np.expm1(eta)


class Power(Link):
    """``eta = mu ** exponent``. Except for the exponent -1, ``eta`` must be positive."""

    def __init__(self, exponent: float) -> None:
        self.exponent = exponent

    def __call__(self, mu: Array) -> Array:
        return mu**self.exponent

    def inverse(self, eta: Array) -> Array:
        return 1 / eta if self.exponent == -1 else np.where(eta < 0, np.nan, eta) ** (1 / self.exponent)

    def slope(self, eta: Array, mu: Array) -> Array:
        return mu / (eta * self.exponent)

    def inverse_second_derivative(self, eta: Array, mu: Array) -> Array:
        return mu / eta**2 * ((1 - self.exponent) / self.exponent**2)

    def clip_to_monotone_range(self, bound: Array, eta: Array) -> Array:
        return np.where(bound * eta < 0, np.copysign(0, eta), bound)


class Logit(Link):
    """``eta = log(mu / (1 - mu))``."""

    def __call__(self, mu: Array) -> Array:
        return special.logit(mu)

    def inverse(self, eta: Array) -> Array:
        return 1 / (1 + np.exp(-eta))

    def slope(self, eta: Array, mu: Array) -> Array:
        return np.multiply(*self.inverse_and_complement(eta))

    def inverse_second_derivative(self, eta: Array, mu: Array) -> Array:
        return self.slope(eta, mu) * (1 - 2 * mu)

    def inverse_and_complement(self, eta: Array) -> tuple[Array, Array]:
        odds = np.exp(eta.clip(-MAX_EXPONENT, MAX_EXPONENT))
        mu_complement = 1 / (1 + odds)
        return odds * mu_complement, mu_complement

    def differentiate_inverse(self, eta: Array) -> tuple[Array, Array, Array, Array]:
        mu, complement = self.inverse_and_complement(eta)
        return mu, complement, (slope := mu * complement), slope * (complement - mu)


class Probit(Link):
    """``mu`` is the normal distribution function of ``eta``."""

    def __call__(self, mu: Array) -> Array:
        return special.ndtri(mu)

    def inverse(self, eta: Array) -> Array:
        return special.ndtr(eta)

    def slope(self, eta: Array, mu: Array) -> Array:
        return np.exp(-0.5 * eta.clip(-MAX_PROBIT_ETA, MAX_PROBIT_ETA) ** 2) / np.sqrt(2 * np.pi)

    def inverse_second_derivative(self, eta: Array, mu: Array) -> Array:
        return -eta.clip(-MAX_PROBIT_ETA, MAX_PROBIT_ETA) * self.slope(eta, mu)

    def inverse_and_complement(self, eta: Array) -> tuple[Array, Array]:
        tail_probability = special.ndtr(np.maximum(-np.abs(eta), -MAX_PROBIT_ETA))
        return np.where(eta < 0, tail_probability, 1 - tail_probability), np.where(
            eta < 0, 1 - tail_probability, tail_probability
        )


class CLogLog(Link):
    """``eta = log(-log(1 - mu))``."""

    def __call__(self, mu: Array) -> Array:
        return np.log(-np.log1p(-mu))

    def inverse(self, eta: Array) -> Array:
        return -np.expm1(-np.exp(eta))

    def slope(self, eta: Array, mu: Array) -> Array:
        hazard = self._compute_hazard(eta)
        return hazard * np.exp(-hazard)

    def inverse_second_derivative(self, eta: Array, mu: Array) -> Array:
        return self.slope(eta, mu) * (1 - self._compute_hazard(eta))

    def inverse_and_complement(self, eta: Array) -> tuple[Array, Array]:
        hazard = self._compute_hazard(eta)
        return -np.expm1(-hazard), np.exp(-hazard)

    @staticmethod
    def _compute_hazard(eta: Array) -> Array:
        return np.exp(eta.clip(-MAX_EXPONENT, MAX_CLOGLOG_ETA))


class Cauchit(Link):
    """``mu`` is the Cauchy distribution function of ``eta``."""

    def __call__(self, mu: Array) -> Array:
        return np.where(mu * (1 - mu) == 0, np.inf * (2 * mu - 1), np.tan(np.pi * (mu - 0.5)))

    def inverse(self, eta: Array) -> Array:
        return np.arctan2(1, -eta) / np.pi

    def slope(self, eta: Array, mu: Array) -> Array:
        return 1 / (np.pi * (1 + eta**2))

    def inverse_second_derivative(self, eta: Array, mu: Array) -> Array:
        return -2 * np.pi * eta * self.slope(eta, mu) ** 2

    def inverse_and_complement(self, eta: Array) -> tuple[Array, Array]:
        return self.inverse(eta), self.inverse(-eta)


class LogFailure(Link):
    """``eta = log(mu / (mu + theta))``, the canonical link of the negative binomial."""

    name = "canonical"

    def __init__(self, theta: float) -> None:
        self.theta = theta

    def __call__(self, mu: Array) -> Array:
        return -np.log1p(self.theta / mu)

    def inverse(self, eta: Array) -> Array:
        return self.theta / np.expm1(np.where(eta > 0, np.nan, -eta))

    def slope(self, eta: Array, mu: Array) -> Array:
        return mu * (1 + mu / self.theta)

    def clip_to_monotone_range(self, bound: Array, eta: Array) -> Array:
        return np.where(bound > 0, -0.0, bound)


LINKS: dict[str, Link] = {
    "identity": Identity(),
    "log": Log(),
    "logit": Logit(),
    "probit": Probit(),
    "cloglog": CLogLog(),
    "cauchit": Cauchit(),
    "inverse": Power(-1),
    "inverse_squared": Power(-2),
    "sqrt": Power(0.5),
}


def as_link(link: Link | type[Link] | str, canonical: Link) -> Link:
    """Resolve a link instance, class or name to a `Link`. The name ``"canonical"`` gives ``canonical``."""
    if isinstance(link, type) and issubclass(link, Link):
        return link()
    if isinstance(link, Link):
        return link
    check_choice("link", link, [*LINKS, "canonical"])
    return LINKS.get(str(link), canonical)

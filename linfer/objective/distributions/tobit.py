"""A Gaussian response that is censored on either side (Tobin 1958)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from ...errors import LinferError, format_list
from ...runtime import Array
from ..links import LINKS, Link
from ..losses import Observations
from .base import MAIN_PART, Average, Distribution, LogDensity, Parameter, Start, UnitScale

LIMIT_KEYS = ("~lower", "~upper")  # the columns of limits that vary by row
LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2


@dataclass(eq=False)
class Tobit(Distribution):
    """The predictors are the latent mean and the log variance. A limit applies unless the rows have a column for it."""

    lower: float
    upper: float
    models_dispersion: bool = False

    @cached_property
    def parameters(self) -> list[Parameter]:  # type: ignore[override]
        return [
            Parameter(MAIN_PART, None, UnitScale()),
            Parameter("scale", "scale", UnitScale("log", "ratio"), self.models_dispersion),
        ]

    @property
    def name(self) -> str:
        return "Censored Gaussian (identity)"

    @property
    def output_names(self) -> list[str]:
        return ["latent", "scale"]

    def read_limits(self, rows: Observations) -> tuple[Any, Any]:
        return rows.columns.get(LIMIT_KEYS[0], self.lower), rows.columns.get(LIMIT_KEYS[1], self.upper)

    def compute_log_density(self, rows: Observations, eta: Array, needs_information: bool) -> LogDensity:
        (lower, upper), inverse_sd = self.read_limits(rows), np.exp(-eta[1] / 2)
        z = (rows.y - eta[0]) * inverse_sd
        value, is_observed = -(z * z + eta[1]) / 2 - LOG_ROOT_TWO_PI, (rows.y > lower) & (rows.y < upper)
        slope, curvature = z.copy(), np.ones(len(z))  # minus the first two derivatives of the log density in z
        censored = np.flatnonzero(~is_observed)
        sign = np.where((rows.y <= lower)[censored], 1.0, -1.0)
        distance = sign * z[censored]
        value[censored] = special.log_ndtr(distance)
        ratio = np.sqrt(2 / np.pi) / special.erfcx(-distance / np.sqrt(2))  # the inverse Mills ratio
        slope[censored], curvature[censored] = -sign * ratio, ratio * (distance + ratio)
        cross = (curvature * z + slope) / 2
        score = np.array([slope * inverse_sd, (slope * z - is_observed) / 2])
        return LogDensity(value, score, np.array([curvature * inverse_sd**2, cross * inverse_sd, cross * z / 2]))

    def list_starts(self, average: Average) -> list[Start]:
        mean = average(lambda chunk: chunk.y)
        return [Start(np.array([mean, np.log(average(lambda chunk: (chunk.y - mean) ** 2))]))]

    def get_difference_scales(self, eta: Array) -> Array:
        return np.array([np.exp(eta[1] / 2), np.ones(eta.shape[1])])

    def compute_mean(self, rows: Observations, eta: Array) -> Array:
        (lower, upper), sd = self.read_limits(rows), np.exp(eta[1] / 2)

        def compute_excess(limit: Any) -> Array:
            """Return what the mean of ``max(y, limit)`` adds to ``max(mean, limit)``."""
            distance = np.minimum(np.abs(limit - eta[0]) / sd, np.finfo(float).max)
            return sd * (np.exp(-distance * distance / 2 - LOG_ROOT_TWO_PI) - distance * special.ndtr(-distance))

        return (np.clip(eta[0], lower, upper) + compute_excess(lower) - compute_excess(upper))[None]

    def get_mean_link(self) -> Link:
        return LINKS["identity"]

    def compute_cdf(self, rows: Observations, eta: Array, values: Array) -> Array:
        lower, upper = self.read_limits(rows)
        return np.where(values >= upper, 1.0, (values >= lower) * special.ndtr((values - eta[0]) * np.exp(-eta[1] / 2)))

    def compute_left_limit(self, rows: Observations, eta: Array, values: Array) -> Array:
        lower, upper = self.read_limits(rows)
        return np.where(values > upper, 1.0, (values > lower) * special.ndtr((values - eta[0]) * np.exp(-eta[1] / 2)))

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Array) -> Array:
        return np.clip(rng.normal(eta[0], np.exp(eta[1] / 2)), *self.read_limits(rows))

    def validate_response(self, rows: Observations, name: str) -> None:
        lower, upper = self.read_limits(rows)
        if np.any(lower >= upper):
            raise LinferError("lower must be less than upper in every row. Correct the limits.")
        for side, is_beyond in (("below lower", rows.y < lower), ("above upper", rows.y > upper)):
            if is_beyond.any():
                raise LinferError(
                    f"{name!r} has values {side}=, such as {format_list(np.unique(rows.y[is_beyond]), 3)}. Correct the "
                    "limit, set it to None, or clip the response if those values mean censored."
                )

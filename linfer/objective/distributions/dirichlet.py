"""The Dirichlet distribution of shares, with a log link for each concentration."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from ...linalg.stacked import list_pairs
from ...runtime import Array
from ..extended_families import trigamma
from ..links import LINKS, Link
from ..losses import Observations
from .base import MAIN_PART, Average, Distribution, LogDensity, Parameter, Start, UnitScale


@dataclass(eq=False)
class Dirichlet(Distribution):
    """The response (k, n) holds the ``shares``, which are rescaled to sum to exactly 1."""

    shares: list[str]

    @cached_property
    def parameters(self) -> list[Parameter]:  # type: ignore[override]
        return [Parameter(MAIN_PART, share, UnitScale("log", "concentration ratio")) for share in self.shares]

    @property
    def name(self) -> str:
        return "Dirichlet (log)"

    @property
    def output_labels(self) -> list[Any]:
        return self.shares

    @property
    def output_names(self) -> list[str]:
        return ["precision"]

    def compute_log_density(self, rows: Observations, eta: Array, needs_information: bool) -> LogDensity:
        log_shares, concentrations = np.log(rows.y / rows.y.sum(axis=0)), np.exp(eta)
        total, (left, right) = concentrations.sum(axis=0), list_pairs(len(eta))
        value = special.gammaln(total) + ((concentrations - 1) * log_shares - special.gammaln(concentrations)).sum(
            axis=0
        )
        score = concentrations * (special.digamma(total) - special.digamma(concentrations) + log_shares)
        if not needs_information:
            return LogDensity(value, score, None)
        information = -concentrations[left] * concentrations[right] * trigamma(total)
        information[left == right] += concentrations**2 * trigamma(concentrations) - score
        return LogDensity(value, score, information)

    def list_starts(self, average: Average) -> list[Start]:
        means, squares = average(lambda chunk: np.array([chunk.y, chunk.y**2]))
        precision = (means * (1 - means)).sum() / (squares - means**2).sum() - 1
        return [Start(np.log(means * max(precision, 1.0)))]

    def compute_mean(self, rows: Observations, eta: Array) -> Array:
        return np.asarray(special.softmax(eta, axis=0))

    def compute_outputs(self, rows: Observations, eta: Array, which: str) -> Array:
        if which == "precision":
            return np.exp(eta).sum(axis=0, keepdims=True)
        return eta if which == "link" else self.compute_mean(rows, eta)

    def get_mean_link(self) -> Link:
        return LINKS["logit"]

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Array) -> Array:
        concentrations = np.exp(eta)  # a gamma variable of a small shape underflows, but its logarithm does not
        logs = np.log(rng.standard_gamma(concentrations + 1)) + np.log(rng.random(eta.shape)) / concentrations
        return np.maximum(special.softmax(logs, axis=0), np.finfo(float).tiny)

"""Methods that check a fitted distribution against the response."""

from __future__ import annotations

from typing import Any

import pandas as pd

from ..inference import response_distribution
from ..report.rootogram import plot_rootogram
from .core import CoreResults
from .lazy import map_by_partition


class DistributionChecks(CoreResults):
    """Probabilities, simulation, quantile residuals and the rootogram. All are given any random effects."""

    @map_by_partition
    def predict_probabilities(
        self, new: Any = None, values: Any = None, *, offset: Any = None, exposure: Any = None, weights: Any = None
    ) -> pd.DataFrame:
        """Return each row's probability of each of ``values``, for a discrete response.

        Parameters
        ----------
        new, offset, exposure, weights
            As in `get_prediction`.
        values : sequence, optional
            Counts, or the levels of an ordinal response. The default is every one up to the largest in the fit.
        """
        row_options = {"offset": offset, "exposure": exposure, "weights": weights}
        return response_distribution.predict_probabilities(self._fit, new, values, row_options)

    def simulate(
        self, new: Any = None, *, seed: int = 0, offset: Any = None, exposure: Any = None, weights: Any = None
    ) -> Any:
        """Return a random response for each row of ``new``, or of the fit, at the estimates."""
        row_options = {"offset": offset, "exposure": exposure, "weights": weights}
        return response_distribution.simulate_responses(self._fit, new, seed, row_options)

    def resid_quantile(self, seed: int = 0) -> pd.Series:
        """Return quantile residuals, which are standard normal under a correctly specified model.

        For counts they are randomised, using ``seed``.
        """
        return pd.Series(
            response_distribution.compute_quantile_residuals(self._fit, seed),
            self._fit.require_in_memory_data("").model_frame.index.view(),
        )

    def plot_rootogram(self, max_count: int | None = None, *, ax: Any = None) -> Any:
        """Plot the observed against the expected frequency of each count, up to ``max_count``, and return the figure.

        A bar that ends below zero marks a count that is more frequent than the model expects.
        """
        return plot_rootogram(self._fit, max_count, ax)

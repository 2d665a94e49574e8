"""Results of models with absorbed effects or instruments."""

from __future__ import annotations

import pandas as pd

from ..errors import LinferError
from ..inference.absorbed.effects import label_effects
from ..inference.absorbed.prediction import AbsorbedPrediction
from ..inference.goodness import compute_within_rsquared
from ..inference.wald import Test
from .regression import LeastSquaresResults, Results


class AbsorbedResults(Results):
    """Results of a model with absorbed effects. ``params`` holds the other terms."""

    _prediction_class = AbsorbedPrediction

    @property
    def fixed_effects(self) -> dict[str, pd.Series]:
        """The effects by level, under each factor's name. The slopes of ``g[t]`` are under ``"g[t]"``.

        Only their sums are identified. The first factor holds the intercept, and each later one is zero at its first
        level in each connected component.
        """
        return label_effects(self._fit)


class AbsorbedLeastSquaresResults(AbsorbedResults, LeastSquaresResults):
    """Results of least squares with absorbed effects."""

    @property
    def rsquared_within(self) -> float:
        """The fraction that the terms explain of the sum of squares that the effects leave."""
        return compute_within_rsquared(self._fit)


class InstrumentalResults(LeastSquaresResults):
    """Results of two-stage least squares. Every test uses the covariance type of the fit."""

    @property
    def first_stage(self) -> dict[str, LeastSquaresResults]:
        """The regression of each endogenous column on the instruments and the other terms, by name."""
        return {name: fit.kind.create_results(fit) for name, fit in self._fit.get_statistic("first_stages").items()}

    def test_weak_instruments(self) -> pd.DataFrame:
        """Return each first stage's F test of the instruments: ``statistic``, ``df_num``, ``df_denom``, ``pvalue``."""
        tests = self._fit.get_statistic("instrument_strength")
        return pd.DataFrame(
            [(test.fvalue, test.df_num, test.df_denom, test.pvalue) for test in tests.values()],
            list(tests),
            ["statistic", "df_num", "df_denom", "pvalue"],
        )

    def test_endogeneity(self) -> Test:
        """Run the Wu-Hausman test of the hypothesis that least squares is consistent too."""
        return self._fit.get_statistic("endogeneity")

    def test_overidentification(self) -> Test:
        """Test that the instruments agree: by Sargan's test or, under a robust covariance, by Hansen's."""
        if (test := self._fit.get_statistic("overidentification")) is None:
            raise LinferError("The test of overidentification needs more instruments than endogenous regressors.")
        return test

    def anderson_rubin_interval(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the confidence set of the endogenous coefficient that is valid however weak the instruments are.

        It has a row, ``ci_lower`` and ``ci_upper``, for each interval. Weak instruments can give infinite bounds or two
        rows, and instruments that disagree can give none.
        """
        if (test := self._fit.get_statistic("anderson_rubin")) is None:
            raise LinferError(
                "An Anderson-Rubin interval needs one endogenous column, and a covariance that can test all the "
                "instruments. Use conf_int()."
            )
        return pd.DataFrame(test.find_intervals(alpha), columns=["ci_lower", "ci_upper"])


class AbsorbedInstrumentalResults(InstrumentalResults, AbsorbedLeastSquaresResults):
    """Results of two-stage least squares with absorbed effects."""

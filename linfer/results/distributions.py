"""Results of zero-inflated, hurdle, dispersion, ordinal, Dirichlet and Tobit models."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..data.rows import Chunk
from ..errors import LinferError, check_choice
from ..inference import means, wald
from ..inference.curves import BandOptions, compute_curves
from ..inference.fit import Fit
from ..inference.parts import comparison
from ..inference.parts import means as part_means
from ..inference.parts.prediction import DistributionPrediction, get_distribution, resolve_output
from ..objective.distributions.family import FamilyDistribution
from ..objective.families import Family
from ..report import plots
from ..report.term_plots import plot_terms
from ..runtime import Array
from .checking import DistributionChecks
from .lazy import map_by_partition
from .mixed import RandomEffectResults
from .regression import LikelihoodResults


class DistributionResults(LikelihoodResults, DistributionChecks):
    """Results of a model with several linear predictors. A coefficient outside the first has its part as a prefix.

    ``predict`` gives the mean of the response, and takes a part's name as ``which``. ``deviance`` is ``-2 llf``.
    """

    _prediction_class = DistributionPrediction

    @cached_property
    def _reported_names(self) -> pd.Index:
        return self._names[self._fit.reported_mask]

    def _label_coefficients(self, values: Array) -> Any:
        return pd.Series(values[self._fit.reported_mask], self._reported_names.view(), copy=True)

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of the coefficients, which allows for any estimated shape or dispersion."""
        return super().cov_params().loc[self._reported_names, self._reported_names]

    def conf_int(self, alpha: float = 0.05, method: str | None = None) -> pd.DataFrame:
        """Return Wald or profile likelihood intervals; see `Results.conf_int`."""
        return super().conf_int(alpha, method).loc[self._reported_names]

    def _expand_hypotheses(self, hypotheses: Any) -> Any:
        """Return ``hypotheses``, in which any matrix also has columns for the coefficients that ``params`` omits."""
        if isinstance(hypotheses, tuple) and len(hypotheses) == 2 and not isinstance(hypotheses[0], str):
            return self._expand_hypotheses(hypotheses[0]), hypotheses[1]
        matrix = np.atleast_2d(hypotheses)
        if matrix.dtype.kind not in "biuf" or matrix.shape[1] != len(self._reported_names):
            return hypotheses
        return matrix @ np.eye(len(self._names))[self._fit.reported_mask]

    def t_test(self, hypotheses: Any) -> wald.Contrasts:
        """Test each hypothesis separately; see `Results.t_test`."""
        return super().t_test(self._expand_hypotheses(hypotheses))

    def wald_test(self, hypotheses: Any, use_f: bool | None = None, *, scalar: bool = True) -> wald.Test:
        """Test hypotheses jointly; see `Results.wald_test`."""
        return super().wald_test(self._expand_hypotheses(hypotheses), use_f, scalar=scalar)

    def _get_constant(self, label: str) -> float | None:
        """Return the linear predictor ``label`` if it is a constant that ``params`` omits."""
        pairs = zip(get_distribution(self._fit).parameters, self._fit.predictors, strict=True)
        starts = [
            predictor.start for parameter, predictor in pairs if parameter.label == label and not parameter.is_reported
        ]
        return float(self._fit.params[starts[0]]) if starts else None

    @property
    def scale(self) -> float:
        """The dispersion, by maximum likelihood; for Tobit, the variance. It is 1 where the family fixes it."""
        if (log_scale := self._get_constant("scale")) is not None:
            return float(np.exp(log_scale))
        if any(parameter.label == "scale" for parameter in get_distribution(self._fit).parameters):
            raise LinferError("The dispersion differs between rows. Use predict(which='scale').")
        return 1.0

    @property
    def family(self) -> Family:
        """The family of the counts or amounts, with its shape if that is one estimated number."""
        loss = get_distribution(self._fit)
        if not isinstance(loss, FamilyDistribution):
            raise AttributeError("family")
        base: Any = loss.base
        shape = self._get_constant(base.shape_name) if base.estimated_shapes else None
        return copy.copy(base) if shape is None else base.with_unconstrained_shape(shape)

    def _compute_residuals(self, kind: str) -> Any:
        fit, loss = self._fit, get_distribution(self._fit)

        def compute_residuals(chunk: Chunk) -> Array:
            observed = chunk.y == np.arange(len(fit.output_labels))[:, None] if loss.has_thresholds else chunk.y
            residuals = observed - loss.compute_mean(chunk, fit.compute_eta(chunk))
            return residuals if fit.output_labels else residuals[0]

        return self._map_rows(compute_residuals, fit.output_labels or None)

    def marginal_means(
        self, term: Any, *, at: Mapping[str, Any] | None = None, which: str = "response", alpha: float = 0.05
    ) -> pd.DataFrame:
        """Return the prediction by level, at each linear predictor's average; see `Results.marginal_means`."""
        return part_means.compute_marginal_means(self._fit.select_groupings(), term, dict(at or {}), which, alpha)

    def t_test_pairwise(
        self, term: Any, method: str = "tukey", *, at: Mapping[str, Any] | None = None, which: str | None = None
    ) -> means.Pairwise:
        """Test the differences between `marginal_means`: of the response or, in an ordinal model, of the link."""
        fit = self._fit.select_groupings()
        which = resolve_output(fit, which or ("link" if fit.output_labels else "response"))
        index, values, gradients, _ = part_means.evaluate_cells(fit, term, dict(at or {}), which)
        if len(values) > 1:
            raise LinferError("Pairwise tests need one number for each level. Use get_margeff for each share or level.")
        return means.test_differences(fit, index, values[0], gradients[0], method)

    def _select_part(self, part: Any) -> Fit:
        labels = [predictor.label for predictor in self._fit.predictors]
        check_choice("part", part, dict.fromkeys([None, *labels]))
        return self._fit.select_predictor(0 if part is None else labels.index(part))

    def predict_smooth(
        self,
        term: str | None = None,
        at: Any = None,
        *,
        part: Any = None,
        alpha: float = 0.05,
        simultaneous: bool = False,
    ) -> pd.DataFrame:
        """Return a smooth of the linear predictor ``part``, by default the first; see `Results.predict_smooth`."""
        return compute_curves(self._select_part(part), term, at, BandOptions(alpha, simultaneous, False))

    def plot_terms(
        self, terms: Any = None, *, part: Any = None, alpha: float = 0.05, simultaneous: bool = False, ax: Any = None
    ) -> Any:
        """Plot the terms of the linear predictor ``part``, by default the first; see `Results.plot_terms`."""
        self._fit.require_in_memory_data("This plot")
        return plot_terms(self._select_part(part), terms, "link", False, BandOptions(alpha, simultaneous, False), ax)

    def plot_diagnostics(self) -> Any:
        """Plot the quantile residuals against the first linear predictor and against normal quantiles."""
        return plots.plot_quantile_residuals(self._fit.with_representative_rows())


class OrdinalResults(DistributionResults):
    """Results of an ordinal regression. A positive coefficient favours the higher levels."""

    def test_proportional_odds(self) -> pd.DataFrame:
        """Test each term, and all together, against separate coefficients at each threshold."""
        return comparison.test_proportional_odds(self._fit)


class DirichletResults(DistributionResults):
    """Results of a Dirichlet regression. ``params`` has a column for each share."""

    def _label_coefficients(self, values: Array) -> pd.DataFrame:
        shares = self._fit.output_labels
        return pd.DataFrame(values.reshape(len(shares), -1).T, self._fit.spec.names, shares, copy=True)


class MixedDistributionResults(DistributionResults, RandomEffectResults):
    """Results of a model with several linear predictors and random effects."""

    @map_by_partition
    def predict(
        self,
        new: Any = None,
        which: str = "response",
        *,
        offset: Any = None,
        exposure: Any = None,
        random_effects: bool = True,
    ) -> Any:
        """Return predictions with the random effects, which are zero for a new level, or without them."""
        check_choice("random_effects", random_effects, (True, False))
        fit = self._fit if random_effects else self._fit.select_groupings()
        return DistributionPrediction(fit, new, which, {"offset": offset, "exposure": exposure}, False).predicted_mean


class MixedOrdinalResults(MixedDistributionResults, OrdinalResults):
    """Results of an ordinal regression with random effects."""

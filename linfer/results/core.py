"""The base results class: estimates, fit statistics, residuals, predictions, tests and the summary."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from ..data.rows import Chunk
from ..errors import check_choice
from ..inference import wald
from ..inference.coefficients import compute_default_bounds, compute_default_statistics, compute_wald_bounds
from ..inference.distributions import compute_two_sided_pvalue
from ..inference.evaluation import evaluate_fit
from ..inference.fit import Fit
from ..inference.prediction import Prediction
from ..inference.profile import compute_profile_intervals
from ..inference.requirements import require_valid_inference
from ..inference.residuals import compute_residuals
from ..inference.smooths import add_selection_uncertainty
from ..io import archive
from ..report.summary import build_summary
from ..report.tables import Report
from ..runtime import Array
from ..statsmodels_hints import AttributeHintMixin, validate_keywords
from .lazy import map_by_partition


@lru_cache(maxsize=8)
def _get_name_index(names: tuple[str, ...]) -> pd.Index:
    """Return a cached index of ``names``, so that repeated fits share its hash table."""
    return pd.Index(names, object)


class Immutable(AttributeHintMixin):
    """Mixin that forbids setting and deleting attributes. Results return every Series or frame as a copy."""

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"Results are immutable, so {name!r} cannot be set.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Results are immutable, so {name!r} cannot be deleted.")


class CoreResults(Immutable):
    """Attributes and methods common to all fitted models."""

    _prediction_class: type[Prediction] = Prediction

    def __init__(self, fit: Fit) -> None:
        self.__dict__["_stored_fit"] = fit

    @property
    def _fit(self) -> Fit:
        """The `Fit`. Each access schedules a check of the training data, which the caller may have modified."""
        fit: Fit = self.__dict__["_stored_fit"]
        if fit.data is not None and fit.data.snapshot is not None:
            fit.data.snapshot.schedule_verification()
        return fit

    @cached_property
    def _names(self) -> pd.Index:
        return _get_name_index(tuple(self._fit.names))

    def _label_coefficients(self, values: Array) -> pd.Series:
        """Return a copy of ``values`` (p,) indexed by coefficient name."""
        return pd.Series(values.copy(), self._names.view(), copy=False)

    @map_by_partition
    def _map_rows(self, function: Callable[[Chunk], Array], columns: Any = None) -> Any:
        """Apply ``function`` to the training rows. Return a Series, or a frame if ``columns`` is given."""
        index = self._fit.require_in_memory_data("This result").model_frame.index.view()
        values = self._fit.rows.map_concatenate(function)
        return (
            pd.Series(values, index, copy=False)
            if columns is None
            else pd.DataFrame(values.T, index, columns, copy=False)
        )

    # Estimates

    @property
    def params(self) -> pd.Series:
        """Estimated coefficients: NaN for an aliased column, and infinite under separation."""
        return self._label_coefficients(self._fit.params)

    @property
    def bse(self) -> pd.Series:
        """Standard errors of the coefficients, from the covariance type requested in ``fit()``."""
        return self._label_coefficients(self._fit.bse)

    @property
    def tvalues(self) -> pd.Series:
        """``params / bse``: t statistics if the dispersion is estimated, and z statistics if it is known."""
        require_valid_inference(self._fit, "Tests and p-values")
        with np.errstate(all="ignore"):
            return self._label_coefficients(self._fit.params / self._fit.bse)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values of `tvalues` or, for Firth's method, of the penalised likelihood-ratio tests."""
        fit = self._fit
        require_valid_inference(fit, "Tests and p-values")
        return self._label_coefficients(compute_two_sided_pvalue(compute_default_statistics(fit), fit.coefficient_df))

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of the coefficients."""
        require_valid_inference(self._fit, "A covariance", "posterior")
        matrix, is_undefined = self._fit.covariance.to_array(), ~self._fit.finite_mask
        matrix[is_undefined] = matrix[:, is_undefined] = np.nan
        return pd.DataFrame(matrix, self._names.view(), self._names.view(), copy=False)

    def conf_int(self, alpha: float = 0.05, method: str | None = None) -> pd.DataFrame:
        """Return confidence intervals for the coefficients, with the bounds in columns 0 and 1.

        Parameters
        ----------
        alpha : float
            The intervals have level ``1 - alpha``.
        method : {"wald", "profile"}, optional
            ``"wald"`` is ``params ± t * bse``, and ``"profile"`` inverts the likelihood-ratio test. The default is
            ``"profile"`` for Firth's method, and otherwise ``"wald"``.
        """
        check_choice("method", method, (None, "wald", "profile"))
        fit = self._fit
        require_valid_inference(fit, "Confidence intervals", "posterior")
        bound_functions = {
            None: compute_default_bounds,
            "wald": compute_wald_bounds,
            "profile": compute_profile_intervals,
        }
        return pd.DataFrame(bound_functions[method](fit, alpha), self._names.view())

    @property
    def scale(self) -> float:
        """Dispersion: Pearson's chi-square divided by `df_resid`, or 1 if the family fixes it."""
        return float(self._fit.scale)

    @property
    def cov_type(self) -> str:
        """Name of the covariance estimator used for all standard errors, tests and intervals."""
        return "nonrobust" if self._fit.robust is None else self._fit.robust.label

    # Fit statistics

    @property
    def nobs(self) -> float:
        """Number of observations: the rows with positive weight, counted with their frequency weights."""
        return self._fit.nobs

    @property
    def df_model(self) -> float:
        """Model degrees of freedom: the (effective) number of coefficients, excluding the intercept."""
        return self._fit.df_model

    @property
    def df_resid(self) -> float:
        """Residual degrees of freedom: `nobs` minus the (effective) number of coefficients."""
        return self._fit.df_resid

    @property
    def converged(self) -> bool:
        """Whether the solver converged. False only for the results attached to a `ConvergenceError`."""
        return self._fit.estimate.converged

    @property
    def n_iter(self) -> int:
        """Number of solver iterations over the full data."""
        return len(self._fit.estimate.history)

    @property
    def history(self) -> pd.DataFrame:
        """The ``deviance`` at each iteration or, for backfitting, at each cycle with its relative ``change``.

        For the interior-point method the column contains the duality gap, and for the perceptron the
        misclassifications.
        """
        estimate = self._fit.estimate
        cycles = [] if estimate.smoothing is None else estimate.smoothing.cycles
        frame = (
            pd.DataFrame(cycles, columns=["deviance", "change"])
            if cycles
            else pd.DataFrame({"deviance": estimate.history})
        )
        return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="cycle" if cycles else "iteration"))

    # Fitted values and residuals

    @property
    def fittedvalues(self) -> pd.Series:
        """Fitted means of the training rows, on the response scale."""
        return self.predict()

    def _compute_residuals(self, kind: str) -> pd.Series:
        fit = self._fit
        fit.require_training_data("Residuals")
        return self._map_rows(lambda chunk: compute_residuals(fit, chunk, kind))

    @property
    def resid_response(self) -> pd.Series:
        """Response residuals: the response minus `fittedvalues`."""
        return self._compute_residuals("response")

    resid = resid_response

    # Prediction

    @validate_keywords
    @map_by_partition
    def predict(
        self, new: Any = None, which: str = "response", *, offset: Any = None, exposure: Any = None
    ) -> pd.Series:
        """Return one prediction per input row. Rows with missing values give NaN.

        Parameters
        ----------
        new : DataFrame or dict, optional
            New data; a matrix for a model fitted to arrays. Defaults to the training data.
        which : {"response", "link"}
            Predict the mean or the linear predictor. ``"mean"`` and ``"linear"`` are the respective aliases.
        offset, exposure : str, Series or array, optional
            A column name or values. Required if the model received them as values. If the model received a column
            name, that column is read from ``new``.
        """
        return self._prediction_class(
            self._fit, new, which, {"offset": offset, "exposure": exposure}, False
        ).predicted_mean

    @validate_keywords
    @map_by_partition
    def get_prediction(
        self,
        new: Any = None,
        which: str = "response",
        *,
        offset: Any = None,
        exposure: Any = None,
        weights: Any = None,
        unconditional: bool = False,
    ) -> Prediction:
        """Return predictions with standard errors and intervals.

        Parameters
        ----------
        new, which, offset, exposure
            As in `predict`.
        weights : str, Series or array, optional
            Precision weights or numbers of trials of the new observations. Defaults to the model's weight column if
            ``new`` contains it, and otherwise to 1.
        unconditional : bool
            Whether the intervals allow for the uncertainty of the smoothing parameters.

        Returns
        -------
        Prediction
            Call ``summary_frame(alpha)`` for a table.
        """
        fit = add_selection_uncertainty(self._fit) if unconditional else self._fit
        return self._prediction_class(fit, new, which, {"offset": offset, "exposure": exposure, "weights": weights})

    def evaluate(
        self, new: Any, *, offset: Any = None, exposure: Any = None, weights: Any = None, freq_weights: Any = None
    ) -> pd.Series:
        """Score the predictions on new data that include the response.

        For a model fitted to arrays, pass ``(y, X)`` as ``new``.

        Returns
        -------
        Series
            ``nobs``, ``rsquared`` (``1 - sum((y - prediction)²) / sum((y - mean(y))²)`` on the new rows),
            ``rmse``, ``mae``, ``deviance`` and ``mean_deviance``.
        """
        row_options = {"offset": offset, "exposure": exposure, "weights": weights, "freq_weights": freq_weights}
        return evaluate_fit(self._fit, new, row_options)

    # Tests

    def t_test(self, hypotheses: Any) -> wald.Contrasts:
        """Test each hypothesis separately with a t or z test.

        Parameters
        ----------
        hypotheses : str, list of str, matrix, or (matrix, values)
            For example ``"x1 = 0"`` or ``"a = b, c = 2"``. A nonlinear function, such as
            ``"-x / (2 * I(x^2)) = 40"``, uses the delta-method standard error ``sqrt(g' V g)``.
        """
        return wald.t_test(self._fit, hypotheses)

    def wald_test(self, hypotheses: Any, use_f: bool | None = None, *, scalar: bool = True) -> wald.Test:
        """Test hypotheses jointly with the Wald statistic ``(R b - q)' (R V R')⁻¹ (R b - q)``.

        Parameters
        ----------
        hypotheses : str, list of str, matrix, or (matrix, values)
            As in `t_test`.
        use_f : bool, optional
            True for an F test, False for a chi-square test. The default is F if the dispersion is estimated, and
            chi-square if it is known.
        scalar : bool
            Must be True. The statistic is always a scalar, as with statsmodels' ``scalar=True``.
        """
        check_choice("scalar", scalar, [True])
        return wald.wald_test(self._fit, hypotheses, use_f)

    def f_test(self, hypotheses: Any) -> wald.Test:
        """Run `wald_test` with ``use_f=True``."""
        return self.wald_test(hypotheses, use_f=True)

    # Output

    def summary(self, exponentiate: bool = False, *, alpha: float = 0.05) -> Report:
        """Return the model summary.

        Parameters
        ----------
        exponentiate : bool
            Show odds ratios or rate ratios instead of coefficients.
        alpha : float
            The intervals have level ``1 - alpha``.

        Returns
        -------
        Report
            Print it, or call ``as_html``, ``as_latex``, ``as_markdown`` or ``as_frame``.
        """
        return build_summary(self._fit, alpha, exponentiate)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the model to ``path`` as plain data, without the training rows. Load it with `linfer.load`."""
        archive.write_archive(path, self._fit.drop_training_data())

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()

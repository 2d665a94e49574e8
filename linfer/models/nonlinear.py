"""Nonlinear least squares: the model class and its constructor."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..data.rows import Chunk
from ..data.text import quote_name
from ..errors import LinferError, check_choice, check_number, format_count, format_list
from ..formula.nonlinear import NonlinearFormula
from ..inference.covariance.choice import HETEROSKEDASTICITY_ROBUST_TYPES
from ..inference.fit import Fit
from ..inference.model_kind import Description, ModelKind, format_iteration_limit
from ..linalg.nonlinear_design import NonlinearDesign
from ..objective.families import Gaussian
from ..objective.losses import Likelihood
from ..objective.robust import MEstimatorLoss, RobustLoss
from ..results.losses import NonlinearResults, RobustNonlinearResults
from ..runtime import Array
from ..solvers.irls import Control
from ..solvers.nonlinear import solve_nonlinear_least_squares
from ..solvers.problem import Solver
from ..statsmodels_hints import validate_keywords
from .base import Model, collect_row_options, get_caller_variables
from .fitting import finalize_results, resolve_start_params
from .likelihood_kind import LikelihoodKind
from .preparation import ModelData
from .robust import RobustKind, as_robust_loss


class _NonlinearMixin(ModelKind):
    """Behaviour shared by nonlinear models under any loss."""

    is_nonlinear = True

    def select_solver(self, method: str) -> Solver:
        return solve_nonlinear_least_squares

    def list_warnings(self, fit: Fit) -> list[str]:
        warnings = super().list_warnings(fit)
        design = fit.spec.design
        coef = fit.estimate.coef
        assert isinstance(design, NonlinearDesign)
        if (is_on_bound := (coef == design.lower_bounds) | (coef == design.upper_bounds)).any():
            names = format_list(np.array(fit.names)[is_on_bound].tolist())
            warnings.append(
                f"The estimate of {names} lies on a bound, so standard errors and Wald tests are unreliable."
            )
        return warnings

    def explain_nonconvergence(self, fit: Fit) -> str:
        remedy = "use better start values" if fit.method == "lm" else "use better start values, or omit method="
        return format_iteration_limit(fit, remedy)


class NonlinearKind(_NonlinearMixin, LikelihoodKind, name="nonlinear"):
    """Nonlinear least squares."""

    def create_results(self, fit: Fit) -> NonlinearResults:
        return NonlinearResults(fit)


class RobustNonlinearKind(_NonlinearMixin, RobustKind, name="robust_nonlinear"):
    """A nonlinear model under a robust loss."""

    def create_results(self, fit: Fit) -> RobustNonlinearResults:
        return RobustNonlinearResults(fit)

    def describe(self, fit: Fit) -> Description:
        return super().describe(fit)._replace(title="Robust nonlinear regression")


class NonlinearModel(Model):
    """A nonlinear regression model, defined by a function, start values and parameter bounds."""

    _constructor_name = "nls"
    _supports_penalties = False
    _default_control = Control(2000)

    def __init__(self, source: NonlinearFormula, loss: Any, options: Mapping[str, Any]) -> None:
        self._kind = NonlinearKind() if loss is None else RobustNonlinearKind()
        self._loss = Likelihood(Gaussian()) if loss is None else MEstimatorLoss(as_robust_loss(loss))
        self._supported_cov_types = (
            "nonrobust",
            *HETEROSKEDASTICITY_ROBUST_TYPES,
            *(("HC2", "HC3", "CR2") if loss is None else ()),
        )
        super().__init__(source, options)

    def _validate_data(self, model_data: ModelData) -> ModelData:
        """Check that there are enough observations and that the function is finite at the start values."""
        rows, design = model_data.rows, model_data.spec.design
        assert isinstance(design, NonlinearDesign)
        if rows.nobs < design.size:
            raise LinferError(
                f"{format_count(rows.nobs, 'observation')} cannot identify {design.size} parameters. "
                "Use fewer parameters."
            )

        def find_nonfinite_rows(chunk: Chunk) -> tuple[int, list[str]]:
            """Return the number of rows with a non-finite squared prediction, and the first one's column values."""
            nonfinite_indices = np.flatnonzero(~np.isfinite(chunk.compute_eta(design.params) ** 2))
            examples = [
                " and ".join(f"{key} is {chunk.columns[key][i]:g}" for key in design.keys)
                for i in nonfinite_indices[:1]
            ]
            return len(nonfinite_indices), examples

        nonfinite_count, first_example = rows.map_reduce(
            find_nonfinite_rows, merge=lambda a, b: (a[0] + b[0], a[1] or b[1])
        )
        if nonfinite_count:
            start = ", ".join(
                f"{name} = {value:g}" for name, value in zip(model_data.spec.names, design.params, strict=True)
            )
            example = f", for example where {first_example[0]}" if first_example[0] else ""
            raise LinferError(
                f"The model function or its square is not finite at the start values {start} in "
                f"{format_count(nonfinite_count, 'row')}{example}. Use different start values."
            )
        return model_data

    @validate_keywords
    def fit(
        self,
        method: str | None = None,
        *,
        penalty: Any = None,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        cluster: Any = None,
        start_params: Any = None,
        maxiter: int | None = None,
        tol: float | None = None,
    ) -> NonlinearResults:
        """Minimise the weighted sum of squared residuals, or their robust loss.

        Parameters
        ----------
        method : {"lm", "gauss-newton", "newton"}, default "lm"
            Levenberg-Marquardt (damped Gauss-Newton), Gauss-Newton or Newton-Raphson. The last two use step halving
            and no damping.
        penalty : None
            Not supported.
        cov_type, cov_kwds, cluster : optional
            See the ``fit`` method of `glm`. ``"HC2"`` and ``"HC3"`` are not available with a robust loss.
        start_params : sequence or dict, optional
            Start values that override the model's ``start``.
        maxiter : int, default 2000
            Maximum number of iterations.
        tol : float, optional
            Convergence tolerance. The default is 1e-8, or 1e-6 with at least 250,000 rows.

        Returns
        -------
        NonlinearResults
        """
        method = "lm" if method is None else str(method).lower().replace("_", "-")
        method = {"gn": "gauss-newton", "newton-raphson": "newton"}.get(method, method)
        check_choice("method", method, ("lm", "gauss-newton", "newton"))
        model_data, fit_options = self._validate_fit_options(
            self._loss, method, penalty, cov_type, cov_kwds, start_params, maxiter, tol, cluster
        )
        design = model_data.spec.design
        assert isinstance(design, NonlinearDesign)
        if method == "newton" and not (design.has_autodiff and self._loss.is_quadratic):
            raise LinferError(
                "method='newton' requires loss=None and a model written with NumPy functions. Omit method=."
            )
        if start_params is not None:
            design = design.with_params(resolve_start_params(start_params, model_data.spec.names))
            _check_within_bounds(
                model_data.spec.names, design.params, np.array([design.lower_bounds, design.upper_bounds])
            )
            model_data = self._validate_data(model_data.with_nonlinear_design(design))
        return finalize_results(fit_options.fit_responses(model_data, None, None))


@validate_keywords
def nls(
    formula: str | Callable[..., Any],
    data: Any = None,
    start: Mapping[str, float] | None = None,
    *,
    response: str | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    loss: RobustLoss | str | None = None,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> NonlinearModel:
    """Create a nonlinear least-squares model, ``y = f(x, parameters) + error``.

    Parameters
    ----------
    formula : str or callable
        An equation such as ``"rate ~ top * conc / (k + conc)"``, whose right-hand side is an arithmetic expression
        that may call user-defined functions. Alternatively, a function whose arguments are named after columns and
        parameters.
    start : dict
        Start value of each parameter, by name.
    response : str, optional
        Name of the response column. Required if ``formula`` is a function, and not allowed otherwise.
    bounds : dict, optional
        ``(low, high)`` for any of the parameters, by name. Either bound may be None.
    loss : RobustLoss or str, optional
        Robust loss, as for `rlm`. The default is least squares.

    See `glm` for the other parameters. ``exposure`` is not supported.

    Examples
    --------
    >>> start = {"base": 20, "drop": 30, "scale": 500}
    >>> nls("price ~ base + drop * exp(-dist / scale)", datasets.load("flats"), start).fit()
    """
    options, variables = collect_row_options(locals()), get_caller_variables()
    if start is None or not hasattr(start, "items") or not len(start):
        raise LinferError(
            "nls requires start=, a dict with a starting value for each parameter, such as {'a': 1, 'b': 0.1}."
        )
    for name, value in start.items():
        check_number(f"The start value of {name!r}", value, -np.inf)
    start_values = {str(name): float(value) for name, value in start.items()}
    if callable(formula) != (response is not None) or not (callable(formula) or isinstance(formula, str)):
        raise LinferError(
            "formula must be a string such as 'y ~ a * exp(b * x)' without response=, or a function with response='y'."
        )
    if callable(formula):
        name = getattr(formula, "__name__", "")
        if not name.isidentifier():
            name = "model"
        variables = {**variables, name: formula}
        formula = f"{quote_name(str(response))} ~ {name}({_format_call_arguments(formula, start_values)})"
    bound_array = _build_bound_array(bounds or {}, list(start_values))
    _check_within_bounds(list(start_values), np.array(list(start_values.values())), bound_array)
    reserved = [value for option_name, value in options.items() if isinstance(value, str) and option_name != "missing"]
    return NonlinearModel(
        NonlinearFormula.from_equation(formula, data, variables, reserved, start_values, bound_array), loss, options
    )


def _format_call_arguments(function: Callable[..., Any], start: Mapping[str, float]) -> str:
    """Return the argument list of a call to ``function``: the model parameters and all arguments without defaults."""
    signature = inspect.signature(function).parameters
    required = [
        argument for argument in signature.values() if argument.name in start or argument.default is argument.empty
    ]
    if any(argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD) for argument in required):
        raise LinferError(
            "The function cannot take *args or **kwargs. Name each argument after a column or a parameter."
        )
    is_positional = list(signature)[: len(required)] == [argument.name for argument in required]
    return ", ".join(
        argument.name
        if is_positional and argument.kind is not argument.KEYWORD_ONLY
        else f"{argument.name}={argument.name}"
        for argument in required
    )


def _build_bound_array(bounds: Any, names: list[str]) -> Array:
    """Validate ``bounds`` and return lower and upper bounds of shape (2, p); absent bounds are infinite."""
    bound_array = np.array([[-np.inf], [np.inf]]).repeat(len(names), axis=1)
    if not isinstance(bounds, Mapping) or not all(
        name in names and np.shape(pair) == (2,) for name, pair in bounds.items()
    ):
        raise LinferError(
            f"bounds must be a dict of (low, high) pairs with keys among {format_list(names)}, not {bounds!r}."
        )
    for name, pair in bounds.items():
        for side, value in enumerate(pair):
            if value is None:
                continue
            if value not in (np.inf, -np.inf):
                check_number(f"A bound of {name!r}", value, -np.inf)
            bound_array[side, names.index(name)] = value
    return bound_array


def _check_within_bounds(names: list[str], start: Array, bound_array: Array) -> None:
    """Raise unless ``low <= start <= high`` and ``low < high`` for every parameter."""
    for name, value, (low, high) in zip(names, start, bound_array.T, strict=True):
        if not (low <= value <= high and low < high):
            raise LinferError(
                f"The start value of {name!r}, {value:g}, must lie within its bounds ({low:g}, {high:g}), and the "
                "bounds must differ."
            )

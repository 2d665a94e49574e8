"""Least-squares, generalised linear and additive models: the model class and its constructors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar, overload

from ..data.model_frame import ROW_OPTIONS
from ..data.rows import Chunk
from ..errors import FractionalResponseError, LinferError, check_choice
from ..formula.arrays import ArrayInput
from ..formula.builder import Formula
from ..formula.limits import LargeFactorsError
from ..formula.response import ResponseOptions
from ..inference.response import check_response
from ..objective import extended_families, families
from ..objective.families import QUASI_FAMILIES, Binomial, Family, Gaussian, Poisson
from ..objective.losses import Likelihood
from ..objective.regularisers import Regulariser
from ..objective.tweedie import Tweedie
from ..results.penalised import PathResults
from ..results.regression import LeastSquaresResults, Results
from ..results.terms import BackfitIteration
from ..runtime import Array
from ..solvers.absorbed.exclusion import UninformativeRowsError
from ..solvers.absorbed.fitting import REPORT_EXCLUSIONS
from ..solvers.irls import Control
from ..statsmodels_hints import validate_keywords
from .base import Model, bind_formula, collect_descent_options, collect_row_options
from .distributions import FamilyModel
from .fitting import FitOptions, finalize_results
from .likelihood_kind import LikelihoodKind
from .mixed_kind import MixedKind
from .panel_kinds import AbsorbedKind, InstrumentalKind, check_panel_terms
from .preparation import ModelData, Source
from .random_options import collect_likelihood_options, find_unsupported_option

ResultsType = TypeVar("ResultsType", bound=Results, covariant=True)
MIXED_MAXITER = 500  # most mixed models need fewer than 20 iterations, and nearly separated ones far more
FAMILIES: dict[str, type[Family]] = {
    "gaussian": Gaussian,
    "binomial": Binomial,
    "poisson": Poisson,
    "gamma": families.Gamma,
    "inverse_gaussian": families.InverseGaussian,
    "geometric": extended_families.Geometric,
    "quasipoisson": families.QuasiPoisson,
    "quasibinomial": families.QuasiBinomial,
    "negative_binomial": extended_families.NegativeBinomial,
    "tweedie": Tweedie,
    "beta": extended_families.Beta,
}


def as_family(family: Family | type[Family] | str | None) -> Family:
    """Return ``family`` (an instance, a class or a name) as a `Family` instance. None selects Gaussian."""
    if isinstance(family, Family):
        return family
    if isinstance(family, type) and issubclass(family, Family):
        return family()
    if type(family).__module__.startswith("statsmodels"):
        raise LinferError(
            f"family is a statsmodels object. Use linfer.{type(family).__name__}(), and pass link= as a string."
        )
    normalised_name = "".join(filter(str.isalpha, str(family or "gaussian").lower()))
    name = next((name for name in FAMILIES if name.replace("_", "") == normalised_name), family)
    check_choice("family", name, FAMILIES)
    return FAMILIES[str(name)]()


class LikelihoodModel(Model, Generic[ResultsType]):
    """A least-squares, generalised linear or additive model, defined by a family, a link and a design."""

    _kind, _constructor_name, _supported_row_options = LikelihoodKind(), "glm", ROW_OPTIONS
    _supports_random_terms = True

    def __init__(self, source: Source, family: Any, options: Mapping[str, Any], is_literal: bool = False) -> None:
        """Unless ``is_literal``, each ``s(g, bs="re")`` is a random term, and large factors are absorbed."""
        self.family = as_family(family)
        self._loss = Likelihood(self.family)
        is_binomial, is_least_squares = isinstance(self.family, Binomial), self._loss.is_quadratic
        self._response_options = ResponseOptions(
            2 if is_binomial or is_least_squares else 0, is_binomial, is_least_squares
        )
        if options.get("exposure") is not None and self.family.link.name not in ("log", "cloglog"):
            raise LinferError(
                f"exposure= multiplies the mean, which requires a log link; got the {self.family.link.name} link. "
                "Use offset= to add to the linear predictor."
            )
        self._literal_arguments = None
        self._fraction_error: FractionalResponseError | None = None
        if not isinstance(source, Formula):
            super().__init__(source, options)
            return
        formula, parsed = source, source.parsed
        check_panel_terms(formula, is_least_squares)
        if not (is_literal or parsed.absorbed_terms or parsed.instrument_terms):
            formula = source.with_random_smooths()
        has_intercept = () in parsed.terms or bool(parsed.absorbed_terms)
        formula.absorbs_large_factors = has_intercept and not (is_literal or formula.parsed.random_terms)
        try:
            super().__init__(formula, options)
        except LargeFactorsError as error:
            super().__init__(formula := formula.with_absorbed_factors(error.codes), options)
        if formula is not source and not (parsed.grouped_terms or parsed.instrument_terms):
            self._literal_arguments = (source, self.family, options)
        if formula.parsed.random_terms:
            self._kind, self._default_control = MixedKind(), Control(MIXED_MAXITER)
        elif formula.parsed.instrument_terms or formula.parsed.absorbed_terms:
            self._kind = InstrumentalKind() if formula.parsed.instrument_terms else AbsorbedKind()

    def _build_literal_model(self, unsupported: str) -> LikelihoodModel[ResultsType]:
        """Return the model as written, whose ``s(g, bs="re")`` and large factors support the option ``unsupported``."""
        if self._literal_arguments is None:
            spec = self._model_data.spec
            terms = "random terms" if spec.groupings else "instruments" if spec.first_stage else "absorbed effects"
            raise LinferError(f"A model with {terms} does not support {unsupported}.")
        return LikelihoodModel(*self._literal_arguments, is_literal=True)

    def _validate_data(self, model_data: ModelData) -> ModelData:
        if not self._loss.is_quadratic:
            try:
                check_response(self.family, model_data.rows, model_data.spec.response.names[0])
            except FractionalResponseError as error:  # a robust covariance makes it valid
                if type(self.family) not in QUASI_FAMILIES or model_data.spec.response.is_paired:
                    raise
                self._fraction_error = error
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
        smoothing: str | None = None,
        select: bool = False,
        reml: bool | None = None,
        n_quadrature: int | None = None,
        callback: Callable[[BackfitIteration], Any] | None = None,
        step: float | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> ResultsType:
        """Fit the model, by default with iteratively reweighted least squares (IRLS).

        Parameters
        ----------
        method : {"irls", "backfit", "firth", "gd", "sgd"}, optional
            ``"backfit"`` computes the same additive fit one term at a time, and is the default with kernel smooths.
            ``"firth"`` penalises a logistic regression by Jeffreys' prior, so that estimates are always finite.
            ``"gd"`` is gradient descent, and ``"sgd"`` is stochastic gradient descent on mini-batches.
        penalty : Lasso, Ridge, ElasticNet, GroupLasso, MCP, SCAD, Bridge, L0 or PrincipalComponents, optional
            Regulariser of the coefficients. By default its strength is chosen by cross-validation.
        cov_type : str, default "nonrobust"
            Covariance estimator used for all standard errors, tests, intervals and predictions: ``"HC0"`` to ``"HC3"``,
            ``"cluster"``, ``"CR2"``, ``"CR3"``, ``"HAC"``, ``"driscoll-kraay"``, ``"hac-panel"`` or ``"bootstrap"``.
        cov_kwds : dict, optional
            Options of the covariance estimator: ``groups`` (a column, or a list of two) for ``"cluster"``;
            ``maxlags`` for ``"HAC"``; ``reps``, ``seed`` and ``groups`` for ``"bootstrap"``; ``time`` and
            ``maxlags`` for ``"driscoll-kraay"``, and those with ``groups`` for ``"hac-panel"``.
        cluster : column name, Series, array or list of them, optional
            The clusters; ``"a:b"`` names combinations. Without ``cov_type`` it selects ``"cluster"``, or ``"CR2"``
            for up to 50 clusters.
        start_params : sequence, dict or Series, optional
            Initial coefficients, in column order or by name. They should not be needed for convergence.
        maxiter : int, optional
            Maximum number of iterations. The default is 100; 500 for ``"firth"`` and mixed models, 2000 for
            ``"gd"`` and 300 for ``"sgd"``.
        tol : float, optional
            Convergence tolerance. Iteration stops once a step would change the fit by less than ``tol`` times its
            residuals. The default is 1e-8, or 1e-6 with at least 250,000 rows. Gradient methods stop within ``tol``
            standard errors of the optimum; the default is 1e-5 for ``"gd"`` and 0.05 for ``"sgd"``. A mixed model
            stops once a step would lower ``-2 llf`` by less than ``tol``.
        smoothing : {"reml", "ml", "gcv"}, default "reml"
            Criterion that selects the smoothing parameters of ``s()`` terms.
        select : bool, default False
            Whether to penalise the linear part of each spline too, so that a term without an effect shrinks to zero.
        reml : bool, default True
            For a Gaussian model with random terms: whether to maximise the restricted likelihood.
        n_quadrature : int, optional
            For any other family with random terms: the number of adaptive Gauss-Hermite nodes, where 1 is Laplace's
            approximation. By default one scalar random effect gets as many as it needs, and other models get 1.
        callback : callable, optional
            Called after each backfitting cycle with an object that has the attributes ``number``, ``deviance``,
            ``change`` and ``terms``. Requires ``method="backfit"``.
        step : float, optional
            Step size of a gradient method, on decorrelated and scaled columns. By default it adapts, starting near 1.
        batch_size : int, optional
            Number of rows per update, for ``"sgd"``.
        seed : int, default 0
            Random seed of the row order, for ``"sgd"``.

        Returns
        -------
        Results

        Raises
        ------
        ConvergenceError
            If the fit does not converge. The exception's ``results`` attribute holds the last iterate.
        """
        method = self._validate_method(method, callback)
        spec, is_linear = self._model_data.spec, self._loss.is_quadratic
        options = collect_descent_options(method, step=step, batch_size=batch_size, seed=seed)
        if spec.groupings and is_linear and reml is None and str(smoothing).lower() == "ml":
            reml, smoothing = False, None
        likelihood_options = collect_likelihood_options(spec, is_linear, reml, n_quadrature)
        is_robust = cluster is not None or cov_type not in (None, "nonrobust")
        model = self._select_model(method, penalty, smoothing, is_robust, start_params)
        arguments = (model._loss, method, penalty, cov_type, cov_kwds, start_params, maxiter, tol, cluster)
        while True:
            model_data, fit_options = model._prepare_fit(arguments, likelihood_options, penalty, smoothing, select)
            fit_options.options = (
                options | likelihood_options | ({REPORT_EXCLUSIONS: True} if model_data.spec.absorbed else {})
            )
            try:
                return finalize_results(fit_options.fit_responses(model_data, penalty, start_params, callback))
            except UninformativeRowsError as error:
                model = model._drop_rows(model_data, fit_options, error.classify)

    def _select_model(
        self, method: str, penalty: Any, smoothing: Any, is_robust: bool, start_params: Any = None
    ) -> LikelihoodModel[ResultsType]:
        """Return the model that supports these options: this one, or the same with dummies or with a quasi family."""
        spec = self._model_data.spec
        if self._fraction_error is not None:
            if not is_robust or spec.groupings:
                raise self._fraction_error
            model = copy.copy(self)
            model.family = QUASI_FAMILIES[type(self.family)](self.family.link)
            model._loss, model._fraction_error = Likelihood(model.family), None
            return model._select_model(method, penalty, smoothing, is_robust, start_params)
        if spec.absorbed or spec.first_stage:
            is_given = {
                "penalty=": penalty is not None,
                "start_params=": start_params is not None,
                f"method={method!r}": method != "irls",
                "smoothing='ml'": str(smoothing).lower() == "ml",
            }
            if unsupported := [option for option, is_set in is_given.items() if is_set]:
                return self._build_literal_model(f"{unsupported[0]}. Omit it")
        return self

    def _prepare_fit(
        self, arguments: tuple[Any, ...], likelihood_options: dict[str, Any], penalty: Any, smoothing: Any, select: bool
    ) -> tuple[ModelData, FitOptions]:
        """Return the data and options of one fit. ``arguments`` are those of `_validate_fit_options`."""
        spec, is_linear = self._model_data.spec, self._loss.is_quadratic
        model_data, fit_options = self._validate_fit_options(*arguments)
        if spec.groupings and (
            unsupported := find_unsupported_option(model_data, is_linear, fit_options, penalty, smoothing)
        ):
            if likelihood_options:
                raise LinferError(f"{next(iter(likelihood_options))}= cannot be combined with {unsupported}.")
            model_data, fit_options = self._build_literal_model(unsupported)._validate_fit_options(*arguments)
        elif spec.groupings and not spec.smooths and any(grouping.smooth_names for grouping in spec.groupings):
            smoothing = None  # its one valid value names the criterion that s(g, bs="re") already has
        check_choice("select", select, (True, False))
        if select:
            if not isinstance(model_data.source, Formula):
                raise LinferError("select=True requires a formula with s() terms.")
            model_data = fit_options.prepare(model_data.source.with_selection())
        fit_options.criterion = smoothing
        return model_data, fit_options

    def _drop_rows(
        self, model_data: ModelData, fit_options: FitOptions, classify: Callable[[Chunk], Array]
    ) -> LikelihoodModel[ResultsType]:
        """Return the model without the rows of ``model_data`` for which ``classify`` gives a reason."""
        assert fit_options.data_source is not None
        model = copy.copy(self)
        model._data_source = fit_options.data_source.without_rows(model_data, classify)
        model._model_data = model._data_source.prepare(self._model_data.source)
        return model

    def fit_path(self, penalty: Regulariser, alphas: Any = None) -> PathResults:
        """Fit the regularisation path of ``penalty`` over a grid of strengths.

        Parameters
        ----------
        penalty : Lasso, Ridge, ElasticNet, GroupLasso, MCP, SCAD, Bridge, L0 or PrincipalComponents
            Regulariser, constructed without a strength.
        alphas : sequence of float, optional
            Penalty strengths. The default is glmnet's grid: up to 100 values, decreasing from the strength at which
            every penalised coefficient is zero.

        Returns
        -------
        PathResults
            Provides ``alphas``, ``params``, ``cross_validate()``, ``select()`` and ``plot()``.
        """
        spec = self._select_model("irls", None, None, False)._model_data.spec
        model = self._build_literal_model("fit_path") if spec.groupings or spec.absorbed or spec.first_stage else self
        return model._fit_path(self._loss, "irls", penalty, alphas)

    def _validate_method(self, method: str | None, callback: Any) -> str:
        """Return the canonical name of ``method``, or raise if the terms, family or ``callback`` rule it out."""
        spec = self._model_data.spec
        has_kernel_smooth = any(smooth.is_kernel for smooth in spec.smooths.values())
        method = ("backfit" if has_kernel_smooth else "irls") if method is None else str(method).lower()
        method = "irls" if method == "newton" else method  # IRLS takes Newton steps
        check_choice("method", method, ("irls", "backfit", "firth", "gd", "sgd"))
        if method in ("gd", "sgd") and (spec.smooths or spec.groupings or self.family.estimated_shapes):
            raise LinferError(
                f"method={method!r} cannot estimate smoothing parameters, variances or a shape. Use bs() "
                "terms and a fixed shape, or omit method=."
            )
        if method == "firth" and (
            type(self.family) is not Binomial or self.family.link.name != "logit" or spec.smooths or spec.groupings
        ):
            raise LinferError(
                "method='firth' requires a Binomial family with the logit link and no smooths or random terms."
            )
        if method != "backfit" and (has_kernel_smooth or callback is not None):
            raise LinferError(f"{'A kernel smooth' if has_kernel_smooth else 'callback='} requires method='backfit'.")
        return method


@overload
def glm(
    formula: str,
    data: Any = None,
    family: Family | str | None = None,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> LikelihoodModel[Results]: ...


@overload
def glm(
    formula: str,
    data: Any = None,
    family: Family | str | None = None,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
    zero_inflation: str | None = None,
    hurdle: str | None = None,
    dispersion: str | None = None,
) -> FamilyModel: ...


@validate_keywords
def glm(
    formula: str,
    data: Any = None,
    family: Family | str | None = None,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
    zero_inflation: str | None = None,
    hurdle: str | None = None,
    dispersion: str | None = None,
) -> LikelihoodModel[Results] | FamilyModel:
    """Create a generalised linear model, ``g(E[y]) = X b + offset``, or with ``s()`` terms an additive model.

    Parameters
    ----------
    formula : str
        Model formula, such as ``"y ~ x1 + C(g) + s(dist) + (1 | site)"``.
    data : pandas, polars or Dask frame, Arrow table or dict, optional
        Columns that ``formula`` refers to. If None, variables are looked up in the caller's scope.
    family : Family or str, default Gaussian
        Response distribution and link function.
    weights : column name, Series or array, optional
        Precision weights: a row's variance is divided by its weight. For a binomial proportion, the number of trials.
    freq_weights : column name, Series or array, optional
        Frequency weights: the number of identical observations that each row represents.
    offset : column name, Series or array, optional
        Added to the linear predictor.
    exposure : column name, Series or array, optional
        Its logarithm is added to the linear predictor. Requires a log or cloglog link.
    missing : {"drop", "raise"}, default "drop"
        How to handle rows with a missing value in a column that the model uses.
    zero_inflation, hurdle : str, optional
        A formula such as ``"~ z"`` for the logit of a structural zero, or of any zero.
    dispersion : str, optional
        A formula for the logarithm of the dispersion, ``theta`` or ``precision``.

    Returns
    -------
    LikelihoodModel
        The unfitted model. Call ``fit`` or ``fit_path``.

    Examples
    --------
    >>> fit = glm("price ~ age + s(dist)", datasets.load("flats"), family=Gamma(link="log")).fit()
    """
    bound = bind_formula(formula, data, options := collect_row_options(locals()))
    formulas = {"zero_inflation": zero_inflation, "hurdle": hurdle, "dispersion": dispersion}
    if formulas := {option: text for option, text in formulas.items() if text is not None}:
        return FamilyModel(bound, as_family(family), options, formulas)
    return LikelihoodModel(bound, family, options)


class _FormulaConstructor(Protocol[ResultsType]):
    """Signature of `ols` and the other `glm` wrappers with a fixed family."""

    __name__: str

    def __call__(
        self,
        formula: str,
        data: Any = None,
        *,
        weights: Any = None,
        freq_weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        missing: str = "drop",
    ) -> LikelihoodModel[ResultsType]: ...


def _make_formula_constructor(name: str, family: Family, description: str) -> Any:
    """Return a `glm` wrapper called ``name``, with a fixed ``family`` and ``description`` in its docstring."""

    def create_model(
        formula: str,
        data: Any = None,
        *,
        weights: Any = None,
        freq_weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        missing: str = "drop",
    ) -> LikelihoodModel[Results]:
        return glm(formula, data, family, **collect_row_options(locals()))

    create_model.__name__ = create_model.__qualname__ = name
    create_model.__doc__ = f"{description}\n\nSee `glm` for the parameters. The family is {family!r}."
    return validate_keywords(create_model)


ols: _FormulaConstructor[LeastSquaresResults] = _make_formula_constructor(
    "ols",
    Gaussian(),
    "Create a least-squares model, which minimises ``sum(weight * (y - X b)²)``.\n\n"
    "The formula ``y1 + y2 ~ x`` fits several responses.",
)
wls: _FormulaConstructor[LeastSquaresResults] = _make_formula_constructor(
    "wls", Gaussian(), "Create a weighted least-squares model. Equivalent to `ols`."
)
logit: _FormulaConstructor[Results] = _make_formula_constructor(
    "logit", Binomial(), "Create a logistic regression model. The event is 1, True, or the second of two labels."
)
probit: _FormulaConstructor[Results] = _make_formula_constructor(
    "probit", Binomial("probit"), "Create a probit regression model. The event is 1, True, or the second of two labels."
)
poisson: _FormulaConstructor[Results] = _make_formula_constructor(
    "poisson", Poisson(), "Create a Poisson regression model for counts."
)


@validate_keywords
def GLM(
    y: Any,
    X: Any,
    family: Family | str | None = None,
    *,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
) -> LikelihoodModel[Results]:
    """Create a `glm` model from arrays. No intercept is added; see `add_constant`.

    Parameters
    ----------
    y : array or Series of shape (n,)
        Response. For a binomial family it may have shape (n, 2): successes and failures.
    X : array, frame or SciPy sparse matrix of shape (n, p)
        Design matrix, with one row per observation.

    See `glm` for the other parameters.
    """
    return LikelihoodModel(ArrayInput(y, X), family, collect_row_options(locals()))


@validate_keywords
def OLS(
    y: Any, X: Any, weights: Any = None, *, freq_weights: Any = None, offset: Any = None, missing: str = "drop"
) -> LikelihoodModel[LeastSquaresResults]:
    """Create an `ols` model from arrays; ``y`` may have one column per response. See `GLM` for the parameters."""
    return LikelihoodModel(ArrayInput(y, X), Gaussian(), collect_row_options(locals()))


WLS = OLS


def _make_array_constructor(name: str, family: Family) -> Callable[..., LikelihoodModel[Results]]:
    """Return a `GLM` wrapper called ``name``, with a fixed ``family``."""

    def create_model(
        y: Any, X: Any, *, weights: Any = None, freq_weights: Any = None, offset: Any = None, missing: str = "drop"
    ) -> LikelihoodModel[Results]:
        return GLM(y, X, family, **collect_row_options(locals()))

    create_model.__name__ = create_model.__qualname__ = name
    create_model.__doc__ = f"Create a `{name.lower()}` model from arrays. See `GLM` for the parameters."
    return validate_keywords(create_model)


Logit, Probit = _make_array_constructor("Logit", Binomial()), _make_array_constructor("Probit", Binomial("probit"))

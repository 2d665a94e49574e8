"""Models with several linear predictors: the model class, and the constructors besides `glm`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from ..data.model_frame import ModelFrame
from ..data.rows import Dataset, Y
from ..errors import LinferError, LinferWarning, check_choice, format_count, format_list, warn
from ..formula.builder import Formula
from ..formula.expressions import Expression
from ..formula.response import ResponseOptions
from ..formula.syntax import escape_name, format_code
from ..inference.covariance.choice import HETEROSKEDASTICITY_ROBUST_TYPES
from ..linalg.stacked import StackedDesign
from ..objective.distributions.base import MAIN_PART, Distribution
from ..objective.distributions.dirichlet import Dirichlet
from ..objective.distributions.family import FamilyDistribution
from ..objective.distributions.ordinal import THRESHOLD_PART, Ordinal
from ..objective.distributions.tobit import LIMIT_KEYS, Tobit
from ..objective.extended_families import Beta, NegativeBinomial
from ..objective.families import Family, Gamma, Gaussian, InverseGaussian, Poisson
from ..objective.links import LINKS
from ..objective.tweedie import Tweedie
from ..results.distributions import DistributionResults
from ..solvers.irls import Control
from ..statsmodels_hints import validate_keywords
from .base import Model, bind_formula, collect_row_options, get_caller_variables
from .distribution_kind import DistributionKind, MixedDistributionKind
from .fitting import finalize_results
from .preparation import ModelData

MAX_LEVELS = 60  # of an ordinal response, or shares; each row has a weight for each pair of them
MAX_READ_LEVELS = 2**31
SHARE_TOLERANCE = 0.02  # of a row's sum; allows shares that were rounded to two decimals
MIXED_MAXITER, MAXITER = 500, 200


class DistributionModel(Model):
    """A model whose distribution has a linear predictor for each of several parameters."""

    _supported_row_options: tuple[str, ...] = ("freq_weights", "offset", "exposure")
    _supported_cov_types: tuple[str, ...] = ("nonrobust", *HETEROSKEDASTICITY_ROBUST_TYPES)
    _supports_smooths, _supports_penalties, _supports_random_terms = "splines", False, True
    _loss: Distribution

    def __init__(self, formula: Formula, options: Mapping[str, Any]) -> None:
        if formula.parsed.absorbed_terms or formula.parsed.instrument_terms:
            raise LinferError(
                "This model supports neither absorbed effects nor instruments. Write the effects as C(g)."
            )
        if options["weights"] is not None:
            raise LinferError(
                "weights= is not supported with several linear predictors. For repeated rows use freq_weights=; for "
                "precision weights, put offset(-log(w)) in dispersion=."
            )
        is_mixed = bool(formula.group_factors)
        self._kind = MixedDistributionKind() if is_mixed else DistributionKind()
        self._default_control = Control(MIXED_MAXITER if is_mixed else MAXITER)
        if is_mixed:
            self._supported_cov_types = ("nonrobust",)
        super().__init__(formula, options)

    def _build_loss(self, model_data: ModelData) -> Distribution:
        """Return the distribution, which may depend on the response's levels, and check the response against it."""
        return self._loss

    def _validate_data(self, model_data: ModelData) -> ModelData:
        spec, rows = model_data.spec, model_data.rows
        loss = self._loss = self._build_loss(model_data)
        rows.validate_rows(lambda chunk: loss.validate_response(chunk, spec.response.names[0]))
        designs = {name: part.design.select_storage(rows.size) for name, part in spec.parts.items()} | {
            MAIN_PART: rows.design
        }
        return replace(model_data, rows=rows.with_design(StackedDesign([designs[p.part] for p in loss.parameters])))

    @validate_keywords
    def fit(
        self,
        *,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        cluster: Any = None,
        maxiter: int | None = None,
        tol: float | None = None,
    ) -> DistributionResults:
        """Fit by maximum likelihood. No starting values are needed.

        Parameters
        ----------
        cov_type, cov_kwds, cluster, maxiter, tol : optional
            As in the ``fit`` of `glm`. The default covariance is the inverse of the observed information.
        """
        model_data, fit_options = self._validate_fit_options(
            self._loss, "irls", None, cov_type, cov_kwds, None, maxiter, tol, cluster
        )
        fit_options.loss = self._loss  # rows without a cluster may have held a level
        return finalize_results(fit_options.fit_responses(model_data, None, None))


def add_part(formula: Formula, name: str, text: Any, option: str) -> Formula:
    """Return ``formula`` with the part ``name``: the one-sided formula ``text``, from the argument ``option``."""
    if not isinstance(text, str) or text.partition("~")[0].strip() or "~" not in text:
        raise LinferError(f"{option}= must be a formula without a response, such as '~ 1' or '~ x'; got {text!r}.")
    left, terms = formula.text.partition("~")[0], " ".join(text.partition("~")[2].split())
    part = Formula.from_string(left + text, formula.frame, get_caller_variables(), []).with_random_smooths()
    if part.parsed.absorbed_terms or part.parsed.instrument_terms:
        raise LinferError(f"{option}= supports neither absorbed effects nor instruments. Write the effects as C(g).")
    formula = formula.with_part(name, part)
    return formula if terms == "1" else replace(formula, title_suffix=f"{formula.title_suffix}; {name} ~ {terms}")


class FamilyModel(DistributionModel):
    """A GLM with excess zeros, or with a formula for its dispersion or shape."""

    _constructor_name = "glm"

    def __init__(
        self, formula: Formula, family: Family, options: Mapping[str, Any], formulas: Mapping[str, Any]
    ) -> None:
        """``formulas`` holds those of ``zero_inflation``, ``hurdle`` and ``dispersion`` that were given."""
        _check_family_options(family, formulas, options)
        zero_option = next((option for option in ("zero_inflation", "hurdle") if option in formulas), None)
        self._loss = FamilyDistribution(
            family, zero_option and zero_option.removeprefix("zero_"), "dispersion" in formulas
        )
        formula = formula.with_random_smooths()
        for parameter in self._loss.parameters[1:]:
            option = str(zero_option) if parameter.part == "zero" else "dispersion"
            formula = add_part(formula, parameter.part, formulas[option] if parameter.is_reported else "~ 1", option)
        super().__init__(formula, options)

    def _build_loss(self, model_data: ModelData) -> Distribution:
        assert isinstance(self._loss, FamilyDistribution)
        if self._loss.zeros and not model_data.rows.map_reduce(lambda chunk: np.count_nonzero(chunk.y)):
            raise LinferError(
                f"{model_data.spec.response.names[0]!r} is zero in every row used, so there is nothing to model."
            )
        return self._loss


def _check_family_options(family: Family, formulas: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    is_count = type(family) is Poisson or isinstance(family, NegativeBinomial)
    if "zero_inflation" in formulas and "hurdle" in formulas:
        raise LinferError("zero_inflation= and hurdle= are two models of the zeros. Choose one.")
    if "zero_inflation" in formulas and not is_count:
        raise LinferError(
            f"zero_inflation= requires Poisson, NegativeBinomial or Geometric; got {family.name}. "
            "For amounts use Gamma with hurdle=."
        )
    if "hurdle" in formulas and not (is_count or type(family) is Gamma):
        raise LinferError(f"hurdle= requires Poisson, NegativeBinomial, Geometric or Gamma; got {family.name}.")
    has_dispersion = type(family) in (Gaussian, Gamma, InverseGaussian, Tweedie) or (
        isinstance(family, NegativeBinomial | Beta) and family.estimated
    )
    if "dispersion" in formulas and not has_dispersion:
        raise LinferError(
            f"dispersion= requires a likelihood whose dispersion or shape is estimated; got {family!r}. Use Gaussian, "
            "Gamma, InverseGaussian, Tweedie, NegativeBinomial() or Beta()."
        )
    if options["exposure"] is not None and family.link.name != "log":
        raise LinferError(f"exposure= multiplies the mean, which requires a log link; got the {family.link.name} link.")


class OrdinalModel(DistributionModel):
    """A cumulative link model."""

    _constructor_name, _response_options = "ordinal", ResponseOptions(MAX_READ_LEVELS)
    _supported_row_options = ("freq_weights", "offset")

    def __init__(self, formula: Formula, link: str, options: Mapping[str, Any]) -> None:
        self._link, self._declared_levels = LINKS[link], _read_declared_levels(formula)
        super().__init__(formula, options)
        if unused := [level for level in self._declared_levels if level not in self._loss.output_labels]:
            warn(f"No row used has the response level {format_list(unused)}, so it is dropped.", LinferWarning)

    def _build_loss(self, model_data: ModelData) -> Distribution:
        levels, name = model_data.spec.response.levels or [], model_data.spec.response.names[0]
        if not 2 <= len(levels) <= MAX_LEVELS:
            raise LinferError(
                f"The response {name!r} has {format_count(len(levels), 'level')} in the rows used, and an ordinal "
                f"model takes 2 to {MAX_LEVELS}. For a continuous response use ols, or quantreg."
            )
        return Ordinal(self._link, levels)


def _read_declared_levels(formula: Formula) -> list[Any]:
    """Return the levels that the column of an ordinal response declares. Raise if the response has no order."""
    expression = formula.responses[0]
    columns = formula.frame.read_columns(list(expression.columns))
    value = (
        expression.evaluate_all_rows(columns, len(formula.frame.index))[1]
        if not expression.is_column
        else columns[expression.columns[0]]
    )
    is_declared = value.is_ordered or "levels=" in expression.code
    if value.kind in ("text", "category") and not is_declared:
        raise LinferError(
            f"The response {expression.name!r} is {'text' if value.kind == 'text' else 'an unordered category'}, so "
            "the order of its levels is unknown. Convert it with "
            "pandas.Categorical(values, [lowest, ..., highest], ordered=True)."
        )
    return value.levels or [] if value.is_ordered else []


class DirichletModel(DistributionModel):
    """A regression of shares."""

    _constructor_name, _response_options = "dirichlet", ResponseOptions(allow_multiple=True, is_joint=True)
    _supported_row_options, _supports_random_terms = ("freq_weights",), False

    def _build_loss(self, model_data: ModelData) -> Distribution:
        shares = [factor.name for factor in model_data.spec.response.factors]
        if not 2 <= len(set(shares)) == len(shares) <= MAX_LEVELS:
            raise LinferError(
                f"dirichlet takes 2 to {MAX_LEVELS} distinct shares, as in 'a + b + c ~ x'; got {format_list(shares)}."
            )
        model_data.rows.map_with_model_frame(_check_shares, model_data.model_frame)
        return Dirichlet(shares)


def _check_shares(model_frame: ModelFrame, rows: Dataset) -> int:
    """Raise if a row's shares are not positive, or do not add up to 1."""
    shares = rows.materialize().columns[Y]
    if (is_invalid := (shares <= 0).any(axis=0)).any():
        raise LinferError(
            f"Shares must be above zero, but some are not in the rows {format_list(model_frame.index[is_invalid], 5)}. "
            "Merge rare shares, or shrink all k of them: (share * (n - 1) + 1 / k) / n."
        )
    if (is_invalid := np.abs(shares.sum(axis=0) - 1) > SHARE_TOLERANCE).any():
        raise LinferError(
            f"The shares do not add up to 1 in the rows {format_list(model_frame.index[is_invalid], 5)}, but to "
            f"{format_list(shares.sum(axis=0)[is_invalid][:3].round(4))}. Divide each by the row's sum, "
            "or add the remainder as a share."
        )
    return 0


class TobitModel(DistributionModel):
    """A regression of a censored Gaussian response."""

    _constructor_name, _supported_row_options = "tobit", ("freq_weights", "offset")

    def __init__(self, formula: Formula, loss: Tobit, options: Mapping[str, Any]) -> None:
        self._loss = loss
        super().__init__(formula, options)


@validate_keywords
def ordinal(
    formula: str,
    data: Any = None,
    link: str = "logit",
    nominal: str | None = None,
    *,
    freq_weights: Any = None,
    offset: Any = None,
    missing: str = "drop",
) -> OrdinalModel:
    """Create an ordinal regression, ``P(y <= k) = F(threshold_k - x b)``.

    Parameters
    ----------
    formula : str
        The response is an ordered category or a number. The thresholds take the place of the intercept.
    link : {"logit", "probit", "cloglog"}
        The inverse of ``F``.
    nominal : str, optional
        A formula such as ``"~ z"``, whose terms are added to each threshold with separate coefficients.
    data, freq_weights, offset, missing
        As in `glm`.
    """
    options = collect_row_options(locals())
    check_choice("link", link, ("logit", "probit", "cloglog"))
    main = bind_formula(formula, data, options).with_random_smooths()
    bound = add_part(main, THRESHOLD_PART, "~ 1" if nominal is None else nominal, "nominal")
    thresholds = bound.parts[THRESHOLD_PART]
    if () not in main.parsed.terms or () not in thresholds.terms:
        raise LinferError("The thresholds are the intercepts of an ordinal model, so a formula cannot remove them.")
    codes = {code for term in thresholds.terms for code in term}
    if thresholds.random_terms or bound.row_inputs or not codes.isdisjoint(bound.smooths):
        raise LinferError("nominal= takes no random terms, offsets or smooths. Put them in the main formula.")
    if repeated := [term for term in thresholds.terms if term and term in main.parsed.terms]:
        raise LinferError(
            f"{format_code(':'.join(repeated[0]))!r} is in both the formula and nominal=. Keep it in one."
        )
    return OrdinalModel(bound, link, options)


@validate_keywords
def dirichlet(formula: str, data: Any = None, *, freq_weights: Any = None, missing: str = "drop") -> DirichletModel:
    """Create a Dirichlet regression, in which the logarithm of each share's concentration is linear in the terms.

    Parameters
    ----------
    formula : str
        Such as ``"a + b + c ~ x"``. The shares must be positive, and add up to 1 within 0.02.
    data, freq_weights, missing
        As in `glm`.
    """
    options = collect_row_options(locals())
    return DirichletModel(bind_formula(formula, data, options).with_random_smooths(), options)


@validate_keywords
def tobit(
    formula: str,
    data: Any = None,
    lower: float | str | None = 0,
    upper: float | str | None = None,
    *,
    dispersion: str | None = None,
    freq_weights: Any = None,
    offset: Any = None,
    missing: str = "drop",
) -> TobitModel:
    """Create a regression of a Gaussian response that is recorded as the limit wherever it lies beyond one.

    Parameters
    ----------
    lower, upper : float, column name or None
        The limits. A column may hold an infinite limit.
    dispersion : str, optional
        A formula such as ``"~ z"`` for the logarithm of the variance.
    formula, data, freq_weights, offset, missing
        As in `glm`.
    """
    options = collect_row_options(locals())
    bound = bind_formula(formula, data, options | {"weights": lower, "exposure": upper}).with_random_smooths()
    bound, limits = (
        add_part(bound, "scale", "~ 1" if dispersion is None else dispersion, "dispersion"),
        [-np.inf, np.inf],
    )
    for index, (option, limit) in enumerate({"lower": lower, "upper": upper}.items()):
        if isinstance(limit, str):
            bound.frame.read_columns([limit])
            bound.row_inputs[LIMIT_KEYS[index]] = [Expression(escape_name(limit), (limit,), allows_infinite=True)]
        elif isinstance(limit, Real) and not np.isnan(float(limit)):
            limits[index] = float(limit)
        elif limit is not None:
            raise LinferError(f"{option}= must be a number, a column name or None; got {type(limit).__name__}.")
    return TobitModel(bound, Tobit(limits[0], limits[1], dispersion is not None), options)

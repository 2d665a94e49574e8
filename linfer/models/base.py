"""Base class of all models: row selection, design construction and validation of the fit options."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from ..data.model_frame import ROW_OPTIONS
from ..data.partitioned import make_in_memory_error
from ..data.periods import encode_periods
from ..errors import LinferError, check_choice, check_number, find_calling_frame, format_count
from ..formula.builder import Formula
from ..formula.response import ResponseOptions
from ..inference.covariance.choice import HETEROSKEDASTICITY_ROBUST_TYPES
from ..inference.model_kind import ModelKind
from ..inference.records import CovarianceChoice
from ..objective.losses import Loss
from ..results.penalised import PathResults
from ..runtime import check_memory
from ..solvers.gradient import GRADIENT_METHODS
from ..solvers.irls import Control
from ..statsmodels_hints import AttributeHintMixin
from .covariance_options import validate_covariance
from .fitting import FitOptions
from .penalty_weights import as_regulariser
from .preparation import InMemoryData, ModelData, PartitionedData, Source, create_data_source

METHOD_CONTROLS = {"firth": Control(500), "gd": Control(2000, 1e-5), "sgd": Control(300, 0.05)}  # override the model's
LARGE_DATA_MIN_ROWS = 250_000  # from this size on, each further iteration is an expensive pass; see `Control`
LARGE_DATA_TOLERANCE = 1e-6  # lower bound on the default `tol` for such data


def get_caller_variables() -> Mapping[str, Any]:
    """Return the local and global variables of the first calling frame outside linfer."""
    caller, _ = find_calling_frame()
    return ChainMap(caller.f_locals, caller.f_globals)


def collect_row_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the per-row options (weights, offset and so on) and ``missing`` from a constructor's ``arguments``."""
    return {name: arguments.get(name) for name in (*ROW_OPTIONS, "missing")}


def bind_formula(formula: str, data: Any, options: Mapping[str, Any]) -> Formula:
    """Parse ``formula`` and resolve its names against ``data`` and the caller's variables."""
    reserved = [options[option_name] for option_name in ROW_OPTIONS if isinstance(options[option_name], str)]
    return Formula.from_string(formula, data, get_caller_variables(), reserved)


class Model(AttributeHintMixin):
    """A model whose data have been read and validated. Call ``fit`` to estimate it."""

    # Features that a subclass supports. The first of `_supported_cov_types` is the default.
    _kind: ModelKind
    _constructor_name: str
    _response_options = ResponseOptions()
    _supported_row_options: tuple[str, ...] = ("weights", "freq_weights", "offset")
    _supported_cov_types: tuple[str, ...] = ("nonrobust", "HC2", "HC3", "CR2", *HETEROSKEDASTICITY_ROBUST_TYPES)
    _supports_smooths = "any"  # "any", "splines" (without constraints) or "none"
    _supports_penalties = _supports_partitions = True
    _supports_random_terms = False
    _default_control = Control()

    def __init__(self, source: Source, options: Mapping[str, Any]) -> None:
        check_choice("missing", options["missing"], ("drop", "raise"))
        row_options = {
            option_name: options[option_name] for option_name in ROW_OPTIONS if options[option_name] is not None
        }
        if unsupported := [
            option_name for option_name in row_options if option_name not in self._supported_row_options
        ]:
            remedy = "Remove it, or use offset=." if "offset" in self._supported_row_options else "Remove it."
            raise LinferError(f"{unsupported[0]}= is not supported by {self._constructor_name}. {remedy}")
        if isinstance(source, Formula):
            self._check_terms(source)
        self._data_source = create_data_source(source, row_options, options["missing"], self._response_options)
        model_data = self._data_source.prepare(self._data_source.source)
        if not model_data.spec.names and not model_data.spec.groupings and self._constructor_name != "glm":
            raise LinferError(
                f"{model_data.spec.title!r} has no design columns. For an intercept-only model use 'y ~ 1'."
            )
        self._model_data = self._validate_data(model_data)

    def _check_terms(self, formula: Formula) -> None:
        """Raise if the model does not support the partitioned data, offsets or smooths of ``formula``."""
        if formula.frame.dask_frame is not None and not self._supports_partitions:
            raise make_in_memory_error(self._constructor_name)
        if formula.offsets and "offset" not in self._supported_row_options:
            raise LinferError(f"{formula.offsets[0].name} is not supported by {self._constructor_name}. Remove it.")
        if formula.parsed.random_terms and not self._supports_random_terms:
            raise LinferError(
                f"{self._constructor_name} does not support random terms; got {formula.parsed.random_terms[0].name}. "
                "Use ols or glm, or make the group a fixed factor."
            )
        if (formula.parsed.absorbed_terms or formula.parsed.instrument_terms) and not self._supports_random_terms:
            raise LinferError(
                f"{self._constructor_name} supports neither absorbed effects nor instruments; got {formula.text!r}. "
                "Use ols or glm, or write the effects as C(g)."
            )
        for call in formula.smooths.values():
            if self._supports_smooths == "none":
                raise LinferError(
                    f"{self._constructor_name} does not support smooth terms; got {call.text}. "
                    "Use a fixed basis such as bs(x, df=5)."
                )
            if self._supports_smooths == "splines" and (call.monotone or call.shape or call.basis_names == ["kernel"]):
                raise LinferError(
                    f"{self._constructor_name} supports only splines without monotone= or shape=; got {call.text}. "
                    "Use a term such as s(x)."
                )

    @property
    def exog_names(self) -> list[str]:
        """Column names of the design matrix."""
        return list(self._model_data.spec.names)

    @property
    def exog(self) -> pd.DataFrame:
        """The dense design matrix, built on each access. Fitting does not use it."""
        spec, rows = self._model_data.spec, self._model_data.rows
        rows.require_random_access("exog")
        check_memory(2 * rows.size * len(spec.names), "The dense design matrix", "fit() does not need it.")
        matrix = rows.with_design(rows.design.predictors[0]).map_concatenate(
            lambda chunk: chunk.X.to_array(), len(spec.names)
        )
        return pd.DataFrame(matrix.T, self._model_data.model_frame.index, spec.names)

    def __repr__(self) -> str:
        spec, rows = self._model_data.spec, self._model_data.rows
        shape = f"{format_count(rows.size, 'row')}, {format_count(len(spec.names), 'column')}"
        return f"<Model {spec.title}: {shape}. Call .fit()>"

    def _validate_data(self, model_data: ModelData) -> ModelData:
        """Return the data to fit, or raise if they are invalid for this model. Subclasses override this hook."""
        return model_data

    def _validate_fit_options(
        self,
        loss: Loss,
        method: str,
        penalty: Any,
        cov_type: Any,
        cov_kwds: Any,
        start_params: Any,
        maxiter: int | None,
        tol: float | None,
        cluster: Any = None,
    ) -> tuple[ModelData, FitOptions]:
        """Validate the options common to all ``fit`` methods.

        Returns
        -------
        model_data : ModelData
            The data to fit, without any rows that have a missing cluster label.
        fit_options : FitOptions
            The options with their defaults resolved.
        """
        if penalty is not None:
            if not self._supports_penalties:
                raise LinferError(f"{self._constructor_name} does not support penalty=. Remove it.")
            is_incompatible = {
                "method": method in ("backfit", "firth", *GRADIENT_METHODS),
                "cov_type": cov_type not in (None, "nonrobust") or cov_kwds,
                "cluster": cluster is not None,
                "start_params": start_params is not None,
            }
            if conflicts := [option for option, is_set in is_incompatible.items() if is_set]:
                raise LinferError(
                    f"{conflicts[0]}= cannot be combined with penalty=. For inference, call debiased() on the results."
                )
            cov_type = None
        if self._model_data.snapshot is not None:
            self._model_data.snapshot.verify_sample()
        if method == "sgd" and not self._model_data.rows.is_in_memory:
            raise LinferError(
                "method='sgd' cannot run on a Dask frame. Omit method=, or call partial_fit on one partition at a time."
            )
        data_source, model_data, covariance = self._resolve_covariance(cov_type, cov_kwds, cluster)
        control = METHOD_CONTROLS.get(method, self._default_control)
        if model_data.rows.size >= LARGE_DATA_MIN_ROWS and method != "interior":
            control = replace(control, tol=max(control.tol, LARGE_DATA_TOLERANCE))
        if maxiter is not None:
            check_number("maxiter", maxiter, 0, integer=True)
            control = replace(control, maxiter=int(maxiter))
        if tol is not None:
            check_number("tol", tol, 0, 1)
            control = replace(control, tol=tol)
        return model_data, FitOptions(
            self._kind,
            loss,
            control,
            lambda source: self._validate_data(data_source.prepare(source)),
            method,
            covariance=covariance,
            data_source=data_source,
        )

    def _fit_path(self, loss: Loss, method: str, penalty: Any, alphas: Any) -> PathResults:
        """Validate ``penalty`` and fit its regularisation path over ``alphas``."""
        regulariser = as_regulariser(penalty)
        if regulariser.alpha != "cv":
            raise LinferError(
                f"fit_path requires a penalty without alpha; got alpha={regulariser.alpha!r}. Pass the strengths as "
                "alphas=, and pass a selection rule to select()."
            )
        model_data, fit_options = self._validate_fit_options(loss, method, regulariser, None, None, None, None, None)
        return fit_options.fit_path(model_data, regulariser, alphas, self._data_source.frame)

    def _resolve_covariance(
        self, cov_type: str | None, cov_kwds: Mapping[str, Any] | None, cluster: Any
    ) -> tuple[InMemoryData | PartitionedData, ModelData, CovarianceChoice]:
        """Validate the covariance options, and return the data source, model data and covariance choice.

        Missing clusters or times drop rows, so the returned data can differ from the model's.
        """
        data_source, model_data = self._data_source, self._model_data
        kind, options = validate_covariance(
            self._supported_cov_types, self._constructor_name, cov_type, cov_kwds, cluster
        )
        if kind in ("HAC", "hac-groupsum", "hac-panel", "bootstrap", "iid"):
            model_data.rows.require_random_access(f"cov_type={cov_type!r}")
        choice, groups, time = (
            CovarianceChoice(kind, {}, options),
            options.pop("groups", None),
            options.pop("time", None),
        )
        reduced_data = None
        if time is not None:
            assert isinstance(data_source, InMemoryData)
            data_source, reduced_data, _ = data_source.with_clusters(model_data, time)
        if groups is not None:
            data_source, clustered_data, choice.groups = data_source.with_clusters(reduced_data or model_data, groups)
            reduced_data = clustered_data or reduced_data
        if len(choice.groups) > 1 and kind == "bootstrap":
            raise LinferError(
                f"cov_type='bootstrap' supports one grouping column in cov_kwds['groups']; got {len(choice.groups)}."
            )
        model_data = model_data if reduced_data is None else self._validate_data(reduced_data)
        if time is not None:
            periods, keep_mask = (
                encode_periods(data_source.frame.resolve_column(time, "time")),
                model_data.model_frame.keep_mask,
            )
            choice.periods = periods if keep_mask is None else periods[keep_mask]
        return data_source, model_data, choice


def collect_descent_options(method: str, **arguments: Any) -> dict[str, Any]:
    """Validate and return the gradient-descent options that are not None. Raise if ``method`` does not use one."""
    options = {name: value for name, value in arguments.items() if value is not None}
    for name, value in options.items():
        if method != "sgd" and (name, method) != ("step", "gd"):
            raise LinferError(f"{name}= requires method='sgd'" + (" or 'gd'." if name == "step" else "."))
        exclusive_minimum = -1 if name == "seed" else 0
        check_number(name, value, exclusive_minimum, integer=name != "step")
    return {name: value if name == "step" else int(value) for name, value in options.items()}

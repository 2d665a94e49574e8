"""A new likelihood needs only a loss and a model: here, normal errors whose log variance has its own terms."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from conftest import make_dataset
from numpy.testing import assert_allclose
from scipy import optimize

import linfer as lf
from linfer.inference.model_kind import Description, ModelKind
from linfer.inference.predictors import stack_predictors
from linfer.linalg.stacked import StackedDesign
from linfer.models.base import Model, bind_formula, collect_row_options
from linfer.models.fitting import finalize_results
from linfer.objective.losses import Derivatives, IdentityResponse, Loss
from linfer.results.core import CoreResults
from linfer.solvers.multi_predictor import minimise_stacked_loss

VARIANCE_TERM_COUNT = 2  # the log variance takes the formula's first terms: the intercept and one factor


class KnownScale(IdentityResponse):
    has_scale = False


@dataclass(eq=False)
class LocationScale(Loss):
    family, name = KnownScale(), "Location and scale"

    def compute_derivatives(self, rows, eta, hessian_type):
        precision, residual = np.exp(-eta[1]), rows.y - eta[0]
        squares = precision * residual**2
        score = np.array([precision * residual, (squares - 1) / 2])
        return Derivatives(eta[1] + squares, score, np.array([precision, precision * residual, squares / 2]))


def select_variance_terms(spec):
    terms = spec.terms[:VARIANCE_TERM_COUNT]
    design = spec.design.select(np.arange(len(spec.names)) < terms[-1].stop)
    return replace(spec, names=spec.names[: terms[-1].stop], terms=terms, design=design)


class LocationScaleKind(ModelKind):
    has_likelihood = True

    def select_solver(self, method):
        return minimise_stacked_loss

    def list_predictors(self, fit):
        return stack_predictors(["mean", "scale"], [fit.spec, select_variance_terms(fit.spec)])

    def create_results(self, fit):
        return CoreResults(fit)

    def describe(self, fit):
        return Description("Location and scale", [], [])


class LocationScaleModel(Model):
    _kind, _constructor_name = LocationScaleKind(), "location_scale"

    def _validate_data(self, model_data):
        rows = model_data.rows
        variance_design = select_variance_terms(model_data.spec).design.select_storage(rows.size)
        return replace(model_data, rows=rows.with_design(StackedDesign([rows.design, variance_design])))

    def fit(self):
        model_data, options = self._validate_fit_options(LocationScale(), "irls", None, None, None, None, None, None)
        return finalize_results(options.fit_responses(model_data, None, None))


@pytest.mark.parametrize("chunk_rows", [None, 70])
def test_likelihood_with_two_predictors_matches_direct_maximisation(chunk_rows):
    data, options = make_dataset(300), collect_row_options({"missing": "drop"})
    model = LocationScaleModel(bind_formula("y ~ h + x + z", data, options), options)
    with lf.settings(chunk_rows=chunk_rows):
        fit = model.fit()
    X = lf.ols("y ~ h + x + z", data).exog.to_numpy()
    size = X.shape[1]
    variance_columns = X[:, : len(fit.params) - size]

    def compute_gradient(coef):
        precision, residual = np.exp(-variance_columns @ coef[size:]), data.y.to_numpy() - X @ coef[:size]
        return -np.append(X.T @ (precision * residual), variance_columns.T @ (precision * residual**2 - 1) / 2)

    assert_allclose(compute_gradient(fit.params.to_numpy()), 0, atol=1e-7)
    hessian = optimize.approx_fprime(fit.params.to_numpy(), compute_gradient, 1e-7)
    assert_allclose(fit.bse, np.sqrt(np.linalg.inv(hessian).diagonal()), rtol=1e-5)
    assert fit.t_test("scale:Intercept = 0").effect == fit.params["scale:Intercept"]
    assert_allclose(fit.summary().as_frame().loc["scale", "se"], fit.bse[size:])

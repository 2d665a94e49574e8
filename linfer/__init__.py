"""Regression and statistical inference with R's numerical results and statsmodels' API names.

>>> import linfer as lf
>>> fit = lf.glm("price ~ age + s(dist)", lf.datasets.load("flats"), family=lf.Gamma(link="log")).fit()
>>> print(fit.summary())
"""

import importlib as _importlib
from typing import Any as _Any

from . import datasets
from .errors import ConvergenceError, LinferError, LinferWarning, RankWarning, SeparationWarning
from .formula.arrays import add_constant
from .models.distributions import dirichlet, ordinal, tobit
from .models.glm import GLM, OLS, WLS, Logit, Probit, glm, logit, ols, poisson, probit, wls
from .models.mixed import mixedlm
from .models.multinomial import MNLogit, mnlogit
from .models.nonlinear import nls
from .models.perceptron import Perceptron, perceptron
from .models.quantile import QuantReg, quantreg
from .models.robust import RLM, rlm
from .models.support_vector import SVR, svr
from .objective.exponential import ExponentialFamily
from .objective.extended_families import Beta, Geometric, NegativeBinomial
from .objective.families import Binomial, Family, Gamma, Gaussian, InverseGaussian, Poisson, QuasiBinomial, QuasiPoisson
from .objective.links import Link
from .objective.piecewise import PiecewiseLinear
from .objective.regularisers import (
    L0,
    MCP,
    SCAD,
    Bridge,
    ElasticNet,
    GroupLasso,
    Lasso,
    PrincipalComponents,
    Regulariser,
    Ridge,
)
from .objective.robust import Andrews, Barron, Cauchy, Hampel, Huber, Meshalkin, RobustLoss, Tukey
from .objective.tweedie import Tweedie
from .results.comparing import anova, compare
from .results.distributions import DistributionResults
from .results.loading import load
from .results.mixed import MixedResults
from .results.panel import AbsorbedResults, InstrumentalResults
from .results.regression import LeastSquaresResults, Results
from .runtime import settings
from .smooths.bases import SmoothBasis
from .statsmodels_hints import make_attribute_error as _make_attribute_error

__version__ = "0.3.0"

__all__ = [
    "GLM",
    "L0",
    "MCP",
    "OLS",
    "RLM",
    "SCAD",
    "SVR",
    "WLS",
    "AbsorbedResults",
    "Andrews",
    "Barron",
    "Beta",
    "Binomial",
    "Bridge",
    "Cauchy",
    "ConvergenceError",
    "DistributionResults",
    "ElasticNet",
    "ExponentialFamily",
    "Family",
    "Gamma",
    "Gaussian",
    "Geometric",
    "GroupLasso",
    "Hampel",
    "Huber",
    "InstrumentalResults",
    "InverseGaussian",
    "Lasso",
    "LeastSquaresResults",
    "LinferError",
    "LinferWarning",
    "Link",
    "Logit",
    "MNLogit",
    "Meshalkin",
    "MixedResults",
    "NegativeBinomial",
    "Perceptron",
    "PiecewiseLinear",
    "Poisson",
    "PrincipalComponents",
    "Probit",
    "QuantReg",
    "QuasiBinomial",
    "QuasiPoisson",
    "RankWarning",
    "Regulariser",
    "Results",
    "Ridge",
    "RobustLoss",
    "SeparationWarning",
    "SmoothBasis",
    "Tukey",
    "Tweedie",
    "add_constant",
    "anova",
    "compare",
    "datasets",
    "dirichlet",
    "glm",
    "load",
    "logit",
    "mixedlm",
    "mnlogit",
    "nls",
    "ols",
    "ordinal",
    "perceptron",
    "poisson",
    "probit",
    "quantreg",
    "rlm",
    "settings",
    "svr",
    "tobit",
    "wls",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> _Any:
    if name == "sklearn":
        return _importlib.import_module(".sklearn", __name__)
    raise AttributeError(name) if name.startswith("_") else _make_attribute_error("linfer", name, __all__)

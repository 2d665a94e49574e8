"""The saved format's schema: a tag for each class, and a saved name for each attribute.

Tags and saved names are permanent. Renaming a class or an attribute changes only its side of this table. A change of
structure needs a new format version and a migration.
"""

from __future__ import annotations

from typing import NamedTuple

from ..data.model_frame import RowCounts
from ..formula.arrays import ArraySpec
from ..formula.expressions import Expression, Function
from ..formula.factors import Factor
from ..formula.groupings import Grouping
from ..formula.nonlinear import Equation, NonlinearSpec
from ..formula.response import Response
from ..formula.smooth_terms import SmoothTerm
from ..formula.spec import ColumnType, FormulaSpec, Term
from ..inference.covariance.moments import ClusterMoments
from ..inference.fit import Fit
from ..inference.records import PenaltyInfo, RobustCovariance, StreamState
from ..linalg.blocks import Block, CategoricalInput, LevelCoding, Numbers, PiecewisePolynomialInput
from ..linalg.design import Design
from ..linalg.gram import Covariance
from ..linalg.nonlinear_design import NonlinearDesign
from ..linalg.sparse_covariance import SparseCovariance
from ..objective.exponential import NaturalParameter
from ..objective.extended_families import Beta, Geometric, NegativeBinomial
from ..objective.families import (
    Binomial,
    Family,
    Gamma,
    Gaussian,
    InverseGaussian,
    Poisson,
    QuasiBinomial,
    QuasiPoisson,
)
from ..objective.links import Cauchit, CLogLog, Identity, Link, Log, LogFailure, Logit, Power, Probit
from ..objective.losses import Likelihood
from ..objective.piecewise import PiecewiseLinear, PiecewiseLinearLoss
from ..objective.robust import Andrews, Barron, Cauchy, Hampel, Huber, Meshalkin, MEstimatorLoss, RobustLoss, Tukey
from ..objective.tweedie import Tweedie
from ..smooths.bases import CubicRegression, CyclicCubic, PSpline, SmoothBasis
from ..smooths.kernel import KernelGrid
from ..smooths.thin_plate import ThinPlate
from ..solvers.estimate import (
    DescentDetails,
    Estimate,
    LikelihoodDetails,
    PerceptronDetails,
    Separation,
    SmoothingEstimate,
)

USER_BASE_CLASSES = (Family, Link, SmoothBasis, RobustLoss, PiecewiseLinear)  # users' subclasses save their attributes


class Entry(NamedTuple):
    """A class, its attributes by saved name, and the attributes that are never saved."""

    type: type
    fields: dict[str, str]
    unsaved: tuple[str, ...] = ()


def _define_entry(saved_type: type, fields: str = "", unsaved: str = "") -> Entry:
    """Build an entry from space-separated ``fields``, each ``name`` or ``saved_name:attribute``."""
    pairs = (field.split(":") for field in fields.split())
    return Entry(saved_type, {pair[0]: pair[-1] for pair in pairs}, tuple(unsaved.split()))


_SPEC_FIELDS = "title names terms design response sources smooths groupings absorbed first_stage parts"
_DESIGN_FIELDS = "blocks intercept unit:intercept_value expand:materialize sparse shift mixing:transform_matrix"

ENTRIES: dict[str, Entry] = {
    # The fit
    "Fit": _define_entry(
        Fit,
        "kind spec estimate counts nobs method robust statistics selection:penalty_info "
        "streamed:partial_fit_count stream_state",
        "data",
    ),
    "Estimate": _define_entry(
        Estimate,
        "coef inverse:cov_unscaled loss deviance edf aliased history converged penalty dispersion "
        "probe:null_space_vector separation smoothing details",
    ),
    "Separation": _define_entry(Separation, "directions unbounded observation_count lost_rank"),
    "SmoothingEstimate": _define_entry(SmoothingEstimate, "sp bandwidths cycles biases serial_names"),
    "LikelihoodDetails": _define_entry(LikelihoodDetails, "on_boundary shape_direction"),
    "DescentDetails": _define_entry(DescentDetails, "newton_decrement"),
    "PerceptronDetails": _define_entry(PerceptronDetails, "update_count may_be_separable"),
    "Robust": _define_entry(RobustCovariance, "label covariance df is_small_sample moments"),
    "ClusterMoments": _define_entry(ClusterMoments, "root variances loadings"),
    "Selection": _define_entry(
        PenaltyInfo,
        "kind how:description alpha penalised:penalised_mask shown:reported_mask predicts:supports_prediction",
    ),
    "StreamState": _define_entry(StreamState, "displacement squared_displacement weight_sums"),
    "Counts": _define_entry(RowCounts, "total used weightless:zero_weight_count gaps:missing_counts excluded_counts"),
    "Covariance": _define_entry(Covariance, "root:left_factor diagonal right:right_factor"),
    "SparseCovariance": _define_entry(SparseCovariance, "left_factor diagonal right_factor entries multipliers"),
    # The specification
    "FormulaSpec": _define_entry(
        FormulaSpec, f"{_SPEC_FIELDS} factors offsets types row_inputs", "inferred_offset_links"
    ),
    "CurveSpec": _define_entry(
        NonlinearSpec, f"{_SPEC_FIELDS} factors offsets types row_inputs", "inferred_offset_links"
    ),
    "ArraySpec": _define_entry(ArraySpec, f"{_SPEC_FIELDS} named:has_column_names"),
    "Term": _define_entry(Term, "name factors start stop order references subterms reference_columns"),
    "ColumnType": _define_entry(ColumnType, "kind order zone period"),
    "Response": _define_entry(Response, "factors paired:is_paired is_joint"),
    "Factor": _define_entry(Factor, "expression levels width"),
    "Expression": _define_entry(
        Expression,
        "code columns functions constants learned:fitted_state row_wise imputes_from_rows allows_infinite",
        "categorised",
    ),
    "Function": _define_entry(Function, "known_as:registered_name", "user_callable"),
    "Equation": _define_entry(Equation, "expression variables parameters linear"),
    "SmoothTerm": _define_entry(
        SmoothTerm,
        "name arguments by bases limits:data_ranges k most:max_k shapes:penalty_diagonals "
        "constraints df sp bandwidth variable_range first_level shares_smoothness restriction",
    ),
    "Grouping": _define_entry(
        Grouping, "name factors cells effect_factors design effect_names blocks smooth_names predictor"
    ),
    # The design
    "Design": _define_entry(Design, _DESIGN_FIELDS, "min_chunk_rows"),
    "Curve": _define_entry(
        NonlinearDesign,
        f"{_DESIGN_FIELDS} function point:params low:lower_bounds high:upper_bounds exact:has_autodiff",
        "min_chunk_rows",
    ),
    "LevelCoding": _define_entry(LevelCoding, "matrix level_count columns"),
    "Block": _define_entry(Block, "inputs coding"),
    "Numbers": _define_entry(Numbers, "key width"),
    "Levels": _define_entry(CategoricalInput, "key cells"),
    "Pieces": _define_entry(PiecewisePolynomialInput, "key cells width"),
    # Smooth bases
    "CubicRegression": _define_entry(CubicRegression, "knots"),
    "CyclicCubic": _define_entry(CyclicCubic, "knots"),
    "PSpline": _define_entry(PSpline, "knots"),
    "ThinPlate": _define_entry(ThinPlate, "centre unit:scale knots weights root:sqrt_penalty"),
    "KernelGrid": _define_entry(KernelGrid, "nodes"),
    # Losses
    "Likelihood": _define_entry(Likelihood, "family"),
    "Rescaled": _define_entry(MEstimatorLoss, "shape:rho_function scale held:fixed_scale newton:uses_newton_weights"),
    "Hinged": _define_entry(PiecewiseLinearLoss, "cost q epsilon bandwidth"),
    "PiecewiseLinear": _define_entry(PiecewiseLinear, "breaks slopes"),
    "Huber": _define_entry(Huber, "c"),
    "Tukey": _define_entry(Tukey, "c"),
    "Andrews": _define_entry(Andrews, "c"),
    "Cauchy": _define_entry(Cauchy, "c"),
    "Barron": _define_entry(Barron, "alpha c"),
    "Hampel": _define_entry(Hampel, "a b c"),
    "Meshalkin": _define_entry(Meshalkin, "b"),
    # Families
    "Gaussian": _define_entry(Gaussian, "link"),
    "Binomial": _define_entry(Binomial, "link"),
    "QuasiBinomial": _define_entry(QuasiBinomial, "link"),
    "Poisson": _define_entry(Poisson, "link"),
    "QuasiPoisson": _define_entry(QuasiPoisson, "link"),
    "Gamma": _define_entry(Gamma, "link"),
    "InverseGaussian": _define_entry(InverseGaussian, "link"),
    "NegativeBinomial": _define_entry(NegativeBinomial, "theta estimated link"),
    "Geometric": _define_entry(Geometric, "theta estimated link"),
    "Beta": _define_entry(Beta, "precision estimated link"),
    "Tweedie": _define_entry(Tweedie, "power estimated link"),
    # Links
    "Identity": _define_entry(Identity),
    "Log": _define_entry(Log),
    "Logit": _define_entry(Logit),
    "Probit": _define_entry(Probit),
    "CLogLog": _define_entry(CLogLog),
    "Cauchit": _define_entry(Cauchit),
    "Power": _define_entry(Power, "exponent"),
    "LogFailure": _define_entry(LogFailure, "theta"),
    "NaturalParameter": _define_entry(NaturalParameter, "family"),
}
TAGS = {entry.type: tag for tag, entry in ENTRIES.items()}


def register_class(tag: str, saved_type: type, fields: str = "") -> None:
    """Add a class that only one kind of model saves. That model's module calls this; see `_define_entry`."""
    ENTRIES[tag], TAGS[saved_type] = _define_entry(saved_type, fields), tag

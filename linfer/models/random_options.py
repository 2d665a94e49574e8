"""Validation of the ``fit`` options of a model with random terms."""

from __future__ import annotations

import itertools
from typing import Any

from ..data.grouping import is_nested
from ..errors import LinferError, check_choice, check_number, format_list
from ..formula.spec import Spec
from ..inference.covariance.choice import AUTOMATIC_CLUSTERS
from .fitting import FitOptions
from .preparation import ModelData

MAX_NODE_COUNT = 500  # of the quadrature; the default never needs half as many


def find_unsupported_option(
    model_data: ModelData, is_linear: bool, fit_options: FitOptions, penalty: Any, smoothing: Any
) -> str | None:
    """Return an option or term that the marginal likelihood does not support, with the remedy, or None."""
    covariance = fit_options.covariance
    cov_types = ("nonrobust", "bootstrap", "cluster") if is_linear else ("nonrobust", "bootstrap")
    if any(smooth.is_kernel for smooth in model_data.spec.smooths.values()):
        return "a kernel smooth. Use a spline"
    if fit_options.method != "irls":
        return f"method={fit_options.method!r}. Omit method="
    if penalty is not None:
        return "penalty=. Remove it, or write the group as a factor C(g)"
    if smoothing is not None and str(smoothing).lower() not in (("reml",) if is_linear else ("reml", "ml")):
        return f"smoothing={smoothing!r}. Omit smoothing="
    if covariance.kind == AUTOMATIC_CLUSTERS:
        covariance.kind = "cluster" if is_linear else "bootstrap"
    if covariance.kind not in cov_types:
        return f"cov_type={covariance.kind!r}. Choose from {format_list(cov_types)}"
    if covariance.kind == "cluster":  # the clusters must be independent
        if not model_data.rows.is_in_memory:
            return "cov_type='cluster' on a Dask frame. Omit cov_type="
        for (name, clusters), grouping in itertools.product(covariance.groups.items(), model_data.spec.groupings):
            if not is_nested(model_data.rows.columns[grouping.key], clusters):
                return f"clusters of {name!r}, which split the levels of {grouping.name!r}. Use coarser clusters"
    return None


def collect_likelihood_options(spec: Spec, is_linear: bool, reml: Any, n_quadrature: Any) -> dict[str, Any]:
    """Validate ``reml`` and ``n_quadrature``, and return those that were given."""
    options = {name: value for name, value in (("reml", reml), ("n_quadrature", n_quadrature)) if value is not None}
    if options and not spec.groupings:
        raise LinferError(f"{next(iter(options))}= requires a random term such as (1 | g), but the formula has none.")
    if reml is not None:
        check_choice("reml", reml, (True, False))
        if reml and not is_linear:
            raise LinferError("reml=True requires the Gaussian family with the identity link. Omit reml=.")
    if n_quadrature is not None:
        check_number("n_quadrature", n_quadrature, 0, MAX_NODE_COUNT + 1, integer=True)
        if is_linear:
            raise LinferError("The likelihood of a linear mixed model is exact, so it needs no n_quadrature=. Omit it.")
        if n_quadrature > 1 and sum(len(grouping.effect_names) for grouping in spec.groupings) > 1:
            raise LinferError(
                f"n_quadrature={n_quadrature} requires a single scalar random effect, such as (1 | g). Omit it to use "
                "Laplace's approximation."
            )
        options["n_quadrature"] = int(n_quadrature)
    return options

"""Model-specific summary items, shown above and below the coefficient table."""

from __future__ import annotations

import numpy as np

from ..errors import format_count
from ..inference.fit import Fit
from ..inference.goodness import compute_aic, compute_bic, get_log_likelihood, get_null_deviance
from ..inference.model_kind import Description, SummaryItems
from ..inference.wald import Test
from ..solvers.estimate import DescentDetails
from .tables import format_number, format_pvalue

MIN_ROUNDED_DF, MAX_SHOWN_DF = 100, 1e7
METHOD_LABELS = {
    "lm": "damped Gauss-Newton",
    "gauss-newton": "Gauss-Newton",
    "newton": "Newton-Raphson",
    "gd": "gradient descent",
    "sgd": "stochastic gradient descent",
}


def describe_model(fit: Fit) -> Description:
    """Return the model kind's description, with the event level and the solver's items added."""
    description = fit.kind.describe(fit)
    levels = fit.spec.response.levels
    if levels is not None and not fit.output_labels:
        description.header_items.append(("Event", f"{fit.spec.response.names[0]} = {levels[1]} (against {levels[0]})"))
    return description._replace(footer_items=description.footer_items + _describe_method(fit))


def format_test(test: Test) -> str:
    """Format a test as its distribution, statistic and p-value."""
    p = format_pvalue(test.pvalue)
    return f"{test.distribution} = {format_number(test.statistic)}, p {p.replace('<', '< ') if '<' in p else '= ' + p}"


def format_df(value: float) -> str:
    """Format degrees of freedom, with one decimal unless ``value`` is an integer."""
    return f"{value:,.0f}" if value % 1 == 0 else f"{value:,.1f}"


def format_test_df(value: float) -> str:
    """Format estimated degrees of freedom, with a decimal only where it matters."""
    return "inf" if value > MAX_SHOWN_DF else f"{value:.1f}" if value < MIN_ROUNDED_DF else f"{value:,.0f}"


def _describe_method(fit: Fit) -> SummaryItems:
    """Return the solver, its iteration count and the distance to the optimum, for methods in `METHOD_LABELS`."""
    estimate = fit.estimate
    if fit.method not in METHOD_LABELS:
        return []
    items = [("Method", f"{METHOD_LABELS[fit.method]}, {format_count(len(estimate.history), 'iteration')}")]
    if fit.partial_fit_count:
        updates = format_count(fit.partial_fit_count, "update")
        return [*items, ("Optimum", f"not known, after {updates} from a stream")]
    if isinstance(details := estimate.details, DescentDetails):
        max_standard_errors = np.sqrt(details.newton_decrement / fit.scale) if fit.scale > 0 else 0.0
        decrement, distance = format_number(details.newton_decrement, 3), format_number(max_standard_errors, 3)
        text = f"{decrement} lower in deviance; no estimate is more than {distance} standard errors from it"
        items.append(("Optimum", text))
    return items


def describe_deviance(fit: Fit) -> tuple[str, str]:
    """Return the summary item for the residual deviance and, where it applies, the null deviance."""
    null_df = fit.nobs - fit.intercept_count - bool(fit.spec.absorbed)
    null_text = f" (null {format_number(get_null_deviance(fit), 6)} on {format_df(null_df)} df)" * (
        not fit.partial_fit_count and not fit.kind.is_nonlinear
    )
    return "Deviance", f"{format_number(fit.estimate.deviance, 6)} on {format_df(fit.df_resid)} df{null_text}"


def describe_criteria(fit: Fit) -> SummaryItems:
    """Return the summary item for AIC, BIC and log-likelihood, or no item after ``partial_fit``."""
    aic, bic, llf = (format_number(compute(fit), 6) for compute in (compute_aic, compute_bic, get_log_likelihood))
    criteria = f"{aic} (BIC {bic}, log-likelihood {llf})"
    return [("AIC", criteria if fit.family.has_likelihood else "none for a quasi family")] * (not fit.partial_fit_count)


def describe_absorbed_terms(fit: Fit) -> dict[str, str]:
    """Return the number of levels of each absorbed term, by the term as a formula writes it."""
    return {
        grouping.name
        + f"[{', '.join(grouping.effect_names[1:])}]"
        * (len(grouping.effect_names) > 1): f"{grouping.effects.level_count:,}"
        for grouping in fit.spec.absorbed
    }

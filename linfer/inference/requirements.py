"""Checks that a fit supports an operation. Each raises `LinferError` with the cause and an alternative."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..errors import LinferError

if TYPE_CHECKING:
    from .fit import Fit


def require_valid_inference(fit: Fit, operation: str, *allowed_kinds: str) -> None:
    """Raise if the model or its penalty invalidates ``operation``, unless the penalty kind is allowed."""
    if (alternative := fit.kind.inference_alternative) is not None:
        raise LinferError(
            f"{operation} cannot be given: this model predicts, but has no standard errors or p-values. "
            f"For those use {alternative}."
        )
    if fit.penalty_info is not None and fit.penalty_info.kind not in ("debiased", *allowed_kinds):
        cause = (
            "these columns were chosen from the same data"
            if fit.penalty_info.kind == "refit"
            else "a penalty biases the estimates"
        )
        raise LinferError(f"{operation} would not be valid, since {cause}. Call debiased() on the penalised fit.")


def require_likelihood(fit: Fit, operation: str, remedy: str) -> None:
    """Raise unless the fit supports inference, has a likelihood and uses the model-based covariance."""
    require_valid_inference(fit, operation)
    if not fit.kind.has_likelihood:
        raise LinferError(f"{operation} needs a likelihood, and this model has none. {remedy}")
    if fit.robust is not None:
        raise LinferError(
            f"{operation} assumes the model-based variance, so it cannot use the covariance of this fit "
            f"({fit.robust.label}). {remedy}"
        )


def require_no_kernel_smooths(fit: Fit, operation: str, remedy: str) -> None:
    """Raise for a fit with kernel smooths: it minimises no objective, which ``operation`` assumes."""
    if fit.estimate.bandwidths:
        raise LinferError(f"{operation} is not available with kernel smooths. {remedy}")


def require_no_instruments(fit: Fit, operation: str) -> None:
    """Raise for two-stage least squares, whose residuals are not those of a projection."""
    if fit.spec.first_stage is not None:
        raise LinferError(f"{operation} cannot be given for two-stage least squares. Examine the fits in first_stage.")

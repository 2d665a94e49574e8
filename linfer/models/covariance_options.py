"""Validation of ``cov_type``, ``cov_kwds`` and ``cluster``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import LinferError, check_choice, check_number, format_list
from ..inference.covariance.choice import AUTOMATIC_CLUSTERS, COVARIANCE_ALIASES, COVARIANCE_TYPES

CANONICAL_TYPES = {name.lower(): name for name in COVARIANCE_TYPES} | COVARIANCE_ALIASES


def validate_covariance(
    supported: tuple[str, ...], model_name: str, cov_type: str | None, cov_kwds: Mapping[str, Any] | None, cluster: Any
) -> tuple[str, dict[str, Any]]:
    """Return the kind of `CovarianceChoice` and its options. The first of the ``supported`` types is the default."""
    options, default = dict(cov_kwds or {}), supported[0] if cluster is None else "cluster"
    kind = default if cov_type is None else CANONICAL_TYPES.get(str(cov_type).lower(), cov_type)
    if kind in list(COVARIANCE_TYPES) and kind not in supported:
        hint = (
            f"Choose from {format_list(supported, len(supported))}." if supported[1:] else "It has no standard errors."
        )
        raise LinferError(f"{model_name} does not support cov_type={kind!r}. {hint}")
    check_choice("cov_type", kind, supported)
    required, allowed = COVARIANCE_TYPES[kind]
    if cluster is not None:
        if "groups" in options or "groups" not in required + allowed:
            conflict = "cov_kwds['groups']" if "groups" in options else f"cov_type={cov_type!r}"
            raise LinferError(f"cluster= cannot be combined with {conflict}. Remove one.")
        options["groups"] = cluster
    if unknown_keys := [key for key in options if key not in required + allowed]:
        accepted = f"accepts only {format_list(required + allowed)} in" if required + allowed else "accepts no"
        raise LinferError(f"cov_type={kind!r} {accepted} cov_kwds; got {format_list(unknown_keys)}.")
    if missing_keys := [key for key in required if options.get(key) is None]:
        alternative = " or cluster=" * (missing_keys[0] == "groups")
        raise LinferError(f"cov_type={kind!r} requires cov_kwds={{{missing_keys[0]!r}: ...}}{alternative}.")
    if "maxlags" in options:
        check_number("maxlags", options["maxlags"], -1, integer=True)
    return AUTOMATIC_CLUSTERS if cov_type is None and cluster is not None else kind, options

"""The constructor of linear mixed models, which also takes statsmodels' arguments for the random terms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ..data.frames import Frame
from ..errors import LinferError
from ..formula.syntax import get_called_name, parse_formula, unescape_name
from ..objective.families import Gaussian
from ..results.mixed import LinearMixedResults
from ..statsmodels_hints import validate_keywords
from .base import bind_formula, collect_row_options
from .glm import LikelihoodModel

UNNAMED_GROUPS = "Group"  # the column for groups= given as values


@validate_keywords
def mixedlm(
    formula: str,
    data: Any = None,
    *,
    groups: Any = None,
    re_formula: str | None = None,
    vc_formula: Mapping[str, str] | None = None,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    missing: str = "drop",
) -> LikelihoodModel[LinearMixedResults]:
    """Create a linear mixed model, ``y = X b + Z u + e``, with normal random effects ``u`` and errors ``e``.

    Parameters
    ----------
    formula : str
        Model formula with random terms in lme4's syntax: ``(1 | g)``, ``(x | g)``, ``(x || g)``, ``(0 + x | g)``,
        ``(1 | a:b)`` or ``(1 | a/b)``.
    groups : column name, Series or array, optional
        As in statsmodels: adds the term ``(re_formula | groups)``. Values without a name become the column "Group".
    re_formula : str, optional
        The effects of ``groups``. The default is an intercept, or none if ``vc_formula`` is given.
    vc_formula : dict, optional
        Further effects within ``groups``, each with one variance: ``"0 + C(f)"`` adds ``(1 | groups:f)``, and
        ``"0 + x"`` adds ``(0 + x | groups)``.

    See `glm` for the other parameters, and for ``fit(reml=True)``.

    Examples
    --------
    >>> fit = mixedlm("distance ~ age * sex + (age | child)", datasets.load("dental")).fit()
    """
    options = collect_row_options(locals())
    if groups is not None:
        name, data = _name_groups(groups, data)
        formula = " + ".join([formula, *_write_random_terms(name, re_formula, vc_formula, data)])
    elif re_formula is not None or vc_formula is not None:
        raise LinferError("re_formula= and vc_formula= require groups=. Or write the terms in the formula, as (x | g).")
    model: LikelihoodModel[LinearMixedResults] = LikelihoodModel(
        bind_formula(formula, data, options), Gaussian(), options
    )
    if not model._model_data.spec.groupings:
        raise LinferError(f"{formula!r} has no random term. Add one such as (1 | g), or use ols.")
    return model


def _name_groups(groups: Any, data: Any) -> tuple[str, Any]:
    """Return the column name of ``groups``, and ``data`` with that column."""
    if isinstance(groups, str):
        return groups, data
    if not isinstance(data, pd.DataFrame):
        raise LinferError("groups= can be values only with a pandas frame. Pass a column name.")
    name = getattr(groups, "name", None)
    if isinstance(groups, pd.Series) and isinstance(name, str) and name in data and groups.equals(data[name]):
        return name, data
    if UNNAMED_GROUPS in data:
        raise LinferError(f"groups= as values would replace the column {UNNAMED_GROUPS!r}. Pass a column name.")
    return UNNAMED_GROUPS, data.assign(**{UNNAMED_GROUPS: Frame(data).align_values(groups, "groups").array})


def _write_random_terms(
    name: str, re_formula: str | None, vc_formula: Mapping[str, str] | None, data: Any
) -> list[str]:
    """Translate statsmodels' arguments to random terms on the column ``name``."""
    group = name if name.isidentifier() else f"`{name}`"
    effects = ("0" if vc_formula else "1") if re_formula is None else str(re_formula).strip(" ~")
    terms = [] if effects == "0" and vc_formula else [f"({effects} | {group})"]
    frame = Frame({} if data is None else data)
    for key, text in (vc_formula or {}).items():
        codes = parse_formula(f"_ ~ {str(text).lstrip(' ~')}", frame).terms
        if len(codes) != 1:
            raise LinferError(f"vc_formula[{key!r}] must be a single term such as '0 + C(f)' or '0 + x'; got {text!r}.")
        factors, slopes = [group], list[str]()
        for code in codes[0]:
            column = unescape_name(code)
            is_text = column in frame and frame.read_columns([column])[column].levels is not None
            if get_called_name(code) == "C":
                factors.append(code[2:-1] if code[2:-1].isidentifier() else code)
            else:
                (factors if is_text else slopes).append(code)
        terms.append(f"({'0 + ' + ':'.join(slopes) if slopes else '1'} | {':'.join(factors)})")
    return terms

"""Analysis of variance and side-by-side comparison of fitted models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..errors import LinferError, check_choice
from ..inference.anova import build_model_table, build_term_table
from ..inference.fit import Fit
from ..inference.mixed.anova import build_mixed_model_table, build_mixed_term_table
from ..inference.parts.comparison import build_distribution_table, needs_distribution_test
from ..report.comparison import build_comparison
from ..report.tables import Report
from .core import CoreResults
from .multi_fit import SeveralResults


def _unwrap_fit(results: Any) -> Fit:
    """Return the `Fit` of a single-fit results object, or raise `LinferError`."""
    if isinstance(results, SeveralResults):
        raise LinferError(f"These results contain several fits. Select one, as in fit[{next(iter(results))!r}].")
    if not isinstance(results, CoreResults):
        raise LinferError(f"Expected the results of a fit, not {type(results).__name__}. Did you call .fit()?")
    return results._fit


def anova(*fits: Any, typ: int | str | None = None, test: str | None = None) -> pd.DataFrame:
    """Test the terms of one fit, or compare a sequence of nested fits.

    Parameters
    ----------
    *fits : results
        Several fits must be nested and have the same rows, response and family. They are sorted by size, and each is
        tested against the previous one.
    typ : {1, 2, 3}, optional
        The type of test, for a single fit. Type 1, the default, adjusts each term for those before it in the formula.
        Type 2, the default with smooths, adjusts for all terms that do not contain it. Type 3 adjusts for all other
        terms, under sum-to-zero contrasts.
    test : {"F", "lr", "wald", "score"}, optional
        The default tests the reduction in deviance: an F test if the dispersion is estimated, and a likelihood-ratio
        chi-square test if it is known. With a robust covariance, the Wald test is the default and the only option.
        A mixed model's terms get F tests with Satterthwaite's ``df_denom``; several mixed fits are refitted by maximum
        likelihood and compared by their likelihood ratio, allowing for variances on the boundary. So are
        a Poisson and a negative binomial fit, and a fit with its zero-inflated form.

    Returns
    -------
    DataFrame
        One row per term or fit, with ``df``, ``statistic`` and ``pvalue``.
    """
    unwrapped_fits = [_unwrap_fit(results) for results in fits]
    if not unwrapped_fits or (len(unwrapped_fits) > 1 and typ is not None):
        raise LinferError("anova requires one fit, optionally with typ=, or several nested fits without typ=.")
    if len(unwrapped_fits) > 1 and needs_distribution_test(unwrapped_fits):
        return build_distribution_table(unwrapped_fits, test)
    if len(unwrapped_fits) > 1:
        is_mixed = any(fit.spec.groupings for fit in unwrapped_fits)
        return (build_mixed_model_table if is_mixed else build_model_table)(unwrapped_fits, test)
    typ = {None: 2 if unwrapped_fits[0].spec.smooths else 1, "I": 1, "II": 2, "III": 3}.get(typ, typ)  # type: ignore[arg-type]
    check_choice("typ", typ, (1, 2, 3))
    spec = unwrapped_fits[0].spec
    build_table = build_mixed_term_table if spec.groupings and not spec.parts else build_term_table
    return build_table(unwrapped_fits[0], int(typ), test)  # type: ignore[arg-type]


def compare(fits: Sequence[Any] | Mapping[str, Any], *, exponentiate: bool = False, stars: bool = True) -> Report:
    """Tabulate several fits side by side.

    Parameters
    ----------
    fits : list or dict of results
        The keys of a dict become the column headers.
    exponentiate : bool
        Show odds ratios or rate ratios with 95% confidence intervals.
    stars : bool
        Mark p-values below 0.05, 0.01 and 0.001.

    Returns
    -------
    Report
        Supports the same output formats as ``summary()``.
    """
    fits = getattr(fits, "_parts", fits)
    if not isinstance(fits, Mapping | list | tuple) or not fits:
        raise LinferError("compare requires a non-empty list or a dict of fits.")
    results_by_name = fits if isinstance(fits, Mapping) else {f"({i + 1})": results for i, results in enumerate(fits)}
    return build_comparison(
        {str(name): _unwrap_fit(results) for name, results in results_by_name.items()}, exponentiate, stars
    )

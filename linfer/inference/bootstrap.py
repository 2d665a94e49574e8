"""Row and cluster bootstrap. A resample consists of the training rows with new frequency weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..data.rows import FREQUENCY, WEIGHTS
from ..errors import LinferError, LinferWarning, check_number, format_list, warn
from ..linalg.gram import Covariance
from ..progress import iterate_with_progress
from ..runtime import Array, check_memory
from ..solvers.estimate import Estimate
from .fit import Fit
from .requirements import require_valid_inference

MAX_RESAMPLES = 1_000_000  # the Monte Carlo error of a standard error is then 0.07%
RANK_ROUNDING_GUARD = 1e-9  # added before rounding down, so that rounding error does not lower an integer rank


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """Coefficients refitted to resamples. A coefficient that a resample cannot estimate is NaN or infinite."""

    _draws: Array
    _params: Array
    _names: list[str]
    df: float

    @property
    def reps(self) -> int:
        """The number of resamples."""
        return len(self._draws)

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients, with one row per resample."""
        return pd.DataFrame(self._draws, columns=self._names, copy=True)

    @property
    def bse(self) -> pd.Series:
        """The standard deviation of each coefficient over the resamples that estimate it."""
        return self.params.replace([np.inf, -np.inf], np.nan).std()

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return percentile intervals at level ``1 - alpha``. Infinite draws count, so a bound can be infinite."""
        check_number("alpha", alpha, 0, 1)
        sorted_draws, counts = np.sort(self._draws, axis=0), (~np.isnan(self._draws)).sum(axis=0)
        rank = np.maximum(np.floor((counts + 1) * alpha / 2 + RANK_ROUNDING_GUARD).astype(int), 1)
        columns = np.arange(len(self._names))
        return pd.DataFrame({0: sorted_draws[rank - 1, columns], 1: sorted_draws[counts - rank, columns]}, self._names)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the estimates with their bootstrap standard errors and percentile intervals."""
        bounds = self.conf_int(alpha)
        return pd.DataFrame({"estimate": self._params, "se": self.bse, "ci_lower": bounds[0], "ci_upper": bounds[1]})

    def covariance(self) -> Covariance:
        """Return the covariance of the draws, using only the finite draws of each coefficient."""
        is_finite = np.isfinite(self._draws)
        counts = is_finite.sum(axis=0)
        means = np.where(is_finite, self._draws, 0).sum(axis=0) / np.maximum(counts, 1)
        deviations = np.where(is_finite, self._draws - means, 0)
        return Covariance((deviations / np.sqrt(np.maximum(counts - 1, 1))).T)

    def __repr__(self) -> str:
        return repr(self.summary_frame())


def run_bootstrap(fit: Fit, groups: Array | None, reps: int = 999, seed: int = 0) -> Bootstrap:
    """Refit the model to ``reps`` resamples.

    ``groups`` holds the cluster code of each row, (n,), and whole clusters are resampled. If it is None, individual
    observations are resampled.
    """
    problem = fit.require_in_memory_data("The bootstrap").problem
    rows = problem.with_initial_coef(fit.estimate.coef).rows
    frequency = rows.columns.get(FREQUENCY, 1.0)
    precision = rows.columns.get(WEIGHTS, 1.0) / frequency
    unit_count = check_unit_count(int(rows.nobs if groups is None else groups.max() + 1))

    def refit_resample(generator: np.random.Generator) -> Estimate:
        if groups is None and FREQUENCY in rows.columns:
            counts = 1.0 * generator.multinomial(unit_count, frequency / unit_count)
        else:
            counts = 1.0 * np.bincount(generator.integers(unit_count, size=unit_count), minlength=unit_count)
            counts = counts if groups is None else counts[groups] * frequency
        resample = rows.with_columns({FREQUENCY: counts, WEIGHTS: counts * precision}).take(np.flatnonzero(counts))
        return fit.refit(rows=resample, loss=problem.loss, omitted=fit.estimate.aliased).estimate

    draws = collect_draws(fit, refit_resample, reps, seed)
    return Bootstrap(draws, fit.params, fit.names, np.inf if groups is None else unit_count - 1)


def check_unit_count(unit_count: int) -> int:
    """Return the number of rows or clusters to resample, or raise if there is only one."""
    if unit_count < 2:
        raise LinferError("The bootstrap needs at least two rows or clusters, but there is one.")
    return unit_count


def collect_draws(fit: Fit, refit_resample: Callable[[np.random.Generator], Estimate], reps: int, seed: int) -> Array:
    """Return the coefficients (reps, p) of ``refit_resample``. A refit that raises a `LinferError` gives NaN."""
    require_valid_inference(fit, "The bootstrap")
    check_number("reps", reps, 1, integer=True)
    if reps > MAX_RESAMPLES:
        raise LinferError(f"reps={int(reps):,} exceeds the limit of {MAX_RESAMPLES:,} resamples. Lower reps.")
    check_memory(
        3 * reps * len(fit.names), f"{int(reps):,} resamples of {len(fit.names):,} coefficients", "Lower reps."
    )
    check_number("seed", seed, -1, integer=True)
    draws, generator = np.full((int(reps), len(fit.names)), np.nan), np.random.default_rng(int(seed))
    for draw in iterate_with_progress(draws, "Bootstrap"):
        try:
            estimate = refit_resample(generator)
        except LinferError:
            continue
        draw[:] = estimate.params
        if estimate.null_space_vector is not None:  # a missing level changes what other coefficients estimate
            draw[(estimate.null_space_vector != 0) & np.isfinite(draw)] = np.nan
    draws[:, fit.estimate.aliased] = np.nan
    failure_counts = (~np.isfinite(draws[:, fit.finite_mask])).sum(axis=0)
    if failure_counts.any():
        names = np.array(fit.names)[fit.finite_mask][failure_counts > 0].tolist()
        warn(
            f"Up to {failure_counts.max()} of {reps} resamples gave no finite estimate of {format_list(names)}, "
            "as when a level is missing or separated. The standard errors use the other resamples, and may be too "
            "small.",
            LinferWarning,
        )
    return draws

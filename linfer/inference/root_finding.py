"""Safeguarded secant search for an endpoint of a profile interval."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

MAX_ITERATIONS = 60
MAX_BRACKET_ITERATIONS = 12  # if the cutoff is not bracketed after this iteration, the endpoint is infinite
VALUE_TOLERANCE = 1e-6  # absolute, on the scale of a z statistic
BRACKET_TOLERANCE = 1e-9  # relative to the initial step


def find_crossing(
    function: Callable[[float], float],
    cutoff: float,
    inside: float,
    inside_value: float,
    step: float,
    tolerance: float = VALUE_TOLERANCE,
) -> float:
    """Solve ``function(x) = cutoff`` by the secant method, which suits a nearly linear likelihood-ratio root.

    Parameters
    ----------
    function : callable
    cutoff : float
    inside, inside_value : float
        A starting point at which ``function`` is below ``cutoff``, and its value there.
    step : float
        The initial step. Its sign is the search direction.
    tolerance : float
        The distance of ``function`` from ``cutoff`` at which the search stops.

    Returns
    -------
    float
        The solution, or infinity with the sign of ``step`` if no bracket is found.
    """
    # brentq needs a separate bracket search, 6% more refits, and a 0.16 s import in the first Firth summary.
    outside, trial, previous = np.nan, inside + step, (inside, inside_value)
    for iteration in range(MAX_ITERATIONS):
        value = function(trial)
        if abs(value - cutoff) < tolerance or abs(outside - inside) < BRACKET_TOLERANCE * abs(step):
            return trial
        inside, outside = (trial, outside) if value < cutoff else (inside, trial)
        slope = (value - previous[1]) / (trial - previous[0])
        previous = (trial, value)
        secant = trial + (cutoff - value) / slope if slope and np.isfinite(slope) else np.nan
        if np.isnan(outside):
            if iteration > MAX_BRACKET_ITERATIONS:
                return np.copysign(np.inf, step)
            trial = secant if 0 < (secant - trial) / step < 2**iteration else trial + step * 2**iteration
        else:
            trial = secant if (secant - inside) * (outside - secant) > 0 else (inside + outside) / 2
    return trial

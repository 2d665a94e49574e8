"""Tests on the cosine transform of binned residuals, which is white noise if a smooth's basis is large enough."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..formula.smooth_terms import SmoothTerm
from ..runtime import Array
from .distributions import compute_chi2_or_f_pvalue

ROUNDING_GUARD = 1e-9  # added before rounding down, so that rounding error does not lower an integer
MULTIVARIATE_GROWTH_FACTOR = 1.6  # per argument, where the residuals show a pattern
MIN_SERIAL_FREQUENCIES = 40  # fewer cannot tell autocorrelation from signal
CORRELATIONS = np.tanh(np.arange(0, 3, 0.05))  # the candidates for an AR(1) coefficient, up to 0.995
MIN_SERIAL_RATIO = 10.0  # likelihood ratio of AR(1) against white noise; its p-value is under 0.001
PEAK_WIDTH, MIN_PEAK_PVALUE = 3, 0.05  # a cycle spreads over adjacent frequencies; its Bonferroni test is conservative
SEGMENT_COUNT, MIN_SEGMENT_PVALUE = 8, 1e-3  # a jump or a spike concentrates the innovations in one segment


class ResidualPattern(NamedTuple):
    """The p-value of a pattern beyond the basis, the factor by which to increase ``k``, and whether it is noise."""

    pvalue: float
    growth_factor: float
    is_serial_noise: bool = False


def test_spectrum(
    smooth: SmoothTerm, score_sums: Array, weight_sums: Array, dispersion: float, tests_resolved: bool
) -> ResidualPattern:
    """Test the energy in each octave of frequencies, and adjust the smallest p-value by Bonferroni's rule.

    ``score_sums`` and ``weight_sums`` have shape (components, *bins per argument). ``tests_resolved`` includes the
    frequencies that the basis resolves, which is valid only for the scores that the fit sets to zero.
    """
    shape, argument_count = score_sums.shape, len(smooth.arguments)
    residuals = spectrum = np.where(weight_sums > 0, score_sums / np.sqrt(weight_sums * dispersion), 0)
    # Importing scipy.fft would add 22 ms to the first fit with a smooth; this loop takes 0.1 to 3.4 ms.
    for axis, size in enumerate(shape[1:], 1):  # orthonormal DCT-II along each argument
        cosines = np.cos(np.pi * np.outer(np.arange(size), np.arange(size) + 0.5) / size) * np.sqrt(2 / size)
        cosines[0] /= np.sqrt(2)
        spectrum = np.moveaxis(np.tensordot(cosines, spectrum, (1, axis)), 0, axis)
    marginal_k = smooth.k if len(smooth.k) == argument_count else [smooth.k[0] ** (1 / argument_count)] * argument_count
    frequency = np.max([index / k for index, k in zip(np.indices(shape[1:]), marginal_k, strict=True)], axis=0)
    # Octave 0 is the upper half of the frequencies that the basis resolves.
    octaves = np.floor(np.log2(frequency + ROUNDING_GUARD)).astype(int).ravel() + 1
    # All lower frequencies form band 0. A basis that is unevenly spaced in the ranks can miss those too.
    energy, bands = (spectrum**2).sum(axis=0).ravel(), np.maximum(octaves + 1, 0)
    if not bands.any() or not np.isfinite(energy).all():
        return ResidualPattern(np.nan, 1.0)
    pvalues = compute_chi2_or_f_pvalue(np.bincount(bands, energy), np.bincount(bands) * shape[0])
    pvalues[: 0 if tests_resolved else 2] = 1.0
    top_band = int(np.nanargmin(pvalues))
    pvalue = min(float(pvalues[top_band]) * len(pvalues), 1.0)
    if argument_count > 1:
        return ResidualPattern(pvalue, MULTIVARIATE_GROWTH_FACTOR)
    is_serial_noise = shape[0] == 1 and _is_serial_noise(residuals[0], energy, bands)
    return ResidualPattern(pvalue, max(2.0, 0.75 * 2**top_band), is_serial_noise)


def _is_serial_noise(residuals: Array, energy: Array, bands: Array) -> bool:
    """Return whether ``residuals`` (bins,) are AR(1) noise: not white, no better fitted by a signal, and even.

    The model is fitted by Whittle's likelihood, to the frequencies that the basis does not resolve. Noise that is
    correlated only within the bins raises all the frequencies alike. A signal stands out in frequency or in position.
    """
    frequencies = np.flatnonzero(bands > 1)
    if len(frequencies) < MIN_SERIAL_FREQUENCIES:
        return False
    energy, bands, correlations = energy[frequencies], bands[frequencies] - 2, CORRELATIONS[:, None]
    gains = 1 + correlations**2 - 2 * correlations * np.cos(np.pi * frequencies / len(residuals))
    variances = gains @ energy / len(energy)
    criteria = len(energy) * (np.log(variances) + 1) - np.log(gains).sum(axis=1)
    best = int(criteria.argmin())
    white_criterion = energy.sum() if variances[0] > 1 else criteria[0]
    if not white_criterion - criteria[best] > MIN_SERIAL_RATIO:
        return False
    if criteria[best] > _compute_signal_criterion(energy, bands):
        return False
    whitened = gains[best] * energy / variances[best]
    innovations = (residuals[1:] - CORRELATIONS[best] * residuals[:-1]) ** 2
    segments = np.arange(len(innovations)) * SEGMENT_COUNT // len(innovations)
    peaks = np.convolve(whitened, np.ones(PEAK_WIDTH), "valid")
    peak_pvalue = compute_chi2_or_f_pvalue(peaks.max(), PEAK_WIDTH) * len(peaks)
    segment_pvalues = compute_chi2_or_f_pvalue(
        np.bincount(segments, innovations / innovations.mean()), np.bincount(segments)
    )
    return bool(peak_pvalue > MIN_PEAK_PVALUE and segment_pvalues.min() * SEGMENT_COUNT > MIN_SEGMENT_PVALUE)


def _compute_signal_criterion(energy: Array, bands: Array) -> float:
    """Return the best Whittle criterion of a signal in the lowest ``bands`` plus white noise, on the scale of AR(1)'s.

    Each band of the signal has a level of its own, and all but the first are charged as in AIC.
    """
    criteria = []
    for band_count in range(1, max(bands.max(), 2)):
        groups = np.minimum(bands, band_count)
        counts = np.bincount(groups)
        criteria.append(counts @ (np.log(np.bincount(groups, energy) / counts) + 1) + 2 * (band_count - 1))
    return float(min(criteria))

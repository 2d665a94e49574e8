"""Estimation of the negative binomial, Beta and Tweedie shapes on flat likelihoods and under rescaled weights."""

import numpy as np
import pandas as pd
import pytest

import linfer as lf
from linfer.solvers.newton import minimise_in_box


def simulate_tweedie(seed, row_count, power):
    """Return rows with means near 1e5 and small noise, for which the likelihood is nearly flat in the power."""
    rng = np.random.default_rng(seed)
    x, weights = rng.normal(size=row_count), rng.uniform(0.2, 5, row_count)
    mean, scale = 1e5 * np.exp(0.5 * x), 20
    counts = rng.poisson(mean ** (2 - power) / (scale * (2 - power)))
    y = rng.gamma(counts * (2 - power) / (power - 1), scale * (power - 1) * mean ** (power - 1))
    return pd.DataFrame({"x": x, "y": y, "w": weights})


def estimate_shape(formula, data, family, weights):
    return lf.glm(formula, data, family, weights=weights).fit().family.shape


def test_tweedie_power_is_invariant_to_the_scale_of_the_weights():
    data = simulate_tweedie(9, 6, 1.5)
    expected = estimate_shape("y ~ x", data, lf.Tweedie(), data.w)
    assert estimate_shape("y ~ x", data, lf.Tweedie(), 1e12 * data.w) == pytest.approx(expected, rel=1e-6)


def test_tweedie_power_that_diverges_is_rejected_under_large_weights():
    for seed, row_count in [(12, 6), (2, 15)]:
        data = simulate_tweedie(seed, row_count, 1.5)
        for factor in (1, 1e12):
            with pytest.raises(lf.LinferError, match="converges to its bound 2"):
                estimate_shape("y ~ x", data, lf.Tweedie(), factor * data.w)


@pytest.mark.parametrize(
    ("response", "family"),
    [
        ("overdispersed", lf.NegativeBinomial()),
        ("overdispersed", lf.NegativeBinomial(link="sqrt")),
        ("underdispersed", lf.NegativeBinomial()),
        ("proportion", lf.Beta()),
        ("proportion", lf.Beta(link="log")),
    ],
)
@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_shape_is_invariant_to_the_scale_of_the_weights(response, family, factor):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.uniform(-1, 1, 200), "w": rng.uniform(0.2, 5, 200)})
    mean = np.exp(1 + 0.5 * data.x)
    data["overdispersed"] = rng.poisson(rng.gamma(3, mean / 3))
    data["underdispersed"] = rng.binomial(8, 0.5, 200)
    data["proportion"] = rng.beta(3 * mean, 9)
    expected = estimate_shape(f"{response} ~ x", data, family, data.w)
    assert estimate_shape(f"{response} ~ x", data, family, factor * data.w) == pytest.approx(expected, rel=1e-5)


def test_newton_search_descends_when_one_component_of_a_correlated_step_is_one():
    hessian, minimiser = np.array([[9.0, 2.999], [2.999, 1.0]]), np.array([1.0, -3.01])

    def compute_derivatives(point):
        gradient = hessian @ (point - minimiser)
        return gradient @ (point - minimiser) / 2, gradient, hessian

    bound = np.full(2, 10.0)
    np.testing.assert_allclose(minimise_in_box(compute_derivatives, np.zeros(2), -bound, bound), minimiser)

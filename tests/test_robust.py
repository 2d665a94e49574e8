"""Robust losses, and M- and MM-estimates."""

from types import SimpleNamespace

import numpy as np
import pytest
from conftest import assert_fits_close, make_dataset
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

import linfer as lf
from linfer.objective.classification import Softmax
from linfer.objective.losses import HessianType
from linfer.objective.piecewise import SmoothedPiecewiseLinearLoss
from linfer.objective.robust import MEstimatorLoss

LOSSES = [
    lf.Huber(),
    lf.Tukey(),
    lf.Andrews(),
    lf.Hampel(),
    lf.Cauchy(),
    lf.Meshalkin(),
    *map(lf.Barron, (1, 0, -2, -np.inf)),
]


class LogCosh(lf.RobustLoss):
    def rho(self, u):
        return np.logaddexp(u, -u) - np.log(2)


@pytest.mark.parametrize(
    "loss",
    [
        *(
            MEstimatorLoss(robust_loss, 1.3, uses_newton_weights=True)
            for robust_loss in [*LOSSES, lf.Barron(2), LogCosh()]
        ),
        SmoothedPiecewiseLinearLoss(lf.PiecewiseLinear([0, 1], [-1, 1, 2]), 3.0),
    ],
    ids=repr,
)
def test_loss_derivatives_match_finite_differences(loss):
    rows, eta = SimpleNamespace(y=np.linspace(-9, 9, 50), precision=np.linspace(0.5, 2, 50)), np.full(50, 0.1)
    actual, forward, backward = (
        loss.compute_derivatives(rows, eta + step, HessianType.OBSERVED) for step in (0, 1e-4, -1e-4)
    )
    np.testing.assert_allclose(actual.score, (backward.value - forward.value) / 4e-4, atol=1e-6)
    np.testing.assert_allclose(actual.weight, (backward.score - forward.score) / 2e-4, atol=1e-5)


def test_softmax_derivatives_match_finite_differences():
    rows, eta = SimpleNamespace(y=np.arange(8.0) % 4, columns={}), np.random.default_rng(0).normal(size=(3, 8))
    actual = Softmax(4).compute_derivatives(rows, eta, HessianType.OBSERVED)
    for (j, k), weight in zip(np.transpose(np.tril_indices(3)), actual.weight, strict=True):
        forward, backward = (
            Softmax(4).compute_derivatives(rows, eta + step * (np.arange(3) == j)[:, None], None)
            for step in (1e-5, -1e-5)
        )
        np.testing.assert_allclose(
            [actual.score[j], weight],
            [(backward.value - forward.value) / 4e-5, (backward.score - forward.score)[k] / 2e-5],
            atol=1e-8,
        )


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_loss_default_constants_give_95_percent_efficiency(loss):
    def compute_normal_expectation(f):
        return quad(lambda u: f(np.array([u]))[0] * np.exp(-u * u / 2) / np.sqrt(np.pi / 2), 0, 10, limit=200)[0]

    assert compute_normal_expectation(loss.psi_derivative) ** 2 / compute_normal_expectation(
        lambda u: loss.psi(u) ** 2
    ) == pytest.approx(0.95, abs=5e-4)


def test_barron_limits_match_known_losses():
    u = np.linspace(-5, 5, 21)
    for alpha, nearby_alpha, limit in (
        (2, 2 - 1e-9, u * u / 2),
        (0, 1e-9, lf.Cauchy(2**0.5).rho(u)),
        (-np.inf, -1e9, lf.Meshalkin(1).rho(u)),
    ):
        np.testing.assert_allclose(
            [lf.Barron(alpha, 1).rho(u), lf.Barron(nearby_alpha, 1).rho(u)], [limit] * 2, atol=1e-6
        )


@given(st.integers(0, 10**6), st.sampled_from([12, 25, 60, 400]), st.sampled_from([*LOSSES, LogCosh()]))
def test_rlm_satisfies_estimating_equations(seed, n, loss):
    data = make_dataset(n, seed)
    data["y"] += np.random.default_rng(seed).standard_t(1.5, n)
    model = lf.rlm("y ~ x + z", data, loss, weights="w")
    fit = model.fit()
    residuals = (fit.resid * np.sqrt(data.w)).to_numpy()
    assert fit.scale == pytest.approx(np.median(np.abs(residuals)) / 0.6745, rel=1e-4)
    np.testing.assert_allclose((loss.psi(residuals / fit.scale) * np.sqrt(data.w)) @ model.exog, 0, atol=1e-5 * n)


@pytest.mark.parametrize(("n", "p"), [(60, 1), (200, 5), (400, 20), (20_000, 10)])
def test_mm_resists_high_leverage_outliers(n, p):
    rng = np.random.default_rng(n)
    X, is_outlier = rng.normal(size=(n, p)), np.arange(n) < 0.4 * n
    y = X.sum(axis=1) + 0.5 * rng.normal(size=n)
    X[is_outlier, 0], y[is_outlier] = rng.normal(10, 1, is_outlier.sum()), rng.normal(-30, 1, is_outlier.sum())
    model = lf.RLM(y, lf.add_constant(X))
    fit = model.fit("mm")
    assert np.abs((fit.params[1:] - 1) / fit.bse[1:]).max() < 3.5 and fit.bse[1:].max() < 1.5 / np.sqrt(n)
    assert (fit.weights[is_outlier] == 0).all() and fit.params.equals(model.fit("mm").params)


def test_mm_exact_majority_fit_warns(data):
    data["y"] = np.where(data.t < 4, 1 + 2 * data.x, data.y)
    with pytest.warns(lf.LinferWarning, match="half the rows"):
        fit = lf.rlm("y ~ x", data).fit("mm")
    np.testing.assert_allclose([*fit.params, fit.scale], [1, 2, 0], atol=1e-10)


def test_huber_large_threshold_matches_ols(data):
    for options in ({}, {"cov_type": "HC1"}, {"cov_type": "cluster", "cov_kwds": {"groups": "age"}}):
        assert_fits_close(
            lf.rlm("y ~ x + g", data, lf.Huber(1e6), weights="w").fit(**options),
            lf.ols("y ~ x + g", data, weights="w").fit(**options),
        )
    np.testing.assert_allclose(
        *(
            m.fit(penalty=lf.Lasso(0.1)).params
            for m in (lf.rlm("y ~ x + g", data, lf.Huber(1e6)), lf.ols("y ~ x + g", data))
        ),
        atol=1e-7,
    )


@pytest.mark.parametrize("loss", [lf.Huber(), lf.Tukey()], ids=repr)
def test_rlm_lasso_satisfies_kkt_conditions(loss):
    data = make_dataset(300)
    data["y"] += 20 * data.x + 100 * (data.t > 4.8)
    model = lf.rlm("y ~ x + z + age + g + w + h", data, loss)
    fit, X = model.fit(penalty=lf.Lasso(0.05)), model.exog.iloc[:, 1:]
    scores = (fit.weights * fit.resid) @ X / (len(data) * X.std(ddof=0))
    np.testing.assert_allclose(scores.clip(-0.05, 0.05), scores, atol=1e-6)
    np.testing.assert_allclose(scores[fit.params[1:] != 0].abs(), 0.05, atol=1e-6)
    assert fit.params["x"] == pytest.approx(20.5, abs=0.3) and (fit.params == 0).any()


def test_rlm_invalid_input_raises(data):
    with pytest.raises(lf.LinferError, match="redescending"):
        lf.rlm("y ~ x", data, lf.Huber()).fit("mm")
    with pytest.raises(lf.LinferError, match="its derivative"):
        lf.rlm("y ~ x", data, type("Wrong", (LogCosh,), {"psi": lambda self, u: u})())
    with pytest.raises(lf.ConvergenceError):
        lf.rlm("y ~ x", data).fit(maxiter=1)


@pytest.mark.parametrize(("n", "rare", "method"), [(200, 5, "m"), (200, 3, "m"), (2000, 3, "mm"), (5000, 5, "mm")])
@pytest.mark.parametrize("seed", range(4))
def test_rlm_rare_level_resists_outlier(n, rare, method, seed):
    data = make_dataset(n, seed).assign(rare=lambda data: data.index < rare)
    data["y"] += 10 * data.rare + 50 * (data.index == 0)
    assert lf.rlm("y ~ x + rare", data, lf.Tukey()).fit(method).params["rare[T.True]"] == pytest.approx(10, abs=2.5)


def test_rlm_large_response_shift_keeps_standard_errors(data):
    np.testing.assert_allclose(
        lf.rlm("I(10 * y + 1.7e12) ~ x", data).fit().bse, 10 * lf.rlm("y ~ x", data).fit().bse, 1e-3
    )

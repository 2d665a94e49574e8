"""Default estimates, intervals and tests in the cases where a simpler method is silently wrong."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import linfer as lf

ignore_aliasing = pytest.mark.filterwarnings("ignore::linfer.RankWarning")


def estimate_coverage(fit_replicate, name, true_value, replicate_count):
    rng = np.random.default_rng(1)
    lower, upper = np.array([fit_replicate(rng).conf_int().loc[name] for _ in range(replicate_count)]).T
    return np.mean((lower <= true_value + 1e-9) & (true_value - 1e-9 <= upper))


def make_panel(unit_count, period_count):
    rng = np.random.default_rng(0)
    unit, period = np.divmod(np.arange(unit_count * period_count), period_count)
    y = rng.normal(size=unit_count)[unit] + rng.normal(size=len(unit))
    return pd.DataFrame({"unit": unit, "period": period, "arm": unit % 2, "x": rng.normal(size=len(unit)), "y": y})


@pytest.fixture
def beta_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=150)
    mean = special.expit(-2.5 + 0.5 * x)
    return pd.DataFrame({"x": x, "y": rng.beta(6 * mean, 6 * (1 - mean)).clip(1e-12), "site": np.arange(150) // 3})


def compute_beta_log_densities(parameters, data):
    mean = special.expit(parameters[0] + parameters[1] * data.x.to_numpy())
    return stats.beta.logpdf(data.y, parameters[2] * mean, parameters[2] * (1 - mean))


@pytest.mark.parametrize("family", ["negative_binomial", "beta"])
def test_smooth_with_estimated_shape_does_not_collapse_to_a_line(family):
    rng, edfs = np.random.default_rng(0), []
    for _ in range(15):
        x = rng.uniform(size=200)
        signal = 0.3 * np.sin(2 * np.pi * x)
        mean = special.expit(signal)
        counts = rng.poisson(rng.gamma(20, np.exp(3 + signal) / 20))
        y = rng.beta(40 * mean, 40 * (1 - mean)) if family == "beta" else counts
        edfs.append(lf.glm("y ~ s(x)", {"x": x, "y": y}, family).fit().edf.iloc[0])
    assert min(edfs) > 2


def test_beta_covariance_is_a_block_of_the_inverse_joint_information(beta_data):
    fit = lf.glm("y ~ x", beta_data, lf.Beta()).fit()
    mean, precision = fit.fittedvalues.to_numpy(), fit.family.precision
    slope = precision * mean * (1 - mean) * np.array([np.ones(150), beta_data.x])
    jacobians = [np.vstack([slope, mean]), np.vstack([-slope, 1 - mean])]  # of the two shape parameters
    shapes = [precision * mean, precision * (1 - mean)]
    information = sum(J * special.polygamma(1, a) @ J.T for J, a in zip(jacobians, shapes, strict=True))
    information[2, 2] -= 150 * special.polygamma(1, precision)
    inverse = np.linalg.inv(information)
    assert_allclose(fit.cov_params(), inverse[:2, :2], rtol=1e-6)

    scores = optimize.approx_fprime([*fit.params, precision], compute_beta_log_densities, 1e-7, beta_data)
    robust = lf.glm("y ~ x", beta_data, lf.Beta()).fit(cov_type="HC0")
    assert_allclose(robust.cov_params(), (inverse @ scores.T @ scores @ inverse)[:2, :2], rtol=1e-4)
    sums = scores.reshape(50, 3, 3).sum(axis=1)
    clustered = lf.glm("y ~ x", beta_data, lf.Beta()).fit(cov_type="cluster", cov_kwds={"groups": "site"})
    expected = (inverse @ sums.T @ sums @ inverse)[:2, :2] * 50 / 49 * 149 / 148
    assert_allclose(clustered.cov_params(), expected, rtol=1e-4)
    autocorrelated = lf.glm("y ~ x", beta_data, lf.Beta()).fit(cov_type="HAC", cov_kwds={"maxlags": 0})
    assert_allclose(autocorrelated.bse, robust.bse)


def test_beta_profile_reestimates_the_precision(beta_data):
    fit = lf.glm("y ~ x", beta_data, lf.Beta()).fit()
    bound = fit.conf_int(method="profile").loc["Intercept", 1]
    restricted = optimize.minimize(
        lambda free: -compute_beta_log_densities([bound, *free], beta_data).sum(), [0.5, 6], method="Nelder-Mead"
    )
    assert 2 * (fit.llf + restricted.fun) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)


@pytest.mark.parametrize("precision", [0.3, 2, 50, 1e5])
@pytest.mark.parametrize("y", [1e-200, 1e-4, 0.3, 1 - 1e-9])
def test_beta_deviance_is_measured_from_the_best_mean(precision, y):
    def compute_loss(logit):
        return -stats.beta.logpdf(y, precision * special.expit(logit), precision * special.expit(-logit))

    best = optimize.minimize_scalar(compute_loss, bounds=(-25, 25), options={"xatol": 1e-10}).fun
    deviance = lf.Beta(precision).deviance(np.array([y]), np.array([0.5]))
    assert_allclose(deviance, 2 * (compute_loss(0) - best), rtol=1e-8, atol=1e-7)


@pytest.mark.parametrize("is_declared", [False, True])
def test_basis_does_not_grow_for_cluster_noise(is_declared):
    rng, cluster, sizes = np.random.default_rng(0), np.arange(600) // 10, []
    options = {"cov_type": "cluster", "cov_kwds": {"groups": cluster}} if is_declared else {}
    for _ in range(10):
        x = rng.uniform(size=60)[cluster] + is_declared * 1e-4 * rng.normal(size=600)
        y = rng.normal(size=60)[cluster] + rng.normal(size=600)
        sizes.append(len(lf.ols("y ~ s(x)", {"x": x, "y": y}).fit(**options).params))
    assert np.mean(np.array(sizes) == 10) >= 0.8


def test_basis_grows_for_fine_signal_under_cluster_noise():
    rng, cluster = np.random.default_rng(0), np.arange(1200) // 4
    x = rng.uniform(size=300)[cluster]
    y = np.sin(16 * np.pi * x) + 0.4 * rng.normal(size=300)[cluster] + 0.5 * rng.normal(size=1200)
    assert np.std(lf.ols("y ~ s(x)", {"x": x, "y": y}).fit().fittedvalues - np.sin(16 * np.pi * x)) < 0.3


@pytest.mark.parametrize(("q", "row_count"), [(0.5, 200), (0.05, 100), (0.99, 1000)])
def test_quantile_interval_covers(q, row_count):
    def fit_replicate(rng):
        x = rng.uniform(size=row_count)
        return lf.QuantReg(x + (1 + x) * rng.normal(size=row_count), lf.add_constant(x)).fit(q)

    assert 0.9 <= estimate_coverage(fit_replicate, "x1", 1 + stats.norm.ppf(q), 200) <= 0.995


@pytest.mark.parametrize("is_binary", [False, True])
def test_quantile_interval_covers_zero_for_unrelated_ratings(is_binary):
    def fit_replicate(rng):
        x = rng.integers(2, size=150) if is_binary else rng.normal(size=150)
        return lf.quantreg("y ~ x", {"x": x, "y": rng.integers(6, size=150)}).fit()

    assert estimate_coverage(fit_replicate, "x", 0, 60) >= 0.93


def test_quantile_test_detects_a_clear_shift_in_ratings():
    rng, group = np.random.default_rng(0), np.arange(2000) % 2
    assert lf.quantreg("y ~ g", {"g": group, "y": rng.integers(5, size=2000) + group}).fit().pvalues["g"] < 1e-6


def test_quantile_standard_error_approaches_the_asymptotic_one():
    x, noise = np.random.default_rng(0).normal(size=(2, 200_000))
    expected = np.sqrt(0.9 * 0.1 / 200_000) / stats.norm.pdf(stats.norm.ppf(0.9))
    assert_allclose(lf.quantreg("y ~ x", {"x": x, "y": x + noise}).fit(0.9).bse, expected, rtol=0.06)


def test_mm_standard_errors_match_lmrob():
    """Source: robustbase, sqrt(diag(vcov(lmrob(...))))."""
    stackloss = lf.rlm("stackloss ~ .", lf.datasets.load("stackloss")).fit("mm")
    assert_allclose(stackloss.bse, [5.2977976, 0.1174292, 0.2629634, 0.0698899], rtol=1e-4)
    engel = lf.rlm("foodexp ~ income", lf.datasets.load("engel")).fit("mm")
    assert_allclose(engel.bse, [22.493313, 0.0305182], rtol=1e-4)


def compute_firth_ratio(X, y, fit, index, value):
    def compute_criterion(coef):
        mean = special.expit(X @ coef)
        return -2 * stats.bernoulli.logpmf(y, mean).sum() - np.linalg.slogdet(X.T * mean * (1 - mean) @ X)[1]

    start = np.delete(fit.params.to_numpy(), index)
    restricted = optimize.minimize(lambda free: compute_criterion(np.insert(free, index, value)), start)
    return restricted.fun - compute_criterion(fit.params.to_numpy())


@pytest.mark.parametrize(("row_count", "slope"), [(25, 3.0), (12_000, 0.03)])
def test_firth_tests_and_intervals_invert_the_penalised_likelihood(row_count, slope):
    rng = np.random.default_rng(0)
    X = lf.add_constant(rng.normal(size=(row_count, 2)))
    y = rng.random(row_count) < special.expit(slope * X[:, 1] - 0.5)
    fit = lf.Logit(y, X).fit("firth")
    for bound in fit.conf_int().loc["x1"]:
        assert compute_firth_ratio(X, y, fit, 1, bound) == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-3)
    assert fit.pvalues["x1"] == pytest.approx(stats.chi2.sf(compute_firth_ratio(X, y, fit, 1, 0), 1), rel=2e-3)
    assert_allclose(fit.summary().as_frame()[["pvalue", "ci_lower"]].T, [fit.pvalues, fit.conf_int()[0]])


def compute_softmax_firth_criterion(X, y, coef):
    probabilities = special.softmax(np.column_stack([np.zeros(len(y)), X @ coef.reshape(-1, X.shape[1]).T]), axis=1)
    information = sum(
        np.kron(np.diag(p[1:]) - np.outer(p[1:], p[1:]), np.outer(x, x)) for p, x in zip(probabilities, X, strict=True)
    )
    return -2 * np.log(probabilities[np.arange(len(y)), y]).sum() - np.linalg.slogdet(information)[1]


def test_firth_softmax_minimises_and_inverts_the_penalised_likelihood(tmp_path):
    x = np.sort(np.random.default_rng(0).normal(size=24))
    X, y = lf.add_constant(x[:, None]), np.repeat([0, 1, 2], 8)  # completely separated
    fit = lf.MNLogit(y, X).fit("firth")
    optimum = optimize.minimize(lambda coef: compute_softmax_firth_criterion(X, y, coef), np.zeros(4))
    assert_allclose(fit.params.to_numpy().T.ravel(), optimum.x, atol=1e-3)
    for bound in fit.conf_int().iloc[3]:

        def compute_restricted(free, bound=bound):
            return compute_softmax_firth_criterion(X, y, np.append(free, bound))

        starts = (optimum.x[:3], optimum.x[:3] * bound / optimum.x[3])  # there are several local minima
        minimum = min(optimize.minimize(compute_restricted, start).fun for start in starts)
        assert minimum - optimum.fun == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-3)
    fit.save(tmp_path / "firth.linfer")
    assert str(lf.load(tmp_path / "firth.linfer").summary()) == str(fit.summary())


def test_firth_softmax_adds_half_to_each_cell_of_a_table():
    counts = np.array([[5, 0, 2], [1, 4, 0]])
    data = {"g": np.repeat(["a", "b"], 3), "y": np.tile([0, 1, 2], 2), "n": counts.ravel()}
    fit = lf.mnlogit("y ~ g", data, freq_weights="n").fit("firth")
    assert_allclose(fit.predict({"g": ["a", "b"]}), (counts + 0.5) / (counts + 0.5).sum(axis=1)[:, None], rtol=1e-6)


@pytest.mark.parametrize("row_count", [40, 12_000])
def test_firth_softmax_of_two_classes_is_the_logit(row_count):
    rng = np.random.default_rng(1)
    data = {"x": rng.normal(size=row_count), "g": rng.choice(list("abc"), row_count), "y": rng.random(row_count) < 0.3}
    softmax, logit = (build("y ~ x + g", data).fit("firth") for build in (lf.mnlogit, lf.logit))
    assert_allclose(softmax.summary().as_frame(), logit.summary().as_frame(), rtol=1e-3, atol=1e-5)
    assert_allclose(lf.anova(softmax)["statistic"], lf.anova(logit)["statistic"], rtol=1e-4, atol=1e-6)


def test_saved_firth_model_keeps_its_profile(tmp_path):
    fit = lf.logit("y ~ x", {"x": np.arange(14.0), "y": np.arange(14) > 7}).fit("firth")
    fit.save(tmp_path / "firth.linfer")
    loaded = lf.load(tmp_path / "firth.linfer")
    assert str(loaded.summary()) == str(fit.summary())
    assert_allclose(loaded.conf_int(0.01), fit.conf_int(0.01))
    assert_allclose(loaded.conf_int(0.03), fit.conf_int(0.03), rtol=0.02)


@pytest.mark.parametrize("shape", [(20, 3), (40, 12), (150, 25)])
def test_firth_score_is_zero_under_complete_separation(shape):
    for seed in range(8):
        X = lf.add_constant(np.random.default_rng(seed).normal(size=shape))
        y = X[:, 1:].sum(axis=1) > 0
        mean = lf.Logit(y, X).fit("firth").fittedvalues.to_numpy()
        leverage = (np.linalg.qr(X * np.sqrt(mean * (1 - mean))[:, None])[0] ** 2).sum(axis=1)
        assert np.abs(X.T @ (y - mean + leverage * (0.5 - mean))).max() < 1e-5


@pytest.mark.filterwarnings("ignore:The variance")
def test_cluster_correction_with_nested_dummies_matches_fixest():
    """Source: fixest, feols(invest ~ value + capital | firm + year, cluster = ~firm)."""
    data, expected = lf.datasets.load("grunfeld"), [0.0114754775, 0.0478837276]
    options = {"cov_type": "cluster", "cov_kwds": {"groups": data.firm}}
    for dummies in ("C(firm) + C(year)", "0 + C(firm) + C(year)", "C(firm, Sum) + C(year)"):
        model = lf.ols(f"invest ~ {dummies} + value + capital", data)
        assert_allclose(model.fit(**options).bse[["value", "capital"]], expected, rtol=1e-7)
    matrix = lf.ols("invest ~ C(firm) + C(year) + value + capital", data).exog
    assert_allclose(lf.OLS(data.invest, matrix).fit(**options).bse[["value", "capital"]], expected, rtol=1e-7)


@ignore_aliasing
@pytest.mark.parametrize("unit_count", [12, 200])
@pytest.mark.parametrize("dtype", [bool, str, float, "category"])
@pytest.mark.parametrize("terms", ["arm + C(unit)", "C(unit) + arm", "arm * x + C(unit)"])
def test_variable_determined_by_a_factor_is_the_aliased_one(terms, dtype, unit_count):
    data = make_panel(unit_count, 4).assign(arm=lambda frame: frame.arm == 1)
    params = lf.ols(f"y ~ {terms}", data.astype({"arm": dtype})).fit().params
    assert [name.partition("[")[0] for name in params.index[params.isna()]] == ["arm"]


@ignore_aliasing
def test_main_effect_beside_its_own_interaction_is_kept():
    data = make_panel(3, 20).assign(dose=lambda frame: frame.x * (frame.unit > 0))
    assert np.isfinite(lf.ols("y ~ dose * C(unit)", data).fit().params["dose"])


@ignore_aliasing
def test_sequential_anova_tests_a_determined_term_first():
    data = make_panel(12, 4).astype({"arm": bool})
    table = lf.anova(lf.ols("y ~ arm + C(unit)", data).fit())
    assert table.df.tolist() == [1, 10, 36]
    assert table.sum_sq["arm"] == pytest.approx(lf.ols("y ~ arm", data).fit().ess)


@ignore_aliasing
@pytest.mark.parametrize("dtype", [bool, int])
def test_event_study_omits_the_requested_reference_period(dtype):
    data = make_panel(20, 5)
    params = lf.ols("y ~ C(unit) + C(period, Treatment(1)) + C(period, Treatment(1)):arm", data.astype({"arm": dtype}))
    effects = params.fit().params.filter(like=":arm").dropna()
    differences = data.pivot_table("y", "period", "arm") @ [-1, 1]
    assert_allclose(effects, (differences - differences[1]).drop(1))


@pytest.mark.parametrize("hypothesis", ["x = age = 0", "x = age, age = 0, x = 0", "x + age = 0, x - age = 0"])
def test_wald_test_does_not_depend_on_units(hypothesis):
    data = make_panel(20, 4).assign(age=lambda frame: frame.period + 1.0)
    expected = lf.ols("y ~ x + age", data).fit().fvalue
    result = lf.ols("y ~ x + age", data.assign(x=data.x * 1e14)).fit().wald_test(hypothesis)
    assert (result.df_num, result.statistic) == (2, pytest.approx(expected))


def test_inequality_hypothesis_is_refused_as_such():
    fit = lf.ols("y ~ arm", make_panel(8, 3).astype({"arm": bool})).fit()
    with pytest.raises(lf.LinferError, match="equation"):
        fit.t_test("arm[T.True] > 0")


@pytest.mark.parametrize("family", [lf.Poisson(), lf.QuasiPoisson(), lf.NegativeBinomial(2.0)])
def test_rates_have_the_distribution_of_their_counts(family):
    rng = np.random.default_rng(0)
    years = rng.choice([5, 40], 1500)
    intensity = rng.gamma(2 * years, 0.15) if isinstance(family, lf.NegativeBinomial) else 0.3 * years
    data = pd.DataFrame({"years": years, "rate": rng.poisson(intensity) / years})
    fit = lf.glm("rate ~ 1", data, family, weights="years").fit()
    assert stats.kstest(fit.resid_quantile(), "norm").pvalue > 0.01
    mean = 40 * fit.fittedvalues[0]
    is_overdispersed = isinstance(family, lf.NegativeBinomial)
    counts = stats.nbinom(80, 80 / (80 + mean)) if is_overdispersed else stats.poisson(mean)
    bounds = fit.get_prediction({"years": [40]}).conf_int(obs=True)
    assert_allclose(40 * bounds.iloc[0], counts.ppf([0.025, 0.975]), atol=1.001 * family.has_scale + 1e-9)


@pytest.mark.parametrize("role", ["exposure", "offset"])
def test_effects_and_plots_vary_a_predictor_that_is_also_an_offset(role):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"t": rng.uniform(0.5, 2, 200), "x": rng.normal(size=200), "y": rng.poisson(3, 200)})
    fit = lf.poisson("y ~ x + t", data, **{role: "t"}).fit()
    expected = (fit.predict(data.assign(t=data.t + 1e-6)) - fit.predict(data.assign(t=data.t - 1e-6))).mean() / 2e-6
    assert_allclose(fit.get_margeff(variables="t").margeff, expected, rtol=1e-5)
    at_two = fit.get_margeff({"t": 2}, variables="x").margeff
    assert_allclose(at_two, fit.params["x"] * fit.predict(data.assign(t=2)).mean())
    grid, drawn = fit.plot_predictions("t").axes[0].lines[0].get_data()
    assert_allclose(drawn, fit.predict({"t": grid, "x": data.x.mean()}))


def test_derivative_of_transformed_smooth_follows_the_chain_rule():
    fit = lf.ols("price ~ s(log(dist), k=6)", lf.datasets.load("flats")).fit()
    by_distance = fit.derivative()
    by_logarithm = fit.derivative("log(dist)", at=np.log(by_distance.index))
    assert by_distance.index[[0, -1]].tolist() == pytest.approx([23.38284, 6488.021])
    assert_allclose(by_distance, by_logarithm.div(by_distance.index, axis=0), rtol=1e-5, atol=1e-9)


def test_ordered_stream_has_intervals_that_cover_the_full_fit():
    rng = np.random.default_rng(0)
    x = rng.normal(size=6000)
    data = pd.DataFrame({"x": x, "y": rng.poisson(np.exp(0.5 * x))})
    data = pd.concat([data[:500], data[500:].sort_values("y")])
    fit = lf.poisson("y ~ x", data[:500]).fit("sgd")
    with pytest.warns(lf.LinferWarning, match="Shuffle"):
        for start in range(500, 6000, 500):
            fit = fit.partial_fit(data[start : start + 500])
    assert ((fit.params - lf.poisson("y ~ x", data).fit().params).abs() < 2 * fit.bse).all()


def test_multinomial_separation_warning_names_zero_probabilities():
    with pytest.warns(lf.SeparationWarning, match="probability zero for at least one class"):
        lf.mnlogit("species ~ island", lf.datasets.load("penguins")).fit()


def test_failed_separation_programme_is_an_error(monkeypatch):
    from linfer.solvers.separation import _find_interior_ray

    monkeypatch.setattr(optimize, "linprog", lambda *args, **options: optimize.OptimizeResult(status=4, message="x"))
    with pytest.raises(lf.LinferError, match="separation failed"):
        _find_interior_ray(np.eye(2))


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_nls_refuses_a_function_that_reads_other_rows(start):
    def compute_curve(t, height, power):
        return height * (t / t.max()) ** power

    data = {"t": np.arange(1.0, 201), "y": np.sqrt(np.arange(1.0, 201))}
    with pytest.raises(lf.LinferError, match="depends on the other rows"):
        lf.nls(compute_curve, data, {"height": 1, "power": start}, response="y")


@pytest.mark.parametrize("origin", [1e-9 - 0.4, 1e4, 1.7e9])
def test_nls_numerical_derivatives_do_not_depend_on_the_origin(origin):
    def compute_peak(t, height, center, width):
        return height * stats.t.pdf((t - center) / width, 3)

    t = np.linspace(-10, 10, 81)
    y = compute_peak(t, 5, 0.4, 2) + np.random.default_rng(0).normal(0, 0.05, 81)
    expected = np.sqrt(np.diag(optimize.curve_fit(compute_peak, t, y, [4, 0, 1])[1]))
    start = {"height": 4, "center": origin + 0.4, "width": 1.5}
    assert_allclose(lf.nls(compute_peak, {"t": t + origin, "y": y}, start, response="y").fit().bse, expected, rtol=1e-3)


def test_nls_with_complex_arithmetic_equals_its_real_form():
    w = np.geomspace(0.1, 20, 40)
    data = {"w": w, "y": 2 / np.hypot(1, 0.5 * w) + np.random.default_rng(0).normal(0, 0.01, 40)}
    fits = [
        lf.nls(f"y ~ g / {modulus}", data, {"g": 1, "k": 1}).fit()
        for modulus in ("abs(1 + 1j * k * w)", "hypot(1, k * w)")
    ]
    assert_allclose([fits[0].params, fits[0].bse], [fits[1].params, fits[1].bse], rtol=1e-6)


def test_nls_log_logistic_curve_accepts_zero_doses():
    dose = np.repeat([0, 0.1, 0.3, 1, 3, 10], 4)
    data = {"dose": dose, "y": 8 / (1 + dose**1.5) + np.random.default_rng(0).normal(0, 0.2, 24)}
    curves = ("top / (1 + exp(b * (log(dose) - log(e))))", "top / (1 + (dose / e)^b)")
    fits = [lf.nls(f"y ~ {curve}", data, {"top": 7, "b": 1, "e": 2}).fit() for curve in curves]
    assert_allclose([fits[0].params, fits[0].bse], [fits[1].params, fits[1].bse], rtol=1e-5)
    assert fits[0].predict({"dose": [0]})[0] == pytest.approx(fits[0].params["top"])

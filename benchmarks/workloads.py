"""Benchmark workloads: data generators, and the code with which linfer and each peer library fit them.

Numeric columns are normal with pairwise correlation 0.4, and factor level frequencies are skewed. Each implementation
returns numbers that must agree with linfer's: unless a workload states otherwise, the coefficient of x0.
"""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import sparse

import linfer as lf


@dataclass
class Workload:
    """A data generator and the implementations to time on its output."""

    make_data: Callable[[int], pd.DataFrame]
    row_count: int
    run_linfer: Callable
    python_peers: dict[str, Callable] = field(default_factory=dict)
    r_peers: dict[str, str] = field(default_factory=dict)  # R code that reads the data frame `d`
    target_ratios: dict[str, float] = field(default_factory=dict)  # by peer: its time divided by linfer's
    rtol: float = 1e-3  # relative tolerance for agreement of the results
    has_setup: bool = False  # if True, a Python implementation does untimed setup and returns the function to time


def generate_predictors(row_count, numeric_count, level_counts=(), seed=0):
    """Return the predictor columns, a linear predictor computed from them, and the random generator."""
    rng = np.random.default_rng(seed)
    shared = np.sqrt(0.4) * rng.standard_normal(row_count)
    columns = {f"x{j}": shared + np.sqrt(0.6) * rng.standard_normal(row_count) for j in range(numeric_count)}
    slopes = np.append(0.3, rng.normal(0, 0.5 / np.sqrt(numeric_count), numeric_count - 1))
    eta = sum(slope * column for slope, column in zip(slopes, columns.values(), strict=True))
    for j, level_count in enumerate(level_counts):
        level_weights = 1 / np.arange(1, level_count + 1) ** 0.8
        codes = rng.choice(level_count, row_count, p=level_weights / level_weights.sum())
        columns[f"g{j}"] = pd.Categorical.from_codes(codes, [f"L{k:04}" for k in range(level_count)])
        eta = eta + rng.normal(0, 0.25, level_count)[codes]
    return columns, eta, rng


def make_data_generator(kind, numeric_count, level_counts=(), use_strings=False):
    """Return a function of the row count that generates predictors and a response ``y`` of type ``kind``."""

    def make_data(row_count):
        columns, eta, rng = generate_predictors(row_count, numeric_count, level_counts)
        samplers = {
            "gaussian": lambda: eta + rng.standard_normal(row_count),
            "binomial": lambda: 1.0 * (rng.random(row_count) < 1 / (1 + np.exp(-eta))),
            "poisson": lambda: 1.0 * rng.poisson(np.exp(eta - 0.5)),
            "heavy": lambda: eta + rng.standard_t(3, row_count),
            "classes": lambda: (
                1.0 * (np.outer(np.linspace(0, 2, 5), eta) + rng.gumbel(size=(5, row_count))).argmax(axis=0)
            ),
            "separable": lambda: 1.0 * (eta > 0),
            "negative_binomial": lambda: 1.0 * rng.poisson(np.exp(eta + 0.5) * rng.gamma(2, 0.5, row_count)),
        }
        data = pd.DataFrame({**columns, "y": samplers[kind]()})
        return data.astype({f"g{j}": str for j in range(len(level_counts))}) if use_strings else data

    return make_data


def build_formula(numeric_count, factor_count=0):
    """Return the formula of ``y`` on the main effects of all numeric columns and factors."""
    return "y ~ " + " + ".join([f"x{j}" for j in range(numeric_count)] + [f"g{j}" for j in range(factor_count)])


def make_linfer_glm_runner(formula, family):
    def run(data):
        fit = lf.glm(formula, data, family).fit()
        return fit.params["x0"], fit.bse["x0"]

    return run


def make_glum_runner(family, formula=None):
    """Return a runner for glum in its fastest configuration: no formula unless needed, and no standard errors."""

    def run(data):
        from glum import GeneralizedLinearRegressor

        model = GeneralizedLinearRegressor(family=family, alpha=0, formula=formula, drop_first=True)
        data = data.astype({name: "category" for name in data if data[name].dtype == "str"})
        model.fit(data) if formula else model.fit(data.drop(columns="y"), data.y)
        return [model.coef_[list(model.feature_names_).index("x0")]]

    return run


def make_statsmodels_glm_runner(formula, family):
    def run(data):
        import statsmodels.api as sm
        import statsmodels.formula.api as smf

        models = {"gaussian": smf.ols, "binomial": smf.logit}
        model = (
            models[family](formula, data) if family in models else smf.glm(formula, data, family=sm.families.Poisson())
        )
        fit = model.fit(**({"disp": 0} if family == "binomial" else {}))
        return fit.params["x0"], fit.bse["x0"]

    return run


def run_sklearn_logistic(data):
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=np.inf).fit(data.drop(columns="y"), data.y).coef_[0, :1]


def build_r_coef_code(call):
    """Return R code for the estimate and standard error of x0 in the model that ``call`` fits."""
    return f'coef(summary({call}))["x0", 1:2]'


def build_fixest_code(function, formula):
    """Return R code for the estimate of x0 from fixest's ``function``."""
    return f'fixest::coeftable(fixest::{function}({formula}, d, vcov = "iid", notes = FALSE))["x0", 1]'


CLAIMS_LEVEL_COUNTS = (6, 10, 15, 22, 35, 50)
ABSORBED_FACTORS = " + ".join(f"g{j}" for j in range(6))

WORKLOADS = {
    "small_poisson": Workload(
        make_data_generator("poisson", 4, [5]),
        300,
        make_linfer_glm_runner(build_formula(4, 1), "poisson"),
        {"statsmodels": make_statsmodels_glm_runner(build_formula(4, 1), "poisson")},
        {"R glm": build_r_coef_code(f"glm({build_formula(4, 1)}, poisson, d)")},
        {"R glm": 2},
    ),
    "least_squares": Workload(
        make_data_generator("gaussian", 30),
        1_000_000,
        make_linfer_glm_runner(build_formula(30), "gaussian"),
        {
            "glum": make_glum_runner("gaussian"),
            "statsmodels": make_statsmodels_glm_runner(build_formula(30), "gaussian"),
        },
        target_ratios={"glum": 5},
    ),
    "logistic": Workload(
        make_data_generator("binomial", 30),
        1_000_000,
        make_linfer_glm_runner(build_formula(30), "binomial"),
        {
            "glum": make_glum_runner("binomial"),
            "scikit-learn": run_sklearn_logistic,
            "statsmodels": make_statsmodels_glm_runner(build_formula(30), "binomial"),
        },
        target_ratios={"glum": 5, "scikit-learn": 5},
    ),
    "claims": Workload(
        make_data_generator("poisson", 5, CLAIMS_LEVEL_COUNTS),
        1_000_000,
        make_linfer_glm_runner(build_formula(5, 6), "poisson"),
        {"glum": make_glum_runner("poisson")},
        {"fixest": build_fixest_code("fepois", f"{build_formula(5)} | {ABSORBED_FACTORS}")},
        {"glum": 6},
    ),
    "many_levels": Workload(
        make_data_generator("poisson", 5, [2000]),
        500_000,
        make_linfer_glm_runner(build_formula(5, 1), "poisson"),
        {},
        {"fixest": build_fixest_code("fepois", f"{build_formula(5)} | g0")},
        {"fixest": 3},
    ),
    "claims_as_text": Workload(
        make_data_generator("poisson", 5, CLAIMS_LEVEL_COUNTS, use_strings=True),
        1_000_000,
        make_linfer_glm_runner(build_formula(5, 6), "poisson"),
        {"glum": make_glum_runner("poisson")},
    ),
    "interactions": Workload(
        make_data_generator("poisson", 5, (8, 12, 20)),
        1_000_000,
        make_linfer_glm_runner(build_formula(5) + " + g0 * g1 + g2 + g2:x1", "poisson"),
        {"glum": make_glum_runner("poisson", build_formula(5) + " + g0 * g1 + g2 + g2:x1")},
    ),
}


# Post-fit methods. The baseline is "linfer's fit": a ratio of 0.5 means twice the time of the fit.
# Clustered standard errors are requested in fit(), so their time includes one fit. A total of three times
# the fit is a ratio of 0.33.


def make_post_fit_setup(formula, family, operation):
    """Return a setup function that fits with linfer, so that only ``operation(fit, data)`` is timed."""

    def set_up(data):
        fit = lf.glm(formula, data, family).fit()
        return lambda: operation(fit, data)

    return set_up


def make_baseline_setup(formula, family):
    """Return a setup function for the baseline, which times linfer's fit alone."""
    return lambda data: lambda: make_linfer_glm_runner(formula, family)(data)[:0]


def make_statsmodels_post_fit_setup(formula, family, operation):
    """Return a setup function that fits with statsmodels, so that only ``operation(fit, data)`` is timed."""

    def set_up(data):
        import statsmodels.formula.api as smf

        fit = smf.ols(formula, data).fit() if family == "gaussian" else smf.logit(formula, data).fit(disp=0)
        return lambda: operation(fit, data)

    return set_up


def add_firm_column(make_data):
    """Wrap ``make_data`` to add a cluster column ``firm`` with 5,000 levels."""
    return lambda row_count: make_data(row_count).assign(firm=np.random.default_rng(1).integers(5000, size=row_count))


def make_clustered_setup(formula, family):
    """Return a setup function that times a fit with clustered standard errors."""

    def set_up(data):
        model = lf.glm(formula, data, family)
        return lambda: model.fit(cov_type="cluster", cov_kwds={"groups": "firm"}).bse["x0"]

    return set_up


def run_statsmodels_clustered(fit, data):
    options = {"disp": 0} if hasattr(fit, "prsquared") else {}
    return fit.model.fit(cov_type="cluster", cov_kwds={"groups": data.firm}, **options).bse["x0"]


POST_FIT_OPERATIONS = {  # name: (linfer's call, statsmodels' call)
    "influence": (
        lambda fit, data: fit.get_influence().summary_frame()["cooks_d"].iloc[0],
        lambda fit, data: fit.get_influence().cooks_distance[0][:1],
    ),
    "effects": (lambda fit, data: fit.get_margeff().margeff[0], lambda fit, data: fit.get_margeff().margeff[0]),
    "predict": (lambda fit, data: fit.predict(data).iloc[0],) * 2,
    "intervals": (
        lambda fit, data: fit.get_prediction(data).summary_frame()["mean_se"].iloc[0],
        lambda fit, data: fit.get_prediction(data).summary_frame().iloc[0, 1],
    ),
    "summary": (lambda fit, data: fit._fit.statistics.clear() or [str(fit.summary())][:0], None),
}
for model, formula, family, make_data in [
    ("ols", build_formula(30), "gaussian", make_data_generator("gaussian", 30)),
    ("logit", build_formula(30), "binomial", make_data_generator("binomial", 30)),
    ("claims", build_formula(5, 6), "poisson", make_data_generator("poisson", 5, CLAIMS_LEVEL_COUNTS)),
]:
    for operation, (linfer_call, statsmodels_call) in {
        "clustered": (None, run_statsmodels_clustered),
        **POST_FIT_OPERATIONS,
    }.items():
        peers, target_ratios = {"linfer's fit": make_baseline_setup(formula, family)}, {}
        if statsmodels_call and model != "claims" and (model, operation) != ("ols", "effects"):
            peers["statsmodels"] = make_statsmodels_post_fit_setup(formula, family, statsmodels_call)
        if operation in ("clustered", "influence", "effects"):
            target_ratios = {"linfer's fit": 0.33 if operation == "clustered" else 0.5, "statsmodels": 5}
        run = (
            make_post_fit_setup(formula, family, linfer_call) if linfer_call else make_clustered_setup(formula, family)
        )
        WORKLOADS[f"{model}_{operation}"] = Workload(
            add_firm_column(make_data), 1_000_000, run, peers, target_ratios=target_ratios, has_setup=True
        )

WORKLOADS["negative_binomial"] = Workload(
    make_data_generator("negative_binomial", 8, [10]),
    200_000,
    make_linfer_glm_runner(build_formula(8, 1), "negative_binomial"),
    r_peers={"MASS": build_r_coef_code(f"MASS::glm.nb({build_formula(8, 1)}, d)")},
    target_ratios={"MASS": 5},
)


# Additive models. The compared result is the deviance.


def generate_additive_data(row_count):
    """Generate a Poisson response ``y`` and a Gaussian response ``z`` from four smooth effects."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.random((row_count, 4))).add_prefix("x")
    firm = rng.integers(1000, size=row_count)
    eta = 0.6 * np.sin(2 * np.pi * data.x0) + np.exp(data.x1) / 2 + 2 * (data.x2 - 0.4) ** 2 + 0.3 * np.cos(7 * data.x3)
    data["y"], data["firm"] = 1.0 * rng.poisson(np.exp(eta - 0.5)), pd.Categorical([f"f{i}" for i in firm])
    data["z"] = eta + rng.normal(0, 0.3, 1000)[firm] + rng.normal(size=row_count)
    return data


def make_additive_workload(row_count, formula, mgcv_formula=None, discrete=True, target_ratio=None):
    """Return an additive-model workload. ``mgcv_formula`` defaults to the same formula; ``""`` skips mgcv."""
    family = "poisson" if formula[0] == "y" else "gaussian"

    def run(data):
        fit = lf.glm(formula, data, family).fit()
        return [fit.deviance, fit.bse][:1]

    call = f"deviance(mgcv::bam({mgcv_formula or formula}, {family}, d, discrete = {str(discrete).upper()}))"
    return Workload(
        generate_additive_data,
        row_count,
        run,
        r_peers={"mgcv bam": call} if mgcv_formula != "" else {},
        target_ratios={"mgcv bam": target_ratio},
        rtol=5e-3,
    )


FOUR_SMOOTHS_FORMULA = "y ~ " + " + ".join(f"s(x{j}, bs='cr', k=10)" for j in range(4))
WORKLOADS |= {
    "small_gam": make_additive_workload(2000, FOUR_SMOOTHS_FORMULA, discrete=False, target_ratio=2),
    "large_gam": make_additive_workload(500_000, FOUR_SMOOTHS_FORMULA, target_ratio=5),
    "automatic_k": make_additive_workload(200_000, "y ~ s(x0) + s(x1) + s(x2) + s(x3)"),
    "tensor_product": make_additive_workload(200_000, "y ~ te(x0, x1) + s(x2, bs='cr', k=10)"),
    "thin_plate": make_additive_workload(200_000, "y ~ s(x0, x1, k=30) + s(x2, bs='cr', k=10)"),
    "random_effect": make_additive_workload(200_000, "z ~ s(x0, bs='cr', k=10) + s(firm, bs='re')"),
    "monotone": make_additive_workload(200_000, "y ~ s(x0, k=10) + s(x1, monotone='increasing')", ""),
    "kernel": make_additive_workload(200_000, "z ~ s(x0, bs='kernel') + s(x1, bs='kernel')", ""),
}


# Lasso paths, on arrays. The compared result is the first coefficient at the 50th of glmnet's 100 strengths.


def make_lasso_data_generator(column_count, kind="gaussian"):
    """Return a data generator in which only the first 20 coefficients are nonzero."""

    def make_data(row_count):
        rng = np.random.default_rng(0)
        X = np.sqrt(0.4) * rng.standard_normal((row_count, 1)) + np.sqrt(0.6) * rng.standard_normal(
            (row_count, column_count)
        )
        if kind == "sparse":
            X *= rng.random(X.shape) < 0.02
        eta = X[:, :20] @ np.resize([1.0, -0.8, 0.6, -0.5], 20)
        y = (
            1.0 * (rng.random(row_count) < 1 / (1 + np.exp(-eta)))
            if kind == "binomial"
            else eta + 2 * rng.normal(size=row_count)
        )
        return pd.DataFrame(X).add_prefix("x").assign(y=y)

    return make_data


def split_arrays(data, kind):
    X = np.ascontiguousarray(data.drop(columns="y"))
    return data.y.to_numpy(), sparse.csr_array(X) if kind == "sparse" else X


def make_linfer_path_setup(kind="gaussian", validate=False, by_formula=False, penalty=lf.Lasso):
    """Return a setup function that times linfer's regularisation path, optionally with cross-validation."""

    def set_up(data):
        y, X = split_arrays(data, kind)
        X, family = lf.add_constant(X), "binomial" if kind == "binomial" else "gaussian"

        def run():
            path = (lf.glm("y ~ .", data, family) if by_formula else lf.GLM(y, X, family)).fit_path(penalty())
            if validate:
                return path.cross_validate(np.arange(len(y)) % 10)["mean"].iloc[49]
            return path.params.iloc[49, 1]

        return run

    return set_up


def set_up_sklearn_path(data):
    from sklearn.linear_model import lasso_path

    y, X = split_arrays(data, "gaussian")

    def run():
        """Standardise the shared input arrays in one copy, and fit the path."""
        Z = np.subtract(X, X.mean(axis=0), order="F")
        std = np.sqrt(np.einsum("ij,ij->j", Z, Z) / len(Z))
        Z /= std
        return lasso_path(Z, y - y.mean(), eps=1e-4, alphas=100, precompute=True, copy_X=False)[1][0, 49] / std[0]

    return run


def make_path_workload(row_count, column_count, kind="gaussian", python_peers=None, target_ratios=None, **options):
    family = "binomial" if kind == "binomial" else "gaussian"
    call = f'glmnet::glmnet(X, d$y, "{family}")$beta[1, 50]'
    if options.get("validate"):
        call = "glmnet::cv.glmnet(X, d$y, foldid = (seq_along(d$y) - 1) %% 10 + 1)$cvm[50]"
    matrix = "Matrix::Matrix(as.matrix(d[-ncol(d)]), sparse = TRUE)" if kind == "sparse" else "as.matrix(d[-ncol(d)])"
    r_peers = {"glmnet": f'if (!exists("X")) X <<- {matrix}; {call}'}
    return Workload(
        make_lasso_data_generator(column_count, kind),
        row_count,
        make_linfer_path_setup(kind, **options),
        python_peers or {},
        r_peers,
        target_ratios or {},
        1e-2,
        True,
    )


def set_up_adelie_group_lasso(data):
    import adelie

    y, X = split_arrays(data, "gaussian")
    X, groups = np.asfortranarray(X), np.arange(0, X.shape[1], 5)
    return lambda: [adelie.grpnet(X, adelie.glm.gaussian(y), groups=groups, min_ratio=1e-4, progress_bar=False)][:0]


WORKLOADS |= {
    "tall_lasso": make_path_workload(
        100_000,
        200,
        python_peers={"scikit-learn": set_up_sklearn_path, "by formula": make_linfer_path_setup(by_formula=True)},
        target_ratios={"scikit-learn": 2},
    ),
    "wide_lasso": make_path_workload(1000, 5000, target_ratios={"glmnet": 2}),
    "logistic_lasso": make_path_workload(50_000, 100, "binomial", target_ratios={"glmnet": 2}),
    "lasso_validation": make_path_workload(50_000, 100, validate=True, target_ratios={"glmnet": 3}),
    "sparse_lasso": make_path_workload(20_000, 1000, "sparse"),
    "group_lasso": Workload(
        make_lasso_data_generator(200),
        100_000,
        make_linfer_path_setup(penalty=lambda: lf.GroupLasso(groups=np.arange(200) // 5)),
        {"adelie": set_up_adelie_group_lasso},
        has_setup=True,
    ),
}


# Other losses and methods. scikit-learn gets dummy-coded factors and computes no standard errors.


def make_linfer_runner(model, formula, *args, **options):
    """Return a runner that fits the linfer constructor ``model``, passing ``args`` and ``options`` to ``fit``."""

    def run(data):
        fit = model(formula, data).fit(*args, **options)
        return np.ravel(fit.params.loc["x0"])[-1:] if model is lf.svr or fit.bse is not None else None

    return run


def make_sklearn_runner(module, name, extract_result=lambda coef: coef[:1], **options):
    """Return a runner for the estimator ``sklearn.<module>.<name>``."""

    def run(data):
        model = getattr(importlib.import_module(f"sklearn.{module}"), name)(**options)
        return extract_result(
            model.fit(pd.get_dummies(data.drop(columns="y"), drop_first=True, dtype=float), data.y).coef_.T
        )

    return run


def make_statsmodels_runner(name, formula, **options):
    def run(data):
        import statsmodels.formula.api as smf

        fit = getattr(smf, name)(formula, data).fit(**options)
        return np.ravel(fit.params.loc["x0"])[-1:] if fit.bse is not None else None

    return run


def generate_logistic_curve(row_count):
    """Generate a noisy four-parameter logistic curve."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, row_count)
    return pd.DataFrame({"x": x, "y": 1 + 4 / (1 + np.exp((5 - x) / 0.8)) + 0.3 * rng.standard_normal(row_count)})


def run_linfer_nls(data):
    fit = lf.nls("y ~ a + b / (1 + exp((c - x) / w))", data, {"a": 0.5, "b": 3, "c": 4, "w": 1}).fit()
    return fit.params["c"], fit.bse["c"]


def run_scipy_curve_fit(data):
    from scipy.optimize import curve_fit

    params, covariance = curve_fit(
        lambda x, a, b, c, w: a + b / (1 + np.exp((c - x) / w)), data.x.to_numpy(), data.y.to_numpy(), [0.5, 3, 4, 1]
    )
    return params[2], np.sqrt(covariance[2, 2])


def run_linfer_perceptron(data):
    with contextlib.suppress(lf.ConvergenceError):
        lf.perceptron("y ~ .", data).fit()
    return []


for prefix, row_count, numeric_count, level_counts in [
    ("", 500_000, 15, ()),
    ("small_", 300, 4, (5,)),
    ("factor_", 200_000, 5, (8, 40)),
]:
    formula, capped_row_count = build_formula(numeric_count, len(level_counts)), min(row_count, 200_000)
    make_heavy_tailed_data = make_data_generator("heavy", numeric_count, level_counts)
    get_target_ratios = lambda peer, ratio: {} if prefix else {peer: ratio}  # noqa: B023, E731
    rq_method = "br" if row_count < 1000 else "fn" if level_counts else "pfn"
    rq_code = f'coef(quantreg::rq({formula}, 0.75, d, method = "{rq_method}"))["x0"]'
    WORKLOADS |= {
        f"{prefix}quantile": Workload(
            make_heavy_tailed_data,
            row_count,
            make_linfer_runner(lf.quantreg, formula, 0.75),
            {"statsmodels": make_statsmodels_runner("quantreg", formula, q=0.75)},
            {"quantreg": rq_code},
            get_target_ratios("quantreg", 4),
        ),
        f"{prefix}huber": Workload(
            make_heavy_tailed_data,
            row_count,
            make_linfer_runner(lf.rlm, formula),
            {"statsmodels": make_statsmodels_runner("rlm", formula)},
            {"MASS": build_r_coef_code(f"MASS::rlm({formula}, d)")},
            get_target_ratios("MASS", 5),
        ),
        f"{prefix}softmax": Workload(
            make_data_generator("classes", numeric_count, level_counts),
            capped_row_count,
            make_linfer_runner(lf.mnlogit, formula),
            {
                "scikit-learn": make_sklearn_runner(
                    "linear_model", "LogisticRegression", lambda coef: coef[0, -1:] - coef[0, 0], C=np.inf
                ),
                "statsmodels": make_statsmodels_runner("mnlogit", formula, disp=0),
            },
            target_ratios=get_target_ratios("scikit-learn", 3),
            rtol=1e-2,
        ),
        f"{prefix}svr": Workload(
            make_heavy_tailed_data,
            min(row_count, 100_000),
            make_linfer_runner(lf.svr, formula),
            {"LinearSVR": make_sklearn_runner("svm", "LinearSVR", epsilon=0.1)},
            rtol=0.1,
        ),
        f"{prefix}sgd": Workload(
            make_data_generator("binomial", numeric_count, level_counts),
            capped_row_count,
            make_linfer_runner(lf.logit, formula, "sgd"),
            {"scikit-learn": make_sklearn_runner("linear_model", "SGDClassifier", lambda coef: [], loss="log_loss")},
        ),
    }
for prefix, row_count in [("", 500_000), ("small_", 300)]:
    peer = {"scikit-learn": make_sklearn_runner("linear_model", "Perceptron", lambda coef: [])}
    WORKLOADS[f"{prefix}nonlinear"] = Workload(
        generate_logistic_curve,
        row_count,
        run_linfer_nls,
        {"curve_fit": run_scipy_curve_fit},
        target_ratios={} if prefix else {"curve_fit": 2},
    )
    WORKLOADS[f"{prefix}perceptron"] = Workload(
        make_data_generator("separable", 15), min(row_count, 50_000), run_linfer_perceptron, peer
    )
    WORKLOADS[f"{prefix}overlap_perceptron"] = Workload(
        make_data_generator("binomial", 15), min(row_count, 50_000), run_linfer_perceptron, peer
    )
WORKLOADS["mm"] = Workload(
    make_data_generator("heavy", 10),
    50_000,
    make_linfer_runner(lf.rlm, build_formula(10), "mm"),
    r_peers={"robustbase": build_r_coef_code(f"robustbase::lmrob({build_formula(10)}, d)") + "[1]"},
)


def make_grouped_generator(level_fractions, kind):
    """Return a generator of five predictors, and a response with a random effect of each skewed factor.

    ``level_fractions`` holds each factor's levels per row. A single factor also gets correlated slopes of x0.
    """

    def make_data(row_count):
        columns, eta, rng = generate_predictors(row_count, 5)
        for j, fraction in enumerate(level_fractions):
            level_count = int(fraction * row_count)
            level_weights = 1 / np.sqrt(np.arange(1, level_count + 1))
            codes = rng.choice(level_count, row_count, p=level_weights / level_weights.sum())
            intercepts, columns[f"g{j}"] = rng.normal(0, 0.7, level_count), pd.Categorical(codes)
            eta = eta + intercepts[codes]
        if len(level_fractions) == 1:
            eta = eta + (0.3 * intercepts + rng.normal(0, 0.5, level_count))[codes] * columns["x0"]
        if kind == "poisson":
            y = 1.0 * rng.poisson(np.exp(eta / 2))
        elif kind == "binomial":
            y = 1.0 * (eta + rng.logistic(size=row_count) > 0)
        else:
            y = eta + rng.standard_normal(row_count)
        return pd.DataFrame({**columns, "y": y})

    return make_data


def make_mixed_workload(row_count, level_fractions, kind, target_ratios):
    """Return a mixed-model workload. GPBoost has no correlated slopes, so it only fits crossed intercepts."""
    is_crossed = len(level_fractions) > 1
    formula = build_formula(5) + (" + (1 | g0) + (1 | g1)" if is_crossed else " + (1 + x0 | g0)")

    def run_glmm(data):
        import glmm

        fit = glmm.fit(data, formula, kind, satterthwaite=False, anova_test="Wald")
        return [fit.beta[1], fit.se[1]]

    def run_gpboost(data):
        import gpboost

        groups = np.column_stack([data.g0.cat.codes, data.g1.cat.codes])
        model = gpboost.GPModel(group_data=groups, likelihood="gaussian" if kind == "gaussian" else "bernoulli_logit")
        model.fit(y=data.y.to_numpy(), X=np.column_stack([np.ones(len(data)), data.filter(like="x")]))
        return [np.asarray(model.get_coef(std_err=True))[0, 1]]

    r_peers = {"lme4": build_r_coef_code(f"lme4::lmer({formula}, d)")} if kind == "gaussian" else {}
    python_peers = {"glmm": run_glmm} | ({"gpboost": run_gpboost} if is_crossed else {})
    make_data = make_grouped_generator(level_fractions, kind)
    return Workload(
        make_data, row_count, make_linfer_glm_runner(formula, kind), python_peers, r_peers, target_ratios, 5e-3
    )


WORKLOADS |= {
    "small_mixed": make_mixed_workload(180, [0.1], "gaussian", {"lme4": 3}),
    "random_slopes": make_mixed_workload(500_000, [0.04], "gaussian", {"glmm": 2}),
    "crossed": make_mixed_workload(200_000, [0.05, 0.005], "gaussian", {"gpboost": 4}),
    "crossed_binary": make_mixed_workload(100_000, [0.05, 0.002], "binomial", {"glmm": 2}),
}


def make_worker_panel(row_count, is_local):
    """Return workers by 10 years. With ``is_local``, 5% of the years are moves, each to one of the 40 nearest firms."""
    rng, worker_count, firm_count = np.random.default_rng(0), row_count // 10, row_count // 200
    firms = rng.integers(firm_count, size=(worker_count, 10))
    if is_local:
        moves = (rng.random(firms.shape) < 0.05) * rng.integers(-20, 21, firms.shape)
        firms = (firms[:, :1] + moves.cumsum(axis=1)) % firm_count
    factors = np.repeat(np.arange(worker_count), 10), firms.ravel(), np.tile(np.arange(10), worker_count)
    effects = sum(rng.normal(size=codes.max() + 1)[codes] for codes in factors)
    data = pd.DataFrame({f"x{j}": rng.normal(size=len(effects)) + 0.3 * (j == 0) * effects for j in range(5)})
    data["y"] = data.sum(axis=1) / 2 + effects + rng.normal(size=len(effects))
    return data.assign(**{f"g{j}": pd.Categorical(codes) for j, codes in enumerate(factors)})


def make_absorbed_workload(make_data, factors, kind, target_ratios):
    """Return a workload with absorbed ``factors``. pyfixest runs with each of its two best solvers."""
    formula, function = f"{build_formula(5)} | {factors}", "feols" if kind == "gaussian" else "fepois"

    def run_pyfixest(data, use_lsmr=False):
        import pyfixest

        options = {"demeaner": pyfixest.LsmrDemeaner()} if use_lsmr else {}
        return [getattr(pyfixest, function)(formula, data, vcov="iid", **options).coef()["x0"]]

    def run_linfer(data, **options):
        fit = lf.glm(formula, data, kind).fit(**options)
        return [fit.params["x0"]] * bool(fit.bse["x0"] > 0)

    python_peers = {
        "pyfixest": run_pyfixest,
        "pyfixest_lsmr": lambda data: run_pyfixest(data, use_lsmr=True),
        "clustered": lambda data: run_linfer(data, cluster="g0"),
    }
    r_peers = {"fixest": build_fixest_code(function, formula)}
    return Workload(make_data, 1_000_000, run_linfer, python_peers, r_peers, target_ratios, 1e-4)


WORKLOADS |= {
    "absorbed_easy": make_absorbed_workload(
        lambda n: make_worker_panel(n, False), "g0 + g1 + g2", "gaussian", {"fixest": 3}
    ),
    "absorbed_hard": make_absorbed_workload(
        lambda n: make_worker_panel(n, True), "g0 + g1 + g2", "gaussian", {"pyfixest_lsmr": 6}
    ),
    "absorbed_poisson": make_absorbed_workload(
        make_grouped_generator([0.02, 0.002], "poisson"), "g0 + g1", "poisson", {"fixest": 3}
    ),
}


def make_distribution_workload(draw_response, row_count, column_count, build_model, r_peers, target_ratios):
    """Return a workload with several linear predictors. ``draw_response(rng, eta, data)`` gives the responses."""

    def make_data(row_count):
        columns, eta, rng = generate_predictors(row_count, column_count)
        data = pd.DataFrame(columns)
        return data.assign(**draw_response(rng, eta, data))

    def run_linfer(data):
        fit = build_model(build_formula(column_count), data).fit()
        return [fit.llf] * bool(np.all(fit.bse > 0))

    formula = build_formula(column_count)
    r_peers = {
        name: f"m <- {code.format(y=formula, x=formula.partition('~')[2])}; vcov(m); as.numeric(logLik(m))"
        for name, code in r_peers.items()
    }
    return Workload(make_data, row_count, run_linfer, {}, r_peers, target_ratios, 1e-6)


def draw_inflated_counts(rng, eta, data):
    counts = rng.poisson(np.exp(1 + 0.4 * eta) * rng.gamma(2, 0.5, len(eta)))
    return {"y": 1.0 * counts * (rng.logistic(size=len(eta)) > -1 + 0.7 * data.x0 - 0.5 * data.x1)}


def draw_shares(rng, eta, data):
    amounts = rng.standard_gamma(np.exp([1 + eta / 2, 1.5 + 0 * eta, 1 - eta / 3]))
    return dict(zip(("y", "y2", "y3"), amounts / amounts.sum(axis=0), strict=True))


ZERO_FORMULA = "~ x0 + x1 + x2"
DISTRIBUTION_MODELS = {  # the response, the number of columns, linfer's model, and R's
    "ordinal": (
        lambda rng, eta, data: {"y": 1.0 * np.digitize(eta + rng.logistic(size=len(eta)), [-2, -0.7, 0.3, 1.8])},
        15,
        lf.ordinal,
        {"clm": "ordinal::clm(ordered(y) ~ {x}, data = d)"},
    ),
    "zinb": (
        draw_inflated_counts,
        10,
        lambda formula, data: lf.glm(formula, data, lf.NegativeBinomial(), zero_inflation=ZERO_FORMULA),
        {"pscl": 'pscl::zeroinfl({y} | x0 + x1 + x2, d, dist = "negbin")'},
    ),
    "hurdle": (
        draw_inflated_counts,
        10,
        lambda formula, data: lf.glm(formula, data, lf.NegativeBinomial(), hurdle=ZERO_FORMULA),
        {"pscl": 'pscl::hurdle({y} | x0 + x1 + x2, d, dist = "negbin")'},
    ),
    "beta_precision": (
        draw_shares,
        5,
        lambda formula, data: lf.glm(formula, data, lf.Beta(), dispersion=ZERO_FORMULA),
        {"betareg": "betareg::betareg({y} | x0 + x1 + x2, d)"},
    ),
    "dirichlet": (
        draw_shares,
        5,
        lambda formula, data: lf.dirichlet(formula.replace("y", "y + y2 + y3"), data),
        {
            "VGAM": "VGAM::vglm(cbind(y, y2, y3) ~ {x}, VGAM::dirichlet, d); "
            "vcov <- VGAM::vcov; a <- exp(m@predictors); "
            "logLik <- function(m) sum(lgamma(rowSums(a)) + rowSums((a - 1) * log(m@y) - lgamma(a)))"
        },
    ),
    "tobit": (
        lambda rng, eta, data: {"y": np.maximum(eta + rng.normal(size=len(eta)), 0)},
        10,
        lf.tobit,
        {"survreg": 'survival::survreg(survival::Surv(y, y > 0, type = "left") ~ {x}, d, dist = "gaussian")'},
    ),
}
DISTRIBUTION_TARGETS = {"ordinal": {"clm": 15}, "zinb": {"pscl": 50}}
for name, (draw_response, *model) in DISTRIBUTION_MODELS.items():
    WORKLOADS[name] = make_distribution_workload(draw_response, 200_000, *model, DISTRIBUTION_TARGETS.get(name, {}))
    WORKLOADS[f"small_{name}"] = make_distribution_workload(draw_response, 300, *model, {})

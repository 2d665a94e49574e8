"""Error hints that map statsmodels' keyword and attribute names to their linfer equivalents."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, TypeVar

from .errors import suggest_name

Function = TypeVar("Function", bound=Callable[..., Any])

OPTION_HINTS = {
    **dict.fromkeys(
        ("disp", "full_output", "warn_convergence"),
        "Omit it: a fit prints nothing, and raises ConvergenceError if it fails.",
    ),
    **dict.fromkeys(("subset", "drop_cols"), "Select from the frame itself, as in data[rows]."),
    **dict.fromkeys(("eval_env", "transform", "hasconst"), "Omit it: linfer infers it."),
    "var_weights": "Use weights=.",
    "learning_rate": "Use step=.",
    "M": "Use loss=, as in loss=linfer.Tukey().",
    "max_iter": "Use maxiter=.",
    "p_tol": "Use tol=.",
    "vcov": "Use cov_type=.",
    "cov": "Use cov_type=.",
    "use_t": "Omit it: tests are t where the dispersion is estimated, and z where it is known.",
    "scale": "For an estimated dispersion use the family QuasiPoisson or QuasiBinomial.",
    "endog": "Use y=.",
    "exog": "Use new= to predict, and X= to build a model.",
    "linear": "Use which='link'.",
}
ATTRIBUTE_HINTS = {
    # Package attributes
    "families": "linfer.Poisson(), linfer.Binomial() and the like, with link= as a name",
    "stats": "linfer.anova(fit, typ=2) for anova_lm",
    "anova_lm": "linfer.anova",
    "robust": "linfer.Huber(), linfer.Tukey() and the like, as loss=",
    "graphics": "the results' plot_diagnostics(), plot_terms() and plot_predictions()",
    "api": "linfer itself",
    "negativebinomial": "linfer.glm(formula, data, linfer.NegativeBinomial())",
    "glmgam": "linfer.glm with s(x) in the formula",
    "gee": "linfer.glm(...).fit(cluster=...)",
    "gls": "linfer.wls, or fit(cov_type='HAC')",
    # Model attributes
    "fit_regularized": "fit(penalty=linfer.Lasso(alpha)), or Ridge or ElasticNet",
    "endog": "the results' fittedvalues + resid",
    # Results attributes
    "summary2": "summary()",
    "prsquared": "pseudo_rsquared()",
    "mu": "fittedvalues",
    "mse_resid": "scale",
    "resid_dev": "resid_deviance",
    "wresid": "resid_pearson",
    "llr": "2 * (llf - llnull)",
    "llr_pvalue": "linfer.anova(null_fit, fit)",
    "pred_table": "pandas.crosstab(y, fit.predict() > 0.5)",
    "condition_number": "vif()",
    "normalized_cov_params": "cov_params() / scale",
    "get_robustcov_results": "model.fit(cov_type=...)",
    "wald_test_terms": "linfer.anova(fit, test='wald')",
    "compare_f_test": "linfer.anova(small, big)",
    "compare_lr_test": "linfer.anova(small, big)",
    "outlier_test": "get_influence().summary_frame()",
    "model": "params.index for the columns' names, or the model that fit() was called on",
    **{f"HC{k}_se": f"model.fit(cov_type='HC{k}').bse" for k in range(4)},
    # Attributes of influence measures and summaries
    "cooks_distance": "summary_frame()['cooks_d']",
    "resid_studentized_internal": "summary_frame()['standard_resid']",
    "resid_studentized_external": "summary_frame()['student_resid']",
    "dffits": "summary_frame()['dffits']",
    "as_csv": "as_frame().to_csv()",
}


def make_attribute_error(owner: str, name: str, attribute_names: list[str]) -> AttributeError:
    """Build the error for the unknown attribute ``name`` of ``owner``, with a hint or the closest public names."""
    hint = (
        f"Use {ATTRIBUTE_HINTS[name]}."
        if name in ATTRIBUTE_HINTS
        else suggest_name(name, [candidate for candidate in attribute_names if candidate[0] != "_"])
    )
    return AttributeError(f"{owner} has no {name!r}. {hint}")


class AttributeHintMixin:
    """Adds linfer's equivalent, or the closest existing name, to the error for an unknown attribute."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise make_attribute_error(type(self).__name__, name, dir(type(self)))


def validate_keywords(function: Function) -> Function:
    """Decorate ``function`` so that an unknown keyword raises `TypeError` with a hint."""
    parameter_names = list(inspect.signature(function).parameters)

    @wraps(function)
    def wrapper(*args: Any, **options: Any) -> Any:
        for name in options:
            if name not in parameter_names:
                hint = OPTION_HINTS.get(name) or suggest_name(
                    name, [candidate for candidate in parameter_names if candidate != "self"]
                )
                raise TypeError(f"{function.__name__}() has no option {name!r}. {hint}")
        return function(*args, **options)

    return wrapper  # type: ignore[return-value]

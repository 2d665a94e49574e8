"""Compare additive models with mgcv's REML fits at the same bases, on R's data sets. Needs Rscript.

    python benchmarks/mgcv_agreement.py

The distance is the largest difference of a row's linear predictor, in mgcv's standard errors. Where that is over the
tolerance, mgcv's criterion is evaluated at both sets of smoothing parameters.
"""

import re
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import linfer as lf

TOLERANCE = 0.1
FAMILIES = {  # by R's expression
    "gaussian()": lf.Gaussian(),
    "gaussian('log')": lf.Gaussian("log"),
    "poisson()": lf.Poisson(),
    "quasipoisson()": lf.QuasiPoisson(),
    "binomial()": lf.Binomial(),
    "binomial('probit')": lf.Binomial("probit"),
    "binomial('cloglog')": lf.Binomial("cloglog"),
    "Gamma('log')": lf.Gamma("log"),
    "Gamma()": lf.Gamma(),
    "inverse.gaussian('log')": lf.InverseGaussian("log"),
    "nb()": lf.NegativeBinomial(),
    "tw()": lf.Tweedie(),
    "betar()": lf.Beta(),
}
POSITIVE = ["gaussian()", "Gamma('log')", "inverse.gaussian('log')"]
COUNT, BINARY = ["poisson()", "quasipoisson()", "nb()", "tw()"], ["binomial()", "binomial('probit')"]
MODELS = [  # the data, the response, the terms and the families
    ("datasets::airquality", "Ozone", "s(Wind) + s(Temp) + s(Solar.R)", [*POSITIVE, "nb()", "gaussian('log')"]),
    ("datasets::airquality", "Ozone", "te(Wind, Temp)", ["Gamma('log')", "nb()"]),
    ("datasets::trees", "Volume", "s(Girth) + s(Height)", [*POSITIVE, "Gamma()"]),
    ("datasets::quakes", "stations", "s(mag) + s(depth) + ti(mag, depth)", COUNT),
    ("datasets::faithful", "eruptions", "s(waiting)", POSITIVE),
    ("datasets::swiss", "Fertility / 100", "s(Education) + s(Agriculture)", ["betar()"]),
    ("datasets::attitude", "rating / 100", "s(complaints) + s(learning)", ["betar()"]),
    ("MASS::mcycle", "accel", "s(times)", ["gaussian()"]),
    ("MASS::Boston", "medv", "s(lstat) + s(rm) + s(dis) + s(nox)", POSITIVE),
    ("MASS::Boston", "lstat / 100", "s(rm) + s(age) + s(medv)", ["betar()"]),
    ("MASS::Boston", "zn", "s(dis) + s(lstat)", ["tw()"]),
    ("MASS::birthwt", "low", "smoke + s(lwt) + s(age)", [*BINARY, "binomial('cloglog')"]),
    ("MASS::Pima.tr", "type == 'Yes'", "s(glu) + s(bmi) + s(age) + s(ped)", BINARY),
    ("MASS::epil", "y", "trt + s(base, by=trt) + s(age)", COUNT),
    ("rpart::kyphosis", "Kyphosis == 'present'", "s(Age) + s(Start)", BINARY),
    ("carData::Mroz", "lfp == 'yes'", "wc + s(age) + s(inc) + s(lwg)", BINARY),
    ("carData::Prestige", "prestige / 100", "s(income) + s(education)", ["betar()", "gaussian()"]),
    ("carData::Ornstein", "interlocks", "nation + s(log(assets))", COUNT),
    ("carData::SLID", "wages", "sex + s(age, by=sex) + s(education)", ["Gamma('log')", "gaussian()"]),
    ("pscl::bioChemists", "art", "fem + s(ment) + s(phd)", COUNT[:3]),
    ("AER::Affairs", "affairs", "s(age, k=5) + s(yearsmarried, k=5) + rating", ["nb()", "tw()"]),
    ("AER::RecreationDemand", "trips", "s(costS) + s(costH) + quality", ["nb()", "tw()"]),
    ("AER::CreditCard", "expenditure", "s(income) + s(age)", ["tw()"]),
    ("AER::NMES1988", "visits", "health + s(age) + s(school)", ["nb()", "poisson()"]),
    ("AER::SwissLabor", "participation == 'yes'", "foreign + s(age) + s(income)", BINARY),
    ("betareg::FoodExpenditure", "food / income", "s(income) + persons", ["betar()"]),
    ("betareg::GasolineYield", "yield", "s(temp) + s(temp10, k=5)", ["betar()"]),
]
R_PRELUDE = """
suppressMessages(library(mgcv)); options(warn = -1)
read_data <- function(package, name, response, terms) {
  environment <- new.env(); data(list = name, package = package, envir = environment); d <- environment[[name]]
  d$response <- as.numeric(eval(parse(text = response), d))
  na.omit(d[c("response", all.vars(as.formula(paste("~", terms))))])
}
fit_model <- function(index, d, terms, family) {
  m <- gam(as.formula(paste("response ~", terms)), family, d, method = "REML"); p <- predict(m, se.fit = TRUE)
  names(d) <- gsub(".", "_", names(d), fixed = TRUE)
  write.csv(cbind(d, eta = p$fit, se = p$se.fit, r_edf = sum(m$edf), r_aic = AIC(m)), paste0(index, ".csv"))
}
compare_criteria <- function(index, d, terms, family, sp) {
  score <- function(...) gam(as.formula(paste("response ~", terms)), family, d, method = "REML", ...)$gcv.ubre
  cat("  mgcv's criterion at our sp, minus its own optimum:", score(sp = sp) - score(), "\\n")
}
"""


def add_bases(terms):
    """Return `terms` with cubic regression splines of an explicit size, which both packages construct alike."""

    def complete_call(match):
        size = "" if "k=" in match[2] else f", k={10 if match[1] == 's' else 5}"
        return f"{match[1]}({match[2]}, bs='cr'{size})"

    return re.sub(r"\b(s|te|ti)\(((?:[^()]|\([^()]*\))*)\)", complete_call, terms)


def main():
    warnings.simplefilter("ignore", lf.LinferWarning)
    cases = [(data, y, add_bases(terms), family) for data, y, terms, families in MODELS for family in families]
    arguments = [
        '{0}, read_data("{1}", "{2}", "{3}", "{4}"), "{4}", {5}'.format(i, *data.split("::"), *rest)
        for i, (data, *rest) in enumerate(cases)
    ]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "fit.R").write_text(R_PRELUDE + "\n".join(f"fit_model({text})" for text in arguments))
        subprocess.run(["Rscript", "fit.R"], cwd=directory, check=True)
        frames = [pd.read_csv(Path(directory, f"{i}.csv")) for i in range(len(cases))]
    distances = []
    for (name, response, terms, family), frame, text in zip(cases, frames, arguments, strict=True):
        fit = lf.glm("response ~ " + terms.replace(".", "_"), frame, FAMILIES[family]).fit()
        distances.append(np.max(np.abs(fit.predict(which="link") - frame.eta) / frame.se))
        edf = fit.nobs - fit.df_resid
        print(
            f"{name:26} {response:22} {family:24} distance {distances[-1]:6.3f}  edf {edf:5.2f} "
            f"({frame.r_edf[0]:5.2f})  AIC minus mgcv's {fit.aic - frame.r_aic[0]:6.2f}",
            flush=True,
        )
        if distances[-1] >= TOLERANCE:
            call = f"compare_criteria({text}, c({', '.join(map(str, fit.sp))}))"
            subprocess.run(["Rscript", "-"], input=R_PRELUDE + call, text=True, check=True)
    print(f"{np.sum(np.array(distances) < TOLERANCE)} of {len(cases)} are within {TOLERANCE} standard errors.")


if __name__ == "__main__":
    main()

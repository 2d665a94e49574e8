# Rewrites r.json: R's answers on the bundled data sets. Run from the project's root: Rscript tests/data/make_r.R
# Each case has Python code, and Python expressions with the values that R gives for them.
suppressMessages({library(MASS); library(mgcv); library(sandwich); library(emmeans)})
invisible(Sys.setlocale("LC_COLLATE", "C")); options(warn = -1)
for (name in c("flats", "penguins", "visits", "grunfeld", "engel", "stackloss", "dental", "seizures"))
  assign(name, read.csv(sprintf("datasets/%s.csv", name), stringsAsFactors = TRUE, na.strings = ""))
cases <- list(); exact <- glm.control(epsilon = 1e-14, maxit = 200)
case <- function(id, code, ..., rtol = 1e-6, atol = 1e-9)
  cases[[id]] <<- list(code = code, rtol = rtol, atol = atol, checks = lapply(list(...), function(x) I(as.numeric(x))))
se <- function(V) sqrt(diag(as.matrix(V)))

# Factors come first in these formulas, so that R's columns are in patsy's order.
m <- lm(body_mass ~ species + sex + flipper_length, penguins, weights = bill_depth); s <- summary(m)
case("wls", "fit = lf.wls('body_mass ~ species + sex + flipper_length', penguins, weights='bill_depth').fit()",
  fit.params = coef(m), fit.bse = se(vcov(m)), fit.pvalues = coef(s)[, 4], fit.rsquared = s$r.squared,
  fit.rsquared_adj = s$adj.r.squared, fit.fvalue = s$fstatistic[1], fit.aic = AIC(m), fit.bic = BIC(m), "fit.conf_int().T" = confint(m),
  "fit.get_prediction(penguins.head(3)).summary_frame().iloc[:, 4:].T" = predict(m, penguins[1:3, ], interval = "prediction", weights = ~bill_depth)[, 2:3],
  "fit.get_influence().summary_frame().head(3).T" = head(cbind(hatvalues(m), cooks.distance(m), rstandard(m), rstudent(m), dffits(m)), 3),
  "fit.get_influence().dfbetas.head(2).T" = dfbetas(m)[1:2, ], "fit.vif()['gvif']" = car::vif(m)[, 1])

m <- lm(price ~ poly(age, 3) + splines::bs(dist, df = 5), flats)
case("transforms", "fit = lf.ols('price ~ poly(age, 3) + bs(dist, df=5)', flats).fit()", fit.params = coef(m),
  "fit.predict({'age': [1, 60], 'dist': [300, 7000]})" = predict(m, data.frame(age = c(1, 60), dist = c(300, 7000))),
  "fit.test_heteroskedasticity().pvalue" = lmtest::bptest(m)$p.value)

family_case <- function(id, f, data, family, python, ...) {
  m <- glm(as.formula(f), family, get(data), control = exact, ...); s <- summary(m, dispersion = if (id == "geometric") 1)
  case(id, sprintf("fit = lf.glm('%s', %s, lf.%s).fit()", f, data, python), fit.params = coef(m), fit.bse = coef(s)[, 2],
    fit.deviance = deviance(m), fit.null_deviance = m$null.deviance, fit.scale = s$dispersion, fit.aic = AIC(m),
    "fit.resid_pearson[:3]" = resid(m, "pearson")[1:3], "fit.resid_deviance[:3]" = resid(m, "deviance")[1:3],
    "fit.resid_working[:3]" = resid(m, "working")[1:3], rtol = 1e-5)
}
for (link in c("logit", "probit", "cloglog", "cauchit"))
  family_case(link, "sex ~ species + bill_depth", "penguins", binomial(link), sprintf("Binomial('%s')", link))
for (link in c("log", "sqrt", "identity")) family_case(paste0("poisson_", link), "visits ~ health + diseases", "visits", poisson(link), sprintf("Poisson('%s')", link))
for (link in c("inverse", "log", "identity")) family_case(paste0("gamma_", link), "price ~ age + log(dist)", "flats", Gamma(link), sprintf("Gamma('%s')", link))
for (link in c("inverse", "log")) family_case(paste0("gaussian_", link), "price ~ age + log(dist)", "flats", gaussian(link), sprintf("Gaussian('%s')", link))
family_case("inverse_gaussian", "body_mass ~ sex + flipper_length", "penguins", inverse.gaussian, "InverseGaussian()")
family_case("geometric", "visits ~ health + diseases", "visits", negative.binomial(1), "Geometric()")
family_case("quasipoisson", "stores ~ age + offset(log(price))", "flats", quasipoisson, "QuasiPoisson()")
family_case("cbind", "cbind(stores, 10 - stores) ~ age + log(dist)", "flats", binomial, "Binomial()")
family_case("quasibinomial", "cbind(stores, 10 - stores) ~ age + log(dist)", "flats", quasibinomial, "QuasiBinomial()")

m <- glm.nb(visits ~ health + diseases, visits, control = exact); small <- glm.nb(visits ~ diseases, visits, control = exact)
case("negative_binomial", "fit, small = (lf.glm(f, visits, 'negative_binomial').fit() for f in ('visits ~ health + diseases', 'visits ~ diseases'))",
  fit.params = coef(m), fit.bse = se(vcov(m)), fit.family.theta = m$theta, fit.aic = AIC(m),
  "lf.anova(small, fit)['statistic'].iloc[1]" = 2 * (logLik(m) - logLik(small)), rtol = 1e-5)
m <- gam(visits ~ health + diseases, tw(), visits, method = "ML")
case("tweedie", "fit = lf.glm('visits ~ health + diseases', visits, lf.Tweedie()).fit()", fit.params = coef(m), fit.family.power = m$family$getTheta(TRUE), fit.llf = -m$gcv.ubre, rtol = 1e-3)
m <- gam(I(price / 120) ~ age + log(dist), betar(), flats, method = "ML")
case("beta", "fit = lf.glm('I(price / 120) ~ age + log(dist)', flats, lf.Beta()).fit()", fit.params = coef(m), fit.family.precision = m$family$getTheta(TRUE), rtol = 1e-4)

covariance_case <- function(id, m, python) case(id, paste("model =", python),
  "[model.fit(cov_type=f'HC{k}').bse for k in range(4)]" = sapply(paste0("HC", 0:3), function(k) se(vcovHC(m, k))),
  "model.fit(cov_type='cluster', cov_kwds={'groups': 'firm'}).bse" = se(vcovCL(m, ~firm, type = "HC1")),
  "model.fit(cov_type='cluster', cov_kwds={'groups': ['firm', 'year']}).bse" = se(vcovCL(m, ~firm + year, type = "HC1")),
  "model.fit(cov_type='HAC', cov_kwds={'maxlags': 3}).bse" = se(NeweyWest(m, 3, prewhite = FALSE)), rtol = 1e-5)
covariance_case("sandwich_wls", lm(invest ~ value + capital, grunfeld, weights = 1 / value), "lf.wls('invest ~ value + capital', grunfeld, weights=1 / grunfeld.value)")
covariance_case("sandwich_gamma", glm(invest ~ log(value), Gamma("log"), grunfeld, control = exact), "lf.glm('invest ~ log(value)', grunfeld, lf.Gamma('log'))")

sums <- list(species = "contr.sum", sex = "contr.sum"); f <- body_mass ~ species * sex + flipper_length
m <- lm(f, penguins); means <- emmeans(m, "species"); pairs <- summary(pairs(means, reverse = TRUE), infer = TRUE); robust <- vcovHC(m, "HC3")
case("anova_ols", "model = lf.ols('body_mass ~ species + sex + flipper_length + species:sex', penguins); fit = model.fit()",
  "lf.anova(fit)['sum_sq']" = anova(m)[, 2], "lf.anova(fit, typ=2)['statistic'][:4]" = car::Anova(m)[1:4, 3],
  "lf.anova(fit, typ=3)['statistic'][:4]" = car::Anova(lm(f, penguins, contrasts = sums), type = 3)[2:5, 3],
  "lf.anova(model.fit(cov_type='HC3'), typ=2)['statistic']" = car::Anova(m, vcov. = robust)[1:4, 2],
  "lf.anova(lf.ols('body_mass ~ sex', penguins).fit(), model.fit(cov_type='HC3'))['statistic'].iloc[1]" =
    lmtest::waldtest(lm(body_mass ~ sex, penguins), m, vcov = robust)$F[2],
  "fit.marginal_means('species').T" = unlist(summary(means)[c(2, 3, 5, 6)]),
  "fit.t_test_pairwise('species').summary_frame().T" = unlist(pairs[c("estimate", "SE", "t.ratio", "p.value", "lower.CL", "upper.CL")]),
  "fit.t_test_pairwise('species', 'holm').pvalue" = summary(pairs(means, reverse = TRUE, adjust = "holm"))$p.value,
  "fit.t_test('Intercept / flipper_length').sd" = car::deltaMethod(m, "a / b", parameterNames = c("a", "c", "d", "e", "b", "f", "g"))$SE, rtol = 1e-5)

f <- visits ~ health + deductible + diseases + health:deductible; m <- glm(f, poisson, visits, control = exact)
sums <- list(health = "contr.sum", deductible = "contr.sum"); plain <- glm(visits ~ health + diseases, poisson, visits, control = exact)
case("anova_glm", "fit, plain = (lf.poisson(f, visits).fit() for f in ('visits ~ health + deductible + diseases + health:deductible', 'visits ~ health + diseases'))",
  "lf.anova(fit)['statistic']" = anova(m)$Deviance[-1], "lf.anova(fit, test='score')['statistic']" = anova(m, test = "Rao")$Rao[-1],
  "lf.anova(fit, typ=2)['statistic']" = car::Anova(m)[, 1], "lf.anova(fit, typ=2, test='wald')['statistic']" = car::Anova(m, test = "Wald")[, 2],
  "lf.anova(fit, typ=3)['statistic']" = car::Anova(glm(f, poisson, visits, contrasts = sums, control = exact), type = 3)[, 1],
  "lf.anova(plain, fit, test='score')['statistic'].iloc[1]" = anova(plain, m, test = "Rao")$Rao[2],
  "plain.conf_int(method='profile').T" = suppressMessages(confint(plain)),
  "plain.marginal_means('health')['mean']" = summary(emmeans(plain, "health", type = "response"))$rate,
  "plain.get_influence().summary_frame().head(3).iloc[:, :4].T" = head(cbind(hatvalues(plain), cooks.distance(plain), rstandard(plain), rstudent(plain)), 3), rtol = 1e-4)

# Smooths. Least squares fits agree to the optimiser's tolerance; linfer chooses a GLM's smoothness on its working model.
rows <- c(1, 50, 120, 200, 333)
gam_case <- function(id, f, data, family = gaussian, python = "Gaussian()", how = "", method = "REML", rtol = 2e-3, ours = f) {
  m <- gam(as.formula(f), family, get(data), method = method); p <- predict(m, get(data)[rows, ], se.fit = TRUE)
  case(id, sprintf("fit = lf.glm(\"%s\", %s, lf.%s).fit(%s); new = %s.iloc[[0, 49, 119, 199, 332]]", ours, data, python, how, data),
    "fit.predict(new, 'link')" = p$fit, "fit.get_prediction(new, 'link').se_mean" = p$se.fit, "fit.edf + 1" = summary(m)$edf + 1,
    fit.deviance = deviance(m), fit.aic = AIC(m), rtol = rtol)
}
two <- "log(price) ~ date + s(dist, bs='cr', k=10) + s(age, bs='cr', k=10)"
gam_case("smooth_reml", two, "flats"); gam_case("smooth_gcv", two, "flats", how = "smoothing='gcv'", method = "GCV.Cp")
gam_case("smooth_backfit", two, "flats", how = "'backfit'")
gam_case("smooth_ps", "price ~ s(dist, bs='ps', k=12)", "flats"); gam_case("smooth_cc", "price ~ s(age, bs='cc', k=8)", "flats")
gam_case("smooth_sp", "price ~ s(dist, bs='cr', k=10, sp=50)", "flats", rtol = 0.01)
gam_case("smooth_tp", "price ~ s(lat, long, k=25)", "flats", rtol = 0.02); gam_case("smooth_te", "price ~ te(dist, age, k=5)", "flats")
gam_case("smooth_by_number", "price ~ s(dist, by=age, bs='cr', k=6)", "flats")
gam_case("smooth_by_factor", "body_mass ~ sex + s(flipper_length, by=sex, bs='cr', k=6)", "penguins")
gam_case("smooth_re", "body_mass ~ flipper_length + s(species, bs='re')", "penguins")
gam_case("smooth_poisson", "stores ~ age + s(dist, bs='cr', k=10)", "flats", poisson, "Poisson()", rtol = 0.03)
gam_case("smooth_negative_binomial", "visits ~ s(diseases, bs='cr', k=6)", "visits", nb(), "NegativeBinomial()", rtol = 0.05)
gam_case("smooth_tweedie", "visits ~ s(diseases, bs='cr', k=6)", "visits", tw(), "Tweedie()", rtol = 0.05)
cases$smooth_tweedie$checks[[2]] <- NULL  # mgcv's errors use the likelihood's dispersion; glm's and linfer's use Pearson's
gam_case("smooth_beta", "I(price / 120) ~ s(dist, bs='cr', k=10)", "flats", betar(), "Beta()", rtol = 0.05)
m <- gam(as.formula(two), data = flats, method = "REML"); terms <- predict(m, flats[rows, ], "terms", se.fit = TRUE)
case("smooth_inference", sprintf("fit = lf.ols(\"%s\", flats).fit(); terms = fit.predict_terms(flats.iloc[[0, 49, 119, 199, 332]], se=True)", two),
  "terms[0].T" = terms$fit, "terms[1].T" = terms$se.fit, "lf.anova(fit)['df'][1:]" = summary(m)$s.table[, 2],
  "lf.anova(fit)['statistic'][1:]" = summary(m)$s.table[, 3], fit.sp = m$sp, rtol = 0.02)

for (q in c(0.1, 0.5)) {
  m <- quantreg::rq(price ~ age + log(dist), q, flats, weights = stores + 1)
  case(paste0("quantile_", q), sprintf("model = lf.quantreg('price ~ age + log(dist)', flats, weights=flats.stores + 1); fit = model.fit(%s, cov_type='kernel')", q),
    fit.params = coef(m), fit.bse = coef(summary(m, se = "ker"))[, 2], fit.pvalues = coef(summary(m, se = "ker"))[, 4],
    "model.fit(fit.q, cov_type='iid').bse" = coef(summary(m, se = "iid"))[, 2])
}
robust_case <- function(id, python, ...) {
  m <- rlm(price ~ age + log(dist), flats, acc = 1e-13, maxit = 2000, ...)
  case(id, sprintf("fit = lf.rlm('price ~ age + log(dist)', flats, %s).fit()", python), fit.params = coef(m),
    fit.bse = coef(summary(m))[, 2], fit.scale = m$s, "fit.weights[:20]" = m$w[1:20], rtol = 1e-5)
}
robust_case("huber_weighted", "weights=flats.stores + 1", weights = flats$stores + 1)
robust_case("tukey", "lf.Tukey()", psi = psi.bisquare)
robust_case("hampel", "lf.Hampel(2, 4, 8)", psi = psi.hampel)
for (f in c("price ~ age + log(dist) + stores", "body_mass ~ species + bill_depth", "invest ~ value + capital")) {
  data <- switch(substr(f, 1, 1), p = "flats", b = "penguins", i = "grunfeld"); set.seed(1); m <- robustbase::lmrob(as.formula(f), get(data), k.max = 2000, max.it = 5000)
  case(paste0("mm_", data), sprintf("fit = lf.rlm('%s', %s).fit('mm')", f, data), fit.params = coef(m), fit.scale = m$scale, rtol = 1e-3)
}
m <- nls(price ~ base + drop * exp(-dist / reach), flats, list(base = 20, drop = 30, reach = 500), weights = stores + 1, control = list(tol = 1e-6))
case("nls", "fit = lf.nls('price ~ base + drop * exp(-dist / reach)', flats, dict(base=20, drop=30, reach=500), weights=flats.stores + 1).fit()",
  fit.params = coef(m), fit.bse = se(vcov(m)), fit.aic = AIC(m), "fit.conf_int(method='profile').T" = suppressMessages(confint(profile(m, delta.t = 0.2))), rtol = 1e-4)
softmax <- function(f) nnet::multinom(f, visits, reltol = 1e-16, abstol = 0, maxit = 5000, trace = FALSE, Hess = TRUE)
m <- softmax(health ~ deductible + diseases)
case("softmax", "fit = lf.mnlogit('health ~ deductible + diseases', visits).fit()", fit.params = t(t(coef(m))), fit.bse = summary(m)$standard.errors,
  fit.aic = AIC(m), fit.null_deviance = deviance(softmax(health ~ 1)), "fit.predict(visits.head(2)).T" = fitted(m)[1:2, ],
  "lf.anova(fit)['statistic'].iloc[1]" = deviance(softmax(health ~ deductible)) - deviance(m), rtol = 1e-4)
x <- as.matrix(visits[c("visits", "diseases", "limited")])
for (kind in c("ungrouped", "grouped")) {
  b <- sapply(coef(glmnet::glmnet(x, visits$health, "multinomial", lambda = 0.01, thresh = 1e-16, type.multinomial = kind)), as.numeric)
  case(paste0("softmax_", kind), sprintf("fit = lf.mnlogit('health ~ visits + diseases + limited', visits).fit(penalty=lf.%sLasso(0.01))", if (kind == "grouped") "Group" else ""),
    fit.params.T = b[, -1] - b[, 1], rtol = 1e-4, atol = 1e-6)
}

# Additive models by the exact marginal likelihood
additive_case <- function(id, f, data, family, python, options = "", method = "REML", py_formula = f, prepare = "", rtol = 1e-3, ...) {
  m <- gam(as.formula(f), family, data, method = method, ...); p <- predict(m, se.fit = TRUE); rows <- c(1, 30, 60, 100)
  case(id, sprintf("%sfit = lf.glm(\"%s\", %s, lf.%s).fit(tol=1e-10%s)", prepare, py_formula, deparse(substitute(data)), python, options),
    "fit.predict(which='link').iloc[[0, 29, 59, 99]]" = p$fit[rows], "fit.get_prediction(which='link').se_mean.iloc[[0, 29, 59, 99]] / fit.scale**0.5" = p$se.fit[rows] / sqrt(m$sig2),
    "fit.edf.sum()" = sum(summary(m)$edf), rtol = rtol)
}
two <- "~ s(age, bs='cr', k=8) + s(dist, bs='cr', k=8)"
additive_case("additive_gamma", paste("price", two), flats, Gamma("log"), "Gamma('log')")
additive_case("additive_binary", paste("I(stores > 4)", two), flats, binomial, "Binomial()")
additive_case("additive_beta", paste("I(price / 120)", two), flats, betar(), "Beta()")
additive_case("additive_negative_binomial", "seizures ~ s(baseline, bs='cr', k=8) + s(age, bs='cr', k=8)", seizures, nb(), "NegativeBinomial()")
additive_case("additive_tweedie", "seizures ~ s(baseline, bs='cr', k=8)", seizures, tw(), "Tweedie()")
additive_case("additive_ml", paste("price", two), flats, gaussian, "Gaussian()", ", smoothing='ml'", "ML")
additive_case("additive_select", paste("price", two, "+ s(long, bs='cr', k=5)"), flats, gaussian, "Gaussian()", ", select=True", select = TRUE, rtol = 1e-2)
additive_case("additive_interaction", paste("price", two, "+ ti(age, dist, k=4)"), flats, gaussian, "Gaussian()", rtol = 1e-2)
additive_case("additive_period", "price ~ s(age, bs='cc', k=6)", flats, gaussian, "Gaussian()", py_formula = "price ~ s(age, bs='cc', k=6, knots=[-5, 50])", knots = list(age = c(-5, 50)))
seizures$arm <- ordered(seizures$treatment)
additive_case("additive_ordered", "seizures ~ treatment + s(baseline, bs='cr', k=6) + s(baseline, by=arm, bs='cr', k=6)", seizures, poisson, "Poisson()",
  prepare = "seizures['arm'] = seizures.treatment.astype('category').cat.as_ordered(); ")
d <- transform(flats, code = findInterval(stores, c(3, 6))); m <- gam(list(code ~ s(dist, bs = "cr", k = 6), ~ s(dist, bs = "cr", k = 6)), multinom(2), d, method = "REML")
case("additive_multinomial", "fit = lf.mnlogit('code ~ s(dist, k=6)', flats.assign(code=np.digitize(flats.stores, [3, 6]))).fit()",
  "fit.predict(flats.head(3)).T" = predict(m, d[1:3, ], type = "response"), fit.edf = summary(m)$edf, rtol = 1e-2)
m <- lm(price ~ splines::ns(dist, df = 5) + splines::ns(age, knots = 20), flats)
case("natural_spline", "fit = lf.ols('price ~ ns(dist, df=5) + ns(age, knots=[20])', flats).fit()", fit.params = coef(m),
  "fit.predict({'age': [-5, 60], 'dist': [0, 9000]})" = predict(m, data.frame(age = c(-5, 60), dist = c(0, 9000))))
m <- glm.nb(visits ~ health + diseases, visits, control = exact); b <- betareg::betareg(I(price / 120) ~ age + log(dist), flats)
case("shape_errors", "fit = lf.glm('visits ~ health + diseases', visits, 'negative_binomial').fit()", fit.shape_se = optimHess(m$theta, function(theta) -sum(dnbinom(m$y, theta, mu = fitted(m), log = TRUE)))^-0.5,
  "lf.glm('I(price / 120) ~ age + log(dist)', flats, 'beta').fit().shape_se" = se(vcov(b))[4], rtol = 1e-4)

# Mixed models. lme4's optimiser is tightened, since its default stops at about four digits.
tight <- lme4::lmerControl("bobyqa", optCtrl = list(rhoend = 1e-12))
m <- lmerTest::lmer(distance ~ sex * age + (age | child), dental, control = tight); modes <- lme4::ranef(m, condVar = TRUE)$child
small <- lmerTest::lmer(distance ~ age + (age | child), dental, control = tight)
case("mixed_slopes", "fit, small = (lf.mixedlm(f'distance ~ {terms} + (age | child)', dental).fit() for terms in ('sex * age', 'age'))",
  fit.params = lme4::fixef(m), fit.bse = se(vcov(m)), fit.df_denom = coef(summary(m))[, "df"], fit.pvalues = coef(summary(m))[, 5],
  fit.cov_re = lme4::VarCorr(m)$child, fit.scale = sigma(m)^2, fit.llf = logLik(m), fit.aic = AIC(m), "fit.fittedvalues[:5]" = fitted(m)[1:5],
  "fit.random_effects['child'].T" = unlist(modes), "fit.random_effects_se['child']['age']" = sqrt(attr(modes, "postVar")[2, 2, ]),
  "lf.anova(fit, typ=3)[['df_denom', 'statistic']].T" = unlist(anova(m)[c("DenDF", "F value")]),
  "fit.marginal_means('sex').T" = unlist(summary(emmeans(m, "sex", lmer.df = "satterthwaite"))[c(2, 3, 5, 6, 4)]),
  "lf.anova(small, fit)['statistic'].iloc[1]" = anova(small, m)$Chisq[2], rtol = 1e-3)
m <- lme4::lmer(log(invest) ~ log(value) + (1 | firm) + (1 | year), grunfeld, REML = FALSE, weights = sqrt(value), control = tight)
case("mixed_crossed", "fit = lf.ols('log(invest) ~ log(value) + (1 | firm) + (1 | year)', grunfeld, weights=grunfeld.value**0.5).fit(reml=False)",
  fit.params = lme4::fixef(m), fit.bse = se(vcov(m)), fit.llf = logLik(m), fit.scale = sigma(m)^2, rtol = 1e-5)
m <- lme4::lmer(distance ~ age + (1 | child), dental, REML = FALSE, control = tight)
case("mixed_profile", "fit = lf.mixedlm('distance ~ age + (1 | child)', dental).fit(reml=False)",
  "fit.variance_components().iloc[:, 1:].T" = suppressMessages(confint(m, 1:2)), rtol = 1e-3)
m <- lme4::glmer(I(seizures > 4) ~ treatment + log(baseline) + (1 | patient), seizures, binomial, nAGQ = 50, control = lme4::glmerControl("bobyqa", tolPwrss = 1e-12))
case("mixed_quadrature", "fit = lf.logit('I(seizures > 4) ~ treatment + log(baseline) + (1 | patient)', seizures).fit()",
  fit.params = lme4::fixef(m), fit.bse = se(vcov(m)), fit.cov_re = lme4::VarCorr(m)$patient, fit.llf = logLik(m), rtol = 2e-3)
laplace_case <- function(id, f, data, family, python, shape = NULL) {
  m <- glmmTMB::glmmTMB(as.formula(f), get(data), family)
  case(id, sprintf("fit = lf.glm('%s', %s, lf.%s).fit(n_quadrature=1)", f, data, python), fit.params = glmmTMB::fixef(m)$cond,
    fit.bse = se(vcov(m)$cond), fit.cov_re = glmmTMB::VarCorr(m)$cond[[1]], fit.llf = logLik(m), fit.aic = AIC(m), rtol = 2e-3)
}
laplace_case("mixed_poisson", "seizures ~ treatment + log(baseline) + visit + (visit | patient)", "seizures", poisson, "Poisson()")
laplace_case("mixed_negative_binomial", "seizures ~ treatment + offset(log(baseline)) + (1 | patient)", "seizures", glmmTMB::nbinom2, "NegativeBinomial()")
laplace_case("mixed_tweedie", "seizures ~ treatment + log(baseline) + (1 | patient)", "seizures", glmmTMB::tweedie, "Tweedie()")
laplace_case("mixed_gamma", "invest ~ log(value) + (1 | firm)", "grunfeld", Gamma("log"), "Gamma(\"log\")")
laplace_case("mixed_beta", "I(distance / 40) ~ age + (1 | child)", "dental", glmmTMB::beta_family, "Beta()")

m <- fixest::feols(invest ~ value + capital | firm + year, grunfeld, panel.id = ~ firm + year)
panel_se <- function(vcov) fixest::se(m, vcov = vcov)
case("absorbed", "model = lf.ols('invest ~ value + capital | firm + year', grunfeld); fit = model.fit()", fit.params = coef(m),
  fit.bse = panel_se("iid"), fit.rsquared_within = fixest::r2(m, "wr2"), "fit.fixed_effects['year']" = fixest::fixef(m)$year,
  "model.fit(cov_type='cluster', cluster='firm').bse" = panel_se(~firm),
  "model.fit(cov_type='driscoll-kraay', cov_kwds={'time': 'year'}).bse" = panel_se("DK"), atol = 1e-5)
m <- lm(invest ~ value + capital, grunfeld)
case("cr2", "fit = lf.ols('invest ~ value + capital', grunfeld).fit(cluster='firm')", fit.bse = se(vcovCL(m, ~firm, type = "HC2")))
m <- AER::ivreg(body_mass ~ sex + flipper_length | sex + bill_length + bill_depth, data = penguins)
tests <- summary(m, diagnostics = TRUE)$diagnostics[, "statistic"]
case("instruments", "fit = lf.ols('body_mass ~ sex + [flipper_length ~ bill_length + bill_depth]', penguins).fit()",
  fit.params = coef(m), fit.bse = se(vcov(m)), "fit.test_weak_instruments()['statistic']" = tests[1],
  "fit.test_endogeneity().statistic" = tests[2], "fit.test_overidentification().statistic" = tests[3])

# Several predictors
strict <- pscl::zeroinfl.control(reltol = 1e-15)
m <- pscl::zeroinfl(visits ~ deductible + diseases | coinsurance, visits, dist = "negbin", control = strict)
case("zero_inflated", "fit = lf.glm('visits ~ deductible + diseases', visits, 'negative_binomial', zero_inflation='~ coinsurance').fit()",
  fit.params = coef(m), fit.bse = se(vcov(m)), fit.llf = logLik(m), fit.aic = AIC(m), fit.family.theta = m$theta, "fit.predict()[:3]" = predict(m)[1:3],
  "fit.predict_probabilities(visits.head(3), [0, 1, 2]).T" = predict(m, type = "prob")[1:3, 1:3], rtol = 5e-3)
m <- pscl::hurdle(visits ~ deductible + diseases | diseases, visits, control = pscl::hurdle.control(reltol = 1e-15))
case("hurdle", "fit = lf.glm('visits ~ deductible + diseases', visits, 'poisson', hurdle='~ diseases').fit(cov_type='HC0')",
  "fit.params * [1, 1, 1, -1, -1]" = coef(m), fit.bse = se(sandwich(m)), fit.llf = logLik(m), "fit.predict()[:3]" = predict(m)[1:3], rtol = 1e-3)
m <- nlme::gls(foodexp ~ income, engel, weights = nlme::varPower(form = ~income), method = "ML")
case("modelled_variance", "fit = lf.glm('foodexp ~ income', engel, dispersion='~ log(income)').fit()",
  fit.params = c(coef(m), 2 * log(m$sigma), 2 * coef(m$modelStruct$varStruct)), fit.llf = logLik(m), rtol = 1e-4)
visits$rating <- ordered(visits$health, c("poor", "fair", "good", "excellent"))
for (link in c("logit", "probit", "cloglog")) {
  m <- ordinal::clm(rating ~ deductible + diseases, data = visits, link = link); order <- c(4, 5, 1:3)
  case(paste0("ordinal_", link), sprintf("visits['rating'] = visits.health.astype('category').cat.set_categories(['poor', 'fair', 'good', 'excellent'], ordered=True); fit = lf.ordinal('rating ~ deductible + diseases', visits, '%s').fit()", link),
    fit.params = coef(m)[order], fit.bse = se(vcov(m))[order], fit.llf = logLik(m), "fit.conf_int(method='profile')[:2].T" = confint(m),
    "fit.test_proportional_odds()['statistic'][:2]" = ordinal::nominal_test(m)$LRT[2:3], rtol = 1e-3)
}
m <- AER::tobit(pmin(price, 50) ~ age + log(dist), left = -Inf, right = 50, data = flats)
case("tobit", "fit = lf.tobit('capped ~ age + log(dist)', flats.assign(capped=flats.price.clip(upper=50)), None, 50).fit()",
  fit.params = coef(m), fit.bse = se(vcov(m))[1:3], fit.scale = m$scale^2, fit.llf = logLik(m), rtol = 1e-5)
d <- na.omit(penguins); d$y <- DirichletReg::DR_data(d[c("bill_length", "bill_depth", "flipper_length")]); m <- DirichletReg::DirichReg(y ~ sex, d)
case("dirichlet", "d = penguins.dropna(); parts = d[['bill_length', 'bill_depth', 'flipper_length']]; fit = lf.dirichlet('bill_length + bill_depth + flipper_length ~ sex', d.assign(**parts.div(parts.sum(axis=1), axis=0))).fit()",
  fit.params.T = unlist(coef(m)), fit.bse.T = se(vcov(m)), fit.llf = logLik(m), rtol = 1e-3)

writeLines(jsonlite::toJSON(cases, auto_unbox = TRUE, digits = I(12), pretty = TRUE, na = "string"), "tests/data/r.json")

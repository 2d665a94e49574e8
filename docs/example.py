import linfer as lf

flats = lf.datasets.load("flats")
fit = lf.glm("price ~ age + s(dist)", flats, family=lf.Gamma(link="log")).fit()
print(fit.summary())
print(fit.predict({"age": [10], "dist": [500]}))
print(fit.t_test("age = 0"))

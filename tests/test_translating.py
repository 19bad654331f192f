"""Runs the tables of docs/start/translating.md, taking both sides of each row from the page."""

import re
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from sklearn import discriminant_analysis, kernel_ridge, linear_model, naive_bayes, neighbors, svm
from sklearn.base import is_classifier

import jaxsl as sl
from jaxsl.core.model import Task
from tests import real_data, tables
from tests.support import coefficients, expected, read_csv, with_formula

pytestmark = pytest.mark.usefixtures("float64")

PAGE = (Path(__file__).parents[1] / "docs" / "start" / "translating.md").read_text()
TABLES = [
    [re.match(r"\| `(.+?)`.* \| `(.+?)`", line).groups() for line in table.splitlines()[2:]]
    for table in re.findall(r"(?:^\|.*\n)+", PAGE, re.MULTILINE)
]
SCIKIT_LEARN, STATSMODELS, FIGURES, R, AFTER_THE_FIT = TABLES
SYMBOLS = {"a": 0.3, "C": 0.05, "r": 0.4, "q": 0.75, "p": 1.5, "k": 4, "s": 0.5, "g": 0.2}


def ours(text, X, **symbols):
    return eval(
        text,
        {name: getattr(sl, name) for name in sl.__all__}
        | SYMBOLS
        | {"L": sl.losses, "n": len(X), "X": X}
        | symbols,
    )


# The peers see the shapes of R's data, so that a model compiles once for all three.
def regression():
    X, y, _, _ = tables.prostate()
    return X.to_numpy(), y.to_numpy()


def two_classes():
    X, y, _ = tables.saheart()
    return ((X - X.mean()) / X.std()).to_numpy(), y.to_numpy()


def data_for(text):
    model = ours(text, np.ones((1, 1)))
    if model.task is Task.MULTICLASS:
        return real_data.vowel()[0]
    X, y = two_classes() if model.task is Task.BINARY else regression()
    return X, y if model.task is Task.BINARY else np.exp(y / 2)


@pytest.mark.parametrize(("theirs", "text"), SCIKIT_LEARN)
def test_scikit_learn(theirs, text):
    modules = discriminant_analysis, kernel_ridge, linear_model, naive_bayes, neighbors, svm
    peer = eval(theirs, {k: v for module in modules for k, v in vars(module).items()} | SYMBOLS)
    tight = {"tol": 1e-10, "max_iter": 100_000, "random_state": 0}
    peer.set_params(**{name: tight[name] for name in tight.keys() & peer.get_params().keys()})
    X, y = data_for(text)
    verb = "predict_proba" if hasattr(peer, "predict_proba") else "decision_function"
    verb = verb if is_classifier(peer) else "predict"
    actual = getattr(sl, verb)(sl.fit(ours(text, X), X, y), X + 0.1)
    np.testing.assert_allclose(actual, getattr(peer.fit(X, y), verb)(X + 0.1), 1e-5, 1e-5)


@pytest.mark.parametrize(("theirs", "text"), STATSMODELS)
def test_statsmodels(theirs, text):
    X, y = data_for(text)
    data = {"y": y, "A": sm.add_constant(X), "free": np.r_[0, np.ones(X.shape[1])]}
    peer = eval(theirs, vars(sm) | SYMBOLS | data)
    np.testing.assert_allclose(coefficients(sl.fit(ours(text, X), X, y)), peer.params, 1e-5, 1e-6)


@pytest.mark.parametrize(("theirs", "text"), FIGURES)
def test_statsmodels_figures(theirs, text):
    X, y = regression()
    names = {"result": sl.fit(sl.LinearRegression(), X, y), "summary": sl.inference.summary}
    desired = eval(f"peer{theirs}", {"peer": sm.OLS(y, sm.add_constant(X))})
    np.testing.assert_allclose(ours(text, X, y=y, **names), desired, 1e-8)


def coefficients_case(X, y, recorded, offset=None):
    X, y = np.asarray(X, float), np.asarray(y)

    def run(text):
        model = ours(text, X, a=recorded.get("lambda"))
        return coefficients(sl.fit(model, X, y, offset=offset)), recorded["coef"]

    return run


def lda_case(text):
    (X, y), (X_test, _) = real_data.vowel()
    chances = sl.predict_proba(sl.fit(ours(text, X), X, y), X_test[:5])
    return chances, expected("vowel")["lda_posterior_first5_test"]


def negative_binomial_case(text):
    X, y, recorded = tables.biochemists()
    return coefficients(sl.fit(ours(text, X), X, y)), recorded["glm.nb"]["coef"]


def ordinal_case(text):
    X, y, recorded = tables.wvs()
    return sl.predict_proba(sl.fit(ours(text, X), X, y), X[:5]), recorded["proba_first5"]


def loess_case(text):
    cars, recorded = read_csv("cars/cars.csv"), expected("cars")["R"]["loess"][2]
    assert (recorded["span"], recorded["degree"], recorded["family"]) == (0.5, 2, "gaussian")
    X = cars[["speed"]].to_numpy(float)
    return sl.predict(sl.fit(ours(text, X), X, cars["dist"]), X), recorded["fitted"]


def r_cases():
    prostate, saheart = expected("prostate")["R"], expected("saheart")["R"]
    *policies, exposure, insurance = tables.insurance()
    clotting, stackloss = read_csv("clotting/clotting.csv"), read_csv("stackloss/stackloss.csv")
    return {
        "lm(y ~ X)": coefficients_case(*regression(), prostate["ls"]),
        "glmnet(X, y, lambda=a, standardize=FALSE)": coefficients_case(
            *regression(), prostate["lasso"]["path"][2]
        ),
        "glmnet(X, y, lambda=a)": coefficients_case(*regression(), prostate["lasso_as_in_book"]),
        'glmnet(X, y, "binomial", lambda=a, standardize=FALSE)': coefficients_case(
            *two_classes(), saheart["l1_logistic"]["path"][2]
        ),
        "glm(y ~ X, binomial)": coefficients_case(*tables.saheart()),
        "glm(y ~ X, poisson, offset=o)": coefficients_case(
            *policies, insurance["poisson"], exposure
        ),
        "glm(y ~ X, Gamma)": coefficients_case(
            np.log(clotting[["u"]]), clotting["lot1"], expected("clotting")["R"]["lot1_inverse"]
        ),
        "rq(y ~ X, tau=q)": coefficients_case(
            stackloss.iloc[:, :3], stackloss["stack.loss"], expected("stackloss")["R"]["q75"]
        ),
        "glm.nb(y ~ X)": negative_binomial_case,
        "polr(y ~ X)": ordinal_case,
        "lda(X, y)": lda_case,
        'loess(y ~ x, span=s, surface="direct")': loess_case,
    }


@pytest.mark.parametrize(("theirs", "text"), R)
def test_r(theirs, text):
    np.testing.assert_allclose(*r_cases()[theirs](text), 1e-5, 1e-6)


def after_the_fit(theirs):
    """The rows, the fits, and R's answer."""
    if theirs.startswith("cv.glmnet"):
        X, y, recorded = tables.hitters()
        return X, y, {}, recorded["alpha_1"]["lambda"]
    X, y, recorded = tables.prestige()
    model = sl.LinearRegression()
    if theirs.startswith("anova"):
        formulas = (f"spline(education, 3) + log(income) {sign} type" for sign in "+*")
        smaller, result = (sl.fit(with_formula(formula, model), X, y) for formula in formulas)
        return X, y, {"smaller": smaller, "result": result}, [recorded["formula"]["interaction_F"]]
    if "rq_fit" in theirs:
        X, model = X[["education", "income"]], sl.Linear(sl.losses.Quantile(0.75))
    answers = {
        "car::Anova(fit)$F": recorded["anova2"]["F"],
        "car::vif(fit)": recorded["gvif"],
        "cooks.distance(fit)": recorded["cook"],
        'summary(rq_fit, se="nid")': recorded["quantile"]["se"],
    }
    return X, y, {"result": sl.fit(model, X, y)}, answers[theirs]


@pytest.mark.parametrize(("theirs", "text"), AFTER_THE_FIT)
def test_r_after_the_fit(theirs, text):
    X, y, fits, desired = after_the_fit(theirs)
    verbs = {name: getattr(sl.inference, name) for name in sl.inference.__all__}
    found = ours(text, X, y=y, penalties=sl.selection.penalties, **fits, **verbs)
    np.testing.assert_allclose(np.ravel(found)[: len(desired)], desired, 1e-6)

"""Small fits that between them hold every type that a file can name.

`python -m tests.storage.specimens` writes the files that the current version's folder lacks, and
their predictions. It never touches a file that exists: those stand for users' files, for good.
"""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jaxsl as sl
from jaxsl import distances, features, losses, solvers
from jaxsl.storage.files import VERSION

HERE = Path(__file__).parent

ROWS = np.arange(18)
X = np.stack([(ROWS * 7 % 11) / 4 + 1, (ROWS * 5 % 7) / 2 - 1], axis=1)
REAL = X @ [1.0, -0.5] + (ROWS * 3 % 5) / 4
COUNTS = np.round(REAL)
TWO = (REAL + ROWS % 3 > 3.4).astype(int)
THREE = np.array(["low", "mid", "<b>tôp</b>"])[np.digitize(REAL, [2.1, 3.0])]
FRAME = pd.DataFrame({"dose": X[:, 0], "site": np.array(["b", "a", "é"])[ROWS % 3]})
# With no symmetry, so that rounding decides no match.
SHAPES = np.sin(np.arange(1, len(ROWS) * 16 + 1) ** 2).reshape(-1, 8, 2)


def log_cosh(score, y):
    return jnp.logaddexp(score - y, y - score)


def quartic(coef):
    return jnp.sum(coef**4)


def city_block(a, b):
    return jnp.abs(a - b).sum()


def inverse_square(distance):
    return 1 / (1 + distance**2)


class Layer(NamedTuple):
    slopes: jax.Array
    level: jax.Array


def bent(params, X):
    return jnp.tanh(X @ params["layers"][0].slopes) + params["layers"][0].level


def start(key, X):
    return {"layers": [Layer(jax.random.normal(key, X.shape[1:]) / 4, jnp.zeros(()))]}


def squashed(params, X):
    return params["squash"](X) @ params["weights"]


class Exponential(losses.Binary):
    rate: float = 1.0

    def __call__(self, score, y):
        return jnp.exp(-self.rate * y * score)


OWN = [log_cosh, quartic, city_block, inverse_square, Layer, bent, start, squashed, Exponential]


class Specimen(NamedTuple):
    fit: Callable
    queries: object
    offset: object = None
    x64: bool = False

    def answers(self, result):
        """What must come out the same for good."""
        scores = sl.decision_function(result, self.queries, offset=self.offset)
        return {
            "scores": np.asarray(scores).tolist(),
            "classes": None if result.classes is None else repr(result.classes.tolist()),
            "feature_names": list(result.feature_names or ()),
            "status": result.info.status.tolist(),
        }


def of(model, y, X=X, x64=False, **options):
    def fit():
        return sl.fit(model, X, y, key=jax.random.key(0), **options)

    return Specimen(fit, X[:3], 0.5 if "offset" in options else None, x64)


def piped(*transforms):
    return of(sl.Pipeline(transforms, sl.LinearRegression(l2=0.01)), REAL)


def grid():
    def fit(l2, weight):
        return sl.fit(sl.LogisticRegression(l2=l2), X, TWO, sample_weight=weight)

    weights = jnp.array([ROWS % 3 + 1.0, ROWS % 2 + 1.0])
    return jax.vmap(jax.vmap(fit, (0, None)), (None, 0))(jnp.array([0.01, 0.1, 1]), weights)


DESCENT = solvers.GradientDescent(line_search=solvers.Exact(), max_iter=4, history=True)
NEWTON = solvers.Newton(line_search=solvers.Backtracking(shrink=0.4))
MOMENTUM = solvers.Optax(optax.sgd, learning_rate=0.05, momentum=0.5, nesterov=True, max_iter=20)

SPECIMENS = {
    "least_squares": of(sl.LinearRegression(solver=solvers.LeastSquares()), REAL),
    "float64": of(sl.LinearRegression(), np.c_[REAL, COUNTS], X + 1e9, x64=True),
    "lasso": of(sl.LinearRegression(l1=np.array([0.01, 0.5]), solver=solvers.Auto()), REAL),
    "frame": of(sl.LogisticRegression(l2=0.1), np.array(["no", "yes"])[TWO], FRAME),
    "batch": Specimen(grid, X[:3]),
    "probit": of(sl.ProbitRegression(solver=NEWTON), 3_000_000_001 + TWO),
    "softmax": of(sl.SoftmaxRegression(l2=0.1), THREE),
    "firth": of(sl.FirthRegression(), TWO == 1),
    "polynomial": of(sl.PolynomialRegression(3), REAL, X[:, :1] + 2000),
    "history": of(sl.Linear(losses.Huber(delta=0.3), solver=DESCENT), REAL),
    "optax": of(sl.Linear(losses.Absolute(), solver=MOMENTUM), REAL),
    "quantile": of(sl.Linear(losses.Quantile(0.7), solver=solvers.InteriorPoint()), REAL),
    "poisson": of(sl.Linear(losses.Poisson()), COUNTS, offset=X[:, 1] / 4, sample_weight=ROWS % 4),
    "gamma": of(sl.Linear(losses.Gamma(), solver=solvers.LBFGS(line_search=solvers.Wolfe())), REAL),
    "tweedie": of(sl.Linear(losses.Tweedie(power=1.2)), COUNTS),
    "negative_binomial": of(sl.Linear(losses.NegativeBinomial(alpha=0.5)), COUNTS),
    "own_dispersion": of(sl.Linear(losses.NegativeBinomial(alpha=None)), COUNTS**2),
    "zero_inflated": of(
        sl.Linear(losses.ZeroInflated(losses.Poisson()), l2=0.5), (3 + COUNTS) * (ROWS % 3 > 0)
    ),
    "ordinal": of(sl.OrdinalRegression("probit", l2=0.1), THREE, classes=np.unique(THREE)[::-1]),
    "binomial": of(sl.Linear(losses.Binomial(link="probit")), REAL / 6),
    "multiclass_hinge": of(sl.Linear(losses.MulticlassHinge(), l2=0.1), THREE),
    "own_loss": of(sl.Linear(log_cosh), REAL),
    "own_class": of(sl.Linear(Exponential(rate=0.5), l2=0.1), TWO / 10, classes=[0.0, 0.1]),
    "differentiable": of(sl.Differentiable(bent, start, losses.Squared(), l2=0.1), REAL),
    "perceptron": of(sl.Perceptron(max_iter=5, history=True), np.array([b"a", b"\xff"])[TWO]),
    "lda": of(sl.LDA(priors=[0.2, 0.3, 0.5]), THREE),
    "qda": of(sl.QDA(shrinkage=0.2), THREE),
    "knn": of(sl.KNNClassifier(3), THREE),
    "knn_cosine": of(sl.KNNRegressor(3, distance=distances.Cosine()), REAL),
    "knn_minkowski": of(sl.KNNRegressor(3, distance=distances.Minkowski(np.inf)), REAL),
    "knn_mahalanobis": of(sl.KNNRegressor(3, distance=distances.Mahalanobis()), REAL),
    "knn_own": of(sl.KNNRegressor(3, distance=city_block, weights=inverse_square), REAL),
    "knn_shapes": of(sl.KNNRegressor(1, distance=distances.ShapeContext(n_iter=1)), REAL, SHAPES),
    "local": of(sl.LocalRegression(span=0.8, robust_iterations=1), REAL),
    "one_vs_rest": of(sl.OneVsRest([sl.LDA(), sl.LinearRegression(), sl.LDA()]), THREE),
    "one_vs_one": of(sl.OneVsOne(sl.Linear(losses.Hinge(), l2=0.1)), THREE),
    "output_code": of(
        sl.OutputCode(
            sl.LinearRegression(), np.eye(3), decoding="loss", loss=losses.SquaredHinge()
        ),
        THREE,
    ),
    "pipeline": piped(features.Standardize(), features.Polynomial(2), features.RBF(centers=4)),
    "spline": piped(features.Spline(df=3)),
    "formula": of(
        sl.Pipeline(
            [features.Formula("spline(log(dose), 2) + poly(dose, 2) | site")],
            sl.Linear(losses.Poisson(), l2=0.1),
        ),
        COUNTS,
        FRAME,
    ),
    "named": of(
        sl.Pipeline([features.Impute(indicators=True)], sl.Linear(losses.Poisson(), l2=0.1)),
        "count ~ cut(dose, c(0, 2, Inf)) + I(site == 'a') + site + offset(log(dose))",
        FRAME.assign(count=COUNTS, site=FRAME["site"].mask(ROWS == 1)),
        missing="drop",
    ),
    "smooths_and_groups": of(
        sl.LinearRegression(), "y ~ increasing(dose, 4) + (1 + dose | site)", FRAME.assign(y=REAL)
    ),
    "penalties": of(
        sl.LinearRegression(
            l2={"x0": 0.1},
            penalty=[
                sl.penalties.GroupL1(0.05, groups=[0, 0]),
                sl.penalties.Bounds(upper={"x0": 0.5}),
                sl.penalties.Quadratic(np.eye(2), strength=0.1),
                quartic,
            ],
        ),
        REAL,
    ),
    "evidence": of(sl.OneVsRest(sl.LinearRegression(l2="evidence")), THREE),
    "own_power": of(sl.Linear(losses.Tweedie(power=None)), REAL * (ROWS % 4 > 0)),
    "ridge_for_each_output": of(sl.LinearRegression(l2=np.array([[0.1, 1]])), np.c_[REAL, COUNTS]),
    "kernels": piped(features.Nystroem(4), features.RandomFourier(6)),
    "function": piped(features.Function(inverse_square)),
    "kernel_machine": of(
        sl.KernelMachine(sl.LinearRegression(l2=0.1), kernel=features.PolynomialKernel(2)), REAL
    ),
    "kernel_remainder": of(sl.KernelMachine(sl.LinearRegression(l2=1e-10), bandwidth=5.0), REAL),
    "balanced": of(sl.Balanced(sl.LogisticRegression(l2=0.1)), TWO),
    "robust_scale": of(sl.Linear(losses.Huber()), REAL),
    "many_labels": of(sl.OneVsRest(sl.LogisticRegression(l2=0.1)), np.c_[TWO, ROWS % 2]),
    "epochs": of(
        sl.Differentiable(
            squashed,
            {"weights": np.zeros((2, 3)), "squash": inverse_square},
            losses.Softmax(smoothing=0.1),
            solver=solvers.Optax(optax.adam, learning_rate=0.1, batch_size=4, epochs=2),
        ),
        THREE,
    ),
}


def write_missing():
    folder = HERE / f"version{VERSION}"
    folder.mkdir(exist_ok=True)
    record = folder / "expected.json"
    expected = json.loads(record.read_text()) if record.exists() else {}
    for name, specimen in SPECIMENS.items():
        if not (path := folder / f"{name}.npz").exists():
            with jax.enable_x64(specimen.x64), warnings.catch_warnings():
                # Some solvers are stopped early, to keep their histories small.
                warnings.simplefilter("ignore", sl.ConvergenceWarning)
                result = specimen.fit()
                expected[name] = specimen.answers(result)
                sl.save(path, result)
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
            record.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_missing()

"""One-vs-rest logistic regression, each member's objective within 1e-4 of its minimum."""

import jax.numpy as jnp
import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

import jaxsl as sl
from benchmarks._harness import ours, peer
from tests.support import DATA

TOLERANCE = 1e-4
L2 = 1e-4
MNIST = DATA / "mnist" / "mnist.npz"


def one_vs_rest():
    """MNIST in float32, 60,000 x 784, with l2 = 1e-4."""
    if not MNIST.exists():
        yield f"skipped: there is no {MNIST}; set JAXSL_DATA to the folder of real data"
        return
    with np.load(MNIST) as arrays:
        X, X_test = (arrays[k].reshape(-1, 784) / np.float32(255) for k in ("x_train", "x_test"))
        y, y_test = arrays["y_train"], arrays["y_test"]
    signs, on_device = np.where(y[:, None] == np.arange(10), 1, -1), jnp.asarray(X)

    def objectives(answer):
        intercept, coef = (np.asarray(part, float) for part in answer)
        losses = np.logaddexp(0, -signs * (X @ coef.T + intercept))
        return losses.mean(axis=0) + L2 / 2 * (coef**2).sum(axis=1)

    def our_fit():
        members = sl.fit(sl.OneVsRest(sl.LogisticRegression(l2=L2)), on_device, y).params.members
        return members.intercept, members.coef

    def sklearn_fit(tol):
        base = LogisticRegression(C=1 / (L2 * len(X)), solver="newton-cg", tol=tol)
        members = OneVsRestClassifier(base).fit(X, y).estimators_
        return [m.intercept_[0] for m in members], [m.coef_[0] for m in members]

    answers = []

    def proven_error(answer):
        """By strong convexity, an objective is within `|gradient|^2 / (2 * l2)` of its minimum."""
        answers.append(answer)
        intercept, coef = (np.asarray(part, float) for part in answer)
        slopes = -signs * expit(-signs * (X @ coef.T + intercept)) / len(X)
        squares = ((slopes.T @ X + L2 * coef) ** 2).sum(axis=1) + slopes.sum(axis=0) ** 2
        return (squares / (2 * L2) / objectives(answer)).max()

    yield ours("jaxsl", our_fit, proven_error, TOLERANCE)
    intercept, coef = answers[0]
    least = objectives(answers[0])
    yield peer(
        "scikit-learn newton-cg",
        sklearn_fit,
        lambda answer: (objectives(answer) / least - 1).max(),
        TOLERANCE,
        (1e-4, 1e-5, 1e-6),
    )
    scores = X_test @ np.asarray(coef).T + np.asarray(intercept)
    yield f"test error: {np.mean(scores.argmax(axis=1) != y_test):.2%}"


CASES = [one_vs_rest]

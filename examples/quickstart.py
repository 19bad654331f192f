"""A fit, its predictions, and a sweep over penalties as one compiled program."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxsl as sl

rng = np.random.default_rng(0)
X = rng.normal(size=(600, 40))
y = np.where(X[:, 0] - 2 * X[:, 1] + rng.logistic(size=600) > 0, "spam", "ham")
X_train = X[:200]
y_train = y[:200]
X_test = X[200:]
y_test = y[200:]

result = sl.fit(sl.LogisticRegression(l2=0.01), X_train, y_train)
print(result, end="\n\n")
print("labels:  ", sl.predict(result, X_test[:4]))
print("P(spam): ", *(f"{p:.3f}" for p in sl.predict_proba(result, X_test[:4])[:, 1]))

penalties = jnp.geomspace(1e-3, 10, 9)
path = jax.vmap(lambda l2: sl.fit(sl.LogisticRegression(l2=l2), X_train, y_train))(penalties)
probabilities = np.asarray(sl.predict_proba(sl.check(path), X_test))
log_losses = -np.log(np.where(y_test == "spam", probabilities[..., 1], probabilities[..., 0]))

print("\n      l2  held-out log loss")
for l2, loss in zip(penalties, log_losses.mean(axis=1), strict=True):
    print(f"{l2:8.3f}  {loss:.3f}")

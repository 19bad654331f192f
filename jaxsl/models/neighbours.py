"""Predicting from the nearest training rows."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution, Task
from jaxsl.core.pytree import POSITIVE, Axis, Pytree, along, number, require_count, static
from jaxsl.core.status import Info
from jaxsl.distances.base import Distance, as_distance
from jaxsl.distances.vector import Cosine, Euclidean, Minkowski
from jaxsl.models.direct import Direct, solved
from jaxsl.models.memory import Memory, require_fixed_rows
from jaxsl.runtime.precision import epsilon, nan_unless
from jaxsl.search.nearest import Catalogue, Neighbors

_WEIGHTS = ("uniform", "distance", "similarity", "kernel")


class KNNParams(Pytree):
    """The rows, the distance with whatever it learned from them, and any sketches of them."""

    rows: Memory = along()
    distance: Distance
    sketches: Array | None = along(Axis.ROWS)
    n_classes: int | None = static()


class KNN(Direct):
    """What the classifier and the regressor share."""

    k: int = static(default=5)
    _: KW_ONLY
    distance: Any = Euclidean()
    weights: str | Callable[[Array], Array] = static(default="uniform")
    bandwidth: ArrayLike | None = number(POSITIVE, default=None)
    shortlist: int | None = static(default=None)

    def __post_init__(self) -> None:
        require_count("k", self.k, 1)
        vars(self)["distance"] = as_distance(self.distance)
        if not callable(self.weights) and self.weights not in _WEIGHTS:
            raise ValueError(
                f"weights must be one of {_WEIGHTS} or a function of the distances, not "
                f"{self.weights!r}."
            )
        if (self.weights == "kernel") != (self.bandwidth is not None):
            raise ValueError('weights="kernel" and bandwidth= go together; give both or neither.')
        if self.shortlist is not None:
            require_count("shortlist", self.shortlist, self.k)

    def arrange(self, X: Any) -> Any:
        X = X if X.ndim > 2 else super().arrange(X)
        self.distance.check_shape(X.shape[1:])
        return X

    def check_rows(self, X: Any, required: np.ndarray) -> None:
        with jax.ensure_compile_time_eval():
            measurable = np.asarray(self.distance.is_measurable(X))
        if (bad := required & ~measurable).any():
            self.distance.refuse(f"Row {bad.argmax()} of X")

    @property
    def penalises_levels(self) -> bool:
        return isinstance(self.distance, Euclidean | Minkowski | Cosine)

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        if self.k >= n_rows or self.distance.is_costly:
            return None
        return super().padded_rows(n_rows, n_columns, cost)

    @property
    def pads_queries(self) -> bool:
        return not self.distance.is_costly

    def learn(self, data: Dataset) -> Solution:
        self._require_rows(self.k, len(data.y))
        rows = Memory.of(data)
        values = self._coordinates(rows)
        live = rows.weight > 0
        distance = self.distance.prepared(values, rows.weight)
        sketches = None
        if self.shortlist or self.distance.shortlist:
            sketches = distance.embed(lax.stop_gradient(values), jnp.zeros_like(values[0]))
        is_valid = (live.sum() >= self.k) & jnp.all(distance.is_measurable(values) | ~live)
        is_valid &= distance.is_sound()
        params = KNNParams(rows, distance, sketches, data.n_classes)
        # The count outlasts the NaN that replaces the weights of an invalid fit.
        return solved(data, params, live.sum(dtype=jnp.int32), is_valid)

    def explain_invalid(self, state: Array, info: Info, classes: list[Any] | None) -> str | None:
        if state < self.k:
            return f"k is {self.k}, but only {state} rows have a positive sample_weight."
        return "The distance's covariance is not finite and positive definite in this precision."

    def neighbors(self, params: KNNParams, X: Columns | None, k: int) -> Neighbors:
        """The k nearest rows to each of X; with None, to each training row, itself apart."""
        if X is not None:
            return self._search(params, X, k)
        found = self._search(params, params.rows.X, k + 1)
        itself = found.index == jnp.arange(len(found.index), dtype=jnp.int32)[:, None]
        # Among many duplicates a row may not find itself, and then the last one found goes.
        places = jnp.argsort(itself, axis=1)[:, :k]
        return jax.tree.map(lambda array: jnp.take_along_axis(array, places, axis=1), found)

    def scores_from(self, params: KNNParams, found: Neighbors, k: int | Array) -> Array:
        """Predict from the first k of the neighbours found, so that one search serves every k."""
        raise NotImplementedError

    def votes(self, params: KNNParams, found: Neighbors, k: int | Array) -> Array:
        """Each neighbour's part in the prediction, summing to one over the first k."""
        counts = jnp.arange(found.index.shape[1], dtype=jnp.int32)[None] < k
        weight = jnp.where(counts, params.rows.weight[found.index], 0)
        votes = jnp.where(counts, jax.vmap(self._closeness)(found.distance), 0)
        if found._at_zero is not None:
            votes *= jnp.exp(-found._at_zero / self.bandwidth / self.bandwidth / 2)  # type: ignore[operator]
        is_sound = (jnp.isfinite(found.distance) & (votes >= 0)).all(axis=1, keepdims=True)
        # Where no neighbour has any closeness, none has more than another.
        votes = jnp.where((votes == 0).all(axis=1, keepdims=True), 1, votes) * weight
        return votes / votes.sum(axis=1, keepdims=True) * jnp.where(is_sound, 1, jnp.nan)

    def _search(
        self, params: KNNParams, X: Columns, k: int, labels: Array | None = None
    ) -> Neighbors:
        require_fixed_rows(X)
        self.require_params(params, KNNParams)
        rows = params.rows
        self._require_rows(k, len(rows.y))
        queries = rows.relative(X)
        queries = queries if self.distance.ignores_origin else self.distance.coordinates(X)
        live = rows.weight > 0
        catalogue = Catalogue(params.distance, self._coordinates(rows), live, params.sketches)
        length = self.shortlist or self.distance.shortlist
        if length is None:
            found = catalogue.nearest(queries, k)
        else:
            # A default shortlist grows with k, so that there is still something to choose.
            length = max(length, k if self.shortlist else 2 * k)
            found = catalogue.reranked(queries, k, length, labels)
        enough = live.sum() >= k
        index = jnp.where(enough, found.index, -1)
        distance = nan_unless(enough, found.distance)
        if self.bandwidth is None or type(params.distance).squared is Distance.squared:
            return Neighbors(index, distance)
        return Neighbors(index, distance, catalogue.squares_at_zero(queries, found))

    def _coordinates(self, rows: Memory) -> Array:
        return rows.X.values if self.distance.ignores_origin else self.distance.coordinates(rows.X)

    def _closeness(self, distances: Array) -> Array:
        nearest = lax.stop_gradient(distances.min())
        if callable(self.weights):
            votes = jnp.asarray(self.weights(distances), distances.dtype)
            return jnp.broadcast_to(votes, distances.shape)
        if self.weights == "distance":
            # Rows that coincide with the query share the whole vote.
            return jnp.where(distances == 0, 1, nearest / jnp.where(distances == 0, 1, distances))
        if self.weights == "similarity":
            return self.distance.similarity(distances)
        if self.bandwidth is not None:
            # Relative to the nearest row's, the kernel cannot underflow in every row.
            beyond = (distances - nearest) / self.bandwidth
            across = (distances + nearest) / self.bandwidth
            return jnp.exp(-beyond * across / 2)
        return jnp.ones_like(distances)

    def _require_rows(self, k: int, n_rows: int) -> None:
        if k > n_rows:
            raise ValueError(f"k is too large: it takes {k} training rows, and there are {n_rows}.")


class KNNClassifier(KNN):
    """Classify by a vote among the k nearest training rows.

    The scores and the probabilities are the (n, K) shares of the vote. A tied vote goes to the
    nearest of the tied classes, whose share is raised by one rounding step to say so. Of rows at
    the same distance, the earlier is the nearer.

    `sl.fit` keeps the data, and gives `params` with the training `rows`, and the `distance` with
    whatever it learned from them. `sl.neighbors` finds the rows behind a prediction.

    Args:
        k: how many neighbours vote, as a Python int.
        distance: one of `jaxsl.distances`, or a traceable function `f(a, b)` of two rows.
        weights: a neighbour's vote, which its `sample_weight` multiplies. "uniform" is 1;
            "distance" is `1 / d`, and rows at a distance of zero share the whole vote; "similarity"
            is `max(cosine, 0)` for `Cosine`, and otherwise `1 / (1 + d)`; "kernel" is
            `exp(-(d / bandwidth)^2 / 2)`; or a function of the (k,) distances d.
        bandwidth: the width for `weights="kernel"`, and otherwise None.
        shortlist: measure only this many rows, at least k: the nearest by a cheap Euclidean
            stand-in. None searches all the rows exactly, but for `ShapeContext`, where it means 20,
            or `2 * k` if that is more.

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2], [4], [6], [8]], ["a", "a", "a", "b", "b", "b"]
        >>> result = sl.fit(sl.KNNClassifier(3), X, y)
        >>> sl.predict(result, [[2.6], [7]]).tolist()
        ['a', 'b']
        >>> print(np.array(sl.predict_proba(result, [[2.6], [7]])).round(2))
        [[0.67 0.33]
         [0.   1.  ]]

    References:
        Cover and Hart (1967), "Nearest neighbor pattern classification", *IEEE Transactions on
        Information Theory*.
    """

    @property
    def task(self) -> Task:
        return Task.MULTICLASS

    def apply(self, params: KNNParams, X: Columns) -> Array:
        self.require_params(params, KNNParams)
        found = self._search(params, X, self.k, params.rows.y.astype(jnp.int32))
        return self.scores_from(params, found, self.k)

    def scores_from(self, params: KNNParams, found: Neighbors, k: int | Array) -> Array:
        assert params.n_classes is not None
        labels = params.rows.y[found.index].astype(jnp.int32)
        weights = self.votes(params, found, k)
        return jax.vmap(_vote, (0, 0, None))(labels, weights, params.n_classes)

    def probabilities(self, scores: Array) -> Array:
        return scores


class KNNRegressor(KNN):
    """Predict the weighted mean response of the k nearest training rows.

    y is (n,), or (n, K) for K outputs. Of rows at the same distance, the earlier is the nearer.

    `sl.fit` keeps the data, and gives `params` with the training `rows`, and the `distance` with
    whatever it learned from them. `sl.neighbors` finds the rows behind a prediction.

    Args:
        k: how many neighbours to average, as a Python int.
        distance: one of `jaxsl.distances`, or a traceable function `f(a, b)` of two rows.
        weights: a neighbour's weight, which its `sample_weight` multiplies. "uniform" is 1;
            "distance" is `1 / d`, and rows at a distance of zero share all the weight; "similarity"
            is `max(cosine, 0)` for `Cosine`, and otherwise `1 / (1 + d)`; "kernel" is
            `exp(-(d / bandwidth)^2 / 2)`; or a function of the (k,) distances d.
        bandwidth: the width for `weights="kernel"`, and otherwise None.
        shortlist: measure only this many rows, at least k: the nearest by a cheap Euclidean
            stand-in. None searches all the rows exactly, but for `ShapeContext`, where it means 20,
            or `2 * k` if that is more.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [9]], [1, 3, 50]
        >>> for weights in ("uniform", "distance"):
        ...     result = sl.fit(sl.KNNRegressor(2, weights=weights), X, y)
        ...     print(f"{sl.predict(result, [[0.25]])[0]:.2f}")
        2.00
        1.50
    """

    @property
    def task(self) -> Task:
        return Task.REGRESSION

    @property
    def shifts_with_y(self) -> bool:
        return True

    def apply(self, params: KNNParams, X: Columns) -> Array:
        return self.scores_from(params, self._search(params, X, self.k), self.k)

    def scores_from(self, params: KNNParams, found: Neighbors, k: int | Array) -> Array:
        weights = self.votes(params, found, k)
        return jnp.einsum("nk,nk...->n...", weights, params.rows.y[found.index])


def _vote(labels: Array, weights: Array, n_classes: int) -> Array:
    totals = jax.ops.segment_sum(weights, labels, n_classes)
    totals /= totals.sum()
    fixed = lax.stop_gradient(totals)
    # Equal votes may differ by the rounding of their sums.
    tied = fixed >= fixed.max() * (1 - 4 * epsilon(totals))
    winner = labels[jnp.argmax(tied[labels])]
    lift = jnp.nextafter(fixed.max(), jnp.inf) - fixed[winner]
    return totals.at[winner].add(jnp.where(tied.sum() > 1, lift, 0))

"""The nearest rows and their distances: among all the rows, or among a shortlist."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.distances.base import Distance
from jaxsl.distances.vector import Euclidean
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.tiles import map_rows, tile_size
from jaxsl.search.direct import as_keys, least, map_pairs
from jaxsl.search.screened import exact_search

_TILE_ELEMENTS = 2**19


class Neighbors(Pytree):
    """The nearest training rows to each of n queries, as `neighbors` finds them.

    A query that has no distance, as when it holds NaN, gets -1 and NaN.

    Attributes:
        index: (n, k) positions of training rows, nearest first.
        distance: (n, k) distances to them.

    Examples:
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.KNNRegressor(2), [[0], [1], [2], [3]], [0, 1, 0, 1])
        >>> found = sl.neighbors(result, [[0.75]])
        >>> found.index.tolist(), found.distance.tolist()
        ([[1, 0]], [[0.25, 0.75]])
    """

    index: Array
    distance: Array
    # Zero, with the derivatives that the square of a distance of zero has and its root loses.
    _at_zero: Array | None = None


class Catalogue(Pytree):
    """Rows to search, which of them count, and the sketches that a shortlist is drawn from."""

    distance: Distance
    rows: Array
    live: Array
    sketches: Array | None

    def nearest(self, queries: Array, k: int) -> Neighbors:
        """The k nearest of all the rows. Derivatives pass through the distances."""
        index = exact_search(*lax.stop_gradient((self.distance, self.rows, self.live, queries)), k)
        tile = self._tile(len(queries), k)
        return map_rows(lambda task: self._measured(*task), (queries, index), tile)

    def reranked(self, queries: Array, k: int, length: int, labels: Array | None) -> Neighbors:
        """The k nearest of the `length` rows whose sketches are nearest.

        Given `labels`, a shortlist of one label is not measured, since any k of it vote alike.
        """
        assert self.sketches is not None
        sketches = self.distance.embed(queries, jnp.zeros_like(self.rows[0]))
        arguments = lax.stop_gradient((self.sketches, self.live, sketches))
        shortlists = exact_search(Euclidean(), *arguments, min(length, len(self.rows)))
        # With fewer live rows than places, the last places are only filling.
        counts = jnp.arange(shortlists.shape[1]) < self.live.sum()

        def rerank(task: tuple[Array, Array]) -> Neighbors:
            query, shortlist = task
            if labels is None:
                return self._best_of(query, shortlist, counts, k)
            unmeasured = self._answer(query, shortlist[:k], jnp.ones(k, query.dtype))
            is_split = (counts & (labels[shortlist] != labels[shortlist[0]])).any()
            return only_if(is_split, lambda: self._best_of(query, shortlist, counts, k), unmeasured)

        return map_rows(rerank, (queries, shortlists), self._tile(*shortlists.shape))

    def squares_at_zero(self, queries: Array, found: Neighbors) -> Array:
        """The squared distances of the neighbours that coincide with their queries, and else 0."""

        def measure(task: tuple[Array, Neighbors]) -> Array:
            query, own = task
            squares = map_pairs(self.distance, self.distance.squared, query, self.rows[own.index])
            return jnp.where(own.distance == 0, squares - lax.stop_gradient(squares), 0)

        return map_rows(measure, (queries, found), self._tile(*found.index.shape))

    def _best_of(self, query: Array, shortlist: Array, counts: Array, k: int) -> Neighbors:
        order = jnp.argsort(shortlist)
        shortlist = shortlist[order]
        counts = counts[order]
        distances = map_pairs(self.distance, self.distance.between, query, self.rows[shortlist])
        places = least(as_keys(lax.stop_gradient(distances), counts), jnp.arange(len(order)), k)[1]
        return self._answer(query, shortlist[places], distances[places])

    def _measured(self, query: Array, index: Array) -> Neighbors:
        distances = map_pairs(self.distance, self.distance.between, query, self.rows[index])
        return self._answer(query, index, distances)

    def _answer(self, query: Array, index: Array, distances: Array) -> Neighbors:
        is_valid = jnp.isfinite(query).all() & self.distance.is_measurable(query[None])[0]
        is_valid &= jnp.isfinite(distances).all()
        with_nan = jnp.where(is_valid, 1, jnp.nan).astype(distances.dtype)
        return Neighbors(jnp.where(is_valid, index, -1), with_nan * distances)

    def _tile(self, n_queries: int, n_pairs: int) -> int:
        if self.distance.is_costly:
            return 1
        return tile_size(n_queries, n_pairs * self.rows[0].size, _TILE_ELEMENTS)

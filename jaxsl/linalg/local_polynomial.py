"""The value at one point of a polynomial fitted by weighted least squares."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.runtime.precision import epsilon, safe_divide

# Up to this many terms and outputs, each is an array of its own, and the steps on them fuse.
_FEW_COLUMNS = 4


class _Column(Pytree):
    """A term or an output: on the rows, and at the query. Outputs start at zero there."""

    rows: Array
    query: Array

    def less(self, term: "_Column", weight: Array, inverse_size: Array) -> "_Column":
        share = jnp.sum(self.rows * (weight * term.rows)) * inverse_size
        return _Column(self.rows - share * term.rows, self.query - share * term.query)


def count_terms(n_inputs: int, degree: int) -> int:
    return 1 + (degree > 0) * n_inputs + (degree > 1) * n_inputs * (n_inputs + 1) // 2


def polynomial_at(query: Array, inputs: Array, outputs: Array, weight: Array, degree: int) -> Array:
    """Fit (K, n) outputs on (d, n) inputs, and give the (K,) values at the (d,) query.

    The degree falls to the highest at which the rows determine those values. Terms are measured
    from the heaviest row and orthogonalised one by one (modified Gram-Schmidt), which stays
    accurate when the weights span many orders of magnitude; the normal equations do not.
    """
    weight = weight / lax.stop_gradient(weight.max())
    # This is several times as quick as argmax.
    places = jnp.arange(len(weight), dtype=jnp.int32)
    heaviest = jnp.where(weight > 0.999, places, 0).max()
    origin, level = lax.stop_gradient((inputs[:, heaviest], outputs[:, heaviest]))
    moves = inputs - origin[:, None]
    extent = lax.stop_gradient(jnp.where(weight[None] > 0, jnp.abs(moves), 0).max(axis=1))
    scale = 1 / jnp.where(extent > 0, extent, 1)
    # A row of no weight may be far enough away for its square to overflow.
    reach = jnp.finfo(moves.dtype).max ** 0.2
    linear = _Column(jnp.clip(moves * scale[:, None], -reach, reach), (query - origin) * scale)
    terms = jax.tree.map(lambda part: _terms(part, degree), linear)
    responses = _Column(outputs - level[:, None], jnp.zeros_like(level))
    is_few = len(terms.query) + len(level) <= _FEW_COLUMNS
    partial, determined = (_eliminate_few if is_few else _eliminate)(terms, responses, weight)
    answer = partial[0]
    for lower in range(1, degree + 1):
        count = count_terms(len(inputs), lower)
        answer = jnp.where(determined[:count].all(), partial[count - 1], answer)
    return level + answer


def _terms(moves: Array, degree: int) -> Array:
    first, second = np.triu_indices(len(moves) * (degree > 1))
    terms = [jnp.ones_like(moves[:1]), moves, moves[first] * moves[second]]
    return jnp.concatenate(terms[: degree + 1])


def _judge(term: _Column, original: _Column, weight: Array) -> tuple[Array, Array]:
    """The reciprocal size of what earlier terms left of a term, and whether the fit is determined.

    A term that depends on earlier ones gets zero, and is skipped. That is harmless if the query
    obeys the same dependence, as it does when a column is constant or an indicator is squared.
    """
    size, original_size = (jnp.sum(weight * column.rows**2) for column in (term, original))
    eps = epsilon(weight)
    is_new = size > 16 * eps ** (4 / 3) * original_size + jnp.finfo(size.dtype).tiny / eps
    obeys = jnp.abs(term.query) <= 4 * eps**0.5 * (1 + jnp.abs(original.query))
    return safe_divide(1, jnp.where(is_new, size, 0)), is_new | obeys


def _eliminate(terms: _Column, responses: _Column, weight: Array) -> tuple[Array, Array]:
    """After each term: the fit at the query, and whether it is determined."""

    def remove(table: _Column, index: Array) -> tuple[_Column, tuple[Array, Array]]:
        term = _pick(table, index)
        inverse_size, determined = _judge(term, _pick(terms, index), weight)
        table = jax.vmap(lambda column: column.less(term, weight, inverse_size))(table)
        return table, (-table.query[len(terms.query) :], determined)

    table = jax.tree.map(lambda *parts: jnp.concatenate(parts), terms, responses)
    return lax.scan(remove, table, jnp.arange(len(terms.query)))[1]


def _eliminate_few(terms: _Column, responses: _Column, weight: Array) -> tuple[Array, Array]:
    """`_eliminate`, written out."""
    originals = [_pick(terms, index) for index in range(len(terms.query))]
    table = originals + [_pick(responses, index) for index in range(len(responses.query))]
    partial = []
    flags = []
    for original in originals:
        term, *rest = table
        inverse_size, determined = _judge(term, original, weight)
        table = [column.less(term, weight, inverse_size) for column in rest]
        partial.append([-column.query for column in table[-len(responses.query) :]])
        flags.append(determined)
    return jnp.array(partial), jnp.array(flags)


def _pick(columns: _Column, index: Array | int) -> _Column:
    return _Column(columns.rows[index], columns.query[index])

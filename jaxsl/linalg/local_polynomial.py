"""The value at one point of a polynomial fitted by weighted least squares."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.precision import epsilon, safe_divide

# Up to this many terms, the loop over them is written out so that its steps fuse.
_UNROLLED_TERMS = 6


def count_terms(n_inputs: int, degree: int) -> int:
    return 1 + (degree > 0) * n_inputs + (degree > 1) * n_inputs * (n_inputs + 1) // 2


def polynomial_at(query: Array, inputs: Array, outputs: Array, weight: Array, degree: int) -> Array:
    """Fit (K, n) outputs on (d, n) inputs, and give the (K,) values at the (d,) query.

    The degree falls to the highest at which the rows determine those values. Terms are measured
    from the heaviest row and orthogonalised one by one, which stays accurate when the weights
    span many orders of magnitude; the normal equations do not.
    """
    heaviest = jnp.argmax(weight)
    weight = weight / lax.stop_gradient(weight[heaviest])
    origin, level = lax.stop_gradient((inputs[:, heaviest], outputs[:, heaviest]))
    # The query is one more row, of no weight and with outputs of zero: its residual is the answer.
    moves = jnp.hstack([inputs, query[:, None]]) - origin[:, None]
    weight = jnp.pad(weight, (0, 1))
    extent = lax.stop_gradient(jnp.where(weight[None] > 0, jnp.abs(moves), 0).max(axis=1))
    moves /= jnp.where(extent > 0, extent, 1)[:, None]
    # A row of no weight may be far enough away for its square to overflow.
    moves = jnp.clip(moves, -(reach := jnp.finfo(moves.dtype).max ** 0.2), reach)
    responses = jnp.pad(outputs - level[:, None], ((0, 0), (0, 1)))
    partial, determined = _eliminate(_terms(moves, degree), responses, weight)
    answer = partial[0]
    for lower in range(1, degree + 1):
        count = count_terms(len(inputs), lower)
        answer = jnp.where(determined[:count].all(), partial[count - 1], answer)
    return level + answer


def _terms(moves: Array, degree: int) -> Array:
    first, second = np.triu_indices(len(moves))
    terms = [jnp.ones_like(moves[:1]), moves, moves[first] * moves[second] if degree > 1 else moves]
    return jnp.vstack(terms[: degree + 1])


def _eliminate(terms: Array, responses: Array, weight: Array) -> tuple[Array, Array]:
    """Modified Gram-Schmidt. After each term: the fit at the query, and whether it is determined.

    A term that depends on earlier ones is skipped. That is harmless if the query obeys the same
    dependence, as it does when a column is constant or is the square of an indicator.
    """
    eps, sizes = epsilon(terms), jnp.sum(weight[None] * terms**2, axis=1)

    def remove(table: Array, index: Array) -> tuple[Array, tuple[Array, Array]]:
        term = table[index]
        overlaps = jnp.sum(table * (weight * term)[None], axis=1)
        is_new = (
            overlaps[index] > 16 * eps ** (4 / 3) * sizes[index] + jnp.finfo(term.dtype).tiny / eps
        )
        obeys = jnp.abs(term[-1]) <= 4 * eps**0.5 * (1 + jnp.abs(terms[index, -1]))
        table -= safe_divide(overlaps, jnp.where(is_new, overlaps[index], 0))[:, None] * term[None]
        return table, (-table[len(terms) :, -1], is_new | obeys)

    table, unroll = jnp.vstack([terms, responses]), len(terms) <= _UNROLLED_TERMS
    return lax.scan(remove, table, jnp.arange(len(terms)), unroll=unroll)[1]

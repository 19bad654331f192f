"""How many independent effects some factors have between them."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxsl.linalg.coded import Factor
from jaxsl.linalg.within import within
from jaxsl.runtime.batching import repeat_while

# The most indicators, and numbers in them, that are written out to find an exact rank.
_MOST_COLUMNS = 256
_MOST_NUMBERS = 2**24


def ranks(factors: Sequence[Factor], is_kept: Array, is_chosen: Array, dtype: jnp.dtype) -> Array:
    """Of all the factors, and of the chosen ones, each with a constant, on the rows that are kept.

    Two factors share one effect for each group of levels that rows connect. More can share others
    too, as age, period and cohort do, which are found if all but the two largest are small.
    """
    order = sorted(range(len(factors)), key=lambda place: -factors[place].width)
    factors = [factors[place] for place in order]
    sets = jnp.stack([jnp.ones_like(is_chosen), is_chosen[jnp.array(order)]], axis=1)
    codes = [jnp.where(is_kept, factor.codes, 0) for factor in factors]
    levels = [
        _is_present(own, f.width).sum(dtype=jnp.int32)
        for own, f in zip(codes, factors, strict=True)
    ]
    shared = [jnp.ones(2, jnp.int32) for _ in factors]
    for i, j in itertools.combinations(range(len(factors)), 2):
        count = _count_components(codes[j], codes[i], factors[j].width, factors[i].width)
        shared[j] = jnp.maximum(shared[j], jnp.where(sets[i], count, 1))
    added = jnp.where(sets, jnp.stack(levels)[:, None] - jnp.stack(shared), 0)
    total = 1 + added.sum(axis=0, dtype=jnp.int32)
    width = sum(factor.width for factor in factors[2:])
    if not 0 < width <= min(_MOST_COLUMNS, _MOST_NUMBERS // len(is_kept)):
        return total
    indicators = jnp.hstack([f.times(jnp.eye(f.width, dtype=dtype)) for f in factors[2:]])
    weights = is_kept.astype(dtype)
    rest = within(indicators, weights / weights.sum(), factors[:2]).rank
    return total.at[0].set(1 + added[:2, 0].sum(dtype=jnp.int32) + rest)


def _is_present(codes: Array, width: int) -> Array:
    return jnp.zeros(width + 1, bool).at[codes].set(True)[1:]


def _count_components(a: Array, b: Array, a_width: int, b_width: int) -> Array:
    """Each level of `a` takes the least label that it can reach. Code 0 is a row left out."""
    own = jnp.arange(a_width + 1, dtype=jnp.int32)

    def spread(last: tuple[Array, Array]) -> tuple[Array, Array]:
        labels = last[0]
        across = jnp.full(b_width + 1, a_width, jnp.int32).at[b].min(labels[a])
        # Whole trees are joined and then flattened, so a long chain takes few rounds.
        joined = labels.at[labels[a]].min(across[b])
        joined = repeat_while(lambda up: jnp.any(up[up] != up), lambda up: up[up], joined)
        return joined, jnp.any(joined != labels)

    labels = repeat_while(lambda last: last[1], spread, (own, jnp.array(True)))[0]
    return jnp.sum(_is_present(a, a_width) & (labels == own)[1:], dtype=jnp.int32)

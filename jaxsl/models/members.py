"""A wrapper's two-class members, run as few batched programs as their structures allow."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.model import Model, Task
from jaxsl.core.pytree import structure_of

T = TypeVar("T")
Bases = Model | tuple[Model, ...]


def map_members(function: Callable[..., Any], bases: Bases, batched: Any, *learned: Any) -> Any:
    """`function(base, batched[m], *learned[m])` for each member m.

    `batched` has a first axis over the members. So have `learned` and the result for one base; for
    a tuple of bases they are tuples.
    """
    if not isinstance(bases, tuple):
        return jax.vmap(lambda *own: function(bases, *own))(batched, *learned)
    results = {}
    for group in _alike(bases):
        alike = stacked([bases[m] for m in group])
        own = [None if part is None else stacked([part[m] for m in group]) for part in learned]
        batch = jax.vmap(function, axis_size=len(group))(
            alike, member_of(batched, np.array(group)), *own
        )
        results.update({member: member_of(batch, place) for place, member in enumerate(group)})
    return tuple(results[member] for member in range(len(bases)))


def stacked(trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def as_scores(scores: Array) -> Array:
    """One score a row, positive for the later class, also from a model that scores each class."""
    return scores if scores.ndim == 1 else scores[:, 1] - scores[:, 0]


def positive_log_probability(base: Model, scores: Array) -> Array:
    """The log probability of the later class, from `as_scores`."""
    if base.task is Task.MULTICLASS:
        # This pair has the same difference, which fixes logits, and sums to one, as votes do.
        scores = jnp.stack([1 - scores, 1 + scores], axis=1) / 2
    return base.log_probabilities(scores)[:, 1]


def _alike(bases: tuple[Model, ...]) -> list[list[int]]:
    groups = defaultdict(list)
    for member, base in enumerate(bases):
        groups[structure_of(base)].append(member)
    return list(groups.values())


def member_of(tree: T, index: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[index], tree)

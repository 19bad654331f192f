"""Products of the columns."""

import collections
import itertools
import math
from dataclasses import KW_ONLY

import jax.numpy as jnp
import numpy as np

from jaxsl.core.dataset import Columns
from jaxsl.core.pytree import require_count, static
from jaxsl.features.base import Transform
from jaxsl.runtime.limits import check_memory

Term = tuple[int, ...]

# What Python spends on a term, apart from its factors.
_TERM_BYTES = 200


class Polynomial(Transform):
    """Every product of 1 to `degree` columns, lowest degree first: `a, b, a^2, a b, b^2, ...`.

    There is no constant column. Powers of an off-centre column are nearly collinear, so put
    `Standardize()` first.

    Args:
        degree: The most factors in a product.
        interactions: False keeps the powers of single columns alone.

    Examples:
        >>> import jaxsl as sl
        >>> model = sl.Pipeline([sl.features.Polynomial(2)], sl.LinearRegression(l2=0.1))
        >>> result = sl.fit(model, [[0, 1], [1, 0], [2, 2]], [1, 0, 3])
        >>> sl.transform(result, [[2, 3]]).tolist()
        [[2.0, 3.0, 4.0, 6.0, 9.0]]
    """

    degree: int = static(default=2)
    _: KW_ONLY
    interactions: bool = static(default=True)

    def __post_init__(self) -> None:
        require_count("degree", self.degree, least=1)

    def apply(self, learned: None, X: Columns) -> Columns:
        n_inputs = X.shape[1]
        count = self._count(n_inputs)
        remedy = "lower the degree, or use Nystroem"
        self.check_memory(X, count, remedy)
        work = "Polynomial would list {} products"
        term_bytes = _TERM_BYTES + 8 * self.degree
        check_memory(work, (count,), np.uint8, remedy, copies=term_bytes)
        blocks = [X]
        whole = X.dense()
        for lower, terms in itertools.pairwise(self._terms(n_inputs)):
            position = {term: index for index, term in enumerate(lower)}
            parents = np.array([position[term[:-1]] for term in terms], np.int32)
            factors = np.array([term[-1] for term in terms], np.int32)
            values = blocks[-1].values[:, parents]
            origin = blocks[-1].origin[parents]
            # The product less that of the origins, with no subtraction to lose digits in.
            values = values * whole[:, factors] + origin[None] * X.values[:, factors]
            blocks.append(Columns(values, origin * X.origin[factors]))
        return Columns(
            jnp.hstack([b.values for b in blocks]), jnp.hstack([b.origin for b in blocks])
        )

    def padded_width(self, n_rows: int, n_columns: int) -> int:
        return self._count(n_columns)

    def names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        def name(term: Term) -> str:
            powers = collections.Counter(term).items()
            return " ".join(
                f"{inputs[j]}^{power}" if power > 1 else inputs[j] for j, power in powers
            )

        return tuple(name(term) for terms in self._terms(len(inputs)) for term in terms)

    def _count(self, n_inputs: int) -> int:
        if self.interactions:
            return math.comb(n_inputs + self.degree, n_inputs) - 1
        return n_inputs * self.degree

    def _terms(self, n_inputs: int) -> list[list[Term]]:
        """For each degree, the columns that each product multiplies."""
        inputs = range(n_inputs)
        degrees = range(1, self.degree + 1)
        if self.interactions:
            return [list(itertools.combinations_with_replacement(inputs, k)) for k in degrees]
        return [[(index,) * k for index in inputs] for k in degrees]

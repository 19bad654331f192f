"""Which features each term of a formula has, by R's rules for factors, and their values."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns
from jaxsl.core.schema import Outline, Schema, outline
from jaxsl.features.grammar import Terms, Variable, expand, is_smooth
from jaxsl.features.syntax import Node
from jaxsl.linalg.coded import CodedColumns, Factor
from jaxsl.runtime.limits import check_row_memory


class Side(NamedTuple):
    """A variable in a term. A factor has a feature for each level from `first_level` on."""

    variable: Variable
    size: int
    first_level: int | None
    # On a term's first side: 1 if the term's first cell is left out, as the intercept implies it.
    n_aliased: int = 0

    @property
    def width(self) -> int:
        return max(0, self.size - (self.first_level or 0))


class Coding(NamedTuple):
    """A formula's terms, on a frame that has these numeric columns and counts of levels."""

    terms: Terms
    numeric: frozenset[str]
    levels: dict[str, int]
    codings: dict[str, str]

    @classmethod
    def of(cls, formula: str, schema: Schema) -> "Coding":
        return cls.of_counts(formula, outline(schema))

    @classmethod
    def of_counts(cls, formula: str, sources: Outline) -> "Coding":
        names = dict.fromkeys(name for name, _, coding in sources if coding not in ("cells", "gap"))
        numeric = frozenset(name for name, count, _ in sources if count is None)
        levels = {name: count for name, count, _ in sources if count is not None}
        codings = {name: coding for name, count, coding in sources if count is not None}
        terms = expand(formula, tuple(names))
        flags = (name for name, _, coding in sources if coding == "gap")
        products = (*terms.products, *((Variable(n, "column", Node("name", n)),) for n in flags))
        return cls(terms._replace(products=products), numeric, levels, codings)

    def n_levels(self, variable: Variable) -> int | None:
        name = variable.expression.value
        is_text = variable.kind == "column" and name not in self.numeric
        return self.levels[name] if is_text or variable.kind == "C" else None

    def sides(self) -> Iterator[list[Side]]:
        """R's rule: a factor drops its first level if an earlier term holds the rest of this one.

        Without an intercept, the first factor that stands alone keeps all its levels.
        """
        earlier: list[set[Variable]] = []
        has_constant = self.terms.has_intercept
        for product in self.terms.products:
            if is_smooth(product):
                yield self._smooth_sides(*product)
                continue
            sides = []
            for variable in product:
                if (count := self.n_levels(variable)) is None:
                    size = variable.option if isinstance(variable.option, int) else 1
                    sides.append(Side(variable, size, None))
                    continue
                rest = set(product) - {variable}
                is_covered = any(rest <= term for term in earlier) if rest else has_constant
                is_covered |= self.codings[variable.expression.value] in (
                    "without_first",
                    "after_none",
                )
                sides.append(Side(variable, count, int(is_covered)))
            if all(side.first_level == 0 for side in sides):
                is_aliased = has_constant and self.codings[product[0].expression.value] != "R"
                sides[0] = sides[0]._replace(n_aliased=int(is_aliased))
                has_constant |= len(sides) == 1 or self.codings[product[0].expression.value] != "R"
            earlier.append(set(product))
            yield sides

    def every_level(self, variable: Variable) -> Side:
        name = variable.expression.value
        return Side(variable, self.levels[name], int(self.codings[name] == "after_none"))

    def _smooth_sides(self, smooth: Variable, *by: Variable) -> list[Side]:
        """Each level has a curve of its own, whatever else is in the formula."""
        if by and self.n_levels(by[0]) is None:
            raise ValueError(f"{smooth.label} varies by a factor, so write by=C({by[0].label}).")
        return [Side(smooth, smooth.option, None), *map(self.every_level, by)]  # type: ignore[arg-type]


def term_width(sides: list[Side]) -> int:
    return math.prod(side.width for side in sides) - sides[0].n_aliased


def combinations(sides: list[Side], choices: list[list[Any]]) -> Iterator[dict[int, Any]]:
    """One choice for each side. The first factor varies fastest, and the numbers after them all."""
    order = sorted(range(len(sides)), key=lambda place: sides[place].first_level is None)[::-1]
    for chosen in itertools.product(*(choices[place] for place in order)):
        yield dict(zip(order, chosen, strict=True))


def term_blocks(
    sides: list[Side], dense: dict[Variable, Columns], X: CodedColumns
) -> list[Columns | Factor]:
    numbers = None
    for side in sides:
        if side.first_level is None:
            numbers = _crossed(numbers, dense[side.variable])
    factors = [side for side in sides if side.first_level is not None]
    if not factors:
        assert numbers is not None
        return [numbers]
    if X.shares is not None or any(_average_of(side, X) is not None for side in factors):
        shape = X.shape[0], math.prod(side.width for side in sides)
        check_row_memory(
            "Mixed levels would make {} features", shape, X, "pass fewer rows at a time"
        )
        mixed = functools.reduce(_crossed, [_shares(side, X) for side in factors])
        mixed = mixed if numbers is None else _crossed(mixed, numbers)
        return [jax.tree.map(lambda part: part[..., sides[0].n_aliased :], mixed)]
    factor = _joined(factors, X)
    if numbers is None:
        skipped = sides[0].n_aliased
        return [factor.replace(codes=factor.codes - skipped, width=factor.width - skipped)]
    return [factor.replace(values=column) for column in numbers.dense().T]


def grouping_factor(sides: list[Side], X: CodedColumns) -> Factor:
    """An average level has no effect, as the effects have a mean of zero."""
    factor, own = _joined(sides, X), _by_factor_name(X, X.values.factors)
    average = _average_of(sides[0], X)
    is_new = own[sides[0].variable.expression.value].is_average
    is_new &= average is None or ~jnp.isnan(average).any()
    return factor.replace(codes=jnp.where(is_new, 0, factor.codes))


def _crossed(a: Columns | None, b: Columns) -> Columns:
    """Each column of `a` times each of `b`, with no subtraction to lose digits in."""
    if a is None:
        return b
    values = b.dense()[:, :, None] * a.values[:, None] + b.values[:, :, None] * a.origin[None, None]
    origin = jnp.outer(b.origin, a.origin).ravel()
    return Columns(values.reshape(values.shape[0], len(origin)), origin)


def _joined(sides: list[Side], X: CodedColumns) -> Factor:
    """One factor, with a level for each combination of the sides' own."""
    factors = _by_factor_name(X, X.values.factors)
    codes = jnp.ones(X.shape[0], jnp.int32)
    is_on = jnp.array(True)
    is_gap = jnp.array(False)
    width = 1
    for side in sides:
        factor = factors[side.variable.expression.value]
        position = factor.codes - (side.size - side.width)
        codes += width * position
        is_on &= position >= 0
        is_gap |= factor.is_gap
        width *= side.width
    return Factor(jnp.where(is_gap, width + 1, jnp.where(is_on, codes, 0)), None, width)


def _shares(side: Side, X: CodedColumns) -> Columns:
    """A factor's features, where a row may mix its levels."""
    name = side.variable.expression.value
    if X.shares is None:
        others = _by_factor_name(X, X.values.factors)[name].written_out(
            X.dtype, _average_of(side, X)
        )
    else:
        others = _by_factor_name(X, X.shares)[name]
    every = jnp.hstack([1 - others.sum(axis=1, keepdims=True), others])
    return Columns(every[:, side.size - side.width :], jnp.zeros(side.width, X.dtype))


def _average_of(side: Side, X: CodedColumns) -> Array | None:
    return X.averages and _by_factor_name(X, X.averages)[side.variable.expression.value]  # type: ignore[return-value]


def _by_factor_name(X: CodedColumns, parts: Sequence[Any]) -> dict[str, Any]:
    names = [name for name, count, _ in X.sources or () if count is not None]
    return dict(zip(names, parts, strict=True))

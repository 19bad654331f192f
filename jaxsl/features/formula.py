"""The features that a formula makes of a data frame."""

import difflib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns
from jaxsl.core.pytree import static
from jaxsl.core.schema import Request, Schema, Term
from jaxsl.core.table import Table
from jaxsl.features.arithmetic import Number, evaluate
from jaxsl.features.base import Transform
from jaxsl.features.coding import (
    Coding,
    Side,
    combinations,
    grouping_factor,
    term_blocks,
    term_width,
)
from jaxsl.features.derived import Reader, derive
from jaxsl.features.grammar import (
    Product,
    Terms,
    Variable,
    derived_columns,
    expand,
    is_smooth,
    label_of,
    named_columns,
)
from jaxsl.features.latent import (
    Latent,
    by_grouping,
    grouping_of,
    smooths_of,
    typical_slopes,
    uncentring,
)
from jaxsl.features.orthogonal import OrthogonalPolynomial
from jaxsl.features.smooth import smooth_basis
from jaxsl.features.spline import Spline, at_knots
from jaxsl.features.syntax import SMOOTHS, Node
from jaxsl.linalg.arrowhead import Grouping
from jaxsl.linalg.coded import CodedColumns, Factor
from jaxsl.runtime.limits import check_memory

# A solver holds about this many vectors as long as the features.
_VECTORS = 64
# Each column that multiplies a factor is one more array to compile.
_MAX_FACTORS = 2000
_FEATURES_PER_COLUMN = 4
_BASES: dict[str, Any] = {"spline": Spline, "poly": OrthogonalPolynomial}


class Formula(Transform):
    """Features by name, from a formula in R's manner: `"spline(age, 4) + sex * area | firm"`.

    It is the first step of a `Pipeline`, after any `Impute`, and X must be a data frame.
    `fit(model, frame, "y ~ a + b")` makes that pipeline for you.

    - `a + b` has both terms, `a:b` is their product, `a * b` is `a + b + a:b`, and `a / b` is
      `a + a:b`.
    - `-` removes a term, and `.` is the other columns.
    - Factors are coded as R codes them. Those after `|` are absorbed: each level has an effect,
      which is fitted but is not among the coefficients.
    - `s(x)`, `s(x, k, by=factor)`, `increasing(x)` and `decreasing(x)` are smooths, and
      `(1 + x | group)` is a random effect. The fit chooses their variances.
    - The functions are `log`, `log1p`, `sqrt`, `exp`, `abs`, `pmin`, `pmax`, `I(arithmetic or a
      comparison)`, `C(x, ref=level)`, `cut(x, c(breaks))`, `poly(x, degree)`, `spline(x, df)`,
      `spline(x, knots=c(...))` and `offset(x)`.

    Args:
        formula: The right-hand side alone. It is parsed, and never run as Python.

    Examples:
        >>> import jaxsl as sl, pandas as pd
        >>> frame = pd.DataFrame({"dose": [1, 2, 4, 1, 2, 4], "drug": list("aaabbb")})
        >>> model = sl.Pipeline([sl.features.Formula("log(dose) * drug")], sl.LinearRegression())
        >>> sl.fit(model, frame, [1, 2, 3, 2, 4, 6]).feature_names
        ('log(dose)', 'drug[b]', 'log(dose):drug[b]')

    References:
        Wilkinson and Rogers (1973), "Symbolic description of factorial models for analysis of
        variance", *Applied Statistics*.
    """

    formula: str = static()

    def __post_init__(self) -> None:
        if not isinstance(self.formula, str):
            raise TypeError(f'formula must be text, such as "a + b", not {self.formula!r}.')
        expand(self.formula, ())

    @property
    def has_intercept(self) -> bool:
        return expand(self.formula, ()).has_intercept

    @property
    def absorbs(self) -> bool:
        return bool(expand(self.formula, ()).absorbed)

    @property
    def estimates_variances(self) -> bool:
        """Whether it has smooths or random effects."""
        terms = expand(self.formula, ())
        return bool(terms.random) or any(map(is_smooth, terms.products))

    @property
    def named(self) -> list[str]:
        return named_columns(self.formula)

    @property
    def derived_names(self) -> tuple[list[str], list[str]]:
        """Those of its comparisons and cuts, and of the columns that they are made of."""
        nodes = derived_columns(self.formula)
        return list(nodes), [name for node in nodes.values() for name in node.names()]

    def derived(self, reader: Reader) -> dict[str, Any]:
        """Its comparisons and cuts, which it then reads as columns."""
        return {name: derive(node, reader) for name, node in derived_columns(self.formula).items()}

    def crossed(self, schema: Schema) -> Iterator[tuple[tuple[str, ...], bool]]:
        """The columns that are factors in each term, and whether the term is after a bar."""
        coding = Coding.of(self.formula, schema)
        for products, is_absorbed in (coding.terms.products, False), (_groups(coding.terms), True):
            for product in products:
                factors = (v for v in product if is_absorbed or coding.n_levels(v) is not None)
                yield tuple(variable.expression.value for variable in factors), is_absorbed

    def fixed_factors(self, schema: Schema) -> set[str]:
        """The columns that are factors anywhere but after a bar."""
        coding = Coding.of(self.formula, schema)
        variables = _variables(_products(coding.terms))
        return {v.expression.value for v in variables if coding.n_levels(v) is not None}

    def requests(self, columns: Sequence[str]) -> list[Request]:
        """What it reads of a frame that has these columns, in their order."""
        for name in self.named:
            if name not in columns:
                _refuse_name(name, columns)
        terms = expand(self.formula, tuple(columns))
        columns = [*columns, *derived_columns(self.formula)]
        variables = _variables((*_products(terms), terms.offsets))
        found = [request for variable in variables for request in _requests(variable)]
        found += [_requests(v)[0]._replace(kind="levels") for v in _variables(_groups(terms))]
        if not (found or terms.has_intercept):
            raise ValueError(f"The formula {self.formula!r} uses no column of X.")
        return sorted(dict.fromkeys(found), key=lambda request: columns.index(request.name))

    def check_rows(self, table: Table, required: np.ndarray) -> None:
        """On the host: refuse a row on which some expression has no value."""
        columns = {
            source.name: Number(np.asarray(column, float), 0.0)
            for source, column in zip(table.schema, table.columns(), strict=True)
            if source.levels is None
        }
        for variable in self._computed(Coding.of(self.formula, table.schema)):
            with np.errstate(all="ignore"):
                values = evaluate(variable.expression, columns, np).whole
            largest = np.finfo(jax.dtypes.canonicalize_dtype(np.result_type(table.dtype, "f"))).max
            names = dict.fromkeys(variable.expression.names())
            has_gap = np.any([np.isnan(columns[name].values) for name in names], axis=0)
            if (bad := required & ~has_gap & ~(np.abs(values) <= largest)).any():
                row = int(bad.argmax())
                given = " and ".join(f"{name} is {columns[name].values[row]:g}" for name in names)
                raise ValueError(
                    f"{variable.expression} is not finite in row {row}, where {given}. Change the "
                    "formula or the value, or drop the row."
                )

    def without_undefined(self, X: CodedColumns, weight: Array) -> CodedColumns:
        """With a live row in place of each deleted one on which an expression has no value."""
        computed = self._computed(self._coding(X))
        if not computed:
            return X
        numbers = _numbers(X)
        finite = [jnp.isfinite(_column(v.expression, numbers, X).values[:, 0]) for v in computed]
        return X.replacing((weight == 0) & ~jnp.stack(finite).all(axis=0), weight)

    def learn(
        self, X: Any, weights: Array, key: Array | None, counts: Any = None
    ) -> dict[str, Any]:
        """`counts` says how many observations each row is, if its weight does not."""
        coding = self._coding(X)
        self._check_size(coding, X)
        numbers = _numbers(X)

        def basis(variable: Variable) -> Any:
            column = _column(variable.expression, numbers, X)
            if variable.kind in SMOOTHS:
                own = weights if counts is None else counts
                return smooth_basis(column, own, variable.option + 1)  # type: ignore[operator]
            found = _BASES[variable.kind](variable.option).learn(column, weights, None)
            return at_knots(found, variable.knots) if variable.knots else found

        variables = _variables(_products(coding.terms))
        learned = {v.label: basis(v) for v in variables if v.kind in (*_BASES, *SMOOTHS)}
        for name, own in by_grouping(coding).items():
            slopes = [(each, _features(each, learned, X).written_out()) for each in own]
            learned[f"| {name}"] = typical_slopes(slopes, weights)
        return learned

    def apply(self, learned: dict[str, Any], X: Any) -> CodedColumns:
        coding = self._coding(X)
        self._check_size(coding, X)
        return _features(coding, learned, X)

    def latent(self, learned: dict[str, Any], X: Any) -> Latent:
        coding = self._coding(X)
        return Latent(smooths_of(coding, learned), self.groupings(learned, X))

    def groupings(self, learned: dict[str, Any], X: Any) -> dict[str, Grouping]:
        """Those of its random effects, by name."""
        coding = self._coding(X)
        factors = self._after_bars(coding, [each.group for each in coding.terms.random], X)
        return {
            name: grouping_of(
                factors[name],
                [(each, _features(each, learned, X).written_out()) for each in own],
                learned[f"| {name}"],
            )
            for name, own in by_grouping(coding).items()
        }

    def to_user(self, learned: dict[str, Any], X: Any) -> dict[str, Array]:
        """For each grouping, the matrix that takes its effects to those of uncentred slopes."""
        own = by_grouping(self._coding(X)).items()
        return {name: uncentring(codings, learned[f"| {name}"]) for name, codings in own}

    def effect_names(self, schema: Schema) -> dict[str, tuple[tuple[str, ...], ...]]:
        """For each grouping, the names of each term's random effects."""
        return {
            name: tuple(("intercept",) * c.terms.has_intercept + _names(c, schema) for c in own)
            for name, own in by_grouping(Coding.of(self.formula, schema)).items()
        }

    def group_levels(self, schema: Schema) -> dict[str, tuple[str, ...]]:
        levels = _seen_levels(schema)
        groups = (each.group for each in Coding.of(self.formula, schema).terms.random)
        return {label_of(group): levels[_source(group)] for group in groups}

    def smooth_names(self, schema: Schema) -> tuple[str, ...]:
        """One for each curve, as `s(age):sex[female]`."""
        levels = _seen_levels(schema)
        return tuple(
            smooth.label + suffix
            for smooth, *by in filter(is_smooth, Coding.of(self.formula, schema).terms.products)
            for suffix in [f":{v.label}[{level}]" for v in by for level in levels[_source((v,))]]
            or [""]
        )

    def offset(self, X: Any) -> Array | None:
        """The sum of its `offset` terms, if it has any."""
        offsets = self._coding(X).terms.offsets
        columns = [_column(variable.expression, _numbers(X), X).dense() for variable in offsets]
        return jnp.hstack(columns).sum(axis=1) if columns else None

    def absorbed(self, X: Any) -> dict[str, Factor]:
        """Each factor after the bar, with a column for every level."""
        coding = self._coding(X)
        return self._after_bars(coding, coding.terms.absorbed, X)

    def _after_bars(self, coding: Coding, products: Sequence[Product], X: Any) -> dict[str, Factor]:
        factors = {}
        for product in products:
            sides = [coding.every_level(variable) for variable in product]
            if coding.codings.get(cells := _source(product)) == "cells":
                sides = [coding.every_level(Variable(cells, "C", Node("name", cells)))]
            width = math.prod(side.width for side in sides)
            work = f"{label_of(product)} would have {{}} levels"
            check_memory(work, (width,), X.dtype, "absorb its sides apart", copies=_VECTORS)
            factors[label_of(product)] = grouping_factor(sides, X)
        return factors

    def feature_names(self, schema: Schema) -> tuple[str, ...]:
        return _names(Coding.of(self.formula, schema), schema)

    def feature_terms(self, schema: Schema) -> tuple[Term, ...]:
        def term(sides: list[Side]) -> Term:
            product = tuple(side.variable for side in sides)
            sources = dict.fromkeys(name for v in product for name in v.expression.names())
            name, parts = label_of(product), tuple(v.label for v in product)
            return Term(
                name, term_width(sides), tuple(sources), parts, is_smooth=is_smooth(product)
            )

        return tuple(map(term, Coding.of(self.formula, schema).sides()))

    def names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        """A fit has named its inputs by `feature_names` already."""
        return inputs

    def terms(self, inputs: tuple[Term, ...]) -> tuple[Term, ...]:
        return inputs

    def padded_width(self, n_rows: int, n_columns: int) -> int:
        """Only a guess at the work on each row, since its columns are never padded."""
        return _FEATURES_PER_COLUMN * n_columns

    def width(self, X: Any) -> int:
        return sum(map(term_width, self._coding(X).sides()))

    def _coding(self, X: Any) -> Coding:
        sources = getattr(X, "sources", None)
        if sources is None:
            raise TypeError("A Formula names the columns of a data frame, and must come first.")
        read = {name for name, *_ in sources}
        coding = Coding.of_counts(self.formula, sources)
        for variable in _variables(
            (*_products(coding.terms), *_groups(coding.terms), coding.terms.offsets)
        ):
            if absent := [name for name in variable.expression.names() if name not in read]:
                raise ValueError(
                    f"{self.formula!r} needs the column {absent[0]!r}. Formulas that are compared "
                    "share one reading of X, so put first one that uses every column."
                )
        return coding

    def _computed(self, coding: Coding) -> list[Variable]:
        return [
            v
            for v in _variables((*_products(coding.terms), coding.terms.offsets))
            if v.expression.kind != "name"
        ]

    def _check_size(self, coding: Coding, X: CodedColumns) -> None:
        n_arrays = 0
        n_factors = 0
        for sides in coding.sides():
            count = math.prod(side.width for side in sides if side.first_level is None)
            n_arrays += count
            n_factors += count if any(side.first_level is not None for side in sides) else 0
        remedy = "use fewer interactions, levels or degrees of freedom"
        self.check_memory(X, n_arrays, remedy)
        work = "The formula would make {} features"
        check_memory(work, (self.width(X),), X.dtype, remedy, copies=_VECTORS)
        if n_factors > _MAX_FACTORS:
            raise ValueError(
                f"The formula has {n_factors:,} factors or columns that multiply one, and the "
                f"limit is {_MAX_FACTORS:,}; {remedy}."
            )


def _features(coding: Coding, learned: dict[str, Any], X: CodedColumns) -> CodedColumns:
    numbers = _numbers(X)
    dense = {}
    for variable in _variables(coding.terms.products):
        if coding.n_levels(variable) is None:
            columns = _column(variable.expression, numbers, X)
            if variable.kind in SMOOTHS:
                columns = learned[variable.label].features(columns)
            elif variable.kind in _BASES:
                columns = _BASES[variable.kind](variable.option).apply(
                    learned[variable.label], columns
                )
            dense[variable] = columns
    blocks = [block for sides in coding.sides() for block in term_blocks(sides, dense, X)]
    return CodedColumns.beside(blocks, X.shape[0], X.dtype)


def _names(coding: Coding, schema: Schema) -> tuple[str, ...]:
    levels = {source.name: source.levels for source in schema if source.levels is not None}

    def names(side: Side) -> list[str]:
        variable = side.variable
        if side.first_level is not None:
            parts = levels[variable.expression.value][side.first_level :]
        elif variable.kind in (*_BASES, *SMOOTHS):
            parts = tuple(str(k + 1) for k in range(side.width))
        else:
            return [variable.label]
        return [f"{variable.label}[{part}]" for part in parts]

    return tuple(
        ":".join(parts[place] for place in range(len(sides)))
        for sides in coding.sides()
        for parts in [*combinations(sides, list(map(names, sides)))][sides[0].n_aliased :]
    )


def _seen_levels(schema: Schema) -> dict[str, tuple[str, ...]]:
    return {s.name: s.levels[s.first_code :] for s in schema if s.levels is not None}


def _products(terms: Terms) -> tuple[Product, ...]:
    """The fixed terms, and the random ones."""
    return *terms.products, *(product for each in terms.random for product in each.terms.products)


def _groups(terms: Terms) -> tuple[Product, ...]:
    return *terms.absorbed, *(each.group for each in terms.random)


def _source(product: Product) -> str:
    return ":".join(variable.expression.value for variable in product)


def _numbers(X: CodedColumns) -> dict[str, Number]:
    names = [name for name, count, _ in X.sources or () if count is None]
    numbers = X.numbers()
    return {name: Number(numbers.values[:, j], numbers.origin[j]) for j, name in enumerate(names)}


def _column(expression: Node, numbers: dict[str, Number], X: CodedColumns) -> Columns:
    values, origin = evaluate(expression, numbers, jnp)
    values = jnp.zeros(X.shape[0], X.dtype) if values is None else values.astype(X.dtype)
    return Columns(values[:, None], jnp.full(1, origin, X.dtype))


def _variables(products: Sequence[Product]) -> list[Variable]:
    return list(dict.fromkeys(variable for product in products for variable in product))


def _requests(variable: Variable) -> list[Request]:
    if variable.kind == "C":
        return [Request(variable.expression.value, "levels", variable.option)]  # type: ignore[arg-type]
    kind = "either" if variable.kind == "column" else "numbers"
    return [Request(name, kind) for name in variable.expression.names()]


def _refuse_name(name: str, columns: Sequence[str]) -> None:
    spellings = {column.casefold(): column for column in columns}
    nearest = difflib.get_close_matches(name.casefold(), spellings, n=1, cutoff=0)
    advice = f" The nearest is {spellings[nearest[0]]!r}." if nearest else ""
    raise ValueError(f"The formula names {name!r}, and X has no such column.{advice}")

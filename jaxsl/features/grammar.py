"""The terms that a formula stands for. The notation is Wilkinson and Rogers', as R has it."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxsl.features.syntax import BARS, MAX_SIZE, OPTIONS, SMOOTHS, Node, parse, require_arithmetic

MAX_TERMS = 10_000
# The knots of a smooth, as in mgcv.
_USUAL_KNOTS = 10


class Variable(NamedTuple):
    """One side of an interaction.

    Attributes:
        kind: "column" as it comes, "C", "poly", "spline", a kind of smooth, or "number" for any
            other expression.
        option: a count of features, or a reference level.
    """

    label: str
    kind: str
    expression: Node
    option: int | str | None = None
    knots: tuple[float, ...] = ()


Product = tuple[Variable, ...]


class Random(NamedTuple):
    """Effects that vary between the levels of `group`, and may be correlated."""

    group: Product
    terms: "Terms"


class Terms(NamedTuple):
    """Main effects come first, and within a product the variables are in the formula's order."""

    products: tuple[Product, ...]
    absorbed: tuple[Product, ...]
    has_intercept: bool
    offsets: Product
    random: tuple[Random, ...] = ()


def named_columns(text: str) -> list[str]:
    return [name for side in parse(text) if side for name in side.names()]


@functools.lru_cache(256)
def expand(text: str, columns: tuple[str, ...]) -> Terms:
    """The terms, with `.` standing for those of the `columns` that nothing else accounts for."""
    visible, hidden = parse(text)
    taken = {*_transformed_columns(visible), *(hidden.names() if hidden else ())}
    taken |= derived_columns(text).keys()
    expansion = _Expansion(tuple(name for name in columns if name not in taken))
    visible, offsets = _without_offsets(_lifted(visible))
    hidden = hidden and _lifted(hidden)
    visible, bars = _without_bars(visible)
    products = expansion.sorted(expansion.of(visible))
    absorbed = expansion.sorted(expansion.of(hidden)) if hidden else ()
    random = tuple(dict.fromkeys(each for bar in bars for each in _random(bar)))
    for product in (*absorbed, *(each.group for each in random)):
        for variable in product:
            if variable.kind not in ("column", "C"):
                role = "be absorbed" if product in absorbed else "group random effects"
                raise ValueError(f"Only factors can {role}, and {variable.label} is not one.")
    products = tuple(map(_smooth_first, products))
    if absorbed and (random or any(map(is_smooth, products))):
        raise ValueError(
            "Absorbed factors do not go with smooths or random effects. Put them before the bar, "
            "or make them random too, as in (1 | firm)."
        )
    return Terms(products, absorbed, expansion.has_intercept or bool(absorbed), offsets, random)


def label_of(product: Product) -> str:
    return ":".join(variable.label for variable in product)


def is_smooth(product: Product) -> bool:
    return any(variable.kind in SMOOTHS for variable in product)


def _smooth_first(product: Product) -> Product:
    if not is_smooth(product):
        return product
    smooth, *others = sorted(product, key=lambda variable: variable.kind not in SMOOTHS)
    if others[1:] or any(variable.kind not in ("column", "C") for variable in others):
        raise ValueError(f"{smooth.label} can vary by one factor alone, as in s(age, by=sex).")
    return smooth, *others


def _without_bars(node: Node) -> tuple[Node, list[Node]]:
    def is_bar(part: Node) -> bool:
        return part.kind == "(" and part.operands[0].kind in BARS

    bars = [part.operands[0] for part in node.operands if is_bar(part)]
    return node._replace(operands=tuple(p for p in node.operands if not is_bar(p))), bars


def _random(bar: Node) -> Iterator[Random]:
    """`(1 + x || g)` is `(1 | g) + (0 + x | g)`, and `(1 | a/b)` is `(1 | a) + (1 | a:b)`."""
    left, right = _Expansion(()), _Expansion(())
    products = left.sorted(left.of(bar.operands[0]))
    groups = right.sorted(right.of(bar.operands[1]))
    if not (groups and (products or left.has_intercept)) or any(map(is_smooth, products)):
        raise ValueError(f"({bar}) needs plain terms and then a factor, as in (1 + x | group).")
    parts = [(products, left.has_intercept)]
    if bar.kind == "||":
        parts = [((), True)] * left.has_intercept + [((each,), False) for each in products]
    for group, (own, has_intercept) in itertools.product(groups, parts):
        yield Random(group, Terms(own, (), has_intercept, ()))


@functools.lru_cache(256)
def derived_columns(text: str) -> dict[str, Node]:
    """The comparisons and cuts by their names, under which the terms take them for columns."""

    def found(node: Node) -> Iterator[Node]:
        if _is_derived(node):
            require_arithmetic(node if node.kind == "compare" else node.operands[0])
            if not any(node.names()):
                raise ValueError(f"{node} uses no column.")
            yield node
        else:
            yield from (each for operand in node.operands for each in found(operand))

    return {str(node): node for side in parse(text) if side for node in found(side)}


def _is_derived(node: Node) -> bool:
    return node.kind == "compare" or (node.kind, node.value) == ("call", "cut")


def _lifted(node: Node) -> Node:
    if _is_derived(node):
        return Node("name", str(node))
    return node._replace(operands=tuple(map(_lifted, node.operands)))


def _without_offsets(node: Node) -> tuple[Node, Product]:
    parts = node.operands if node.kind == "+" else (node,)
    offsets = [part for part in parts if (part.kind, part.value) == ("call", "offset")]
    for offset in offsets:
        require_arithmetic(offset.operands[0])
    rest = Node("+", operands=tuple(part for part in parts if part not in offsets))
    return rest, tuple(Variable(str(each), "number", each.operands[0]) for each in offsets)


def _transformed_columns(node: Node) -> Iterator[str]:
    """`I(x^2)` is usually meant beside x, and `log(x)` or `C(x)` in its place."""
    if node.kind in BARS:
        yield from node.operands[1].names()
    elif node.kind != "call":
        for operand in node.operands:
            yield from _transformed_columns(operand)
    elif node.value != "I":
        yield from (node.operands[0] if node.value in SMOOTHS else node).names()


# Ordered sets of terms, each of which is a set of variables.
_Sum = dict[frozenset[Variable], None]


class _Expansion:
    def __init__(self, others: tuple[str, ...]) -> None:
        self.has_intercept = True
        self._others = others
        self._order: dict[Variable, int] = {}

    def sorted(self, terms: _Sum) -> tuple[Product, ...]:
        products = (tuple(sorted(term, key=self._order.__getitem__)) for term in terms)
        return tuple(
            sorted(products, key=lambda product: 1 if is_smooth(product) else len(product))
        )

    def of(self, node: Node) -> _Sum:
        if node.kind == "(":
            return self.of(node.operands[0])
        if node.kind in ("+", "-", "number"):
            return self._added(node.operands if node.kind == "+" else (node,))
        if node.kind == ":":
            cross = functools.partial(_crossed, keeps_parts=False)
            return functools.reduce(cross, map(self._side, node.operands))
        if node.kind in ("*", "/"):
            return self._crossed_and_nested(node)
        if node.kind == "^":
            base = self._side(node.operands[0])
            order = min(len(base), _whole_number(node.operands[1], f"The power in {node}"))
            if len(base) == 1 and not _has_dot(node):
                raise ValueError(f"{node} would be the column itself; write I({node}).")
            return functools.reduce(_crossed, [base] * max(1, order))
        if node.kind in BARS:
            raise ValueError(f"({node}) must be added to the other terms, as in x + ({node}).")
        if node.kind == "call" and node.operands[-1].kind == "by":
            smooth = node._replace(operands=node.operands[:-1])
            return self.of(Node(":", operands=(smooth, *node.operands[-1].operands)))
        if node.kind == "text":
            raise ValueError(f"{node} is not a term. Arithmetic goes in I(), and a name in ``.")
        nodes = [Node("name", name) for name in self._others] if node.kind == "." else [node]
        variables = list(map(_variable, nodes))
        for variable in variables:
            self._order.setdefault(variable, len(self._order))
        return dict.fromkeys(frozenset([variable]) for variable in variables)

    def _crossed_and_nested(self, node: Node) -> _Sum:
        """From left to right, as in R. `a / b` is `a + a:b`, with all of `a` in the product."""
        terms: _Sum = {}
        for run in node.operands if node.kind == "*" else (node,):
            first, *inner = run.operands if run.kind == "/" else (run,)
            terms = _crossed(terms, self._side(first))
            for part in inner:
                outer = {frozenset[Variable]().union(*terms): None}
                terms |= _crossed(outer, self._side(part), keeps_parts=False)
        return terms

    def _side(self, node: Node) -> _Sum:
        if node.kind == "number":
            raise ValueError(f"A term cannot be multiplied by {node}. Arithmetic goes in I().")
        return self.of(node)

    def _added(self, parts: tuple[Node, ...]) -> _Sum:
        terms: _Sum = {}
        for part in parts:
            is_removed = part.kind == "-"
            part = part.operands[0] if is_removed else part
            if part.kind == "number":
                if part.value not in ("0", "1"):
                    raise ValueError(f"{part} is not a term; only 1 and 0, for the intercept, are.")
                self.has_intercept = (part.value == "1") != is_removed
            elif is_removed:
                for term in self.of(part):
                    terms.pop(term, None)
            else:
                terms |= self.of(part)
                _require_few(len(terms))
        return terms


def _has_dot(node: Node) -> bool:
    return node.kind == "." or any(map(_has_dot, node.operands))


def _crossed(left: _Sum, right: _Sum, keeps_parts: bool = True) -> _Sum:
    _require_few(len(left) * len(right) // 32)  # Each term of a power comes up several times.
    products = dict.fromkeys(a | b for a in left for b in right)
    terms = left | right | products if keeps_parts else products
    _require_few(len(terms))
    return terms


def _require_few(count: int) -> None:
    if count > MAX_TERMS:
        raise ValueError(f"The formula expands to more than the limit of {MAX_TERMS:,} terms.")


def _variable(node: Node) -> Variable:
    if node.kind == "name":
        return Variable(node.value, "column", node)
    if node.value == "offset":
        raise ValueError(f"{node} must be added to the other terms, as in x + {node}.")
    inner, *options = node.operands
    if node.value == "C":
        if inner.kind != "name":
            raise ValueError(f"C takes a column's name, not {inner}.")
        level = str(options[0]) if options else None
        level = level[1:-1] if level and options[0].kind == "text" else level
        return Variable(f"C({inner})", "C", inner, level)
    if node.value in SMOOTHS:
        require_arithmetic(inner)
        n_knots = _whole_number(options[0], f"The k of {node}") if options else _USUAL_KNOTS
        if n_knots < 3:
            raise ValueError(f"{node} needs at least 3 knots.")
        return Variable(str(node), node.value, inner, n_knots - 1)
    if node.value not in OPTIONS:
        require_arithmetic(node)
        return Variable(str(node), "number", node)
    require_arithmetic(inner)
    if options and options[0].kind == "numbers":
        knots = options[0].numbers()
        return Variable(str(node), node.value, inner, len(knots) + 1, knots)
    option = OPTIONS[node.value][0]
    if not options:
        raise ValueError(f"{node} needs its {option}, as in {node.value}({inner}, 3).")
    size = _whole_number(options[0], f"The {option} of {node}")
    return Variable(str(node), node.value, inner, size)


def _whole_number(node: Node, subject: str) -> int:
    if node.kind != "number" or not node.value.isdigit() or not 1 <= float(node.value) <= MAX_SIZE:
        raise ValueError(f"{subject} must be a whole number from 1 to {MAX_SIZE}.")
    return int(node.value)

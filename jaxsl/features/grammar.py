"""Reading a formula's text as terms. Nothing in it is run: it can only name what is listed here.

The notation is Wilkinson and Rogers', as R has it.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

MAX_TERMS = 10_000
MAX_LENGTH = 100_000
MAX_DEPTH = 50
# The most columns of one `poly` or `spline`.
MAX_SIZE = 200
FUNCTIONS = ("log", "sqrt", "exp")

_CALLS = (*FUNCTIONS, "I", "C", "poly", "spline")
# The one option of each call that has one, as it may be spelled.
_OPTIONS = {"C": ("ref", "reference"), "poly": ("degree",), "spline": ("df",)}
_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|(?P<name>[^\W\d][\w.]*)"""
    r"""|`(?P<quoted>[^`]*)`|(?P<text>"[^"]*"|'[^']*')|(?P<sign>\*\*|[-+*/:^|(),=.~]))"""
)


class Node(NamedTuple):
    """A "name", "number" or "text" with its `value`, or an operator or a call on `operands`."""

    kind: str
    value: str = ""
    operands: tuple["Node", ...] = ()

    def __str__(self) -> str:
        parts = [str(operand) for operand in self.operands]
        if self.kind == "call":
            return f"{self.value}({', '.join(parts)})"
        if self.kind == "(":
            return f"({parts[0]})"
        if self.kind == "+":
            signed = (f"- {part[1:]}" if part[0] == "-" else f"+ {part}" for part in parts[1:])
            return " ".join([parts[0], *signed])
        if self.kind == "-":
            return f"-{parts[0]}"
        return (self.kind if self.kind in "^:" else f" {self.kind} ").join(parts) or self.value

    def names(self) -> Iterator[str]:
        if self.kind == "name":
            yield self.value
        for operand in self.operands:
            yield from operand.names()


class Variable(NamedTuple):
    """One side of an interaction.

    Attributes:
        kind: "column" as it comes, "C", "poly", "spline", or "number" for any other expression.
        option: a degree, degrees of freedom, or a reference level.
    """

    label: str
    kind: str
    expression: Node
    option: int | str | None = None


Product = tuple[Variable, ...]


class Terms(NamedTuple):
    """Main effects come first, and within a product the variables are in the formula's order."""

    products: tuple[Product, ...]
    absorbed: tuple[Product, ...]
    has_intercept: bool


@functools.lru_cache(256)
def parse(text: str) -> tuple[Node, Node | None]:
    """What stands before any `|`, and what stands after it."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"A formula may have {MAX_LENGTH:,} characters, not {len(text):,}.")
    return _Parser(text).whole()


def named_columns(text: str) -> list[str]:
    return [name for side in parse(text) if side for name in side.names()]


@functools.lru_cache(256)
def expand(text: str, columns: tuple[str, ...]) -> Terms:
    """The terms, with `.` standing for those of the `columns` that nothing else accounts for."""
    visible, hidden = parse(text)
    taken = {*_transformed_columns(visible), *(hidden.names() if hidden else ())}
    expansion = _Expansion(tuple(name for name in columns if name not in taken))
    products = expansion.sorted(expansion.of(visible))
    absorbed = expansion.sorted(expansion.of(hidden)) if hidden else ()
    for variable in (variable for product in absorbed for variable in product):
        if variable.kind not in ("column", "C"):
            raise ValueError(f"Only factors can be absorbed, and {variable.label} is not one.")
    return Terms(products, absorbed, expansion.has_intercept or bool(absorbed))


def _transformed_columns(node: Node) -> Iterator[str]:
    """`I(x^2)` is usually meant beside x, and `log(x)` or `C(x)` in its place."""
    if node.kind != "call":
        for operand in node.operands:
            yield from _transformed_columns(operand)
    elif node.value != "I":
        yield from node.names()


class _Parser:
    """Recursive descent, from the loosest operator to the tightest: `| + - * / : ^`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._depth = 0

    def whole(self) -> tuple[Node, Node | None]:
        self._accept("~")
        visible = self._sum()
        hidden = self._sum() if self._accept("|") else None
        if self._accept("~"):
            raise ValueError(
                f"The response is an argument of fit, so leave out {f'{visible} ~'!r}: write "
                'fit(Pipeline([Formula("x + z")], model), frame, frame["y"]).'
            )
        if self._text[self._position :].strip():
            self._refuse("an operator, such as +")
        return visible, hidden

    def _sum(self) -> Node:
        parts = [self._chain("*", "/", ":")]
        while sign := self._accept("+", "-"):
            part = self._chain("*", "/", ":")
            parts.append(Node("-", operands=(part,)) if sign == "-" else part)
        return Node("+", operands=tuple(parts)) if parts[1:] else parts[0]

    def _chain(self, *signs: str) -> Node:
        """Operands joined by the first sign, each of which is joined by the later ones."""
        if not signs:
            return self._power()
        parts = [self._chain(*signs[1:])]
        while self._accept(signs[0]):
            parts.append(self._chain(*signs[1:]))
        return Node(signs[0], operands=tuple(parts)) if parts[1:] else parts[0]

    def _power(self) -> Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(f"A formula may nest {MAX_DEPTH} deep, and this one goes deeper.")
        if self._accept("-"):
            node = Node("-", operands=(self._power(),))
        else:
            node = self._atom()
            if self._accept("^", "**"):
                node = Node("^", operands=(node, self._power()))
        self._depth -= 1
        return node

    def _atom(self) -> Node:
        if self._accept("("):
            return Node("(", operands=(self._closed(self._sum()),))
        if self._accept("."):
            return Node(".", ".")
        token = _TOKEN.match(self._text, self._position)
        if token is None or token["sign"]:
            self._refuse("a column's name")
        self._position = token.end()
        kind = str(token.lastgroup)
        if kind == "name" and self._accept("("):
            return self._closed(self._call(token["name"]))
        return Node("name" if kind == "quoted" else kind, token[kind])

    def _call(self, name: str) -> Node:
        if name not in _CALLS:
            raise ValueError(f"A formula has no function {name!r}; it has {', '.join(_CALLS)}.")
        operands = [self._sum()]
        if name in _OPTIONS and self._accept(","):
            operands.append(self._sum())
            if operands[1].value in _OPTIONS[name] and self._accept("="):
                operands[1] = self._sum()
            if name == "C" and operands[1].kind == "name":  # Such as True, which is no column.
                level = operands[1].value
                operands[1] = Node(
                    "text", repr({"TRUE": "True", "FALSE": "False"}.get(level, level))
                )
        return Node("call", name, tuple(operands))

    def _closed(self, node: Node) -> Node:
        return node if self._accept(")") else self._refuse("a closing bracket")

    def _accept(self, *signs: str) -> str | None:
        token = _TOKEN.match(self._text, self._position)
        if token is None or token["sign"] not in signs:
            return None
        self._position = token.end()
        return token["sign"]

    def _refuse(self, wanted: str) -> NoReturn:
        rest = self._text[self._position :].strip()
        if rest[:1] in ("<", ">", "=", "!"):
            raise ValueError(
                f"A formula has no comparisons, and this one has {rest[:30]!r}. Make the "
                "comparison a column of the frame."
            )
        place = f"where it has {rest[:30]!r}" if rest else "at its end"
        raise ValueError(
            f"The formula needs {wanted} {place}. A name with spaces or signs goes in back quotes, "
            "as in `net income`."
        )


# Ordered sets of terms, each of which is a set of variables.
_Sum = dict[frozenset[Variable], None]


class _Expansion:
    def __init__(self, others: tuple[str, ...]) -> None:
        self.has_intercept = True
        self._others = others
        self._order: dict[Variable, int] = {}

    def sorted(self, terms: _Sum) -> tuple[Product, ...]:
        products = (tuple(sorted(term, key=self._order.__getitem__)) for term in terms)
        return tuple(sorted(products, key=len))

    def of(self, node: Node) -> _Sum:
        if node.kind == "(":
            return self.of(node.operands[0])
        if node.kind in ("+", "-", "number"):
            return self._added(node.operands if node.kind == "+" else (node,))
        if node.kind in ("*", ":"):
            cross = functools.partial(_crossed, keeps_parts=node.kind == "*")
            return functools.reduce(cross, map(self._side, node.operands))
        if node.kind == "^":
            base = self._side(node.operands[0])
            order = min(len(base), _whole_number(node.operands[1], f"The power in {node}"))
            if len(base) == 1 and not _has_dot(node):
                raise ValueError(f"{node} would be the column itself; write I({node}).")
            return functools.reduce(_crossed, [base] * max(1, order))
        if node.kind in ("/", "text"):
            raise ValueError(f"{node} is not a term. Arithmetic goes in I(), and a name in ``.")
        nodes = [Node("name", name) for name in self._others] if node.kind == "." else [node]
        variables = list(map(_variable, nodes))
        for variable in variables:
            self._order.setdefault(variable, len(self._order))
        return dict.fromkeys(frozenset([variable]) for variable in variables)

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
    inner, *options = node.operands
    if node.value == "C":
        if inner.kind != "name":
            raise ValueError(f"C takes a column's name, not {inner}.")
        level = str(options[0]) if options else None
        level = level[1:-1] if level and options[0].kind == "text" else level
        return Variable(f"C({inner})", "C", inner, level)
    _require_arithmetic(inner)
    if node.value not in _OPTIONS:
        return Variable(str(node), "number", node)
    option = _OPTIONS[node.value][0]
    if not options:
        raise ValueError(f"{node} needs its {option}, as in {node.value}({inner}, 3).")
    size = _whole_number(options[0], f"The {option} of {node}")
    return Variable(str(node), node.value, inner, size)


def _whole_number(node: Node, subject: str) -> int:
    if node.kind != "number" or not node.value.isdigit() or not 1 <= float(node.value) <= MAX_SIZE:
        raise ValueError(f"{subject} must be a whole number from 1 to {MAX_SIZE}.")
    return int(node.value)


def _require_arithmetic(node: Node) -> None:
    if node.kind in (":", ".", "text") or (node.kind == "call" and node.value in _OPTIONS):
        raise ValueError(f"{node} cannot stand inside a function, which takes one number a row.")
    for operand in node.operands:
        _require_arithmetic(operand)

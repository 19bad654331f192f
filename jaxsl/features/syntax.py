"""Parsing a formula's text. Nothing in it is run: it can only name what is listed here."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

MAX_LENGTH = 100_000
MAX_DEPTH = 50
# The most columns of one `poly`, `spline` or `cut`.
MAX_SIZE = 200
FUNCTIONS = ("log", "log1p", "sqrt", "exp", "abs")
EXTREMES = ("pmin", "pmax")
# The one option of each call that has one, as it may be spelled.
OPTIONS = {"C": ("ref", "reference"), "poly": ("degree",), "spline": ("df",)}

# Each kind of smooth, and the sign of its slope.
SMOOTHS = {"s": 0, "increasing": 1, "decreasing": -1}
BARS = ("|", "||")

_CALLS = (*FUNCTIONS, *EXTREMES, "I", "C", "poly", "spline", *SMOOTHS, "cut", "offset")
_OUR_NAMES = {
    "factor": "C(x)",
    "as.factor": "C(x)",
    "relevel": "C(x, ref=level)",
    "ns": "spline(x, df)",
}
_COMPARISONS = ("<=", ">=", "==", "!=", "<", ">")
_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|(?P<name>[^\W\d][\w.]*)"""
    r"""|`(?P<quoted>[^`]*)`|(?P<text>"[^"]*"|'[^']*')"""
    r"""|(?P<sign>\*\*|[<>=!]=|[-+*/:^|(),=.~<>\[\]]))"""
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
        if self.kind == "by":
            return f"by={parts[0]}"
        if self.kind == "(":
            return f"({parts[0]})"
        if self.kind == "compare":
            return f" {self.value} ".join(parts)
        if self.kind == "numbers":
            return f"{self.value}c({', '.join(parts)})"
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

    @property
    def has_text(self) -> bool:
        return self.kind == "text" or any(operand.has_text for operand in self.operands)

    def numbers(self) -> tuple[float, ...]:
        """Of a list, such as `c(1, 2)`."""
        return tuple(float(operand.value) for operand in self.operands)


@functools.lru_cache(256)
def parse(text: str) -> tuple[Node, Node | None]:
    """What stands before any `|`, and what stands after it."""
    return _Parser(text).whole()


def split_response(text: str) -> tuple[Node, str, str]:
    """What stands before the `~`, as an expression and as text, and the text after it."""
    return _Parser(text).response()


class _Parser:
    """Recursive descent, from the loosest operator to the tightest: `| + - * / : ^`."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"A formula may have {MAX_LENGTH:,} characters, not {len(text):,}.")
        self._text = text
        self._position = 0
        self._depth = 0

    def whole(self) -> tuple[Node, Node | None]:
        self._accept("~")
        visible = self._sum()
        hidden = self._sum() if self._accept("|") else None
        if self._accept("~"):
            raise ValueError(
                f"A Formula is the right-hand side alone, so leave out {f'{visible} ~'!r}; or give "
                'the whole to fit, as in fit(model, frame, "y ~ x + z").'
            )
        if self._text[self._position :].strip():
            self._refuse("an operator, such as +")
        return visible, hidden

    def response(self) -> tuple[Node, str, str]:
        if self._accept("~"):
            raise ValueError('The formula needs a response before its ~, as in "y ~ x + z".')
        node = self._sum()
        text = self._text[: self._position].strip()
        if not self._accept("~"):
            self._refuse("a ~")
        if node.kind not in ("name", "call") or not any(node.names()):
            raise ValueError(
                f"The response must be a column or a function of columns, such as I({node})."
            )
        require_arithmetic(node)
        return node, text, self._text[self._position :].strip()

    def _comparison(self) -> Node:
        left = self._sum()
        sign = self._accept(*_COMPARISONS)
        return Node("compare", sign, (left, self._sum())) if sign else left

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
            inner = self._comparison()
            if self._accept("|"):
                bar = "||" if self._accept("|") else "|"
                inner = Node(bar, operands=(inner, self._sum()))
            return Node("(", operands=(self._closed(inner),))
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
        if name in _OUR_NAMES:
            raise ValueError(f"A formula has no function {name!r}; write {_OUR_NAMES[name]}.")
        if name not in _CALLS:
            raise ValueError(f"A formula has no function {name!r}; it has {', '.join(_CALLS)}.")
        operands = [self._comparison()]
        if name in EXTREMES:
            while self._accept(","):
                operands.append(self._comparison())
        elif name == "cut":
            operands += self._breaks()
        elif name in SMOOTHS:
            operands += self._smooth_options(name)
        elif name == "spline" and self._accept_words(",", "knots", "="):
            operands.append(self._numbers("knots=", least=1))
        elif name in OPTIONS and self._accept(","):
            operands.append(self._sum())
            if operands[1].value in OPTIONS[name] and self._accept("="):
                operands[1] = self._sum()
            if name == "C" and operands[1].kind == "name":  # Such as True, which is no column.
                level = operands[1].value
                operands[1] = Node(
                    "text", repr({"TRUE": "True", "FALSE": "False"}.get(level, level))
                )
        return Node("call", name, tuple(operands))

    def _smooth_options(self, name: str) -> list[Node]:
        """Any count of knots, and then any factor."""
        size, by = [], []
        while self._accept(","):
            if self._accept_words("by", "="):
                by = [Node("by", operands=(self._comparison(),))]
            elif self._accept_words("bs", "="):
                if self._atom().value[1:-1] != "cr":
                    raise ValueError(f'{name} has only bs="cr". For bs="re", write (1 | group).')
            else:
                self._accept_words("k", "=")
                size = [self._sum()]
                if size[0].kind != "number":
                    raise ValueError(
                        f"{name} takes one column, a count of knots and by=, as in {name}(age, 20, "
                        f"by=sex), and not {size[0]}."
                    )
        return size + by

    def _breaks(self) -> list[Node]:
        """With a second node if the intervals are closed on the left."""
        if not (self._accept_words(",", "breaks", "=") or self._accept(",")):
            self._refuse("cut's breaks, as in cut(age, c(0, 18, 65, Inf)),")
        breaks = self._numbers("", least=2)
        if not self._accept_words(",", "right", "="):
            return [breaks]
        flag = self._atom().value.upper()
        if flag not in ("TRUE", "FALSE"):
            raise ValueError("cut's right= must be TRUE or FALSE.")
        return [breaks] if flag == "TRUE" else [breaks, Node("flag", "right=FALSE")]

    def _numbers(self, keyword: str, least: int) -> Node:
        closing = "]" if self._accept("[") else ")" if self._accept_words("c", "(") else None
        entries: list[Node] = []
        while not entries or (closing and self._accept(",")):
            sign = self._accept("-") or ""
            entry = self._power()
            if entry.kind != "number" and (keyword or entry.value.lower() != "inf"):
                raise ValueError(f"Breaks and knots are written as numbers, which {entry} is not.")
            entries.append(Node("number", sign + entry.value))
        if closing and not self._accept(closing):
            self._refuse("a closing bracket")
        node = Node("numbers", keyword, tuple(entries))
        is_rising = all(a < b for a, b in itertools.pairwise(node.numbers()))
        if not (is_rising and least <= len(entries) < MAX_SIZE):
            raise ValueError(
                f"{node} must list {least} to {MAX_SIZE - 1} numbers in rising order, as "
                "c(0, 18, 65) does."
            )
        return node

    def _accept_words(self, *words: str) -> bool:
        """All of these tokens in turn, or none."""
        position = self._position
        for word in words:
            token = _TOKEN.match(self._text, position)
            if token is None or word not in (token["sign"], token["name"]):
                return False
            position = token.end()
        self._position = position
        return True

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
                f"The formula has {rest[:30]!r}. A comparison goes in I(), as in I(age >= 18), and "
                "equality is ==."
            )
        place = f"where it has {rest[:30]!r}" if rest else "at its end"
        raise ValueError(
            f"The formula needs {wanted} {place}. A name with spaces or signs goes in back quotes, "
            "as in `net income`."
        )


def require_arithmetic(node: Node) -> None:
    if node.kind == "compare" and node.has_text:
        if node.value not in ("==", "!=") or {s.kind for s in node.operands} != {"name", "text"}:
            raise ValueError(f"In {node}, text can only be == or != a column.")
        return
    is_term = node.kind == "call" and node.value in (*OPTIONS, *SMOOTHS, "cut", "offset")
    if is_term or node.kind in (":", ".", "text", *BARS):
        raise ValueError(f"{node} cannot stand inside a function, which takes one number a row.")
    for operand in node.operands:
        require_arithmetic(operand)

"""The immutable pytree that every model, loss, solver and result is."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple, Self, dataclass_transform

import jax
import numpy as np


class Domain(NamedTuple):
    """The values that a number may take, in words and as an elementwise test."""

    description: str
    contains: Callable[[Any], Any]


FINITE = Domain("finite", lambda value: abs(value) < np.inf)
POSITIVE = Domain("positive and finite", lambda value: (value > 0) & (value < np.inf))
FRACTION = Domain("between 0 and 1", lambda value: (value > 0) & (value < 1))
NON_NEGATIVE = Domain("finite and not negative", lambda value: (value >= 0) & (value < np.inf))
UNIT_INTERVAL = Domain("from 0 to 1", lambda value: (value >= 0) & (value <= 1))
AT_LEAST_ONE = Domain("at least 1", lambda value: value >= 1)
PROBABILITIES = Domain(
    "probabilities that sum to 1",
    lambda value: (value >= 0) & (abs(value.sum(axis=-1, keepdims=True) - 1) < 0.01),
)
INDICATORS = Domain("0 or 1", lambda value: (value == 0) | (value == 1))


class Axis(enum.Enum):
    ROWS = enum.auto()
    COLUMNS = enum.auto()


class Along(NamedTuple):
    """What an array's first axes are, which is all that padding needs to know of it.

    With no `axes`, it marks a container whose own fields say more.

    Attributes:
        fill: what is added. By default it is a copy of the last row, or a column of zeros.
        is_spread: whether one number may stand for all the columns.
        counts: the axis whose length is a part of this number.
        is_stack: whether the container has one more leading axis than its own fields say.
        columns_are_rows: whether the container has a column for each training row.
    """

    axes: tuple[Axis | None, ...] = ()
    fill: float | None = None
    is_spread: bool = False
    counts: Axis | None = None
    is_stack: bool = False
    columns_are_rows: bool = False


BY_ROW = Along((Axis.ROWS,))
BY_COLUMN = Along((Axis.COLUMNS,))


def along(*axes: Axis | None, default: Any = dataclasses.MISSING, **options: Any) -> Any:
    """Declare a field that is padded, by the attributes of `Along`."""
    return dataclasses.field(default=default, metadata={"along": Along(axes, **options)})


def static(*, default: Any = dataclasses.MISSING, advice: str = "") -> Any:
    """Declare a field that is structure: hashable, and a new value compiles anew.

    `advice` shows in JAX's message when two trees that must match do not.
    """
    return dataclasses.field(default=default, metadata={"static": True, "advice": advice})


def number(
    domain: Domain,
    *,
    default: Any = dataclasses.MISSING,
    max_ndim: int = 0,
    to_fit: Domain | None = None,
    or_function: bool = False,
    or_tree: bool = False,
    by_term: bool = False,
    along: Along | None = None,
) -> Any:
    """Declare a traceable hyperparameter, held to `domain` by every verb and `to_fit` by `fit`."""
    metadata = {
        "domain": domain,
        "max_ndim": max_ndim,
        "to_fit": to_fit,
        "or_function": or_function,
        "or_tree": or_tree,
        "by_term": by_term,
        "along": along,
    }
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(frozen_default=True, field_specifiers=(along, static, number))
class Pytree:
    """Subclasses are frozen dataclasses whose fields are leaves unless declared `static`."""

    def __init_subclass__(cls) -> None:
        generate_init = "__init__" not in vars(cls)
        dataclasses.dataclass(init=generate_init, frozen=True, eq=False, repr=False)(cls)
        _register(cls)

    def __post_init__(self) -> None:
        """Check and normalise the structure. Transforms never rerun this."""

    def replace(self, **fields: Any) -> Self:
        """Return a copy with the given fields changed."""
        known = [field.name for field in fields_of(self)]
        if unknown := sorted(fields.keys() - known):
            raise TypeError(f"{type(self).__name__} has no field {unknown[0]!r}; it has {known}.")
        changed = copy.copy(self)
        vars(changed).update(fields)
        changed.__post_init__()
        return changed

    def __repr__(self) -> str:
        shown = (field.name for field in fields_of(self) if field.repr and field.name[0] != "_")
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"


def fields_of(node: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(node)


def structure_of(tree: Any) -> Any:
    """Equal for trees that one compiled program can take."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(np.shape(leaf) for leaf in leaves)


def require_count(name: str, value: object, least: int) -> None:
    """Refuse a static size that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} is static and must be a Python int, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")


def require_instance(name: str, value: object, kind: type, wanted: str) -> None:
    """Refuse what is not a `kind`, which `wanted` puts in words."""
    if isinstance(value, type) and issubclass(value, kind):
        raise TypeError(f"{name} must be an instance: write {value.__name__}(), with brackets.")
    if not isinstance(value, kind):
        package = type(value).__module__.partition(".")[0]
        given = type(value).__name__
        if package != "builtins":
            given += f" from {package}"
        raise TypeError(f"{name} must be {wanted}, not {given}.")


def _register(cls: type) -> None:
    structure = tuple(field.name for field in fields_of(cls) if field.metadata.get("static"))
    children = tuple(field.name for field in fields_of(cls) if field.name not in structure)
    keys = tuple(jax.tree_util.GetAttrKey(name) for name in children)

    advice = "".join(field.metadata.get("advice", "") for field in fields_of(cls))
    extra = (f"<{advice}>",) if advice else ()
    is_users = not cls.__module__.startswith("jaxsl.")
    holds_anything = structure and (is_users or not {"options", "value"}.isdisjoint(structure))

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        fixed = tuple(getattr(node, name) for name in structure)
        fixed += (_snapshot(fixed),) if holds_anything else ()
        # As they are stored, past any descriptor. A field that is never set has its default.
        stored = vars(node)
        return [stored[n] if n in stored else getattr(cls, n) for n in children], fixed + extra

    def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        values, fixed = flatten(node)
        return list(zip(keys, values, strict=True)), fixed

    def unflatten(fixed: tuple[Any, ...], values: Iterable[Any]) -> Any:
        # JAX rebuilds trees around tracers and placeholders, which __init__ must not see.
        node: Any = object.__new__(cls)
        vars(node).update(
            zip(structure + children, (*fixed[: len(structure)], *values), strict=True)
        )
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


def _snapshot(value: Any, depth: int = 8) -> Any:
    """What `==` on the value itself would miss: a change in place, and 1 against True or 1.0."""
    parts: Any = ()
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, tuple | list | set):
        parts = value
    elif dataclasses.is_dataclass(value) or not callable(value):
        parts = {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})
        parts = parts.values()
    return tuple(_snapshot(part, depth - 1) for part in parts) if depth else ()

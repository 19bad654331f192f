"""The user's own functions and classes. A file holds a name for each, and the caller the thing."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from jaxsl.core.modules import is_module
from jaxsl.core.pytree import Pytree
from jaxsl.storage.archive import Unreadable


def name_of(thing: Any) -> str | None:
    """None for a lambda, a partial or anything else that has no name."""
    name = getattr(thing, "__name__", None)
    return name if isinstance(name, str) and name.isidentifier() else None


class Roll:
    """Gives each distinct thing a name: its own if that is free, and otherwise its place."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}
        self._things: dict[str, Any] = {}

    def enter(self, thing: Any, place: str, name: str | None = None) -> str:
        for known, other in self._things.items():
            if other is thing or (type(other) is type(thing) and (other == thing) is True):
                return known
        name = name or name_of(thing)
        name = place if name is None or name in self.places else name
        self.places[name] = place
        self._things[name] = thing
        return name


def match(places: Mapping[str, str], functions: Any) -> dict[str, Any]:
    """What the caller passed for each name that the file needs."""
    given = dict(functions) if isinstance(functions, Mapping) else _by_name(functions, places)
    if absent := [name for name in places if name not in given]:
        wanted = ", ".join(f"{name!r} (at {places[name]})" for name in absent)
        template = ", ".join(f"{name!r}: ..." for name in places)
        raise Unreadable(
            f"holds no code, and its model needs your own {wanted}. Pass that function or class "
            f"again: load(path, functions={{{template}}})."
        )
    return given


def _by_name(functions: Any, places: Mapping[str, str]) -> dict[str, Any]:
    is_listed = type(functions) in (list, tuple) or isinstance(functions, set)
    named = collections.defaultdict(list)
    for thing in functions if is_listed else [functions]:
        named[_listed_name(thing, places)].append(thing)
    # Order is no evidence of which is which, so two of one name match nothing.
    found = {name: things[0] for name, things in named.items() if name and len(things) == 1}
    return {name: part for thing in found.values() for name, part in _parts_of(thing)} | found


def _parts_of(module: Any) -> Iterator[tuple[str, Any]]:
    """The layers of a module and their functions, so that it need be the only thing passed."""
    if not (is_module(module) and dataclasses.is_dataclass(module)):
        return
    yield type(module).__name__, module
    fields = [getattr(module, field.name) for field in dataclasses.fields(module)]
    for part in jax.tree.leaves(fields, is_leaf=is_module):
        yield from [(name, part)] if (name := name_of(part)) else _parts_of(part)


def _listed_name(thing: Any, names: Iterable[str]) -> str | None:
    if name := name_of(thing):
        return name
    if (name := type(thing).__name__) in names or isinstance(thing, Pytree):
        return name
    nameless = [name for name in names if not name.isidentifier()]
    return nameless[0] if len(nameless) == 1 and thing is not None else None

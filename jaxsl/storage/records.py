"""Dataclasses and named tuples as named fields."""

import dataclasses
from typing import Any

from jaxsl.core.pytree import Pytree
from jaxsl.storage.archive import Unreadable, damaged
from jaxsl.storage.registry import NAMES


def is_record(kind: Any) -> bool:
    if not isinstance(kind, type):
        return False
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def fields_to_save(record: Any) -> dict[str, Any]:
    stored = vars(record) if isinstance(record, Pytree) else {}
    return {
        saved: stored[name] if name in stored else getattr(record, name)
        for saved, name in _attributes(type(record)).items()
    }


def rebuild(kind: Any, fields: dict[str, Any]) -> Any:
    """An instance, made as JAX makes one: `__init__` would not take a batch of hyperparameters.

    A field that is newer than the file takes its default.
    """
    attributes = _attributes(kind)
    if unknown := [name for name in fields if name not in attributes]:
        remedy = "Upgrade jaxsl." if kind in NAMES else "Pass the class as it was when saved."
        raise Unreadable(f"gives {kind.__name__} a field {unknown[0]!r} that it lacks. {remedy}")
    values = {
        name: fields[saved] if saved in fields else _default(kind, name)
        for saved, name in attributes.items()
    }
    if issubclass(kind, tuple):
        return kind(**values)
    record = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record


def _attributes(kind: Any) -> dict[str, str]:
    """By their names in a file, which do not say whether one of jaxsl's own is private."""
    names = kind._fields if issubclass(kind, tuple) else [f.name for f in dataclasses.fields(kind)]
    return {name.lstrip("_") if kind in NAMES else name: name for name in names}


def _default(kind: Any, name: str) -> Any:
    if issubclass(kind, tuple):
        default = kind._field_defaults.get(name, dataclasses.MISSING)
    else:
        field = kind.__dataclass_fields__[name]
        has_factory = field.default_factory is not dataclasses.MISSING
        default = field.default_factory() if has_factory else field.default
    if default is not dataclasses.MISSING:
        return default
    if kind in NAMES:
        raise damaged(f"its {NAMES[kind]} lacks {name!r}")
    raise Unreadable(f"has no {name!r} for your {kind.__name__}. Give that field a default.")

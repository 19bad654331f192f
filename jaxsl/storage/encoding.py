"""A fit as JSON and a table of arrays."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsl.core.modules import holds_fixed, is_module
from jaxsl.storage.own import Roll
from jaxsl.storage.records import fields_to_save, is_record
from jaxsl.storage.registry import NAMES, optimiser_name


class Encoder:
    """`encode` gives the JSON, and collects the arrays and the user's own things that it names."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.own = Roll()

    def encode(self, value: Any, place: str = "") -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if type(value) is bytes:
            return {"bytes": value.hex()}
        if isinstance(value, Array | np.ndarray):
            return self._array(value, place)
        return self._container(value, place)

    def _container(self, value: Any, place: str) -> Any:
        if type(value) in (tuple, list):
            items = [self.encode(item, f"{place}.{index}") for index, item in enumerate(value)]
            return items if type(value) is tuple else {"list": items}
        if type(value) is dict:
            pairs = ((f"{place}.{key}", (key, item)) for key, item in value.items())
            return {"dict": [[self.encode(part, at) for part in pair] for at, pair in pairs]}
        if type(value) is Partial:
            parts = value.func, value.args, value.keywords
            return {"partial": [self.encode(part, place) for part in parts]}
        if type(value) in NAMES:
            return {"type": NAMES[type(value)], "fields": self._fields(value, place)}
        if name := optimiser_name(value):
            return {"optax": name}
        return self._users_own(value, place)

    def _users_own(self, value: Any, place: str) -> Any:
        kind = type(value)
        leaves, structure = jax.tree.flatten(value)
        if kind.__module__.startswith("jaxsl."):
            raise TypeError(f"{place} is a {kind.__name__}, which cannot be saved.")
        # One thing, or a bundle of functions such as optax's, holds nothing to write down.
        is_bundle = isinstance(value, tuple) and all(map(callable, leaves))
        if leaves and (leaves[0] is value or is_bundle):
            return {"own": self.own.enter(value, place)}
        if is_record(kind) and not (is_module(value) and holds_fixed(value)):
            return {"class": self.own.enter(kind, place), "fields": self._fields(value, place)}
        name = self.own.enter(structure, place, kind.__name__)
        return {"like": name, "leaves": self.encode(tuple(leaves), place)}

    def _fields(self, record: Any, place: str) -> dict[str, Any]:
        return {
            name: self.encode(value, f"{place}.{name}".lstrip("."))
            for name, value in fields_to_save(record).items()
        }

    def _array(self, array: Array | np.ndarray, place: str) -> dict[str, Any]:
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            words = self._array(jax.random.key_data(array), place)
            return {"key": words, "impl": str(jax.random.key_impl(array))}
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{place} has dtype {array.dtype}, which cannot be saved.")
        name = str(len(self.arrays))
        self.arrays[name] = np.asarray(array)
        return {"array" if isinstance(array, Array) else "numpy": name, "shape": list(array.shape)}

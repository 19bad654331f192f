"""A fit from its JSON and its arrays. Every name is looked up in a table, and none is imported."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsl.core.modules import is_module, wrapped
from jaxsl.storage.archive import Unreadable, damaged
from jaxsl.storage.records import is_record, rebuild
from jaxsl.storage.registry import TYPES, optimiser

NEEDS_X64 = (
    "Load and use it under `with jax.enable_x64(True):`, or set JAX_ENABLE_X64=1, so that nothing "
    "is rounded."
)


class Decoder:
    def __init__(self, arrays: Mapping[str, np.ndarray], own: Mapping[str, Any]) -> None:
        self._unused = dict(arrays)
        self._own = own

    def decode(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case list():
                return tuple(map(self.decode, node))
            case {"float": "nan" | "inf" | "-inf" as text}:
                return float(text)
            case {"bytes": str(text)}:
                return bytes.fromhex(text)
            case {"list": list(items)}:
                return list(self.decode(items))
            case {"dict": list(pairs)}:
                return dict(self.decode(pairs))
            case {"numpy": str(name), "shape": list(shape)}:
                return self._array(name, shape)
            case {"array": str(name), "shape": list(shape)}:
                return _on_device(self._array(name, shape))
            case {"key": words, "impl": str(impl)}:
                return jax.random.wrap_key_data(self.decode(words), impl=impl)
        return self._named(node)

    def _named(self, node: Any) -> Any:
        match node:
            case {"type": str(name), "fields": dict(fields)}:
                return self._record(_known(TYPES.get(name), name, "jaxsl"), fields)
            case {"optax": str(name)}:
                return _known(optimiser(name), name, "jaxsl and optax")
            case {"partial": [function, list(args), keywords]}:
                return Partial(self.decode(function), *self.decode(args), **self.decode(keywords))
            case {"own": str(name)}:
                return self._own[name]
            case {"class": str(name), "fields": dict(fields)}:
                return self._record(self._class(name), fields)
            case {"like": str(name), "leaves": list(leaves)}:
                return self._like(name, self.decode(leaves))
        raise damaged(f"its description has the entry {node}")

    def _record(self, kind: type, fields: dict[str, Any]) -> Any:
        return rebuild(kind, {name: self.decode(value) for name, value in fields.items()})

    def _class(self, name: str) -> type:
        given = self._own[name]
        kind = given if isinstance(given, type) else type(given)
        if not is_record(kind):
            raise Unreadable(f"needs your class {name!r} in functions=, not {given!r}.")
        return kind

    def _like(self, name: str, leaves: tuple[Any, ...]) -> Any:
        example = self._own[name]
        spare, structure = jax.tree.flatten(wrapped(example) if is_module(example) else example)
        if isinstance(example, type) or len(spare) != len(leaves):
            raise Unreadable(
                f"needs an instance of your {name!r} with {len(leaves)} leaves in functions=, "
                "such as the model's `init`, to take its structure from."
            )
        return jax.tree.unflatten(structure, leaves)

    def _array(self, name: str, shape: list[int]) -> np.ndarray:
        # Each serves once, or a small file could fill the device with copies.
        array = self._unused.pop(name, None)
        if array is None or list(array.shape) != shape:
            raise damaged(f"it lacks an array {name!r} of shape {shape}")
        return array


def _known(found: Any, name: str, packages: str) -> Any:
    if found is None:
        raise Unreadable(
            f"names {name[:100]!r}, which is unknown here. If a newer release wrote it, upgrade "
            f"{packages}."
        )
    return found


def _on_device(array: np.ndarray) -> Array:
    """A float32 fit that was made with x64 on may have 64-bit labels and counts."""
    with np.errstate(over="ignore"):
        held = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if held is not array and not np.array_equal(held, array, equal_nan=True):
        raise Unreadable(f"holds {array.dtype} numbers, and JAX's x64 is off. {NEEDS_X64}")
    with jax.ensure_compile_time_eval():
        return jax.device_put(held)

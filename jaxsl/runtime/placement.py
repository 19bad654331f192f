"""The device that work is being traced for, which sets its tiles and its memory."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax

from jaxsl.runtime.contexts import data_device
from jaxsl.runtime.tracing import is_traced

T = TypeVar("T")

_MAX_COPIED_NUMBERS = 2**21


def where_data_lies(tree: Any) -> AbstractContextManager[Any]:
    """Within it, the device is that of an array in `tree` that has been put on one."""
    if jax.default_backend() != "cpu":  # Otherwise there is no other kind.
        for leaf in jax.tree.leaves(tree):
            if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed:
                return data_device(leaf.addressable_shards[0].device)
    return contextlib.nullcontext()


def platform() -> str:
    """Under the user's own `jit` the data shows no device, and JAX's default stands for it."""
    device = data_device.value or jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device)


def on_cpu() -> bool:
    return platform() == "cpu"


def accelerator_budget() -> float:
    """A quarter of its memory; zero for a CPU, which shares its own with everything else."""
    if on_cpu():
        return 0
    device = data_device.value or jax.default_device.value
    device = device if isinstance(device, jax.Device) else jax.local_devices()[0]
    return (device.memory_stats() or {}).get("bytes_limit", 0) / 4


def can_copy(tree: Any) -> bool:
    """Whether each array that JAX holds is small, and not on a device of the user's choosing."""
    held = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return all(leaf.size <= _MAX_COPIED_NUMBERS and not leaf.committed for leaf in held)


def on_device(tree: T) -> T:
    """With a JAX array for each leaf that was left in NumPy."""
    leaves, structure = jax.tree.flatten(tree)
    moved = iter(jax.device_put([leaf for leaf in leaves if not isinstance(leaf, jax.Array)]))
    return jax.tree.unflatten(
        structure, [a if isinstance(a, jax.Array) else next(moved) for a in leaves]
    )

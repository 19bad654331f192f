"""The key of a kept program: all that it depends on, found without tracing."""

import contextlib
import enum
import functools
import hashlib
import importlib.util
import os
import platform
import re
import sys
from pathlib import Path
from types import FunctionType, NoneType
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.tree_util import PyTreeDef

from jaxsl.runtime.contexts import ALL
from jaxsl.runtime.placement import accelerator_budget

_PACKAGE = Path(__file__).parents[1]
_FILES = sorted(
    f"{top}/{name}" for top, _, names in os.walk(_PACKAGE) for name in names if name[-3:] == ".py"
)
_PLAIN = (NoneType, bool, int, float, str, bytes)
_CONTAINERS = (NoneType, tuple, list, dict)
# The only settings that are left out, as they cannot change a program.
_REPORTING = re.compile("_log_|_logging_|_cache|traceback")
_PROCESSOR = re.compile(r"^(?:model name|flags|Features|CPU part|isa|cpu)\s*:.*", re.MULTILINE)


class _ForeignError(Exception):
    """Something whose code is not jaxsl's, and so may change unseen."""


def settings() -> tuple[Any, ...]:
    """Whatever can change a trace within one process."""
    values = [value for name, value in jax.config.values.items() if _matters(name)]
    return *values, *(context.value for context in ALL), jax.sharding.get_abstract_mesh()


def key_of(work: Any) -> bytes | None:
    """None if `work` holds a user's function, class or object, or the source has been edited."""
    if not _AT_IMPORT[0] or _stamps() != _AT_IMPORT[0] or jax.process_count() > 1:
        return None
    try:
        text = _text(work)
    except _ForeignError:
        return None
    present = settings(), os.environ.get("XLA_FLAGS"), accelerator_budget()
    return repr((text, present, _installation(), _hardware())).encode()


def _text(value: Any) -> str:
    kind = type(value)
    if kind in _PLAIN or (isinstance(value, enum.Enum) and _is_ours(kind)):
        return repr(value)
    if isinstance(value, np.generic):
        return repr((value.dtype.str, value.tobytes()))
    if kind is PyTreeDef:
        return _text((value.node_data(), value.children()))
    if isinstance(value, tuple | list):
        return f"{_text(kind)}({', '.join(map(_text, value))})"
    if isinstance(value, type) and (value in _CONTAINERS or _is_ours(value)):
        return f"{value.__module__}.{value.__qualname__}"
    if kind is FunctionType and not value.__closure__ and "<" not in value.__code__.co_qualname:
        # By its code, since `functools.wraps` lends any function another's name.
        file = Path(value.__code__.co_filename)
        if file.is_relative_to(_PACKAGE):
            return f"{file.relative_to(_PACKAGE)}:{value.__code__.co_qualname}"
    raise _ForeignError


def _is_ours(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    return kind.__module__.startswith("jaxsl.") and getattr(home, kind.__qualname__, None) is kind


@functools.cache
def _matters(setting: str) -> bool:
    return not _REPORTING.search(setting)


def _stamps() -> list[tuple[int, int]] | None:
    """A file that is new matters only once one of these is edited to import it."""
    with contextlib.suppress(FileNotFoundError):
        return [(stat.st_mtime_ns, stat.st_size) for stat in map(os.stat, _FILES)]
    return None


@functools.cache
def _installation() -> tuple[Any, ...]:
    files = list(_FILES)
    # These two take long to import, so their versions are read as they are written.
    files.append(importlib.util.find_spec("optax").origin)  # type: ignore[union-attr, arg-type]
    files.append(importlib.util.find_spec("scipy").origin.replace("__init__", "version"))  # type: ignore[union-attr]
    source = hashlib.sha256()
    for file in files:
        with open(file, "rb") as opened:
            source.update(opened.read())
    versions = jax.__version__, jaxlib.version.__version__, np.__version__, sys.version
    return source.hexdigest(), versions, _AT_IMPORT[1]


@functools.cache
def _hardware() -> tuple[Any, ...]:
    if sys.platform == "linux":
        lines = sorted(set(_PROCESSOR.findall(Path("/proc/cpuinfo").read_text())))
        processor: Any = platform.machine(), lines, len(os.sched_getaffinity(0))
    else:
        processor = platform.uname()  # With the machine's name, as its features are not listed.
    devices = [(device.device_kind, device.client.platform_version) for device in jax.devices()]
    return processor, os.cpu_count(), devices


# Modules are imported as they are needed, so after an edit the process may hold either version.
_AT_IMPORT = _stamps(), os.environ.get("XLA_FLAGS")

"""Optional dependencies."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    import narwhals as nw
else:
    nw = lazy_loader.load("narwhals")  # Arrays have no need of it.

__all__ = ["nw"]


@contextlib.contextmanager
def needing(feature: str, package: str, install: str) -> Iterator[None]:
    """Say how to install `package`, if the block fails to import it."""
    try:
        yield
    except ImportError as error:
        message = f"{feature} needs {package}; install it with: pip install {install}"
        raise ModuleNotFoundError(message, name=error.name) from error

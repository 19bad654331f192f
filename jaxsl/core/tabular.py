"""The base of every result that prints as a table."""

import importlib
from typing import Any, Protocol

import jax

from jaxsl.core.extras import needing, nw
from jaxsl.core.pytree import Pytree
from jaxsl.runtime.tracing import is_traced

_BACKENDS = ("pandas", "polars", "pyarrow")
_MAX_RAW = 2000


class Printable(Protocol):
    def text(self) -> str: ...

    def html(self) -> str: ...


class Tabular(Pytree):
    """A result that prints as a table, and turns into a data frame."""

    def to_frame(self, backend: str = "pandas") -> Any:
        """Give every row of the result as a data frame, in long form.

        It runs on the host, so call it outside `jit` and `vmap`.

        Args:
            backend: "pandas", "polars" or "pyarrow", which must be installed.

        Returns:
            A table of that library.
        """
        if backend not in _BACKENDS:
            raise ValueError(f"backend must be one of {_BACKENDS}, not {backend!r}.")
        if is_traced(self):
            raise TypeError("to_frame runs on the host; call it outside jit and vmap.")
        with needing(f"to_frame({backend!r})", backend, backend):
            library = importlib.import_module(backend)
        return nw.from_dict(self._columns(), backend=library).to_native()

    def __repr__(self) -> str:
        table = self._printed()
        if table is not None:
            return table.text()
        raw = super().__repr__()
        return raw if len(raw) <= _MAX_RAW else f"{raw[: _MAX_RAW - 4]}...)"

    def _repr_html_(self) -> str | None:
        table = self._printed()
        return None if table is None else table.html()

    def _table(self) -> Printable:
        raise NotImplementedError

    def _columns(self) -> dict[str, Any]:
        raise NotImplementedError

    def _printed(self) -> Printable | None:
        if is_traced(self):
            return None
        try:
            with jax.ensure_compile_time_eval():
                return self._table()
        except (AttributeError, IndexError, TypeError, ValueError):
            # `jax.tree.map` can put anything in the leaves: shapes, axes, sums. They print raw.
            return None

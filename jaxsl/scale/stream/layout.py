"""What all the batches have in common, and their rows as one table of float64."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from jaxsl.core.labels import Labels
from jaxsl.core.model import Task
from jaxsl.inputs.arrays import working_dtype
from jaxsl.inputs.labels import encode_labels, require_two_classes
from jaxsl.scale.stream.door import Batch


class Parts(NamedTuple):
    """Views of a table, in the shapes that `fit` takes."""

    X: np.ndarray
    y: np.ndarray
    offset: np.ndarray | None
    weight: np.ndarray


@dataclass
class Layout:
    """Learned in the first pass. A table's columns are X, y, any offset, and last the weight.

    Attributes:
        source: the type that X would have if the batches were joined.
        classes: in order of appearance, which a table's y counts in, as later ones are unknown.
        has_rows: for each of them, whether any row has it.
    """

    n_columns: int
    y_shape: tuple[int, ...]
    offset_shape: tuple[int, ...] | None
    source: str
    classes: np.ndarray | None
    has_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    n_rows: int = 0
    total_weight: float = 0.0

    @classmethod
    def like(cls, batch: Batch) -> Self:
        return cls(*_shapes(batch), batch.X.dtype.name, batch.classes)

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(np.empty(0, self.source))

    @property
    def n_responses(self) -> int:
        return int(np.prod(self.y_shape))

    @property
    def width(self) -> int:
        n_offsets = 0 if self.offset_shape is None else int(np.prod(self.offset_shape))
        return self.n_columns + self.n_responses + n_offsets + 1

    @property
    def n_classes(self) -> int | None:
        return None if self.classes is None else len(self.classes)

    @property
    def labels(self) -> Labels | None:
        return None if self.classes is None else Labels.from_host(np.sort(self.classes))

    def include(self, batch: Batch, task: Task) -> None:
        """Count a batch in, unless it is unlike those before it."""
        self._require_same_shapes(batch)
        if self.classes is not None and batch.classes is not None:
            self.classes = _joined(self.classes, batch.classes, task)
            self.has_rows = np.pad(self.has_rows, (0, len(self.classes) - len(self.has_rows)))
            self.has_rows[self.renumbered(batch).y] = True
        self.source = np.result_type(self.source, batch.X.dtype).name
        self.n_rows += len(batch.y)
        self.total_weight += len(batch.y) if batch.weight is None else batch.weight.sum(dtype=float)

    def require_two_classes(self) -> None:
        if (labels := self.labels) is not None:
            require_two_classes(self.positions(np.flatnonzero(self.has_rows)), labels, None)

    def renumbered(self, batch: Batch) -> Batch:
        """The batch with y counting in these classes, and not in its own."""
        if self.classes is None or batch.classes is None:
            return batch
        order = np.argsort(self.classes)
        numbers = order[np.searchsorted(self.classes, batch.classes, sorter=order)]
        return batch._replace(y=numbers[batch.y], classes=self.classes)

    def positions(self, y: np.ndarray) -> np.ndarray:
        """A table's y as positions in the sorted classes."""
        assert self.classes is not None
        return np.argsort(np.argsort(self.classes)).astype(np.int32)[y.astype(np.intp)]

    def split(self, table: np.ndarray) -> Parts:
        X, y, offset = np.split(table[:, :-1], np.cumsum([self.n_columns, self.n_responses]), 1)
        y = y if self.y_shape else y[:, 0]
        if self.offset_shape is None:
            return Parts(X, y, None, table[:, -1])
        return Parts(X, y, offset if self.offset_shape else offset[:, 0], table[:, -1])

    def write(self, table: np.ndarray, batch: Batch, start: int) -> None:
        """Fill `table` with the rows of a renumbered batch, from `start` on."""
        rows = slice(start, start + len(table))
        parts = self.split(table)
        parts.weight[:] = 1
        for part, given in zip(parts, batch, strict=False):
            if part is not None and given is not None:
                part[:] = given[rows]

    def _require_same_shapes(self, batch: Batch) -> None:
        n_columns, y_shape, offset_shape = _shapes(batch)
        if n_columns != self.n_columns:
            raise ValueError(
                f"X has {n_columns} columns, but earlier batches have {self.n_columns}."
            )
        if (offset_shape is None) != (self.offset_shape is None):
            raise ValueError("some batches have an offset and some do not; give those offset=0.")
        shapes = {"y": (y_shape, self.y_shape), "offset": (offset_shape, self.offset_shape)}
        for name, (given, earlier) in shapes.items():
            if given != earlier:
                raise ValueError(
                    f"each row of {name} has shape {given}, but in earlier batches {earlier}."
                )
        if offset_shape and self.classes is None and offset_shape != y_shape:
            raise ValueError(f"each row of offset has shape {offset_shape}, but of y {y_shape}.")


def _shapes(batch: Batch) -> tuple[int, tuple[int, ...], tuple[int, ...] | None]:
    offset_shape = None if batch.offset is None else batch.offset.shape[1:]
    return batch.X.shape[1], batch.y.shape[1:], offset_shape


def _joined(known: np.ndarray, found: np.ndarray, task: Task) -> np.ndarray:
    if (known.dtype.kind in "biuf") != (found.dtype.kind in "biuf"):
        raise TypeError(
            f"y mixes text and numbers: it has {found[0].item()!r}, and an earlier batch has "
            f"{known[0].item()!r}."
        )
    joined = np.concatenate([known, np.setdiff1d(found, known)])
    if task is Task.BINARY and len(joined) > len(known):
        encode_labels(joined, None, task, None)  # Refuses a third class, in the words of `fit`.
    return joined

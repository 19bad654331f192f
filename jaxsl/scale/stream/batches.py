"""A stream's batches: each checked as `fit` would, and all laid out as one table of float64.

This stays on the host, so that no batch's shape is ever compiled.
"""

import zlib
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from jaxsl.core.labels import Labels
from jaxsl.core.model import Model, Solution, Task
from jaxsl.core.pytree import FINITE, NON_NEGATIVE
from jaxsl.core.schema import Schema, feature_names
from jaxsl.core.table import Table
from jaxsl.inputs.arrays import as_numbers, is_sparse, working_dtype
from jaxsl.inputs.columns import as_columns, refuse_row
from jaxsl.inputs.frames import read_table
from jaxsl.inputs.labels import encode_labels, given_classes, in_order, require_two_classes
from jaxsl.inputs.levels import UnseenLevelError
from jaxsl.inputs.sources import with_declared_levels
from jaxsl.inputs.training import one_for_each_row, read_offset, within
from jaxsl.inputs.vectors import (
    Declared,
    declared_order,
    read_labels,
    read_numbers,
    require_aligned,
)

_ARGUMENTS = ("X", "y", "sample_weight", "offset", "classes")

_BLOCK_ELEMENTS = 2**20
_MOST_BLOCK_ROWS = 2**15
_LEAST_BLOCK_ROWS = 64


class Batch(NamedTuple):
    """The rows of positive weight, of which there may be none.

    Attributes:
        X: an array, or a `Table` whose indicators are written out a block at a time.
        y: the responses, or positions in this batch's own `classes`.
        header: the column names, and whatever else the numbers do not show.
        order: the classes as they were given or declared, if they were.
    """

    X: Any
    y: np.ndarray
    offset: np.ndarray | None = None
    weight: np.ndarray | None = None
    classes: np.ndarray | None = None
    header: str = ""
    order: np.ndarray | None = None

    @property
    def checksum(self) -> int:
        checksum = zlib.crc32(self.header.encode())
        for array in self[:5]:
            checksum = zlib.crc32(repr(None if array is None else array.shape).encode(), checksum)
            if array is not None:
                size = rows_that_fit(array.shape[1]) if isinstance(array, Table) else len(array) + 1
                for start in range(0, len(array), size):
                    block = _written_out(array, slice(start, start + size))
                    checksum = zlib.crc32(np.ravel(block).view(np.uint8).data, checksum)
        return checksum


class BatchReader:
    """Checks batches as `fit` would, and matches data frames to the first by column name."""

    def __init__(self, model: Model, classes: Any, layout: "Layout | None" = None) -> None:
        self.model = model
        # A run that is resumed keeps the coding that it began with.
        self._coder = model if layout is None or layout.is_coded_for_model else None
        self.classes = classes
        self.schema: Schema | None = None

    def read(self, item: Any) -> Batch:
        X, y, weight, offset, classes = _arguments(item)
        if is_sparse(X):
            raise TypeError("X is sparse, and fit_stream takes dense batches; yield X.toarray().")
        if all(isinstance(part, Sized) and not len(part) for part in (X, y)):
            return Batch(np.empty(0), np.empty(0))
        require_aligned(X=X, y=y, sample_weight=weight, offset=offset)
        X = self._read_table(X, weight)
        names = feature_names(self.schema or ())
        dtype = working_dtype(X)
        live = np.ones(len(X), bool)
        classes = self.classes if classes is None else classes
        order: Any = declared.values if (declared := declared_order(y)) else None
        order = order if classes is None else np.asarray(given_classes(classes).values)
        y = one_for_each_row("y", read_labels("y", y), len(X), max_ndim=2)
        if weight is not None:
            given = one_for_each_row("sample_weight", read_numbers("sample_weight", weight), len(X))
            weight = np.asarray(within(NON_NEGATIVE, "sample_weight", given, dtype, live))
            live = weight > 0
        if not live.any():
            return Batch(np.empty(0), np.empty(0), weight=np.empty(0))
        _require_finite(X, live, names)
        y, classes = self._read_y(y, classes, live, dtype)
        if offset is not None:
            offset = np.asarray(read_offset(offset, len(X)))
            within(FINITE, "offset", offset, dtype, live)
        rows = slice(None) if live.all() else live
        offset, weight = (None if part is None else part[rows] for part in (offset, weight))
        X = X.take(rows) if isinstance(X, Table) else X[rows]
        return Batch(
            X,
            y[rows],
            offset,
            weight,
            classes,
            repr((names, X.dtype.name)),
            None if order is None else np.array(order),
        )

    def _read_table(self, given: Any, weight: Any) -> Any:
        if self.schema is None and (found := read_table(given, None, weight, self._coder)[1]):
            self.schema = with_declared_levels(given, found)
        try:
            X, schema = read_table(given, self.schema, weight, self.model)
        except UnseenLevelError as error:
            raise ValueError(
                f"{error} The first batch fixes a stream's levels, unless the column's categorical "
                "dtype lists them all."
            ) from error
        if schema is not None and len(given.columns) != len(schema):
            raise ValueError(
                f"X has {len(given.columns)} columns, but earlier batches have {len(schema)}."
            )
        return X if isinstance(X, Table) else np.asarray(self.model.arrange(X))

    def _read_y(
        self, y: Any, classes: Any, live: np.ndarray, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if self.model.task is not Task.REGRESSION:
            classes = (
                None if classes is None else np.sort(np.asarray(given_classes(classes).values))
            )
            index, labels = encode_labels(y, classes, self.model.task, live)
            return np.asarray(index), np.asarray(labels.values)
        if classes is not None:
            name = type(self.model).__name__
            raise TypeError(f"classes= is for classifiers, not for this {name}.")
        response = np.asarray(as_numbers("y", y))
        within(self.model.support, "y", response, dtype, live)
        return response, None


def _arguments(item: Any) -> tuple[Any, ...]:
    if isinstance(item, tuple | list) and len(item) == 2:
        item = dict(zip(_ARGUMENTS, item, strict=False))
    if not isinstance(item, Mapping):
        size = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
        raise TypeError(
            f"a batch must be a pair (X, y) or a dict of fit's arguments, such as "
            f"dict(X=X, y=y, sample_weight=w), not a {type(item).__name__}{size}."
        )
    if not {"X", "y"} <= item.keys() <= set(_ARGUMENTS):
        raise TypeError(
            f"a dict must have the keys X and y, and may have {', '.join(_ARGUMENTS[2:])}, but "
            f"its keys are {list(item)}."
        )
    return tuple(item.get(name) for name in _ARGUMENTS)


def _written_out(part: Any, rows: slice) -> np.ndarray:
    return part.take(rows).written_out() if isinstance(part, Table) else part[rows]


def _require_finite(X: Any, live: np.ndarray, names: Any) -> None:
    if isinstance(X, Table):
        names = tuple(source.name for source in X.schema if source.levels is None)
        X = X.numbers
    dtype = working_dtype(X)
    largest = float(np.finfo(dtype).max)
    if not X.size or -largest <= float(X.min()) <= float(X.max()) <= largest:
        return
    columns = as_columns(X, dtype, origin=np.zeros(X.shape[1], dtype))
    if (bad := live & ~np.isfinite(np.asarray(columns.values)).all(axis=1)).any():
        refuse_row(X, columns, int(bad.argmax()), names)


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
        order: as in `Batch`.
        is_coded_for_model: whether factors are coded as the model asks, or all by a reference.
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
    order: np.ndarray | None = None
    is_coded_for_model: bool = False

    @classmethod
    def like(cls, batch: Batch) -> Self:
        return cls(
            *_shapes(batch),
            batch.X.dtype.name,
            batch.classes,
            order=batch.order,
            is_coded_for_model=True,
        )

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
        return None if self.classes is None else Labels.from_host(self._in_order())

    def _in_order(self) -> np.ndarray:
        declared = None if self.order is None else Declared(self.order.tolist(), True)
        return in_order(np.sort(self.classes), declared)  # type: ignore[arg-type]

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
        """A table's y as positions in the fit's classes."""
        assert self.classes is not None
        ranks = np.argsort(np.argsort(self.classes))
        return np.argsort(self._in_order())[ranks].astype(np.int32)[y.astype(np.intp)]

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
                part[:] = _written_out(given, rows)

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


class Answer(NamedTuple):
    """A finished fit, and the origin that its queries are measured from."""

    solution: Solution
    origin: Any


class Stage:
    """Totals over the rows so far. Subclasses are dataclasses, which a checkpoint can hold."""

    def block_rows(self, model: Any, layout: Layout) -> int:
        """How many rows `add` takes at once. Only a pass's last block has fewer."""
        return rows_that_fit(layout.width)

    def check_memory(self, model: Any, layout: Layout) -> None:
        """Refuse a problem whose totals are too large. More classes may turn up in any batch."""

    def add(self, model: Any, layout: Layout, table: np.ndarray) -> None:
        """Take in a block, whose memory is used again for the next."""
        raise NotImplementedError

    def conclude(self, model: Any, layout: Layout) -> "Stage | Answer":
        """After the last block: the fit, or the stage for another pass."""
        raise NotImplementedError


def rows_that_fit(width: int) -> int:
    return int(np.clip(_BLOCK_ELEMENTS // width, _LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS))


def blocks_of(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Views of at most `size` rows each."""
    return np.split(rows, range(size, len(rows), size))

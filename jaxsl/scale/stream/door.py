"""The door for one batch. It stays on the host, so that no batch's shape is ever compiled."""

import zlib
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from jaxsl.core.model import Model, Task
from jaxsl.core.pytree import FINITE, NON_NEGATIVE
from jaxsl.core.schema import Schema, feature_names
from jaxsl.inputs.arrays import as_numbers, is_sparse, working_dtype
from jaxsl.inputs.columns import as_columns, refuse_row
from jaxsl.inputs.frames import read_table, with_declared_levels
from jaxsl.inputs.labels import encode_labels
from jaxsl.inputs.levels import UnseenLevelError
from jaxsl.inputs.training import one_for_each_row, read_offset, within
from jaxsl.inputs.vectors import read_labels, read_numbers, require_aligned

_ARGUMENTS = ("X", "y", "sample_weight", "offset", "classes")


class Batch(NamedTuple):
    """The rows of positive weight, of which there may be none.

    Attributes:
        y: the responses, or positions in this batch's own `classes`.
        header: the column names, and whatever else the numbers do not show.
    """

    X: np.ndarray
    y: np.ndarray
    offset: np.ndarray | None = None
    weight: np.ndarray | None = None
    classes: np.ndarray | None = None
    header: str = ""

    @property
    def checksum(self) -> int:
        checksum = zlib.crc32(self.header.encode())
        for array in self[:-1]:
            checksum = zlib.crc32(repr(None if array is None else array.shape).encode(), checksum)
            if array is not None:
                checksum = zlib.crc32(np.ravel(array).view(np.uint8).data, checksum)
        return checksum


class Door:
    """Checks batches as `fit` would, and matches data frames to the first by column name."""

    def __init__(self, model: Model, classes: Any) -> None:
        self.model, self.classes = model, classes
        self.schema: Schema | None = None

    def admit(self, item: Any) -> Batch:
        X, y, weight, offset, classes = _arguments(item)
        if is_sparse(X):
            raise TypeError("X is sparse, and fit_stream takes dense batches; yield X.toarray().")
        if all(isinstance(part, Sized) and not len(part) for part in (X, y)):
            return Batch(np.empty(0), np.empty(0))
        require_aligned(X=X, y=y, sample_weight=weight, offset=offset)
        X = self._read_table(X, weight)
        names = feature_names(self.schema or ())
        dtype, live = working_dtype(X), np.ones(len(X), bool)
        y = one_for_each_row("y", read_labels("y", y), len(X), max_ndim=2)
        if weight is not None:
            given = one_for_each_row("sample_weight", read_numbers("sample_weight", weight), len(X))
            weight = np.asarray(within(NON_NEGATIVE, "sample_weight", given, dtype, live))
            live = weight > 0
        if not live.any():
            return Batch(np.empty(0), np.empty(0), weight=np.empty(0))
        _require_finite(X, live, names)
        y, classes = self._read_y(y, self.classes if classes is None else classes, live, dtype)
        if offset is not None:
            offset = np.asarray(read_offset(offset, len(X)))
            within(FINITE, "offset", offset, dtype, live)
        rows = slice(None) if live.all() else live
        offset, weight = (None if part is None else part[rows] for part in (offset, weight))
        return Batch(X[rows], y[rows], offset, weight, classes, repr((names, X.dtype.name)))

    def _read_table(self, given: Any, weight: Any) -> np.ndarray:
        if self.schema is None and (found := read_table(given, None, weight)[1]) is not None:
            self.schema = with_declared_levels(given, found)
        try:
            X, schema = read_table(given, self.schema, weight)
        except UnseenLevelError as error:
            raise ValueError(
                f"{error} The first batch fixes a stream's levels, unless the column's categorical "
                "dtype lists them all."
            ) from error
        if schema is not None and len(given.columns) != len(schema):
            raise ValueError(
                f"X has {len(given.columns)} columns, but earlier batches have {len(schema)}."
            )
        return np.asarray(self.model.arrange(X))

    def _read_y(
        self, y: Any, classes: Any, live: np.ndarray, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if self.model.task is not Task.REGRESSION:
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


def _require_finite(X: np.ndarray, live: np.ndarray, names: Any) -> None:
    dtype = working_dtype(X)
    largest = float(np.finfo(dtype).max)
    if not X.size or -largest <= float(X.min()) <= float(X.max()) <= largest:
        return
    columns = as_columns(X, dtype, origin=np.zeros(X.shape[1], dtype))
    if (bad := live & ~np.isfinite(np.asarray(columns.values)).all(axis=1)).any():
        refuse_row(X, columns, int(bad.argmax()), names)

"""A sample of bounded size that stands for a stream of unknown length, in any order.

A row's chance of being kept is in proportion to its share of the weight, of its class or response,
and of the columns' sizes. So a rare class, a rare indicator and a far-off row are all seen. Those
shares only fall as rows arrive, and a row that has been dropped is never wanted again.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxsl.scale.stream.layout import Layout
from jaxsl.scale.stream.moments import typical_values
from jaxsl.scale.stream.stage import blocks_of, rows_that_fit

_ROWS_PER_COLUMN = 256
_LEAST_ROWS_PER_COLUMN = 8
_LEAST_ROWS = 2**15
_MOST_ELEMENTS = 2**24
# The expected size as a fraction of the capacity, which leaves room to grow between thinnings.
_FILL = 0.8
# 2**64 over the golden ratio. Its multiples spread evenly, and echo no period in the rows.
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Sample:
    """The first `count` rows of `table`, each kept while its draw is below its chance.

    Attributes:
        sizes: each column's weighted absolute distances from `centre`, summed over the stream.
        class_weights: likewise, the weight of each class. A regression has one class.
    """

    table: np.ndarray
    draws: np.ndarray
    centre: np.ndarray
    sizes: np.ndarray
    class_weights: np.ndarray
    count: int = 0
    n_seen: int = 0

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        wanted = max(_LEAST_ROWS, _ROWS_PER_COLUMN * layout.n_columns)
        allowed = max(_MOST_ELEMENTS // layout.width, _LEAST_ROWS_PER_COLUMN * layout.n_columns)
        capacity, zeros = min(wanted, allowed), np.zeros(layout.width - 1)
        table, draws = np.zeros((capacity, layout.width)), np.zeros(capacity)
        return cls(table, draws, centre=zeros, sizes=zeros, class_weights=np.zeros(1))

    @property
    def is_whole(self) -> bool:
        return self.n_seen <= len(self.table)

    def add(self, layout: Layout, table: np.ndarray) -> None:
        if not self.n_seen:
            self.centre = typical_values(table[:, :-1])
        places = np.arange(self.n_seen, self.n_seen + len(table), dtype=np.uint64)
        draws, distances = (places * _GOLDEN_STEP) / 2.0**64, self._distances(table)
        self.n_seen += len(table)
        self.sizes = self.sizes + np.einsum("n,nj->j", table[:, -1], distances)
        weights = np.bincount(_classes(layout, table), table[:, -1], len(self.class_weights))
        self.class_weights = weights + np.pad(
            self.class_weights, (0, len(weights) - len(self.class_weights))
        )
        kept = np.flatnonzero(draws < self._chances(layout, table, distances))
        if self.count + len(kept) > len(self.table):
            self._thin(layout)
        self._append(table[kept], draws[kept])

    def finish(self, layout: Layout) -> np.ndarray:
        """The rows, weighted in place to stand for all. The rest of `table` has no weight."""
        if not self.is_whole:
            chances = self._thin(layout)
            weight = self.table[: self.count, -1] / chances
            self.table[:, -1] = np.pad(weight / weight.max(), (0, len(self.table) - self.count))
        return self.table[: self.count]

    def _distances(self, table: np.ndarray) -> np.ndarray:
        distances = table[:, :-1] - self.centre
        return np.abs(distances, out=distances)

    def _chances(self, layout: Layout, table: np.ndarray, distances: np.ndarray) -> np.ndarray:
        if self.is_whole:
            return np.ones(len(table))
        # Half for the columns, a quarter for the classes, and a quarter for y and any offset.
        parts = np.where(np.arange(len(self.sizes)) < layout.n_columns, 0.5, 0.25)
        parts[: layout.n_columns] /= max(1, layout.n_columns)
        if layout.classes is not None:
            parts[layout.n_columns] = 0
        for_classes = 0.25 if layout.classes is None else 0.5
        per_size = np.divide(parts, self.sizes, out=np.zeros_like(parts), where=self.sizes > 0)
        own_class = self.class_weights[_classes(layout, table)] * len(self.class_weights)
        shares = table[:, -1] * (
            np.einsum("nj,j->n", distances, per_size) + for_classes / own_class
        )
        return np.fmin(1, _FILL * len(self.table) * shares / (parts.sum() + for_classes))

    def _thin(self, layout: Layout) -> np.ndarray:
        """Drop the rows whose chance has fallen below their draw; give the others' chances."""
        size, survivors = rows_that_fit(layout.width), []
        held = [blocks_of(part[: self.count], size) for part in (self.table, self.draws)]
        self.count = 0
        for rows, draws in zip(*held, strict=True):
            chances = self._chances(layout, rows, self._distances(rows))
            kept = draws < chances
            self._append(rows[kept], draws[kept])
            survivors.append(chances[kept])
        return np.concatenate(survivors)

    def _append(self, rows: np.ndarray, draws: np.ndarray) -> None:
        # The capacity is twenty standard deviations above the expected size, but it is a bound.
        count = min(len(rows), len(self.table) - self.count)
        places = slice(self.count, self.count + count)
        self.table[places], self.draws[places] = rows[:count], draws[:count]
        self.count += count


def _classes(layout: Layout, table: np.ndarray) -> np.ndarray:
    if layout.classes is None:
        return np.zeros(len(table), int)
    return layout.split(table).y.astype(int)

"""What one pass over the rows is, and the room that it may take."""

from typing import Any, NamedTuple

import numpy as np

from jaxsl.core.model import Solution
from jaxsl.scale.stream.layout import Layout

_BLOCK_ELEMENTS = 2**20
_MOST_BLOCK_ROWS = 2**15
_LEAST_BLOCK_ROWS = 64


class Answer(NamedTuple):
    """A finished fit, and the origin that its queries are measured from."""

    solution: Solution
    origin: Any


class Stage:
    """Totals over the rows so far. Subclasses are dataclasses, which a checkpoint can hold."""

    def block_rows(self, model: Any, layout: Layout) -> int:
        """How many rows `add` takes at once. Only a pass's last block has fewer."""
        return rows_that_fit(layout.width)

    def require_room(self, model: Any, layout: Layout) -> None:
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

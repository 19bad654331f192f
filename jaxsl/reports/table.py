"""Tables for a terminal, for a notebook, and as data frames."""

import html
import itertools
import math
import numbers
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsl.reports.text import printable, shortened

GAP = "..."
_MAX_CELL = 48
_MAX_LINE = 300


class Table(NamedTuple):
    """Cells of plain text, the first of each row being its name, with lines above and below.

    The last cell of a row that is too short is a remark, which spans the remaining columns.
    """

    headings: Sequence[Any]
    rows: Sequence[Sequence[Any]]
    above: Sequence[str] = ()
    below: Sequence[str] = ()
    # Tables that follow this one, before the lines below.
    more: Sequence["Table"] = ()

    def text(self) -> str:
        parted = [self._parted(row) for row in (self.headings, *self.rows)]
        columns = itertools.zip_longest(*(cells for cells, _ in parted), fillvalue="")
        widths = [max(map(_width, column)) for column in columns]
        grid = ["  ".join([*_padded(cells, widths), remark]).rstrip() for cells, remark in parted]
        blocks = (
            _lines(self.above),
            grid,
            *([each.text()] for each in self.more),
            _lines(self.below),
        )
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def html(self) -> str:
        def paragraph(lines: Sequence[str]) -> str:
            return f"<p>{'<br>'.join(map(html.escape, _lines(lines)))}</p>" if lines else ""

        body = "".join(self._html_row(row, "td") for row in self.rows)
        table = f"<thead>{self._html_row(self.headings, 'th')}</thead><tbody>{body}</tbody>"
        # These classes keep MathJax, in its versions 2 and 3, from typesetting a name like $x$.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{paragraph(self.above)}'
            f"<table>{table}</table>{''.join(each.html() for each in self.more)}"
            f"{paragraph(self.below)}</div>"
        )

    def _parted(self, row: Sequence[Any]) -> tuple[list[str], str]:
        cells = [shortened(printable(cell), _MAX_CELL) for cell in row]
        return (cells, "") if len(cells) == len(self.headings) else (cells[:-1], cells[-1])

    def _html_row(self, row: Sequence[Any], tag: str) -> str:
        cells, remark = self._parted(row)
        left = 'style="text-align: left"'
        parts = [f"<th {left}>{html.escape(cell)}</th>" for cell in cells[:1]]
        parts += [f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells[1:]]
        if span := len(self.headings) - len(cells):
            parts.append(f'<td colspan="{span}" {left}>{html.escape(remark)}</td>')
        return f"<tr>{''.join(parts)}</tr>"


def of_columns(columns: Mapping[str, Any], *above: str) -> Table:
    """With the columns as they come, and at most 30 rows."""

    def row(index: int) -> list[str]:
        cells = (column[index] for column in columns.values())
        return [f"{cell:.5g}" if isinstance(cell, numbers.Real) else str(cell) for cell in cells]

    return Table(list(columns), sampled(len(next(iter(columns.values()))), 30, row), above)


def by_row(batch: tuple[int, ...], figures: Mapping[str, Any], classes: Any) -> dict[str, Any]:
    """Columns of (*batch, rows) figures. One with a last axis has a column for each class."""
    columns: dict[str, Any] = {}
    for name, figure in figures.items():
        if figure is not None:
            values = np.asarray(figure)
            n_rows = values.shape[len(batch)]
            parts = values.reshape(math.prod(batch) * n_rows, -1).T
            is_table = values.ndim > len(batch) + 1
            names = [f"{name}[{k}]" for k in classes or range(len(parts))] if is_table else [name]
            columns |= {own: _plain(part) for own, part in zip(names, parts, strict=True)}
    return crossed(positions(batch), {"row": range(n_rows)}) | columns


def _plain(values: np.ndarray) -> Any:
    """Every library takes None for a gap among text."""
    return (
        values if values.dtype.kind in "biuf" else [v if v == v else None for v in values.tolist()]
    )


def sampled(
    count: int, limit: int, row: Callable[[int], Sequence[Any]], keep: Iterable[int] = ()
) -> list[Sequence[Any]]:
    """Every row, or if there are more than `limit`, the ends and `keep`, with the gaps marked."""
    if count <= limit:
        return [row(index) for index in range(count)]
    rows: list[Sequence[Any]] = []
    chosen = sorted({*range(limit // 3), *keep, *range(count - limit // 6, count)})
    for previous, index in itertools.pairwise([-1, *chosen]):
        if index > previous + 1:
            rows.append([f"{GAP} {index - previous - 1:,} more"])
        rows.append(row(index))
    return rows


def positions(batch: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The index of each fit along each batch axis, as columns."""
    index = np.indices(batch).reshape(len(batch), math.prod(batch))
    return {"fit" if len(batch) == 1 else f"fit_{axis}": at for axis, at in enumerate(index)}


def crossed(*axes: Mapping[str, Any]) -> dict[str, Any]:
    """Columns with a row for each combination of the axes' rows, the last varying fastest."""
    present = [axis for axis in axes if axis]
    sizes = [len(next(iter(axis.values()))) for axis in present]
    index = np.indices(sizes).reshape(len(sizes), math.prod(sizes))
    return {
        name: values[at] if isinstance(values, np.ndarray) else [values[i] for i in at.tolist()]
        for axis, at in zip(present, index, strict=True)
        for name, values in axis.items()
    }


def _lines(lines: Sequence[str]) -> list[str]:
    return [shortened(printable(line), _MAX_LINE) for line in lines]


def _padded(cells: list[str], widths: list[int]) -> list[str]:
    padding = [" " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=False)]
    return [cell + padding[j] if j == 0 else padding[j] + cell for j, cell in enumerate(cells)]


def _width(text: str) -> int:
    """In a terminal's cells."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)

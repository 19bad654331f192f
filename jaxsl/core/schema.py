"""How a data frame's columns became a matrix's."""

from collections.abc import Iterable
from typing import NamedTuple


class Source(NamedTuple):
    """A frame's column: numbers, or an indicator for each of its `levels` but the first."""

    name: str
    levels: tuple[str, ...] | None = None

    @property
    def features(self) -> tuple[str, ...]:
        if self.levels is None:
            return (self.name,)
        return tuple(f"{self.name}[{level}]" for level in self.levels[1:])


Schema = tuple[Source, ...]


def feature_names(schema: Iterable[Source]) -> tuple[str, ...]:
    return tuple(feature for source in schema for feature in source.features)

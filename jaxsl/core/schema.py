"""How a data frame's columns became a matrix's."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple


class Source(NamedTuple):
    """A frame's column: numbers, or an indicator for each of its `levels` but the first."""

    name: str
    levels: tuple[str, ...] | None = None

    @property
    def width(self) -> int:
        return 1 if self.levels is None else max(0, len(self.levels) - 1)

    @property
    def features(self) -> tuple[str, ...]:
        if self.levels is None:
            return (self.name,)
        return tuple(f"{self.name}[{level}]" for level in self.levels[1:])


Schema = tuple[Source, ...]


class Request(NamedTuple):
    """A column that a formula reads, as "numbers", as "levels", or as "either" as it comes."""

    name: str
    kind: str = "either"
    reference: str | None = None


class Term(NamedTuple):
    """A run of `width` features that are tested and drawn together, made of the `sources`.

    `parts` are the variables that a formula multiplies to make it.
    """

    name: str
    width: int
    sources: tuple[str, ...]
    parts: tuple[str, ...] = ()


def feature_names(schema: Iterable[Source]) -> tuple[str, ...]:
    return tuple(feature for source in schema for feature in source.features)


def count_features(schema: Schema) -> int:
    return sum(source.width for source in schema)


def first_features(runs: Iterable[Source | Term]) -> list[int]:
    """Where the features of each begin."""
    return list(itertools.accumulate((run.width for run in runs), initial=0))[:-1]

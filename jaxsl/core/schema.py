"""How a data frame's columns became a matrix's."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

# A first level that no row has, so that every real one has a column.
NO_LEVEL = ""


class Source(NamedTuple):
    """A frame's column: numbers, or an indicator for each of its `levels` but the first.

    Attributes:
        coding: how a formula codes it. "full_rank" is R's rule less any cell that the intercept
            implies, which "R" keeps. "without_first" never has the first level. "cells" is no
            column of the frame, but the combinations of the factors in `parts` that were seen.
            "gap" is none either, but 1 where the column in `parts` has a gap.
    """

    name: str
    levels: tuple[str, ...] | None = None
    coding: str = "R"
    parts: tuple[str, ...] = ()

    @property
    def first_code(self) -> int:
        """The position of its first real level."""
        return int((self.levels or ())[:1] == (NO_LEVEL,))

    @property
    def width(self) -> int:
        return 1 if self.levels is None else max(0, len(self.levels) - 1)

    @property
    def features(self) -> tuple[str, ...]:
        if self.levels is None:
            return (self.name,)
        return tuple(f"{self.name}[{level}]" for level in self.levels[1:])


Schema = tuple[Source, ...]
# What a program needs of each source: its name, any count of levels, and its coding.
Outline = tuple[tuple[str, int | None, str], ...]


class Request(NamedTuple):
    """A column that a formula reads, as "numbers", as "levels", or as "either" as it comes."""

    name: str
    kind: str = "either"
    reference: str | None = None


class Roles(NamedTuple):
    """The columns that a fit was told to use beside its features.

    Attributes:
        drops: whether a row with a gap is deleted.
        is_computed: whether the response is an expression, such as `log(y)`.
    """

    response: str | None = None
    weight: str | None = None
    offset: str | None = None
    drops: bool = False
    is_computed: bool = False


class Term(NamedTuple):
    """A run of `width` features that are tested and drawn together, made of the `sources`.

    `parts` are the variables that a formula multiplies to make it. Where a penalty may name its
    `features`, it has their names.
    """

    name: str
    width: int
    sources: tuple[str, ...]
    parts: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    is_smooth: bool = False


def feature_names(schema: Iterable[Source]) -> tuple[str, ...]:
    return tuple(feature for source in schema for feature in source.features)


def outline(schema: Schema) -> Outline:
    """The coding is "after_none" if the first level is `NO_LEVEL`."""
    return tuple(
        (
            s.name,
            None if s.levels is None else len(s.levels),
            "after_none" if s.first_code else s.coding,
        )
        for s in schema
    )


def count_features(schema: Schema) -> int:
    return sum(source.width for source in schema)


def first_features(runs: Iterable[Source | Term]) -> list[int]:
    """Where the features of each begin."""
    return list(itertools.accumulate((run.width for run in runs), initial=0))[:-1]

"""The levels of a text or categorical column, and text that is not what it seems."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from jaxsl.inputs.series import DATE_ADVICE, Coded, Column, as_coded, brief

UNSEEN = -2
MAX_CATEGORIES = 1_000_000
# Text with more levels than this must repeat as a factor does: with this many rows for a level on
# average, and at most this share of the rows alone in theirs.
MAX_TEXT_LEVELS = 200
_LEAST_REPEATS = 3
_MOST_ALONE = 0.25
# Digits of this one length or more are taken for codes, such as ZIP codes, and not for amounts.
_CODE_DIGITS = 5
# More rows than this, each with text of its own, are names.
_MAX_UNREPEATED = 20
# So many distinct values show what kind of text a column holds.
_SAMPLE = 1_000

_AS_CATEGORICAL = "make the column categorical"
_GAPS = {"?", ".", "-", "--", "na", "n/a", "n.a.", "#n/a", "nan", "<na>", "null", "\\n"}
_PLAIN = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SIGN = r"[-+\u2212(']?[$€£¥]?\s?[-\u2212]?"
_DIGITS = r"[.,]?\d[\d.,'\u2019\s]{0,30}(e[-+]?\d+)?"
_NUMBER = re.compile(rf"{_SIGN}{_DIGITS}[%$€£¥]?[-)]?", re.IGNORECASE)
_MEASURE = re.compile(rf"{_SIGN}{_DIGITS}(?P<unit>[^\d\s]\D{{0,9}})", re.IGNORECASE)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_TIME = r"\d\d?:\d\d[\d:.+\-z apm]{0,20}"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.](\d\d){1,2}",
    rf"\d\d?[- /]{_MONTH}[- /]\d{{2,4}}",
    rf"{_MONTH} \d\d?,? \d{{4}}",
)
_DATE = re.compile(rf"({'|'.join(_DAYS)})([t ]{_TIME})?|\d\d?:\d\d:\d\d", re.IGNORECASE)


class UnseenLevelError(ValueError):
    """A level that the encoding lacks."""


def spelling(value: Any) -> str:
    """The level that a value stands for. It is empty for a blank, which is a missing value."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)  # A gap turns pandas' whole numbers into floats.
    return unicodedata.normalize("NFC", str(value)).strip()


def _spellings(values: list[Any]) -> list[str]:
    return list(map(str if set(map(type, values)) == {int} else spelling, values))


def folded(text: str) -> str:
    """The text without letter case or width, spaces, invisible marks or a final full stop."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    return re.sub(r"[\s\x00\ufeff\u200b]", "", plain).removesuffix(".")


def find_levels(column: Column, coded: Coded, live: np.ndarray | None) -> tuple[str, ...]:
    """The levels that occur in the `live` rows, with the reference first."""
    codes = coded.codes if live is None else coded.codes[live]
    counts = np.bincount(codes[codes >= 0], minlength=len(coded.values))
    occurring = np.flatnonzero(counts).tolist()
    _require_few(column, coded, len(occurring), MAX_CATEGORIES, "Merge the rare ones")
    found: dict[str, int] = {}
    for code, level in zip(
        occurring, _spellings([coded.values[c] for c in occurring]), strict=True
    ):
        if level:
            found.setdefault(level, code)
    if coded.is_declared:
        return tuple(found)
    _require_words(column, coded, found, counts)
    return tuple(sorted(found))


def declared(cells: np.ndarray | Coded) -> Coded:
    """Any column as a categorical, in its own order if it has one and otherwise sorted."""
    coded = as_coded(cells)
    if isinstance(cells, Coded) and not cells.is_declared:
        values = sorted(coded.values, key=spelling)
        places = {value: place for place, value in enumerate(values)}
        coded = Coded(coded.spread([places[value] for value in coded.values], -1), values)
    return coded._replace(is_declared=True)


def with_reference(column: Column, levels: tuple[str, ...], named: set[str]) -> tuple[str, ...]:
    """The levels, with first the one that is `named`, if any is."""
    if len(named) > 1:
        raise ValueError(f"{column.title} can have one reference level, not {sorted(named)}.")
    for reference in map(spelling, named):
        if reference not in levels:
            raise ValueError(
                f"{column.title} has no level {brief(reference)} to be its reference. It has "
                f"{listed(levels)}."
            )
        return (reference, *(level for level in levels if level != reference))
    return levels


def level_positions(coded: Coded, levels: tuple[str, ...]) -> np.ndarray:
    """Each row's position in `levels`; -1 if it is missing, and else perhaps `UNSEEN`."""
    spellings = _spellings(coded.values)
    if tuple(spellings) == levels:
        table = np.arange(len(levels), dtype=np.int32)
    else:
        known = {level: at for at, level in enumerate(levels)} | {"": -1}
        table = np.array([known.get(level, UNSEEN) for level in spellings], np.int32)
    return coded.spread(table, np.int32(-1))


def refuse_text(column: Column, coded: Coded, alternative: str = "") -> NoReturn:
    """Say why a column that should hold numbers does not."""
    odd = (code for code, value in enumerate(coded.values) if not _PLAIN.fullmatch(spelling(value)))
    code = next(odd, None)
    if code is None:
        code = next((code for code, value in enumerate(coded.values) if isinstance(value, str)), 0)
    raise TypeError(
        f"{column.title} holds text where numbers belong, such as {column.cell(coded, code)}. "
        f"{_number_advice(spelling(coded.values[code]))}{alternative}."
    )


def refuse_twins(column: Column, coded: Coded, codes: Iterable[int], remedy: str) -> None:
    """Refuse two values that are probably one, typed in two ways."""
    seen: dict[str, int] = {}
    for code in codes:
        if (first := seen.setdefault(folded(str(coded.values[code])), code)) != code:
            raise ValueError(
                f"{column.title} has {column.cell(coded, first)} and {column.cell(coded, code)}, "
                "which differ only in letter case, spaces or a full stop. Spell them alike or, if "
                f"they do differ, {remedy}."
            )


def _require_words(column: Column, coded: Coded, found: dict[str, int], counts: np.ndarray) -> None:
    """Undeclared text becomes levels only where nothing suggests that it is something else."""
    n_rows = counts.sum()
    repeats = n_rows >= _LEAST_REPEATS * len(found) and np.sum(counts == 1) <= _MOST_ALONE * n_rows
    if not (repeats and _are_codes(list(found))):
        _refuse_disguised(column, coded, found, counts)
    if not repeats:
        remedy = (
            f"Its values seldom repeat, as an identifier's do: {_AS_CATEGORICAL} if they are levels"
        )
        _require_few(column, coded, len(found), MAX_TEXT_LEVELS, remedy)
    if len(found) == counts.sum() > _MAX_UNREPEATED:
        raise ValueError(
            f"{column.title} has different text in every row, as an identifier has. Drop the "
            f"column or, to give each row a level, {_AS_CATEGORICAL}."
        )
    for code in found.values():
        if not isinstance(coded.values[code], str):
            raise TypeError(
                f"{column.title} mixes text and numbers, such as {column.cell(coded, code)}. "
                f"Convert it to one or the other, or {_AS_CATEGORICAL}."
            )
    require_clean(column, coded, found.values())


def require_clean(column: Column, coded: Coded, codes: Iterable[int] | None = None) -> None:
    """Refuse undeclared text that has a code for a gap, or one value in two spellings."""
    codes = range(len(coded.values)) if codes is None else codes
    texts = (
        {} if coded.is_declared else {c: v for c in codes if isinstance(v := coded.values[c], str)}
    )
    for code, text in texts.items():
        if text.strip().casefold() in _GAPS and not (text.strip() == "-" and "+" in texts.values()):
            raise ValueError(
                f"{column.title} has {column.cell(coded, code)}, which looks like a missing value. "
                f"Fill it in or drop the row; to keep it as a level, {_AS_CATEGORICAL}."
            )
    distinct = {spelling(text): code for code, text in texts.items()}
    refuse_twins(column, coded, sorted(distinct.values()), _AS_CATEGORICAL)


def _refuse_disguised(
    column: Column, coded: Coded, found: dict[str, int], counts: np.ndarray
) -> None:
    levels = [level for level in list(found)[:_SAMPLE] if level.casefold() not in _GAPS]
    rows = counts[[found[level] for level in levels]]

    def prevails(pattern: re.Pattern[str]) -> bool:
        matches = np.array([bool(pattern.fullmatch(level)) for level in levels], bool)
        return 2 * matches.sum() > len(levels) or 2 * rows[matches].sum() > rows.sum()

    if prevails(_DATE):
        cell = column.cell(coded, found[next(filter(_DATE.fullmatch, levels))])
        raise TypeError(f"{column.title} holds dates as text, such as {cell}. {DATE_ADVICE}")
    if prevails(_NUMBER) or _are_measures(levels):
        refuse_text(column, coded, f"; or, if these are levels, {_AS_CATEGORICAL}")


def _are_codes(levels: list[str]) -> bool:
    """Whether these are digits of one length that no number would be written as, or not round."""
    if len(set(map(len, levels))) != 1 or not all(map(str.isdecimal, levels)):
        return False
    has_leading_zero = len(levels[0]) > 1 and any(level[0] == "0" for level in levels)
    is_round = all(level[-1] == "0" for level in levels)
    return has_leading_zero or (len(levels[0]) >= _CODE_DIGITS and not is_round)


def _are_measures(levels: list[str]) -> bool:
    """Whether these are many numbers with one unit. A few, such as "36 months", are levels."""
    units = {match and match["unit"] for match in map(_MEASURE.fullmatch, levels)}
    return len(levels) > _MAX_UNREPEATED and len(units) == 1 and None not in units


def _number_advice(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return "Convert the column to numbers"
    if not text or text.casefold() in _GAPS:
        return "If that is a missing value, fill it in or drop the row, and convert the column"
    if _NUMBER.fullmatch(text) and "," in text:
        return "Tell the file's reader whether a comma is its decimal mark or parts thousands"
    return "Correct it or drop the row, and convert the column to numbers"


def _require_few(column: Column, coded: Coded, count: int, most: int, remedy: str) -> None:
    if count > most:
        raise ValueError(
            f"{column.title} has {len(coded.values):,} different values, and the limit is "
            f"{most:,} levels. {remedy}, or drop the column."
        )


def unseen_level(column: Column, value: Any, row: int, levels: tuple[str, ...]) -> str:
    """In words. One that is only misspelled is refused here, as it has no other remedy."""
    start = f"{column.title} has {brief(value)} in {column.row(row)}, a level unseen in training."
    if twins := [level for level in levels if folded(level) == folded(spelling(value))]:
        raise ValueError(f"{start} Spell it {brief(twins[0])}, in that letter case and spacing.")
    return (
        f"{start} Replace it with one of {listed(filter(None, levels))}, drop the row, or fit "
        "again with rows that have it."
    )


def refuse_misspelled(column: Column, is_unseen: np.ndarray, levels: tuple[str, ...]) -> None:
    """Refuse a level of these rows that differs from a known one only in case or spacing."""
    coded, known = as_coded(column.read(as_levels=True)), set(map(folded, levels))
    for code in np.unique(coded.codes[is_unseen]).tolist():
        if folded(spelling(coded.values[code])) in known:
            unseen_level(column, coded.values[code], int((coded.codes == code).argmax()), levels)


def listed(names: Iterable[Any], most: int = 8) -> str:
    names = list(names)
    more = [f"and {len(names) - most:,} more"] if len(names) > most else []
    return f"[{', '.join([*map(brief, names[:most]), *more])}]"

"""Encoding a table. Nothing here compiles."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsl as sl
from jaxsl.core.schema import feature_names
from jaxsl.inputs.frames import read_new_rows, read_table
from jaxsl.inputs.labels import plain_labels
from jaxsl.inputs.levels import MAX_CATEGORIES, MAX_TEXT_LEVELS
from jaxsl.inputs.vectors import read_labels, read_numbers, require_aligned
from tests.support import assert_close

LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}
TRAINING = {"age": [30, 40, 50], "site": ["b", "c", "a"], "smokes": [True, False, True]}
ENCODED = [[30, 1, 0, 1], [40, 0, 1, 0], [50, 0, 0, 1]]


@pytest.fixture(params=LIBRARIES)
def table(request):
    return LIBRARIES[request.param]


def encoded(X, **options):
    matrix, schema = read_table(X, **options)
    return dict(zip(feature_names(schema), matrix.T.tolist(), strict=True))


def test_indicators_stand_where_their_column_stood(table):
    matrix, schema = read_table(table(TRAINING))
    assert feature_names(schema) == ("age", "site[b]", "site[c]", "smokes")
    assert matrix.tolist() == ENCODED


@given(
    st.lists(st.tuples(st.sampled_from(["x", "é", "<b>", "Y z"]), st.integers(-9, 9)), min_size=1)
)
def test_the_encoding_is_pandas_own_in_any_library_and_batch(table, rows):
    columns = dict(zip("sn", map(list, zip(*rows, strict=True)), strict=True))
    matrix, schema = read_table(table(columns))
    indicators = pd.get_dummies(pd.Series(columns["s"]), drop_first=True)
    np.testing.assert_array_equal(matrix, np.c_[indicators, columns["n"]])
    last = table({"extra": [None], "n": columns["n"][-1:], "s": columns["s"][-1:]})
    np.testing.assert_array_equal(read_new_rows(last, schema), matrix[-1:])


ORDER, SIZES = ["unused", "small", "medium", "large"], ["large", "small", "medium"]
CATEGORICAL = pd.DataFrame({"size": pd.Categorical(SIZES, ORDER)})


@pytest.mark.parametrize(
    "X",
    [
        CATEGORICAL,
        pd.DataFrame({"size": pd.Categorical(SIZES, ORDER, ordered=True)}),
        pl.DataFrame({"size": pl.Series(SIZES, dtype=pl.Enum(ORDER))}),
        pa.table(CATEGORICAL),
        pa.table(CATEGORICAL).to_batches()[0],
        pa.concat_tables([pa.table(CATEGORICAL).slice(0, 1), pa.table(CATEGORICAL).slice(1)]),
    ],
)
def test_categories_keep_their_order_and_lose_the_unused(X):
    assert list(encoded(X).items()) == [("size[medium]", [0, 0, 1]), ("size[large]", [1, 0, 0])]


def test_categories_without_an_order_are_sorted():
    X = pl.DataFrame({"size": pl.Series(SIZES, dtype=pl.Categorical)})
    assert list(encoded(X)) == ["size[medium]", "size[small]"]


def test_numbers_and_intervals_may_be_categories():
    X = pd.DataFrame({"zone": pd.Categorical([10, 2, 1]), "band": pd.cut([1, 5, 5], [0, 2, 9])})
    matrix, schema = read_table(X)
    assert feature_names(schema) == ("zone[2]", "zone[10]", "band[(2, 9]]")
    for zones in ([10, 2, 1], [10.0, 2.0, 1.0], ["10", "2", "1"]):
        np.testing.assert_array_equal(read_new_rows(X.assign(zone=zones), schema), matrix)


@pytest.mark.parametrize(
    "X",
    [
        *(
            pd.DataFrame({"a": pd.array([1, 0], dtype)})
            for dtype in ("Int8", "Float32", "boolean", "uint64[pyarrow]", "Sparse[int]", object)
        ),
        pd.DataFrame({"a": pd.Series([True, np.False_], dtype=object)}),
        *(table({"a": [Decimal(1), Decimal(0)]}) for table in LIBRARIES.values()),
        pl.DataFrame({"a": pl.Series([1, 0], dtype=pl.Int128)}),
        pl.DataFrame({"a": pl.Series([1, 0.0], dtype=pl.Object)}),
    ],
)
def test_every_kind_of_number_passes(X):
    assert encoded(X) == {"a": [1, 0]}


def test_precision_follows_the_numbers_alone(table):
    single = {"x": np.float32([1, 2, 3]), "site": TRAINING["site"], "on": TRAINING["smokes"]}
    assert read_table(table(single))[0].dtype == np.float32
    assert encoded(table(single | {"t": [2**53 - 1] * 3}))["t"] == [2**53 - 1] * 3
    nanoseconds = [1_700_000_000 * 10**9 + 10**9 * second for second in range(3)]
    assert encoded(table({"t": nanoseconds}))["t"] == list(map(float, nanoseconds))


def test_a_deleted_row_adds_no_level_and_may_have_gaps(table):
    X = table({"n": [1, 2, None, 4, 5], "s": ["b", "c", "b", "a", None]})
    matrix, schema = read_table(X, sample_weight=[1, 2, 0, 0, 0])
    assert feature_names(schema) == ("n", "s[c]")
    np.testing.assert_array_equal(matrix.T, [[1, 2, np.nan, 4, 5], [0, 1, 0, np.nan, np.nan]])


def test_a_column_of_one_level_gives_no_feature_but_is_still_matched(table):
    matrix, schema = read_table(table({"n": [1, 2], "s": ["only", "only"]}))
    assert matrix.tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="'other' in row 0, a level unseen"):
        read_new_rows(table({"n": [1], "s": ["other"]}), schema)


def test_outer_spaces_and_unicode_forms_do_not_split_a_level(table):
    X = table({"s": ["a", " a\xa0", "é", "e\u0301 "]})
    assert encoded(X) == {"s[é]": [0, 0, 1, 1]}


@pytest.mark.parametrize(
    "levels",
    [["<25", "25-29", ">35"], ["10th", "11th", "9th"], ["+", "-"], ["A+", "A-"], ["1", "a", "b"]],
    ids=str,
)
def test_text_with_digits_and_signs_may_still_be_levels(levels):
    assert len(encoded(pd.DataFrame({"s": levels}))) == len(levels) - 1


@pytest.mark.parametrize(
    "levels", [["AA", "Aa", "aa"], ["1", "2", "?"], ["EU", "NA", "SA"]], ids=str
)
def test_a_categorical_column_is_taken_at_its_word(levels):
    assert len(encoded(pd.DataFrame({"s": pd.Categorical(levels)}))) == 2


def test_names_need_not_be_text():
    X = pd.DataFrame([[1, 2, 3]], columns=[7, ("a", 1), 0.5])
    _, schema = read_table(X)
    assert feature_names(schema) == ("7", "('a', 1)", "0.5")
    assert read_new_rows(X.iloc[:, ::-1], schema).tolist() == [[1, 2, 3]]


@pytest.mark.slow
def test_the_limit_on_levels_is_the_stated_one():
    names = [f"id{number}" for number in range(MAX_CATEGORIES + 1)]
    assert len(encoded(pd.DataFrame({"s": 2 * names[:MAX_TEXT_LEVELS]}))) == 199
    with pytest.raises(ValueError, match="'s' has 201 different values, and the limit is 200"):
        read_table(pd.DataFrame({"s": 2 * names[: MAX_TEXT_LEVELS + 1]}))
    with pytest.raises(ValueError, match=r"1,000,001 different values, .* is 1,000,000"):
        read_table(pd.DataFrame({"s": pd.Categorical(names)}))


DAY = datetime.date(2020, 1, 2)
REFUSED_CELLS = [
    ([1.0, None, 3.0], "missing value in row 1, column 'c'"),
    ([1.0, 2.0, np.nan], "missing value in row 2, column 'c'"),
    ([1, None, 3], "missing value in row 1, column 'c'"),
    ([True, False, None], "missing value in row 2, column 'c'"),
    (["a", None, "b"], "missing value in row 1, column 'c'"),
    (["a", "b", " "], "missing value in row 2, column 'c'"),
    ([None, None, None], "column 'c'. The whole column is empty"),
    (["a", "?", "b"], r"'\?' in row 1, which looks like a missing value"),
    (["1", "2.5", "3e4"], "'c' holds text where numbers belong.* Convert the column"),
    (["1", "?", "?"], r"'\?' in row 1. If that is a missing value"),
    (["1", "2", ""], "'' in row 2. If that is a missing value"),
    (["1", "2,5", "3"], "'2,5' in row 1.* decimal mark"),
    (["$1,200", "$3", "(4)"], "text where numbers belong"),
    (["5%", "6 %", "\u22127%"], "text where numbers belong"),
    (["1", "2", "Total"], "'Total' in row 2. Correct it"),
    ([f"{kilos} kg" for kilos in range(30)] * 2, "text where numbers belong, such as '0 kg'"),
    ([f"P{number}" for number in range(30)], "different text in every row"),
    (["Yes", "No", "yes"], "in row [02] and .* in row [02], which differ only in letter case"),
    (["<=50K", "<=50K.", "more"], "differ only in .* a full stop"),
    ([DAY] * 3, "'c' holds dates"),
    ([datetime.datetime(2020, 1, 2, 3)] * 3, "'c' holds dates"),
    ([datetime.timedelta(1)] * 3, "'c' holds dates"),
    *(
        ([text] * 3, f"dates as text, such as '{text}' in row 0")
        for text in ("2020-01-02", "2.1.2020", "1/2/20 3:04 PM", "2-Jan-20", "January 2, 2020")
    ),
    ([[1], [2], [3]], "'c' holds lists"),
    ([2**62, 2**62 + 1, 2**62 + 2], f"too large for float64 .* Subtract {2**62}"),
]


@pytest.mark.parametrize(("cells", "message"), REFUSED_CELLS, ids=[m for _, m in REFUSED_CELLS])
def test_a_bad_column_is_named_with_its_cell(table, cells, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_table(table({"fine": list(range(len(cells))), "c": cells}))


REFUSED_TABLES = [
    (pd.DataFrame([[1, 2]], columns=["a", "a"]), "repeated column, 'a'"),
    (pd.DataFrame([[1, 2]], columns=[1, "1"]), "repeated column, '1'"),
    (pa.table([[1], [2]], ["a", "a"]), "repeated column, 'a'"),
    (pd.DataFrame({"s": ["a", "b"], "s[b]": [1, 2]}), r"both give a feature named 's\[b\]'"),
    (pd.DataFrame({"c": ["a", "b", "c", 1]}), "mixes text and numbers, such as 1 in row 3"),
    (pd.DataFrame({"c": [1, 2, "?"]}), r"numbers belong, such as '\?' in row 2"),
    (pd.DataFrame({"c": ["a"] * 200 + [DAY]}), "dates or times, such as .* in row 200"),
    (pd.DataFrame({"c": pd.period_range("2020", periods=2)}), "dates or times"),
    (pd.DataFrame({"c": [1j, 2j]}), "neither a real number nor text"),
    (pd.DataFrame({"c": [1, None], "d": [1, 2]}, index=[7, 9]), r"row 1, column 'c' \(index 9\)"),
    (pa.table({"c": pa.array(["z", None, "y"]).dictionary_encode()}), "missing value in row 1"),
    (pa.table({"c": pa.array(["z", None, "y"], pa.string_view())}), "missing value in row 1"),
    (pl.DataFrame({"a": [1, None], "b": ["x", None]}), "row 1 is empty"),
    (pl.DataFrame({"": [0, 1], "a": [1, 2]}), "column '' has no name"),
    (pl.DataFrame({"a": [1]}).lazy(), r"lazy frame.* X.collect\(\)"),
]


@pytest.mark.parametrize(("X", "message"), REFUSED_TABLES, ids=[m for _, m in REFUSED_TABLES])
def test_a_bad_table_is_refused_with_the_cause(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_table(X)


REFUSED_QUERIES = [
    ({"site": ["a", "d", "a"]}, r"'site' has 'd' in row 1, a level unseen.*\['a', 'b', 'c'\]"),
    ({"site": ["a", "a", "B"]}, "'B' in row 2.* Spell it 'b'"),
    ({"site": [1, 2, 3]}, "'site' has 1 in row 0, a level unseen"),
    ({"site": ["a", None, "a"]}, "missing value in row 1, column 'site'"),
    ({"site": [None] * 3}, "missing value in row 0, column 'site'"),
    ({"age": [1, 2, None]}, "missing value in row 2, column 'age'"),
    ({"age": ["1", "2", "3"]}, "'age' holds text where numbers belong"),
    ({"age": [DAY] * 3}, "'age' holds dates"),
    ({"age": None}, r"lacks the columns \['age'\].* It has \['site', 'smokes'\]"),
    ({"age": None, " AGE": [1, 2, 3]}, "Rename ' AGE' to 'age'"),
]


@pytest.mark.parametrize(
    ("change", "message"), REFUSED_QUERIES, ids=[m for _, m in REFUSED_QUERIES]
)
def test_bad_new_rows_are_named(table, change, message):
    _, schema = read_table(pd.DataFrame(TRAINING))
    columns = {name: cells for name, cells in (TRAINING | change).items() if cells}
    with pytest.raises((TypeError, ValueError), match=message):
        read_new_rows(table(columns), schema)


def test_a_fit_to_an_array_never_guesses_levels(table):
    assert read_new_rows(table({"b": [1], "a": [2]}), None).tolist() == [[1, 2]]
    with pytest.raises(TypeError, match="'site' holds text"):
        read_new_rows(table(TRAINING), None)


@pytest.mark.parametrize(
    "cells", [["b", "a", "b"], [2**60 + 1, 5, 5], [True, False, True]], ids=str
)
def test_labels_are_read_as_given_from_a_series_or_one_column(table, cells):
    frame = table({"y": cells})
    for y in (
        frame,
        frame["y"],
        pd.Series(cells, dtype="category"),
        pd.Series(cells, dtype=object),
    ):
        assert repr(read_labels("y", y).tolist()) == repr(cells)
    labels, missing = plain_labels("y", read_labels("y", table({"y": [*cells, None]})))
    assert missing.tolist() == [False, False, False, True]
    assert labels.dtype.kind == np.array(cells).dtype.kind or isinstance(frame, pd.DataFrame)


def test_a_response_is_held_to_the_same_rules(table):
    assert read_numbers("y", table({"u": [1, 2], "v": [3, 4]})).tolist() == [[1, 3], [2, 4]]
    assert read_labels("y", table({"y": ["a", " "]})).tolist() == ["a", None]
    with pytest.raises(
        TypeError, match="y holds text where numbers belong, such as '2,5' in row 1"
    ):
        read_numbers("y", table({"y": ["1", "2,5"]})["y"])
    with pytest.raises(ValueError, match=r"differ only in letter case.* classes="):
        read_labels("y", table({"y": ["no", "yes", "Yes"]}), are_classes=True)


def test_indexes_agree_by_their_labels_and_not_their_types():
    X = pd.DataFrame({"a": [1, 2, 3]})
    require_aligned(X=X, y=pd.Series([1, 2, 3], pd.Index([0, 1, 2], "Int64")), offset=[1, 2, 3])
    with pytest.raises(ValueError, match="row 1 is labelled 2 in y and 1 in X"):
        require_aligned(X=X, y=pd.Series([1, 2, 3], [0, 2, 1]))


def test_indicators_that_cannot_fit_are_refused():
    X = pd.DataFrame({"town": pd.Categorical(np.arange(1_000_000) % 1000)})
    with pytest.raises(ValueError, match=r"1,000,000 x 1,000 numbers.*merge rare levels"):
        sl.fit(sl.KNNRegressor(1), X, np.zeros(len(X)))


@pytest.mark.parametrize("kind", ["decimal32", "decimal64", "decimal128", "big-endian"])
def test_rarer_kinds_of_number_are_numbers(kind):
    cells = [Decimal(text) for text in ("0.5", "1.5", "2.5", "4.0")]
    if kind == "big-endian":
        X = pd.DataFrame({"x": np.array(cells, ">f8")})
    else:
        X = pa.table({"x": pa.array(cells, getattr(pa, kind)(5, 1))})
    y = X["x"]
    result = sl.fit(sl.LinearRegression(), X, 2 * np.array(cells, float))
    assert_close(result.params.coef, [2])
    assert_close(sl.fit(sl.LinearRegression(), np.array(cells, float)[:, None], y).params.coef, [1])


@pytest.mark.parametrize("container", [list, pd.Series, pa.array])
def test_decimal_labels_are_numbers(container):
    y = container([Decimal(text) for text in ("1", "2.5", "1", "2.5")])
    result = sl.fit(sl.KNNClassifier(1), [[0], [1], [2], [3]], y)
    assert sl.predict(result, [[0], [1]]).tolist() == [1, 2.5]

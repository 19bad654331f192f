"""saheart and adult as they are read, and as people and spreadsheets save them."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pyarrow import csv

import jaxsl as sl
from jaxsl.inputs.frames import read_new_rows, read_table
from tests.support import assert_close, coefficients, data_path, expected, read_csv


def terms(formula):
    return formula.split(" ~ ")[1].split(" + ")


def as_r_spells(names):
    return [name.replace("[", "").replace("]", "") for name in names]


def test_saheart_matches_r(dtype):
    frame, reference = read_csv("saheart/saheart.csv"), expected("saheart")["R"]["table_4_2"]
    result = sl.fit(sl.LogisticRegression(), frame[terms(reference["formula"])], frame["chd"])
    table = sl.inference.summary(result, frame, frame["chd"])
    assert as_r_spells(table.names[1:]) == reference["terms"][1:]
    assert_close(table.coef, reference["coef"], 1e-5, 1e-8)
    assert_close(table.se, reference["se"], 2e-5, 1e-7, floor=0)


def test_adult_matches_r(float64):
    train, test = (read_csv(f"adult/{part}.csv") for part in ("train", "test"))
    reference = expected("adult")["R"]["logit"]
    columns, model = terms(reference["formula"]), sl.LogisticRegression()
    with pytest.raises(ValueError, match="missing value in row 27, column 'occupation'"):
        sl.fit(model, train[columns], train["income"])
    train, test = train.dropna(), test.dropna()
    result = sl.fit(model, train[columns], train["income"])
    assert as_r_spells(result.feature_names) == reference["terms"][1:]
    assert_close((coefficients(result) - reference["coef"]) / reference["se"], 0, double=1e-6)
    assert (sl.predict(result, test) != test["income"]).sum() == reference["test_errors"]


def test_every_library_reads_adult_alike():
    path = data_path("adult/test.csv")
    matrix, schema = read_table(pd.read_csv(path).dropna())
    options = csv.ConvertOptions(strings_can_be_null=True)
    for table in (
        pl.read_csv(path).drop_nulls(),
        csv.read_csv(path, None, None, options).drop_null(),
    ):
        found = read_table(table)
        assert found[1] == schema
        np.testing.assert_array_equal(found[0], matrix)


@pytest.fixture(params=["saheart/saheart.csv", "adult/train.csv"])
def original(request):
    """Both tables start with a column of numbers, and have one of text."""
    frame = read_csv(request.param, nrows=300).dropna().iloc[:, :-1].reset_index(drop=True)
    return frame.rename(columns={frame.columns[0]: "first", "famhist": "text", "race": "text"})


def saved(frame, **options):
    return frame.to_csv(index=False, **options)


def with_cell(frame, column, value):
    frame = frame.astype({column: object})
    frame.loc[2, column] = value
    return saved(frame)


HARMLESS = {
    "windows": lambda frame: "\ufeff" + saved(frame, lineterminator="\r\n"),
    "quoted": lambda frame: saved(frame, quoting=1),
    "blank lines": lambda frame: saved(frame).replace("\n", "\n\n"),
    "padded text": lambda frame: with_cell(frame, "text", f" {frame.text[2]} "),
    "spaces after commas": lambda frame: saved(frame).replace(",", ", "),
    "capitals": lambda frame: saved(frame.assign(text=frame.text.str.upper())),
    "capital names": lambda frame: saved(frame.rename(columns=str.upper)),
}
HARMFUL = {
    "wrong separator.* ';'": lambda frame: saved(frame, sep=";"),
    r"wrong separator.* '\\t'": lambda frame: saved(frame, sep="\t"),
    r"wrong separator.* '\|'": lambda frame: saved(frame, sep="|"),
    "wrong separator.* ' '": lambda frame: saved(frame, sep=" "),
    "wrong separator": lambda frame: saved(frame.iloc[:, :2], sep=";", decimal=","),
    "names the separator": lambda frame: "sep=,\n" + saved(frame),
    "decimal mark": lambda frame: saved(frame.assign(first=frame["first"] + 0.5), decimal=","),
    "'Unnamed: 0' has no name": lambda frame: frame.to_csv(),
    "a separator at the end": lambda frame: saved(frame).replace("\n", ",\n"),
    "below a title": lambda frame: "Survey" + "," * (frame.shape[1] - 1) + "\n" + saved(frame),
    "is empty": lambda frame: saved(frame) + "," * (frame.shape[1] - 1) + "\n",
    "such as 'first' in row": lambda frame: saved(frame) + saved(frame),
    r"'\?' in row 2. If that": lambda frame: with_cell(frame, "first", "?"),
    r"'\?' in row 2, which looks": lambda frame: with_cell(frame, "text", "?"),
    "in row 2.* letter case": lambda frame: with_cell(frame, "text", frame.text[2].lower()),
}


@pytest.mark.parametrize("form", HARMLESS)
def test_a_harmless_form_gives_the_same_matrix(original, form):
    X = pd.read_csv(io.StringIO(HARMLESS[form](original)))
    np.testing.assert_array_equal(read_table(X)[0], read_table(original)[0])


@pytest.mark.parametrize("cause", HARMFUL)
def test_any_other_form_is_refused_with_its_cause(original, cause):
    X = pd.read_csv(io.StringIO(HARMFUL[cause](original)))
    with pytest.raises((TypeError, ValueError), match=cause):
        read_table(X)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (HARMLESS["capital names"], "Rename 'FIRST' to 'first'"),
        (HARMLESS["spaces after commas"], "Rename ' "),
        (HARMLESS["capitals"], "Spell it"),
        (HARMFUL["wrong separator.* ';'"], "wrong separator"),
    ],
)
def test_new_rows_in_another_form_are_refused_with_the_cause(original, form, cause):
    with pytest.raises(ValueError, match=cause):
        read_new_rows(pd.read_csv(io.StringIO(form(original))), read_table(original)[1])

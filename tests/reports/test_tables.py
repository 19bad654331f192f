"""Printing and data frames. Most fits here are traced for their shapes, and never compiled."""

import html
import pickle
import re
import sys
from xml.etree import ElementTree

import jax
import narwhals as nw
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

import jaxsl as sl
from jaxsl.reports.table import Table
from jaxsl.selection import Search
from tests.contract_entries import ENTRIES
from tests.support import assert_close

NAMES = ["<b>&", "$x$", "two\nlines\x1b[31m"]
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(30, 3)), columns=NAMES)
y, LABELS = X.to_numpy() @ [1, 2, 0] + rng.normal(size=30), np.array(["a", "<i>", "c"] * 10)


def numbered(function, *args):
    """What `function` returns, with 1, 2, 3... in each array of floats, and zeros in the rest."""

    def fill(leaf):
        values = np.arange(1, leaf.size + 1).reshape(leaf.shape) * (leaf.dtype.kind == "f")
        return values.astype(leaf.dtype)

    return jax.tree.map(fill, jax.eval_shape(function, *args))


def mock_fit(model, X=X, y=y):
    return numbered(lambda: sl.fit(model, X, y, key=jax.random.key(0)))


def stacked(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def cells(result):
    page = ElementTree.fromstring(result._repr_html_().replace("<br>", "<br/>"))
    return [[cell.text or "" for cell in row] for row in page.iter("tr")]


@pytest.fixture(scope="module")
def linear():
    return mock_fit(sl.LinearRegression(l2=0.5))


def test_a_fit_and_its_summary_show_the_peers_numbers(dtype):
    result, peer = sl.fit(sl.LinearRegression(), X, y), sm.OLS(y, sm.add_constant(X)).fit()
    lines, table = str(result).splitlines(), sl.inference.summary(result, X, y)
    assert lines[0] == "LinearRegression() on 3 columns"
    assert lines[1].startswith("CONVERGED")
    assert lines[-2].split() == ["$x$", f"{peer.params['$x$']:.5g}"]
    assert cells(table)[2][:3] == ["<b>&", f"{peer.params['<b>&']:.5g}", f"{peer.bse['<b>&']:.4g}"]
    assert result.to_frame()["term"].tolist() == ["intercept", *NAMES]
    assert_close(result.to_frame()["coef"], peer.params)
    figures = [peer.params, peer.bse, peer.tvalues, peer.pvalues, peer.conf_int()]
    assert_close(table.to_frame().drop(columns="term"), np.column_stack(figures))

    both = stacked(table, table.replace(se=table.se * np.nan, status=table.status + 1))
    assert str(both).count("no test: the fit is MAX_ITER") == 4
    assert both.to_frame()["fit"].tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    "name",
    ["polynomial", "pipeline", "one vs rest", "differentiable", "qda", "k-nn classifier", "local"],
)
def test_every_kind_of_fit_prints_alone_and_in_a_batch(name):
    entry = ENTRIES[name]
    target = {"real": y, "binary": y > 0}.get(entry.response, LABELS)
    result = mock_fit(entry.model(0.5), X.iloc[:, : entry.n_features], target)
    frame, batch = result.to_frame(), stacked(result, result)
    assert str(result).startswith(type(result.model).__name__)
    assert [row[0] for row in cells(result)[1:]] == [repr(t)[1:-1] for t in frame["term"].unique()]
    assert "a batch of shape (2,): 2 CONVERGED" in str(batch)
    second = batch.to_frame().query("fit == 1").drop(columns="fit").reset_index(drop=True)
    pd.testing.assert_frame_equal(second, frame)


def test_each_number_stands_beside_its_own_term_and_class():
    lda = mock_fit(sl.Pipeline([sl.features.Polynomial(2)], sl.LDA()), X.iloc[:, :2], LABELS)
    values = lda.to_frame().set_index(["term", "class"])["coef"]
    assert values["<b>& $x$", "a"] == lda.params.coef[3, 1]
    assert values["intercept", "c"] == lda.params.intercept[2]
    pairs = mock_fit(sl.OneVsOne(sl.LDA()), y=LABELS)
    assert cells(pairs)[0] == ["", "a vs <i>", "c vs <i>", "c vs a"]
    values = pairs.to_frame().set_index(["term", "member"])["coef"]
    assert values["$x$", "c vs a"] == pairs.params.members.coef[2, 1]
    mixed = mock_fit(sl.OneVsRest([sl.LDA(), sl.QDA(), sl.LDA()]), y=LABELS)
    values = mixed.to_frame().set_index(["term", "member"])["value"]
    assert values["$x$", "a vs rest: +"] == mixed.params.members[1].means[1, 1]
    assert np.isnan(values["prior", "c vs rest"])


def test_neighbours_show_the_range_of_the_rows_that_count():
    result = sl.fit(sl.KNNRegressor(1), [[1e9 + 1], [1e9 + 5], [0]], y[:3], sample_weight=[1, 1, 0])
    assert result.to_frame()["value"].tolist() == [1e9 + 1, 1e9 + 5]


def test_a_large_batch_is_short_and_shows_its_failures(linear):
    fits = [linear.replace(model=linear.model.replace(l2=np.float32(i))) for i in range(200)]
    fits[77] = fits[77].replace(info=linear.info.replace(status=np.int32(sl.Status.STALLED)))
    batch = stacked(*fits)
    assert len(str(batch).splitlines()) < 30
    assert "199 CONVERGED, 1 STALLED" in str(batch)
    assert ["77", "77", "STALLED"] in [row[:3] for row in cells(batch)]
    frame = stacked(batch, batch).to_frame()
    assert frame.iloc[4 * 277, :4].tolist() == [1, 77, 77, "intercept"]


def test_thousands_of_columns_and_many_classes_print_short():
    wide = mock_fit(sl.LDA(diagonal=True), np.eye(40, 5000), np.arange(40) // 2)
    lines = str(wide).splitlines()
    assert len(lines) < 30
    assert max(map(len, lines)) <= 100
    assert "... 4,986 more" in lines
    assert len(wide.to_frame()) == 5001 * 20


@pytest.mark.parametrize(
    "change", [lambda _: None, lambda _: 0, lambda _: object(), np.shape, np.sum, np.ravel, str]
)
def test_a_tree_of_placeholders_prints_raw(linear, change):
    odd = jax.tree.map(change, linear)
    assert repr(odd).startswith("Fit(model=LinearRegression(")
    assert odd._repr_html_() is None


def test_a_traced_fit_prints_raw_and_has_no_frame(linear):
    def look(result):
        assert "float32[3]" in repr(result)
        assert "CONVERGED" in repr(linear)
        result.to_frame()

    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(look, linear)


@pytest.mark.parametrize("backend", ["pandas", "polars", "pyarrow"])
def test_a_search_lists_every_candidate(backend):
    candidates = [{"l1": l1, "l2": l2} for l1 in (None, 0.5) for l2 in (0, *range(1, 49), 49.5)]
    scores, status = np.arange(200.0).reshape(100, 2), np.zeros((100, 2), int)
    status[1, 1] = sl.Status.SEPARATED
    model = sl.LinearRegression(l1=0.5)
    search = Search(candidates, scores, status, 50, model, None, "log_loss", "best")
    rows = cells(pickle.loads(pickle.dumps(search)))
    assert ["50 *", "0.5", "0", "100.5", "0.5", "CONVERGED"] in rows
    assert rows[2] == ["1", "None", "1", "nan", "nan", "SEPARATED"]
    assert len(rows) < 30
    native = search.to_frame(backend)
    assert type(native).__module__.startswith(backend)
    assert nw.from_native(native).row(50) == ("0.5", 0, 100.5, 0.5, "CONVERGED", True, 100, 101)


def test_a_frame_that_cannot_be_made_says_why(linear, monkeypatch):
    with pytest.raises(ValueError, match="backend must be one of"):
        linear.to_frame("excel")
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(ImportError, match="pip install polars"):
        linear.to_frame("polars")


@pytest.mark.slow
@given(st.lists(st.text(), min_size=1, max_size=5))
def test_no_name_breaks_a_table(names):
    table = Table([names[0], "coef"], [[name, "1"] for name in [*names, "<b>"]], [f"on {names[0]}"])
    lines = table.text().splitlines()
    assert len(lines) == len(names) + 4
    assert all(line.isprintable() for line in lines)
    tags = set(re.findall(r"</?(\w+)", table.html()))
    assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert html.escape("<b>") in table.html()


def test_wide_characters_line_up_and_dollars_are_not_typeset(linear):
    table = Table(["", "coef"], [["年齢", "1"], ["cafe\u0301", "2"]])
    assert table.text().splitlines()[1:] == ["年齢     1", "cafe\u0301     2"]
    assert linear._repr_html_().startswith('<div class="tex2jax_ignore mathjax_ignore">')

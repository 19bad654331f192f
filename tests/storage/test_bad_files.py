"""A file that `save` did not write as it stands gets a clear error, cheaply."""

import io
import json
import pickle
import sys
import tracemalloc
import zipfile

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsl as sl
from tests.storage.specimens import HERE

GOOD = HERE / "version1" / "frame.npz"
BYTES = GOOD.read_bytes()


@pytest.fixture
def load(tmp_path):
    def from_bytes(content, **options):
        (tmp_path / "fit.npz").write_bytes(content)
        return sl.load(tmp_path / "fit.npz", **options)

    return from_bytes


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def repacked(changes, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(GOOD) as source:
        members = {name: source.read(name) for name in source.namelist()} | changes
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as target:
        for name, content in members.items():
            if content is not None:
                target.writestr(name, content)
    return buffer.getvalue()


def described(text):
    return repacked({"jaxsl.npy": npy(np.frombuffer(text.encode(), np.uint8))})


def edited(old, new):
    with np.load(GOOD) as arrays:
        text = arrays["jaxsl"].tobytes().decode()
    assert old in text
    return described(text.replace(old, new))


def claiming(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return repacked({"1.npy": buffer.getvalue() + bytes(12)})


REFUSED = {
    "empty": (lambda: b"", "damaged or truncated"),
    "text": (lambda: b"a,b\n1,2\n", "not an .npz file"),
    "pickle": (lambda: pickle.dumps({}), "not an .npz file"),
    "other npz": (lambda: repacked({"jaxsl.npy": None}), "not a fit .* no description"),
    "other json": (lambda: described(json.dumps([1])), "not a fit"),
    "not json": (lambda: described("{"), "damaged"),
    "deep json": (lambda: described("[" * 100_000), "damaged"),
    "newer": (lambda: edited('"version":1', '"version":99'), "version 99, newer .* Upgrade"),
    "no version": (lambda: edited('"version":1', '"version":"1"'), "its version is '1'"),
    "newer type": (lambda: edited("losses.Logistic", "losses.Novel"), "'losses.Novel'.* upgrade"),
    "newer field": (lambda: edited('"l1":', '"l3":'), "field 'l3' that it lacks. Upgrade"),
    "dunder field": (lambda: edited('"l1":', '"__class__":'), "field '__class__' that it lacks"),
    "lost field": (lambda: edited('"used_weights":false,', ""), "lacks '_used_weights'"),
    "lost array": (lambda: repacked({"1.npy": None}), "lacks an array '1'"),
    "other shape": (lambda: repacked({"1.npy": npy(np.ones(9))}), "lacks an array '1' of shape"),
    "array twice": (lambda: edited('"array":"2"', '"array":"0"'), "lacks an array '0'"),
    "objects": (lambda: repacked({"1.npy": npy(np.array([None]))}), "other than numbers"),
    "huge header": (lambda: claiming((2**40,)), r"claims shape \(1099511627776,\), but holds 12"),
    "negative header": (lambda: claiming((-1, -3)), "claims shape"),
    "huge labels": (lambda: edited("<U3", "<U99999999"), "labels have dtype"),
    "bomb": (lambda: repacked({"1.npy": bytes(2**26)}, zipfile.ZIP_DEFLATED), "would unpack to"),
    "other packing": (lambda: repacked({}, zipfile.ZIP_BZIP2), "unusual method"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_is_refused_before_memory_is_spent(load, case):
    make, message = REFUSED[case]
    content = make()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"fit.npz' .*{message}"):
            load(content)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_the_size_limit_is_the_callers(load):
    with pytest.raises(ValueError, match=r"too large: it has .* raise max_bytes"):
        load(BYTES, max_bytes=len(BYTES) - 1)
    assert load(BYTES, max_bytes=len(BYTES)).classes.tolist() == ["no", "yes"]
    assert load(repacked({}, zipfile.ZIP_DEFLATED)).classes.tolist() == ["no", "yes"]


@pytest.mark.parametrize(
    "entry",
    ['{"type":"this.s","fields":{}}', '{"optax":"this"}', '{"optax":"chain"}', '{"own":"this"}'],
)
def test_nothing_that_a_file_names_is_imported(load, entry):
    with pytest.raises(ValueError, match=r"unknown here|malformed"):
        load(edited('"solver":null', f'"solver":{entry}'))
    assert "this" not in sys.modules


@given(st.integers(0, len(BYTES) - 1))
def test_a_file_cut_anywhere_is_truncated(load, length):
    with pytest.raises(ValueError, match="truncated"):
        load(BYTES[:length])


@pytest.mark.slow
@settings(max_examples=200)
@given(st.integers(0, len(BYTES) - 1), st.integers(0, 7))
def test_a_flipped_bit_is_noticed_or_changes_nothing(load, place, bit):
    content = bytearray(BYTES)
    content[place] ^= 1 << bit
    try:
        leaves, structure = jax.tree.flatten(load(content))
    except ValueError as error:
        leaves, structure = None, str(error)
    if leaves is None:
        assert "fit.npz' " in structure
    else:
        assert structure == jax.tree.structure(sl.load(GOOD))
        assert all(map(np.array_equal, leaves, jax.tree.leaves(sl.load(GOOD))))

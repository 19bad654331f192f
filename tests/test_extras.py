import importlib
import subprocess
import sys

import pytest

FIRST_USE = """
import sys, jaxsl as sl
print(sl.fit(sl.LinearRegression(), [[0], [1]], [1, 3]))
print({"pandas", "sklearn", "matplotlib"} & sys.modules.keys())
"""


@pytest.mark.slow
def test_a_first_fit_prints_its_terms_and_loads_no_extra():
    *table, extras = subprocess.check_output([sys.executable, "-c", FIRST_USE]).splitlines()
    assert [line.split() for line in table[-2:]] == [[b"intercept", b"1"], [b"x0", b"2"]]
    assert extras == b"set()"


@pytest.mark.parametrize(
    ("extra", "needed"), [("plot", "matplotlib"), ("sklearn", "sklearn.utils")]
)
def test_a_missing_extra_says_how_to_install_it(monkeypatch, extra, needed):
    monkeypatch.delitem(sys.modules, f"jaxsl.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, needed, None)
    with pytest.raises(ImportError, match=rf'pip install "jaxsl\[{extra}\]"'):
        importlib.import_module(f"jaxsl.{extra}")

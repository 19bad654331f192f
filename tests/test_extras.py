import importlib
import subprocess
import sys

import pytest


def test_importing_jaxsl_loads_no_extra():
    code = "import sys, jaxsl; print({'pandas', 'sklearn', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("extra", "needed"), [("plot", "matplotlib"), ("sklearn", "sklearn.utils")]
)
def test_a_missing_extra_says_how_to_install_it(monkeypatch, extra, needed):
    monkeypatch.delitem(sys.modules, f"jaxsl.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, needed, None)
    with pytest.raises(ImportError, match=rf'pip install "jaxsl\[{extra}\]"'):
        importlib.import_module(f"jaxsl.{extra}")

"""The promise that a program written against one release runs on the next."""

import inspect
from pathlib import Path

from tests import public_api

PINNED = Path(__file__).with_name("public_api.txt").read_text().splitlines()
REFERENCE = Path(__file__).parents[1] / "docs" / "reference"


def test_names_and_signatures_are_those_pinned():
    """Add a line for a new name. Change one only to add an argument that has a default."""
    assert sorted(public_api.pinned_lines()) == sorted(PINNED)


def test_every_public_name_is_documented_and_in_the_reference():
    reference = "".join(page.read_text() for page in REFERENCE.glob("*.md"))
    lacking = []
    for title, exported in public_api.sections():
        for name, value in exported.items():
            home = public_api.home(title, value)
            wanted = [">>> "]
            if not inspect.isclass(value):
                is_void = inspect.signature(value).return_annotation is None
                wanted += ["Args:"] if is_void else ["Args:", "Returns:"]
            lacking += [(name, part) for part in wanted if part not in value.__doc__]
            if f"::: {home}.{name}\n" not in reference:
                lacking.append((name, "a place in docs/reference"))
    assert lacking == []

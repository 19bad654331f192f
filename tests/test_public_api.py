"""The promise that a program written against one release runs on the next."""

from pathlib import Path

from tests import public_api

PINNED = Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_names_and_signatures_are_those_pinned():
    """Add a line for a new name. Change one only to add an argument that has a default."""
    assert sorted(public_api.pinned_lines()) == sorted(PINNED)

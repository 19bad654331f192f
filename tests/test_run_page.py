import pytest

from tools.run_page import run


@pytest.mark.parametrize(
    ("shown", "agrees"),
    [
        ("slope 0.1235 after 7 rows", True),
        ("slope  0.1234 after 7 rows", True),
        ("slope 0.1238 after 7 rows", False),
        ("slope -0.1235 after 7 rows", False),
        ("slope 0.1235 after 8 rows", False),
        ("level 0.1235 after 7 rows", False),
        ("slope 0.1235", False),
    ],
)
def test_a_pages_output_is_compared_to_a_tolerance(tmp_path, shown, agrees):
    page = tmp_path / "page.md"
    page.write_text(
        f'```python\nprint("slope 0.1235 after 7 rows")\n```\n\n```text\n{shown}\n```\n'
    )
    assert (run(page, write=False) == []) == agrees

"""Run the Python blocks of one page of the manual, in order, in one namespace.

What each prints must match the text block under it, with numbers to a tolerance. With --write, that
block becomes what it printed, and an image right under that becomes the figure that it drew.
"""

import argparse
import contextlib
import io
import math
import re
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<text>.*?)^```\n)?"
    r"(?P<image>\n!\[[^]]*\]\((?P<figure>[^)]*)\))?",
    re.DOTALL | re.MULTILINE,
)
NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)")


def agrees(printed, shown):
    """Whether the words are the same, and the numbers differ as processors make them."""
    ours, theirs = (NUMBER.split(text) for text in (printed, shown))
    words = [["".join(part.split()) for part in parts[::2]] for parts in (ours, theirs)]
    return words[0] == words[1] and all(map(is_close, ours[1::2], theirs[1::2], theirs[2::2]))


def is_close(printed, shown, unit):
    """A count must be exact. Another number may be out by 0.1%, or by one in its last place."""
    if unit.startswith(" steps"):  # Rounding moves the step at which a solver stops.
        return math.isclose(float(printed), float(shown), rel_tol=0.1, abs_tol=1)
    if shown.lstrip("+-").rstrip(".").isdigit() and not unit.startswith("%"):
        return float(printed) == float(shown)
    last_place = 10.0 ** Decimal(shown).as_tuple().exponent
    # Below this, a float32 figure is only rounding.
    slack = max(1.01 * last_place, 1e-5)
    return math.isclose(float(printed), float(shown), rel_tol=1e-3, abs_tol=slack)


def run(page, write):
    """The blocks whose output is not what the page shows."""
    differences = []
    namespace = {"__name__": "__main__"}

    def refreshed(block):
        # Blank lines in front make a traceback give the page's own line numbers.
        source = "\n" * block.string.count("\n", 0, block.start("code")) + block["code"]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(source, page, "exec"), namespace)
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot and pyplot.get_fignums():
            if write and block["figure"]:
                pyplot.savefig(page.parent / block["figure"], dpi=100, bbox_inches="tight")
            pyplot.close("all")
        printed = "\n".join(line.rstrip() for line in output.getvalue().strip("\n").splitlines())
        if not agrees(printed, block["text"] or ""):
            line = block.string.count("\n", 0, block.end("code"))
            differences.append(f"{page}:{line} shows\n{block['text']}but prints\n{printed}\n")
        shown = f"\n```text\n{printed}\n```\n" if printed else ""
        return f"```python\n{block['code']}```\n{shown}{block['image'] or ''}"

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        text = BLOCK.sub(refreshed, page.read_text())
    if write:
        page.write_text(text)
    return [] if write else differences


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    sys.exit("\n".join(run(arguments.page.resolve(), arguments.write)) or 0)

"""Run the Python blocks of one page of the manual, in order, in one namespace.

With --write, the text block under each Python block becomes what it printed, and an image right
under that becomes the figure that it drew.
"""

import argparse
import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n.*?^```\n)?"
    r"(?P<image>\n!\[[^]]*\]\((?P<figure>[^)]*)\))?",
    re.DOTALL | re.MULTILINE,
)


def run(page, write):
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
        shown = f"\n```text\n{printed}\n```\n" if printed else ""
        return f"```python\n{block['code']}```\n{shown}{block['image'] or ''}"

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        text = BLOCK.sub(refreshed, page.read_text())
    if write:
        page.write_text(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    run(arguments.page.resolve(), arguments.write)

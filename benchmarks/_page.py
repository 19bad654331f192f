"""The manual's page of benchmarks: its tables, written from a run, and the chart of them."""

import re
from pathlib import Path

from benchmarks._harness import Timing, fastest_peer

PAGE = Path(__file__).parents[1] / "docs" / "scale" / "benchmarks.md"
CHART = PAGE.parents[1] / "figures" / "benchmarks.png"
_SECTION = re.compile(r"<!-- (\w+) -->\n(.*?)<!-- end -->", re.DOTALL)
_RATIO = re.compile(r"\| \**([\d.]+)x")


def sections():
    """What stands between each pair of marks, by the name of its suite."""
    return dict(_SECTION.findall(PAGE.read_text()))


def write(name, text):
    def replaced(found):
        return f"<!-- {name} -->\n\n{text}\n\n<!-- end -->" if found[1] == name else found[0]

    PAGE.write_text(_SECTION.sub(replaced, PAGE.read_text()))


def describe(results):
    """Markdown for a suite's `(case, rows)` pairs: one table, and then any notes."""
    cells = [row for case, rows in results for row in _table_rows(case, rows)]
    notes = [
        f"- `{case.__name__}`: {row}"
        for case, rows in results
        for row in rows
        if isinstance(row, str)
    ]
    lines = [list(cells[0]), ["---"] * len(cells[0]), *(c.values() for c in cells)] if cells else []
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join(filter(None, [table, "\n".join(notes)]))


def _table_rows(case, rows):
    yield from (row for row in rows if isinstance(row, dict))
    best = fastest_peer(rows)
    about = " ".join(case.__doc__.split()).rstrip(".")
    timings = [row for row in rows if isinstance(row, Timing) and row.is_ours]
    for timing in timings:
        is_first = timing is timings[0]
        variant = timing.name.removeprefix("jaxsl").lstrip(", ")
        yield {
            "Case": f"`{case.__name__}`" if is_first else "",
            "Work": (about + (variant and f" ({variant})")) if is_first else variant,
            "First call": _figure(timing.first),
            "Second call": _figure(timing.seconds),
            "MB": f"{timing.peak_bytes / 1e6:.0f}",
            "Fastest peer": best.name if best else "",
            "Its seconds": _figure(best.seconds) if best else "",
            "Ratio": _ratio(timing, best),
        }


def _figure(number):
    return f"{number:.0f}" if number >= 10 else f"{number:#.2g}"


def _ratio(timing, best):
    if not timing.accurate:
        return f"not accurate enough: {timing.error:.0e}"
    if best is None:
        return ""
    ratio = best.seconds / timing.seconds
    return f"{_figure(ratio)}x" if ratio >= 1 else f"**{_figure(ratio)}x, a loss**"


def draw():
    """Chart each case's first ratio on the page."""
    import matplotlib.pyplot as plt

    panels = {"A whole process, on its second run": {}, "The second call": {}}
    for suite, text in sections().items():
        is_whole = suite == "first_answer"
        if not is_whole and "Fastest peer" not in text:
            continue
        case = ""
        for line in re.findall(r"^\|.*", text, re.MULTILINE):
            case = line.split("|")[1].strip(" `") or case
            if ratio := _RATIO.search(line):
                label = case if is_whole else f"{suite}.{case}"
                list(panels.values())[not is_whole].setdefault(label, float(ratio[1]))

    heights = [len(ratios) + 1 for ratios in panels.values()]
    size = 8, 1 + 0.2 * sum(heights)
    figure, axes = plt.subplots(2, sharex=True, height_ratios=heights, figsize=size)
    for ax, (title, ratios) in zip(axes, panels.items(), strict=True):
        for label, ratio in sorted(ratios.items(), key=lambda item: item[1]):
            bar = ax.barh(label, ratio - 1, left=1, color="#0072b2" if ratio >= 1 else "#d55e00")
            ax.bar_label(bar, [f"{ratio:g}x"], padding=2, fontsize=8)
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set_title(title, loc="left")
        ax.tick_params(axis="y", labelsize=8)
        ax.margins(x=0.08, y=0.01)
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.set_xlabel("The fastest peer's time over jaxsl's: a loss to the left, a win to the right")
    figure.savefig(CHART, dpi=100, bbox_inches="tight")

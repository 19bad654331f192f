"""Where the examples put their figures, and their legends."""

from pathlib import Path

from PIL import Image


def legend_below(figure, ncols=6):
    """One legend under a figure or subfigure, in place of those inside its panels."""
    entries = {}
    for ax in figure.axes:
        handles, labels = ax.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if ax.get_legend():
            ax.get_legend().remove()
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=ncols, frameon=False)


def legend_under(ax, ncols=2):
    """Move one panel's legend below its x-axis."""
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=ncols, frameon=False)


def save(figure, name):
    path = Path("figures") / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
    # A palette of 256 colours makes the file a third of the size.
    Image.open(path).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(path)
    print(f"wrote {path}")

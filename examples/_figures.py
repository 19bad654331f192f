"""Where the examples put their figures."""

from pathlib import Path


def save(figure, name):
    path = Path("figures") / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"wrote {path}")

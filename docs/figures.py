"""Regenerate docs/img: python docs/figures.py. Each page's image is the last `figure` in its examples."""

import os
import re
import tempfile
from pathlib import Path

import matplotlib
from matplotlib import pyplot

matplotlib.use("agg")
DOCS_DIRECTORY = Path(__file__).parent.resolve()


def plot_speedups():
    """Return a bar chart of the speedups in measurements.md that have a target."""
    table = (DOCS_DIRECTORY / "measurements.md").read_text(encoding="utf-8").replace("*", "")
    rows = re.findall(r"^\| ([^|]+) \|(?:[^|]*\|){3} ([^|]+) \|[^|]*\| ([\d.]+) \| (\d+) \|$", table, re.M)
    ratios, targets = ([float(row[i]) for row in rows] for i in (2, 3))
    figure, ax = pyplot.subplots(figsize=(9, 0.32 * len(rows) + 1), layout="constrained")
    colours = ["C0" if ratio >= target else "C3" for ratio, target in zip(ratios, targets, strict=True)]
    ax.barh(
        [f"{name} ({peer.replace('`', '')})" for name, peer, *_ in rows],
        [ratio - 1 for ratio in ratios],
        0.6,
        1,
        color=colours,
    )
    ax.plot(targets, range(len(rows)), "k|", markersize=14, label="target")
    ax.set(
        xscale="log", xlabel="times the speed of the fastest peer (red: target missed)", ylim=(len(rows) - 0.5, -0.5)
    )
    ax.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    return figure


if __name__ == "__main__":
    plot_speedups().savefig(DOCS_DIRECTORY / "img" / "speed.png", dpi=80)
    os.chdir(tempfile.mkdtemp())
    for page in DOCS_DIRECTORY.glob("*.md"):
        text, namespace = page.read_text(encoding="utf-8"), {"__name__": __name__}
        if f"img/{page.stem}.png" in text:
            exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), namespace)
            namespace["figure"].savefig(DOCS_DIRECTORY / "img" / f"{page.stem}.png", dpi=80)

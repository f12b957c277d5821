"""Draws the README's chart from the tables of whole steps and models in the manual. It needs Matplotlib.

python benchmarks/headline_chart.py docs/performance.md docs/whole.svg
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def rows_after(page, heading):
    """Return the cells of the first table under a heading, without its two header lines."""
    table = re.search(r"(^\|.*\n)+", page.partition(f"{heading}\n")[2], re.M)[0]
    return [[cell.strip(" *") for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]


def draw(axes, title, speedups, color):
    bars = axes.barh(list(speedups), [float(each.rstrip("×")) for each in speedups.values()], color=color)
    axes.bar_label(bars, speedups.values(), padding=3)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set(title=title, xlim=(0, 7.5))
    axes.margins(y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main():
    page = Path(sys.argv[1]).read_text("utf-8")
    steps = {f"{row[0]}, batch {row[1]}": row[4] for row in rows_after(page, "### Whole steps")}
    models = {f"{row[0]} ({row[1]})": row[3] for row in rows_after(page, "### Whole models") if row[0] != "Mean"}
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "depthwise"})
    shares = [len(steps), len(models)]
    figure, (upper, lower) = plt.subplots(2, figsize=(8.8, 5.6), height_ratios=shares, layout="constrained")
    draw(upper, "A training step on an H100: speed-up over torch.compile", steps, "#c2491d")
    draw(lower, "A model on two CPU cores: speed-up over LiteRT or ONNX Runtime", models, "#1f5fa8")
    figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None} if sys.argv[2].endswith("svg") else None)


if __name__ == "__main__":
    main()

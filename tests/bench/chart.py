#!/usr/bin/env python3
"""Draws docs/performance.svg from the first table of docs/performance.md. Needs matplotlib."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[2] / "docs"


def first_table():
    lines = itertools.dropwhile(lambda line: line[:1] != "|", (DOCS / "performance.md").read_text().splitlines())
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in itertools.takewhile(str, lines))
    return [dict(zip(head, row, strict=True)) for row in rows]


def main():
    rows = [row for row in first_table() if row["Yoke fraction"]]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "yoke"})
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, shift, color in (("Yoke", -0.2, "tab:blue"), ("PyTorch", 0.2, "silver")):
        cells = {place + shift: row[f"{name} fraction"] for place, row in enumerate(rows)}
        fractions = {place: float(cell) for place, cell in cells.items() if cell}
        bars = axes.barh(list(fractions), list(fractions.values()), 0.4, label=name, color=color)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["Case"] for row in rows])
    axes.set(xlim=(0, 1), xlabel="Fraction of an H200's read bandwidth")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

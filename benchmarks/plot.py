"""Draws the rows that table.py wrote: plot.py ROWS.json PICTURE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(source: str, picture: str) -> None:
    rows = json.loads(Path(source).read_text())[::-1]
    figure = Figure(figsize=(9, 0.3 * len(rows) + 1.1), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        ratio, target = row["ours"] / row["theirs"], row["target"]
        colour = "#999999" if not target else "#0072b2" if ratio <= target else "#d55e00"
        axes.plot(ratio, place, "o", color=colour)
        side = (
            {"xytext": (-7, -3), "ha": "right"} if ratio <= (target or 0) else {"xytext": (7, -3)}
        )
        axes.annotate(f"{ratio:.2g}", (ratio, place), textcoords="offset points", size=8, **side)
        if target:
            axes.plot(target, place, "|", color="black", markersize=13)
    axes.set_yticks(
        range(len(rows)), [row["name"].strip().replace("`", "") for row in rows], size=9
    )
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(x=0.12)
    axes.grid(color="#eeeeee")
    axes.set_xlabel("ratio within one run; lower is better; the bar is the target")
    figure.savefig(picture, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main(*sys.argv[1:])

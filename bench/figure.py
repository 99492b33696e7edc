"""Draw the summary table of docs/benchmarks.md, so that its figures are written only once."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    """Write docs/speed.png."""
    summary = (DOCS / "benchmarks.md").read_text().split("## Beside GPBoost")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (.+?) \|.*\| ([\d.]+)x \| ([\d.]+)x \|", summary, re.MULTILINE)[::-1]
    names = [name.replace("`", "") for name, _, _ in rows]
    ratios, targets = ([float(row[k]) for row in rows] for k in (1, 2))
    figure, ax = pyplot.subplots(figsize=(9, 0.3 * len(rows) + 1), layout="constrained")
    colours = ["C0" if r >= t else "C1" for r, t in zip(ratios, targets, strict=True)]
    ax.barh(names, ratios, color=colours, log=True)
    ax.plot(targets, names, "k|", markersize=12, label="target")
    ax.axvline(1, color="grey", linewidth=0.8)
    ax.set(xlabel="times faster than GPBoost, on two CPU cores", xlim=(0.4, None))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.legend()
    figure.savefig(DOCS / "speed.png", dpi=90)

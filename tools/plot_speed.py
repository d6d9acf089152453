"""Draw the README's plot from the table of kernel products in docs/performance.md: python tools/plot_speed.py"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
PEERS = {"KeOps": "#3b6fb6", "best other peer": "#e08a2e"}


def rows() -> list[tuple[str, list[float]]]:
    """Each product's name, and its ratio to each peer."""
    section = (DOCS / "performance.md").read_text().split("## Kernel products")[1].split("\n## ")[0]
    cells = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    ratios = [(row[0].strip(), re.findall(r"([\d.]+)×", "|".join(row[1:]))) for row in cells]
    return [(name, list(map(float, found))) for name, found in ratios if len(found) == len(PEERS)]


def main() -> None:
    names, ratios = zip(*rows(), strict=True)
    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    for place, (peer, colour) in enumerate(PEERS.items()):
        heights = [row + 0.4 * place - 0.2 for row in range(len(names))]
        values = [pair[place] for pair in ratios]
        bars = axes.barh(heights, [value - 1 for value in values], 0.38, left=1, color=colour, label=f"against {peer}")
        axes.bar_label(bars, [f"{value:g}×" for value in values], padding=3, fontsize=9)
    axes.set_yticks(range(len(names)), names)
    axes.set(xscale="log", xlim=(1, 300), xlabel="times faster, for 16,384 × 16,384 pairs on 2 CPU cores")
    axes.set_xticks([1, 3, 10, 30, 100], ["1×", "3×", "10×", "30×", "100×"])
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()

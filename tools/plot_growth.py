"""Draw docs/growth.png from a saved run of the benchmarks' "Growth" suite: python tools/plot_growth.py REPORT.md"""

import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

FIGURE = Path(__file__).parent.parent / "docs" / "growth.png"
UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6}
STYLES = {"lazyein": {"color": "#c8402f", "linewidth": 2.5, "zorder": 3}, "KeOps": {"color": "#888888"}}
SPECIALISTS = ("#3b6fb6", "#3d9a72")

Curves = dict[str, dict[int, float]]  # For each contender, its seconds at each size.


def jobs_in(report: str) -> dict[str, Curves]:
    section = report.split("## Growth")[1].split("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("|")]
    jobs: dict[str, Curves] = defaultdict(lambda: defaultdict(dict))
    for case, contender, measured, *_, problem in rows[2:]:
        if problem:
            sys.exit(f"{contender} has no valid time: {problem}")
        if case:
            job, size = case.removesuffix(" points").split(": ")
        value, unit = measured.split()
        jobs[job][contender][int(size.replace(",", ""))] = float(value) * UNITS[unit]
    return jobs


def main() -> None:
    jobs = jobs_in(Path(sys.argv[1]).read_text(encoding="utf-8"))
    figure, panels = plt.subplots(1, len(jobs), figsize=(10, 3.4), sharey=True, layout="constrained")
    for axes, (job, curves) in zip(panels, jobs.items(), strict=True):
        colours = iter(SPECIALISTS)
        for contender, seconds in curves.items():
            style = STYLES.get(contender) or {"color": next(colours)}
            axes.loglog(seconds.keys(), seconds.values(), "o-", markersize=3.5, label=contender, **style)
        axes.set(title=job, xlabel="points")
        axes.minorticks_off()
        axes.grid(color="#e8e8e8")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
    panels[0].set_yticks([1e-3, 1e-2, 0.1, 1, 10], ["1 ms", "10 ms", "0.1 s", "1 s", "10 s"])
    figure.savefig(FIGURE, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()

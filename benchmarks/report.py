"""Prints results as Markdown, as they arrive."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from .model import FULL_SIZE, Case, Settings, Suite
from .runner import Row

COLUMNS = ("Case", "Contender", "Measured", "Machine's limit", "Cores", "Error", "Ratio", "Target")
LEGEND = (
    "Times are the best of the warm calls unless stated. Cores is CPU time over wall time. Error is relative, in norm, "
    "against float64 on sampled rows. Ratio is a row's figure over lazyein's, so higher favours lazyein. A target that "
    "names several contenders stands beside the fastest. For rows that arithmetic bounds, the machine's limit is the "
    "time of their multiply-adds at the better sgemm rate, and the share of that speed reached. It counts a division "
    "or a square root as one and an addition as none, so the divider can keep a row well below it."
)

_emit = partial(print, flush=True)


def header(machine: Mapping[str, str], settings: Settings) -> None:
    size = f"n = m = {settings.size:,} and float32 unless stated"
    if settings.size != FULL_SIZE:
        size += f"; large sizes are scaled by {settings.size / FULL_SIZE:.3g}, but the targets are for full size"
    protein = "the UCI data (P. Rana, 2013), standardised" if settings.data else "SYNTHETIC points of its shape"
    _emit("# lazyein benchmarks\n")
    for name, fact in {**machine, "Size": size, "Protein": protein}.items():
        _emit(f"- {name}: {fact}")
    _emit(f"\n{LEGEND}")


def table(suite: Suite) -> None:
    _emit(f"\n## {suite.title}\n\n{suite.description}\n")
    _line(COLUMNS)
    _line("---" for _ in COLUMNS)


def rows(case: Case, finished: Sequence[Row]) -> None:
    for position, row in enumerate(finished):
        figures = ["", "", "", ""]
        if reading := row.reading:
            cores = "" if reading.cores is None else f"{reading.cores:.1f}"
            least = row.machine_limit
            limit = "" if least is None else f"{case.meter.show(least)} ({least / reading.value:.0%})"
            figures = [case.meter.show(reading.value), limit, cores, f"{reading.error:.1e}"]
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}×"
        _line(["" if position else case.name, row.contender, *figures, ratio, _verdict(row)])


def summary(finished: Sequence[Row]) -> None:
    met = [row.met for row in finished if row.target]
    _emit(f"\nTargets met: {sum(met)} of {len(met)} judged. Failed lazyein rows: {sum(r.failed for r in finished)}.")


def _verdict(row: Row) -> str:
    if row.problem:
        return textwrap.shorten(row.problem, 120).replace("|", r"\|")
    return f"{row.target} {'met' if row.met else '**missed**'}" if row.target else ""


def _line(cells: Iterable[str]) -> None:
    _emit(f"| {' | '.join(cells)} |")

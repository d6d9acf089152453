"""Measures one case's contenders and judges the readings."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from .model import LAZYEIN, Case, InfeasibleError, Reading, Settings, Speedup, is_peer

PEER_TOLERANCE = 1e-3  # Peers may trade digits for speed, but beyond this they computed something else.


@dataclass
class Row:
    contender: str
    reading: Reading | None = None
    problem: str | None = None  # Why there is no reading, or why it does not count.
    failed: bool = False  # lazyein raised or was inaccurate.
    ratio: float | None = None  # This reading over lazyein's.
    machine_limit: float | None = None  # The seconds that the case's multiply-adds take at the sgemm rate.
    target: str | None = None
    met: bool = False

    @property
    def value(self) -> float | None:
        """The reading, if it counts."""
        return self.reading.value if self.reading and not self.problem else None


def run(case: Case, settings: Settings) -> list[Row]:
    workload = case.build(settings)
    rows = {
        name: _measure(case, settings, name, max(workload.tolerance, PEER_TOLERANCE if is_peer(name) else 0))
        for name in workload.contenders
        if settings.peers or not is_peer(name)
    }
    own = rows[LAZYEIN].value if case.spread is None else _slowest_variant(rows.values(), case.spread)
    if case.multiply_adds and settings.sgemm_rate:
        rows[LAZYEIN].machine_limit = 2 * case.multiply_adds(settings) / settings.sgemm_rate
    for row in rows.values():
        if own and row.value is not None and row.contender != LAZYEIN:
            row.ratio = row.value / own
        if case.limit is not None and not is_peer(row.contender):
            row.target = f"< {case.meter.show(case.limit)}"
            row.met = row.value is not None and row.value < case.limit
    for speedup in case.speedups:
        if own is None or own >= speedup.floor:
            _judge(speedup, [rows[name] for name in speedup.over if name in rows])
    return list(rows.values())


def _slowest_variant(rows: Iterable[Row], spread: float) -> float | None:
    """Its reading. Each variant also gets its target."""
    variants = [(row.value, row) for row in rows if not is_peer(row.contender) and row.value is not None]
    values = [value for value, _ in variants]
    for value, row in variants:
        row.target, row.met = f"{value / min(values):.2f}× the best, ≤ {spread}×", value <= spread * min(values)
    return max(values, default=None)


def _measure(case: Case, settings: Settings, name: str, tolerance: float) -> Row:
    ours = not is_peer(name)
    try:
        reading = case.meter.read(partial(case.build, settings), name)
    except InfeasibleError as error:
        return Row(name, problem=f"skipped: {error}")
    except ModuleNotFoundError as error:
        return Row(name, problem=f"missing: {error}", failed=ours)
    except Exception as error:
        if ours:
            traceback.print_exc()
        return Row(name, problem=f"FAILED: {type(error).__name__}: {error}", failed=ours)
    if reading.error <= tolerance:  # False for NaN.
        return Row(name, reading)
    return Row(name, reading, problem=f"FAILED: error above {tolerance:.0e}", failed=ours)


def _judge(speedup: Speedup, rivals: list[Row]) -> None:
    """Put the target on the row of the fastest rival that ran."""
    if measured := [(row.value, row) for row in rivals if row.value is not None]:
        _, fastest = min(measured, key=lambda pair: pair[0])
        fastest.target = f"≥ {speedup.factor:.2g}×"
        fastest.met = fastest.ratio is not None and fastest.ratio >= speedup.factor

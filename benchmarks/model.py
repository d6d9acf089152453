"""What a benchmark consists of: suites of cases, each with a workload, a meter and targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

FULL_SIZE = 16_384
LAZYEIN = "lazyein"

Call = Callable[[], Any]


def is_peer(contender: str) -> bool:
    """Variants of lazyein, such as "lazyein, tiled", are not peers: they always run and must be accurate."""
    return not contender.startswith(LAZYEIN)


class InfeasibleError(Exception):
    """A contender cannot take part on this machine, which is no failure."""


@dataclass(frozen=True)
class Settings:
    size: int = FULL_SIZE
    data: Path | None = None
    peers: bool = True
    sgemm_rate: float | None = None  # Floating-point operations a second.

    def scaled(self, full: int) -> int:
        """What a size that is `full` by default becomes under `--size`."""
        return full * self.size // FULL_SIZE


@dataclass(frozen=True)
class Workload:
    """Calls that compute the same result from the same inputs. Building one imports and runs no peer."""

    contenders: Mapping[str, Call]
    error: Callable[[Any], float]  # Of a contender's result, against float64.
    tolerance: float = 1e-6
    preparations: Mapping[str, Call] = field(default_factory=dict)  # Run unmeasured, before the contender so named.

    def prepare(self, contender: str) -> Call:
        if contender in self.preparations:
            self.preparations[contender]()
        return self.contenders[contender]


@dataclass(frozen=True)
class Reading:
    value: float
    error: float
    cores: float | None = None  # CPU time over wall time.


@dataclass(frozen=True)
class Meter:
    read: Callable[[Callable[[], Workload], str], Reading]  # Takes a workload's builder and a contender's name.
    show: Callable[[float], str]


@dataclass(frozen=True)
class Speedup:
    """lazyein is at least `factor` times as fast as the fastest of `over`."""

    factor: float
    over: tuple[str, ...]
    floor: float = 0.0  # No target applies where lazyein's own reading is below this.


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[Settings], Workload]  # Must pickle if the meter starts a process.
    meter: Meter
    speedups: tuple[Speedup, ...] = ()
    limit: float | None = None  # On lazyein's own reading, in the meter's unit.
    multiply_adds: Callable[[Settings], float] | None = None  # What the work needs, with a float64 one as two.
    spread: float | None = None  # Each variant of lazyein is within this of their best, and the slowest stands for all.


@dataclass(frozen=True)
class Suite:
    title: str
    description: str
    cases: tuple[Case, ...]

    def select(self, substrings: Sequence[str] | None) -> Self:
        """The cases whose "title: name" holds any of `substrings`, ignoring case; all of them for `None`."""
        wanted = [substring.casefold() for substring in substrings or [""]]
        cases = (case for case in self.cases if any(s in f"{self.title}: {case.name}".casefold() for s in wanted))
        return replace(self, cases=tuple(cases))

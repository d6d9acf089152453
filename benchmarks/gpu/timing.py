"""Timing calls whose work a device finishes after they have returned."""

import time
from collections.abc import Callable

import torch

from ..model import Call, Meter, Reading, Workload

# Calls repeat until they have taken this long.
SECONDS = 0.5


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds_of(call: Call) -> float:
    _wait()
    start = time.perf_counter()
    call()
    _wait()
    return time.perf_counter() - start


def best_seconds(call: Call, share: float = 1) -> float:
    """Of calls that take this share of the usual time together."""
    times = [seconds_of(call)]
    while sum(times) < share * SECONDS:
        times.append(seconds_of(call))
    return min(times)


def _warm_time(build: Callable[[], Workload], contender: str) -> Reading:
    workload = build()
    call = workload.prepare(contender)
    error = workload.error(call())
    return Reading(best_seconds(call), error)


WARM_TIME = Meter(_warm_time, lambda seconds: f"{seconds * 1e3:.4g} ms")

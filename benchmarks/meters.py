"""The ways to measure a contender: warm time, first-call time and peak memory."""

import time
from collections.abc import Callable
from functools import partial

from .isolation import call_in_fresh_process
from .model import Call, Meter, Reading, Workload

MIN_RUNS = 5  # Enough to step over a neighbour's burst of work...
MIN_SECONDS = 0.7
MAX_SECONDS = 2.5  # ...which a slow contender averages out within fewer.


def best_time(call: Call, least: float = MIN_SECONDS) -> tuple[float, float]:
    """The shortest of several calls in seconds, and the number of cores that they kept busy."""
    times: list[float] = []
    spent = 0.0
    cpu_start = time.process_time()
    while spent < least or (len(times) < MIN_RUNS and spent < MAX_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return min(times), (time.process_time() - cpu_start) / spent


def _warm_time(build: Callable[[], Workload], contender: str, least: float = MIN_SECONDS) -> Reading:
    workload = build()
    call = workload.prepare(contender)
    error = workload.error(call())
    seconds, cores = best_time(call, least)
    return Reading(seconds, error, cores)


def _one_run_time(build: Callable[[], Workload], contender: str) -> Reading:
    """For calls that take long enough to time once. The workload's preparation does the warming up."""
    workload = build()
    call = workload.prepare(contender)
    start, cpu_start = time.perf_counter(), time.process_time()
    result = call()
    seconds, busy = time.perf_counter() - start, time.process_time() - cpu_start
    return Reading(seconds, workload.error(result), busy / seconds)


def _first_call_time(build: Callable[[], Workload], contender: str) -> Reading:
    call = call_in_fresh_process(build, contender)
    return Reading(call.seconds, call.error)


def _peak_memory(build: Callable[[], Workload], contender: str) -> Reading:
    call = call_in_fresh_process(build, contender)
    return Reading(call.added_bytes, call.error)


def _show_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


WARM_TIME = Meter(_warm_time, _show_seconds)
QUICK_TIME = Meter(partial(_warm_time, least=MIN_SECONDS / 4), _show_seconds)  # For suites of hundreds of rows.
ONE_RUN_TIME = Meter(_one_run_time, _show_seconds)
FIRST_CALL_TIME = Meter(_first_call_time, _show_seconds)
PEAK_MEMORY = Meter(_peak_memory, lambda size: f"{size / 1e6:.0f} MB")

"""Whether the planner's estimates are true, and whether it picks the right backend."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import lazyein as le
from lazyein.backends.skipping.skipping import Skipping
from lazyein.runtime.execution import Running

from .. import jobs
from ..kernel_product import KernelProduct, forced
from ..kernels import GAUSSIAN
from ..meters import QUICK_TIME, WARM_TIME
from ..model import LAZYEIN, Call, Case, InfeasibleError, Meter, Reading, Settings, Speedup, Suite, Workload

BACKENDS = ("llvm", "tiled", "dense")
BEST_FORCED = Speedup(1 / 1.3, tuple(map(forced, BACKENDS)))
# The jobs' sizes are divided by this to compare the backends, which are far apart at full size.
DIVISOR = 16
RUNS, LEAST_SECONDS = 4, 2e-3


def _gaussian(n: int, settings: Settings) -> Workload:
    return KernelProduct.random(GAUSSIAN, n, 3).workload(*BEST_FORCED.over)


def _first_spelling(job: jobs.Job, settings: Settings) -> Workload:
    work = jobs.workload(job, settings)
    return replace(work, contenders={LAZYEIN: next(iter(work.contenders.values()))})


def _on_backend(backend: str, call: Call) -> Any:
    try:
        with le.options(backend=backend, max_memory="2GB"):
            return call()
    except (le.MemoryBudgetError, le.BackendError) as error:
        raise InfeasibleError(type(error).__name__) from error


def _on_each_backend(job: jobs.Job, settings: Settings) -> Workload:
    work = _first_spelling(job, replace(settings, size=settings.size // DIVISOR))
    calls = {forced(backend): partial(_on_backend, backend, work.contenders[LAZYEIN]) for backend in BACKENDS}
    return replace(work, contenders={**work.contenders, **calls})


def _worst_estimate(build: Callable[[], Workload], contender: str) -> Reading:
    """The greatest factor between a step's best time and its estimate, which is for skipping nothing."""
    work, times = build(), defaultdict(list)

    def timed(running: Running, inputs: Any) -> Any:
        step = running.step._executable
        step = step._plain if isinstance(step, Skipping) else step
        start, results = time.perf_counter(), step.run(inputs)
        times[step].append(time.perf_counter() - start)
        return results

    with mock.patch.object(Running, "compute", timed):
        results = [work.contenders[contender]() for _ in range(RUNS)]
    pairs = [sorted((step.seconds, min(each))) for step, each in times.items()]
    worst = max((long / short for short, long in pairs if long > LEAST_SECONDS), default=1.0)
    return Reading(worst, work.error(results[-1]))


_ESTIMATE = Meter(_worst_estimate, "{:.2f}×".format)

SUITE = Suite(
    "Planner",
    f'`backend="auto"` runs against each forced backend, on the first spelling of each job at 1/{DIVISOR} of its size. '
    "An estimate's figure is the worst factor between a step's time and its estimate, at full size, among the steps "
    f"over {LEAST_SECONDS * 1e3:g} ms.",
    (
        *(
            Case(f"choice, Gaussian, d = 3, n = {n:,}", partial(_gaussian, n), WARM_TIME, (BEST_FORCED,))
            for n in (300, 1000, 3000, 10_000)
        ),
        *(Case(f"choice, {job.name}", partial(_on_each_backend, job), QUICK_TIME, (BEST_FORCED,)) for job in jobs.JOBS),
        *(Case(f"estimate, {job.name}", partial(_first_spelling, job), _ESTIMATE, limit=2.0) for job in jobs.JOBS),
    ),
)

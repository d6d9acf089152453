"""Runs the tests in several processes, since compiling kernels is most of their time."""

import os
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack

from .deadline import Command, run_until

# The property tests that try every backend. They run last, so a deadline costs them first.
PROPERTIES = ("random_formulas", "random_reductions", "hard_inputs", "random_gradient_modes", "random_trees")
KERNELS = (
    *("tests/backends", "--ignore=tests/backends/llvm", "tests/runtime/test_gradients.py"),
    *("tests/frontend/test_everyday_functions.py", "tests/frontend/test_bessel.py"),
    *(f"tests/properties/test_{name}.py" for name in PROPERTIES),
    *("-k", "triton or properties"),
)
# Nodes, solvers, GPs, trees and the far field, on tensors of the device.
WHOLE_LIBRARY = ("tests/devices", "--ignore=tests/devices/test_gpu_check.py")
# Each process holds a CUDA context of some hundred megabytes.
MAX_PROCESSES = 16
# Of the processes, one in so many takes the whole library's tests, which compile fewer kernels.
LIBRARY_SPACING = 4


def _shards(device: str) -> list[Command]:
    processes = min(MAX_PROCESSES, len(os.sched_getaffinity(0)))
    library = max(processes // LIBRARY_SPACING, 1)
    pytest = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
    pytest += ("--continue-on-collection-errors",)
    variables = {"OMP_NUM_THREADS": "1", "LAZYEIN_DEVICE": device, "LAZYEIN_THOROUGH": "1"}
    return [
        Command((*pytest, *paths), {**variables, "LAZYEIN_SHARD": f"{shard}/{count}"})
        for paths, count in ((KERNELS, max(processes - library, 1)), (WHOLE_LIBRARY, library))
        for shard in range(count)
    ]


def run_tests(device: str, deadline: float) -> bool:
    """Whether all passed in time. Prints a line of totals, and the output of any process that failed."""
    start, totals = time.monotonic(), Counter[str]()
    with ExitStack() as stack:
        shards = [shard._replace(output=stack.enter_context(tempfile.TemporaryFile("w+"))) for shard in _shards(device)]
        statuses = run_until(deadline, shards)
        for shard, status in zip(shards, statuses, strict=True):
            shard.output.seek(0)
            output = shard.output.read()
            if status != 0:
                print(output, file=sys.stderr)
            last_line = output.strip().rpartition("\n")[2]
            for number, outcome in re.findall(r"(\d+) (passed|failed|skipped|error)", last_line):
                totals[outcome] += int(number)
    counts = ", ".join(f"{number} {outcome}" for outcome, number in totals.items()) or "NONE RAN"
    print(f"\n## Tests\n\n{counts}, in {time.monotonic() - start:.0f} s on {len(shards)} processes.", flush=True)
    if unfinished := statuses.count(None):
        print(f"{unfinished} of the processes were STOPPED before their last test.", flush=True)
    return all(status == 0 for status in statuses)

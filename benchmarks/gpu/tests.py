"""Runs the backend tests in several processes, since compiling kernels is most of their time."""

import os
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATHS = ("tests/backends", "tests/properties", "tests/runtime/test_gradients.py", "--ignore=tests/backends/llvm")
# Each process holds a CUDA context of some hundred megabytes.
MAX_PROCESSES = 12
# Of the check's 8 minutes, this leaves 3 for the benchmark and its peers' compilers.
SECONDS = 300


def _run_shard(shard: int, shards: int) -> tuple[bool, str]:
    environment = {**os.environ, "LAZYEIN_SHARD": f"{shard}/{shards}", "OMP_NUM_THREADS": "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *PATHS,
        "-k",
        "triton or random",
    ]
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired as stopped:
        return False, f"{(stopped.stdout or b'').decode()}\nShard {shard} was stopped after {SECONDS} s: 1 unfinished"
    return done.returncode == 0, done.stderr + done.stdout


def run_tests() -> bool:
    """Whether all passed. Prints a line of totals, and the output of any process that failed."""
    shards, start = min(MAX_PROCESSES, len(os.sched_getaffinity(0))), time.monotonic()
    with ThreadPoolExecutor(shards) as pool:
        results = list(pool.map(partial(_run_shard, shards=shards), range(shards)))
    totals: Counter[str] = Counter()
    for passed, output in results:
        if not passed:
            print(output, file=sys.stderr)
        last_line = output.strip().rpartition("\n")[2]
        for number, outcome in re.findall(r"(\d+) (passed|failed|skipped|error|unfinished)", last_line):
            totals[outcome] += int(number)
    counts = ", ".join(f"{number} {outcome}" for outcome, number in totals.items()) or "NONE RAN"
    print(f"- Tests: {counts}, in {time.monotonic() - start:.0f} s on {shards} processes", flush=True)
    return all(passed for passed, _ in results)

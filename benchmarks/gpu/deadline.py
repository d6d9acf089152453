"""Runs processes until a deadline. A hang, or a fault that ends a CUDA context, then costs only one part."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

ROOT = Path(__file__).parents[2]
# A process is interrupted this long before its deadline, so that pytest can still print its totals.
GRACE_SECONDS = 5


class Command(NamedTuple):
    arguments: Sequence[str]
    variables: Mapping[str, str] = {}
    output: IO[str] | None = None  # By default, this process's own.


def run_until(deadline: float, commands: Sequence[Command]) -> list[int | None]:
    """Their exit statuses, with None for one that was stopped. They run at once, and `deadline` is monotonic."""
    with ExitStack() as stack:
        processes = []
        for arguments, variables, output in commands:
            environment = {**os.environ, **variables}
            processes.append(
                subprocess.Popen(arguments, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0)
            )
            stack.callback(_kill, processes[-1])
        statuses = _statuses_at(deadline - GRACE_SECONDS, processes)
        for process in processes:
            process.send_signal(signal.SIGINT)
        _statuses_at(deadline, processes)
    return statuses


def _statuses_at(moment: float, processes: Sequence[subprocess.Popen[bytes]]) -> list[int | None]:
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(moment - time.monotonic(), 0))
    return [process.poll() for process in processes]


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With the compilers that it has started. One that is stuck in the driver is not waited for."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(0.1)

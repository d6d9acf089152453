"""Running a kernel's worker on several threads."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from lazyein.backends import openmp

Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _openmp() -> Callable[..., Any] | None:
    """The entry point of the OpenMP runtime that torch has loaded, if it has.

    Torch's threads spin for a while after each of its operations. Threads of our own would compete with them for
    the cores, and take some 50 µs to start.
    """
    if (parallel := openmp.symbol("GOMP_parallel")) is not None:
        parallel.argtypes, parallel.restype = [Worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def run_on_threads(worker: Any, arguments: int, count: int) -> None:
    """Call the worker on up to `count` threads, this one among them, and wait. The GIL is released meanwhile."""
    if count == 1:
        worker(arguments)
    elif openmp.is_usable() and (parallel := _openmp()) is not None:
        parallel(worker, arguments, count, 0)
    else:
        helpers = [threading.Thread(target=worker, args=(arguments,)) for _ in range(count - 1)]
        for helper in helpers:
            helper.start()
        try:
            worker(arguments)
        finally:  # even on Ctrl-C, since the caller is about to free what they write to
            for helper in helpers:
                helper.join()

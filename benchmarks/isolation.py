"""Runs one call in a fresh process, and watches that process's memory from outside."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import psutil

from .model import Call, Workload

POLL_SECONDS = 0.002  # A process can touch only a few megabytes of new pages in this time.


@dataclass(frozen=True)
class FreshCall:
    seconds: float
    added_bytes: int  # Peak resident memory during the call, less that just before it.
    error: float


def call_in_fresh_process(build: Callable[[], Workload], contender: str) -> FreshCall:
    """Imports, inputs and the accuracy check are outside the measurement; compilation is inside."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as pool:
        child = psutil.Process(pool.submit(_Child.prepare, build, contender, cache).result())
        before = peak = child.memory_info().rss
        running, finished = pool.submit(_Child.run), False
        while not finished:
            finished = bool(wait([running], POLL_SECONDS).done)
            peak = max(peak, child.memory_info().rss)
        return FreshCall(running.result(), peak - before, pool.submit(_Child.check).result())


class _Child:
    """The fresh process's three steps, and what it keeps between them."""

    workload: Workload
    call: Call
    result: Any

    @classmethod
    def prepare(cls, build: Callable[[], Workload], contender: str, empty_folder: str) -> int:
        os.environ["KEOPS_CACHE_FOLDER"] = empty_folder  # Otherwise a formula is new to KeOps only once.
        cls.workload = build()
        cls.call = cls.workload.prepare(contender)
        return os.getpid()

    @classmethod
    def run(cls) -> float:
        start = time.perf_counter()
        cls.result = cls.call()
        return time.perf_counter() - start

    @classmethod
    def check(cls) -> float:
        return cls.workload.error(cls.result)

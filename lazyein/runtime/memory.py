"""The memory budget."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from lazyein._options import Options, current_options, format_bytes, options
from lazyein.errors import MemoryBudgetError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def budget_for(settings: Options, device: torch.device) -> int:
    """By default a third of the total, not of what is free, so that plans are repeatable."""
    return settings.max_memory or _total_memory(device) // 3


class _Outer(threading.local):
    budget = 0


_outer = _Outer()


@contextmanager
def narrowed(budget: int, device: torch.device) -> Iterator[None]:
    """A smaller budget for the evaluations that a node's own route starts, while it holds memory itself."""
    previous = _outer.budget
    _outer.budget = previous or budget_for(current_options(), device)
    try:
        with options(max_memory=budget):
            yield
    finally:
        _outer.budget = previous


def backward_budget(budget: int) -> int:
    """By the time of a backward pass, the routes around an evaluation have let go of most of what they held."""
    return max(budget, _outer.budget // 2)


@cache
def _total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    import psutil  # here, so that a machine that only computes on a GPU needs none

    limits = [psutil.virtual_memory().total]
    for path in map(Path, _CONTAINER_LIMITS):
        try:
            limits.append(int(path.read_text()))
        except (OSError, ValueError):  # no container, or no limit
            continue
    return min(limits)


def over_budget(what: str, needed: int, budget: int) -> MemoryBudgetError:
    return MemoryBudgetError(
        f"{what} needs {format_bytes(needed)}, and max_memory is {format_bytes(budget)}. "
        "Write a large result with .save(path), .blocks() or .evaluate(out=...), evaluate a slice or a reduction, "
        "or set a larger budget with le.options(max_memory=...)."
    )

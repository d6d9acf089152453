"""The memory budget."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, cast

import torch

from lazyein._options import Options, current_options, format_bytes, options
from lazyein.errors import MemoryBudgetError
from lazyein.runtime.eager import F

_STREAM = "Write a large result with .save(path), .blocks() or .evaluate(out=...), evaluate a slice or a reduction"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def budget_for(settings: Options, device: torch.device) -> int:
    """By default a third of the total, not of what is free, so that plans are repeatable."""
    return settings.max_memory or _total_memory(device) // 3


def current_budget(device: torch.device) -> int:
    return budget_for(current_options(), device)


def require_room(what: str, needed: int, device: torch.device) -> None:
    if needed > (budget := current_budget(device)):
        raise over_budget(what, needed, budget)


class _Outer(threading.local):
    budget = 0


_outer = _Outer()


@contextmanager
def narrowed(budget: int, device: torch.device) -> Iterator[None]:
    """A smaller budget for the evaluations that a node's own route starts, while it holds memory itself."""
    previous = _outer.budget
    _outer.budget = previous or current_budget(device)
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
        with suppress(OSError, ValueError):  # no container, or no limit
            limits.append(int(path.read_text()))
    return min(limits)


def over_budget(what: str, needed: int, budget: int, remedy: str = _STREAM) -> MemoryBudgetError:
    limit = current_options().max_memory
    had = "max_memory is" if limit is None or limit <= budget else f"its share of max_memory ({format_bytes(limit)}) is"
    error = MemoryBudgetError(
        f"{what} needs {format_bytes(needed)}, and {had} {format_bytes(budget)}. "
        f"{remedy}, or set a larger budget with le.options(max_memory=...)."
    )
    error._shortage = what, needed, budget
    return error


def advising(remedy: str) -> Callable[[F], F]:
    """For a function whose evaluations the user does not see: its budget errors say what its caller can do."""

    def decorate(function: F) -> F:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except MemoryBudgetError as error:
                if error._shortage is not None:
                    error.args = over_budget(*error._shortage, remedy).args
                raise

        return cast(F, call)

    return decorate

"""Evaluation options, local to each thread."""

from __future__ import annotations

import math
import numbers
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

BACKENDS = ("auto", "llvm", "triton", "tiled", "dense")
SOLVERS = ("auto", "direct", "iterative")

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*((?:[kmgt]i?)?)b?\s*", re.IGNORECASE)


class Options(NamedTuple):
    """What an evaluation reads. A `max_memory` of None stands for the device's default."""

    max_memory: int | None = None
    backend: str = "auto"
    progress: bool | None = None
    group: Any = None
    solver: str = "auto"


class _State(threading.local):
    def __init__(self) -> None:
        self.options = Options()  # torch.compile 2.11 would read a default on the class in place of this


_state = _State()


def current_options(**changes: Any) -> Options:
    """This thread's options, with `changes` checked and applied."""
    if not changes:
        return _state.options
    if unknown := [name for name in changes if name not in Options._fields]:
        raise TypeError(f"unknown option {min(unknown)!r}. The options are {', '.join(Options._fields)}.")
    if changes.get("max_memory") is not None:
        changes["max_memory"] = parse_bytes(changes["max_memory"])
    if changes.get("backend", "auto") not in BACKENDS:
        raise ValueError(f"unknown backend {changes['backend']!r}. Choose one of {', '.join(BACKENDS)}.")
    if changes.get("solver", "auto") not in SOLVERS:
        raise ValueError(f"unknown solver {changes['solver']!r}. Choose one of {', '.join(SOLVERS)}.")
    if not isinstance(changes.get("progress"), bool | None):
        raise ValueError(f"progress must be True, False or None, not {changes['progress']!r}.")
    group, distributed = changes.get("group"), torch.distributed
    if group is not None and not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
        raise TypeError(f"group must be a torch.distributed process group of this rank, not {group!r}.")
    return _state.options._replace(**changes)


@contextmanager
def options(**changes: Any) -> Iterator[None]:
    """Set options for the evaluations that this thread starts inside the block, and for their backward passes.

    Args:
        max_memory: Bytes, or text such as "512MB" or "2 GiB". Bounds what an evaluation allocates.
        backend: "auto", "llvm", "triton", "tiled" or "dense".
        progress: Whether to show a bar. With None, one appears on a terminal or in a notebook after 2 s.
        group: A `torch.distributed` process group whose ranks share the work. Each must do the same evaluations.
        solver: "auto", "direct" (structure or a factorisation) or "iterative". A named kind runs or raises.
    """
    with use_options(current_options(**changes)):
        yield


class use_options:
    """Sets options that are checked already. A class, since a warm call would notice a generator's microsecond."""

    def __init__(self, settings: Options) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        self._previous, _state.options = _state.options, self._settings

    def __exit__(self, *_: object) -> None:
        _state.options = self._previous


def parse_bytes(size: object) -> int:
    """A positive number of bytes, from a number or from text such as "512MB"."""
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        size = float(found[1]) * _UNITS[found[2].lower()]
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not 1 <= float(size) < math.inf:
        raise ValueError(f'max_memory must be a positive number of bytes, or text such as "512MB", not {size!r}.')
    return int(size) if isinstance(size, int) else int(float(size))


def format_bytes(size: float) -> str:
    """Three significant digits and a decimal unit."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"

"""The OpenMP runtime that torch has loaded, and what a fork does to it.

A child inherits GNU's runtime with its record of a pool of threads, but not the threads, and waits for them for ever.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

# Linux's flag for a process that was forked, and has run no new program since.
PF_FORKNOEXEC = 0x40
OMP_PAUSE_SOFT = 1


def symbol(name: str) -> Any:
    """A function of the runtime, or None."""
    with suppress(AttributeError, OSError, TypeError):
        return getattr(ctypes.CDLL(None), name)
    return None


def _was_forked() -> bool:
    with suppress(OSError):
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & PF_FORKNOEXEC)
    return False


# LLVM's runtime and Intel's have GNU's functions too, and renew their own pools.
_IS_GNU = symbol("GOMP_parallel") is not None and symbol("__kmpc_fork_call") is None
# The process whose pool is known to be alive or empty.
_sound_process = None if _was_forked() else os.getpid()
_forking = threading.local()


def is_usable() -> bool:
    return not _IS_GNU or _sound_process == os.getpid()


def avoiding_dead_threads() -> AbstractContextManager[None]:
    """Within this, torch's operations use no pool that a fork may have left behind."""
    return nullcontext() if is_usable() or torch.get_num_threads() == 1 else _on_one_thread()


@contextmanager
def _on_one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _release_pool() -> None:
    """End the forking thread's pool. Parent and child each start a new one when they next need it."""
    pause = symbol("omp_pause_resource_all")
    _forking.has_no_pool = pause is not None and is_usable() and pause(OMP_PAUSE_SOFT) == 0


def _enter_child() -> None:
    global _sound_process
    _sound_process = os.getpid() if _forking.has_no_pool else None


if _IS_GNU and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_release_pool, after_in_child=_enter_child)

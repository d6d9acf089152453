"""Refining the heuristic's tile sizes by timing a few of its neighbours.

Tile sizes set the order of a sum, and timings vary, so a tuned process may differ from the next in the last bits.
Tuning is therefore off unless LAZYEIN_AUTOTUNE=1.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch

from lazyein.backends.triton.compilation import KernelError
from lazyein.backends.triton.tiling import Tiles

# The best of this many runs counts, after one that compiles. They stop early once they have taken this long.
RUNS = 3
SECONDS_PER_CANDIDATE = 0.1
# A neighbour must win by more than timings usually vary.
MARGIN = 0.95
MAX_CHOICES = 512

_choices: dict[Hashable, Tiles] = {}


def is_enabled() -> bool:
    return os.environ.get("LAZYEIN_AUTOTUNE") == "1" and not torch.are_deterministic_algorithms_enabled()


def best_tiles(
    key: Hashable, candidates: Sequence[Tiles], run: Callable[[Tiles], object], device: torch.device
) -> Tiles:
    """The fastest candidate, found once for each key. The first is the default."""
    if key not in _choices:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return candidates[0]
        times = [_best_time(partial(run, tiles), device) for tiles in candidates]
        times[0] *= MARGIN
        if len(_choices) >= MAX_CHOICES:
            _choices.clear()
        _choices[key] = candidates[times.index(min(times))]
    return _choices[key]


def _best_time(call: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    wait = torch.get_device_module(device).synchronize
    try:
        call()
    except KernelError:  # such as too little shared memory
        return math.inf
    while len(times) < RUNS and sum(times) < SECONDS_PER_CANDIDATE:
        wait(device)
        start = time.perf_counter()
        call()
        wait(device)
        times.append(time.perf_counter() - start)
    return min(times)

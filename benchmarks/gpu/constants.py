"""Fits the cost model's constants to this card, and prints them beside those in use."""

import math
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor

import lazyein as le
from lazyein.backends.tiled.estimates import CACHE_BYTES, GPU_RATES
from lazyein.backends.triton import timing
from lazyein.formula.ops import OPS
from lazyein.runtime.planner import make_plan

from .. import data
from ..kernels import GAUSSIAN, WAVE
from ..model import Call, Settings
from .timing import best_seconds, seconds_of

# Sizes at which a call takes some milliseconds.
ENTRIES, SIDE, POINTS, STORED_SIDE, TOKENS = 2**28, 4096, 200_000, 16_384, 8192
# So many short calls are timed together.
CALLS = 200
# A fit looks this many times below and above the constant in use.
RANGE = 1e3
# Each timing takes this share of a benchmark's, since there are twenty.
SHARE = 0.2

Fits = Iterator[tuple[str, float]]
_best = partial(best_seconds, share=SHARE)


def _each(call: Call, before: Call = int) -> float:
    """The time of one of many calls. They are queued while a long call `before` runs, which hides the host's time."""
    return max(_best(lambda: (before(), [call() for _ in range(CALLS)])) - _best(before), 0) / CALLS


def _torch_rates(device: torch.device, settings: Settings) -> Fits:
    tiny, cached, large = (
        torch.rand(max(n, 1), device=device) for n in (1, settings.scaled(CACHE_BYTES // 4), settings.scaled(ENTRIES))
    )
    matrix = torch.rand(2 * [max(settings.scaled(SIDE), 1)], device=device)
    yield "call", _each(tiny.neg)
    yield "multiply_add", _best(lambda: matrix @ matrix) / len(matrix) ** 3

    def busy() -> list[Tensor]:
        return [matrix @ matrix for _ in range(4)]

    copying = _each(cached.neg, busy)
    yield "byte", copying / cached.nbytes
    yield "uncached_slowdown", _best(large.neg) / large.nbytes / max(copying / cached.nbytes, 1e-30)
    yield "operation", max(_each(cached.sin, busy) - copying, 0) / len(cached) / (OPS["sin"].cost - OPS["neg"].cost)


def _fitted(name: str, call: Call, known: dict[str, float]) -> float:
    """The value of a constant at which the estimate of the call's kernels is their time. It joins those `known`."""
    make_plan.cache_clear()
    with mock.patch.object(timing, "kernel_seconds", wraps=timing.kernel_seconds) as estimated:
        call()
    nests, seconds = dict.fromkeys(each.args[0] for each in estimated.call_args_list), _best(call)

    def misfit(value: float) -> float:
        with mock.patch.multiple(timing, **{**known, name: value}):
            return abs(math.log(sum(map(timing.kernel_seconds, nests)) / seconds))

    low, high = getattr(timing, name) / RANGE, getattr(timing, name) * RANGE
    for _ in range(3):  # An estimate may be flat over much of the range, so a grid is refined around its best point.
        step = (high / low) ** (1 / 16)
        best = min((low * step**n for n in range(17)), key=misfit)
        low, high = best / step, best * step
    known[name] = best
    return best


def _kernel_constants(device: torch.device, settings: Settings) -> Fits:
    n, side, tokens = (max(settings.scaled(size), 16) for size in (POINTS, STORED_SIDE, TOKENS))
    x, y, v, bias = (tensor.to(device) for tensor in data.normal((n, 3), (n, 3), (n, 1), (2 * side,)))
    stored, (q, k) = torch.rand(side, side, device=device), torch.rand(2, 4, tokens, 128, device=device).bfloat16()
    small, weights, known = GAUSSIAN.lazy(x[:16], y[:16]), v[:16], dict[str, float]()
    bias.requires_grad_()

    with le.options(backend="triton"):
        small @ weights  # The first kernel also builds Triton's own helpers.
        yield "COMPILE_SECONDS", seconds_of(lambda: WAVE.lazy(x[:16], y[:16]) @ weights)
        yield "LAUNCH_SECONDS", _each(lambda: small @ weights)
        yield "FINISH_SECONDS", _each(weights.sum)
        gathered = le.ein(lambda i, j: (bias[i + j] * v[i % n, 0]).sin(), shape=(side, side)).sum(1).evaluate()
        calls = {
            "SECONDS_PER_INSTRUCTION": lambda: GAUSSIAN.lazy(x, y) @ v,
            "CPU_COST_PER_INSTRUCTION": lambda: WAVE.lazy(x, y) @ v,
            "SECONDS_PER_BYTE": lambda: le.ein(lambda i, j: stored[i, j].abs()).sum(0).evaluate(),
            "TENSOR_CORE_SPEEDUP": lambda: le.ein(lambda h, i, j: torch.dot(q[h, i], k[h, j])).amax(2).evaluate(),
            "SECONDS_PER_ATOMIC": lambda: torch.autograd.grad(gathered.sum(), bias, retain_graph=True),
        }
        for name, call in calls.items():
            yield name, _fitted(name, call, known)


def report(device: torch.device, settings: Settings) -> bool:
    """Whether all could be fitted."""
    print("\n## The cost model's constants\n\nEach is fitted to one workload, given those above it.\n")
    print("| Where | Constant | In use | On this card |\n| --- | --- | --- | --- |", flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder),
    ):  # a cold compile
        return all(
            [
                _print("`GPU_RATES`", GPU_RATES, partial(_torch_rates, device, settings)),
                _print("`backends/triton/timing.py`", timing, partial(_kernel_constants, device, settings)),
            ]
        )


def _print(where: str, owner: object, fit: Callable[[], Fits]) -> bool:
    try:
        for name, value in fit():
            print(f"| {where} | {name} | {getattr(owner, name):.3g} | {value:.3g} |", flush=True)
    except Exception as error:
        traceback.print_exc()
        print(f"| {where} | the others | | FAILED: {type(error).__name__} |", flush=True)
        return False
    return True

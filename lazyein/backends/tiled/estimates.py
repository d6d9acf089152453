"""The time and memory that a torch program takes, for given lengths of its variables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lazyein.backends.tiled.program import Instruction, TorchProgram
from lazyein.formula.expr import Apply, Var
from lazyein.formula.ops import OPS

Lengths = Mapping[Var, int]


class Rates(NamedTuple):
    """What torch's work costs on one kind of device, in seconds."""

    call: float
    byte: float  # written or read, in cache
    operation: float  # for each unit of an op's cost
    multiply_add: float  # in BLAS
    uncached_slowdown: float  # of a tensor beyond CACHE_BYTES
    is_asynchronous: bool  # whether the device computes while the host makes the next call


# Fitted to Gaussian and Matérn products from n = 64 to 16,384, on two AMD Zen 5 cores. The slowdown is mostly the page
# faults of fresh memory.
CPU_RATES = Rates(
    call=4e-6, byte=4e-11, operation=2e-11, multiply_add=2e-11, uncached_slowdown=4, is_asynchronous=False
)
# Estimated from an A100's specifications, and not measured. Each byte that is made is also read, at 1.5 TB/s.
GPU_RATES = Rates(
    call=8e-6, byte=7e-13, operation=5e-14, multiply_add=1.2e-13, uncached_slowdown=2, is_asynchronous=True
)
CACHE_BYTES = 4 * 2**20
SECONDS_PER_CALL = CPU_RATES.call


def _count(variables: Iterable[Var], lengths: Lengths) -> int:
    return math.prod(lengths.get(var, var.size) for var in variables)


def _allocations(instruction: Instruction, lengths: Lengths) -> list[int]:
    return [_count(variables, lengths) * size for variables, size in instruction.makes]


def largest_tensor(program: TorchProgram, lengths: Lengths) -> int:
    return max((size for step in program.instructions for size in _allocations(step, lengths)), default=0)


def peak_bytes(program: TorchProgram, lengths: Lengths, keeps_all: bool = False) -> int:
    """The most that is allocated at once. Autograd `keeps_all` intermediate values, and makes their gradients."""
    sizes = [_allocations(instruction, lengths) for instruction in program.instructions]
    if keeps_all:
        return sum(map(sum, sizes)) + 3 * largest_tensor(program, lengths)
    live = peak = 0
    for made, frees in zip(sizes, program.frees, strict=True):
        peak = max(peak, live + sum(made))
        # An instruction that makes nothing returns a view, which keeps its operands alive.
        live += sum(made[:1]) - (sum(sum(sizes[dead][:1]) for dead in frees) if made else 0)
    return peak


def seconds(program: TorchProgram, lengths: Lengths) -> float:
    rates = CPU_RATES if program.device.type == "cpu" else GPU_RATES
    calls, work = 0, 0.0
    for instruction in program.instructions:
        node, made = instruction.node, _allocations(instruction, lengths)
        points = _count((*node.free, *node.binds), lengths)
        calls += instruction.calls
        if instruction.is_product:
            made = made[:1]
            work += points * rates.multiply_add * node.dtype.itemsize / 4
        elif made:
            work += points * rates.operation * (OPS[node.op].cost if isinstance(node, Apply) else 8)
        work += rates.byte * sum(size * (rates.uncached_slowdown if size > CACHE_BYTES else 1) for size in made)
    return max(calls * rates.call, work) if rates.is_asynchronous else calls * rates.call + work

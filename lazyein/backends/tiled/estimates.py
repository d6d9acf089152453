"""The time and memory that a torch program takes, for given lengths of its variables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from lazyein.backends.tiled.program import Instruction, TorchProgram
from lazyein.formula.expr import COMPARISONS, Apply, Expr, Reduce, Var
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


# For one core. Fitted to each torch call of the benchmark's jobs on AMD Zen 3, and rounded down for newer cores. The
# slowdown is mostly the page faults of fresh memory.
CPU_RATES = Rates(
    call=4e-6, byte=5.5e-11, operation=6e-11, multiply_add=2.2e-11, uncached_slowdown=8, is_asynchronous=False
)
# Estimated from an A100's specifications, and not measured. Each byte that is made is also read, at 1.5 TB/s.
GPU_RATES = Rates(
    call=8e-6, byte=7e-13, operation=5e-14, multiply_add=1.2e-13, uncached_slowdown=2, is_asynchronous=True
)
# From this size the C allocator maps fresh pages for each tensor. It is also about a GPU's L2 cache.
CACHE_BYTES = 32 * 2**20
# Torch gives each thread at least this many entries.
GRAIN = 2**15
# In the units of an op's cost, from the same fit: what torch does without vectors, or in several calls.
TORCH_COSTS = {
    **dict.fromkeys(("where", "cast", *COMPARISONS), 12),
    **dict.fromkeys(("argmax", "argmin", "shift", "wrap"), 22),
    **dict.fromkeys(("distance", "root", "drop_nan"), 40),
}
REDUCTION_COST, OTHER_COST = 4, 8
# Multiples of the real op's cost. Apart from arithmetic, torch's complex functions take one number at a time.
COMPLEX_ARITHMETIC, COMPLEX_FUNCTION = 8, 60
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
    is_cpu = program.device.type == "cpu"
    rates, threads = (CPU_RATES, torch.get_num_threads()) if is_cpu else (GPU_RATES, 1)
    calls, work = 0, 0.0
    for instruction in program.instructions:
        node, made = instruction.node, _allocations(instruction, lengths)
        points, own = _count((*node.free, *node.binds), lengths), 0.0
        if instruction.is_product:
            made, words = made[:1], node.dtype.itemsize / 4 * (2 if node.dtype.is_complex else 1)
            read = sum(_count(factor.free, lengths) for factor in instruction.operands) * node.dtype.itemsize
            own = points * words * rates.multiply_add + read * rates.byte
        elif made:
            own = points * rates.operation * (_cost_on_a_cpu(node) if is_cpu else _cost(node))
        own += rates.byte * sum(size * (rates.uncached_slowdown if size >= CACHE_BYTES else 1) for size in made)
        calls += instruction.calls
        work += own / min(threads, max(points // GRAIN, 1))
    return max(calls * rates.call, work) if rates.is_asynchronous else calls * rates.call + work


def _cost(node: Expr) -> float:
    return OPS[node.op].cost if isinstance(node, Apply) else REDUCTION_COST if isinstance(node, Reduce) else OTHER_COST


def _cost_on_a_cpu(node: Expr) -> float:
    if not isinstance(node, Apply | Reduce):
        return _cost(node)
    dtype, cost = node.args[-1].dtype, _cost(node)
    if node.label in TORCH_COSTS:
        return TORCH_COSTS[node.label]
    if dtype.is_complex:
        return cost * (COMPLEX_ARITHMETIC if cost < OPS["exp"].cost else COMPLEX_FUNCTION)
    return cost * max(dtype.itemsize / 4, 1)

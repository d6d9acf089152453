"""The time and memory that a torch program takes, for given lengths of its variables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from lazyein.backends.tiled.program import Instruction, TorchProgram
from lazyein.formula.expr import Apply, Var
from lazyein.formula.ops import OPS

Lengths = Mapping[Var, int]

# Fitted to Gaussian and Matérn products from n = 64 to 16,384, on two AMD Zen 5 cores.
SECONDS_PER_CALL = 4e-6
SECONDS_PER_BYTE = 4e-11  # written or read, in cache
SECONDS_PER_OPERATION = 2e-11  # for each unit of an op's cost
SECONDS_PER_MULTIPLY_ADD = 2e-11  # in BLAS
CACHE_BYTES = 4 * 2**20
UNCACHED_SLOWDOWN = 4  # mostly the page faults of fresh memory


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
    total = 0.0
    for instruction in program.instructions:
        node, made = instruction.node, _allocations(instruction, lengths)
        points = _count((*node.free, *node.binds), lengths)
        if instruction.is_product:
            made = made[:1]
            total += points * SECONDS_PER_MULTIPLY_ADD * node.dtype.itemsize / 4 + 3 * SECONDS_PER_CALL
        elif made:
            total += points * SECONDS_PER_OPERATION * (OPS[node.op].cost if isinstance(node, Apply) else 8)
        traffic = sum(size * (UNCACHED_SLOWDOWN if size > CACHE_BYTES else 1) for size in made)
        total += SECONDS_PER_CALL + traffic * SECONDS_PER_BYTE
    return total

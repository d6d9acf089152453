"""A scalar detour for the rare operands that a vector algorithm cannot handle."""

from collections.abc import Callable

from lazyein.backends.llvm.control import Variable, index, loop_range
from lazyein.backends.llvm.memory import on_stack
from lazyein.backends.llvm.vector import Vec, broadcast, where

# Branch weights that move the detour, and the register spills around its calls, out of the hot path.
_RARELY = [1, 10_000]


def patch_rare_lanes(usual: Vec, rare: Vec, scalar_function: Callable[..., Vec], *operands: Vec) -> Vec:
    """`usual`, with `scalar_function(*operands)` in the lanes where `rare` holds. Leaves the builder in a new block."""
    builder, result = usual.builder, Variable(usual)
    start = builder.block
    with builder.if_then(rare.any().value):
        start.terminator.set_weights(_RARELY)
        result.set(where(rare, _lane_by_lane(scalar_function, *broadcast(*operands)), usual))
    return result.get()


def _lane_by_lane(scalar_function: Callable[..., Vec], *operands: Vec) -> Vec:
    """A loop, since a call for each of 64 lanes would double a kernel's compile time."""
    first = operands[0]
    if first.lanes == 1:
        return scalar_function(*operands)
    arrays = [on_stack(operand) for operand in operands]
    with loop_range(first.builder, 0, first.lanes) as lane:
        arrays[0].store(lane, scalar_function(*(array.load(lane) for array in arrays)))
    return arrays[0].load(index(first.builder, 0), first.lanes)

"""A scalar detour for the rare operands that a vector algorithm cannot handle."""

from collections.abc import Callable

from llvmlite import ir

from lazyein.backends.llvm.vector import Vec, broadcast, where

# Branch weights that move the detour, and the register spills around its calls, out of the hot path.
_RARELY = [1, 10_000]


def patch_rare_lanes(usual: Vec, rare: Vec, scalar_function: Callable[..., Vec], *operands: Vec) -> Vec:
    """`usual`, with `scalar_function(*operands)` in the lanes where `rare` holds. Leaves the builder in a new block."""
    builder = usual.builder
    start = builder.block
    detour, done = builder.append_basic_block("rare"), builder.append_basic_block("usual")
    builder.cbranch(rare.any().value, detour, done).set_weights(_RARELY)

    builder.position_at_end(detour)
    patched = where(rare, _lane_by_lane(scalar_function, *broadcast(*operands)), usual)
    detour_end = builder.block
    builder.branch(done)

    builder.position_at_end(done)
    result = builder.phi(usual.value.type)
    result.add_incoming(usual.value, start)
    result.add_incoming(patched.value, detour_end)
    return Vec(builder, result, usual.dtype)


def _lane_by_lane(scalar_function: Callable[..., Vec], *operands: Vec) -> Vec:
    """A loop, since a call for each of 64 lanes would double a kernel's compile time."""
    first = operands[0]
    if first.lanes == 1:
        return scalar_function(*operands)
    builder, counter = first.builder, ir.IntType(32)
    with builder.goto_block(builder.function.entry_basic_block):
        builder.position_at_start(builder.block)
        arrays = [builder.alloca(first.value.type.element, first.lanes) for _ in operands]
    whole = [builder.bitcast(array, first.value.type.as_pointer()) for array in arrays]
    for operand, array in zip(operands, whole, strict=True):
        builder.store(operand.value, array, align=first.dtype.itemsize)
    start = builder.block
    loop, done = builder.append_basic_block("lane"), builder.append_basic_block("lanes_done")
    builder.branch(loop)

    builder.position_at_end(loop)
    lane = builder.phi(counter)
    slots = [builder.gep(array, [lane]) for array in arrays]
    result = scalar_function(*(Vec(builder, builder.load(slot), first.dtype) for slot in slots))
    builder.store(result.value, slots[0])
    following = builder.add(lane, counter(1))
    lane.add_incoming(counter(0), start)
    lane.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_unsigned("<", following, counter(first.lanes)), loop, done)

    builder.position_at_end(done)
    return Vec(builder, builder.load(whole[0], align=first.dtype.itemsize), first.dtype)

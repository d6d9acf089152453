"""The device functions that generated kernels call. `interpreted.py` has a stand-in for each."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.jit
def exp2(x):
    """One instruction. Results below 2⁻¹²⁶ become 0."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def reciprocal(x):
    """One instruction, for an x between 2⁻¹²⁶ and 2¹²⁶."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def load_four(pointer):
    """The float32 entries from a multiple of 16 bytes on, with one instruction."""
    return tl.inline_asm_elementwise(
        "ld.global.v4.f32 {$0, $1, $2, $3}, [$4];",
        "=f,=f,=f,=f,l",
        [pointer],
        dtype=(tl.float32, tl.float32, tl.float32, tl.float32),
        is_pure=False,
        pack=1,
    )


@triton.jit
def to_bfloat16(x):
    return x.to(tl.bfloat16)


@triton.jit
def round_to_bfloat16(x):
    """From float32 to float32. A plain conversion would compete with exp2 for the special function unit."""
    # The upper half of a float32 is its bfloat16.
    bits = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.int32, True, 1)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16_here(x):
    """Triton moves a pure conversion behind the sharing of a product's operand, where every warp would repeat it.

    Compute capabilities 10 and 11 multiply straight from shared memory, and their pipelines fail on an impure one.
    """
    if cuda_capability_geq(10) and not cuda_capability_geq(12):
        return x.to(tl.bfloat16)
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.bfloat16, is_pure=False, pack=2)


@triton.jit
def dot(left, right, total, precision: tl.constexpr):
    return tl.dot(left, right, total, input_precision=precision)


@triton.jit
def natural_power(base, exponent):
    """An integer to a power that is not negative."""
    square, remaining = tl.broadcast(base, exponent)
    result = tl.full(square.shape, 1, square.dtype)
    for _ in range(square.dtype.primitive_bitwidth):
        result = tl.where((remaining & 1) != 0, result * square, result)
        square *= square
        remaining >>= 1
    return result


@triton.jit
def _product(a, b):
    return a * b


@triton.jit
def _maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sum(x, axis: tl.constexpr):
    return tl.sum(x, axis)


@triton.jit
def prod(x, axis: tl.constexpr):
    return tl.reduce(x, axis, _product)


@triton.jit
def amax(x, axis: tl.constexpr):
    return tl.reduce(x, axis, _maximum)


@triton.jit
def amin(x, axis: tl.constexpr):
    return tl.reduce(x, axis, _minimum)


@triton.jit
def peak(x, axis: tl.constexpr):
    """The maximum of what is not NaN."""
    return tl.max(x, axis)

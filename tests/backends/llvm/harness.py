"""Wraps functions of Vecs in a loop over tensors, so that tests can run them or read their assembly."""

import ctypes

import llvmlite.binding as llvm
import pytest
import torch
from llvmlite import ir

from lazyein.backends.llvm import jit
from lazyein.backends.llvm.jit import compile_module
from lazyein.backends.llvm.target import host
from lazyein.backends.llvm.vector import Builder, Vec, memory_type, with_lanes
from tests.backends.llvm.targets import AVX2, SSE2

INT64 = ir.IntType(64)
FLOATS = [torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
TARGETS = [
    pytest.param(target, id=name, marks=pytest.mark.skipif(not target.runs_here, reason=f"needs {name}"))
    for name, target in [("host", host()), ("AVX2", AVX2), ("SSE2", SSE2)]
]


def elementwise(function, dtypes, lanes, target):
    """A module with `kernel(count, out, *inputs)`, and its result's dtype. `lanes` has an entry for each input."""
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [INT64] * (2 + len(dtypes)))
    kernel = ir.Function(module, signature, "kernel")
    count, out, *inputs = kernel.args
    entry, loop, done = (kernel.append_basic_block(name) for name in ("entry", "loop", "done"))
    builder = Builder(entry, target)
    builder.branch(loop)
    builder.position_at_end(loop)
    position = builder.phi(INT64)

    def pointer(base, dtype, width):
        element = builder.gep(builder.inttoptr(base, memory_type(dtype).as_pointer()), [position])
        return builder.bitcast(element, with_lanes(memory_type(dtype), width).as_pointer())

    operands = [
        Vec.from_memory(builder, builder.load(pointer(base, dtype, width), align=1), dtype)
        for base, dtype, width in zip(inputs, dtypes, lanes, strict=True)
    ]
    result = function(*operands).splat(max(lanes))
    builder.store(result.to_memory(), pointer(out, result.dtype, max(lanes)), align=1)
    following = builder.add(position, INT64(max(lanes)))
    position.add_incoming(INT64(0), entry)
    position.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), loop, done)
    builder.position_at_end(done)
    builder.ret_void()
    return module, result.dtype


def run(function, *tensors, target, lanes=8):
    """`function` of 1-d tensors. In a tuple of lane counts, a 1 reads only the first element of each vector's span."""
    lanes = (lanes,) * len(tensors) if isinstance(lanes, int) else lanes
    module, dtype = elementwise(function, [x.dtype for x in tensors], lanes, target)
    compiled = compile_module(module, target)
    count = len(tensors[0])
    padded = [torch.cat([x, x.new_zeros(max(lanes))]) for x in tensors]
    out = torch.empty(count + max(lanes), dtype=dtype)
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(tensors)))(compiled.address("kernel"))
    kernel(count, out.data_ptr(), *(x.data_ptr() for x in padded))
    return out[:count]


def assembly(module, target):
    """The assembly text of `module`, for any target."""
    with jit._lock:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        with jit._optimised(module, target) as optimised:
            return jit._machine(target).emit_assembly(optimised)


def special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        small = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 100, 2**24 + 1, 2**50 - 1, 2**50, 2**53 + 1]
        numbers = {*small, *(-n for n in small), info.min, info.min + 1, info.max - 1, info.max}
        return torch.tensor(sorted(n for n in numbers if info.min <= n <= info.max), dtype=dtype)
    info = torch.finfo(dtype)
    edges = [info.tiny * info.eps, info.tiny / 3, info.tiny, info.eps, 1 - info.eps / 2, 1 + info.eps, 1 / info.eps + 1]
    sizes = torch.tensor([0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 10, 1e4, *edges, info.max, torch.inf, torch.nan], dtype=dtype)
    return torch.cat([sizes, -sizes])


def random_bits(dtype, count, generator):
    """Values of every magnitude."""
    raw = torch.randint(0, 256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return raw > 127 if dtype == torch.bool else raw.view(dtype)


def assert_identical(actual, expected, *inputs, signed_zeros=True):
    """Equal in dtype, in value and in the sign of zero. All NaNs count as one."""
    assert actual.dtype == expected.dtype
    same = actual == expected
    if actual.is_floating_point():
        if signed_zeros:
            same &= actual.signbit() == expected.signbit()
        same |= actual.isnan() & expected.isnan()
    assert same.all(), f"inputs, actual, expected: {[x[~same][:4].tolist() for x in (*inputs, actual, expected)]}"

"""Every exact primitive and every cast, against torch."""

import functools

import numpy as np
import pytest
import torch

from lazyein.backends.llvm import math as vector_math
from lazyein.backends.llvm.primitives import PRIMITIVES
from lazyein.backends.llvm.vector import DTYPES, Vec, fma, where
from tests.backends.llvm.harness import FLOATS, INTEGERS, TARGETS, assert_identical, random_bits, run, special_values

NUMBERS = [*INTEGERS, *FLOATS]
BITS = [torch.bool, *INTEGERS]
EVERYTHING = [torch.bool, *NUMBERS]
HALVES = [torch.float16, torch.bfloat16]
DIVISIONS = ["floor_divide", "trunc_divide", "remainder", "fmod"]
UNARY = {
    **dict.fromkeys(["neg", "abs", "floor", "ceil", "trunc", "round"], NUMBERS),
    **dict.fromkeys(["reciprocal", "sqrt", "rsqrt"], FLOATS),
    "sign": EVERYTHING,
    "bitwise_not": BITS,
}
BINARY = {
    **dict.fromkeys(["add", "mul", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"], EVERYTHING),
    **dict.fromkeys(["sub", *DIVISIONS], NUMBERS),
    **dict.fromkeys(["div", "copysign"], FLOATS),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], BITS),
    **dict.fromkeys(["bitwise_left_shift", "bitwise_right_shift", "pow"], INTEGERS),
}

on_each_target = pytest.mark.parametrize("target", TARGETS)


def operands(dtype, arity):
    generator = torch.Generator().manual_seed(0)
    special = torch.meshgrid([special_values(dtype)] * arity, indexing="ij")
    moderate = [(100 * torch.randn(500, generator=generator)).to(dtype) for _ in range(arity)]
    return [
        torch.cat([s.flatten(), m, random_bits(dtype, 500, generator)]) for s, m in zip(special, moderate, strict=True)
    ]


def reference(name, *args):
    if name in ("sqrt", "rsqrt", "fmod", "remainder") and args[0].is_floating_point():
        # torch's vectorised roots are not correctly rounded, and its remainders are NaN where the quotient overflows.
        with np.errstate(all="ignore"):
            result = torch.from_numpy((np.sqrt if len(args) == 1 else np.fmod)(*(x.numpy() for x in args)))
        if name == "remainder":
            return torch.where((result != 0) & ((result < 0) != (args[1] < 0)), result + args[1], result)
        return 1 / result if name == "rsqrt" else result
    if name == "floor_divide" and args[0].is_floating_point():  # Strides select torch's scalar loop, for that reason.
        args = [x.repeat_interleave(2)[::2] for x in args]
    return torch.div(*args, rounding_mode="trunc") if name == "trunc_divide" else getattr(torch, name)(*args)


def check(name, actual, *args):
    if name in DIVISIONS and not args[0].is_floating_point():
        a, b = args
        defined = (b != 0) & ~((a == torch.iinfo(a.dtype).min) & (b == -1))
        actual, args = actual[defined], (a[defined], b[defined])
    assert_identical(actual, reference(name, *args), *args, signed_zeros=name not in ("maximum", "minimum"))


def test_every_primitive_is_tested():
    assert set(PRIMITIVES) == {*UNARY, *BINARY, *vector_math.__all__, "where", "times_sum"}


@on_each_target
@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_matches_torch(name, target):
    for dtype in (UNARY | BINARY)[name]:
        args = operands(dtype, 1 if name in UNARY else 2)
        check(name, run(PRIMITIVES[name], *args, target=target, lanes=16), *args)


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("name", [*DIVISIONS, "maximum", "pow", "bitwise_right_shift"])
@pytest.mark.parametrize("lanes", [(1, 1), (1, 4), (4, 1)], ids=str)
def test_scalars_mix_with_vectors(name, lanes, target):
    for dtype in BINARY[name]:
        args = [x.repeat_interleave(4) for x in operands(dtype, 2)]
        check(name, run(PRIMITIVES[name], *args, target=target, lanes=lanes), *args)


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("name", [*DIVISIONS, "minimum"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.float32], ids=str)
def test_constant_operands(name, dtype, target):
    (x,) = operands(dtype, 1)
    for number in (0, -1, 7, 8):
        actual = run(lambda x, n=number: PRIMITIVES[name](x, x.builder.const(n, dtype)), x, target=target)
        check(name, actual, x, torch.full(x.shape, number).to(dtype))


@on_each_target
def test_int64_division_is_exact_next_to_whole_quotients(target):
    generator = torch.Generator().manual_seed(0)
    b = torch.randint(1, 2**25, (3000,), generator=generator)
    a = b * torch.randint(-(2**25), 2**25, (3000,), generator=generator) + torch.arange(3000) % 3 - 1
    assert_identical(run(PRIMITIVES["floor_divide"], a, b, target=target), a // b, a, b)


@pytest.mark.parametrize("name", ["pow", "atan2", "hypot"])
@pytest.mark.parametrize("lanes", [(1, 32), (32, 1)], ids=str)
@pytest.mark.parametrize("target", TARGETS[:2])
def test_elementary_functions_mix_scalars_with_vectors(name, lanes, target):
    args = [x.repeat_interleave(32) for x in operands(torch.float32, 2)]
    function = functools.partial(run, PRIMITIVES[name], *args, target=target)
    assert_identical(function(lanes=lanes), function(lanes=1), *args)


@on_each_target
@pytest.mark.parametrize("source", sorted(DTYPES, key=str), ids=str)
def test_casts_match_torch(source, target):
    (x,) = operands(source, 1)
    for dtype in DTYPES:
        actual = run(functools.partial(Vec.cast, dtype=dtype), x, target=target)
        defined = torch.ones(len(x), dtype=torch.bool)
        if source.is_floating_point and dtype in INTEGERS:
            defined = x.double().abs() < (2.0**63 if dtype == torch.int64 else 2.0**31)
        assert_identical(actual[defined], x[defined].to(dtype), x[defined])


@on_each_target
@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("lanes", [1, 32])
def test_every_half_and_every_tie_converts_as_in_torch(half, lanes, target):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(half)
    assert_identical(run(lambda x: x.cast(torch.float32), halves, target=target, lanes=lanes), halves.float(), halves)
    ties = ((halves[1:].double() + halves[:-1].double()) / 2).float()
    ties = torch.cat([ties, torch.tensor([65520.0, -65520.0])])
    x = torch.cat([(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)])
    assert_identical(run(lambda x: x.cast(half), x, target=target, lanes=lanes), x.to(half), x)


@on_each_target
def test_where_takes_every_dtype(target):
    for dtype in DTYPES:
        a, b = operands(dtype, 2)
        condition = torch.arange(len(a)) % 3 == 0
        assert_identical(run(where, condition, a, b, target=target), torch.where(condition, a, b))
        assert_identical(run(lambda c, a: where(c, a, 3), condition, a, target=target), a.masked_fill(~condition, 3))


@on_each_target
def test_only_fma_is_fused(target):
    x = torch.tensor([1 + 2.0**-13])
    assert run(lambda x: fma(x, x, -1), x, target=target).item() == 2.0**-12 + 2.0**-26
    assert run(lambda x: x * x - 1, x, target=target).item() == 2.0**-12


@on_each_target
def test_any_looks_at_every_lane(target):
    x = torch.cat([torch.eye(64), torch.zeros(1, 64)]).flatten()
    assert run(Vec.any, x, target=target, lanes=64)[::64].tolist() == [True] * 64 + [False]


@pytest.mark.parametrize(
    ("mistake", "dtype"),
    [
        (lambda x: x + x.cast(torch.int32), torch.float32),
        (lambda x: x * 0.5, torch.int64),
        (lambda x: x / x, torch.int64),
        (lambda x: x + x, torch.float16),
        (lambda x: x if x > 0 else -x, torch.float32),
    ],
)
@pytest.mark.parametrize("target", TARGETS[:1])
def test_misuse_raises(mistake, dtype, target):
    with pytest.raises(TypeError):
        run(mistake, torch.ones(1, dtype=dtype), target=target)

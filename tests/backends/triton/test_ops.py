"""Every op of the table, on awkward values, against torch on the CPU."""

import pytest
import torch
from torch import inf, nan

import lazyein as le
from lazyein.backends.triton.primitives import LIBDEVICE, LIBDEVICE_BINARY, has_spelling
from lazyein.formula.expr import REAL_OF_COMPLEX
from lazyein.formula.ops import OPS
from tests.support.backends import DEVICE

FLOATS = [nan, inf, -inf, 0.0, -0.0, 1e-40, 1e-8, 0.1, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -7, 30, -80, 1e4, 1e30]
UNARY = [*LIBDEVICE, "round", "neg", "abs", "sign", "sqrt", "reciprocal", "sigmoid", "relu", "square"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
BINARY = ["add", "sub", "mul", "maximum", "minimum", *COMPARISONS]
DIVISIONS = ["floor_divide", "remainder", "fmod"]
BITS = ["bitwise_and", "bitwise_or", "bitwise_xor"]
ULPS = 8


def check(function, a, b):
    """On every pair. The arguments depend on both indices, so that nothing is hoisted out of the kernel."""
    x, y = (part.contiguous() for part in torch.broadcast_tensors(a[:, None], b))
    expected = function(x, y)
    x, y = x.to(DEVICE), y.to(DEVICE)
    actual = le.ein(lambda i, j: function(x[i, j], y[i, j])).evaluate().cpu()
    limits = torch.finfo(expected.dtype) if expected.is_floating_point() else None
    rtol, atol = (ULPS * limits.eps, limits.tiny) if limits else (0, 0)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def integers(dtype):
    limits = torch.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 31, 63, 64, limits.max, -1, -2, -7, limits.min + 1]
    return torch.tensor([value for value in values if value >= limits.min], dtype=dtype)


def test_every_real_op_can_be_fused():
    assert {name for name in OPS if not has_spelling(name)} <= {"conj", "checked", "complex", *REAL_OF_COMPLEX}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_unary_float_op(name, dtype):
    values = torch.tensor(FLOATS, dtype=dtype)
    check(lambda x, y: getattr(torch, name)(x) * y, values, torch.ones(2, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", [*BINARY, *dict.fromkeys([*LIBDEVICE_BINARY, *DIVISIONS]), "div"])
def test_binary_float_op(name, dtype):
    # Torch's vectorised remainder is NaN where the quotient overflows.
    values = torch.tensor([x for x in FLOATS if name not in DIVISIONS or x not in (1e-40, 1e30)], dtype=dtype)
    check(getattr(torch, name), values, values)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64], ids=str)
@pytest.mark.parametrize("name", [*BINARY, *BITS, *DIVISIONS, "pow", "bitwise_left_shift", "bitwise_right_shift"])
def test_binary_integer_op(name, dtype):
    values = integers(dtype)
    check(getattr(torch, name), values, values[values != 0] if name in DIVISIONS else values)


@pytest.mark.parametrize("function", [torch.floor_divide, torch.remainder, torch.fmod])
def test_division_of_consecutive_negative_indices(function):
    # Only the compiler, not the interpreter, draws conclusions from their being consecutive.
    a, places = torch.zeros(128, 128, device=DEVICE), torch.arange(128, device=DEVICE)
    actual = le.ein(lambda i, j: a[i, j] + function(j - 8 * i, 8) - function(i - 8 * j, 8)).evaluate()
    expected = function(places - 8 * places[:, None], 8)
    assert torch.equal(actual, a + expected - expected.T)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16], ids=str)
@pytest.mark.parametrize("name", ["neg", "abs", "sign", "bitwise_not", "square"])
def test_unary_integer_op(name, dtype):
    check(lambda x, y: getattr(torch, name)(x) * y, integers(dtype), torch.ones(2, dtype=dtype))


@pytest.mark.parametrize("name", ["add", "mul", "maximum", "minimum", *COMPARISONS, *BITS])
def test_boolean_op(name):
    check(getattr(torch, name), *[torch.tensor([False, True])] * 2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int32, torch.float16, torch.bfloat16], ids=str)
def test_conversion_rounds_as_in_torch(dtype):
    values = torch.tensor([0, 0.4, -1.7, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 100.5])
    x, y = (part.to(DEVICE) for part in (values, torch.ones(2)))
    for convert in (lambda t: t.to(dtype), lambda t: t.to(dtype).float()):
        actual = le.ein(lambda i, j: convert(x[i] * y[j])).evaluate()  # noqa: B023
        assert torch.equal(actual, convert(x[:, None] * y))


def test_condition_on_constants_meets_a_tile():
    values = torch.tensor([-2.0, 0.0, 3.0])
    check(lambda x, y: torch.nn.functional.logsigmoid(x + y), values, values)


def test_sign_of_zero_survives():
    zeros = torch.zeros(2)
    check(lambda x, y: 1 / -(x + y), zeros, zeros)
    check(lambda x, y: 1 / torch.where(x == y, -0.0, x), zeros, zeros)


def test_float64_constant_keeps_its_digits():
    ones = torch.ones(2, dtype=torch.float64)
    check(lambda x, y: (x * y) * 0.1 + 1e-200 * (x + y), ones, ones)

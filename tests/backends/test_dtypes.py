"""Booleans, integers and the half types."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases
from tests.support.kernels import as_formula, dense_gaussian, gaussian

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_as_in_torch_and_sum_in_int64(dtype, backend):
    limits = torch.iinfo(dtype)
    a, b = (torch.randint(limits.min, limits.max, (size,), dtype=dtype) for size in (65, 203))
    lazy, expected = le.ein(lambda i, j: a[i] * b[j] + b[j]), a[:, None] * b + b
    assert_matches(lazy, expected)
    assert_matches(lazy.sum(1), expected.sum(1))
    assert_matches(lazy.amax(1), expected.amax(1))


def test_unsigned_bytes_compare_and_convert_as_unsigned(backend):
    a = torch.tensor([0, 1, 127, 128, 255], dtype=torch.uint8)
    lazy = le.ein(lambda i, j: torch.where(a[i] > a[j], a[i] - a[j], a[j] // 3).float())
    assert_matches(lazy, torch.where(a[:, None] > a, a[:, None] - a, a // 3).float())


@pytest.mark.parametrize("name", ["amax", "argmax", "argmin"])
def test_int64_extremes_tell_apart_what_float64_cannot(name, backend):
    matrix = -(2**62) + torch.randperm(3 * 67).reshape(3, 67)
    assert_matches(getattr(as_formula(matrix), name)(1), getattr(matrix, name)(1))


@pytest.mark.no_kernel
def test_integer_division_by_zero_is_an_error_and_not_a_crash(backend):
    a, b = torch.tensor([6, 7]), torch.tensor([2, 0])
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        le.ein(lambda i, j: a[i] // b[j]).evaluate()


@cases(
    "reduce",
    {
        "entries": lambda t: t,
        "sum": lambda t: t.sum(1),
        "prod": lambda t: t.prod(1),
        "amax": lambda t: t.amax(1),
        "all": lambda t: t.all(0),
    },
)
def test_booleans(reduce, backend):
    a, b = torch.rand(65) < 0.5, torch.rand(203) < 0.5
    assert_matches(reduce(le.ein(lambda i, j: a[i] | ~b[j])), reduce(a[:, None] | ~b))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_types_accumulate_in_float32(dtype, small_budget):
    # A running sum of ones stalls at 2048 in float16 and at 256 in bfloat16.
    a, b = torch.zeros(3, 1, dtype=dtype), torch.zeros(4096, 1, dtype=dtype)
    assert_matches(gaussian(a, b).sum(1), torch.full((3,), 4096, dtype=dtype), tolerance=0)


def test_float16_mean_survives_a_sum_beyond_its_range(backend):
    matrix = torch.full((2, 203), 1000, dtype=torch.float16)
    assert_matches(as_formula(matrix).mean(1), matrix[:, 0], tolerance=0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_product_keeps_its_dtype(dtype, backend):
    x, y, v = (torch.rand(size, 3).to(dtype) for size in (65, 203, 203))
    assert_matches(gaussian(x, y) @ v, (dense_gaussian(x.double(), y.double()) @ v.double()).to(dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_inputs_get_half_gradients(dtype, backend):
    a, b = (torch.rand(size).to(dtype).requires_grad_() for size in (5, 7))
    expected = torch.sin(a.double()[:, None] * b.double()).sum(1).to(dtype)
    lazy = le.ein(lambda i, j: torch.sin(a[i] * b[j])).sum(1)
    assert_matches_with_gradients(lazy, expected, [a, b], 8 * torch.finfo(dtype).eps)

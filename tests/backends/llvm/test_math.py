"""The elementary functions, against references of higher precision."""

import functools
import math

import mpmath
import numpy as np
import pytest
import torch

from lazyein.backends.llvm import math as vector_math
from tests.backends.llvm.harness import FLOATS, TARGETS, assert_identical, random_bits, run, special_values

MAX_ULP = 4
SAMPLES = 3000
BINARY = ("atan2", "hypot", "pow")
NUMPY_NAMES = {name: f"arc{name[1:]}" for name in ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh")}

pytestmark = pytest.mark.parametrize("dtype", FLOATS, ids=str)
on_each_target = pytest.mark.parametrize("target", TARGETS)


def reference(name, *tensors):
    """In float64 for float32 arguments, and otherwise in long double."""
    single = tensors[0].dtype == torch.float32
    if not single and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("needs a long double that is wider than float64")
    with np.errstate(all="ignore"):
        args = [x.numpy().astype(np.float64 if single else np.longdouble) for x in tensors]
        if name in ("erf", "erfc"):
            return error_function(name, tensors[0].double(), precise=not single)
        if name == "sigmoid":
            return 1 / (1 + np.exp(-args[0]))
        return getattr(np, NUMPY_NAMES.get(name, "power" if name == "pow" else name))(*args)


def error_function(name, x, precise):
    result = getattr(torch, name)(x).numpy().astype(np.longdouble)
    if precise:
        with mpmath.workdps(22):
            for k in ((x.abs() > 0) & (x.abs() < 28)).nonzero().flatten().tolist():
                result[k] = np.longdouble(str(getattr(mpmath, name)(x[k].item())))
    return result


def ulp_errors(actual, exact):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    actual = actual.numpy()
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        exponent = np.frexp(np.maximum(np.abs(exact), info.tiny))[1]
        errors = np.abs(actual - exact) / np.ldexp(exact.dtype.type(1), exponent - 1 - info.nmant)
    errors[np.isnan(errors) | (np.signbit(actual) != np.signbit(exact))] = np.inf
    errors[(np.isinf(actual) & (actual == rounded)) | (np.isnan(actual) & np.isnan(exact))] = 0
    return errors


def arguments(name, dtype, count):
    generator = torch.Generator().manual_seed(0)
    info = torch.finfo(dtype)

    def uniform(radius):
        return (radius * (2 * torch.rand(count, dtype=torch.float64, generator=generator) - 1)).to(dtype)

    def anything():
        return random_bits(dtype, count, generator)

    exp_range = 1.03 * -math.log(info.tiny * info.eps)
    if name in BINARY:
        base = torch.cat([1 + uniform(0.6), anything().abs()])
        spanning = torch.cat([uniform(exp_range), uniform(exp_range)]) / base.log()  # Powers of every magnitude.
        pairs = [
            torch.cartesian_prod(special_values(dtype), special_values(dtype)).unbind(1),
            (anything(), anything()),
            (uniform(4), uniform(4)),
            (uniform(10), uniform(30).round()),
            (base, spanning),
        ]
        return [torch.cat(side) for side in zip(*pairs, strict=True)]
    near_zeros = (uniform(2.0**17).round().double() * (math.pi / 2)).to(dtype)
    ranges = [uniform(radius) for radius in (1, 4, 28, exp_range, 1.5 * exp_range, 2.0**19, 2.0**41)]
    overflow = math.log(info.max) + uniform(1)
    return [torch.cat([special_values(dtype), anything(), *ranges, near_zeros, overflow, 1 + uniform(1e-3)])]


@functools.cache
def problem(name, dtype):
    args = arguments(name, dtype, SAMPLES // 10 if name.startswith("erf") and dtype == torch.float64 else SAMPLES)
    return args, reference(name, *args)


@on_each_target
@pytest.mark.parametrize("name", vector_math.__all__)
def test_accurate_everywhere_whatever_the_lanes(name, dtype, target):
    args, exact = problem(name, dtype)
    function = getattr(vector_math, name)
    actual = run(function, *args, target=target, lanes=2 * target.vector_bytes // dtype.itemsize)
    errors = ulp_errors(actual, exact)
    worst = errors.argmax()
    assert errors[worst] <= MAX_ULP, f"{name}{[x[worst].item() for x in args]} = {actual[worst]}, not {exact[worst]}"
    assert_identical(run(function, *args, target=target, lanes=1), actual, *args)


@on_each_target
@pytest.mark.parametrize("lanes", [2, 4, 16, 64])
def test_vectors_of_any_width_agree(dtype, target, lanes):
    def function(x):
        return vector_math.exp(x) + vector_math.log(x) * vector_math.sin(x)

    (x,), _ = problem("exp", dtype)
    assert_identical(run(function, x, target=target, lanes=lanes), run(function, x, target=target, lanes=1), x)


@on_each_target
def test_exp_has_no_bias(dtype, target):
    x = torch.linspace(-20, 0, 100_001, dtype=dtype)
    relative = run(vector_math.exp, x, target=target).numpy() / reference("exp", x) - 1
    assert (
        abs(relative.mean()) < 0.2 * torch.finfo(dtype).eps
    )  # In float32, a fortieth of the 1e-6 that sums must reach.


@on_each_target
def test_familiar_values_are_exact(dtype, target):
    def check(name, expected, *args):
        args = [torch.as_tensor(x, dtype=dtype) for x in args]
        assert_identical(
            run(getattr(vector_math, name), *args, target=target), torch.tensor(expected, dtype=dtype), *args
        )

    for name in ("exp", "cos", "cosh", "erfc"):
        check(name, [1, 1], [0, -0.0])
    check("sigmoid", [0, 0.5, 1], [-1000, 0, 1000])
    check("tanh", [-1, 1], [-30, 30])
    check("erf", [-1, 1], [-30, 30])
    check("exp2", [2.0**k for k in range(-149, 128)], range(-149, 128))
    check("log2", range(-149, 128), [2.0**k for k in range(-149, 128)])
    check("log10", range(11), [10**k for k in range(11)])
    powers = [(b**e, b, e) for b in range(-200, 200) for e in range(24) if abs(b) ** e < 2**24]
    check("pow", *zip(*powers, strict=True))

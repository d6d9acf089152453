"""Sums of exponentials that underflow: right, and computed without subnormal numbers."""

import ctypes
import ctypes.util
import math
import platform
import sys

import pytest
import torch

import lazyein as le
from lazyein.backends.llvm import fused, mirrored
from lazyein.runtime.planner import make_plan
from tests.backends.llvm.harness import FLOATS, TARGETS

FE_UNDERFLOW = {"x86_64": 0x10, "aarch64": 0x08}
VECTOR_TARGETS = TARGETS[:2]  # Without fused multiply-adds a kernel calls libm, which sets flags of its own.


@pytest.fixture(autouse=True)
def compiled_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    make_plan.cache_clear()
    with le.options(backend="llvm"):
        yield
    make_plan.cache_clear()
    torch.set_num_threads(threads)


@pytest.fixture
def underflows(monkeypatch):
    """For each launch of a kernel, whether the processor flagged an underflow."""
    if sys.platform != "linux" or platform.machine() not in FE_UNDERFLOW:
        pytest.skip("needs the floating-point flags of Linux")
    libm, flag, found = ctypes.CDLL(ctypes.util.find_library("m")), FE_UNDERFLOW[platform.machine()], []

    def watched(worker, arguments, threads):
        libm.feclearexcept(flag)
        worker(arguments)
        found.append(bool(libm.fetestexcept(flag)))

    monkeypatch.setattr(fused, "run_on_threads", watched)
    return found


def matern(difference):
    return (1 + difference.abs()) * (-difference.abs()).exp()


@pytest.mark.parametrize("target", VECTOR_TARGETS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_narrow_sums_make_no_subnormal_numbers(dtype, target, underflows, monkeypatch):
    monkeypatch.setattr(fused, "host", lambda: target)
    monkeypatch.setattr(mirrored, "MIN_GAIN", 0)
    width = -3 * math.log(torch.finfo(dtype).tiny)
    x, y, v = (torch.rand(200, dtype=dtype) * scale for scale in (width, width, 1e-3))
    dense = matern(x.double()[:, None] - y)
    torch.testing.assert_close(le.ein(lambda i, j: matern(x[i] - y[j])) @ v, (dense @ v.double()).to(dtype))
    if dtype == torch.float32:  # A tile's own sums may be subnormal in float64.
        le.ein(lambda i, j: matern(x[i] - x[j])) @ v
    assert underflows and not any(underflows)
    le.ein(lambda i, j: matern(x[i] - y[j])).evaluate()
    assert underflows[-1], "subnormal results must be flagged, or this test shows nothing"


def test_log_sum_exp_and_gradients_make_none_either(underflows):
    x, y = (300 * torch.rand(80)).requires_grad_(), 300 * torch.rand(90)
    le.ein(lambda i, j: -(x[i] - y[j]).abs()).logsumexp(1).evaluate().sum().backward()
    (le.ein(lambda i, j: matern(x[i] - y[j])) @ torch.rand(90)).sum().backward()
    assert len(underflows) >= 4 and not any(underflows)


@pytest.mark.parametrize("target", VECTOR_TARGETS)
@pytest.mark.parametrize("weight", [1, 1e30])
def test_nothing_is_flushed_and_nothing_overflows(weight, target, monkeypatch):
    monkeypatch.setattr(fused, "host", lambda: target)
    y, v = torch.zeros(50), torch.full((50,), weight).float()
    for x in (torch.linspace(-98, -80, 40), torch.linspace(-98, 84 - math.log(weight), 40)):
        result = le.ein(lambda i, j, x=x: (x[i] + y[j]).exp()) @ v
        torch.testing.assert_close(result.log().double(), x.double() + math.log(50 * weight), rtol=0, atol=1e-3)
    assert torch.tensor(1e-40) * 2 > 0


def test_large_mirrored_sums_do_not_overflow(monkeypatch):
    monkeypatch.setattr(mirrored, "MIN_GAIN", 0)
    x, v = torch.zeros(400), torch.ones(400)
    x[-1], v[0] = 30, 1e10  # Only the mirrored term of this pair is large.
    product = le.ein(lambda i, j: (x[i] - x[j]).abs().exp()) @ le.lazify(v)
    assert "computed once" in str(product.explain())
    torch.testing.assert_close(product.evaluate(), (x[:, None] - x).abs().exp() @ v, rtol=1e-5, atol=0)


def test_a_vanished_exponential_is_exactly_zero():
    x, y = torch.tensor([-104.0, -103.0, -1e30, -torch.inf]).repeat(10), torch.zeros(40)
    K, dense = le.ein(lambda i, j: (x[i] + y[j]).exp()), (x[:, None] + y).exp()
    assert torch.equal(K @ torch.full((40,), 1e30) == 0, dense[:, 0] == 0)
    torch.testing.assert_close(K @ (1 / y), dense @ (1 / y), equal_nan=True)


@pytest.mark.parametrize(
    "term",
    [
        lambda e, d: d - e,
        lambda e, d: torch.where(d > 0, e / (2 + d), 3),
        lambda e, d: e * (2 * d).exp(),
        lambda e, d: e * e.sin(),
        lambda e, d: e / (1 + e),
        lambda e, d: d / e + torch.where(e > 1, -e, 0),
    ],
)
def test_sums_that_are_not_proportional_to_an_exponential_are_right(term):
    x, y = torch.rand(40), torch.rand(50)
    result = le.ein(lambda i, j: term((x[i] - y[j]).exp(), x[i] - y[j])).sum(1).evaluate()
    difference = x.double()[:, None] - y
    torch.testing.assert_close(result, term(difference.exp(), difference).sum(1).float())

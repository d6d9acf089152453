"""What replaces the divider gives the divider's results."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import lazyein as le
from lazyein.backends.llvm import fused, newton
from lazyein.backends.llvm.target import Target
from lazyein.runtime.planner import make_plan
from tests.backends.llvm.harness import TARGETS, assert_identical, random_bits, run, special_values
from tests.backends.llvm.targets import AVX2, AVX512

needs_avx512 = pytest.mark.skipif(not AVX512.runs_here, reason="needs AVX-512")
# One rounding of a float64 quotient or root of float32 numbers is the correct rounding.
ORACLES = {
    "reciprocal": lambda x: (1 / x.double()).float(),
    "sqrt": lambda x: x.double().sqrt().float(),
    "rsqrt": lambda x: (1 / x.double().sqrt().float().double()).float(),
}


@pytest.fixture
def compile_for(monkeypatch):
    def choose(target):
        monkeypatch.setattr(fused, "host", lambda: target)
        make_plan.cache_clear()

    with le.options(backend="llvm"):
        yield choose
    make_plan.cache_clear()


def every_float(exponent):
    return (torch.arange(2**23, dtype=torch.int32) + ((exponent + 127) << 23)).view(torch.float32)


@needs_avx512
@pytest.mark.parametrize(
    ("name", "exponents"), [("reciprocal", [-127, 0, 125, 126, 127]), ("sqrt", [-97, -96, 0, 1, 127])], ids=str
)
def test_newton_rounds_every_mantissa_correctly(name, exponents):
    for x in map(every_float, exponents):
        result = run(partial(getattr(newton, name), registers=1), x, target=AVX512, lanes=16)
        assert torch.equal(result, ORACLES[name](x))


@needs_avx512
@pytest.mark.parametrize("registers", [1, 3, 4])
@pytest.mark.parametrize("name", ORACLES)
def test_one_unusual_lane_among_ordinary_ones(name, registers):
    generator = torch.Generator().manual_seed(0)
    unusual = torch.cat([special_values(torch.float32).repeat(16), random_bits(torch.float32, 4000, generator)])
    x = torch.rand(len(unusual), 64, generator=generator) + 0.5
    x = x.scatter_(1, torch.randint(64, (len(unusual), 1), generator=generator), unusual[:, None]).flatten()
    result = run(partial(getattr(newton, name), registers=registers), x, target=AVX512, lanes=64)
    assert_identical(result, ORACLES[name](x), x)


@needs_avx512
@pytest.mark.parametrize("profile", [lambda s: 1 / (1 + s), torch.sqrt, torch.rsqrt])
def test_a_slow_divider_gets_help_and_the_same_bits(profile, compile_for):
    x, y = torch.randn(150, 2), torch.randn(70, 2)
    y[:3] = x[:3]
    sums = le.ein(lambda i, j: profile(((x[i] - y[j]) ** 2).sum())).sum(1)
    for target in (replace(AVX512, cpu="znver4"), AVX512):
        compile_for(target)
        assert ("14.ps.512" in sums.explain().steps[-1].code()) == (target is AVX512)
    helped = sums.evaluate()
    compile_for(AVX2)
    assert_identical(helped, sums.evaluate())


@pytest.fixture
def quotients(monkeypatch):
    monkeypatch.setattr(Target, "divides_slowly", True)
    # A quotient that is itself the result would be divided, as the last test of quotients shows.
    monkeypatch.setattr("lazyein.backends.llvm.divider.delicate_values", lambda formulas: set())

    def by_a_kernel_that_multiplies(a, b):
        lazy = le.ein(lambda i, j: a[i, j] / b[j])
        assert "llvm.fma" in lazy.explain().steps[-1].code()
        return lazy.evaluate()

    return by_a_kernel_that_multiplies


@pytest.mark.parametrize("target", TARGETS)
def test_a_shared_divisor_keeps_special_values(target, compile_for, quotients):
    compile_for(target)
    values = special_values(torch.float32)
    a = values[:, None].repeat(1, len(values))
    actual, expected = quotients(a, values), a / values
    is_special = (a == 0) | (values == 0) | ~a.isfinite() | ~values.isfinite()
    assert_identical(actual[is_special], expected[is_special])
    torch.testing.assert_close(actual, expected, rtol=1.2e-7, atol=2e-45, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_shared_divisor_keeps_exact_quotients_exact(target, compile_for, quotients):
    compile_for(target)
    whole, b = torch.randint(-4000, 4000, (1000, 1)).float(), torch.randint(1, 4000, (300,)).float()
    assert torch.equal(quotients(whole * b, b), whole.expand(-1, 300))


def test_a_shared_divisor_nearly_always_rounds_as_torch_does(compile_for, quotients):
    a, b = torch.randn(3000, 1000), torch.randn(1000) * torch.logspace(-22, 22, 1000)
    actual, expected = quotients(a, b), a / b
    assert (actual != expected).sum() <= 10
    torch.testing.assert_close(actual, expected, rtol=1.2e-7, atol=0)


def test_a_quotient_whose_last_bit_shows_is_divided(compile_for, monkeypatch):
    monkeypatch.setattr(Target, "divides_slowly", True)
    a, b = torch.randn(300, 200), torch.randn(200)
    lazy = le.ein(lambda i, j: a[i, j] / b[j])
    assert "llvm.fma" not in lazy.explain().steps[-1].code()
    assert torch.equal(lazy.evaluate(), a / b)


def test_points_exactly_one_radius_apart_are_not_inside_it(compile_for):
    x, radius = torch.cartesian_prod(torch.arange(90.0), torch.arange(2.0)), torch.tensor([41.0, 1.0])
    assert 41 * (1 / radius[0]) < 1
    inside = le.ein(lambda i, j: (((x[i] - x[j]) / radius) ** 2).sum() < 1).sum(1).evaluate()
    assert torch.equal(inside, ((((x[:, None] - x) / radius) ** 2).sum(-1) < 1).sum(1))


@pytest.mark.parametrize("blank", [0.0, -torch.inf])
def test_a_mask_under_a_division_still_skips(blank, compile_for, monkeypatch):
    monkeypatch.setattr(Target, "divides_slowly", True)
    x, band = torch.randn(900), (torch.arange(900)[:, None] - torch.arange(900)).abs() < 5
    scores = le.ein(lambda i, j: torch.where((i - j).abs() < 5, (x[i] - x[j]).cos(), blank) / 0.3)
    dense = torch.where(band, (x.double()[:, None] - x).cos(), blank) / 0.3
    reduce = torch.logsumexp if blank else torch.sum
    assert "the mask skips" in str(reduce(scores, 1).explain())
    torch.testing.assert_close(reduce(scores, 1).evaluate(), reduce(dense, 1).float())

"""Complex formulas run in kernels as pairs of real ones, and have the values and gradients of dense torch."""

import math

import pytest
import torch
import torch.nn.functional as F

import lazyein as le
from tests.support.backends import COMPILERS
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, loop, randn, strategies
from tests.support.complex_formulas import split_without_compiling


def numbers(*shape, dtype=torch.complex128, requires_grad=False):
    return torch.randn(shape, dtype=dtype, requires_grad=requires_grad)


def fourier(k, x):
    return le.ein(lambda i, j: torch.exp(-2j * math.pi * (k[i] @ x[j])))


def dense_fourier(k, x):
    return torch.exp(-2j * math.pi * (k @ x.T))


def helmholtz(a, b):
    r = (a - b).norm()
    return torch.exp(2.5j * r) / r


# Of two complex vectors. Each case has several functions, so that one kernel tests them all.
FUNCTIONS = {
    "kernels": lambda a, b: helmholtz(a, b) + 1 / (a[0] - b[0]) + a[1] / (a[0] * b[1].conj()) ** 3,
    "exponentials": lambda a, b: (a @ b).exp() + (a @ b).expm1() + (a @ b).sigmoid() + (a @ b).exp2(),
    "phases": lambda a, b: b[0] / torch.exp(1j * (a @ b).real) + 3 ** (a @ b) + math.e ** (2j * (a @ b).imag),
    "cuts": lambda a, b: (a @ b).log() + (a @ b).rsqrt() + (a @ b / 4).log1p() + (a @ b) ** b[0],
    "waves": lambda a, b: (a @ b).sin() + (a @ b).cosh() + (a @ b).tanh() + (a @ b).tan(),
    "parts": lambda a, b: (
        torch.polar((a @ b).abs(), (a - b).sum().angle())
        + torch.view_as_complex(torch.view_as_real(a * b).flip(0, 1).contiguous()).sgn().sum()
        + torch.complex(a.real @ b.imag, (a - b).abs().square().sum())
    ),
    "vectors": lambda a, b: (
        torch.vdot(a, b)
        + torch.linalg.vecdot(b, F.normalize(a * b, dim=0)) * torch.dist(a, b, 1)
        + (a - b).prod() * (a * b).cumsum(0).mean()
        + torch.where((a[0] == b[0]) | (a @ b).isnan(), 0, (a + b).std())
    ),
}


@cases("f", FUNCTIONS)
def test_function_has_torchs_values_and_gradients(f):
    a, b = numbers(3, 2, requires_grad=True), numbers(4, 2, requires_grad=True)
    lazy, expected = le.ein(lambda i, j: f(a[i], b[j])).sum(1), loop(lambda i, j: f(a[i], b[j]), (3, 4)).sum(1)
    assert "no fused form" not in str(lazy.explain())
    for way in (le.options(backend="dense"), le.options(backend="tiled"), split_without_compiling()):
        with way:
            assert_matches_with_gradients(lazy, expected, [a, b])
    for compiler in COMPILERS:
        assert_matches(lazy.evaluate(backend=compiler), expected)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_kernels_differentiate_through_a_stored_branch(compiler):
    a, b = numbers(3, 2, requires_grad=True), numbers(4, 2)
    lazy = le.ein(lambda i, j: (a[i] * b[j]).cumsum(0).mean()).sum(1).evaluate(backend=compiler)
    assert_matches_with_gradients(lazy, (a[:, None] * b).cumsum(-1).mean(-1).sum(1), [a])


@pytest.fixture(params=["as written", "split"])
def either_form(request):
    with split_without_compiling() if request.param == "split" else le.options(backend="tiled"):
        yield


def test_second_and_forward_derivatives(either_form):
    def entry(z, w):
        return torch.exp(1j * (z * w).imag) * z.conj()

    def derivatives(function):
        (gradient,) = torch.autograd.grad(function(z), z, direction, create_graph=True)
        return torch.autograd.grad(gradient, z, direction), torch.func.jvp(function, (z.detach(),), (direction,))

    z, w, direction = numbers(2, requires_grad=True), numbers(3), numbers(2)
    found = derivatives(lambda z: le.ein(lambda i, j: entry(z[i], w[j])).sum(1).evaluate())
    torch.testing.assert_close(found, derivatives(lambda z: entry(z[:, None], w).sum(1)))


def test_fourier_sum_is_one_kernel_with_one_sine_and_one_cosine():
    k, c = torch.zeros(5000, 3), torch.zeros(5000, dtype=torch.complex64)
    (kernel,) = [step for step in (fourier(k, k + 1) @ le.lazify(c)).explain().steps if step.strategy == "fused"]
    assert "exp" not in str(kernel) and " 0 " not in str(kernel) and "sin" in str(kernel) and "cos" in str(kernel)


def test_stored_product_stays_in_blas():
    A = le.lazify(numbers(300, 300))
    assert strategies((A @ A.mT).explain()) == {"structured"}


@pytest.mark.parametrize("compiler", COMPILERS)
def test_fourier_sum_in_single_precision(compiler):
    k, x, c = randn(9, 3).float().requires_grad_(), randn(20, 3).float(), numbers(20, 2, dtype=torch.complex64)
    with le.options(backend=compiler):
        assert_matches_with_gradients(fourier(k, x) @ c, dense_fourier(k, x) @ c, [k], 1e-4)


EDGES = [0.0, -0.0, 1.0, -1.0, -2.5, 1e-30, -3e-25, 1e25, -3e30, 200.0, -200.0, math.inf, -math.inf, math.nan]
AT_THE_EDGES = {
    "arithmetic": lambda z: [1 / z, (2 - 1j) / z, z / (z + 1j), z * z, z.sgn(), z.abs() + 0j, z.angle() + 0j],
    "cuts": lambda z: [z.sqrt(), z.log(), z.log1p(), z.rsqrt(), (4 - z).sqrt(), (z.real * z).log()],
    "growth": lambda z: [z.exp(), z.sinh(), z.cos(), z.tanh(), (1j * z.real).exp(), 1 / (z.exp() + 1)],
}


@cases("functions", AT_THE_EDGES)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_special_values(functions, compiler):
    """Where torch's result is finite it is the same, on the same side of any cut. Elsewhere it is not finite."""
    parts = torch.tensor(EDGES)
    z = torch.complex(*torch.broadcast_tensors(parts[:, None], parts))
    with le.options(backend=compiler):
        results = le.evaluate(*(le.ein(lambda i, j, n=n: functions(z[i, j])[n]) for n in range(len(functions(z)))))
    for number, (found, expected) in enumerate(zip(results, functions(z), strict=True)):
        is_close = (found - expected).cdouble().abs() <= 1e-6 * expected.cdouble().abs() + 1e-37
        is_right = torch.where(expected.isfinite(), is_close, ~found.isfinite())
        assert not [
            (number, *each) for each in zip(*(x[~is_right].tolist() for x in (z, found, expected)), strict=True)
        ]


def test_a_discarded_pole_and_a_zero_have_finite_gradients(either_form):
    z, powers = torch.cat([numbers(4), torch.zeros(1)]).requires_grad_(), torch.arange(1, 6)
    lazy = le.ein(lambda i, j: torch.where(i != j, 1 / (z[i] - z[j]), 0) + (z[i] - z[j]).abs() + (z[i] * z[j]) ** 9)
    gaps, eye = z[:, None] - z, torch.eye(5)
    assert_matches_with_gradients(lazy, (1 - eye) / (gaps + eye) + gaps.abs() + (z[:, None] * z) ** 9, [z])
    vandermonde = le.ein(lambda i, j: z[i] ** powers[j])
    assert_matches(vandermonde, z[:, None].expand(5, 5).cumprod(1))


def test_an_unused_part_has_a_gradient_of_zero():
    a, b = randn(3), randn(4, requires_grad=True)
    result = le.ein(lambda i, j: torch.complex(a[i] + j, a[i] * b[j]).real).sum(1).evaluate(backend="llvm")
    assert torch.autograd.grad(result.sum(), b)[0].tolist() == [0] * 4


@pytest.mark.parametrize(
    "view", [torch.conj, lambda z: z.conj()._neg_view(), lambda z: z.mT.contiguous().mT, lambda z: z.conj().imag]
)
def test_any_view_of_an_input(view):
    z = numbers(5, 7, requires_grad=True)
    A, w = view(z), numbers(7, dtype=torch.complex64)
    lazy = le.ein(lambda i, j: (A[i, j] * torch.exp(w[j] * 1j).cdouble()).sin()).sum(1)
    assert_matches_with_gradients(lazy.evaluate(backend="llvm"), (A * torch.exp(w * 1j)).sin().sum(1), [z], 1e-5)


def test_transforms_of_a_split_plan():
    k, x, c = randn(2, 6, 3), randn(7, 3), numbers(2, 7)
    expected = (dense_fourier(k, x) @ c[..., None])[..., 0]
    with le.options(backend="llvm"):
        assert_matches(torch.vmap(lambda k, c: fourier(k, x) @ c)(k, c), expected)
        jitted = le.jit(lambda k, x, c: fourier(k, x) @ c)
        for weights in (c[0], c[0].conj().resolve_conj().conj()):
            assert_matches(jitted(k[0], x, weights), expected[0])


def test_blocks_of_a_result_that_exceeds_the_budget():
    k, x = randn(150, 3), randn(170, 3)
    found = torch.zeros(150, 170, dtype=torch.complex128)
    with le.options(backend="llvm", max_memory="200KB"):
        for slices, block in fourier(k, x).blocks():
            found[slices] = block
    assert_matches(found, dense_fourier(k, x))


def test_one_sided_work_that_torch_must_do_leaves_the_rest_fused():
    a, b = numbers(5, 4, requires_grad=True), numbers(6, 4)
    lazy = le.ein(lambda i, j: torch.exp(torch.fft.fft(a[i]) @ b[j].asin() / 4)).sum(1)
    assert_matches_with_gradients(
        lazy.evaluate(backend="llvm"), torch.exp(torch.fft.fft(a) @ b.asin().T / 4).sum(1), [a]
    )


def test_a_complex_argument_keeps_the_sign_of_its_zero():
    z = numbers(3)
    for zero in (complex(0.0, 0.0), complex(0.0, -0.0)):
        lazy = le.ein(lambda i, j, zero=zero: torch.full_like(z[i] * z[j], zero).imag.signbit())
        assert_matches(lazy, torch.full((3, 3), zero).imag.signbit())


def test_products_of_products_are_not_written_out():
    z = numbers(60, 12, 12) / 100
    lazy = le.ein(lambda i, j: (1 + z[i] * z[j]).prod(0).prod(0)).sum(1)
    assert "a complex prod of over 16 entries has no fused form" in str(lazy.explain())
    assert_matches(lazy, (1 + z[:, None] * z).flatten(2).prod(2).sum(1))


@pytest.mark.no_kernel
def test_a_plan_says_why_a_long_product_is_not_fused():
    z = numbers(600) / 100
    lazy = le.ein(lambda i, j: 1 + z[i] * z[j]).prod(1)
    assert "a complex prod of over 16 entries has no fused form" in str(lazy.explain())
    assert_matches(lazy, (1 + z[:, None] * z).prod(1))
    with pytest.raises(le.BackendError, match="complex prod"):
        lazy.evaluate(backend="llvm")

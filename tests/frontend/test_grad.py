"""`le.grad` is `torch.func.jacrev`, as part of a formula."""

import pickle

import pytest
import torch
from torch.func import jacrev, vmap

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn, strategies

W = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)


def multiquadric(a, b):
    return (1 + ((a - b) ** 2).sum()) ** -0.5


def matern32(a, b):
    r = 3**0.5 * ((a - b) ** 2).sum().sqrt()
    return (1 + r) * torch.exp(-r)


def matern52(a, b):
    r = 5**0.5 * (a - b).norm()
    return (1 + r + r**2 / 3) * torch.exp(-r)


def mixed(grad, f):
    return grad(grad(f, 0), 1)


def on_pairs(f, x, y):
    return vmap(vmap(f, (None, 0)), (0, None))(x, y)


FUNCTIONS = {
    "scalar": multiquadric,
    "distance": matern52,
    "pole": lambda a, b: 1 / (a - b).norm(),
    "vector": lambda a, b: torch.tanh(W @ (a * b)) * a[0],
    "matrix": lambda a, b: torch.outer(a.sin(), b * a.flip(0))[:1],
    "joined": lambda a, b: torch.cat([a[1:] * b[:2], a.prod()[None]]).softmax(0),
    "extreme": lambda a, b: torch.outer(a, b).amax() * (a * b).max(0).values,
    "branch": lambda a, b: torch.where(a > b, (a - b).abs().log(), a.detach() * b).sum(),
}


@cases("f", FUNCTIONS)
def test_first_and_second_derivatives_are_jacrevs(f):
    x, y = randn(4, 3, requires_grad=True), randn(5, 3, requires_grad=True)
    for derivative in (lambda grad, f: grad(f, 1), mixed):
        lazy = le.ein(lambda i, j: derivative(le.grad, f)(x[i], y[j]))  # noqa: B023
        assert_matches_with_gradients(lazy, on_pairs(derivative(jacrev, f), x, y), [x, y], 1e-9)
        assert_matches(derivative(le.grad, f)(x[0], y[0]), derivative(jacrev, f)(x[0], y[0]))


def test_a_product_with_a_hessian_on_each_backend(backend):
    x, y, v = (randn(n, 3, requires_grad=True) for n in (4, 5, 5))
    H = le.ein(lambda i, j: mixed(le.grad, matern52)(x[i], y[j]))
    expected = torch.einsum("ijab,jb->ia", on_pairs(mixed(jacrev, matern52), x, y), v)
    assert_matches_with_gradients(torch.einsum("ijab,jb->ia", H, v), expected, [x, y, v])


def test_it_fuses():
    x = randn(3000, 3)
    H = le.ein(lambda i, j: mixed(le.grad, multiquadric)(x[i], x[j]))
    assert H.shape == (3000, 3000, 3, 3)
    plan = H.sum(1).explain(max_memory="5MB")
    assert "fused" in strategies(plan) and "tiled" not in strategies(plan)


def test_a_function_with_no_formula_is_differentiated_too():
    x, y = randn(4, 3, requires_grad=True), randn(5, 3)

    def f(a, b):
        return (a * b).sort().values[1:].exp()

    lazy = le.ein(lambda i, j: mixed(le.grad, f)(x[i], y[j]))
    assert_matches_with_gradients(lazy, on_pairs(mixed(jacrev, f), x, y), [x])


def test_arguments_of_one_value_are_told_apart():
    x = randn(4, 3)
    assert_matches(le.ein(lambda i: le.grad(lambda a, b: (a * b**2 * x[i]).sum())(x[i], x[i])), x**3)
    assert_matches(le.grad(lambda a: (a * x).sum())(x), x)


def test_a_plain_argument_under_a_function_that_reads_an_index():
    x, w = randn(4, 3), randn(3, requires_grad=True)
    lazy = le.ein(lambda i: le.grad(lambda w: le.sum(lambda k: x[i, k] * w[k]).sin() * (i < 2))(w))
    assert_matches_with_gradients(lazy, ((x @ w).cos() * (torch.arange(4) < 2))[:, None] * x, [w])


def test_tuples_of_arguments_and_results():
    a, b = randn(3), {"b": randn(2).float()}

    def f(a, unused, b):
        return a.sum() * b["b"], a[:1].exp()

    torch.testing.assert_close(le.grad(f, (-1, 0))(a, "text", b), jacrev(f, (-1, 0))(a, "text", b))


SMOOTH = {
    "matern 3/2": (matern32, 3),
    "matern 5/2": (matern52, 5 / 3),
    "cosine": (lambda a, b: torch.cos(2 * (a - b).norm()), 4),
    "squared root": (lambda a, b: torch.exp(-(((a - b).norm() / 2) ** 2)), 0.5),
    "abs": (lambda a, b: ((1 + (a - b).abs()) * torch.exp(-(a - b).abs())).prod(), 1),
    "kink": (lambda a, b: torch.exp(-(a - b).norm()), 0),
}


@cases("case", SMOOTH)
def test_curvature_at_and_near_distance_zero(case):
    (f, curvature), x = case, randn(2, 3, requires_grad=True)
    expected = curvature * torch.eye(3, dtype=torch.float64)
    assert_matches(mixed(le.grad, f)(x[0], x[0]).detach(), expected)
    for gap in (0, 1e-13) if curvature else (0,):
        y = x.detach() + gap
        assert_matches(le.ein(lambda i, j: mixed(le.grad, f)(x[i], y[j]))[1, 1].detach(), expected)  # noqa: B023
        slopes = le.ein(lambda i, j: le.grad(f, 1)(x[i], y[j])).evaluate()  # noqa: B023
        assert_matches(torch.autograd.grad(slopes[1, 1, 0], x)[0][1], expected[0])


def test_jit_and_pickles():
    def stein(x):
        return le.ein(lambda i, j: mixed(le.grad, matern52)(x[i], x[j] + 1).trace())

    jitted = le.jit(lambda x: stein(x).sum(1).evaluate() + le.grad(matern52)(x[0], x[1]).sum())
    for n in (5, 7):
        x = randn(n, 3, requires_grad=True)
        expected = on_pairs(mixed(jacrev, matern52), x, x + 1).diagonal(0, 2, 3).sum(-1)
        assert_matches_with_gradients(jitted(x), expected.sum(1) + jacrev(matern52)(x[0], x[1]).sum(), [x])
    assert jitted.cache_info().misses == 1
    assert_matches(pickle.loads(pickle.dumps(stein(x.detach()))), expected.detach())


def test_no_grad_around_it_makes_a_constant():
    x = randn(4, 3, requires_grad=True)
    lazy = le.ein(lambda i: torch.no_grad()(le.grad(lambda a: a.sin().sum()))(x[i]) * x[i])
    assert_matches_with_gradients(lazy, x.detach().cos() * x, [x])


def test_a_long_gather_on_plain_tensors():
    x, ends = randn(100_000, 2), torch.randint(100_000, (2, 300_000))

    def energy(x, *, power):
        return ((x[ends[0]] - x[ends[1]]) ** power).flatten().sum()

    assert_matches(le.grad(energy)(x, power=4), jacrev(lambda x: energy(x, power=4))(x))


def test_plain_tensors_may_branch():
    x = randn(3)
    assert_matches(le.grad(le.grad(lambda a: (a**3).sum() if a.norm() > 0 else a.sum()))(x), torch.diag(6 * x))


@pytest.mark.parametrize("transform", [torch.func.grad, jacrev, torch.func.jacfwd, torch.func.hessian, vmap])
def test_torchs_transforms_point_to_it(transform):
    x = randn(4, 3)
    for f in (
        lambda i: transform(lambda a: (a * a).sum())(x[i]),
        lambda i: transform(lambda a: (a * x[i]).sum())(x[0]),
    ):
        with pytest.raises(le.TraceError, match=r"le\.grad"):
            le.ein(f)


MISTAKES = {
    "position": lambda grad, a: grad(torch.sin, 1)(a),
    "twice": lambda grad, a: grad(torch.mul, (0, -2))(a, a),
    "list": lambda grad, a: grad(torch.sin, [0])(a),
    "integers": lambda grad, a: grad(torch.sin)(a.long()),
    "complex": lambda grad, a: grad(torch.abs)(a.cdouble()),
    "number": lambda grad, a: grad(lambda a: 1.0)(a),
}


@cases("mistake", MISTAKES)
def test_what_jacrev_refuses(mistake):
    x = randn(4, 3)
    for call in (
        lambda: mistake(jacrev, x),
        lambda: mistake(le.grad, x),
        lambda: le.ein(lambda i: mistake(le.grad, x[i])),
    ):
        with pytest.raises(RuntimeError):
            call()


def test_a_value_kept_from_inside_is_refused():
    x, kept = randn(4, 3), []
    with pytest.raises(le.TraceError, match="kept"):
        le.ein(lambda i: le.grad(lambda a: kept.append(a) or a.sum())(x[i]) + kept[0])

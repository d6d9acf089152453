"""Each gradient of an approximate product is a product of its own, within ten times the tolerance."""

import pytest
import torch

import lazyein as le
from lazyein.farfield import design, products
from tests.support.checks import cases, gradients, randn
from tests.support.far_field import both, cloud

N, TOL = 900, 1e-4


def squared(a, b):
    return (a - b).square().sum(-1)


def distance(a, b):
    s = squared(a, b)
    return torch.where(s > 0, torch.where(s > 0, s, 1).sqrt(), 0)


def leaves(*tensors):
    return [x.requires_grad_() for x in tensors]


def charges():
    x, q = inputs = leaves(cloud(N, 2), randn(N))
    return inputs, lambda i, j: (i != j) * q[i] * q[j] / (distance(x[i], x[j]) + (i == j))


def matern():
    x, y, scales, size = inputs = leaves(
        cloud(N, 2) + 100, cloud(N, 2) + 100, torch.tensor([0.3, 0.8]).double(), randn()
    )

    def entry(i, j):
        r = distance(x[i] / scales, y[j] / scales)
        return size * (1 + r) * (-r).exp()

    return inputs, entry


def ripple():
    """It is far below the tolerance in the value, and a tenth of the gradient."""
    (x,) = inputs = leaves(cloud(N, 1))
    return inputs, lambda i, j: (-squared(x[i], x[j])).exp() + 1e-6 * (1e5 * (x[i, 0] - 2 * x[j, 0])).sin()


def weights_of_zero():
    x, w = cloud(N, 1), torch.zeros(N).double().requires_grad_()
    return [w], lambda i, j: (-squared(x[i], x[j])).exp() + w[j] / (0.01 + squared(x[i], x[j]))


@pytest.fixture
def no_exact_product(monkeypatch):
    monkeypatch.setattr(products, "_exact", None)


def assert_close(found, expected, tol):
    for got, wanted in zip(found, expected, strict=True):
        assert (got - wanted).norm() <= tol * wanted.norm()


@cases("model", {f.__name__: f for f in (charges, matern, ripple, weights_of_zero)})
def test_gradients_by_points_parameters_and_vectors(model, no_exact_product):
    inputs, entry = model()
    (lazy, dense), v, weights = both(entry, N, N), randn(N, 2, requires_grad=True), randn(N, 2)
    approximation = lazy.approximate(TOL)
    for found, expected in ((approximation @ v, dense @ v), ((v.mT @ approximation).mT, dense.mT @ v)):
        assert_close(*(gradients(y, [*inputs, v], weights) for y in (found, expected)), 10 * TOL)


def test_forces_on_each_backend(streaming_backend, no_exact_product):
    (x,), q = leaves(cloud(260, 1)), randn(260)
    lazy, dense = both(lambda i, j: (0.01 + squared(x[i], x[j])).rsqrt(), 260, 260)
    assert_close(*(torch.autograd.grad(q @ (A @ q), x) for A in (lazy.approximate(1e-3), dense)), 1e-2)


def test_the_diagonal_that_a_where_discards_adds_nothing(no_exact_product):
    (x,), v = leaves(cloud(N, 2)), randn(N)
    lazy = le.ein(lambda i, j: torch.where(i != j, (x[i] - x[j]).norm().log(), 0))
    dense = (distance(x[:, None], x) + torch.eye(N)).log()
    assert_close(*(torch.autograd.grad(v @ (A @ v), x) for A in (lazy.approximate(TOL), dense)), 10 * TOL)


def test_second_derivatives_match_the_exact_products():
    (x,), v, direction = leaves(cloud(400, 2)), randn(400), randn(400, 2)
    lazy = le.ein(lambda i, j: (1 + (x[i] - x[j]).norm()) * (-(x[i] - x[j]).norm()).exp())

    def curvature(A):
        (slope,) = torch.autograd.grad(v @ (A @ v), x, create_graph=True)
        return torch.autograd.grad(slope, x, direction)

    assert_close(curvature(lazy.approximate(TOL)), curvature(lazy), 10 * TOL)


def test_a_gradient_without_a_design_is_exact(monkeypatch):
    inputs, entry = matern()
    (lazy, dense), v = both(entry, N, N), randn(N)
    result = lazy.approximate(1e-2) @ v
    monkeypatch.setattr(design, "MARGIN", 1e-30)
    assert_close(gradients(result, inputs, v), gradients(dense @ v, inputs, v), 1e-9)


def test_torch_func_grad_takes_the_far_field_too(no_exact_product):
    (x,), v = leaves(cloud(300, 1)), randn(300)

    def energy(x):
        return v @ (le.ein(lambda i, j: (-squared(x[i], x[j])).exp()).approximate(1e-2) @ v)

    assert_close([torch.func.grad(energy)(x)], torch.autograd.grad(energy(x), x), 1e-12)


def test_other_transforms_are_exact():
    x, v = cloud(70, 1), randn(70)

    def energy(make):
        return lambda x: v @ (make(le.ein(lambda i, j: (-squared(x[i], x[j])).exp())) @ v)

    found, expected = energy(lambda A: A.approximate(TOL)), energy(lambda A: A)
    for transform in (
        torch.func.jacrev,
        torch.func.hessian,
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.sin(),))[1],
    ):
        assert_close([transform(found)(x)], [transform(expected)(x)], 10 * TOL)
    assert_close(*([torch.vmap(f)(torch.stack([x, 2 * x]))] for f in (found, expected)), 10 * TOL)

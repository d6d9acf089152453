"""Derivatives of a smooth function of a distance, at and near distance 0, against 120-digit arithmetic."""

from functools import cache

import mpmath
import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev
from torch.testing import assert_close

import lazyein as le

RADII = [0, 1e-25, 1e-18, 1e-12, 1e-8, 1e-7, 1e-5, 1e-3, 0.01, 0.03, 0.06, 0.1, 0.15, 0.3, 0.6, 2]
DIRECTION, LENGTH = (0.6, -0.8), 0.75


def matern52(m, r, length):
    return (1 + 5**0.5 * r / length + 5 * r**2 / (3 * length**2)) * m.exp(-(5**0.5) * r / length)


def matern32(m, r, length):
    return (1 + r * (3**0.5 / length)) * m.exp(r * (-(3**0.5) / length))


# `m` is torch or mpmath.
PROFILES = {
    "matern52": matern52,
    "matern32": matern32,
    "cosine": lambda m, r, length: m.cos(r / length),
    "log cosh": lambda m, r, length: m.log(m.exp(r / length) + m.exp(-r / length)),
    "wendland": lambda m, r, length: (1 - r / length / 4) ** 4 * (1 + r / length),
    "logarithm": lambda m, r, length: m.log(1 + r / length) - r / length,
    "ewald": lambda m, r, length: m.erf(r / length) / r,
}


@cache
def exact(profile, radius):
    """The gradient, the Hessian and its derivative by the length."""

    def derivative(*orders):
        def f(a, b, length):
            return profile(mpmath, mpmath.hypot(a, b), length)

        with mpmath.workdps(120):
            point = [max(radius, 1e-30) * part for part in DIRECTION]
            return float(mpmath.diff(f, (*point, LENGTH), orders, h=mpmath.mpf(10) ** -45))

    curvatures = ([[derivative(2 - p - q, p + q, n) for q in (0, 1)] for p in (0, 1)] for n in (0, 1))
    return [derivative(1, 0, 0), derivative(0, 1, 0)], *curvatures


def check(entries, profile, dtype, radii=RADII, orders=2):
    """`entries(x, lengths)` gives one value for each point, so one pass gives a derivative of them all."""
    x = (torch.tensor(radii, dtype=torch.float64)[:, None] * torch.tensor(DIRECTION, dtype=torch.float64)).to(dtype)
    x, lengths = x.requires_grad_(), torch.full((len(x),), LENGTH, dtype=dtype, requires_grad=True)

    def by(values, variable):
        return torch.autograd.grad(values.sum(), variable, create_graph=True)[0]

    slopes = by(entries(x, lengths), x)
    curvatures = torch.stack([by(slopes[:, p], x) for p in (0, 1)], 1)
    found = [slopes, curvatures]
    if orders > 2:
        changes = [torch.autograd.grad(c.sum(), lengths, retain_graph=True)[0] for c in curvatures.flatten(1).unbind(1)]
        found.append(torch.stack(changes, 1).view(-1, 2, 2))
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    for values, expected in zip(found, zip(*(exact(profile, radius) for radius in radii), strict=True), strict=False):
        assert_close(values, torch.tensor(expected, dtype=dtype), rtol=tolerance, atol=tolerance)


def from_the_origin(profile, distance=torch.linalg.vector_norm):
    def entries(x, lengths):
        y = x.new_zeros(3, 2)
        return le.ein(lambda i, j: profile(torch, distance(x[i] - y[j]), lengths[i])).mean(1).evaluate()

    return entries


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", PROFILES)
def test_curvature_is_right_at_every_distance(name, dtype):
    check(from_the_origin(PROFILES[name]), PROFILES[name], dtype, RADII[2 * (name == "ewald") :])


@pytest.mark.parametrize("name", ["matern52", "matern32"])
def test_curvature_has_its_gradient_by_a_parameter(name):
    check(from_the_origin(PROFILES[name]), PROFILES[name], torch.float32, orders=3)


@pytest.mark.parametrize("name", ["matern52", "cosine"])
def test_curvature_is_right_on_every_backend(name, streaming_backend):
    check(from_the_origin(PROFILES[name]), PROFILES[name], torch.float32)


def test_a_small_slope_keeps_its_digits():
    a = torch.tensor([1e-7, 0])
    assert_close(grad(pair(matern52))(a, torch.zeros(2)), -5 / 3 * a, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "distance",
    [lambda d: (d @ d).sqrt(), lambda d: ((d**2).sum() + 1e-30) ** 0.5, lambda d: (2 * d).square().sum().sqrt() / 2],
)
def test_a_distance_may_be_spelled_in_any_way(distance):
    check(from_the_origin(matern32, distance), matern32, torch.float32)


def test_the_square_may_be_used_beside_the_distance():
    def entries(x, lengths):
        def entry(i):
            s = x[i].square().sum()
            r = (5 * s / lengths[i] ** 2).sqrt()
            return (1 + r + 5 / 3 * s / lengths[i] ** 2) * torch.exp(-r)

        return le.ein_arr(entry)

    check(entries, matern52, torch.float32)


def test_a_distance_may_depend_on_fewer_indices_than_its_function():
    def entries(x, lengths):
        ones = x.new_ones(40)
        return le.ein(lambda i, j: matern32(torch, x[i].norm() * ones[j], lengths[i])).mean(1).evaluate()

    check(entries, matern32, torch.float32)


def pair(profile, distance=torch.linalg.vector_norm):
    def k(a, b):
        x, y = a[None], b[None]
        return le.ein(lambda i, j: profile(torch, distance(x[i] - y[j]), 1.0)).sum().evaluate()

    return k


@pytest.mark.parametrize(("outer", "inner"), [(jacfwd, grad), (jacrev, grad), (jacrev, jacfwd), (jacfwd, jacfwd)])
@pytest.mark.parametrize("gap", [0, 1e-7])
def test_every_transform_finds_the_mixed_derivative(outer, inner, gap):
    a, b = torch.tensor([gap, 0.0]), torch.zeros(2)
    assert_close(outer(inner(pair(matern52), argnums=0), argnums=1)(a, b), 5 / 3 * torch.eye(2))


def test_a_vectorised_hessian_finds_it_too():
    a, k = torch.zeros(2), pair(matern32)
    assert_close(torch.autograd.functional.hessian(lambda b: k(a, b), a.clone(), vectorize=True), -3 * torch.eye(2))


def test_an_absolute_value_is_a_distance(backend):
    a = torch.ones(1)
    assert_close(hessian(pair(matern52, lambda d: d[0].abs()))(a, a), torch.tensor([[-5 / 3]]))


@pytest.mark.parametrize(
    "profile",
    [
        lambda m, r, length: m.exp(-r),
        lambda m, r, length: (1 + 1.001 * r) * m.exp(-r),
        lambda m, r, length: torch.where(r > 0, m.sin(r) / r, 1),
    ],
    ids=["kink", "slight kink", "supplied value"],
)
def test_a_kink_or_a_supplied_value_has_no_derivatives(profile):
    a = torch.ones(2)
    assert not grad(pair(profile))(a, a).any()
    assert not hessian(pair(profile))(a, a).any()


def test_a_term_without_weight_keeps_its_derivative_by_that_weight():
    x = torch.tensor([[1e-3, 0], [0.3, 0.4], [3, 4]], dtype=torch.float64, requires_grad=True)
    w = torch.zeros(3, 2, dtype=torch.float64, requires_grad=True)

    def by_weights(values):
        return torch.autograd.grad(torch.autograd.grad(values.sum(), x, create_graph=True)[0].sum(), w)

    def mixture(r, w):
        return matern32(torch, r, 100.0) + w[..., 0] * torch.exp(-r) + w[..., 1] * torch.cos(9 * r)

    lazy = le.ein_arr(lambda i: mixture(x[i].norm(), w[i]))
    assert_close(by_weights(lazy), by_weights(mixture(x.norm(dim=1), w)))


def test_repeated_points_on_both_sides_have_their_curvature(backend):
    x, v = torch.tensor([[0.0, 1], [0, 1]], requires_grad=True), torch.tensor([[1.0, 2], [0, 0]])
    energy = le.ein(lambda i, j: matern32(torch, (x[i] - x[j]).norm(), 1.0)).sum().evaluate()
    (force,) = torch.autograd.grad(energy, x, create_graph=True)
    assert_close(torch.autograd.grad(force, x, v)[0], 6 * (v.flip(0) - v))

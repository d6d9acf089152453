"""Rewrites neither overflow nor underflow where dense torch does not."""

import pytest
import torch
from torch.testing import assert_close

import lazyein as le
from tests.support.checks import cases

SCALED = {
    "divided": lambda r, c: r / c,
    "multiplied": lambda r, c: r * (1 / c),
    "on the left": lambda r, c: (1 / c) * r,
}


@cases("scaled", SCALED)
def test_a_scaled_distance_may_be_squared(scaled, backend):
    for size, length in [(1, 1e-23), (1, -1e-40), (1e-18, 1e-21), (1e18, 1e20), (1, 0.0)]:
        z = size * torch.rand(9, 2)
        for c in (torch.tensor(length), length or 1.0):
            found = le.ein_arr(lambda i, j: scaled((z[i] - z[j]).norm(), c) ** 2)  # noqa: B023
            assert_close(found, scaled((z[:, None] - z).norm(dim=-1), c) ** 2, rtol=1e-5, atol=0, equal_nan=True)


@cases("profile", {"gaussian": lambda u: torch.exp(-(u**2)), "matern": lambda u: (1 + u) * torch.exp(-u)})
def test_a_tiny_length_has_torchs_gradients(profile, backend):
    z, length = torch.rand(9, 2, requires_grad=True), torch.tensor(1e-23, requires_grad=True)
    found = le.ein(lambda i, j: profile((z[i] - z[j]).norm() / length)).evaluate()
    assert_close(found, torch.eye(9))
    assert_close(torch.autograd.grad(found.sum(), z)[0], torch.zeros(9, 2))


@pytest.mark.parametrize("columns", [(), (2,)])
@pytest.mark.parametrize(("size", "dtype"), [(1e37, torch.float32), (3e38, torch.float32), (1e308, torch.float64)])
def test_a_softmax_may_weigh_huge_values(size, dtype, columns, backend):
    scores, values = torch.zeros(3, 300, dtype=dtype), torch.full((300, *columns), size, dtype=dtype)
    scores[1], scores[2, 0] = torch.randn(300), 100
    assert_close(le.lazify(scores).softmax(-1) @ values, scores.softmax(-1) @ values, rtol=1e-5, atol=0)


def test_a_softmax_of_huge_values_has_its_gradient(backend):
    scores, values = torch.randn(3, 300, requires_grad=True), 1e37 * torch.rand(300)
    found, expected = (torch.autograd.grad((s.softmax(-1) @ values).sum(), scores) for s in (le.lazify(scores), scores))
    assert_close(found, expected, rtol=1e-4, atol=1e30)


def test_a_softmax_may_weigh_tiny_values(backend):
    scores, values = 10 * torch.randn(3, 300), 1e-35 * torch.rand(300, 2)
    assert_close(le.lazify(scores).softmax(-1) @ values, scores.softmax(-1) @ values, rtol=1e-5, atol=0)


def test_a_product_with_a_diagonal_keeps_its_order():
    big, small = torch.full((4,), 1e30), torch.full((4,), 1e-30)
    found = le.ein(lambda i, j: big[j] * small[j] * torch.where(i == j, big[i], 0)).sum(1)
    assert_close(found.evaluate(), big)


@cases("scaled", SCALED)
def test_a_squared_distance_takes_no_root_and_has_its_curvature(scaled, backend):
    a, length = torch.zeros(1, 2, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    b = torch.zeros(3, 2)
    means = le.ein(lambda i, j: torch.exp(-(scaled((a[i] - b[j]).norm(), length) ** 2))).mean(1)
    assert "distance" not in "".join(map(str, means.explain().steps))
    (slope,) = torch.autograd.grad(means.evaluate(), a, create_graph=True)
    (curvature,) = torch.autograd.grad(slope[0, 0], a, create_graph=True)
    assert_close(curvature, torch.tensor([[-8.0, 0]]))
    assert_close(torch.autograd.grad(curvature.sum(), length)[0], torch.tensor(32.0))

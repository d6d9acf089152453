"""Extremes are found by branch and bound."""

import pytest
import torch

import lazyein as le
from tests.support.skipping import forced, sized

METRICS = {
    "euclidean": lambda a, b: (a - b).norm(dim=-1),
    "manhattan": lambda a, b: (a - b).abs().sum(-1),
    "torus": lambda a, b: (a - b - (a - b).round()).square().sum(-1),
    "hyperbolic": lambda a, b: (1 + (a - b).square().sum(-1) / (2 * (1 + a[..., 1]) * (1 + b[..., 1]))).acosh(),
    "inner product": lambda a, b: -(a * b).sum(-1),
}


@pytest.mark.parametrize(("name", "k"), [*((name, 5) for name in METRICS), ("euclidean", 1), ("euclidean", 40)])
@pytest.mark.on_triton
def test_nearest_neighbours(streaming_backend, name, k):
    n, f = sized(streaming_backend), METRICS[name]
    x, y = torch.rand(n, 2, dtype=torch.float64), torch.rand(2 * n + 5, 2, dtype=torch.float64)
    with forced() as seen:
        result = le.ein(lambda i, j: f(x[i], y[j])).topk(k, largest=False)
    torch.testing.assert_close(tuple(result), tuple(f(x[:, None], y).topk(k, largest=False)))
    assert min(seen.skipped) > 0.25


@pytest.mark.parametrize("reduction", ["amin", "amax", "argmin", "argmax"])
def test_with_a_potential(streaming_backend, reduction):
    n = sized(streaming_backend)
    x, y, g = (torch.rand(size, dtype=torch.float64) for size in ((n, 2), (2 * n, 2), 2 * n))
    with forced() as seen:
        lazy = le.ein(lambda i, j: (x[i] - y[j]).square().sum() - g[j] / 100)
        result = getattr(lazy, reduction)(1).evaluate()
    torch.testing.assert_close(result, getattr((x[:, None] - y).square().sum(-1) - g / 100, reduction)(1))
    assert min(seen.skipped) > 0.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_ties_go_to_the_lowest_index(streaming_backend, dtype):
    n = sized(streaming_backend)
    x, y = torch.randint(30, (n, 2)).to(dtype), 2 * torch.randint(15, (2 * n, 2)).to(dtype)
    with forced() as seen:
        result = le.ein(lambda i, j: (x[i] - y[j]).abs().sum()).argmin(1).evaluate()
    assert torch.equal(result, (x[:, None] - y).abs().sum(-1).argmin(1))
    assert min(seen.skipped) > 0.25


def test_ties_share_the_gradient(streaming_backend):
    n = sized(streaming_backend)
    x = torch.randint(30, (n, 2)).double().requires_grad_()
    y = (2 * torch.randint(15, (2 * n, 2))).double().requires_grad_()
    with forced() as seen:
        nearest = le.ein(lambda i, j: (x[i] - y[j]).square().sum()).amin(1).evaluate()
        result = torch.autograd.grad(nearest.sum(), (x, y))
    torch.testing.assert_close(result, torch.autograd.grad((x[:, None] - y).square().sum(-1).amin(1).sum(), (x, y)))
    assert len(seen.skipped) == len(seen.messages) > 1
    assert min(seen.skipped) > 0.1


def test_a_batch_of_clouds_without_each_point_itself(streaming_backend):
    n = sized(streaming_backend)
    x = torch.rand(2, n, 2, dtype=torch.float64)
    with forced() as seen:
        result = le.ein(lambda b, i, j: torch.where(i == j, torch.inf, (x[b, i] - x[b, j]).norm())).topk(3, -1, False)
    dense = (x[:, :, None] - x[:, None]).norm(dim=-1).masked_fill(torch.eye(n, dtype=torch.bool), torch.inf)
    torch.testing.assert_close(tuple(result), tuple(dense.topk(3, largest=False)))
    assert min(seen.skipped) > 0.1

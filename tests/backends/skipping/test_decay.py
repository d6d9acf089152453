"""Terms below rounding are left out of sums, by a bound for each output."""

import pytest
import torch

import lazyein as le
from tests.support.skipping import forced, sized

PROFILES = {
    "gaussian": lambda r: torch.exp(-((r / 0.02) ** 2)),
    "matern": lambda r: (1 + r / 0.004) * torch.exp(-r / 0.004),
    "logistic": lambda r: torch.sigmoid((0.05 - r) * 400),
    "screened": lambda r: torch.erfc(r / 0.02) / (r + 1e-3),
}


def assert_within_rounding(result, terms, roundings=200):
    assert ((result - terms.sum(1)).abs() <= roundings * 2**-23 * terms.abs().sum(1) + 1e-37).all()


@pytest.mark.parametrize("name", PROFILES)
@pytest.mark.on_triton
def test_a_product(streaming_backend, name):
    n, f = sized(streaming_backend), PROFILES[name]
    x, v = torch.rand(2 * n, 2), torch.randn(2 * n)
    with forced() as seen:
        result = le.ein(lambda i, j: f((x[i] - x[j]).norm())) @ v
    assert_within_rounding(result, f((x.double()[:, None] - x).norm(dim=-1)) * v)
    assert min(seen.skipped) > 0.25


def test_a_lone_point_and_a_huge_weight(streaming_backend):
    n, f = sized(streaming_backend), PROFILES["gaussian"]
    x, y, v = torch.rand(n, 2), torch.rand(2 * n, 2), torch.rand(2 * n)
    x[5], v[11] = torch.tensor([1.13, 0.5]), 1e36
    with forced() as seen:
        result = le.ein(lambda i, j: f((x[i] - y[j]).norm())) @ v
    assert_within_rounding(result, f((x.double()[:, None] - y).norm(dim=-1)) * v, roundings=500)
    assert result[5] > 0
    assert min(seen.skipped) > 0.25


@pytest.mark.parametrize("reduction", ["logsumexp", "softmax"])
def test_scores_with_a_potential(streaming_backend, reduction):
    n = sized(streaming_backend)
    x, y, g, v = inputs = [
        torch.rand(size, dtype=torch.float64, requires_grad=True) for size in ((n, 2), (2 * n, 2), 2 * n, (2 * n, 2))
    ]

    def outcome(scores):
        value = scores.softmax(1) @ v if reduction == "softmax" else scores.logsumexp(1)
        value = value.evaluate() if isinstance(value, le.LazyTensor) else value
        return value, torch.autograd.grad(value.sin().sum(), inputs, materialize_grads=True)

    with forced() as seen:
        result = outcome(le.ein(lambda i, j: 3 * g[j] - (x[i] - y[j]).square().sum() / 2e-4))
    torch.testing.assert_close(result, outcome(3 * g - (x[:, None] - y).square().sum(-1) / 2e-4))
    assert len(seen.skipped) == len(seen.messages) >= 3
    assert min(seen.skipped) > 0.1

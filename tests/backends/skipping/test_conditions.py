"""Conditions on data skip pairs, and leave the dense result."""

import math

import pytest
import torch
import torch.nn.functional as F

import lazyein as le
from tests.support.skipping import forced, sized

SIDE = 10.0


def periodic(d):
    return d - SIDE * torch.round(d / SIDE)


def wrapped(d):
    return (d + SIDE / 2) % SIDE - SIDE / 2


def folded(d):
    return torch.minimum(d.abs(), SIDE - d.abs())


CUTOFFS = {
    "euclidean": lambda d: torch.where(d.norm(dim=-1) < 0.4, d.sum(-1), 0),
    "manhattan": lambda d: torch.where(d.abs().sum(-1) > 0.5, 0, d.cos().prod(-1)),
    "chebyshev": lambda d: (d.abs().amax(-1) <= 0.3) * d[..., 0],
    "round": lambda d: torch.where(periodic(d).square().sum(-1) < 0.2, periodic(d).sum(-1), 0),
    "remainder": lambda d: torch.where(wrapped(d).square().sum(-1) < 0.2, wrapped(d).sum(-1), 0),
    "minimum": lambda d: torch.where(folded(d).square().sum(-1) < 0.2, folded(d).sum(-1), 0),
    "relu": lambda d: F.relu(1 - d.square().sum(-1) / 0.2) ** 2,
    "clamp": lambda d: (1 - d.norm(dim=-1) / 0.4).clamp(min=0) ** 4 * (1 + 10 * d.norm(dim=-1)),
    "masked_fill": lambda d: d.sum(-1).exp().masked_fill(d.square().sum(-1) > 0.2, 0),
    "conjunction": lambda d: torch.where((d.norm(dim=-1) < 0.4) & ((1e3 * d[..., 0]).tan() > 0), 1.0, d.new_zeros(())),
}


@pytest.mark.parametrize("name", CUTOFFS)
@pytest.mark.on_triton
def test_a_cutoff(streaming_backend, name):
    n, f = sized(streaming_backend), CUTOFFS[name]
    x, y = (SIDE * torch.rand(size, 2, dtype=torch.float64) for size in (n, n + 37))
    v = torch.randn(n + 37, 2, dtype=torch.float64)
    with forced() as seen:
        result = le.ein(lambda i, j: f(x[i] - y[j])) @ v
    torch.testing.assert_close(result, f(x[:, None] - y) @ v)
    assert min(seen.skipped) > 0.25


def conditions(n):
    doc, shuffled = torch.randint(12, (n,)).sort().values, torch.randint(12, (n,))
    stamp, length = 1_700_000_000_000 + torch.randint(10_000, (n,)), torch.randint(n // 3, (n,))
    is_live = torch.rand(n) < 0.1
    return {
        "packed": lambda i, j: (doc[i] == doc[j]) & (j <= i),
        "labels": lambda i, j: shuffled[i] == shuffled[j],
        "window": lambda i, j: (stamp[i] - stamp[j]).abs() <= 300,
        "recent": lambda i, j: (stamp[j] <= stamp[i]) & (stamp[j] > stamp[i] - 500),
        "length": lambda i, j: j < length[i],
        "flag": lambda i, j: is_live[j] & (i >= 0),
    }


@pytest.mark.parametrize("name", conditions(3))
def test_a_product_with_a_boolean(streaming_backend, name):
    n = sized(streaming_backend)
    keeps, x, index = conditions(n)[name], torch.randn(n, 3), torch.arange(n)
    with forced() as seen:
        result = le.ein(lambda i, j: keeps(i, j) * torch.dot(x[i], x[j]).sin()).sum(1).evaluate()
    expected = (keeps(index[:, None], index) * (x.double() @ x.double().T).sin()).sum(1)
    torch.testing.assert_close(result.double(), expected, atol=1e-4, rtol=1e-4)
    assert min(seen.skipped) > 0.25


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_attention_on_packed_documents(streaming_backend, fill):
    n = sized(streaming_backend)
    doc, index = torch.randint(10, (2, n)).sort().values, torch.arange(n)
    q, k, v = inputs = [torch.randn(2, n, 16, requires_grad=True) for _ in range(3)]

    def score(b, i, j):
        return torch.where((doc[b, i] == doc[b, j]) & (j <= i), torch.dot(q[b, i], k[b, j]) / 4, fill)

    with forced() as seen:
        result = le.ein(score).softmax(-1) @ v
        gradients = torch.autograd.grad(result.square().sum(), inputs)
    mask = (doc[:, :, None] == doc[:, None]) & (index <= index[:, None])
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask)
    torch.testing.assert_close(result, expected.float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.square().sum(), inputs), atol=1e-3, rtol=1e-3)
    assert len(seen.skipped) >= 3
    assert min(seen.skipped) > 0.4


def test_a_row_of_lowest_scores_is_uniform(streaming_backend):
    n = sized(streaming_backend)
    length, x, v = torch.randint(n // 4, (n,)), torch.randn(n), torch.randn(n, 2)
    length[::7] = 0
    lowest = torch.finfo(torch.float32).min
    with forced():
        result = le.ein(lambda i, j: torch.where(j < length[i], x[i] * x[j], lowest)).softmax(-1) @ v
    expected = torch.where(torch.arange(n) < length[:, None], x[:, None] * x, lowest).double().softmax(-1) @ v.double()
    torch.testing.assert_close(result, expected.float())


def test_second_derivatives_of_an_energy_skip(streaming_backend):
    n = sized(streaming_backend)
    x = (SIDE * torch.rand(n, 2, dtype=torch.float64)).requires_grad_()

    def pair(d, is_other):
        s = periodic(d).square().sum(-1)
        return torch.where(is_other & (s < 0.3), 1 / (s + 0.1) ** 3, 0)

    def derivatives(energy):
        (force,) = torch.autograd.grad(energy, x, create_graph=True)
        return energy, force, torch.autograd.grad(force.square().sum(), x)[0]

    with forced() as seen:
        result = derivatives(le.ein(lambda i, j: pair(x[i] - x[j], i != j)).sum().evaluate())
    torch.testing.assert_close(result, derivatives(pair(x[:, None] - x, ~torch.eye(n, dtype=torch.bool)).sum()))
    assert len(seen.skipped) == len(seen.messages) >= 3
    assert min(seen.skipped) > 0.2


@pytest.mark.parametrize("odd", [0.5, math.nan])
def test_a_cutoff_for_each_pair_of_types(streaming_backend, odd):
    n = sized(streaming_backend)
    x, kind, radii = SIDE * torch.rand(n, 2), torch.randint(5, (n,)), 0.4 * torch.rand(5, 5)
    radii[1, 2] = odd
    with forced() as seen:
        result = le.ein(lambda i, j: ~((x[i] - x[j]).norm() >= radii[kind[i], kind[j]])).sum(1).evaluate()
    assert torch.equal(result, (~((x[:, None] - x).norm(dim=-1) >= radii[kind[:, None], kind])).sum(1))
    assert min(seen.skipped) > 0.25 or math.isnan(odd)


def test_the_gradient_of_a_table_that_pairs_read(streaming_backend):
    n = sized(streaming_backend)
    x, kind, table = SIDE * torch.rand(n, 2), torch.randint(4, (n,)), torch.randn(4, 4, requires_grad=True)
    with forced() as seen:
        energy = le.ein(lambda i, j: ((x[i] - x[j]).norm() < 0.4) * table[kind[i], kind[j]] ** 2).sum().evaluate()
        result = torch.autograd.grad(energy, table)
    expected = (((x[:, None] - x).norm(dim=-1) < 0.4) * table.double()[kind[:, None], kind] ** 2).sum()
    torch.testing.assert_close(result, torch.autograd.grad(expected, table))
    assert len(seen.skipped) == 2


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_the_gradient_of_a_complex_table_that_pairs_read(dtype):
    n = sized("tiled")
    x, kind, table = SIDE * torch.rand(n, 2), torch.randint(4, (n,)), torch.randn(4, 4, dtype=dtype, requires_grad=True)
    weights = torch.randn(n, dtype=dtype)
    with le.options(backend="tiled"), forced() as seen:
        sums = le.ein(lambda i, j: torch.where((x[i] - x[j]).norm() < 0.4, table[kind[i], kind[j]], 0)).sum(1)
        result = torch.autograd.grad(sums.evaluate(), table, weights)
    dense = torch.where((x[:, None] - x).norm(dim=-1) < 0.4, table.cdouble()[kind[:, None], kind], 0)
    torch.testing.assert_close(result, torch.autograd.grad(dense.sum(1), table, weights.cdouble()))
    assert len(seen.skipped) == 2

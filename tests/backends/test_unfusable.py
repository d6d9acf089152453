"""What cannot be fused runs in tiles, and a backend that is named but cannot run it says so."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn, strategies

# Functions of one difference of two points, written so that they also apply to a whole array of differences.
UNFUSABLE = {
    "sort": lambda d: d.sort().values[..., 1],
    "median": lambda d: d.median(-1).values,
    "fft": lambda d: torch.fft.fft(d).abs().sum(-1),
    "complex arcsine": lambda d: torch.asin(1j + d).sum(-1).abs(),
    "exponential": lambda d: torch.linalg.matrix_exp(-d[..., None] * d[..., None, :])[..., 0, 1],
}


def pairwise(function, x, y):
    return le.ein(lambda i, j: function(x[i] - y[j]))


@pytest.fixture
def points():
    return [randn(size, 3, requires_grad=True) for size in (33, 103)]


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "dense"}, {"backend": "tiled"}, {"backend": "tiled", "max_memory": "64KB"}],
    ids=["auto", "dense", "tiled", "small tiles"],
)
@cases("function", UNFUSABLE)
def test_unfusable_formula_has_the_dense_value_and_gradients(points, function, options):
    x, y = points
    result = pairwise(function, x, y).logsumexp(1).evaluate(**options)
    assert_matches_with_gradients(result, function(x[:, None] - y).logsumexp(1), points)


@cases("function", UNFUSABLE)
@pytest.mark.no_kernel
def test_llvm_refuses_what_it_cannot_fuse(points, function):
    with pytest.raises(le.BackendError, match="llvm"):
        pairwise(function, *points).sum(1).evaluate(backend="llvm")


def test_large_unfusable_formula_is_planned_in_tiles():
    x = torch.zeros(100_000, 3)
    plan = pairwise(UNFUSABLE["sort"], x, x).sum(1).explain(max_memory="50MB")
    assert "tiled" in strategies(plan)
    assert plan.peak_bytes <= 50 * 2**20


def test_unfusable_work_on_one_index_is_hoisted_out_of_llvms_way(points):
    x, y = points
    lazy = le.ein(lambda i, j: (x[i].sort().values - y[j].cumsum(0)).abs().sum()).sum(1)
    expected = (x.sort().values[:, None] - y.cumsum(1)).abs().sum((1, 2))
    assert_matches_with_gradients(lazy.evaluate(backend="llvm"), expected, points)


class Sorted(torch.nn.Module):
    def forward(self, x):
        return x.sort().values


@pytest.mark.parametrize("budget", ["128KB", "1GB"])
def test_module_of_a_pair_runs_in_tiles_and_gets_gradients(points, budget):
    x, y = points
    layers = [torch.nn.Linear(6, 8), Sorted(), torch.nn.GELU(), torch.nn.Linear(8, 1)]
    mlp = torch.nn.Sequential(*layers).double()
    lazy = le.ein(lambda i, j: mlp(torch.cat([x[i], y[j]])).squeeze())
    expected = mlp(torch.cat(torch.broadcast_tensors(x[:, None], y), -1)).squeeze(-1)
    result = lazy.sum(1).evaluate(backend="tiled", max_memory=budget)
    assert_matches_with_gradients(result, expected.sum(1), [x, y, *mlp.parameters()])


def test_complex_product_and_its_gradients():
    n = 65
    signal = torch.randn(n, dtype=torch.complex128, requires_grad=True)
    fourier = le.ein(lambda i, j: torch.exp(-2j * torch.pi * (i * j).double() / n), shape=(n, n))
    with le.options(backend="tiled", max_memory="64KB"):
        assert_matches_with_gradients(fourier @ signal, torch.fft.fft(signal), [signal])


def test_complex_inputs_get_conjugate_gradients():
    a, b = (torch.randn(size, dtype=torch.complex128, requires_grad=True) for size in (7, 9))
    result = le.ein(lambda i, j: torch.sin(a[i] * b[j].conj())).sum(1).evaluate(backend="tiled")
    assert_matches_with_gradients(result, torch.sin(a[:, None] * b.conj()).sum(1), [a, b])


def test_unfusable_vector_result_keeps_its_axis(points):
    x, y = points
    result = pairwise(lambda d: d.argsort(), x, y).evaluate(backend="tiled")
    assert_matches(result, (x[:, None] - y).argsort())


@pytest.mark.parametrize("reduce", [lambda k: k, lambda k: k.logsumexp(1), lambda k: k.tril().sum(0)])
def test_recomputed_tiles_and_derivative_formulas_give_the_same_gradient(points, reduce):
    x, y = points
    lazy = reduce(le.ein(lambda i, j: (x[i] - y[j]).sort().values.cumsum(0).square().sum()))
    expected = reduce((x[:, None] - y).sort().values.cumsum(-1).square().sum(-1))
    for create_graph in (False, True):
        result = lazy.evaluate(backend="tiled", max_memory="256KB")
        found = torch.autograd.grad(result.square().sum(), [x, y], create_graph=create_graph)
        torch.testing.assert_close(found, torch.autograd.grad(expected.square().sum(), [x, y], retain_graph=True))

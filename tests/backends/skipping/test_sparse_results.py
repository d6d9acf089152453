"""`nonzero`, `to_sparse` and `to_sparse_csr`."""

import pytest
import torch

import lazyein as le
from tests.support.skipping import forced, sized

EMPTY = pytest.param((0,), marks=pytest.mark.no_kernel)


@pytest.mark.parametrize(
    "shape", [(), EMPTY, (1,), (70,), (3, 0), (1, 70), (70, 1), (67, 131), (3, 40, 50), (2, 1, 3, 9)]
)
@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_as_torch(backend, shape, density):
    x = torch.randn(shape) * (torch.rand(shape) < density)
    lazy = le.lazify(x) * 2
    assert torch.equal(lazy.nonzero(), x.nonzero())
    torch.testing.assert_close(torch.nonzero(lazy, as_tuple=True), x.nonzero(as_tuple=True))
    torch.testing.assert_close(lazy.to_sparse(), (2 * x).to_sparse())
    if x.ndim == 2:
        torch.testing.assert_close(lazy.to_sparse_csr(), (2 * x).to_sparse_csr())


def test_nan_is_not_zero(backend):
    x = torch.tensor([[0.0, torch.nan], [-0.0, 1e-45]])
    assert le.lazify(x).nonzero().tolist() == [[0, 1], [1, 1]]


@pytest.mark.on_triton
def test_a_radius_graph_builds_one_tree(streaming_backend):
    x = torch.rand(sized(streaming_backend), 2, dtype=torch.float64)
    with forced() as seen:
        result = (le.ein(lambda i, j: (x[i] - x[j]).norm()) < 0.04).nonzero()
    assert torch.equal(result, ((x[:, None] - x).norm(dim=-1) < 0.04).nonzero())
    assert (len(seen.skipped), seen.trees) == (2, 1)
    assert min(seen.skipped) > 0.25


@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr"])
def test_values_have_gradients_at_a_size_that_cannot_be_dense(layout):
    x = torch.arange(300_000, dtype=torch.float64).requires_grad_()
    sparse = getattr(le.ein(lambda i, j: (1.5 - (x[i] - x[j]).abs()).relu() * x[j].cos()), layout)()
    (result,) = torch.autograd.grad(sparse.values().sum(), x)
    expected = 1.5 * x.cos().sum() + ((1.5 - x.diff()) * (x[1:].cos() + x[:-1].cos())).sum()
    assert len(sparse.values()) == 3 * len(x) - 2
    torch.testing.assert_close(result, torch.autograd.grad(expected, x)[0])


@pytest.mark.parametrize("budget", ["4GB", "60MB"])
def test_entries_that_a_sample_of_the_rows_misses(budget):
    is_full, x = torch.arange(5000) % 39 == 1, torch.randn(5000)
    with le.options(max_memory=budget):
        result = le.ein(lambda i, j: is_full[i] & (x[j] > -1)).nonzero()
    assert torch.equal(result, (is_full[:, None] & (x > -1)).nonzero())
    with le.options(max_memory="2MB"), pytest.raises(le.MemoryBudgetError, match=f"{len(result):,} nonzero"):
        le.ein(lambda i, j: is_full[i] & (x[j] > -1)).nonzero()


@pytest.mark.parametrize("n", [200_000, pytest.param(10**6, marks=pytest.mark.thorough)])
def test_a_band_of_indices(n):
    assert torch.equal(le.eye(n).nonzero(), torch.arange(n)[:, None].expand(-1, 2))


def test_too_many_entries_are_counted_and_refused():
    x = torch.rand(3000)
    with le.options(max_memory="5MB"), pytest.raises(le.MemoryBudgetError, match=r"9,000,000 nonzero .*!= 0"):
        le.ein(lambda i, j: x[i] + x[j] + 1).nonzero()


def test_shapes_that_it_cannot_take():
    with pytest.raises(RuntimeError, match="takes a matrix"):
        le.lazify(torch.ones(2, 3, 4)).to_sparse_csr()
    with pytest.raises(RuntimeError, match="cannot number"):
        le.lazify(torch.ones(1)).expand(2**21 + 1, 2**20 + 1, 2**20 + 1).nonzero()

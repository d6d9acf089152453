"""Products with sparse and strided matrices read them in place, and so keep to the budget."""

import numpy as np
import pytest
import torch
from scipy import sparse

import lazyein as le
from lazyein.lazy.sparse import CoordinateLazyTensor
from lazyein.testing import check_lazy
from tests.support.checks import assert_matches, cases, randn
from tests.support.memory import with_peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* beta")

N = 20_000


@pytest.fixture(scope="module")
def matrix():
    """Two million entries."""
    random = np.random.default_rng(0)
    cols = np.arange(0, N, 200, dtype=np.int32) + random.integers(200, size=(N, 100), dtype=np.int32)
    starts = np.arange(0, cols.size + 1, 100, dtype=np.int32)
    return sparse.csr_array((random.random(cols.size, dtype=np.float32), cols.ravel(), starts), (N, N))


def as_torch(matrix):
    starts, cols, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(starts.long(), cols.long(), values, matrix.shape, check_invariants=True)


FORMATS = {
    "scipy csr": lambda s: s,
    "scipy csc": lambda s: s.tocsc(),
    "scipy coo": lambda s: s.tocoo(),
    "torch csr": as_torch,
    "torch coo": lambda s: as_torch(s).to_sparse_coo(),
}


@cases("convert", FORMATS)
def test_sparse_products_keep_to_the_budget(matrix, convert):
    stored, v = convert(matrix), torch.rand(N, requires_grad=True)

    def work():
        A = le.lazify(stored)
        (gradient,) = torch.autograd.grad(A @ v, v, v)
        with torch.no_grad():
            return gradient, A @ v, v @ A, A.sum(1).evaluate(), A.diagonal().evaluate(), (2 * A + le.eye(N))[::2] @ v

    with le.options(max_memory="5MB"):
        results, peak = with_peak_bytes(work)
    S, w = matrix.astype(np.float64), v.detach().numpy()
    for result, expected in zip(
        results, [w @ S, S @ w, w @ S, S.sum(1), S.diagonal(), (2 * (S @ w) + w)[::2]], strict=True
    ):
        assert_matches(result, torch.from_numpy(expected).float())
    assert peak <= 5e6


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_entries_of_a_compressed_matrix_are_found_in_place(layout):
    matrix = sparse.random(40, 7, density=0.6, random_state=0, format=layout)
    tiles = le.lazify(matrix).sin().evaluate(max_memory=12_000, backend="tiled")
    assert_matches(tiles, torch.from_numpy(matrix.toarray()).sin())


def test_unsorted_matrix_is_not_changed_when_scipy_sorts_it():
    matrix = sparse.csr_array(([1.0, 2.0, 4.0], [1, 0, 1], [0, 3]), shape=(1, 2))
    lazy = le.lazify(matrix).float()
    matrix.sum_duplicates()
    assert lazy.evaluate().tolist() == [[2, 5]]


def test_index_out_of_range_is_refused():
    with pytest.raises(ValueError, match="ind"):
        le.lazify(sparse.csr_array(([1.0], [5], [0, 1]), shape=(1, 2)))


def test_repeated_places_add_up_in_every_operation():
    places = torch.tensor([[2, 0, 2, 1, 1], [1, 0, 1, 1, 1]])
    tensor = torch.sparse_coo_tensor(places, randn(5), (3, 4), check_invariants=True)
    check_lazy(le.lazify(tensor), tensor.to_dense())


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("compressed", [0, 1])
def test_derivatives_of_a_product_in_pieces(dtype, compressed):
    places = [torch.tensor([0, 0, 2, 2, 5]), torch.tensor([0, 3, 0, 1, 2])][:: 1 - 2 * compressed]

    def product(values, rhs):
        with le.options(max_memory=400):
            return CoordinateLazyTensor(places, values, (4, 4), compressed, not compressed)._matmul(rhs)

    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in (5, (4, 2))]
    assert torch.autograd.gradcheck(product, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)
    for in_dims in (0, None), (None, 0):
        stacked = [x if dim is None else torch.stack([x, 2 * x]) for x, dim in zip(inputs, in_dims, strict=True)]
        assert_matches(torch.vmap(product, in_dims)(*stacked)[1], 2 * product(*inputs))


VIEWS = {
    "strided": lambda a: a[::2, ::2],
    "expanded": lambda a: a[:1, :1000].expand(1000, -1),
    "overlapping": lambda a: a.flatten()[:1999].unfold(0, 1000, 1),
    "strided batch": lambda a: a.view(2, 1000, 2000)[..., ::2],
    "batch with gaps": lambda a: a.view(2, 4, 500, 1000)[:, :2],
}


@cases("view", VIEWS)
def test_product_with_a_view_keeps_to_the_budget(view):
    stored, v = view(torch.rand(2000, 2000)), torch.rand(1000, requires_grad=True)

    def work():
        product = le.lazify(stored) @ v
        return product, *torch.autograd.grad(product.sum(), v), (le.lazify(stored) @ le.lazify(v)).evaluate()

    with le.options(max_memory="1MB"):
        (product, gradient, lazily), peak = with_peak_bytes(work)
    assert_matches(product, (stored.double() @ v.double()).float())
    assert_matches(lazily, product)
    assert_matches(gradient, stored.flatten(0, -2).double().sum(0).float())
    assert peak <= 1e6

"""`le.ein(f).evaluate()[a, b]` equals `f(tensor(a), tensor(b))`."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, cases, loop, randn
from tests.support.kernels import dense_gaussian, gaussian

generator = torch.Generator().manual_seed(0)
x, y, A, T, b, w = (
    torch.randn(shape, dtype=torch.float64, generator=generator)
    for shape in [(5, 4), (7, 4), (5, 7), (2, 5, 7), (11,), (4,)]
)
p, q = torch.tensor([4, 0, 0, -1, 2]), torch.tensor([6, -7, 3, 3, 1, 0, -2])

# All are 5 × 7 in their indices.
FUNCTIONS = {
    "constant": lambda i, j: torch.tensor(2.5),
    "unused index": lambda i, j: x[i, 0].exp(),
    "indices as values": lambda i, j: 10 * i + j,
    "true division of indices": lambda i, j: i / 5 - j / 7,
    "comparison of indices": lambda i, j: i == j,
    "floor division of a negative": lambda i, j: (i - j) // 3,
    "remainder of a negative": lambda i, j: (i - j) % 3,
    "negative divisor": lambda i, j: (i - j) // -2 + (i * j) % -4,
    "read at a sum": lambda i, j: b[i + j] * A[i, j],
    "negative read wraps": lambda i, j: b[i - j] * A[i, j],
    "read at quotient and remainder": lambda i, j: A[(7 * i + j) % 5, (7 * i + j) // 5],
    "gather with negative entries": lambda i, j: A[p[i], q[j]].sin() * b[j],
    "gather of a gather": lambda i, j: b[q[p[i]] + j // 2],
    "chained reads": lambda i, j: A[i][j] + T[1][i][j],
    "one index twice": lambda i, j: A[i, i] * A[i, j],
    "ellipsis": lambda i, j: (T[..., i, j] ** 2).sum(),
    "slice beside an index": lambda i, j: (x[i, :3] - y[j, 1:]).abs().sum(),
    "strided slice": lambda i, j: (x[i, ::2] - y[j, 1::2]).abs().sum(),
    "column": lambda i, j: (A[:, j] - x[i, 0]).tanh().sum(),
    "element of a computed vector": lambda i, j: (x[i] - y[j]).exp()[2],
    "norm": lambda i, j: torch.linalg.norm(x[i] - y[j]),
    "l1 norm": lambda i, j: (x[i] - y[j]).norm(p=1),
    "dot of pairwise values": lambda i, j: torch.dot((x[i] - y[j]) ** 2, w),
    "matmul of vectors": lambda i, j: torch.tanh(x[i] @ y[j]),
    "captured tensor beside a pair": lambda i, j: ((x[i] - y[j]) / w).square().mean(),
    "python helper and loop": lambda i, j: sum(torch.cos(x[i, k] * y[j, k]) for k in range(4)),
    "vector result": lambda i, j: x[i] - y[j],
    "matrix result": lambda i, j: x[i][:, None] * y[j][None, :2],
    "stacked result": lambda i, j: torch.stack([A[i, j], x[i, 0] * y[j, 1], b[j]]),
}


@cases("f", FUNCTIONS)
def test_entries_equal_calls_of_the_function(f, backend):
    assert_matches(le.ein(f, shape=(5, 7)), loop(f, (5, 7)))


def test_each_parameter_gives_one_axis_in_order(backend):
    assert_matches(le.ein(lambda i: b[i].sin()), b.sin())
    assert_matches(le.ein(lambda j, n, i: T[n, i, j] * A[i, j]), (T * A).permute(2, 0, 1))
    assert_matches(le.ein(lambda n, i, j, k: T[n, i, j] * y[j, k]), T[..., None] * y)


def test_parameter_with_a_default_is_not_an_index():
    assert_matches(le.ein(lambda i, s=2.0: s * b[i]), 2 * b)


def test_ein_is_a_decorator():
    @le.ein
    def difference(i, j):
        return x[i, 0] - y[j, 0]

    assert isinstance(difference, le.LazyTensor)
    assert_matches(difference, x[:, :1] - y[:, 0])


def test_ein_arr_returns_a_plain_tensor():
    result = le.ein_arr(lambda i, j: A[i, j] + j, (None, 3))
    assert type(result) is torch.Tensor
    assert_matches(result, A[:, :3] + torch.arange(3))


def test_function_reads_other_lazy_tensors(backend):
    inner = gaussian(x, y)
    outer = le.ein(lambda j, i: inner[i, j] * b[j] + inner[p[i], 0], shape=(7, 5))
    expected = dense_gaussian(x, y)
    assert_matches(outer, (expected * b[:7] + expected[p, :1]).T)


def test_function_reads_a_whole_row_of_a_lazy_tensor(backend):
    inner = gaussian(x, y)
    assert_matches(le.ein(lambda i: (inner[i] * A[i]).sum()), (dense_gaussian(x, y) * A).sum(1))


def test_python_values_are_captured_when_the_tensor_is_built():
    scale = 2.0
    lazy = le.ein(lambda i, j: scale * A[i, j].sin())
    scale = 3.0
    assert_matches(lazy, 2 * A.sin())


def test_module_of_one_index_is_hoisted_out_of_any_backend(backend):
    mlp = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6), torch.nn.Linear(6, 2)).double()
    lazy = le.ein(lambda i, j: torch.exp(-0.5 * ((mlp(x[i]) - mlp(y[j])) ** 2).sum()))
    assert_matches(lazy, dense_gaussian(mlp(x), mlp(y)))


def test_embedding_takes_an_index(backend):
    table = torch.nn.Embedding(7, 4).double()
    lazy = le.ein(lambda i, j: (x[i] - table(j)).abs().sum(), shape=(None, 7))
    assert_matches(lazy, (x[:, None] - table.weight).abs().sum(-1))


@pytest.mark.parametrize("reduction", ["sum", "mean", "prod", "amax", "amin", "argmax", "argmin"])
def test_reduction_nested_in_the_function(reduction, backend):
    lazy = le.ein(lambda i, j: getattr(le.ein(lambda k: x[i, k] - y[j, k]), reduction)())
    assert_matches(lazy, getattr(x[:, None] - y, reduction)(-1))


def test_inner_sum_over_two_indices(backend):
    lazy = le.ein(lambda n: le.sum(lambda i, j: torch.sin(T[n, i, j] * A[i, j])))
    assert_matches(lazy, torch.sin(T * A).sum((1, 2)))


def test_inner_sums_nest(backend):
    lazy = le.ein(lambda i: le.sum(lambda j: A[i, j] * le.sum(lambda k: (x[i, k] - y[j, k]) ** 2).sqrt()))
    assert_matches(lazy, (A * (x[:, None] - y).norm(dim=-1)).sum(1))


def test_inner_sum_of_vectors_keeps_their_axis(backend):
    assert_matches(le.ein(lambda i: le.sum(lambda j: A[i, j].exp() * y[j])), A.exp() @ y)


def test_inner_sum_counts_terms_that_ignore_its_index(backend):
    assert_matches(le.ein(lambda i, j: le.sum(lambda k: A[i, j], shape=(3,))), 3 * A)


def test_long_inner_reduction_under_an_outer_one(backend):
    left, right = randn(9, 203), randn(203, 65)
    lazy = le.ein(lambda i, j: le.ein(lambda k: left[i, k] + right[k, j]).amin())
    assert_matches(lazy.logsumexp(1), (left[:, :, None] + right).amin(1).logsumexp(1))


def test_correlation_as_an_inner_sum(backend):
    lazy = le.ein(lambda i: le.sum(lambda k: b[i + k] * w[k]))
    assert_matches(lazy, b.unfold(0, 4, 1) @ w)

"""`le.ein` returns the structure that it recognises, and only where that structure is really there."""

import pytest
import torch

import lazyein as le
from lazyein.lazy import (
    DiagLazyTensor,
    FormulaLazyTensor,
    IndexLazyTensor,
    KroneckerLazyTensor,
    MatmulLazyTensor,
    ToeplitzLazyTensor,
    base,
)
from lazyein.lazy.scaled import ScaledLazyTensor
from lazyein.lazy.sum import SumLazyTensor
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, loop, randn, strategies
from tests.support.kernels import dense_gaussian, gaussian

generator = torch.Generator().manual_seed(0)
x, y, A, B, d = (
    torch.randn(shape, dtype=torch.float64, generator=generator) for shape in [(5, 3), (5, 3), (5, 4), (4, 5), (5,)]
)
p, q = torch.tensor([4, 0, 0, -1, 2]), torch.tensor([3, -4, 1, 1, 0])

# All are 5 × 5.
RECOGNISED = {
    "dot": (MatmulLazyTensor, lambda i, j: torch.dot(x[i], y[j])),
    "dot the other way": (MatmulLazyTensor, lambda i, j: torch.dot(x[j], y[i])),
    "sum of a product": (MatmulLazyTensor, lambda i, j: (x[i] * y[j]).sum()),
    "where on equality": (DiagLazyTensor, lambda i, j: torch.where(i == j, d[i], 0)),
    "product with equality": (DiagLazyTensor, lambda i, j: (i == j) * d[j]),
    "gather": (IndexLazyTensor, lambda i, j: A[p[i], q[j]]),
    "absolute difference": (ToeplitzLazyTensor, lambda i, j: d[(i - j).abs()]),
    "negative difference": (ToeplitzLazyTensor, lambda i, j: d[j - i]),
    "circulant": (ToeplitzLazyTensor, lambda i, j: d[(3 + i - j) % 5]),
    "causal": (ToeplitzLazyTensor, lambda i, j: torch.where(i >= j, d[i - j], 0)),
    "shifted band": (ToeplitzLazyTensor, lambda i, j: (i == j + 2) * d[0] - (i + 1 == j) * d[1]),
    "stationary": (ToeplitzLazyTensor, lambda i, j: torch.exp(-(((i.double() - j.double()) / d[0]) ** 2))),
    "odd": (ToeplitzLazyTensor, lambda i, j: torch.sin(d[0] * (i - j)) + 1),
    "buckets": (ToeplitzLazyTensor, lambda i, j: d[p[torch.maximum(i, j) - torch.minimum(i, j)]]),
    "spectral mixture": (ToeplitzLazyTensor, lambda i, j: (x[0] * torch.cos(y[0] * (i - j))).sum()),
    "scaled dot": (ScaledLazyTensor, lambda i, j: d[0].exp() * torch.dot(x[i], y[j]) / 3),
    "negated gather": (ScaledLazyTensor, lambda i, j: -A[p[i], q[j]]),
    "sum": (SumLazyTensor, lambda i, j: d[i] - torch.dot(x[i], y[j]) + 2 * d[i - j] + (i == j)),
    "kernel and noise": (SumLazyTensor, lambda i, j: 0.1 * (i == j) + torch.sin(d[i] - d[j])),
    "distance": (FormulaLazyTensor, lambda i, j: torch.exp(-((x[i] - y[j]) ** 2).sum())),
    "function of a dot": (FormulaLazyTensor, lambda i, j: torch.tanh(torch.dot(x[i], y[j]))),
}

LOOKALIKES = {
    "dot of one index": lambda i, j: torch.dot(x[i], y[i]) + d[j],
    "factor with both indices": lambda i, j: (x[i] * (y[j] + x[i])).sum(),
    "maximum of a product": lambda i, j: (x[i] * y[j]).amax(),
    "value off the diagonal": lambda i, j: torch.where(i == j, d[i], 1),
    "swapped branches": lambda i, j: torch.where(i == j, 0, d[i]),
    "shifted diagonal": lambda i, j: torch.where(i == j + 1, d[i], 0),
    "inequality": lambda i, j: (i != j) * d[j],
    "equality of gathers": lambda i, j: (p[i] == p[j]) * d[j],
    "Hankel": lambda i, j: d[(i + j) % 5],
    "uneven steps": lambda i, j: d[(2 * i - j) % 5],
    "difference of data": lambda i, j: (d[i] - d[j]).abs(),
    "difference of quotients": lambda i, j: d[i // 2 - j // 2],
    "difference with a weight": lambda i, j: d[j] * d[i - j] * d[i],
    "nearly even": lambda i, j: d[(i - j + 1).abs() % 5],
    "even but for a mask": lambda i, j: d[(i - j).abs()] * (i > j),
    "ragged blocks": lambda i, j: A[i // 2, j // 2] * B[i % 2, j % 2],
    "dividing by a product": lambda i, j: 2 / torch.dot(x[i], y[j]),
    "transposed gather": lambda i, j: A[p[j], q[i]],
    "gather by one index": lambda i, j: A[p[i], q[i]],
}


def test_dot_of_rows_is_a_product():
    left, right = torch.randn(5, 10), torch.randn(5, 10)
    lazy = le.ein(lambda i, j: torch.dot(left[i], right[j]))
    assert isinstance(lazy, MatmulLazyTensor)
    assert_matches(lazy, left @ right.T)


@cases("case", RECOGNISED)
def test_structure_is_recognised(case):
    node, f = case
    lazy, expected = le.ein(f, (5, 5)), loop(f, (5, 5))
    assert isinstance(lazy, node)
    assert_matches(lazy, expected)
    assert_matches(lazy @ A, expected @ A, 1e-7)


def test_inner_sum_of_a_product_is_a_product():
    lazy = le.ein(lambda i, j: le.sum(lambda k: A[i, k] * B[k, j]))
    assert isinstance(lazy, MatmulLazyTensor)
    assert_matches(lazy, A @ B)


def test_gather_from_a_lazy_tensor_is_an_index_node():
    kernel = gaussian(x, y)
    lazy = le.ein(lambda i, j: kernel[p[i], q[j]])
    assert isinstance(lazy, IndexLazyTensor)
    assert_matches(lazy, dense_gaussian(x, y)[p][:, q])


def test_batch_of_dots_is_a_product():
    left, right = randn(2, 5, 3), randn(2, 7, 3)
    lazy = le.ein(lambda b, i, j: torch.dot(left[b, i], right[b, j]))
    assert isinstance(lazy, MatmulLazyTensor)
    assert_matches(lazy, left @ right.mT)


def test_batch_of_diagonals_is_a_diagonal():
    lazy = le.ein(lambda b, i, j: torch.where(i == j, A[b, i], 0))
    assert isinstance(lazy, DiagLazyTensor)
    assert_matches(lazy, torch.diag_embed(A))


def test_sum_of_scaled_structures_multiplies_in_linear_time():
    n = 100_000
    u, noise, v = randn(n, 3), randn(n), randn(n, 1)
    lazy = le.ein(lambda i, j: 2 * torch.dot(u[i], u[j]) + 0.5 * torch.where(i == j, noise[i], 0))
    plan = (lazy @ le.lazify(v)).explain()
    assert "structured" in strategies(plan)
    assert plan.flops < 1000 * n
    assert_matches(lazy @ v, 2 * u @ (u.T @ v) + 0.5 * noise[:, None] * v, 1e-8)


@cases("f", LOOKALIKES)
def test_lookalike_keeps_its_own_value(f):
    lazy, expected = le.ein(f, shape=(5, 5)), loop(f, (5, 5))
    assert_matches(lazy, expected)
    assert_matches(lazy @ A, expected @ A)


@pytest.mark.parametrize("shape", [(2, 5), (5, 3), (3, 3)])
@cases("case", RECOGNISED)
def test_smaller_shape_crops_a_structure(case, shape):
    _, f = case
    lazy, expected = le.ein(f, shape), loop(f, shape)
    assert_matches(lazy, expected)
    assert_matches(lazy @ d[: shape[1]], expected @ d[: shape[1]], 1e-7)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64])
def test_sum_of_a_product_keeps_the_dtype_rule_of_sum(dtype):
    u = torch.tensor([[100, 100, 1], [0, 100, 3]]).to(dtype)

    def f(i, j):
        return (u[i] * u[j]).sum()

    assert_matches(le.ein(f), loop(f, (2, 2)))


def test_sum_of_a_product_promotes_its_factors():
    single = x.float()
    assert_matches(le.ein(lambda i, j: (single[i] * y[j]).sum()), single.double() @ y.T)


# All are 12 × 12.
KRONECKERS = {
    "plain": (2, lambda i, j: A[i // 4, j // 3] * B[i % 4, j % 3]),
    "swapped and scaled": (2, lambda i, j: B[j % 3, i % 4] * 2 * A[j // 3, i // 4]),
    "three factors": (3, lambda i, j: A[i // 6, j // 4] * B[i // 2 % 3, j % 4 // 2] * x[i % 2, j % 2]),
    "of structures": (2, lambda i, j: (i // 3 == j // 3) * d[(i % 3 - j % 3).abs()]),
    "one column": (2, lambda i, j: torch.cos(d[i // 4] * j) * B[i % 4, 0]),
    "mixed dtypes": (2, lambda i, j: p[i // 4 + j // 6] * B[i % 4, j % 6 // 2]),
}


@cases("case", KRONECKERS)
def test_kronecker_product_is_recognised(case):
    count, f = case
    lazy, expected, v = le.ein(f, (12, 12)), loop(f, (12, 12)), randn(12)
    assert isinstance(lazy, KroneckerLazyTensor)
    assert len(lazy.factors) == count
    assert_matches(lazy, expected)
    assert_matches(lazy @ v, expected @ v)


def test_crossed_digits_are_no_kronecker_product():
    def f(i, j):
        return A[i // 4, j % 3] * B[i % 4, j // 3]

    assert isinstance(le.ein(f, (12, 12)), FormulaLazyTensor)


def test_symmetry_and_band_are_found_without_evaluating(monkeypatch):
    monkeypatch.setattr(base, "run", None)
    shape = 10**9, 10**9
    assert le.ein(lambda i, j: torch.exp(-((i - j) ** 2) / 9), shape).row is None
    assert le.ein(lambda i, j: torch.exp(-(i - j) / 9), shape).row is not None
    assert le.ein(lambda i, j: (i - j < 3) & (j - i < 2), shape)._reach == (3, 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64, torch.int32], ids=str)
def test_batch_of_sums_of_structures(dtype):
    c, a, b, s = ((3 * randn(*shape)).round().to(dtype) for shape in [(2, 6), (2, 2), (3, 3, 3), (2,)])

    def f(m, n, unused, i, j):
        return c[m, (i - j).abs()] - s[m] * (a[i // 3, j // 3] * b[n, i % 3, j % 3]) + (i == j) * c[0, i]

    shape = 2, 3, 2, 6, 6
    lazy, expected, v = le.ein(f, shape), loop(f, shape), c[0].sgn()
    assert [type(term) for term in lazy.terms] == [ToeplitzLazyTensor, ScaledLazyTensor, DiagLazyTensor]
    assert_matches(lazy, expected)
    assert_matches(lazy @ v, expected @ v, 1e-4 if dtype.is_complex else None)


def test_toeplitz_kronecker_and_low_rank_in_one_function():
    m = 300
    n = m * m
    c, a, b, u, v = inputs = [randn(*s, requires_grad=True) for s in [(n,), (m, m), (m, m), (n, 2), (n,)]]
    lazy = le.ein(lambda i, j: c[(i - j).abs()] + a[i // m, j // m] * b[i % m, j % m] + (u[i] * u[j]).sum())
    assert [type(term) for term in lazy.terms] == [ToeplitzLazyTensor, KroneckerLazyTensor, MatmulLazyTensor]
    row = c + torch.kron(a[0], b[0]) + u @ u[0]
    assert_matches_with_gradients((lazy @ v)[0], row @ v, inputs, 1e-8)


def test_structure_that_a_function_reads_keeps_its_product():
    n = 100_000
    matrix, noise, v = le.toeplitz(randn(n)), randn(n), randn(n)
    lazy = le.ein(lambda i, j: 2 * matrix[j, i] + noise[i] * noise[j])
    assert isinstance(lazy, SumLazyTensor)
    assert_matches(lazy @ v, 2 * (matrix @ v) + noise * (noise @ v), 1e-8)


def test_recognised_structure_turns_stale():
    c = randn(5)
    lazy = le.ein(lambda i, j: 2 * c.exp()[i - j] + torch.dot(x[i], y[j]))
    part = lazy[1:].mT * 2
    c.add_(1)
    with pytest.raises(le.StaleTensorError):
        part @ A.mT


def test_dot_of_one_feature_is_a_product():
    x, y = randn(4, 1), randn(5, 1)
    lazy = le.ein(lambda i, j: torch.dot(x[i], y[j]))
    assert isinstance(lazy, MatmulLazyTensor)
    assert_matches(lazy, x @ y.T)

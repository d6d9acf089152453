"""A catalogue with every kind of node, for tests that cross nodes with operations."""

from typing import NamedTuple

import torch

import lazyein as le
from lazyein.lazy import DiagLazyTensor, IndexLazyTensor, MatmulLazyTensor, NonLazyTensor
from tests.support.checks import grid, randn
from tests.support.kernels import dense_gaussian, gaussian


class OuterDifference(le.LazyTensor):
    """A user's node that gives only its entries: sin(a[i] - b[j])."""

    def __init__(self, a, b):
        super().__init__(a, b)
        self.a, self.b = a, b

    def _size(self):
        return torch.Size((len(self.a), len(self.b)))

    def _get_indices(self, row, col):
        return torch.sin(self.a[row] - self.b[col])


class RunningSum(le.LazyTensor):
    """A user's node that gives only its products: the lower triangle of a matrix whose rows all equal `weights`."""

    def __init__(self, weights):
        super().__init__(weights)
        self.weights = weights

    def _size(self):
        return torch.Size((len(self.weights), len(self.weights)))

    def _matmul(self, rhs):
        return (self.weights[:, None] * rhs).cumsum(-2)


class Example(NamedTuple):
    """A float64 matrix of 6 rows and 6 or 7 columns, in both forms, and the tensors that it was made from."""

    lazy: le.LazyTensor
    dense: torch.Tensor
    inputs: list


def leaves(*shapes):
    return [randn(*shape, requires_grad=True) for shape in shapes]


def dense_toeplitz(column, row):
    i, j = grid(column.shape[-1], row.shape[-1])
    return torch.where(i >= j, column[..., (i - j).clamp(min=0)], row[..., (j - i).clamp(min=0)])


def stored():
    [a] = inputs = leaves((6, 7))
    return Example(NonLazyTensor(a), a, inputs)


def product():
    a, b = inputs = leaves((6, 3), (3, 7))
    return Example(MatmulLazyTensor(le.lazify(a), le.lazify(b)), a @ b, inputs)


def diagonal():
    [d] = inputs = leaves((6,))
    return Example(DiagLazyTensor(d), torch.diag(d), inputs)


def gathered():
    [a] = inputs = leaves((4, 5))
    p, q = torch.tensor([[3], [0], [0], [2], [1], [3]]), torch.tensor([[4, 4, 0, 1, 2, 0, 3]])
    return Example(IndexLazyTensor(le.lazify(a), p, q), a[p, q], inputs)


def formula():
    x, y = inputs = leaves((6, 2), (7, 2))
    return Example(gaussian(x, y), dense_gaussian(x, y), inputs)


def composed():
    x, d, a = inputs = leaves((6, 2), (6,), (6, 7))
    i, j = grid(6, 7)
    lazy = (2 * gaussian(x, x) + le.diag(d)) @ le.lazify(a) - le.ein(lambda i, j: i * j, shape=(6, 7))
    return Example(lazy, (2 * dense_gaussian(x, x) + torch.diag(d)) @ a - i * j, inputs)


def user_entries():
    a, b = inputs = leaves((6,), (7,))
    return Example(OuterDifference(a, b), torch.sin(a[:, None] - b), inputs)


def user_products():
    [weights] = inputs = leaves((6,))
    return Example(RunningSum(weights), weights.expand(6, 6).tril(), inputs)


def summed():
    x, d, c = inputs = leaves((6, 2), (6,), (6,))
    lazy = gaussian(x, x) + le.diag(d) - le.toeplitz(c)
    return Example(lazy, dense_gaussian(x, x) + torch.diag(d) - dense_toeplitz(c, c), inputs)


def scaled():
    a, b, s = inputs = leaves((6, 3), (3, 7), ())
    return Example(s * (le.lazify(a) @ le.lazify(b)) / 3, s * (a @ b) / 3, inputs)


def kronecker():
    a, b = inputs = leaves((2, 3), (3, 2))
    return Example(torch.kron(le.lazify(a), le.lazify(b)), torch.kron(a, b), inputs)


def toeplitz():
    column, row = inputs = leaves((6,), (7,))
    return Example(le.toeplitz(column, row), dense_toeplitz(column, row), inputs)


def block_diagonal():
    a, d = inputs = leaves((2, 3), (4,))
    return Example(torch.block_diag(le.lazify(a), le.diag(d)), torch.block_diag(a, torch.diag(d)), inputs)


def concatenated():
    d, a = inputs = leaves((6,), (6, 1))
    return Example(torch.cat([le.diag(d), a], 1), torch.cat([torch.diag(d), a], 1), inputs)


def triangular():
    [a] = inputs = leaves((6, 6))
    return Example(le.lazify(a).triu(), a.triu(), inputs)


def sparse():
    [weights] = inputs = leaves((7,))
    places = torch.tensor([[4, 0, 2, 0, 5], [1, 6, 2, 6, 0]])
    tensor = torch.sparse_coo_tensor(places, randn(5), (6, 7), check_invariants=True)
    return Example(le.lazify(tensor) @ le.diag(weights), tensor.to_dense() * weights, inputs)


def constants():
    """An identity, a permutation and zeros have no inputs of their own, so they come together."""
    [s] = inputs = leaves(())
    order = torch.tensor([3, 0, 5, 1, 2, 4])
    lazy, dense = le.eye(12, dtype=torch.float64), torch.eye(12, dtype=torch.float64)
    return Example(*(s * a[:6, :6] + a[6:, 6:][order] + a[:6, 6:] for a in (lazy, dense)), inputs)


def rescaled():
    c, w = inputs = leaves((6,), (6,))
    return Example(le.toeplitz(c) * w, dense_toeplitz(c, c) * w, inputs)


def cached():
    x, y = inputs = leaves((6, 2), (7, 2))
    return Example(gaussian(x, y).cache(), dense_gaussian(x, y), inputs)


def approximate():
    x, y = inputs = leaves((6, 2), (7, 2))
    return Example(gaussian(x, y).approximate(1e-3), dense_gaussian(x, y), inputs)


NODES = {
    build.__name__: build
    for build in (
        *(stored, product, diagonal, gathered, formula, composed, user_entries, user_products, summed, scaled),
        *(kronecker, toeplitz, block_diagonal, concatenated, triangular, sparse, constants, rescaled, cached),
        approximate,
    )
}

"""One matrix of every kind, built twice from the same tensors: lazily, and with plain torch."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch

import lazyein as le
from lazyein.lazy import DiagLazyTensor, KroneckerLazyTensor, MatmulLazyTensor, ToeplitzLazyTensor
from lazyein.lazy.block_diag import BlockDiagLazyTensor
from lazyein.lazy.permutation import PermutationLazyTensor
from lazyein.lazy.triangular import TriangularLazyTensor
from lazyein.linalg import selection
from lazyein.linalg.dense import DenseSolver
from lazyein.linalg.iterative import IterativeSolver

N, SIDES = 60, (6, 10)


class Case(NamedTuple):
    lazy: le.LazyTensor
    dense: torch.Tensor
    leaves: list


class OnlyProducts(le.LazyTensor):
    def __init__(self, matrix):
        super().__init__(matrix)
        self.matrix = matrix

    def _size(self):
        return self.matrix.shape

    def _matmul(self, rhs):
        return self.matrix @ rhs


class Maker:
    """Each method returns a lazy matrix and its dense value."""

    def __init__(self, batch, dtype, requires_grad):
        self.batch, self.dtype, self.requires_grad, self.leaves = batch, dtype, requires_grad, []

    def draw(self, *shape):
        self.leaves.append(torch.randn(*self.batch, *shape, dtype=self.dtype, requires_grad=self.requires_grad))
        return self.leaves[-1]

    def eye(self, n=N):
        return le.eye(n, dtype=self.dtype), torch.eye(n, dtype=self.dtype)

    def positive(self, n=N):
        a = self.draw(n, n)
        matrix = a @ a.mT / n + self.eye(n)[1] / 2
        return le.lazify(matrix), matrix

    def general(self, n=N):
        matrix = self.draw(n, n) / (2 * n**0.5) + self.eye(n)[1]
        return le.lazify(matrix), matrix

    def indefinite(self):
        matrix = self.positive()[1] + torch.diag(torch.arange(N) % 2 * -9.0).to(self.dtype)
        return le.lazify(matrix), matrix

    def diagonal(self, n=N):
        d = self.draw(n).square() + 0.5
        return DiagLazyTensor(d), torch.diag_embed(d)

    def noise(self):
        scale = self.draw(1, 1).square() + 0.3
        return tuple(scale * identity for identity in self.eye())

    def formula(self, n=N):
        x = self.draw(n, 2)
        dense = torch.exp(-(x[..., :, None, :] - x[..., None, :, :]).square().sum(-1))
        if self.batch:
            return le.ein(lambda b, i, j: torch.exp(-((x[b, i] - x[b, j]) ** 2).sum())), dense
        return le.ein(lambda i, j: torch.exp(-((x[i] - x[j]) ** 2).sum())), dense

    def kernel(self):
        return added(self.formula(), self.noise())

    def scaled(self):
        scale = self.draw(1, 1).square() + 0.5
        return tuple(scale * matrix for matrix in self.kronecker())

    def kronecker(self, kind=None):
        return kronecker_of(*map(kind or self.positive, SIDES))

    def general_kronecker(self):
        return self.kronecker(self.general)

    def shifted_kronecker(self):
        return added(self.kronecker(), self.noise())

    def kronecker_plus_diagonal(self):
        return added(self.kronecker(), self.diagonal())

    def task_noise(self):
        """Few points and many tasks, each with a noise of its own."""
        d = ((self.draw(SIDES[0], 1).square() + 0.5) * (self.draw(1, SIDES[1]).square() + 0.5)).flatten(-2)
        return added(self.kronecker(), (DiagLazyTensor(d), torch.diag_embed(d)))

    def correlated_noise(self):
        """Many points and few tasks."""
        return added(
            kronecker_of(self.formula(20), self.positive(3)), kronecker_of(self.diagonal(20), self.positive(3))
        )

    def general_shifted_kronecker(self):
        return added(self.general_kronecker(), self.noise())

    def blocks(self):
        (a, dense_a), (b, dense_b) = self.positive(N - 25), self.diagonal(25)
        pad = torch.nn.functional.pad
        return BlockDiagLazyTensor(a, b), pad(dense_a, (0, 25, 0, 25)) + pad(dense_b, (N - 25, 0, N - 25, 0))

    def equal_blocks(self):
        lazy, dense = zip(*(self.positive(N // 3) for _ in range(3)), strict=True)
        rows = [torch.nn.functional.pad(block, (20 * place, 40 - 20 * place)) for place, block in enumerate(dense)]
        return BlockDiagLazyTensor(*lazy), torch.cat(rows, -2)

    def low_rank(self, symmetric=True):
        u = self.draw(N, 3) / 4
        v = u.mT if symmetric else self.draw(3, N) / 20
        return MatmulLazyTensor(u, v), u @ v

    def woodbury(self):
        return added(self.low_rank(), self.diagonal())

    def general_woodbury(self):
        return added(self.noise(), self.low_rank(False), self.low_rank())

    def kronecker_plus_low_rank(self):
        return added(self.kronecker(), self.low_rank())

    def toeplitz(self, symmetric=True):
        decay = 0.5 ** torch.arange(N, dtype=self.dtype)
        column = self.draw(N).tanh() * decay + 4 * (decay == 1)
        row = column if symmetric else self.draw(N).tanh() * decay
        lag = torch.arange(N)[:, None] - torch.arange(N)
        dense = torch.where(lag >= 0, column[..., lag.abs()], row[..., lag.abs()])
        return ToeplitzLazyTensor(column, None if symmetric else row), dense

    def general_toeplitz(self):
        return self.toeplitz(False)

    def lower(self):
        lazy, dense = self.general()
        return TriangularLazyTensor(lazy, False), dense.tril()

    def upper(self):
        lazy, dense = added(self.formula(), self.eye())
        return TriangularLazyTensor(lazy, True), dense.triu()

    def permutation(self):
        order = torch.rand(*self.batch, N).argsort(-1)
        return PermutationLazyTensor(order, self.dtype), self.eye()[1][order]

    def product(self):
        (a, dense_a), (b, dense_b) = self.lower(), self.diagonal()
        return a @ b, dense_a @ dense_b

    def inverse(self):
        lazy, dense = self.positive()
        return le.linalg.inv(lazy), torch.linalg.inv(dense)

    def sparse(self):
        near = (torch.arange(N)[:, None] - torch.arange(N)).abs() < 2
        matrix = self.positive()[1] * near
        return le.lazify(matrix.to_sparse()), matrix

    def only_products(self):
        matrix = self.positive()[1]
        return OnlyProducts(matrix), matrix


POSITIVE = (
    "positive",
    "diagonal",
    "kernel",
    "scaled",
    "kronecker",
    "shifted_kronecker",
    "kronecker_plus_diagonal",
    "task_noise",
    "correlated_noise",
    "blocks",
    "equal_blocks",
    "woodbury",
    "kronecker_plus_low_rank",
    "toeplitz",
    "inverse",
    "sparse",
    "only_products",
)
OTHERS = (
    "general",
    "indefinite",
    "general_kronecker",
    "general_shifted_kronecker",
    "general_woodbury",
    "general_toeplitz",
    "lower",
    "upper",
    "permutation",
    "product",
)
every_kind = pytest.mark.parametrize("kind", POSITIVE + OTHERS)
every_positive_kind = pytest.mark.parametrize("kind", POSITIVE)


def added(*pairs):
    return tuple(sum(side[1:], side[0]) for side in zip(*pairs, strict=True))


def kronecker_of(first, second):
    dense = first[1][..., :, None, :, None] * second[1][..., None, :, None, :]
    return KroneckerLazyTensor(first[0], second[0]), dense.flatten(-2).flatten(-3, -2)


def make(kind, batch=(), dtype=torch.float64, requires_grad=False):
    maker = Maker(batch, dtype, requires_grad)
    return Case(*getattr(maker, kind)(), maker.leaves)


@contextmanager
def forced(route):
    """Leave only one route: "dense" or "iterative", or all of them with "best"."""

    def only(A, request):
        return iter([(DenseSolver if route == "dense" else IterativeSolver)(A, request.room, False)])

    with pytest.MonkeyPatch.context() as patch:
        if route != "best":
            patch.setattr(selection, "_structured", lambda A, request: None)
            patch.setattr(selection, "_general", only)
        yield


def matern(x, lengthscale=1.0):
    """Matérn 3/2 on the rows of x, lazily."""

    def entry(i, j):
        r = 3**0.5 * torch.linalg.vector_norm(x[i] / lengthscale - x[j] / lengthscale)
        return (1 + r) * torch.exp(-r)

    return le.ein(entry)


def residual(dense, x, b):
    """The largest relative residual of a column, in float64."""
    x, b = (v.detach().double().unsqueeze(-1) if v.ndim == 1 else v.detach().double() for v in (x, b))
    return float(((dense.detach().double() @ x - b).norm(dim=-2) / b.norm(dim=-2)).max())

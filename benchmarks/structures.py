"""Structured matrices, each as lazyein, linear_operator and CoLA build it, and in plain float64 as the oracle."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from math import isqrt
from typing import Any

import torch
from torch import Tensor

import lazyein as le

from . import data
from .model import LAZYEIN

LINEAR_OPERATOR, COLA = "linear_operator", "CoLA"


@dataclass(frozen=True)
class Structure:
    size: int
    builders: Mapping[str, Callable[[], Any]]  # By library. One that lacks the structure is left out.
    times: Callable[[Tensor], Tensor]  # A float64 matrix.
    entries: Callable[[Tensor, Tensor], Tensor]  # At broadcasting row and column indices, in float64.


def _operators() -> Any:
    return import_module("linear_operator.operators")


def _cola() -> Any:
    return import_module("cola")


def _positive_definite(*shape: int) -> Tensor:
    """Matrices with eigenvalues between 1 and about 5."""
    (root,) = data.normal((*shape, shape[-1]))
    return root @ root.mT / shape[-1] + torch.eye(shape[-1])


def _toeplitz_times(column: Tensor, v: Tensor) -> Tensor:
    n = len(column)
    circulant = torch.cat([column, column.new_zeros(1), column[1:].flip(0)])
    return torch.fft.irfft(torch.fft.rfft(v.T, 2 * n) * torch.fft.rfft(circulant), 2 * n)[:, :n].T


def _cola_toeplitz(column: Tensor) -> Any:
    """CoLA has no such operator, so this is the one that its user would write."""
    shape = len(column), len(column)
    return _cola().ops.LinearOperator(column.dtype, shape, matmat=lambda v: _toeplitz_times(column, v))


def _decaying(n: int) -> Tensor:
    """The first column of a dense, positive definite Toeplitz matrix."""
    return 1 / (1 + torch.arange(n) / 4) ** 2


def _kronecker_times(a: Tensor, b: Tensor, v: Tensor) -> Tensor:
    return (a.double() @ v.T.reshape(-1, len(a), len(b)) @ b.double().T).flatten(1).T


def _kronecker_entries(a: Tensor, b: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return a[i // len(b), j // len(b)].double() * b[i % len(b), j % len(b)]


def _peer_kronecker(a: Tensor, b: Tensor) -> Any:
    return _operators().KroneckerProductLinearOperator(*map(_operators().DenseLinearOperator, (a, b)))


def _cola_kronecker(a: Tensor, b: Tensor) -> Any:
    return _cola().ops.Kronecker(*(_cola().PSD(_cola().ops.Dense(factor)) for factor in (a, b)))


def _cola_outer(u: Tensor, w: Tensor) -> Any:
    return _cola().ops.Product(_cola().ops.Dense(u), _cola().ops.Dense(w.T))


def diagonal(n: int) -> Structure:
    d = data.normal((n,))[0].abs() + 1
    builders = {
        LAZYEIN: lambda: le.diag(d),
        LINEAR_OPERATOR: lambda: _operators().DiagLinearOperator(d),
        COLA: lambda: _cola().ops.Diagonal(d),
    }
    return Structure(n, builders, lambda v: d[:, None] * v, lambda i, j: (i == j) * d[i].double())


def low_rank_plus_diagonal(n: int, rank: int = 32) -> Structure:
    u, d = data.normal((n, rank), (n,))
    u, d = u / n**0.5, d.abs() + 1
    builders = {
        LAZYEIN: lambda: le.lazify(u) @ le.lazify(u).mT + le.diag(d),
        LINEAR_OPERATOR: lambda: _operators().LowRankRootLinearOperator(u).add_diagonal(d),
        COLA: lambda: _cola().PSD(_cola().ops.Sum(_cola_outer(u, u), _cola().ops.Diagonal(d))),
    }

    def entries(i: Tensor, j: Tensor) -> Tensor:
        return (u[i].double() * u[j]).sum(-1) + (i == j) * d[i]

    return Structure(n, builders, lambda v: u.double() @ (u.T.double() @ v) + d[:, None] * v, entries)


def kronecker(n: int, shift: float = 0.0) -> Structure:
    a, b = _positive_definite(2, isqrt(n))
    n = len(a) * len(b)
    builders = {
        LAZYEIN: lambda: torch.kron(le.lazify(a), le.lazify(b)),
        LINEAR_OPERATOR: lambda: _peer_kronecker(a, b),
        COLA: lambda: _cola_kronecker(a, b),
    }
    shifted = {
        LAZYEIN: lambda: builders[LAZYEIN]() + shift * le.eye(n),
        LINEAR_OPERATOR: lambda: builders[LINEAR_OPERATOR]().add_diagonal(torch.tensor([shift])),
        COLA: lambda: _cola().PSD(
            _cola().ops.Sum(builders[COLA](), _cola().ops.ScalarMul(shift, (n, n), a.dtype, a.device))
        ),
    }
    return Structure(
        n,
        shifted if shift else builders,
        lambda v: _kronecker_times(a, b, v) + shift * v,
        lambda i, j: _kronecker_entries(a, b, i, j) + shift * (i == j),
    )


def toeplitz(n: int) -> Structure:
    column = _decaying(n)
    builders = {
        LAZYEIN: lambda: le.toeplitz(column),
        LINEAR_OPERATOR: lambda: _operators().ToeplitzLinearOperator(column),
        COLA: lambda: _cola().PSD(_cola_toeplitz(column)),
    }
    exact = column.double()
    return Structure(n, builders, lambda v: _toeplitz_times(exact, v), lambda i, j: exact[(i - j).abs()])


def block_diagonal(n: int, side: int = 512) -> Structure:
    side = min(side, n)
    blocks = _positive_definite(n // side, side)
    builders = {
        LAZYEIN: lambda: torch.block_diag(*map(le.lazify, blocks)),
        LINEAR_OPERATOR: lambda: _operators().BlockDiagLinearOperator(_operators().DenseLinearOperator(blocks)),
        COLA: lambda: _cola().ops.BlockDiag(*(_cola().PSD(_cola().ops.Dense(block)) for block in blocks)),
    }
    return Structure(
        len(blocks) * side,
        builders,
        lambda v: (blocks.double() @ v.view(len(blocks), side, -1)).flatten(0, 1),
        lambda i, j: (i // side == j // side) * blocks[i // side, i % side, j % side].double(),
    )


def triangular(n: int) -> Structure:
    lower = data.normal((n, n))[0].tril() / n + torch.eye(n)
    builders = {
        LAZYEIN: lambda: le.lazify(lower).tril(),
        LINEAR_OPERATOR: lambda: _operators().TriangularLinearOperator(lower),
        COLA: lambda: _cola().ops.Triangular(lower, lower=True),
    }
    return Structure(n, builders, lambda v: lower.double() @ v, lambda i, j: lower[i, j].double())


def toeplitz_kronecker_low_rank(n: int) -> Structure:
    """For lazyein, one index function. For the peers, the sum of three operators that were picked by hand."""
    a, b = _positive_definite(2, isqrt(n))
    m, n = len(b), len(a) * len(b)
    column, (u, w) = _decaying(n), data.normal((n, 2), (n, 2))
    u = u / n**0.5

    def entry(i: Any, j: Any) -> Any:
        return column[(i - j).abs()] + a[i // m, j // m] * b[i % m, j % m] + (u[i] * w[j]).sum(-1)

    builders = {
        LAZYEIN: lambda: le.ein(entry),
        LINEAR_OPERATOR: lambda: _operators().SumLinearOperator(
            _operators().ToeplitzLinearOperator(column),
            _peer_kronecker(a, b),
            _operators().MatmulLinearOperator(u, w.T),
        ),
        COLA: lambda: _cola().ops.Sum(_cola_toeplitz(column), _cola_kronecker(a, b), _cola_outer(u, w)),
    }

    def times(v: Tensor) -> Tensor:
        return _toeplitz_times(column.double(), v) + _kronecker_times(a, b, v) + u.double() @ (w.T.double() @ v)

    return Structure(n, builders, times, lambda i, j: entry(i, j).double())

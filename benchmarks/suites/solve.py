"""A kernel system that is solved without its matrix."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import relative_error
from ..meters import ONE_RUN_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from ..peers import in_blocks, keops, linear_operator_solving_to

ROWS = 20_000
NOISE = 0.1
RESIDUAL = 1e-4
PEER = "linear_operator with KeOps"
PEER_PRECONDITIONER_RANK = 800  # Its default of 15 takes several times as many products.


def _matern32(squared_distance: Any) -> Any:
    r = (3 * squared_distance).sqrt()
    return (1 + r) * (-r).exp()


def _lazyein(x: Tensor, b: Tensor) -> Tensor:
    kernel = le.ein(lambda i, j: _matern32(((x[i] - x[j]) ** 2).sum()))
    with le.options(max_memory="500MB"):
        return le.linalg.solve(kernel + NOISE * le.eye(len(x)), b, assume="pos", tol=RESIDUAL)


def _peer_kernel(x: Tensor, y: Tensor) -> Any:
    """As GPyTorch's KeOps kernels do it: single rows and the diagonal are dense."""
    a, b = x[..., :, None, :], y[..., None, :, :]
    if min(x.shape[-2], y.shape[-2]) > 1:
        a, b = keops().LazyTensor(a), keops().LazyTensor(b)
    return _matern32(((a - b) ** 2).sum(-1))


def _peer_matrix(x: Tensor) -> Any:
    kernel = import_module("linear_operator.operators").KernelLinearOperator(x, x, _peer_kernel)
    return kernel.add_diagonal(torch.tensor([NOISE]))


def _peer(x: Tensor, b: Tensor) -> Tensor:
    preconditioner = import_module("linear_operator").settings.max_preconditioner_size(PEER_PRECONDITIONER_RANK)
    with linear_operator_solving_to(RESIDUAL), preconditioner:
        return _peer_matrix(x).solve(b)


def _system(settings: Settings) -> Workload:
    x = data.protein(settings.data, settings.scaled(ROWS))
    (b,) = data.normal((len(x), 1))

    def residual(solution: Tensor) -> float:
        points, solution = x.double(), solution.double()
        product = in_blocks(lambda rows: _matern32(torch.cdist(rows, points) ** 2) @ solution, points, len(x))
        return relative_error(product + NOISE * solution, b.double())

    contenders = {LAZYEIN: lambda: _lazyein(x, b), PEER: lambda: _peer(x, b)}
    warm_ups = {LAZYEIN: contenders[LAZYEIN], PEER: lambda: _peer_matrix(x) @ b}
    return Workload(contenders, residual, RESIDUAL, warm_ups)


SUITE = Suite(
    "Matrix-free solve",
    f"Matérn 3/2 on protein plus {NOISE} I, to a true residual of {RESIDUAL:.0e}, which is the error shown. "
    f"lazyein has 500 MB; the peer has a preconditioner of rank {PEER_PRECONDITIONER_RANK}. "
    "One run each, with kernels compiled.",
    (Case(f"n = {ROWS:,}", _system, ONE_RUN_TIME, (Speedup(10, (PEER,)),)),),
)

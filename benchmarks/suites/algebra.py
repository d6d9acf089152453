"""Products, slices, diagonals and solves of structured matrices."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import lazyein as le

from .. import data, structures
from ..accuracy import relative_error
from ..meters import WARM_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from ..peers import linear_operator_solving_to
from ..structures import COLA, LINEAR_OPERATOR, Structure

COLUMNS = 4
SLICE = 128
RESIDUAL = 1e-4
TARGET = (Speedup(1 / 1.2, (LINEAR_OPERATOR, COLA), floor=10e-3),)

Builder = Callable[[int], Structure]


def _workload(matrix: Structure, calls: dict[str, Callable[[Any], Tensor]], error: Any, tolerance: float) -> Workload:
    """Each call builds its operator too, since the peers would otherwise answer from their caches."""

    def run(library: str) -> Tensor:
        return calls[library](matrix.builders[library]())

    return Workload({library: partial(run, library) for library in calls}, error, tolerance)


def _product(matrix: Structure, columns: int = COLUMNS) -> Workload:
    (v,) = data.normal((matrix.size, columns))
    calls = dict.fromkeys(matrix.builders, lambda operator: operator @ v)
    return _workload(matrix, calls, lambda result: relative_error(result, matrix.times(v.double())), 1e-5)


def _slice(matrix: Structure) -> Workload:
    start = matrix.size // 3
    rows, columns = slice(start, start + SLICE), slice(start + 5, start + 5 + SLICE)
    places = torch.arange(matrix.size)
    calls = dict.fromkeys(matrix.builders, lambda operator: operator[rows, columns].to_dense())
    if matrix.size > 2**21:
        del calls[COLA]  # It slices by multiplying with unit vectors, which would take many gigabytes.
    exact = matrix.entries(places[rows, None], places[columns])
    return _workload(matrix, calls, lambda result: relative_error(result, exact), 1e-6)


def _diagonal(matrix: Structure, in_cola: bool) -> Workload:
    calls = {LAZYEIN: lambda operator: operator.diag(), LINEAR_OPERATOR: lambda operator: operator.diagonal()}
    if in_cola:
        calls[COLA] = lambda operator: import_module("cola").linalg.diag(operator)
    places = torch.arange(matrix.size)
    return _workload(matrix, calls, lambda result: relative_error(result, matrix.entries(places, places)), 1e-6)


def _solve(matrix: Structure, by_cg_in_cola: bool) -> Workload:
    (b,) = data.normal((matrix.size, COLUMNS))

    def by_linear_operator(operator: Any) -> Tensor:
        with linear_operator_solving_to(RESIDUAL):
            return operator.solve(b)

    def by_cola(operator: Any) -> Tensor:
        linalg = import_module("cola").linalg
        return linalg.solve(operator, b, linalg.CG(tol=RESIDUAL) if by_cg_in_cola else linalg.Auto())

    calls = {LAZYEIN: lambda operator: le.linalg.solve(operator, b), LINEAR_OPERATOR: by_linear_operator, COLA: by_cola}
    return _workload(matrix, calls, lambda x: relative_error(matrix.times(x.double()), b.double()), RESIDUAL)


def _case(name: str, build: Builder, size: int, workload: Callable[[Structure], Workload]) -> Case:
    def make(settings: Settings) -> Workload:
        return workload(build(max(settings.scaled(size), 4 * SLICE)))

    return Case(name, make, WARM_TIME, TARGET)


def _cases(name: str, build: Builder, size: int, cola_diagonal: bool = True, cola_cg: bool = False) -> list[Case]:
    """CoLA is left out of a diagonal that it would find by n products."""
    workloads = {
        "product": _product,
        "slice": _slice,
        "diagonal": partial(_diagonal, in_cola=cola_diagonal),
        "solve": partial(_solve, by_cg_in_cola=cola_cg),
    }
    return [_case(f"{name}, n = {size:,}: {what}", build, size, workload) for what, workload in workloads.items()]


SUITE = Suite(
    "Algebra",
    f"Every call builds its operator. Products and solves have {COLUMNS} columns, and a slice is {SLICE} × {SLICE}. "
    "A solve's error is its true residual. The target applies where lazyein takes over 10 ms.",
    (
        _case(
            "Toeplitz + Kronecker + rank 2, n = 1,000,000: one vector",
            structures.toeplitz_kronecker_low_rank,
            1_000_000,
            partial(_product, columns=1),
        ),
        *_cases("Diagonal", structures.diagonal, 4_000_000),
        *_cases("Rank 32 + diagonal", structures.low_rank_plus_diagonal, 500_000, cola_diagonal=False, cola_cg=True),
        *_cases("Kronecker", structures.kronecker, 490_000),
        *_cases("Kronecker + 0.1 I", partial(structures.kronecker, shift=0.1), 490_000, cola_cg=True),
        *_cases("Toeplitz", structures.toeplitz, 250_000, cola_diagonal=False, cola_cg=True),
        *_cases("Blocks of 512", structures.block_diagonal, 65_536),
        *_cases("Triangular", structures.triangular, 6_000),
    ),
)

"""Selecting from a lazy tensor keeps its structure, and pays only for what is selected."""

import numpy as np
import pytest
import torch

import lazyein as le
from lazyein.lazy import DiagLazyTensor, MatmulLazyTensor
from tests.support.checks import assert_matches, cases, randn
from tests.support.kernels import gaussian
from tests.support.nodes import OuterDifference

N = 200_000
ROWS, COLUMNS = torch.tensor([0, N - 1, 77_777, 5]), torch.tensor([N - 1, N - 1, 3, 5])

# How to build an N × N matrix from two N × 2 tensors, and its entries at broadcast index tensors.
HUGE = {
    "formula": (gaussian, lambda x, y, i, j: torch.exp(-0.5 * ((x[i] - y[j]) ** 2).sum(-1))),
    "product": (lambda x, y: le.lazify(x) @ le.lazify(y).mT, lambda x, y, i, j: (x[i] * y[j]).sum(-1)),
    "diagonal": (lambda x, y: le.diag(x[:, 0]), lambda x, y, i, j: (i == j) * x[i, 0]),
    "user node": (lambda x, y: OuterDifference(x[:, 0], y[:, 0]), lambda x, y, i, j: torch.sin(x[i, 0] - y[j, 0])),
    "elementwise tree": (
        lambda x, y: torch.tanh(le.lazify(x) @ le.lazify(y).mT + le.diag(x[:, 0])).T,
        lambda x, y, i, j: torch.tanh((x[j] * y[i]).sum(-1) + (i == j) * x[j, 0]),
    ),
}

# A selection, and the rows and columns that it stands for.
SELECTIONS = {
    "diagonal": (lambda t: t.diagonal(), torch.arange(N), torch.arange(N)),
    "corner": (lambda t: t[:5, -3:], torch.arange(5)[:, None], torch.arange(N - 3, N)),
    "row": (lambda t: t[-1], torch.tensor(N - 1), torch.arange(N)),
    "paired gather": (lambda t: t[ROWS, COLUMNS], ROWS, COLUMNS),
    "outer gather": (lambda t: t[ROWS][:, COLUMNS], ROWS[:, None], COLUMNS),
    "flat gather": (lambda t: t.flatten()[ROWS * N + COLUMNS], ROWS, COLUMNS),
}


def assert_plan_is_linear(lazy):
    plan = lazy.explain()
    assert plan.flops < 1000 * N
    assert plan.peak_bytes < 500 * N


@cases("selection", SELECTIONS)
@cases("matrix", HUGE)
def test_selection_from_a_huge_matrix_computes_only_its_entries(matrix, selection):
    (build, entries), (select, i, j) = matrix, selection
    x, y = randn(N, 2), randn(N, 2)
    selected = select(build(x, y))
    assert_plan_is_linear(selected)
    assert_matches(selected, entries(x, y, i, j))


@cases(
    "key",
    {
        "block": np.s_[5:9, -2:],
        "steps": np.s_[::3, 1::2],
        "rows by tensor": torch.tensor([7, 7, -1]),
        "columns by list": np.s_[:, [1, 1, 2]],
    },
)
def test_slice_of_product_stays_a_product(key):
    a, b = randn(40, 3), randn(3, 50)
    block = (le.lazify(a) @ le.lazify(b))[key]
    assert isinstance(block, MatmulLazyTensor)
    assert_matches(block, (a @ b)[key])


def test_batch_slice_of_product_stays_a_product():
    a, b = randn(4, 5, 3), randn(1, 3, 6)
    block = (le.lazify(a) @ le.lazify(b))[1:3, :2]
    assert isinstance(block, MatmulLazyTensor)
    assert_matches(block, (a @ b)[1:3, :2])


@pytest.mark.parametrize("node", [MatmulLazyTensor, DiagLazyTensor], ids=["product", "diagonal"])
def test_transpose_keeps_the_structure(node):
    a, b = randn(5, 3), randn(3, 6)
    lazy, dense = (le.diag(a), torch.diag_embed(a)) if node is DiagLazyTensor else (le.lazify(a) @ le.lazify(b), a @ b)
    assert isinstance(lazy.mT, node)
    assert_matches(lazy.mT, dense.mT)


def test_principal_block_of_a_diagonal_stays_a_diagonal():
    entries = randn(9)
    block = le.diag(entries)[2:6, 2:6]
    assert isinstance(block, DiagLazyTensor)
    assert_matches(block, torch.diag(entries[2:6]))


def test_chain_of_products_is_applied_factor_by_factor():
    x, d, v = randn(N, 2), randn(N), randn(N, 1)
    chain = le.diag(d) @ (le.lazify(x) @ le.lazify(x).mT) + le.eye(N, dtype=torch.float64)
    assert_plan_is_linear(chain @ le.lazify(v))
    assert_matches(chain @ v, d[:, None] * (x @ (x.T @ v)) + v, 1e-8)


def test_trace_reads_only_the_diagonal():
    x = randn(N, 2)
    trace = gaussian(x, x).trace()
    assert_plan_is_linear(trace)
    assert trace.item() == N


def test_slice_of_a_reduction_reduces_only_its_rows():
    x = randn(N, 2)
    sums = gaussian(x, x).sum(1)[:2]
    assert_plan_is_linear(sums)
    assert_matches(sums, torch.exp(-0.5 * ((x[:2, None] - x) ** 2).sum(-1)).sum(1))


def test_gather_larger_than_its_product_computes_the_product_once():
    inner, count = 2_000, 50_000
    a, b = randn(6, inner), randn(inner, 6)
    i, j = torch.randint(6, (2, count))
    gathered = (le.lazify(a) @ le.lazify(b))[i, j]
    assert gathered.explain().flops < inner * count / 10
    assert_matches(gathered, (a @ b)[i, j])

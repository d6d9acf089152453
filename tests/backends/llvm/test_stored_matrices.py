"""Kernels that read a stored matrix along its rows, which they transpose in squares of 8."""

import itertools

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, randn

SIZES = [1, 7, 8, 9, 67, 300]


@pytest.fixture(autouse=True)
def on_llvm():
    with le.options(backend="llvm"):
        yield


def weighted(matrix, v):
    return le.ein(lambda b, i, j: (matrix[b, i, j].double() * v[j]).tanh())


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int32, torch.float32, torch.float64], ids=str)
def test_row_sums_at_every_pair_of_sizes(dtype):
    for n, m in itertools.product(SIZES, repeat=2):
        matrix, v = (3 * randn(2, n, m)).relu().to(dtype), randn(m)
        assert_matches(weighted(matrix, v).sum(2), (matrix.double() * v).tanh().sum(2))


def test_row_sums_of_views():
    stored, v = randn(2, 140, 140), randn(67)
    for matrix in (
        stored[:, 3:70, 5:72],
        stored[:, ::2, :134:2],
        stored.mT[:, :67, :67],
        stored[:, :1, :67].expand(2, 67, 67),
    ):
        assert_matches(weighted(matrix, v).sum(2), (matrix * v).tanh().sum(2))


def test_triangle_of_a_stored_matrix():
    matrix, v = randn(2, 300, 300), randn(300)
    assert_matches(weighted(matrix, v).tril(-1).sum(2), (matrix * v).tanh().tril(-1).sum(2))


def test_a_long_batch_address_after_a_stage_that_divides():
    stored, x, y = randn(40, 37, 200), randn(2, 37), randn(200)

    def layer(b):
        return ((((b * 2 + 1) * b + 1) * b + 2) * b + 3) * b + 4

    def term(x, y, entry):
        return ((x**2 + y**2).sqrt() * entry).sin().exp().tanh().erf()

    lazy = le.ein(lambda b, i, j: term(x[b, i], y[j], stored[layer(b), i, j]))
    assert_matches(lazy.sum(2), term(x[..., None], y, stored[layer(torch.arange(2))]).sum(2))


@pytest.mark.parametrize("name", ["argmin", "argmax"])
def test_the_first_of_tied_rows_wins_in_any_block(name):
    matrix, v = torch.randint(-400, 400, (1, 67, 3001)).double() / 400, torch.ones(3001, dtype=torch.float64)
    matrix[0, 5, 2000] = matrix[0, 5, 2900] = torch.nan
    assert_matches(getattr(weighted(matrix, v), name)(2), getattr(matrix.tanh(), name)(2))

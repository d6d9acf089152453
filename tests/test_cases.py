"""Inputs that similar libraries get wrong, where the test of no single feature has them."""

import math

import numpy as np
import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.kernels import as_formula, dense_gaussian, gaussian


@cases("left", {"stored": le.lazify, "formula": as_formula, "triangle": lambda a: le.lazify(a).tril()})
@cases(
    "right",
    {
        "stored": le.lazify,
        "diagonal": lambda b: le.diag(b[0]),
        "toeplitz": lambda b: le.toeplitz(b[0], b[:, 0]),
        "kronecker": lambda b: torch.kron(le.lazify(b[:2, :2]), le.lazify(b[2:, 2:])),
    },
)
def test_row_minus_one_of_any_product_is_its_last(left, right, backend):
    a, b = left(randn(4, 4)), right(randn(4, 4))
    last = (a.evaluate() @ b.evaluate())[3]
    for row in (-1, torch.tensor(-1)):
        assert_matches((a @ b)[row], last)


@pytest.mark.parametrize("row", [7, torch.tensor(7)], ids=["int", "tensor"])
def test_toeplitz_formula_has_no_row_past_its_shape(row, backend):
    # The function itself could compute that row.
    toeplitz = le.ein(lambda i, j: 0.5 ** abs(i - j), shape=(3, 3))
    with pytest.raises(IndexError):
        toeplitz[row].evaluate()


def test_batches_broadcast_through_a_kernel_forward_and_backward(backend):
    a, b = inputs = [randn(1, 2, 3, 1, requires_grad=True), randn(2, 2, 1, 4, requires_grad=True)]
    lazy, dense, v = (le.lazify(a) - le.lazify(b)).cos(), (a - b).cos(), randn(4, 2)
    assert_matches_with_gradients(lazy, dense, inputs)
    assert_matches_with_gradients(lazy @ v, dense @ v, inputs)


def test_formula_plus_rank_one_has_the_determinant_of_its_values(backend):
    v = torch.tensor([[1.0], [2], [2]])
    matrix = as_formula(torch.eye(3)) + le.ein(lambda i, j: torch.dot(v[i], v[j]))
    assert_matches(torch.logdet(matrix), torch.tensor(math.log(10)))


def test_formula_is_not_taken_to_be_symmetric(backend):
    matrix = as_formula(torch.tensor([[2.0, 1], [0, 2]]))
    assert_matches(torch.linalg.solve(matrix, torch.tensor([3.0, 2])), torch.ones(2))


@cases(
    "lay_out",
    {
        "transposed": lambda base: base[:4, :9].T,
        "strided": lambda base: base[::2, ::3],
        "expanded": lambda base: base[:1, :4].expand(9, 4),
        "offset": lambda base: base[3:12, 1:5],
    },
)
def test_gradient_reaches_a_tensor_through_any_layout(lay_out, backend):
    base, y = randn(18, 12, requires_grad=True), randn(7, 4)
    x = lay_out(base)
    assert_matches_with_gradients(gaussian(x, y).mT @ x, dense_gaussian(x, y).mT @ x, [base])


@cases(
    "lay_out",
    {
        "read-only": lambda array: np.frombuffer(array.tobytes()),
        "reversed": lambda array: array[::-1],
        "big-endian": lambda array: array.astype(">f8"),
    },
)
def test_numpy_operand_of_an_index_function_may_have_any_layout(lay_out, backend):
    x, y, weights = randn(9, 4), randn(7, 4), lay_out(randn(4).numpy())
    lazy = le.ein(lambda i, j: ((x[i] - y[j]).sin() * weights).sum())
    assert_matches(lazy, (x[:, None] - y).sin() @ torch.tensor(weights.tolist(), dtype=x.dtype))

"""Operations that rearrange entries."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.nodes import NODES

ON_A_MATRIX = {
    "T": lambda t: t.T,
    "mH": lambda t: t.mH,
    "reshape": lambda t: t.reshape(-1, 3),
    "flatten": lambda t: t.flatten(),
    "expand": lambda t: t.expand(2, -1, -1),
    "permuted batch": lambda t: t.expand(2, 3, -1, -1).permute(1, 0, 2, 3),
    "batch moved into the matrix": lambda t: t.expand(2, -1, -1).transpose(0, 2),
    "diagonal": lambda t: t.diagonal(),
    "diagonal below": lambda t: t.diagonal(-2),
    "tril": lambda t: t.tril(),
    "strict triu": lambda t: t.triu(1),
}

# For a shape of (2, 1, 3, 4).
ON_A_BATCH = {
    "mT": lambda t: t.mT,
    "transpose": lambda t: t.transpose(0, -1),
    "transpose an axis with itself": lambda t: torch.transpose(t, 2, -2),
    "permute": lambda t: t.permute(2, 0, 3, 1),
    "permute by a tuple": lambda t: torch.permute(t, (-1, 1, 0, 2)),
    "reshape across axes": lambda t: t.reshape(4, -1, 2),
    "reshape a transpose": lambda t: torch.reshape(t.mT, (3, 8)),
    "reshape and back": lambda t: t.reshape(8, 3).mT.reshape(2, 12)[:, 5:],
    "flatten a range": lambda t: torch.flatten(t, 0, 2),
    "squeeze all": lambda t: t.squeeze(),
    "squeeze a long axis": lambda t: t.squeeze(0),
    "squeeze several": lambda t: t.squeeze((0, 1)),
    "unsqueeze last": lambda t: torch.unsqueeze(t, -1),
    "expand": lambda t: t.expand((2, 2, 5, -1, 4)),
    "sum over an expanded axis": lambda t: t.expand(2, 5, 3, 4).sum(1),
    "diagonal takes the first two axes": lambda t: t.diagonal(),
    "diagonal of the matrix": lambda t: torch.diagonal(t, offset=1, dim1=-2, dim2=-1),
    "diagonal of swapped axes": lambda t: t.diagonal(1, 3, 0),
    "diagonal beyond the corner": lambda t: t.diagonal(9, -2, -1),
    "band": lambda t: torch.triu(torch.tril(t, 1), diagonal=-1),
}

INVALID = {
    "reshape to another count": lambda t: t.reshape(5, 2),
    "two unknown sizes": lambda t: t.reshape(-1, -1),
    "repeated axis": lambda t: t.permute(0, 0),
    "missing axis": lambda t: t.transpose(0, 2),
    "expand a long axis": lambda t: t.expand(6, 4),
    "diagonal of one axis": lambda t: t.diagonal(0, 1, 1),
    "tril of a vector": lambda t: t[0].tril(),
}


@cases("operation", ON_A_MATRIX)
@cases("build", NODES)
def test_every_node_rearranges_like_a_tensor(build, operation):
    lazy, dense, inputs = build()
    assert isinstance(operation(lazy), le.LazyTensor)
    assert_matches_with_gradients(operation(lazy), operation(dense), inputs)


@cases("operation", ON_A_BATCH)
def test_batched_formula_rearranges_like_a_tensor(operation, backend):
    a, b = randn(2, 1, 3), randn(2, 4)
    lazy = le.ein(lambda m, n, i, j: torch.sin(a[m, n, i] - b[m, j]))
    assert_matches(operation(lazy), operation(torch.sin(a[..., None] - b[:, None, None])))


@cases("operation", INVALID)
def test_invalid_arguments_are_refused_at_once(operation):
    with pytest.raises((ValueError, IndexError, RuntimeError)):
        operation(le.lazify(randn(3, 4)))


def test_conjugate_transpose_conjugates():
    a = torch.randn(3, 4, dtype=torch.complex128)
    assert_matches((le.lazify(a) @ le.lazify(a.T)).mH, (a @ a.T).mH)


@cases("build", NODES)
def test_diag_returns_a_tensor_at_once(build):
    lazy, dense, inputs = build()
    assert isinstance(lazy.diag(), torch.Tensor)
    assert_matches_with_gradients(lazy.diag(), dense.diag(), inputs)


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_diagonal_of_a_product_that_is_not_square(rows, backend):
    a, b = randn(rows, 4), randn(4, 5)
    lazy = le.lazify(a) @ le.lazify(b)
    assert_matches(lazy.diagonal(), (a @ b).diagonal())
    assert_matches(lazy.diag(), (a @ b).diag())


def test_diagonal_of_a_kronecker_formula_whose_factors_are_not_square(backend):
    a, b = torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0], [4.0]])
    lazy = le.ein(lambda i, j: a[i // 2, j // 1] * b[i % 2, j % 1], shape=(2, 2))
    assert lazy.diagonal().evaluate().tolist() == [3, 8]

"""Products of lazy tensors with each other and with dense ones."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import NODES

SHAPES = {
    "matrices": ((3, 4), (4, 5)),
    "matrix and vector": ((3, 4), (4,)),
    "vector and matrix": ((4,), (4, 5)),
    "vectors": ((4,), (4,)),
    "batch and matrix": ((2, 3, 4), (4, 5)),
    "matrix and batch": ((3, 4), (2, 4, 5)),
    "batch and vector": ((2, 3, 4), (4,)),
    "vector and batch": ((4,), (2, 4, 5)),
    "broadcast batches": ((1, 2, 3, 1), (2, 2, 1, 4)),
    "crossed batches": ((2, 1, 3, 4), (5, 4, 2)),
    "empty inner axis": ((3, 0), (0, 5)),
    "no columns": ((3, 4), (4, 0)),
}


@cases("shapes", SHAPES)
def test_product_with_a_tensor_is_a_tensor_shaped_as_in_torch(shapes, backend):
    a, b = (randn(*shape, requires_grad=True) for shape in shapes)
    for result, expected in [(le.lazify(a).sin() @ b, a.sin() @ b), (a @ le.lazify(b).sin(), a @ b.sin())]:
        assert isinstance(result, torch.Tensor)
        assert_matches_with_gradients(result, expected, [a, b])


@cases("shapes", SHAPES)
def test_product_of_lazy_tensors_is_lazy_and_shaped_as_in_torch(shapes):
    a, b = (randn(*shape, requires_grad=True) for shape in shapes)
    result = le.lazify(a) @ le.lazify(b)
    assert isinstance(result, le.LazyTensor)
    assert_matches_with_gradients(result, a @ b, [a, b])


@cases("build", NODES)
def test_every_node_multiplies_from_either_side(build, backend):
    lazy, dense, inputs = build()
    v, u = randn(2, dense.shape[1], 3, requires_grad=True), randn(6, requires_grad=True)
    assert_matches_with_gradients(lazy @ v, dense @ v, [*inputs, v])
    assert_matches_with_gradients(u @ lazy, u @ dense, [*inputs, u])


@cases("second", NODES)
@cases("first", NODES)
def test_any_two_nodes_multiply(first, second):
    left, right = first(), second()
    lazy, dense = left.lazy.mT @ right.lazy, left.dense.mT @ right.dense
    v = randn(dense.shape[1])
    assert_matches_with_gradients(lazy, dense, left.inputs + right.inputs)
    assert_matches(lazy @ v, dense @ v)
    assert_matches(lazy[-1], dense[-1])


def test_torch_matmul_is_the_operator():
    lazy, dense, _ = NODES["formula"]()
    assert_matches(torch.matmul(lazy, dense.T), dense @ dense.T)
    assert_matches(torch.matmul(dense.T, lazy), dense.T @ dense)
    assert_matches(torch.matmul(lazy, lazy.T), dense @ dense.T)


def test_function_of_a_product_of_formulas_reduces(backend):
    x, y, z = randn(9, 2), randn(7, 2), randn(5, 2)
    lazy, dense = gaussian(x, y) @ gaussian(y, z), dense_gaussian(x, y) @ dense_gaussian(y, z)
    assert_matches(lazy.log().amax(1), dense.log().amax(1))


def test_integer_product_is_exact_beyond_float64(backend):
    a, b = torch.randint(2**28, (5, 7)), torch.randint(2**28, (7, 3))
    assert_matches((le.lazify(a) + 1) @ b, (a + 1) @ b)
    assert_matches(le.lazify(a) @ le.lazify(b), a @ b)


@pytest.mark.parametrize("shape", [(4,), (4, 3), (1, 3), (5, 3, 3)], ids=str)
@pytest.mark.parametrize("wrap", [le.lazify, torch.clone], ids=["lazy", "dense"])
def test_mismatched_sizes_are_refused(wrap, shape):
    with pytest.raises(le.ShapeError):
        le.eye(3).expand(2, 3, 3) @ wrap(torch.ones(shape))

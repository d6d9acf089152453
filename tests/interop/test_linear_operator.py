"""linear_operator's operators, in and out. Going out is judged by that package's own test cases."""

import unittest

import pytest
import torch
from linear_operator import operators
from linear_operator.test import linear_operator_test_case as shipped

import lazyein as le
from lazyein.testing import check_lazy
from tests.support.checks import randn

pytestmark = pytest.mark.filterwarnings("ignore")


class GradientsReallyCompared:
    """The shipped cases skip an argument whose dense copy has no gradient, which would hide a missing one."""

    seed = 0

    def evaluate_linear_op(self, linear_op):
        return self.dense(*linear_op.representation())

    def test_every_argument_gets_a_gradient_in_both_forms(self):
        for product in (lambda op: op.matmul, lambda op: self.evaluate_linear_op(op).matmul):
            op = self.create_linear_op().detach().requires_grad_(True)
            product(op)(torch.randn(op.shape[-1], 2)).square().sum().backward()
            assert all(arg.is_leaf and arg.grad.abs().sum() > 0 for arg in op.representation())


class TestRectangular(GradientsReallyCompared, shipped.RectangularLinearOperatorTestCase, unittest.TestCase):
    def create_linear_op(self):
        a, b = torch.linspace(0, 2, 10).view(5, 2), torch.linspace(-1, 1, 12).view(6, 2)
        return le.ein(lambda i, j: torch.cos((a[i] - b[j]).sum())).to_linear_operator()

    def dense(self, a, b):
        return torch.cos((a[:, None] - b).sum(-1))


class TestSquare(GradientsReallyCompared, shipped.LinearOperatorTestCase, unittest.TestCase):
    should_test_sample = True
    batch = ()

    def create_linear_op(self):
        generator = torch.Generator().manual_seed(1)
        x = torch.randn(*self.batch, 5, 2, generator=generator)
        noise = 1 + torch.rand(*self.batch, 5, generator=generator)

        def entry(*indices):
            *batch, i, j = indices
            kernel = torch.exp(-0.5 * ((x[*batch, i] - x[*batch, j]) ** 2).sum())
            return kernel + torch.where(i == j, noise[*batch, i], 0)

        return le.ein(entry, shape=(*noise.shape, 5)).to_linear_operator()

    def dense(self, *tensors):
        x, noise = sorted(tensors, key=lambda tensor: -tensor.ndim)
        return torch.exp(-0.5 * ((x[..., None, :] - x[..., None, :, :]) ** 2).sum(-1)) + torch.diag_embed(noise)


class TestSquareBatch(TestSquare):
    should_test_sample = False
    batch = (3, 2)


def test_parameter_that_a_node_only_reads_gets_its_gradient():
    layer = torch.nn.Linear(1, 1)

    class Warped(le.LazyTensor):
        def _size(self):
            return (3, 3)

        def _get_indices(self, row, col):
            return layer((row * col).float()[None])[0]

    (Warped().to_linear_operator() @ torch.ones(3)).sum().backward()
    assert (layer.weight.grad.item(), layer.bias.grad.item()) == (9, 9)


def test_elementwise_product_is_exact():
    a, b = randn(30, 30), randn(30, 30)
    product = le.lazify(a).to_linear_operator() * operators.RootLinearOperator(b)
    torch.testing.assert_close(product.to_dense(), a * (b @ b.T))


def dense(a):
    return operators.DenseLinearOperator(a)


INCOMING = {
    "dense": dense,
    "diagonal": lambda a: operators.DiagLinearOperator(a[0]),
    "toeplitz": lambda a: operators.ToeplitzLinearOperator(a[0]),
    "kronecker": lambda a: operators.KroneckerProductLinearOperator(dense(a[:2]), dense(a[:, :3])),
    "matmul": lambda a: operators.MatmulLinearOperator(dense(a), dense(a[:, :2])),
    "root plus diagonal": lambda a: operators.LowRankRootLinearOperator(a[:, :2]).add_diagonal(a[0].abs()),
    "scaled batch": lambda a: operators.ConstantMulLinearOperator(dense(a.expand(4, 4, 4)), a[0]),
    "block diagonal": lambda a: operators.BlockDiagLinearOperator(dense(a.view(4, 2, 2))),
    "triangular": lambda a: operators.TriangularLinearOperator(a.triu(), upper=True),
    "round trip": lambda a: le.lazify(a).exp().to_linear_operator(),
}


@pytest.mark.parametrize("name", INCOMING)
def test_operator_comes_in(name):
    operator = INCOMING[name](randn(4, 4, requires_grad=True))
    assert check_lazy(le.lazify(operator), operator.to_dense()) is None

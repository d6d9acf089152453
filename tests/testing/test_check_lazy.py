"""check_lazy passes every built-in node, and catches a mistake in each hook."""

import pytest
import torch

import lazyein as le
from lazyein.testing import check_lazy
from tests.support.nodes import NODES


@pytest.mark.parametrize("name", NODES)
def test_every_node_conforms(name):
    example = NODES[name]()
    assert check_lazy(example.lazy, example.dense) is None


class Outer(le.LazyTensor):
    def __init__(self, a, b):
        super().__init__(a, b)
        self.a, self.b = a, b

    def _size(self):
        return (len(self.a), len(self.b))

    def _get_indices(self, row, col):
        return self.a[row] * self.b[col]


MISTAKES = {
    "_get_indices": (lambda self, row, col: self.a[col] * self.b[row], "evaluate"),
    "_getitem": (lambda self, rows, cols: Outer(self.a[rows].flip(0), self.b[cols]), "indexing"),
    "_matmul": (lambda self, rhs: torch.outer(self.b, self.a) @ rhs, "product with a vector"),
    "_t_matmul": (lambda self, rhs: torch.outer(self.a, self.b) @ rhs, "from the left"),
    "_transpose_nonbatch": (lambda self: self, "mT"),
    "_expand_batch": (lambda self, batch: -le.lazify(self.evaluate().expand(*batch, 4, 4)), "expand|larger batch"),
    "_quad_form_derivative": (lambda self, left, right: (self.a, self.b), "_quad_form_derivative"),
}


@pytest.mark.parametrize("hook", MISTAKES)
def test_mistake_in_a_hook_is_named(hook):
    a, b = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
    rule, named = MISTAKES[hook]
    with pytest.raises(AssertionError, match=named):
        check_lazy(type("Mistaken", (Outer,), {hook: rule})(a, b), torch.outer(a, b))


def test_product_that_drops_a_gradient_is_caught():
    class Detached(Outer):
        def _matmul(self, rhs):
            return torch.outer(self.a.detach(), self.b) @ rhs

    a, b = torch.randn(4, requires_grad=True), torch.randn(5, requires_grad=True)
    with pytest.raises(AssertionError, match="gradient of a product"):
        check_lazy(Detached(a, b), torch.outer(a, b))


def test_wrong_dtype_is_caught():
    with pytest.raises(AssertionError, match="dtype"):
        check_lazy(le.eye(3), torch.eye(3, dtype=torch.float64))

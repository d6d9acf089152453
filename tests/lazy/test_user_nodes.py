"""The hooks of a user's node. The catalogue's two user nodes meet every operation elsewhere."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn, strategies
from tests.support.nodes import NODES, OuterDifference, RunningSum


class BatchOfOuterProducts(le.LazyTensor):
    def __init__(self, u, v):
        super().__init__(u, v)
        self.u, self.v = u, v

    def _size(self):
        return torch.Size((*self.u.shape, self.v.shape[-1]))

    def _get_indices(self, *indices):
        *batch, row, col = indices
        return self.u[(*batch, row)] * self.v[(*batch, col)]


def test_entry_hook_fuses_with_what_surrounds_it():
    a, b = randn(65), randn(203)
    lazy = OuterDifference(a, b).exp().sum(1)
    assert "fused" in strategies(lazy.explain(backend="llvm"))
    assert_matches(lazy.evaluate(backend="llvm"), torch.sin(a[:, None] - b).exp().sum(1))


def test_entry_hook_takes_its_indices_in_axis_order(backend):
    u, v = randn(2, 3, 4), randn(2, 3, 5)
    lazy, dense = BatchOfOuterProducts(u, v), u[..., None] * v[..., None, :]
    assert_matches(lazy, dense)
    assert_matches(lazy.permute(1, 0, 3, 2)[1:, 0], dense.permute(1, 0, 3, 2)[1:, 0])
    assert_matches(lazy @ v[0, 0], dense @ v[0, 0])


def test_batch_last_index_order_is_refused_when_the_class_is_defined():
    with pytest.raises(TypeError, match="_get_indices"):

        class BatchLast(le.LazyTensor):
            def _size(self):
                return torch.Size((2, 2))

            def _get_indices(self, row_index, col_index, *batch_indices):
                return row_index + col_index


def test_node_with_neither_hook_is_refused():
    with pytest.raises((TypeError, NotImplementedError)):

        class Hollow(le.LazyTensor):
            def _size(self):
                return torch.Size((2, 2))

        Hollow(torch.ones(2)).evaluate()


def test_product_hook_serves_a_matrix_too_large_to_store():
    weights, v = randn(300_000), randn(300_000)
    assert_matches(RunningSum(weights) @ v, (weights * v).cumsum(0))
    assert_matches((2 * RunningSum(weights) + le.diag(weights)) @ v, 2 * (weights * v).cumsum(0) + weights * v)


def test_product_hook_gets_a_matrix_even_for_a_vector():
    ranks = []

    class Watched(RunningSum):
        def _matmul(self, rhs):
            ranks.append(rhs.ndim)
            return super()._matmul(rhs)

    assert (Watched(torch.ones(3)) @ torch.ones(3)).tolist() == [1, 2, 3]
    assert min(ranks) >= 2


def test_transposed_product_hook_is_used_when_given():
    calls = []

    class WithTranspose(RunningSum):
        def _t_matmul(self, rhs):
            calls.append(rhs.shape)
            return self.weights[:, None] * rhs.flip(-2).cumsum(-2).flip(-2)

    weights, u = randn(5_000), randn(5_000)
    assert_matches(u @ WithTranspose(weights), weights * u.flip(0).cumsum(0).flip(0))
    assert calls


def test_slicing_hook_gets_one_non_negative_key_per_axis():
    received = []

    class Sliceable(OuterDifference):
        def _getitem(self, rows, columns):
            received.append((rows, columns))
            return Sliceable(self.a[rows], self.b[columns])

    a, b = randn(6), randn(7)
    block = Sliceable(a, b)[-4:, [-1, 0]]
    assert isinstance(block, Sliceable)
    assert_matches(block, torch.sin(a[-4:, None] - b[[-1, 0]]))
    rows, columns = received[0]
    assert (rows.start, rows.stop, columns.tolist()) == (2, 6, [6, 0])


@cases("build", {name: NODES[name] for name in ("user_entries", "user_products")})
def test_index_function_reads_a_user_node(build):
    node, dense, inputs = build()
    lazy = le.ein(lambda j, i: node[i, j].exp())
    assert_matches_with_gradients(lazy.sum(1), dense.T.exp().sum(1), inputs)

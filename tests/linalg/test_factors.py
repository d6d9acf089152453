import copy
import pickle

import pytest
import torch

import lazyein as le
from lazyein.lazy import DiagLazyTensor, KroneckerLazyTensor
from lazyein.linalg import cholesky, inv, iterative, pivoted_cholesky
from lazyein.linalg.dense import Factors
from lazyein.testing import check_lazy
from tests.linalg.catalogue import N, every_kind, every_positive_kind, make, matern
from tests.support.checks import assert_matches, assert_matches_with_gradients, randn

batches = pytest.mark.parametrize("batch", [(), (2,)], ids=["single", "batched"])


@every_positive_kind
@batches
def test_cholesky_matches_torch(kind, batch):
    A, dense, leaves = make(kind, batch, requires_grad=True)
    assert_matches_with_gradients(cholesky(A), torch.linalg.cholesky(dense), leaves, 1e-8)


@pytest.mark.parametrize("function", [cholesky, inv])
def test_structure_is_kept(function):
    assert isinstance(function(make("kronecker").lazy), KroneckerLazyTensor)
    assert isinstance(function(make("diagonal").lazy), DiagLazyTensor)


def test_cholesky_of_a_product_of_negative_factors():
    A = torch.kron(-le.eye(2), le.lazify(-torch.tensor([[2.0, 1], [1, 2]])))
    assert_matches(cholesky(A), torch.linalg.cholesky(A.evaluate()))


def greedy_factor(matrix, rank):
    columns = []
    for _ in range(rank):
        pivot = matrix.diagonal().argmax()
        columns.append(matrix[:, pivot] / matrix[pivot, pivot].sqrt())
        matrix = matrix - columns[-1].outer(columns[-1])
    return torch.stack(columns, -1)


@pytest.mark.parametrize("kind", ["positive", "shifted_kronecker", "woodbury", "only_products"])
@batches
def test_pivoted_cholesky_matches_the_textbook(kind, batch):
    A, dense, leaves = make(kind, batch, requires_grad=True)
    expected = torch.stack([greedy_factor(each, 5) for each in dense.reshape(-1, N, N)]).reshape(*batch, N, 5)
    assert_matches_with_gradients(pivoted_cholesky(A, 5), expected, leaves, 1e-8)


def test_pivoted_cholesky_stops_at_the_rank():
    u = randn(30, 3, requires_grad=True)
    L = pivoted_cholesky(le.lazify(u) @ le.lazify(u.mT), 6).evaluate()
    assert not L[:, 3:].any()
    assert_matches_with_gradients(L @ L.mT, u @ u.mT, [u], 1e-8)


def test_pivoted_cholesky_of_a_smooth_float32_kernel():
    A = matern(torch.randn(400, 1), 5.0)
    L = pivoted_cholesky(A, 100)
    assert_matches(L @ L.mT, A.evaluate(), 1e-4)


@every_kind
def test_the_inverse_matches_torch(kind):
    A, dense, leaves = make(kind, (2,), requires_grad=True)
    inverse, expected, b = inv(A), torch.linalg.inv(dense), randn(N, 2, requires_grad=True)
    assert_matches_with_gradients(inverse @ b, expected @ b, [*leaves, b], 1e-7)
    assert_matches(b.mT @ inverse, b.mT @ expected, 1e-7)
    assert_matches(inverse, expected, 1e-7)


def test_the_inverse_is_a_lazy_tensor_like_any_other():
    A, dense, leaves = make("kernel", requires_grad=True)
    inverse, expected = inv(A), torch.linalg.inv(dense)
    assert_matches_with_gradients(inverse[3:9, [1, 1, 4]], expected[3:9, [1, 1, 4]], leaves, 1e-8)
    assert_matches_with_gradients(inverse.diag(), expected.diagonal(), leaves, 1e-8)
    assert_matches_with_gradients((inverse * inverse).sum(0), expected.square().sum(0), leaves, 1e-8)
    assert_matches(inv(inverse), dense)


def test_the_inverse_conforms():
    A, dense, _ = make("general", (2,), requires_grad=True)
    check_lazy(inv(A), torch.linalg.inv(dense))


def test_the_inverse_factorises_once_and_still_pickles(monkeypatch):
    A, dense, _ = make("kernel")
    calls, original = [], Factors.__init__
    monkeypatch.setattr(Factors, "__init__", lambda *args: calls.append(1) or original(*args))
    inverse, b = inv(A), randn(N)
    inverse @ b, b @ inverse, inverse @ randn(N, 3)
    assert len(calls) == 1
    for other in (pickle.loads(pickle.dumps(inverse)), copy.deepcopy(inverse)):
        assert_matches(other @ b, torch.linalg.solve(dense, b))


def test_the_inverse_keeps_its_preconditioner_for_other_columns(monkeypatch):
    A, calls, original = matern(randn(500, 2)) + le.eye(500), [], iterative.positive_preconditioner
    monkeypatch.setattr(iterative, "positive_preconditioner", lambda *args: calls.append(1) or original(*args))
    inverse, dense = inv(A), A.evaluate()
    for b in (randn(500, 1), randn(500, 3)):
        with le.options(max_memory="2MB"):
            x = inverse @ b
        assert_matches(x, torch.linalg.solve(dense, b), 1e-6)
    assert len(calls) == 1


def test_the_inverse_follows_a_change_that_no_counter_shows():
    _, matrix, _ = make("positive")
    inverse, b = inv(matrix), randn(N)
    inverse @ b
    matrix.data.mul_(-7)
    assert_matches(inverse @ b, torch.linalg.solve(matrix, b))

import math

import pytest
import torch

import lazyein as le
from lazyein.linalg import inv_quad_logdet, logdet, selection
from lazyein.linalg.dense import DenseSolver, Factors
from lazyein.linalg.iterative import IterativeSolver
from tests.linalg.catalogue import N, every_kind, every_positive_kind, forced, make, matern
from tests.support.checks import assert_matches, assert_matches_with_gradients, randn

batches = pytest.mark.parametrize("batch", [(), (2,)], ids=["single", "batched"])


@every_kind
@batches
def test_exact_value_and_gradient_match_torch(kind, batch):
    A, dense, leaves = make(kind, batch, requires_grad=True)
    value, error = logdet(A, return_error=True)
    assert_matches(error, torch.zeros(batch, dtype=torch.float64))
    if leaves:
        assert_matches_with_gradients(value, dense.logdet(), leaves, 1e-7)
    assert_matches(value, dense.logdet(), 1e-8)


@every_positive_kind
@batches
def test_an_estimate_is_within_its_error(kind, batch):
    A, dense, _ = make(kind, batch)
    value, error = logdet(A, method="estimate", return_error=True)
    assert value.shape == error.shape == batch
    assert ((value - dense.logdet()).abs() <= 4 * error + 1e-4).all()
    assert (error < 3).all()


@pytest.mark.parametrize("n", [3, 4])
def test_signs_follow_torch(n):
    matrix, d = randn(8, n, n), randn(8, n)
    minus = -le.eye(n, dtype=d.dtype)
    swapped = le.eye(n, dtype=d.dtype)[torch.tensor([1, 0, *range(2, n)])]
    for A in (
        le.lazify(matrix),
        le.diag(d),
        minus,
        swapped,
        -le.lazify(matrix).tril(),
        torch.kron(le.lazify(matrix[0]), le.lazify(matrix[1, :3, :3])),
        torch.block_diag(minus, swapped),
        le.lazify(matrix[..., :1]) @ le.lazify(matrix[..., :1, :]) + minus,
    ):
        assert_matches(logdet(A), torch.logdet(A.evaluate()))


def test_complex_and_empty_matrices_follow_torch():
    matrix = torch.randn(2, 5, 5, dtype=torch.complex128)
    for A in (le.lazify(matrix), le.diag(matrix[0]), le.lazify(randn(2, 0, 0)), le.lazify(randn(0, 3, 3))):
        assert_matches(logdet(A), torch.logdet(A.evaluate()))


def test_a_dense_identity_plus_rank_one():
    v = le.lazify(torch.tensor([[1.0], [2], [2]]))
    for identity in (le.lazify(torch.eye(3)), le.eye(3)):
        assert_matches(logdet(identity + v @ v.mT), torch.tensor(math.log(10)))


@pytest.mark.parametrize("least", [0, 1e-20])
def test_the_determinant_lemma_is_not_used_where_it_cancels(least):
    d, u = torch.ones(10, dtype=torch.float64), randn(10, 2)
    d[0] = least
    A = le.diag(d) + le.lazify(u) @ le.lazify(u.mT)
    assert_matches(logdet(A), torch.logdet(A.evaluate()))


def test_each_entry_of_a_constant_shift_has_its_own_gradient():
    A, dense, _ = make("kronecker")
    d = torch.full((N,), 0.5, dtype=torch.float64, requires_grad=True)
    assert_matches_with_gradients(logdet(A + le.diag(d)), torch.logdet(dense + d.diag()), [d])


@pytest.mark.parametrize("max_memory", [None, "3MB"])
def test_the_same_on_every_call(max_memory):
    x = torch.linspace(0, 1, 801, dtype=torch.float64)
    A = le.ein(lambda i, j: torch.exp(-0.5 * ((x[i] - x[j]) / 0.02) ** 2)) + 0.01 * le.eye(801, dtype=x.dtype)
    state = torch.get_rng_state()
    with le.options(max_memory=max_memory):
        value, error = logdet(A, return_error=True)
        assert logdet(A) == value
    assert abs(value + 3316.5) <= 0.05 + 4 * error
    assert (error > 0) == (max_memory is not None)
    assert error < 1
    assert torch.equal(state, torch.get_rng_state())


def test_estimates_and_their_gradients_are_unbiased_and_their_error_is_honest():
    x, scales = randn(300, 4), torch.tensor([0.7, 0.1], dtype=torch.float64, requires_grad=True)
    A = matern(x, scales[0]) + scales[1] * le.eye(300, dtype=x.dtype)
    exact = torch.logdet(A.evaluate())
    generator, rows = torch.Generator().manual_seed(0), []
    for _ in range(12):
        value, error = logdet(A, method="estimate", generator=generator, return_error=True)
        rows.append(torch.stack([value.detach(), error, *torch.autograd.grad(value, scales, retain_graph=True)[0]]))
    values, errors, *slopes = torch.stack(rows).unbind(1)
    assert 0.5 < values.std() / errors.mean() < 2
    for found, wanted in zip([values, *slopes], [exact, *torch.autograd.grad(exact, scales)[0]], strict=True):
        assert abs(found.mean() - wanted) < 4 * found.std() / 12**0.5


@pytest.mark.parametrize("kind", ["kernel", "shifted_kronecker", "woodbury", "general"])
@batches
@pytest.mark.parametrize("columns", [(), (3,)])
def test_inv_quad_logdet_matches_torch(kind, batch, columns):
    A, dense, leaves = make(kind, batch, requires_grad=True)
    b = randn(*batch, N, *columns, requires_grad=True)
    expected = (b * torch.linalg.solve(dense, b)).reshape(*batch, -1).sum(-1), dense.logdet()
    assert_matches_with_gradients(torch.stack(inv_quad_logdet(A, b)), torch.stack(expected), [*leaves, b], 1e-7)


def test_inv_quad_logdet_factorises_once(monkeypatch):
    A, _, _ = make("kernel", requires_grad=True)
    calls, original = [], Factors.__init__
    monkeypatch.setattr(Factors, "__init__", lambda *args: calls.append(1) or original(*args))
    sum(inv_quad_logdet(A, randn(N))).backward()
    assert len(calls) == 1


def test_inv_quad_logdet_iterates_once_with_its_backward_pass(monkeypatch):
    A, dense, leaves = make("kernel", requires_grad=True)
    b, calls, original = randn(N), [], IterativeSolver._conjugate_gradients
    monkeypatch.setattr(IterativeSolver, "_conjugate_gradients", lambda *args: calls.append(1) or original(*args))
    with forced("iterative"):
        quadratic, value, error = inv_quad_logdet(A, b, return_error=True)
        assert_matches_with_gradients(quadratic, b @ torch.linalg.solve(dense, b), leaves, 1e-6)
    assert abs(value - dense.logdet()) < 4 * error
    assert len(calls) == 1


def test_the_second_derivative_of_an_automatic_estimate_comes_from_the_factorisation(monkeypatch):
    def iteration_first(A, request):
        if request.method == "auto":
            yield IterativeSolver(A, request.room, False)
        yield DenseSolver(A, request.room, False)

    monkeypatch.setattr(selection, "_general", iteration_first)
    x, scales = randn(300, 3), torch.tensor([0.7, 0.1], dtype=torch.float64)

    def matrix(scales):
        return matern(x, scales[0]) + scales[1] * le.eye(300, dtype=x.dtype)

    assert logdet(matrix(scales), return_error=True)[1] > 0
    expected = torch.autograd.functional.hessian(lambda s: matrix(s).evaluate().logdet(), scales)
    assert_matches(torch.autograd.functional.hessian(lambda s: logdet(matrix(s)), scales), expected, 1e-8)
    assert_matches(torch.func.jacrev(torch.func.grad(lambda s: logdet(matrix(s))))(scales), expected, 1e-8)
    with le.options(max_memory="2500kB"), pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.functional.hessian(lambda s: logdet(matrix(s)), scales)

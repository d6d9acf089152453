"""An approximation as a node: one fixed linear map that composes, keeps the budget, and pickles."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch

import lazyein as le
from lazyein.lazy.approximate import exact
from tests.support.checks import assert_matches, cases, randn
from tests.support.far_field import assert_keeps, cloud, forced
from tests.support.memory import with_peak_bytes
from tests.support.skipping import watching

N, TOL = 600, 1e-2


def kernel(x, y):
    return le.ein(lambda i, j: (-3 * (x[i] - y[j]).norm()).exp())


@pytest.fixture
def matrices():
    """An approximation, the matrix of its products, and the exact one. The tolerance is loose, so the two differ."""
    x = cloud(N, 2)
    approximation = kernel(x, x.clone()).approximate(TOL)
    mapped = approximation @ torch.eye(N).double()
    dense = (-3 * (x[:, None] - x).norm(dim=-1)).exp()
    assert 1e-5 < (mapped - dense).norm() / dense.norm() < TOL
    return approximation, mapped, dense


def designs_built(shares):
    return sum("a row meets" in message for message in shares.messages)


@pytest.mark.parametrize("tol", [0, 1, -1e-3, 2, math.nan, math.inf, None, "1e-3", True])
def test_a_tolerance_outside_the_unit_interval_is_refused(tol):
    with pytest.raises(ValueError, match="between 0 and 1"):
        le.eye(3).approximate(tol)


def test_a_vector_is_refused():
    with pytest.raises(le.ShapeError, match="takes a matrix"):
        le.lazify(randn(3)).approximate(0.1)


def test_it_is_one_symmetric_map_on_every_backend(matrices):
    approximation, mapped, _ = matrices
    assert_matches(mapped, mapped.mT)
    for backend, columns in (("auto", 1), ("tiled", 37)):
        v = 1e6 * randn(N, columns)
        with le.options(backend=backend):
            assert_matches(approximation @ v / 1e6, mapped @ v / 1e6)


def test_its_product_may_be_changed_in_place():
    x = cloud(N, 1).requires_grad_()
    products = [A @ W[:, None].repeat(1, 2) for A in (kernel(x, x).approximate(1e-6), kernel(x, x))]
    assert_matches(*(torch.autograd.grad(y.mul_(2).sum(), x)[0] for y in products), 1e-2)


def test_its_transpose_is_the_transpose_of_its_map():
    approximation, u, v = kernel(cloud(N, 2), cloud(400, 2)).approximate(TOL), randn(N), randn(400)
    assert_matches((u @ approximation) @ v, u @ (approximation @ v))


W = torch.linspace(1, 2, N).double()
Z = torch.polar(W, 5 * W)
THROUGH_PRODUCTS = {
    "row sums": lambda A: A.sum(1),
    "column means": lambda A: A.mean(0),
    "total": lambda A: A.sum(),
    "total over both axes": lambda A: A.sum((-2, -1)),
    "weighted sums": lambda A: (A * W).sum(1),
    "quadratic form": lambda A: (W[:, None] * A * W).sum(),
    "scaled and shifted": lambda A: (2 * A - A.mT / 3 + 0.5) @ W,
    "squared": lambda A: (A @ A) @ W,
    "rescaled": lambda A: (W[:, None] * A) @ W,
    "einsum": lambda A: torch.einsum("ij,j->i", A, W),
    "expanded": lambda A: A.expand(2, N, N) @ W,
    "joined": lambda A: torch.cat([A, A], 0) @ W,
    "normalised": lambda A: (A / A.sum(1, keepdim=True)) @ W,
    "complex": lambda A: A.to(Z.dtype) @ Z,
    "complex scale": lambda A: Z @ (1j * A),
    "adjoint of complex weights": lambda A: (A * Z).mH @ Z,
}
THROUGH_ENTRIES = {
    "whole": lambda A: A + 0,
    "diagonal": lambda A: A.diagonal(),
    "slice": lambda A: A[3:, :-1] @ W[1:],
    "rows": lambda A: A[torch.arange(N).flip(0)] @ W,
    "maxima": lambda A: A.amin(1),
    "squares": lambda A: (A * A).sum(1),
}


@cases("operation", THROUGH_PRODUCTS)
def test_products_and_sums_use_the_map(operation, matrices):
    approximation, mapped, _ = matrices
    assert_matches(operation(approximation), operation(mapped))


def test_entries_and_other_reductions_are_exact(matrices):
    approximation, _, dense = matrices
    for operation in THROUGH_ENTRIES.values():
        assert_matches(operation(approximation), operation(dense))
    assert_matches(exact(2 * approximation.mT + le.diag(W)) @ W, (2 * dense + W.diag()) @ W)


def test_a_sum_inside_an_index_function_uses_the_map(matrices):
    approximation, mapped, _ = matrices
    assert_matches(le.ein(lambda i: le.sum(lambda j: approximation[i, j] * W[j]).tanh()), (mapped @ W).tanh())
    assert_matches(le.ein(lambda i: le.sum(lambda j: W[i] * approximation[i, j] / W[j])), W * (mapped @ (1 / W)))


def test_a_solve_builds_one_design():
    x, b = cloud(N, 2), randn(N)
    with watching() as log, le.options(solver="iterative"):
        A = kernel(x, x).approximate(1e-4) + le.diag(W)
        assert_matches(A @ le.linalg.solve(A, b), b, 1e-6)
        (A.sum(1) * 2).evaluate()
    assert designs_built(log) == 1


def test_a_change_that_no_counter_shows_renews_the_design():
    x = cloud(N, 2)
    approximation = kernel(x, x).approximate(1e-4)
    approximation @ W
    x.numpy()[:] = cloud(N, 2, "clustered").numpy()
    assert_keeps(1e-4, approximation, (-3 * (x[:, None] - x).norm(dim=-1)).exp())


def test_designs_die_with_their_node():
    x = cloud(N, 2)
    approximation = kernel(x, x).approximate(TOL)
    approximation.sum(1).evaluate()
    design = weakref.ref(approximation._designs()[0])
    del approximation
    gc.collect()
    assert design() is None


def test_a_pickle_holds_the_matrix_and_the_tolerance_alone(matrices):
    approximation, mapped, _ = matrices
    stored = pickle.dumps(approximation)
    assert len(stored) < len(pickle.dumps(approximation.base)) + 200
    for twin in (pickle.loads(stored), copy.deepcopy(approximation)):
        assert_matches(twin @ W, mapped @ W)


def test_jit_and_inference_mode(matrices):
    approximation, mapped, _ = matrices
    x = approximation._tensors()[0]
    assert_matches(le.jit(lambda x, w: kernel(x, x).approximate(TOL) @ w)(x, W), mapped @ W)
    with torch.inference_mode():
        assert_matches(kernel(x.clone(), x).approximate(TOL) @ W, mapped @ W)


def test_explain_says_what_was_chosen(matrices):
    text = str((matrices[0] @ le.lazify(W)).explain())
    assert "approximate(0.01) interpolates: points in 2 and 2 dimensions" in text
    assert "the error on exact rows is" in text


@pytest.mark.parametrize("budget", [2 * 10**6, 12 * 10**6, 40 * 10**6])
def test_it_keeps_the_budget(budget):
    x, v = cloud(20_000, 2), randn(20_000, 4)
    x.requires_grad_()

    def work():
        approximation = kernel(x, x).approximate(1e-4)
        result = approximation @ v
        result.backward(v)
        return result.detach(), approximation._pairs()

    with le.options(max_memory=budget), forced(leaf=64):
        (result, pairs), peak = with_peak_bytes(work)
    print(budget, peak, pairs)
    assert peak <= budget
    expected = (-3 * (x[:200, None] - x).norm(dim=-1)).exp() @ v
    assert (result[:200] - expected).norm() <= 1e-4 * expected.norm()
    assert pairs < 10**8 or budget < 40 * 10**6

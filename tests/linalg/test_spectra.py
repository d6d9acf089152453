import numpy as np
import pytest
import scipy.sparse.linalg
import torch

import lazyein as le
from lazyein.linalg import costs, eigsh, svds
from tests.linalg.catalogue import POSITIVE, every_kind, make, matern
from tests.support.checks import assert_matches, assert_matches_with_gradients, randn


@pytest.fixture(params=["dense", "lanczos"])
def route(request, monkeypatch):
    if request.param == "lanczos":
        monkeypatch.setattr(costs, "bytes_to_diagonalise", lambda A: 2**62)


def weighted_projector(values, left, right):
    """A function of the triples that does not depend on the vectors' signs."""
    return (left * values.sin().unsqueeze(-2)) @ right.mT


@pytest.mark.parametrize("kind", [*POSITIVE, "indefinite"])
@pytest.mark.parametrize(("batch", "largest"), [((), True), ((2,), False)])
def test_eigenpairs_and_gradients_match_torch(kind, batch, largest, route):
    if not largest and kind in ("kernel", "diagonal", "blocks"):
        largest = True  # their smallest eigenvalues cluster, so the vectors are ill-determined
    A, dense, leaves = make(kind, batch, requires_grad=True)
    values, vectors = eigsh(A, 3, largest=largest)
    all_values, all_vectors = torch.linalg.eigh(dense)
    wanted = [-1, -2, -3] if largest else [0, 1, 2]
    assert_matches_with_gradients(values, all_values[..., wanted], leaves, 1e-5)
    expected = weighted_projector(all_values[..., wanted], all_vectors[..., wanted], all_vectors[..., wanted])
    assert_matches_with_gradients(weighted_projector(values, vectors, vectors), expected, leaves, 1e-3)


@every_kind
def test_singular_values_match_torch(kind, route):
    A, dense, _ = make(kind)
    U, S, Vh = svds(A, 2)
    assert_matches(S, torch.linalg.svdvals(dense)[:2], 1e-8)
    assert_matches(dense @ Vh.mT, U * S, 1e-6)
    assert_matches(U.mT @ dense, S[:, None] * Vh, 1e-6)


@pytest.mark.parametrize("shape", [(50, 30), (2, 25, 70)])
def test_singular_triples_of_rectangles_have_gradients(shape, route):
    matrix = randn(*shape, requires_grad=True)
    (U, S, Vh), (all_U, all_S, all_Vh) = svds(matrix, 3), torch.linalg.svd(matrix, full_matrices=False)
    expected = weighted_projector(all_S[..., :3], all_U[..., :3], all_Vh.mT[..., :3])
    assert_matches_with_gradients(weighted_projector(S, U, Vh.mT), expected, [matrix], 1e-5)


def test_triples_past_the_rank_are_orthonormal(route):
    A = le.lazify(randn(50, 2)) @ le.lazify(randn(2, 40))
    U, S, Vh = svds(A, 4)
    assert_matches((U * S) @ Vh, A.evaluate(), 1e-7)
    for vectors in (U, Vh.mT):
        assert_matches(vectors.mT @ vectors, torch.eye(4, dtype=S.dtype))


def test_repeated_eigenvalues_are_all_found(route):
    _, factor, _ = make("positive")
    values, vectors = eigsh(torch.kron(le.eye(3, dtype=factor.dtype), le.lazify(factor)), 4)
    assert_matches(values, torch.linalg.eigvalsh(factor)[[-1, -1, -1, -2]], 1e-8)
    assert_matches(vectors.mT @ vectors, torch.eye(4, dtype=factor.dtype))


def test_every_eigenpair_of_a_small_matrix():
    matrix = make("positive").dense[:4, :4].requires_grad_()
    values, vectors = eigsh(matrix, 4)
    assert_matches_with_gradients((vectors * values) @ vectors.mT, (matrix + matrix.mT) / 2, [matrix], 1e-8)


def test_a_diagonal_needs_no_iteration():
    d = torch.randn(100_000)
    values, vectors = eigsh(le.diag(d), 2, largest=False)
    assert_matches(values, d.topk(2, largest=False).values)
    assert_matches(d[:, None] * vectors, vectors * values)


def test_a_kernel_in_float32_under_a_budget_matches_scipy():
    A = matern(torch.randn(1000, 3))
    with le.options(max_memory="2MB"):
        values, vectors = eigsh(A, 5)
    expected = scipy.sparse.linalg.eigsh(A.evaluate().double().numpy(), 5, v0=np.ones(1000))[0]
    np.testing.assert_allclose(values, expected[::-1], rtol=1e-5)
    assert ((A @ vectors - vectors * values).norm(dim=0) <= 1e-4 * values).all()

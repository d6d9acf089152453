"""Which functions use an approximate matrix's products, and which the entries of the matrix that it stands for."""

import pytest
import torch

import lazyein as le
from tests.linalg.catalogue import matern
from tests.support.far_field import forced

CALLS = {
    "cholesky": lambda A: le.linalg.cholesky(A).evaluate(),
    "pivoted_cholesky": lambda A: le.linalg.pivoted_cholesky(A, 5).evaluate(),
    "sqrt_matmul": lambda A: le.linalg.sqrt_matmul(A, torch.ones(A.shape[-1], dtype=A.dtype)),
    "sample": lambda A: le.linalg.sample(A, 1, generator=torch.Generator().manual_seed(0)),
}


@pytest.fixture
def pair():
    with forced():
        K, noise = matern(torch.rand(600, 1, dtype=torch.float64), 0.2), 10 * le.eye(600, dtype=torch.float64)
        yield K.approximate(1e-2) + noise, K + noise


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_factors_roots_and_samples_are_those_of_the_exact_matrix(call, pair):
    with le.options(solver="iterative"):
        torch.testing.assert_close(*map(call, pair), rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["eigsh", "svds"])
def test_spectra_are_those_of_the_approximate_product(name, pair):
    found = getattr(le.linalg, name)(pair[0], 1)
    value, vector = found if name == "eigsh" else (found[1], found[0])
    residuals = [float((A @ vector - value * vector).norm() / value) for A in pair]
    assert residuals[0] <= 2e-8 < residuals[1]
    with le.options(solver="direct"), pytest.raises(ValueError, match="approximate matrix"):
        getattr(le.linalg, name)(pair[0], 1)

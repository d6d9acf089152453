"""A random vector is nearly an eigenvector of these matrices, and of the wrong eigenvalue."""

import math

import pytest
import torch

import lazyein as le
from lazyein.linalg import eigsh, logdet, sample, sqrt_matmul, svds

N = 100_000


def spiked(spikes, bulk=None, seed=0, dtype=torch.float32):
    """The diagonal `bulk`, or I, plus these eigenvalues along random directions in which the diagonal is 1."""
    bulk = torch.ones(N, dtype=dtype) if bulk is None else bulk
    spikes = torch.as_tensor(spikes, dtype=dtype)
    U = torch.randn(len(bulk), spikes.shape[-1], dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    U = torch.linalg.qr(U * (bulk == 1)[:, None]).Q.to(dtype)
    return le.diag(bulk) + le.lazify(U * spikes.unsqueeze(-2)) @ le.lazify(U).mT, U


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spike", [0.01, -0.01, 5e-4])
def test_a_small_spike_is_found(seed, spike):
    A, u = spiked([spike], seed=seed)
    values, vectors = eigsh(A, 1, largest=spike > 0)
    assert values.item() == pytest.approx(1 + spike, abs=2e-5)
    assert (u.mT @ vectors).abs() > 0.99


def test_a_small_spike_is_found_among_singular_values():
    assert svds(spiked([0.01])[0], 1)[1].item() == pytest.approx(1.01, abs=2e-5)


@pytest.mark.parametrize(("dtype", "spike"), [(torch.float32, 1e-3), (torch.float64, 1e-7)])
def test_a_spike_is_found_above_a_plateau_that_takes_many_steps_to_reach(dtype, spike):
    bulk = torch.cat([torch.ones(10_000), 0.8 * torch.rand(10_000)]).to(dtype)
    assert eigsh(spiked([spike], bulk, dtype=dtype)[0], 1)[0].item() - 1 == pytest.approx(spike, rel=0.05)


def test_repeated_spikes_are_found_behind_a_plain_one():
    spikes = [5, 0.002, 0.002, 0.002, 0.002, 0.001, 0]
    values, _ = eigsh(spiked(spikes, torch.ones(30_000))[0], 7)
    torch.testing.assert_close(values, 1 + torch.tensor(spikes), rtol=1e-4, atol=0)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_each_matrix_of_a_batch_is_searched_at_any_scale(scale):
    spikes = torch.tensor([[0.0], [0.003], [0.5]])
    values, _ = eigsh(spiked(spikes, torch.ones(30_000))[0] * scale, 1)
    torch.testing.assert_close(values / scale, 1 + spikes, rtol=1e-4, atol=0)


def test_a_zero_matrix_hides_nothing():
    u = le.lazify(torch.zeros(5000, 1))
    assert not eigsh(u @ u.mT, 2)[0].any()


def test_roots_and_draws_are_right_along_a_spike():
    A, u = spiked([0.03])
    b = torch.randn(4, N, generator=torch.Generator().manual_seed(1))
    draws = sample(A, 4, generator=torch.Generator().manual_seed(1))
    for found, power in ((draws.mT, 0.5), (sqrt_matmul(A, b.mT), 0.5), (sqrt_matmul(A, b.mT, inverse=True), -0.5)):
        torch.testing.assert_close(u.mT @ found, 1.03**power * (b @ u).mT, rtol=0, atol=5e-3)


def test_a_draw_meets_one_negative_eigenvalue():
    with pytest.raises(le.ConvergenceError, match="not positive semidefinite"):
        sample(spiked([-1.01])[0], 1)


@pytest.mark.parametrize("spike", [0.05, -0.999, 1000])
def test_an_estimated_logdet_sees_a_spike(spike):
    value, error = logdet(spiked([spike], dtype=torch.float64)[0], method="estimate", return_error=True)
    assert abs(value - math.log1p(spike)) < 4 * error < 4 * abs(math.log1p(spike))

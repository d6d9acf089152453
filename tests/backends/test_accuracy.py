"""No backend trades accuracy for speed."""

import math

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches
from tests.support.kernels import dense_gaussian, gaussian


def test_distance_between_close_points_far_from_the_origin(backend):
    x = 1e5 + torch.arange(30.0)[:, None]
    distances = le.ein(lambda i, j: torch.linalg.vector_norm(x[i] - x[j])).evaluate()
    assert_matches(distances, (x - x.T).abs(), 1e-6)
    assert distances[0, 1] == 1


@pytest.mark.parametrize("features", [1, 64])
def test_gaussian_within_clusters_that_are_far_apart(features, backend):
    x = torch.zeros(4, features)
    x[:, 0] = torch.tensor([0, 1, 1e5, 1e5 + 1])
    kernel = gaussian(x, x).evaluate()
    assert [kernel[0, 1].item(), kernel[2, 3].item()] == pytest.approx([math.exp(-0.5)] * 2, rel=1e-6)


def test_wide_product_over_clusters_that_are_far_apart(streaming_backend):
    x, v = torch.randn(400, 64) / 8, torch.rand(400, 1)
    x[::2] += 1e3
    assert_matches(gaussian(x, x) @ v, (dense_gaussian(x.double(), x.double()) @ v.double()).float())


def test_scaling_does_not_come_before_subtracting(backend):
    x, length = 1e5 + torch.arange(30.0), torch.tensor(0.7)
    lazy = le.ein(lambda i, j: torch.exp(-(((x[i] - x[j]) / length) ** 2)))
    assert_matches(lazy, torch.exp(-(((x[:, None] - x) / length) ** 2)))


@pytest.mark.parametrize("shape", [(1, 30_000_000), (5_000, 6_000)], ids=str)
def test_thirty_million_ones_sum_exactly(shape, streaming_backend):
    # A float32 running sum stalls at 2²⁴.
    a, b = (torch.ones(1).expand(size) for size in shape)
    assert le.ein(lambda i, j: torch.maximum(a[i], b[j])).sum().item() == 3e7


def test_long_float32_product_is_accurate_to_a_millionth(streaming_backend):
    x, y, v = torch.randn(40, 3), torch.randn(30_000, 3), torch.rand(30_000, 1)
    expected = dense_gaussian(x.double(), y.double()) @ v.double()
    assert ((gaussian(x, y) @ v - expected).norm() / expected.norm()) < 1e-6


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_logsumexp_and_softmax_neither_overflow_nor_underflow(offset, small_budget):
    a, b = torch.randn(7, dtype=torch.float64), torch.linspace(-900, 900, 203, dtype=torch.float64)
    lazy, dense = le.ein(lambda i, j: a[i] * b[j] + offset), a[:, None] * b + offset
    assert_matches(lazy.logsumexp(1), dense.logsumexp(1))
    assert_matches(lazy.softmax(1) @ b, dense.softmax(1) @ b)


def test_entries_beyond_two_to_the_31_of_a_flattened_matrix(backend):
    n = 100_000
    a, b = torch.randn(n), torch.randn(n)
    flat = le.ein(lambda i, j: torch.sin(a[i] - b[j])).reshape(-1)
    assert flat.shape == (n * n,)
    positions = torch.tensor([2**31 - 1, 2**31, 2**32 + 12_345, n * n - 1])
    assert_matches(flat[positions], torch.sin(a[positions // n] - b[positions % n]))
    assert_matches(flat[-3:], torch.sin(a[-1] - b[-3:]))


def test_index_arithmetic_is_exact_in_64_bits(backend):
    n = 3_000_000_000
    corner = le.ein(lambda i, j: i * n + j, shape=(n, n))[-2:, -3:]
    assert corner.evaluate().tolist() == [[i * n + j for j in range(n - 3, n)] for i in range(n - 2, n)]


def test_read_at_a_memory_offset_beyond_two_to_the_31(streaming_backend):
    # Only the pages that are written take up memory.
    rows = torch.empty(2**31 + 64, dtype=torch.uint8).as_strided((3, 5), (2**30, 1))
    rows.copy_(torch.arange(15).reshape(3, 5))
    assert_matches(le.ein(lambda i, j: rows[i, j] * (i + j)).sum(1), torch.tensor([30, 115, 250]))

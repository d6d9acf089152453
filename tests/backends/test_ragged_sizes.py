"""Sizes that fill no whole vector, block or tile."""

import itertools

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.kernels import dense_gaussian, gaussian

SIZES = [1, 7, 64, 65, 203]
WIDTHS = [1, 2, 3, 8, 17, 33, 64, 70]

REDUCTIONS = {
    "sum": lambda t, dim: t.sum(dim),
    "prod": lambda t, dim: (1 + t / 100).prod(dim),
    # Padding with zeros would win these two.
    "amax of negatives": lambda t, dim: (-t).amax(dim),
    "argmin of positives": lambda t, dim: t.argmin(dim),
    "logsumexp": lambda t, dim: t.logsumexp(dim),
    "any": lambda t, dim: (t > 0.99).any(dim),
    "all": lambda t, dim: (t > 0.01).all(dim),
    "topk": lambda t, dim: t.topk(min(3, t.shape[dim]), dim, largest=False).indices,
}


def test_entries_at_every_pair_of_sizes(streaming_backend):
    for n, m in itertools.product(SIZES, repeat=2):
        x, y = randn(n, 2), randn(m, 2)
        assert_matches(gaussian(x, y), dense_gaussian(x, y))


@cases("reduce", REDUCTIONS)
def test_reduction_at_every_pair_of_sizes(reduce, small_budget):
    for n, m, dim in itertools.product(SIZES, SIZES, [0, 1]):
        x, y = randn(n, 1), randn(m, 1)
        assert_matches(reduce(gaussian(x, y), dim), reduce(dense_gaussian(x, y), dim))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("features", WIDTHS)
def test_distance_at_every_feature_width(features, dtype, streaming_backend):
    x, y, v = randn(65, features) / features**0.5, randn(203, features) / features**0.5, randn(203, 1)
    assert_matches(gaussian(x.to(dtype), y.to(dtype)) @ v.to(dtype), (dense_gaussian(x, y) @ v).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("columns", [*WIDTHS, 11])
def test_product_at_every_column_count(columns, dtype, streaming_backend):
    x, y, v = randn(65, 3), randn(203, 3), randn(203, columns)
    assert_matches(gaussian(x.to(dtype), y.to(dtype)) @ v.to(dtype), (dense_gaussian(x, y) @ v).to(dtype))


@pytest.mark.parametrize(("features", "columns"), [(1, 70), (17, 5), (64, 64), (70, 1)])
def test_batched_attention_and_its_gradients_at_several_widths(features, columns, streaming_backend):
    shapes = [(2, 65, features), (2, 203, features), (2, 203, columns)]
    q, k, v = inputs = [randn(*shape, requires_grad=True) for shape in shapes]
    scores = le.ein(lambda h, i, j: torch.dot(q[h, i], k[h, j]) / features**0.5)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    assert_matches_with_gradients(scores.softmax(-1) @ v, expected, inputs)


@pytest.mark.parametrize("features", [3, 64])
def test_nearest_neighbours(features, streaming_backend):
    x, y = randn(65, features), randn(1003, features)
    result = le.ein(lambda i, j: ((x[i] - y[j]) ** 2).sum()).topk(10, largest=False)
    torch.testing.assert_close(result, ((x[:, None] - y) ** 2).sum(-1).topk(10, largest=False))


@pytest.mark.parametrize("outputs", [1, 3])
@cases("reduce", REDUCTIONS)
def test_few_outputs_over_a_long_axis(reduce, outputs, streaming_backend):
    x, y = randn(outputs, 2), randn(100_003, 2)
    assert_matches(reduce(gaussian(x, y), 1), reduce(dense_gaussian(x, y), 1))


def test_attention_for_one_query_over_many_keys(streaming_backend):
    x, y, v = randn(1, 2), randn(100_003, 2), randn(100_003, 3)
    assert_matches((50 * gaussian(x, y)).softmax(-1) @ v, (50 * dense_gaussian(x, y)).softmax(-1) @ v)


@pytest.mark.parametrize("sizes", [(3, 2, 65, 7), (70, 3, 1, 5), (1, 1, 7, 203)], ids=str)
def test_batches_that_each_input_shares_differently(sizes, streaming_backend):
    a, b, n, m = sizes
    x, y, v = inputs = [randn(*shape, requires_grad=True) for shape in [(a, n, 2), (b, m, 2), (a, 1, m, 3)]]
    lazy = le.ein(lambda p, q, i, j: (x[p, i] - y[q, j]).square().sum().cos())
    expected = (x[:, None, :, None] - y[:, None]).square().sum(-1).cos()
    assert_matches_with_gradients(lazy @ v, expected @ v, inputs)
    assert_matches(lazy.sum((0, 2)), expected.sum((0, 2)))

"""Spellings that are rewritten into a cheaper one. Each keeps its value and gradients."""

import math

import pytest
import torch
from torch.testing import assert_close

import lazyein as le
from tests.support.kernels import dense_gaussian


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same(lazy, dense, inputs):
    found, weights = lazy.evaluate(), torch.randn_like(dense)
    assert_close(found, dense)
    assert_close(torch.autograd.grad(found, inputs, weights), torch.autograd.grad(dense, inputs, weights))


def passes(lazy, pairs):
    return sum(step.flops >= pairs for step in lazy.explain().steps)


@pytest.mark.parametrize("widths", [(8, 8), (1, 15), (5, 7, 4)])
def test_a_layer_on_joined_points_is_applied_to_each_side(backend, widths):
    W, x, y, z = inputs = leaves((6, 16), (40, widths[0]), (50, widths[1]), (40, 16 - sum(widths[:2])))
    lazy = le.ein(lambda i, j: torch.tanh(W @ torch.cat([x[i], y[j], z[i]])).sum()).sum(1)
    joined = torch.cat([x[:, None].expand(-1, 50, -1), y.expand(40, -1, -1), z[:, None].expand(-1, 50, -1)], -1)
    assert_same(lazy, torch.tanh(joined @ W.T).sum((1, 2)), [leaf for leaf in inputs if leaf.numel()])
    assert lazy.explain().flops < 40 * 50 * 6 * 10


@pytest.mark.parametrize(("height", "width"), [(3, 3), (2, 5)])
def test_a_flattened_matrix_of_blocks_finds_each_distance_once(backend, height, width):
    x, y, B, v = inputs = leaves((30, 20), (40, 20), (height, width), (40 * width, 2))
    blocks = le.ein(lambda i, j: torch.exp(-(x[i] - y[j]).square().sum() / 40 * B.exp()))
    dense = torch.exp(-(x[:, None] - y).square().sum(-1)[..., None, None] / 40 * B.exp())
    lazy, dense = (each.permute(0, 2, 1, 3).reshape(30 * height, 40 * width) for each in (blocks, dense))
    assert_same(lazy @ le.lazify(v), dense @ v, inputs)
    assert (lazy @ le.lazify(v)).explain().flops < 30 * 40 * (4 * 20 + 8 * height * width)


def test_a_flattened_matrix_of_blocks_is_streamed_in_the_right_order():
    x, y = torch.randn(30, 20), torch.randn(40, 20)
    lazy = le.ein(lambda i, j: (x[i] - y[j]).square().sum().sqrt() * torch.arange(3)).flatten(1)
    expected = (torch.cdist(x, y)[..., None] * torch.arange(3)).flatten(1)
    for budget in ("8KB", "1MB"):
        assert_close(lazy.evaluate(out=torch.empty(30, 120), max_memory=budget), expected)


SHARES = [lambda s: s.log_softmax(1).exp(), lambda s: torch.exp(s - s.logsumexp(1, keepdim=True))]


@pytest.mark.parametrize("shares", SHARES)
def test_a_softmax_through_its_logarithm_takes_one_pass(backend, shares):
    x, y, v = inputs = leaves((40, 3), (50, 3), (50, 2))
    lazy = shares(le.ein(lambda i, j: -(x[i] - y[j]).square().sum())) @ le.lazify(v)
    assert_same(lazy, shares(-(x[:, None] - y).square().sum(-1)) @ v, inputs)
    assert passes(lazy, 40 * 50) == 1


@pytest.mark.parametrize("shares", SHARES)
def test_a_softmax_through_its_logarithm_keeps_its_special_values(backend, shares):
    scores, v = torch.randn(5, 40) * 100, torch.randn(40, 2)
    scores[0], scores[1, 3], scores[2, 3], scores[3, 3] = -math.inf, math.inf, math.nan, -math.inf
    assert_close(shares(le.lazify(scores)) @ v, shares(scores) @ v, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_exponentials_shifted_by_another_softmax_are_left_alone(backend):
    a, b, v = inputs = leaves((40, 50), (40, 50), (50, 2))
    lazy = torch.exp(le.lazify(a) - le.lazify(b).logsumexp(1, keepdim=True)) @ le.lazify(v)
    assert_same(lazy, torch.exp(a - b.logsumexp(1, keepdim=True)) @ v, inputs)


def exponentials_in(lazy):
    return sum(step.code().count("exp(") for step in lazy.explain(backend="tiled").steps)


def test_a_product_of_decaying_exponentials_is_one(backend):
    x, y = inputs = leaves((40, 3), (50, 3))
    by_feature = le.ein(lambda i, j: torch.exp(-0.5 * (x[i] - y[j]) ** 2).prod()).sum(1)
    assert_same(by_feature, dense_gaussian(x, y).sum(1), inputs)
    assert "prod" not in by_feature.explain(backend="tiled").steps[-1].code()
    of_two = le.ein(lambda i, j: torch.exp(-(x[i, 0] - y[j, 0]).abs()) * torch.exp(-((x[i, 1] - y[j, 1]) ** 2))).sum(1)
    assert_same(of_two, torch.exp(-(x[:, :1] - y[:, 0]).abs() - (x[:, 1:2] - y[:, 1]) ** 2).sum(1), inputs)
    assert exponentials_in(of_two) == 1


def test_exponentials_that_may_overflow_stay_apart(backend):
    a, b = torch.tensor([100.0, 1.0]), torch.tensor([0.0, 1.0, 2.0])
    lazy = le.ein(lambda i, j: torch.exp(a[i] + b[j]) * torch.exp(-(a[i] + b[j]).abs()))
    assert_close(lazy.evaluate(), torch.exp(a[:, None] + b) * torch.exp(-(a[:, None] + b).abs()), equal_nan=True)


@pytest.mark.parametrize("op", [torch.eq, torch.ne, torch.logical_and, torch.bitwise_or, torch.bitwise_xor, torch.mul])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_count_between_boolean_vectors_is_a_product(backend, op, dtype):
    a, b = torch.rand(40, 70) < 0.3, torch.rand(50, 70) < 0.6
    lazy = le.ein(lambda i, j: op(a[i], b[j]).to(dtype).sum()).amin(1)
    assert_close(lazy.evaluate(), op(a[:, None], b).to(dtype).sum(-1).amin(1), rtol=0, atol=0)
    assert lazy.explain().flops < 40 * 50 * 70 * 2.3

"""A matrix product only names the candidates for the nearest rows: results have the bits of the direct form."""

import math

import pytest
import torch

import lazyein as le
from tests.support.checks import cases

FILTER = "names candidates"
N, M, D = 40, 400, 70


def normal():
    return 100 + torch.randn(N, D), 100 + torch.randn(M, D)


def some_crowded():
    """Three lanes have more rows at nearly one distance than they take candidates."""
    x, y = torch.randn(N, D), torch.randn(M, D)
    y[100:120] = x[0] + 1e-4 * torch.randn(20, D)
    y[200:220], y[300:320] = x[1], x[2] + 0.01
    return x, y


def lattice():
    return torch.randint(2, (N, D)).float(), torch.randint(2, (M, D)).float()


@pytest.mark.parametrize("backend", ["llvm", "tiled"])
@cases("points", {each.__name__: each for each in (normal, some_crowded, lattice)})
def test_the_direct_form_decides(products, backend, points):
    (x, y), scales = points(), torch.ones(D) if points is lattice else torch.rand(D) + 0.5
    lengths = le.ein(lambda i, j: ((x[i] - y[j]) / scales).norm())
    whole = lengths.evaluate(backend="dense")
    with le.options(backend=backend):
        values, rows = lengths.topk(5, largest=False)
        nearest, least = le.evaluate(lengths.argmin(1), lengths.amin(1))
    assert torch.equal(values, whole.topk(5, largest=False).values) and torch.equal(whole.gather(1, rows), values)
    assert torch.equal(nearest, whole.argmin(1)) and torch.equal(least, whole.amin(1))
    assert products.count(FILTER) == 2 and not products.refusals


def test_a_falling_function_of_the_distance_over_a_batch(products):
    x, y = torch.randn(2, N, D, dtype=torch.float64), torch.randn(2, M, D, dtype=torch.float64)
    found = le.ein(lambda b, j, i: 1 / (1 + ((x[b, i] - y[b, j]) ** 2).sum())).topk(70, dim=1)
    assert torch.equal(found.indices, torch.cdist(y, x).topk(70, dim=1, largest=False).indices)
    assert products.count(FILTER) and not products.refusals


@pytest.mark.parametrize("value", [math.nan, math.inf, 1.5e19])
def test_special_points_give_what_the_direct_form_gives(products, value):
    x, y = torch.randn(N, D), torch.randn(M, D)
    x[5, 3] = y[77, 3] = value
    squares = le.ein(lambda i, j: ((x[i] - y[j]) ** 2).sum())
    assert torch.equal(squares.argmin(1).evaluate(), squares.evaluate(backend="dense").argmin(1))
    assert products.refusals


def test_a_score_that_prefers_far_rows_is_not_misled(products):
    x, y = torch.randn(N, D), torch.randn(M, D)
    scores = le.ein(lambda i, j: (((x[i] - y[j]) ** 2).sum() - 2 * D).abs())
    assert torch.equal(scores.argmin(1).evaluate(), scores.evaluate(backend="dense").argmin(1))

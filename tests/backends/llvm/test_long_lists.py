"""The top k for a large k."""

import math

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches_with_gradients, cases, randn
from tests.support.memory import with_peak_bytes

K = 100


def special(rows):
    scores = torch.randn(rows)
    for value in (math.nan, math.inf, -math.inf):
        scores[torch.rand(rows) < 0.3] = value
    return scores


SCORES = {
    "random": torch.randn,
    "rising": lambda rows: torch.arange(rows).float(),
    "few values": lambda rows: torch.randint(1, 4, (rows,)).float(),
    "all NaN": lambda rows: torch.full((rows,), math.nan),
    "special": special,
    "float64": lambda rows: 1 + 1e-13 * randn(rows),
    "ends of int64": lambda rows: torch.tensor([-(2**63), 0, 2**63 - 1])[torch.randint(3, (rows,))],
}


@pytest.mark.parametrize("largest", [True, False])
@cases("draw", SCORES)
def test_lists_are_those_of_a_stable_sort(draw, largest):
    for rows in (K, 2 * K + 1, 3000, 19_210):  # The last is cut into chunks.
        scores = torch.stack([draw(rows) for _ in range(19)])
        with le.options(backend="llvm"):
            values, places = le.lazify(scores).topk(K, largest=largest)
        wanted = scores.sort(descending=largest, stable=True)
        assert torch.equal(places, wanted.indices[:, :K])
        torch.testing.assert_close(values, wanted.values[:, :K], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["llvm", "tiled", "dense"])
def test_values_and_gradients_along_the_first_axis(backend):
    x, y = randn(500, 3, requires_grad=True), randn(30, 3, requires_grad=True)
    lengths, wanted = le.ein(lambda i, j: (x[i] - y[j]).norm()), (x[:, None] - y).norm(dim=-1).topk(K, 0, False)
    with le.options(backend=backend):
        assert_matches_with_gradients(lengths.topk(K, 0, False).values, wanted.values, [x, y])
        with torch.no_grad():
            torch.testing.assert_close(lengths.topk(K, 0, False), wanted)


def test_a_search_skips_with_long_lists(caplog):
    x = torch.rand(12_001, 2)
    squares = le.ein(lambda i, j: ((x[i] - x[j]) ** 2).sum())
    with caplog.at_level("INFO", "lazyein"):
        values, places = squares.topk(K, largest=False)
    assert "by a new tree" in caplog.text
    some = squares[::97].evaluate(backend="dense")
    assert torch.equal(values[::97], some.topk(K, largest=False).values)
    assert torch.equal(some.gather(1, places[::97]), values[::97])


def test_long_lists_keep_the_budget():
    x, y, budget = torch.randn(50, 3), torch.randn(5000, 3), 2_500_000
    squares = le.ein(lambda i, j: ((x[i] - y[j]) ** 2).sum())
    with le.options(max_memory=budget, backend="llvm"):
        (values, _), peak = with_peak_bytes(lambda: squares.topk(2000, largest=False))
    assert peak <= budget
    assert torch.equal(values, squares.evaluate().topk(2000, largest=False).values)


@pytest.mark.parametrize("backend", ["llvm", "tiled", "dense"])
def test_gradients_of_the_best_products(backend):
    x, y = randn(2, 9, 33, requires_grad=True), randn(2, 33, 150, requires_grad=True)
    with le.options(backend=backend):
        assert_matches_with_gradients((le.lazify(x) @ le.lazify(y)).topk(K).values, (x @ y).topk(K).values, [x, y])

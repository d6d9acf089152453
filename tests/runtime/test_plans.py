"""`explain` describes an evaluation and computes nothing."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, randn, strategies
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import RunningSum


def row_sums(n):
    x = torch.zeros(n, 3)
    return gaussian(x, x).sum(1)


def test_plan_of_a_huge_reduction_is_fused_and_small():
    n = 1_000_000
    plan = row_sums(n).explain()
    assert "fused" in strategies(plan)
    assert 4 * n <= plan.peak_bytes < 200 * n
    assert n**2 <= plan.flops < 200 * n**2


def test_small_problem_goes_dense():
    assert strategies(row_sums(8).explain()) == {"dense"}


@pytest.mark.parametrize(("name", "strategy"), [("llvm", "fused"), ("tiled", "tiled"), ("dense", "dense")])
def test_named_backend_decides_the_strategy(name, strategy):
    found = strategies(row_sums(50).explain(backend=name))
    assert strategy in found
    assert found <= {strategy, "dense"}


def test_product_of_stored_factors_is_structured():
    a = le.lazify(torch.zeros(2_000, 50))
    assert "structured" in strategies((a @ a.mT).explain())


def test_dense_plan_counts_the_whole_matrix():
    assert row_sums(1_000).explain(backend="dense").peak_bytes >= 4 * 1_000**2


def test_printed_plan_shows_the_tree_and_each_choice():
    plan = row_sums(12_345).explain()
    text = str(plan)
    assert "12345" in text.replace(",", "").replace("_", "")
    assert "sum" in text.lower()
    assert all(step.strategy in text for step in plan.steps)


def test_explain_runs_no_product():
    class Forbidden(RunningSum):
        def _matmul(self, rhs):
            assert rhs.is_meta or rhs.numel() == 0, "explain computed a product"
            return super()._matmul(rhs)

    assert (Forbidden(randn(50)) @ le.lazify(randn(50, 2))).explain().steps


def test_plan_is_repeatable():
    first, second = row_sums(5_000).explain(), row_sums(5_000).explain()
    assert (first.flops, first.peak_bytes, str(first)) == (second.flops, second.peak_bytes, str(second))


def test_shared_subexpression_is_paid_for_once():
    x = torch.zeros(5_000, 16)
    kernel = gaussian(x, x)
    once, thrice = kernel.sum(1), (kernel * kernel + kernel).sum(1)
    assert thrice.explain(backend="llvm").flops < 1.5 * once.explain(backend="llvm").flops


def test_evaluate_takes_several_tensors(backend):
    x, y = randn(9, 2), randn(7, 2)
    lazy, dense = gaussian(x, y), dense_gaussian(x, y)
    rows, best, columns, again, other = le.evaluate(lazy.sum(1), lazy.argmax(1), lazy.sum(0), lazy.sum(1), le.eye(2))
    assert all(type(result) is torch.Tensor for result in (rows, best, columns, again, other))
    assert_matches(rows, dense.sum(1))
    assert_matches(best, dense.argmax(1))
    assert_matches(columns, dense.sum(0))
    assert_matches(again, dense.sum(1))
    assert_matches(other, torch.eye(2))

"""`max_memory` bounds an evaluation, and neither pass holds anything of the full size."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, dense, randn
from tests.support.kernels import dense_gaussian, gaussian

N, M = 600, 700
MATRIX_BYTES = 8 * N * M

WORK = {
    "product": lambda t, v: t @ v,
    "sum": lambda t, v: t.sum(0),
    "logsumexp": lambda t, v: t.logsumexp(1),
    "amin": lambda t, v: t.amin(1),
    "topk": lambda t, v: t.topk(3).values,
    "attention": lambda t, v: t.softmax(-1) @ v,
    "sum of a function of sums": lambda t, v: (t / t.sum(0, keepdim=True)).sum(1),
}


@pytest.fixture
def inputs():
    return [randn(size, 2, requires_grad=True) for size in (N, M, M)]


def largest_allocation(work):
    """The most bytes that any one torch operator allocates during `work()`."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    return max(event.self_cpu_memory_usage for event in recording.events())


@pytest.mark.parametrize("budget", [200_000, 1_000_000])
def test_plan_stays_within_the_budget(inputs, budget, streaming_backend):
    x, y, _ = inputs
    assert 8 * N <= gaussian(x, y).logsumexp(1).explain(max_memory=budget).peak_bytes <= budget


@cases("work", WORK)
def test_tight_budget_changes_neither_value_nor_gradient(inputs, work, streaming_backend):
    x, y, v = inputs
    with le.options(max_memory="400KB"):
        result = dense(work(gaussian(x, y), v))
    assert_matches_with_gradients(result, work(dense_gaussian(x, y), v), inputs)


@cases("work", WORK)
def test_nothing_of_the_full_size_is_saved_for_backward(inputs, work, streaming_backend):
    x, y, v = inputs
    saved = []

    def record(tensor):
        saved.append(tensor.untyped_storage().nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        result = dense(work(gaussian(x, y), v))
    assert result.requires_grad
    assert sum(saved) < MATRIX_BYTES / 10


def test_backward_remembers_the_budget_of_its_forward(inputs, streaming_backend):
    x, y, v = inputs
    with le.options(max_memory=400_000):
        total = (gaussian(x, y) @ v).sum()
    assert largest_allocation(total.backward) <= 400_000


def test_backward_ignores_the_options_around_it(inputs, streaming_backend):
    x, y, v = inputs
    total = (gaussian(x, y) @ v).sum()
    with le.options(max_memory=10):
        total.backward()
    assert_matches(v.grad, dense_gaussian(x, y).sum(0)[:, None].expand(M, 2))


def test_function_of_a_product_allocates_no_hidden_block(inputs):
    x, y, _ = inputs
    lazy = (le.lazify(x) @ le.lazify(y).mT).tanh().sum(1)
    assert largest_allocation(lambda: lazy.evaluate(max_memory=400_000)) <= 400_000


def test_diagonal_of_a_quadratic_form_allocates_no_square_block():
    test, train, weights = randn(50_000, 2), randn(8, 2), randn(8, 8)
    cross, dense_cross = gaussian(test, train), dense_gaussian(test, train)
    variance = (gaussian(test, test) - cross @ le.lazify(weights) @ cross.mT).diagonal()
    assert_matches(variance.evaluate(max_memory="64MB"), 1 - (dense_cross @ weights * dense_cross).sum(1))


def test_result_too_large_for_the_default_budget_is_refused_with_its_size():
    x = torch.zeros(2_000_000, 1)
    with pytest.raises(le.MemoryBudgetError, match=r"16(\.0+)? ?TB|14\.[56]\d* ?TiB|16[,_]?000|14[,_]?901"):
        gaussian(x, x).evaluate()


def test_result_counts_towards_the_budget(inputs, backend):
    x, y, _ = inputs
    with pytest.raises(le.MemoryBudgetError, match="max_memory"):
        gaussian(x, y).evaluate(max_memory=MATRIX_BYTES - 1)


def test_inputs_do_not_count_towards_the_budget(streaming_backend):
    matrix = randn(N, M)
    assert_matches(le.lazify(matrix).exp().sum(1).evaluate(max_memory="200KB"), matrix.exp().sum(1))


def test_dense_backend_refuses_what_only_streaming_fits(inputs):
    x, y, _ = inputs
    lazy = gaussian(x, y).sum(1)
    with pytest.raises(le.MemoryBudgetError):
        lazy.evaluate(backend="dense", max_memory="200KB")
    assert_matches(lazy.evaluate(max_memory="200KB"), dense_gaussian(x, y).sum(1))

"""Conditions on indices keep the dense values and gradients, and skip the work that they exclude."""

import pytest
import torch
from torch import inf

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, grid, randn
from tests.support.kernels import dense_gaussian, gaussian

# A condition, and the most that it may cost as a share of the unmasked work on a large square.
SKIPPING = {
    "causal": (lambda i, j: i >= j, 0.8),
    "strictly upper": (lambda i, j: j > i, 0.8),
    "band": (lambda i, j: (i - j).abs() <= 9, 0.2),
    "causal window": (lambda i, j: (j <= i) & (i - j < 40), 0.2),
    "blocks": (lambda i, j: i // 50 == j // 50, 0.2),
}

CONDITIONS = {name: condition for name, (condition, _) in SKIPPING.items()} | {
    "slanted": lambda i, j: 3 * i + 1 >= 2 * j,
    "against the diagonal": lambda i, j: i + j < 150,
    "outside a band": lambda i, j: ~(abs(i - j) < 70),
    "window or prefix": lambda i, j: (abs(i - j) < 5) | (j < 3),
    "one shifted diagonal": lambda i, j: i + 100 == j,
    "stripes": lambda i, j: (i - j) % 7 == 0,
    "nothing": lambda i, j: i > j + 1000,
}


def score(x, y, i, j):
    return torch.sin(x[i] * y[j])


@cases("condition", CONDITIONS)
def test_masked_product_has_the_dense_value_and_gradients(condition, small_budget):
    def f(i, j):
        return torch.where(condition(i, j), score(x, y, i, j), 0)

    for n, m in [(131, 203), (203, 65)]:
        x, y, v = inputs = [randn(size, requires_grad=True) for size in (n, m, m)]
        assert_matches_with_gradients(le.ein(f) @ v, f(*grid(n, m)) @ v, inputs)


@cases("condition", {name: CONDITIONS[name] for name in ("causal", "band", "causal window", "blocks")})
def test_masked_attention_with_a_learned_bias(condition, streaming_backend):
    n = 203
    q, k, v, bias = inputs = [randn(*shape, requires_grad=True) for shape in [(2, n, 4)] * 3 + [(2 * n - 1,)]]
    lazy = le.ein(lambda h, i, j: torch.where(condition(i, j), torch.dot(q[h, i], k[h, j]) + bias[i - j], -inf))
    i, j = grid(n, n)
    expected = torch.where(condition(i, j), q @ k.mT + bias[i - j], -inf)
    assert_matches_with_gradients(lazy.softmax(-1) @ v, expected.softmax(-1) @ v, inputs)


@pytest.mark.parametrize("fill", [0.0, -inf, 0.5])
@cases(
    "reduce",
    {
        "sum": lambda t: t.sum(1),
        "mean": lambda t: t.mean(0),
        "amax": lambda t: t.amax(1),
        "argmin": lambda t: t.argmin(1),
        "logsumexp": lambda t: t.logsumexp(1),
        "topk": lambda t: t.topk(3).values,
    },
)
def test_excluded_entries_still_count_with_their_fill_value(reduce, fill, small_budget):
    # The last rows lie wholly outside the band.
    x, y = randn(203), randn(131)

    def f(i, j):
        return torch.where(abs(i - j) < 9, score(x, y, i, j), fill)

    assert_matches(reduce(le.ein(f)), reduce(f(*grid(203, 131))))


@cases("cut", {"tril": lambda t: t.tril(), "triu": lambda t: t.triu(70), "band": lambda t: t.tril(3).triu(-20)})
def test_triangles_have_the_dense_value_and_gradients(cut, streaming_backend):
    x, y, v = inputs = [randn(size, 2, requires_grad=True) for size in (131, 203, 203)]
    assert_matches_with_gradients(cut(gaussian(x, y)) @ v, cut(dense_gaussian(x, y)) @ v, inputs)


@cases("select", {"block": lambda t: t[70:, 3::2], "transpose": lambda t: t.T, "rows": lambda t: t[[130, 0, 64]]})
def test_mask_follows_its_entries_through_a_selection(select, streaming_backend):
    x = randn(131, 2)
    assert_matches(select(gaussian(x, x).tril()).sum(1), select(dense_gaussian(x, x).tril()).sum(1))


def flops(lazy):
    return lazy.explain(backend="llvm").flops


@cases("case", SKIPPING)
@pytest.mark.no_kernel
def test_mask_lowers_the_planned_work(case):
    condition, share = case
    kernel = gaussian(torch.zeros(20_000, 8), torch.zeros(20_000, 8))
    zeroed = le.ein(lambda i, j: torch.where(condition(i, j), kernel[i, j], 0))
    excluded = le.ein(lambda i, j: torch.where(condition(i, j), kernel[i, j], -inf))
    assert flops(zeroed.sum(1)) < share * flops(kernel.sum(1))
    assert flops(excluded.logsumexp(1)) < share * flops(kernel.logsumexp(1))


@pytest.mark.no_kernel
def test_triangles_lower_the_planned_work():
    kernel = gaussian(torch.zeros(20_000, 8), torch.zeros(20_000, 8))
    assert flops(kernel.tril().sum(1)) < 0.8 * flops(kernel.sum(1))
    assert flops(kernel.triu(-30).tril(30).sum(0)) < 0.2 * flops(kernel.sum(0))


def test_discarded_read_may_be_past_the_end(backend):
    n = 65
    x = randn(n, requires_grad=True)
    lazy = le.ein(lambda i: x[i] + torch.where(i + 1 < n, x[i + 1], 0))
    assert_matches_with_gradients(lazy, x + torch.nn.functional.pad(x[1:], (0, 1)), [x])


def test_discarded_reads_may_be_far_out_on_both_sides(backend):
    x, bias = randn(203, requires_grad=True), randn(5, requires_grad=True)
    lazy = le.ein(lambda i, j: torch.where((j <= i) & (i - j < 5), x[i] * x[j] * bias[i - j], 0))
    i, j = grid(203, 203)
    expected = torch.where((j <= i) & (i - j < 5), x[i] * x[j] * bias[(i - j).clamp(0, 4)], 0)
    assert_matches_with_gradients(lazy.sum(1), expected.sum(1), [x, bias])


def test_discarded_read_may_be_in_the_second_branch(backend):
    x = randn(7)
    assert_matches(le.ein(lambda i: torch.where(i >= 7, 0, x[i]), shape=(9,)), torch.nn.functional.pad(x, (0, 2)))


def test_gather_discarded_by_its_own_value_may_be_out_of_range(backend):
    x, neighbours = randn(4), torch.tensor([[1, 10**9], [3, 0], [10**9, 10**9]])
    lazy = le.ein(lambda i, j: torch.where(neighbours[i, j] < 4, x[neighbours[i, j]], 0))
    assert_matches(lazy.sum(1), torch.stack([x[1], x[3] + x[0], 0 * x[0]]))


@pytest.mark.no_kernel
def test_read_that_a_guard_lets_through_must_be_in_range(backend):
    x = randn(7)
    with pytest.raises(IndexError):
        le.ein(lambda i, j: x[i] * x[j] + torch.where(i + j <= 7, x[i + j], 0)).sum(1).evaluate()


@pytest.mark.no_kernel
def test_read_that_is_also_used_unguarded_must_be_in_range(backend):
    x = randn(7)

    def f(i):
        following = x[i + 1]
        return x[i] + torch.where(i + 1 < 7, following, 0) + following

    with pytest.raises(IndexError):
        le.ein(f).evaluate()

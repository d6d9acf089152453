"""Products take the route that their structure allows, however they were written, and within the budget."""

import pickle

import pytest
import torch

import lazyein as le
from lazyein.lazy import base, toeplitz
from lazyein.runtime.planner import make_plan
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn, strategies
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import RunningSum, dense_toeplitz

SIDE = 300
N = SIDE * SIDE

LARGE = {
    "toeplitz": lambda: le.toeplitz(randn(N), randn(N)),
    "kronecker": lambda: torch.kron(le.lazify(randn(SIDE, SIDE)), le.toeplitz(randn(SIDE))),
    "blocks": lambda: torch.block_diag(le.toeplitz(randn(N - 5)), le.lazify(randn(5, 5))),
    "sparse": lambda: le.lazify(
        torch.sparse_coo_tensor(torch.randint(N, (2, N)), randn(N), (N, N), check_invariants=True)
    ),
    "permutation": lambda: le.eye(N, dtype=torch.float64)[torch.randperm(N)],
    "one of a batch": lambda: (LARGE["sparse"]() + le.toeplitz(randn(2, N)))[None][0, 1],
    "sum": lambda: 2 * le.toeplitz(randn(N)) + 0.1 * le.eye(N) + 1,
    "chain": lambda: le.diag(randn(N)) @ le.toeplitz(randn(N)).tril() * randn(N),
    "gather": lambda: le.toeplitz(randn(N))[torch.randint(N, (N, 1)), torch.randint(N, (N,))],
}


@cases("build", LARGE)
def test_lazy_product_takes_the_structured_route(build):
    matrix, v = build(), randn(N, 2)
    product, rows = matrix @ le.lazify(v), [0, 77, -1]
    assert "structured" in strategies(product.explain())
    assert product.explain().flops < 1000 * N
    assert_matches(product.evaluate()[rows], matrix[rows].evaluate() @ v, 1e-8)
    assert_matches(product, matrix @ v)
    assert_matches(le.lazify(v).mT @ matrix, v.mT @ matrix)


def test_sum_einsum_and_index_function_take_it_too():
    matrix, v = LARGE["toeplitz"](), randn(N)
    for lazy in (torch.einsum("ij,j->i", matrix, v), le.ein(lambda i: le.sum(lambda k: v[k] * matrix[i, k]))):
        assert lazy.explain().flops < 1000 * N
        assert_matches(lazy, matrix @ v)
    assert_matches(matrix.sum(0), torch.ones_like(v) @ matrix)
    assert_matches(RunningSum(v).sum(1), v.cumsum(0))


def test_sum_of_a_half_type_is_not_rounded_on_the_way():
    matrix = le.toeplitz(torch.full((1000,), 100, dtype=torch.float16))
    assert_matches(matrix.mean(1), torch.full((1000,), 100, dtype=torch.float16))
    assert_matches(matrix.sum(1, dtype=torch.float32), torch.full((1000,), 1e5))


def test_few_entries_of_a_product_do_not_pay_for_all(monkeypatch):
    monkeypatch.setattr(toeplitz, "by_fft", None)
    a, b = LARGE["toeplitz"](), LARGE["toeplitz"]()
    assert_matches((a @ b + 1)[[3, 4], [5, 6]], (a[3:5].evaluate() * b[:, 5:7].mT.evaluate()).sum(1) + 1)


def test_trees_that_differ_only_in_their_tensors_share_a_plan():
    def run():
        return ((2 * le.toeplitz(randn(50)) + le.diag(randn(50))) @ le.lazify(randn(50, 1))).evaluate()

    run()
    misses = make_plan.cache_info().misses
    run()
    assert make_plan.cache_info().misses == misses


def test_narrow_band_needs_no_fft(monkeypatch):
    monkeypatch.setattr(toeplitz, "by_fft", None)
    v, column = randn(N), torch.zeros(N, dtype=torch.float64)
    column[:2] = torch.tensor([2, -1])
    expected = -v.diff(2, prepend=v.new_zeros(1), append=v.new_zeros(1))
    assert_matches(le.toeplitz(column) @ v, expected)
    w = column[:2].clone().requires_grad_()
    lazy = le.ein(lambda i, j: w[0] * (i == j) + w[1] * ((i - j).abs() == 1), shape=(N, N))
    assert_matches(lazy @ v, expected)
    assert_matches(lazy[5:, 3:] @ v[3:], expected[5:])


def test_zeros_of_a_toeplitz_matrix_have_gradients():
    column, v = torch.zeros(40, dtype=torch.float64, requires_grad=True), randn(40)
    assert_matches_with_gradients(le.toeplitz(column) @ v, dense_toeplitz(column, column) @ v, [column])


def test_plain_terms_multiply_as_one_formula(monkeypatch):
    programs, run = [], base.run
    monkeypatch.setattr(base, "run", lambda program, *args: programs.append(program) or run(program, *args))
    x, v = randn(300, 2), randn(300)
    kernel, dense = gaussian(x, x), dense_gaussian(x, x)
    lazy = 2 * (kernel + 0.1 * le.eye(300, dtype=torch.float64)) - kernel.sqrt()
    assert_matches(lazy @ v, 2 * (dense @ v + 0.1 * v) - dense.sqrt() @ v)
    assert len(programs) == 1


@pytest.mark.parametrize("budget", ["600kB", "60kB"])
def test_route_takes_fewer_columns_or_gives_way_to_fit_the_budget(budget, monkeypatch):
    widths, by_fft = [], toeplitz.by_fft
    monkeypatch.setattr(toeplitz, "by_fft", lambda *args: widths.append(args[2].shape[-1]) or by_fft(*args))
    c, v = randn(500, requires_grad=True), randn(500, 10)
    with le.options(max_memory=budget):
        result = le.toeplitz(c) @ v
    assert_matches(result, dense_toeplitz(c, c) @ v)
    assert max(widths, default=0) < 10
    assert bool(widths) == (budget == "600kB")


def test_chain_is_multiplied_in_the_cheapest_order():
    u, w = le.lazify(randn(N, 2)), le.lazify(randn(N, 2))
    assert (u.mT @ (u @ w.mT) @ w).explain().flops < 100 * N
    assert torch.einsum("ia,ib,jb,jc->", u, u, w, w).explain().flops < 100 * N


def test_chain_under_a_sum_over_an_index_that_it_does_not_read():
    w, x = randn(3), randn(5, 3)
    lazy = le.ein(lambda i, j: le.sum(lambda k: w[k] * x[i, k] ** 3), shape=(5, 67))
    assert_matches(lazy.mean(1), x**3 @ w)


def test_long_sum_built_in_a_loop():
    parts, v = randn(5_000, 4), randn(4)
    total = sum((le.diag(part) for part in parts[1:]), le.diag(parts[0]))
    assert len(total.terms) == 5_000
    assert_matches(total @ v, parts.sum(0) * v, 1e-9)


def test_long_sum_of_formulas_evaluates_and_multiplies():
    x, v = randn(4, 2), randn(4)
    kernel = gaussian(x, x)
    total = sum((kernel.sin() for _ in range(1_499)), kernel.sin())
    assert_matches(total, 1_500 * dense_gaussian(x, x).sin(), 1e-9)
    assert_matches(total @ v, 1_500 * dense_gaussian(x, x).sin() @ v, 1e-9)


def test_long_chain_built_in_a_loop():
    order, v = torch.randperm(40), randn(40)
    step = chain = le.eye(40, dtype=torch.float64)[order]
    expected = v[order]
    for _ in range(2_000):
        chain, expected = chain @ step, expected[order]
    assert_matches(chain @ v, expected)
    assert_matches(expected @ pickle.loads(pickle.dumps(chain)), v)


REUSES = {
    "doubling": lambda a: a + a,
    "averaging": lambda a: 0.5 * a + a / 4,
    "symmetrising": lambda a: (a + a.mT) / 2,
    "squaring": lambda a: a @ a,
    "Newton": lambda a: 2 * a - a @ a,
    "elementwise": lambda a: a * a,
    "joining": lambda a: torch.cat([a[:1], a[1:]]),
}


@cases("step", REUSES)
def test_node_reused_at_every_level_does_not_blow_up(step):
    column, v = torch.tensor([0.5, 0.1, 0.2], dtype=torch.float64), randn(3)
    lazy, dense = le.toeplitz(column), dense_toeplitz(column, column)
    for _ in range(50):
        lazy, dense = step(lazy), step(dense)
    assert_matches(lazy @ v, dense @ v, 1e-8)
    assert_matches(lazy.mT[1:], dense.mT[1:], 1e-8)

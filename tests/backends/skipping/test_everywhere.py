"""Skipping beside the rest of lazyein: plans and logs, the budget, solvers, `le.jit` and torch's transforms."""

import logging
import re

import pytest
import torch

import lazyein as le
from lazyein.export import export
from tests.support.memory import with_peak_bytes
from tests.support.skipping import forced, watching


def bump(r):
    return (1 - 20 * r).relu() ** 4 * (1 + 80 * r)


def compact(x):
    return le.ein(lambda i, j: bump((x[i] - x[j]).norm()))


def dense_compact(x):
    return bump((x[..., None, :] - x[..., None, :, :]).norm(dim=-1))


def points(*shape):
    return torch.rand(*shape, 2, dtype=torch.float64)


def test_a_large_step_skips_unasked_and_says_so(caplog):
    x, v = 20 * points(200_000), torch.randn(200_000, dtype=torch.float64)
    assert "may skip terms below rounding" in str((compact(x) @ le.lazify(v)).explain())
    with caplog.at_level(logging.INFO, "lazyein"):
        result = compact(x) @ v
    assert re.search(r"of 200000 × 200000 pairs, skipped 99\.[89]", caplog.text)  # wider vectors skip slightly fewer
    torch.testing.assert_close(result[::9999], bump((x[::9999, None] - x).norm(dim=-1)) @ v)


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo().min])
def test_shuffled_documents_skip_unasked(fill):
    doc, (q, k, v) = torch.randint(500, (20_000,)), torch.randn(3, 20_000, 8)
    with watching() as seen:
        result = le.ein(lambda i, j: (q[i] @ k[j]).masked_fill(doc[i] != doc[j], fill)).softmax(-1) @ v
    torch.testing.assert_close(result[:99], (q[:99] @ k.T).masked_fill(doc[:99, None] != doc, fill).softmax(-1) @ v)
    assert min(seen.skipped) > 0.98


def test_points_that_are_all_near_build_no_tree():
    x = points(12_000) / 100
    with watching() as seen:
        compact(x).sum(1).evaluate()
    assert seen.messages == ["of 12000 × 12000 pairs, skipped nothing, since a sample needs 100% of its pairs"]


@pytest.mark.parametrize(
    ("size", "entry", "reason"),
    [
        ((10**5, 2), lambda a, b: torch.dot(a, b) ** 2, "no condition on data, and its terms do not decay"),
        ((10**5, 2), lambda a, b: ((a - b).sum().tan() > 9) * a[0], "no interval bounds tan"),
        ((10**5, 100), lambda a, b: ((a - b).norm() < 1) * a[0], "more than 32 dimensions"),
        ((2000, 2), lambda a, b: ((a - b).norm() < 1) * a[0], "too small for a tree to pay"),
    ],
)
@pytest.mark.no_kernel
def test_a_plan_says_why_nothing_is_skipped(size, entry, reason):
    x = torch.empty(size)
    assert reason in str(le.ein(lambda i, j: entry(x[i], x[j])).sum(1).explain(backend="llvm"))


@pytest.mark.parametrize(("budget", "skips"), [(150_000, False), (3_000_000, True)])
def test_within_the_budget(streaming_backend, budget, skips):
    x = points(1500)
    with forced() as seen, le.options(max_memory=budget):
        result, peak = with_peak_bytes(compact(x).sum(1).evaluate)
    torch.testing.assert_close(result, dense_compact(x).sum(1))
    assert peak <= budget
    assert bool(seen.skipped) == skips


def test_a_solver_builds_one_tree():
    x, b = points(1500), torch.randn(1500, dtype=torch.float64)
    with forced() as seen, le.options(backend="llvm", max_memory="4MB"):
        result = le.linalg.solve(compact(x) + le.eye(1500, dtype=torch.float64), b, assume="pos", tol=1e-10)
    torch.testing.assert_close(result, torch.linalg.solve(dense_compact(x) + torch.eye(1500), b))
    assert len(seen.skipped) > 5
    assert seen.trees == 1


def test_points_that_move_unseen_get_a_new_tree():
    x = points(1500)
    with forced() as seen, le.options(backend="llvm"):
        for _ in range(2):
            x.numpy()[:] = points(1500).numpy()
            torch.testing.assert_close(compact(x).sum(1).evaluate(), dense_compact(x).sum(1))
    assert seen.trees == 2


def test_under_jit():
    product = le.jit(lambda x, v: compact(x) @ v)
    with forced() as seen, le.options(backend="llvm"):
        for n in (1201, 1500):
            x, v = points(n), points(n)
            torch.testing.assert_close(product(x, v), dense_compact(x) @ v)
    assert len(seen.skipped) == 2
    assert min(seen.skipped) > 0.25


def test_under_vmap_of_grad():
    x = points(2, 700)
    with forced(), le.options(backend="llvm"):
        result = torch.vmap(torch.func.grad(lambda x: compact(x).sum().evaluate()))(x)
    torch.testing.assert_close(result, torch.func.grad(lambda x: dense_compact(x).sum())(x))


def test_an_export_visits_every_pair():
    x, v = points(700), points(700)
    with forced() as seen:
        program = export(lambda x, v: compact(x) @ v, (points(700), v))
    torch.testing.assert_close(program.module()(x, v), dense_compact(x) @ v)
    assert not seen.skipped

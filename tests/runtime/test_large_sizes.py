"""At millions of points, each path works in pieces, shows one bar, and says why it visits every pair."""

import itertools
import logging

import pytest
import torch

import lazyein as le
from lazyein import _progress
from lazyein.backends import sorting
from lazyein.linalg import vecchia
from lazyein.linalg.local import LocalQuadratics
from lazyein.operations import sparse
from tests.support import far_field, skipping
from tests.support.checks import randn
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.memory import with_peak_bytes


@pytest.fixture
def bars(monkeypatch):
    """Each bar's label, and where it was told to go."""
    seen = {}
    monkeypatch.setattr(_progress._Work, "reach", lambda work, fraction: seen.setdefault(work, []).append(fraction))
    return lambda label: [positions for work, positions in seen.items() if work.label == label]


@pytest.fixture
def _short_pieces(monkeypatch):
    monkeypatch.setattr(sorting, "PIECE", 100)
    monkeypatch.setattr(sorting, "SAMPLED", 4)


def steps_of(positions):
    """How often a bar moved on."""
    return len(set(itertools.accumulate(positions, max)))


def rough(x, y):
    return le.ein(lambda i, j: torch.exp(-3 * (x[i] - y[j]).norm()))


@pytest.mark.usefixtures("_short_pieces")
@pytest.mark.parametrize("shape", [(201,), (1000,), (3, 777)])
@pytest.mark.parametrize("distinct", [1, 3, 50, 10**6])
def test_sorting_in_pieces(shape, distinct):
    values = torch.randint(distinct, shape).double() - distinct // 2
    assert torch.equal(sorting.rising_order(values), values.argsort(stable=True))
    assert torch.equal(sorting.ranks(values), values.unique(return_inverse=True)[1])


@pytest.mark.usefixtures("_short_pieces")
@pytest.mark.parametrize("axis", range(3))
def test_gathering_in_pieces(axis, bars):
    tensor, places = randn(450, 2, 3).movedim(0, axis), torch.randperm(450)
    with _progress.showing("gathering", None):
        assert torch.equal(sorting.gathered(tensor, axis, places), tensor.index_select(axis, places))
    (positions,) = bars("gathering")
    assert len(positions) >= 5
    assert not any(positions)


@pytest.mark.usefixtures("_short_pieces")
def test_skipping_by_labels_in_pieces():
    x, (a, b) = randn(300, 2), torch.randint(3, (2, 300))
    K = le.ein(lambda i, j: torch.where((a[i] == a[j]) & (b[i] == b[j]), (x[i] - x[j]).norm(), 0))
    with skipping.forced() as seen:
        found = K.sum(1).evaluate(backend="tiled")
    torch.testing.assert_close(found, ((x[:, None] - x).norm(dim=-1) * (a[:, None] == a) * (b[:, None] == b)).sum(1))
    assert seen.skipped[0] > 0.5


@pytest.mark.parametrize("threads", [1, 3])
def test_entries_are_sorted_in_pieces(threads, bars, monkeypatch):
    monkeypatch.setattr(sparse, "KEYS_PER_PIECE", 100)
    keys = torch.randperm(1050)
    with _progress.showing("sorting", None):
        sparse._sort(keys.numpy(), threads)
    assert torch.equal(keys, torch.arange(1050))
    assert steps_of(bars("sorting")[0]) > 10
    x = randn(50)
    assert torch.equal(le.ein(lambda i, j: x[i] < x[j]).nonzero(), (x[:, None] < x).nonzero())


def test_tree_is_ordered_in_short_launches(bars, monkeypatch):
    ordering = pytest.importorskip("lazyein.backends.llvm.ordering")
    points = randn(2, 3, 20_011)
    whole = ordering.split(points, threads=2)
    monkeypatch.setattr(ordering, "MOVES_PER_LAUNCH", 1)
    with _progress.showing("ordering", None):
        assert torch.equal(ordering.split(points, threads=2), whole)
    assert len(bars("ordering")[0]) >= 15


def test_reads_that_miss_the_cache_shorten_a_launch(bars, monkeypatch):
    fused = pytest.importorskip("lazyein.backends.llvm.fused")
    monkeypatch.setattr(fused, "CACHED_BYTES", 1000)
    monkeypatch.setattr(fused, "SECONDS_PER_MISS", 10 * fused.SECONDS_PER_LAUNCH * torch.get_num_threads() / 200_003)
    x, places = randn(1000), torch.randint(1000, (200_003,))
    found = le.ein(lambda k: x[places[k]].exp()).evaluate(backend="llvm", progress=True)
    torch.testing.assert_close(found, x[places].exp())
    assert max(map(steps_of, bars("evaluating"))) >= 10


def test_sparse_product_moves_a_bar(bars):
    dense, v = randn(200, 200), randn(200)
    with le.options(max_memory="200KB"):
        torch.testing.assert_close(le.lazify(dense.to_sparse()).mT @ v, dense.mT @ v)
    assert steps_of(bars("multiplying")[0]) > 10


def test_neighbours_are_found_and_factorised_under_one_bar(bars, monkeypatch):
    monkeypatch.setattr(vecchia, "_beats_low_rank", lambda *_: True)
    monkeypatch.setattr("lazyein.linalg.neighbours.FIRST_ROWS", 1000)
    monkeypatch.setattr("lazyein.linalg.neighbours.BATCH_ENTRIES", 2**15)
    monkeypatch.setattr(vecchia, "BLOCK_COST", 100)
    x = torch.rand(2000, 2, dtype=torch.float64)
    factor = vecchia.neighbour_preconditioner(rough(x, x) + 0.01 * le.eye(2000, dtype=x.dtype), 10**6)
    (positions,) = bars("preconditioning")
    assert steps_of(positions) > 6
    assert positions[-1] == pytest.approx(1)
    assert not bars("evaluating")
    torch.testing.assert_close(factor.whiten(factor.root(x)), x)
    assert steps_of(bars("drawing probes")[0]) > 10


def test_neighbours_that_do_not_fit_are_logged(caplog):
    x = torch.rand(50_000, 2)
    with caplog.at_level(logging.INFO, "lazyein"):
        assert vecchia.neighbour_preconditioner(rough(x, x), 10**6) is None
    assert "neighbours needs 19.2 MB" in caplog.text


def test_variances_are_bounded_under_one_bar(bars):
    x, y = torch.rand(2, 100, 2, dtype=torch.float64)
    A, cross = rough(x, x) + 0.01 * le.eye(100, dtype=x.dtype), rough(y, x)
    with le.options(max_memory="1MB"):
        found = LocalQuadratics(A, cross).bounds(torch.arange(100), 100)
    torch.testing.assert_close(found, (cross.evaluate() @ A.evaluate().inverse() * cross.evaluate()).sum(1))
    (positions,) = bars("bounding variances")
    assert steps_of(positions) > 1
    assert positions[-1] == pytest.approx(1)


def test_long_step_logs_why_it_skips_nothing(caplog, monkeypatch):
    monkeypatch.setattr("lazyein.runtime.execution.LONG_SECONDS", 0)
    x = randn(400, 2) * 30
    with skipping.forced(), caplog.at_level(logging.INFO, "lazyein"):
        found = gaussian(x, x).sum(1).evaluate(backend="tiled", max_memory=100_000, progress=True)
    torch.testing.assert_close(found, dense_gaussian(x, x).sum(1))
    assert "skip nothing: a tree does not fit the budget, since it needs" in caplog.text


def test_design_moves_its_bar(bars):
    x = torch.rand(600, 2, dtype=torch.float64)
    with far_field.forced():
        rough(x, x).approximate(1e-2)._pairs()
    (positions,) = bars("approximating")
    assert steps_of(positions) > 3


@pytest.mark.parametrize("budget", [700_000, 2_500_000])
def test_approximation_that_does_not_fit_keeps_the_budget(budget, caplog):
    x, y, v = torch.rand(20_000, 3, dtype=torch.float64), torch.rand(20, 3, dtype=torch.float64), randn(20)
    with far_field.forced(), le.options(max_memory=budget, backend="tiled"), caplog.at_level(logging.INFO, "lazyein"):
        found, peak = with_peak_bytes(lambda: rough(x, y).approximate(1e-3) @ v)
    torch.testing.assert_close(found, (-3 * (x[:, None] - y).norm(dim=-1)).exp() @ v)
    assert peak <= budget
    assert "its tree and grids do not fit the budget" in caplog.text

"""Options are local to a thread and a `with` block, and are read at evaluation."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, strategies
from tests.support.kernels import dense_gaussian, gaussian

points = torch.linspace(0, 1, 100)[:, None]


def is_tiled():
    return "tiled" in strategies(gaussian(points[:5], points[:5]).sum(1).explain())


def test_options_nest_and_are_restored():
    with le.options(backend="tiled"):
        with le.options(backend="dense"):
            assert not is_tiled()
        with le.options(max_memory="1GB"):
            assert is_tiled()
        assert is_tiled()
    assert not is_tiled()


def test_options_are_restored_after_an_error():
    with pytest.raises(KeyError), le.options(backend="tiled"):
        raise KeyError
    assert not is_tiled()


def test_options_do_not_reach_other_threads():
    with le.options(backend="tiled"), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_tiled).result()


def test_options_are_read_at_evaluation_and_not_at_construction():
    with le.options(max_memory=100):
        lazy = gaussian(points, points)
    assert_matches(lazy, dense_gaussian(points, points))
    with le.options(max_memory=100), pytest.raises(le.MemoryBudgetError):
        lazy.evaluate()


def test_keyword_overrides_the_surrounding_options():
    with le.options(max_memory=100):
        assert_matches(gaussian(points, points).evaluate(max_memory="10MB"), dense_gaussian(points, points))


@pytest.mark.parametrize("budget", [10_000_000, "10MB", "10 MB", "0.5GB", "2 GiB", "10000KB", "10 MiB"])
def test_budget_is_bytes_or_text(budget):
    assert_matches(gaussian(points, points).evaluate(max_memory=budget), dense_gaussian(points, points))


@pytest.mark.parametrize("budget", [39_999, "39KB", "0.03 MiB"])
def test_budget_below_the_result_is_read_as_such(budget):
    with pytest.raises(le.MemoryBudgetError):
        gaussian(points, points).evaluate(max_memory=budget)


@pytest.mark.parametrize("budget", ["lots", "12 parsecs", "", -1])
def test_malformed_budget_is_refused(budget):
    with pytest.raises(ValueError, match="max_memory"), le.options(max_memory=budget):
        le.eye(2).evaluate()


def test_unknown_backend_is_refused_with_the_choices():
    with pytest.raises((ValueError, le.BackendError), match="tiled"), le.options(backend="fortran"):
        gaussian(points, points).evaluate()


def test_unknown_option_is_refused():
    with pytest.raises(TypeError, match="max_memroy"), le.options(max_memroy=1):
        le.eye(2).evaluate()
    with pytest.raises(TypeError, match="max_memroy"):
        le.eye(2).evaluate(max_memroy=1)


def test_each_plan_that_runs_is_logged_at_debug(caplog):
    x = torch.randn(5)
    A = le.ein(lambda i, j: torch.sin(x[i] - x[j]))
    with caplog.at_level("INFO", "lazyein"):
        A.evaluate()
    assert not caplog.records
    with caplog.at_level("DEBUG", "lazyein"):
        A.evaluate()
    assert "sin(" in caplog.text

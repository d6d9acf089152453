"""Progress bars, Ctrl-C, and formulas at the limits of size."""

import gc
import itertools
import os
import signal
import threading

import pytest
import torch

import lazyein as le
from lazyein import _progress
from tests.support.checks import randn
from tests.support.kernels import dense_gaussian, gaussian


@pytest.fixture
def positions(monkeypatch):
    """Where the bar is told to go."""
    seen, reach = [], _progress._Work.reach
    monkeypatch.setattr(_progress._Work, "reach", lambda work, fraction: seen.append(fraction) or reach(work, fraction))
    return seen


def test_bar_moves_forward_to_its_end(capsys, positions):
    x = randn(300, 2)
    gaussian(x, x).softmax(0).sum(1).evaluate(progress=True, backend="tiled", max_memory="100KB")
    assert "evaluating" in capsys.readouterr().err
    assert len(positions) > 20
    assert all(later > earlier - 1e-9 for earlier, later in itertools.pairwise(positions))
    assert positions[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("progress", "interactive", "delay", "shown"),
    [(None, True, 0, True), (None, True, 600, False), (None, False, 0, False), (False, True, 0, False)],
)
def test_bar_shows_unasked_only_for_long_work_on_a_terminal(progress, interactive, delay, shown, capsys, monkeypatch):
    monkeypatch.setattr(_progress, "_is_interactive", lambda: interactive)
    monkeypatch.setattr(_progress, "DELAY_SECONDS", delay)
    x = randn(3000, 2)
    gaussian(x, x).sum(1).evaluate(progress=progress, backend="tiled")
    assert bool(capsys.readouterr().err) == shown


@pytest.mark.timeout(60)
def test_ctrl_c_stops_hours_of_work_and_the_library_goes_on(streaming_backend):
    x = randn(5_000_000, 2)
    gc.collect()  # Python drops an interrupt that lands in a weakref callback, as earlier tests' formulas have.
    threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        gaussian(x, x).sum(1).evaluate()
    torch.testing.assert_close(gaussian(x[:99], x[:70]).sum(1).evaluate(), dense_gaussian(x[:99], x[:70]).sum(1))


def test_sum_of_5000_terms():
    x, scales = randn(6), torch.linspace(0, 1, 5000, dtype=torch.float64)
    total = sum(le.ein(lambda i, j, scale=scale: torch.cos(scale * x[i] * x[j])) for scale in scales)
    torch.testing.assert_close(total @ x, torch.cos(scales[:, None, None] * x[:, None] * x).sum(0) @ x)


@pytest.mark.parametrize(
    "step",
    [lambda a: (a + a.mT * a).tanh(), lambda a: a @ a, lambda a: (a @ a.mT).softmax(1), lambda a: a - a.mean(0) / 2],
    ids=["elementwise", "squaring", "attention", "centring"],
)
def test_value_reused_at_each_of_50_levels(step):
    dense = torch.eye(4, dtype=torch.float64)[[1, 2, 0, 3]]
    lazy = le.lazify(dense)
    for _ in range(50):
        lazy, dense = step(lazy), step(dense)
    torch.testing.assert_close(lazy.evaluate(), dense)


def test_formula_that_is_too_deep_is_refused():
    x = randn(3, 3)

    def entry(i):
        value = x[i]
        for _ in range(70):
            value = x[i] * value.sum()
        return value

    with pytest.raises(le.LazyEinError, match="too deep"):
        le.ein_arr(entry)


def test_formula_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr("lazyein.runtime.limits.MAX_NODES", 100)
    x = randn(3)
    with pytest.raises(le.LazyEinError, match="more than 100 operations"):
        le.ein(lambda i: sum(x[i] ** 2 * k for k in range(100))).evaluate()

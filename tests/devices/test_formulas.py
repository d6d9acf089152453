"""Complex formulas, everyday functions, dropout, and many features."""

import logging
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import lazyein as le
from lazyein.backends.wide import crossing, filtering
from lazyein.runtime.planner import make_plan
from tests.backends import test_complex
from tests.devices.device import DEVICE, STREAMING, assert_same, there
from tests.devices.test_precision import tf32
from tests.frontend import test_everyday_functions as everyday
from tests.support.checks import cases, loop, randn
from tests.support.complex_formulas import split_without_compiling


@cases("f", {name: test_complex.FUNCTIONS[name] for name in ("cuts", "parts")})
def test_complex_function_whole_and_in_real_parts(f):
    a, b = (torch.randn(n, 2, dtype=torch.complex128, requires_grad=True) for n in (3, 4))
    x, y = there(a, b.conj())
    lazy, expected = le.ein(lambda i, j: f(x[i], y[j])).sum(1), loop(lambda i, j: f(a[i], b.conj()[j]), (3, 4)).sum(1)
    for way in (le.options(backend=STREAMING), split_without_compiling()):
        with way:
            assert_same(lazy, expected, [a, b])


def bessel(a, b):
    r = (a - b).norm()
    return torch.special.i0e(r) + torch.special.i1(r) * r**-1.5


@cases("f", {**everyday.FUNCTIONS, "Bessel": bessel})
def test_losses_and_small_vectors(f, monkeypatch):
    a, b = randn(4, 3, requires_grad=True), randn(5, 3)
    expected = loop(lambda i, j: f(a[i], b[j]), (4, 5))
    x, y, weights = there(a, b, everyday.W)
    monkeypatch.setattr(everyday, "W", weights)
    with DEVICE:  # for the labels that a function makes
        lazy = le.ein(lambda i, j: f(x[i], y[j]))
    assert_same(lazy, expected, [a])


def test_loss_refuses_what_torch_does():
    [p] = there(torch.tensor([0.5, 1.0, 1.5]))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        le.ein_arr(lambda i, j: F.binary_cross_entropy(p[i] * p[j], p[0]))


def test_dropout_has_one_mask_in_every_step():
    a, b = randn(60, 3, requires_grad=True), randn(60, 2)
    x, v = there(a, b)
    dropped = F.dropout(le.ein(lambda i, j: x[i] @ x[j]).softmax(1), 0.25)
    is_kept = dropped.evaluate().cpu() != 0
    assert is_kept.double().mean() == pytest.approx(0.75, abs=0.04)
    with le.options(backend=STREAMING):
        assert_same(dropped @ v, ((a @ a.T).softmax(1) * is_kept / 0.75) @ b, [a])


def test_dropout_of_indices_alone_keeps_its_mask_as_it_moves():
    dropped = F.dropout(le.ein(lambda i, j: (1 + i + j).double(), shape=(9, 9)), 0.5)
    [zeros] = there(torch.zeros(9, 9))
    assert_same(dropped + zeros, dropped.evaluate())


@pytest.fixture
def wide(monkeypatch, caplog):
    """Small steps take the ways that are meant for large ones. Gives the log."""
    for module, name in ((crossing, "MIN_PAIRS"), (filtering, "MIN_GAIN"), (filtering, "MIN_DEVICE_SECONDS")):
        monkeypatch.setattr(module, name, 0)
    caplog.set_level(logging.DEBUG, "lazyein")
    make_plan.cache_clear()
    with le.options(backend="tiled"):
        yield caplog
    make_plan.cache_clear()


def test_contrastive_loss(wide):
    def loss(scores):
        labels = torch.arange(len(scores), device=scores.device)
        return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)

    a, b = randn(50, 101, requires_grad=True), randn(50, 101, requires_grad=True)
    x, y = there(a, b)
    assert_same(loss(le.ein(lambda i, j: x[i] @ y[j] / 10)), loss(a @ b.T / 10), [a, b])


def test_over_a_thousand_features_and_columns():
    a, b, c = randn(9, 1100, requires_grad=True), randn(20, 1100), randn(20, 1030)
    x, y, v = there(a, b, c)
    found = le.ein(lambda i, j: torch.exp(-((x[i] - y[j]) ** 2).mean())) @ v
    assert_same(found, torch.exp(-(a[:, None] - b).square().mean(-1)) @ c, [a])


@pytest.mark.parametrize("precision", [nullcontext, tf32])
def test_nearest_rows_are_filtered_only_in_full_precision(wide, precision):
    """Each point has 30 rows at nearly one distance, which a product in TF32 would put in any order."""
    a = torch.randn(200, 16)
    shells = a[:60, None] + F.normalize(torch.randn(60, 30, 16), dim=-1) * torch.linspace(0.3, 0.303, 30)[:, None]
    x, y = there(a, b := shells.flatten(0, 1))
    with precision():
        found = le.ein(lambda i, j: ((x[i] - y[j]) ** 2).sum()).argmin(1).evaluate()
    assert_same(found, torch.cdist(a.double(), b.double()).argmin(1))
    assert "names candidates" in wide.text and ("no filter" in wide.text) == (precision is tf32)

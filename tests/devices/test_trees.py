"""Skipping and the far field."""

import logging

import torch

import lazyein as le
from lazyein import linalg
from lazyein.linalg import stand_ins
from tests.devices.device import STREAMING, assert_same, relative_error, relative_errors, there
from tests.support import far_field, skipping
from tests.support.checks import cases, dense, grid, randn

N = 700


def matrix_of(entry, *tensors):
    """Lazy on the device, and dense."""
    moved = there(*tensors)
    return le.ein(lambda i, j: entry(i, j, *moved)), entry(*grid(len(tensors[0]), len(tensors[0])), *tensors)


def distance(i, j, x):
    return (x[i] - x[j]).norm(dim=-1)


def like(a, tensor):
    return tensor.to(a.device)


SEARCHES = {
    "neighbours": lambda r, v: r.topk(3, largest=False).values,
    "radius graph": lambda r, v: (r < 0.02).nonzero(),
    "decay": lambda r, v: torch.exp(-((r / 0.01) ** 2)) @ like(r, v),
    "log-sum-exp": lambda r, v: (-((r / 0.01) ** 2)).logsumexp(1),
}


@cases("search", SEARCHES)
def test_skipping(search):
    x, v = torch.rand(N, 2, dtype=torch.float64, requires_grad=True), randn(N, 2)
    lazy, expected = matrix_of(distance, x)
    with skipping.forced() as shares, le.options(backend=STREAMING):
        assert_same(dense(search(lazy, v)), search(expected, v), [x], 1e-8)
    assert max(shares.skipped) > 0.2


def test_skipping_by_labels():
    v, labels = randn(N, 2, requires_grad=True), torch.randint(20, (N,))
    lazy, expected = matrix_of(
        lambda i, j, v, a: torch.where(a[i] == a[j], (v[i] * v[j]).sum(-1), -torch.inf), v, labels
    )
    with skipping.forced() as shares, le.options(backend=STREAMING):
        assert_same(lazy.softmax(1) @ like(lazy, v), expected.softmax(1) @ v, [v], 1e-8)
    assert max(shares.skipped) > 0.2


def test_far_field():
    x, v = far_field.cloud(900, 2, "outliers").requires_grad_(), randn(900, 2, requires_grad=True)
    with far_field.forced():
        lazy, expected = matrix_of(lambda i, j, x: torch.where(i != j, 1 / (0.3 + distance(i, j, x) ** 2), 0), x)
        A = lazy.approximate(1e-3)
        value, *gradients = relative_errors(A @ like(A, v), expected @ v, [x, v])
        assert 0 < far_field.share_of_pairs(A) < 0.8
    assert value < 1e-3 and max(gradients) < 1e-2


def test_solver_with_approximate_products(monkeypatch, caplog):
    monkeypatch.setattr(stand_ins, "EXACT_PAIR", 100)
    monkeypatch.setattr(stand_ins, "MAX_SHARE", 0.009)
    x, b = torch.rand(N, 1, dtype=torch.float64), randn(N)
    K, matrix = matrix_of(lambda i, j, x: torch.exp(-3 * distance(i, j, x)), x)
    with far_field.forced(), le.options(solver="iterative"), caplog.at_level(logging.INFO, "lazyein"):
        found = linalg.solve(K + le.eye(N, dtype=x.dtype), *there(b))
    assert relative_error(found, torch.linalg.solve(matrix + torch.eye(N), b)) < 1e-7
    assert "with products approximated" in caplog.text

"""The gradient of a maximum or minimum, by its winners where nothing ties."""

import pytest
import torch

import lazyein as le
from lazyein.runtime import autograd
from tests.support.checks import assert_matches, assert_matches_with_gradients, points


@pytest.fixture
def has_winners(monkeypatch):
    """For each backward pass of an extreme, whether it read only the winners."""
    seen = []

    def watched(*arguments, find=autograd.at_winners):
        program, positions = find(*arguments)
        seen.append(bool(positions))
        return program, positions

    monkeypatch.setattr(autograd, "at_winners", watched)
    return seen


def distances(x, y):
    return le.ein(lambda i, j: (x[i] - y[j]).norm()), (x[:, None] - y).norm(dim=-1)


@pytest.mark.parametrize("name", ["amin", "amax"])
@pytest.mark.parametrize("dim", [0, 1])
def test_without_ties(name, dim, streaming_backend, has_winners):
    inputs = points(40, requires_grad=True), points(70, requires_grad=True)
    assert_matches_with_gradients(*(getattr(D, name)(dim) for D in distances(*inputs)), inputs)
    assert has_winners == [True]


def test_one_tie_is_shared(streaming_backend, has_winners):
    x, y = points(40, requires_grad=True), points(70)
    y[3] = y[66] = x[5].detach() + 1e-3
    assert_matches_with_gradients(*(D.amin(1) for D in distances(x, y.requires_grad_())), [x, y])
    assert has_winners == [False]


def test_a_nan_spoils_its_row_as_in_torch(streaming_backend, has_winners):
    a, b = points(40, 1), points(70, 1, requires_grad=True)
    a[7] = torch.nan
    lazy = le.ein(lambda i, j: torch.sin(a[i, 0] * b[j, 0]))
    assert_matches_with_gradients(lazy.amin(1), torch.sin(a.requires_grad_() * b.T).amin(1), [b])
    assert has_winners == [False]


def test_the_result_may_change_in_place(streaming_backend):
    x, y = points(40, requires_grad=True), points(70)
    lazy, dense = distances(x, y)
    (found,) = torch.autograd.grad(lazy.amin(1).evaluate().mul_(2).sum(), x)
    assert_matches(found, torch.autograd.grad(2 * dense.amin(1).sum(), x)[0])

"""`cache()` keeps a value, and changes nothing else."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, randn
from tests.support.nodes import RunningSum


class Counted(RunningSum):
    calls = 0

    def _matmul(self, rhs):
        Counted.calls += 1
        return super()._matmul(rhs)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_value_is_computed_once_and_not_for_a_plan(requires_grad, monkeypatch):
    monkeypatch.setattr(Counted, "calls", 0)
    w = randn(5, requires_grad=requires_grad)
    cached, dense = Counted(w).cache(), w.expand(5, 5).tril()
    cached.sum().explain()
    assert Counted.calls == 0
    cached.evaluate().detach().zero_()
    assert_matches(cached[1:].exp(), dense[1:].exp())
    assert_matches((cached + le.diag(w)) @ w, dense @ w + w * w)
    assert Counted.calls == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_every_use_has_its_gradient_however_the_value_was_first_computed(mode):
    x = randn(4, requires_grad=True)
    cached = le.ein(lambda i, j: torch.sin(x[i] * x[j])).cache()
    with mode():
        cached.evaluate()
    (expected,) = torch.autograd.grad(torch.outer(x, x).sin().square().sum(), x)
    for _ in range(2):
        assert_matches(torch.autograd.grad(cached.square().sum().evaluate(), x)[0], expected)


def test_second_derivatives_with_one_input_computed_from_another():
    def total(x):
        y = x.exp()
        cached = le.ein(lambda i, j: torch.sin(x[i] * y[j])).cache()
        return cached @ x + cached.sum(0).evaluate()

    x = randn(3, requires_grad=True)
    assert torch.autograd.gradcheck(total, x)
    assert torch.autograd.gradgradcheck(total, x)
    assert_matches(torch.func.jacrev(total)(x), torch.autograd.functional.jacobian(total, x))


def test_cached_value_turns_stale():
    x = randn(4)
    cached = le.diag(x).cache()
    cached.evaluate()
    x.add_(1)
    with pytest.raises(le.StaleTensorError):
        cached.evaluate()

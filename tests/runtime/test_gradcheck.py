"""First and second derivatives of every reduction agree with finite differences."""

import torch

import lazyein as le
from tests.support.checks import cases, dense, randn

REDUCTIONS = {
    "entries": lambda t, v: t,
    "sum": lambda t, v: t.sum(1),
    "mean": lambda t, v: t.mean(0),
    "prod": lambda t, v: t.prod(1),
    "amax": lambda t, v: t.amax(1),
    "amin": lambda t, v: t.amin(),
    "max": lambda t, v: t.max(0).values,
    "min": lambda t, v: t.min(1).values,
    "topk": lambda t, v: t.topk(2).values,
    "logsumexp": lambda t, v: t.logsumexp(1),
    "trace": lambda t, v: t.trace(),
    "softmax": lambda t, v: t.softmax(0),
    "log_softmax": lambda t, v: t.log_softmax(1),
    "product": lambda t, v: t @ v,
    "attention": lambda t, v: t.softmax(-1) @ v,
}


def assert_differentiable_twice(function, *shapes):
    inputs = [randn(*shape, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@cases("reduce", REDUCTIONS)
def test_reduction_is_differentiable_twice(reduce, backend):
    def function(x, y, v):
        return dense(reduce(le.ein(lambda i, j: torch.sin((x[i] * y[j]).sum() + x[i, 0])), v))

    assert_differentiable_twice(function, (3, 2), (4, 2), (4, 2))


def test_gathered_reads_are_differentiable_twice(backend):
    p, q = torch.tensor([1, 0, 1]), torch.tensor([2, 2, 0, -1])

    def function(b, E):
        return le.ein(lambda i, j: torch.sin(b[i - j] * E[p[i], q[j]])).logsumexp(1).evaluate()

    assert_differentiable_twice(function, (6,), (2, 3))


def test_nested_reduction_is_differentiable_twice(backend):
    def function(a, b):
        return le.ein(lambda i, j: le.ein(lambda k: a[i, k] * b[k, j]).logsumexp(0)).sum(1).evaluate()

    assert_differentiable_twice(function, (3, 5), (5, 4))

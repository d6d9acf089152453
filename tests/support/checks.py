"""Independent ways to compute what a lazy tensor should hold, and comparisons with them."""

import itertools

import pytest
import torch

import lazyein as le

TOLERANCE = {
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float32: 2e-5,
    torch.complex64: 2e-5,
    torch.float64: 1e-10,
    torch.complex128: 1e-10,
}


def cases(name, table):
    """Parametrise a test over the values of a dictionary, with its keys as the ids."""
    return pytest.mark.parametrize(name, list(table.values()), ids=list(table))


def randn(*shape, requires_grad=False):
    """Draw in float64, where a comparison is tight enough to show a single dropped or repeated term."""
    return torch.randn(shape, dtype=torch.float64, requires_grad=requires_grad)


def loop(f, shape):
    """The definition of an index function's value: one call for each entry."""
    entries = [f(*map(torch.tensor, index)) for index in itertools.product(*map(range, shape))]
    return torch.stack(entries).reshape((*shape, *entries[0].shape))


def grid(*shape):
    """One index tensor per axis, each expanded to the whole shape."""
    return torch.meshgrid(*map(torch.arange, shape), indexing="ij")


def dense(value):
    return value.evaluate() if isinstance(value, le.LazyTensor) else value


def assert_matches(actual, expected, tolerance=None):
    """Compare shape, dtype and values. A lazy tensor must state the first two rightly before it is evaluated."""
    assert tuple(actual.shape) == tuple(expected.shape)
    assert actual.dtype == expected.dtype
    if tolerance is None:
        tolerance = TOLERANCE.get(expected.dtype, 0)
    torch.testing.assert_close(dense(actual), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def gradients(output, inputs, weights):
    """The gradients of `(weights * output).sum()`, with zeros for the inputs that it does not depend on."""
    if not output.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return torch.autograd.grad(output, inputs, weights, retain_graph=True, materialize_grads=True)


def assert_matches_with_gradients(actual, expected, inputs, tolerance=None):
    """Compare values, and gradients under weights that differ from entry to entry."""
    actual = dense(actual)
    assert_matches(actual, expected, tolerance)
    weights = torch.randn(expected.shape, dtype=expected.dtype, generator=torch.Generator().manual_seed(0))
    for got, wanted in zip(gradients(actual, inputs, weights), gradients(expected, inputs, weights), strict=True):
        assert_matches(got, wanted, tolerance)


def in_one_kernel(functions, x, compiler):
    """Each function of the vector. All depend on both indices, so none is hoisted and left to torch."""
    table = x.expand(len(functions), -1)

    def entry(i, j):
        value = table[i, j]
        for place, function in enumerate(functions):
            value = torch.where(i == place, function(table[i, j]), value)
        return value

    return le.ein(entry).evaluate(backend=compiler)


def strategies(plan):
    return {step.strategy for step in plan.steps}


def points(n, d=3, **options):
    return randn(n, d, **options)

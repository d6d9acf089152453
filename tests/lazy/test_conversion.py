"""`to`, `float`, `double` and `detach`."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, gradients
from tests.support.nodes import NODES

CONVERSIONS = {
    "to a device": lambda t: t.to("cpu"),
    "double": lambda t: t.double(),
    "to a dtype": lambda t: t.to(torch.float64),
    "to both": lambda t: t.to("cpu", torch.float64),
    "by keyword": lambda t: t.to(dtype=torch.float64, device="cpu"),
    "like a tensor": lambda t: t.to(torch.zeros(1, dtype=torch.float64)),
}


@cases("convert", CONVERSIONS)
def test_conversion_leaves_indices_and_masks_alone(convert, backend):
    a, p, keep = torch.randn(4, 5), torch.tensor([3, 0, 0]), torch.tensor([True, False, True, True, False])
    lazy = le.ein(lambda i, j: torch.where(keep[j], a[p[i], j], 0)) + le.lazify(a)[p]
    converted = convert(lazy[:, keep])
    assert isinstance(converted, le.LazyTensor)
    assert_matches(converted, convert(2 * a[p][:, keep]), 1e-6)


@cases("build", NODES)
def test_float_converts_every_node_and_passes_gradients(build):
    lazy, dense, inputs = build()
    assert_matches_with_gradients(lazy.float(), dense.float(), inputs, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bool])
def test_integer_formula_converts_its_result(dtype, backend):
    counts = torch.tensor([1, 4, 7])
    lazy = le.ein(lambda i, j: counts[i] // counts[j])
    assert_matches(lazy.to(dtype), (counts[:, None] // counts).to(dtype))


def test_conversion_to_integers_rounds_the_product_and_not_its_factors():
    halves = le.lazify(torch.full((2, 2), 1.5))
    assert_matches((halves @ halves).to(torch.int64), torch.full((2, 2), 4))


@cases("build", NODES)
def test_detach_keeps_the_value_and_drops_the_gradient(build):
    lazy, dense, _ = build()
    assert not lazy.detach().requires_grad
    assert not lazy.detach().evaluate().requires_grad
    assert_matches(lazy.detach(), dense)


def test_detached_operand_is_a_constant_beside_its_original(backend):
    lazy, dense, inputs = NODES["formula"]()
    assert_matches_with_gradients((lazy * lazy.detach()).sum(1), (dense * dense.detach()).sum(1), inputs)


def test_detach_inside_an_index_function_stops_the_gradient(backend):
    a = torch.tensor([1.0, 2.0], requires_grad=True)
    total = le.ein(lambda i, j: a[i] * (a[i] - a[j]).exp().detach()).sum().evaluate()
    [gradient] = gradients(total, [a], None)
    assert_matches(gradient, (a[:, None] - a).exp().sum(1))

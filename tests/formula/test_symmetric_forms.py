"""Proofs that a formula equals its transpose, and gradients that use them, against the values themselves."""

import random

import pytest
import torch

import lazyein as le
from lazyein.dag.linking import link
from lazyein.formula.checks import make_safe
from lazyein.formula.derivatives import pullback
from lazyein.formula.expr import Array, Read, Source, Var, apply
from lazyein.formula.ops import OPS
from lazyein.formula.symmetric_gradients import join_symmetric_terms
from lazyein.formula.symmetry import Forms, exchanged, reusing
from lazyein.formula.walk import postorder

POINTS = torch.tensor([[0, -0.0, 1, 1, -1, 0.5, torch.inf, torch.nan], [1, 2, 2, -1, -1, 0, 0, 3]]).double()
SIZE = POINTS.shape[1]
I, J = Var("lane", 0, SIZE), Var("row", 0, SIZE)  # noqa: E741
UNARY = ["neg", "abs", "square", "sin", "cos", "tanh", "sign", "exp", "reciprocal", "rsqrt", "sqrt", "floor"]
BINARY = ["add", "sub", "mul", "mul", "div", "maximum", "atan2", "copysign", "hypot"]


def values(root):
    known = {}
    for node in postorder([root], lambda node: not isinstance(node, Read)):
        if isinstance(node, Read):
            row = POINTS[node.source.slot]
            known[node] = (row[:, None] if node.args[0] is I else row).expand(SIZE, SIZE).contiguous()
        else:
            known[node] = OPS[node.op].spelling(*(known[arg] for arg in node.args))
    return known[root]


def random_formula(rng, depth):
    if not depth:
        source = Source(rng.randrange(2), (SIZE,), torch.float64)
        return apply(rng.choice(["sub", "sub", "add", "mul", "maximum"]), Read(source, [I]), Read(source, [J]))
    if rng.random() < 0.5:
        return apply(rng.choice(UNARY), random_formula(rng, depth - 1))
    return apply(rng.choice(BINARY), random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth)))


def test_every_proof_and_rewrite_holds_at_zeros_infinities_and_nan():
    rng, ratios = random.Random(0), []
    for _ in range(1500):
        entry = random_formula(rng, rng.randrange(1, 4))
        mirror, expected = exchanged(entry, I, J), values(entry).T
        ratios.append(Forms().ratio(entry, mirror))
        if ratios[-1]:
            torch.testing.assert_close(ratios[-1] * values(entry), expected, equal_nan=True)
        (shared,) = reusing([mirror], postorder([entry]), lambda node: len(node.free) == 2)
        torch.testing.assert_close(values(shared), expected, equal_nan=True)
    assert min(map(ratios.count, (1, -1, 0))) > 100


def test_the_lowest_integer_has_no_opposite():
    source = Source(0, (SIZE,), torch.int8)
    difference = (Read(source, [I]) - Read(source, [J])).to(torch.float32)
    assert Forms().ratio(difference, exchanged(difference, I, J)) == 0


def gaussian(a, b):
    return (-((a - b) ** 2).sum(-1)).exp()


@pytest.mark.parametrize(
    ("entry", "terms"),
    [
        (lambda x, i, j: gaussian(x[i], x[j]), 1),
        (lambda x, i, j: 1 / (2 + (x[i] * x[j]).sum(-1).sin()), 1),
        (lambda x, i, j: torch.where((i - j).abs() < 3, gaussian(x[i], x[j]), 0), 1),
        (lambda x, i, j: torch.where(i >= j, gaussian(x[i], x[j]), 0), 2),
        (lambda x, i, j: gaussian(x[i], 2 * x[j]), 2),
    ],
    ids=["distance", "dot", "band", "causal", "not symmetric"],
)
def test_the_gradients_by_both_sides_join_where_they_share_work(entry, terms):
    torch.manual_seed(0)
    x, v = torch.randn(9, 3, dtype=torch.float64, requires_grad=True), torch.randn(9, 2, dtype=torch.float64)
    program, tensors = link([le.ein(lambda i, j: entry(x, i, j)) @ le.lazify(v)])
    program = make_safe(program)[0]
    (slot,) = (slot for slot, tensor in enumerate(tensors) if tensor is x)
    joined = join_symmetric_terms(pullback(program, [Source(len(tensors), v.shape, v.dtype)], {slot}))
    assert [type(term) for _, term in joined] == [Array] * terms

    places = torch.arange(9)
    with le.options(backend="tiled"):
        found = torch.autograd.grad((le.ein(lambda i, j: entry(x, i, j)) @ v).square().sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad((entry(x, places[:, None], places) @ v).square().sum(), x))

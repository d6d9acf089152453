"""The verifier rejects each kind of malformed formula, and runs after the passes."""

import dataclasses

import pytest
import torch

import lazyein as le
from lazyein.formula.expr import Apply, Array, Call, Const, Expr, Pick, Read, Reduce, Scatter, Source, TopK, Var, apply
from lazyein.formula.opaque import Opaque
from lazyein.formula.ops import OPS
from tests.support.verifier import MalformedFormula, verify

i, j = Var("output", 0, 3), Var("bound", 1, 3)
SOURCE = Source(0, (3,), torch.float32)
x = Read(SOURCE, [i])
ARRAY, FUNCTION = Array([i], x), Opaque("f", (SOURCE,))

MALFORMED = {
    "a node is of a known class": Expr.make(None, (), (), x.dtype),
    "an op is in the table": apply("epx", x),
    "an op has its number of operands": apply("add", x),
    "operands have one dtype": x + x.to(torch.float64),
    "an op has its result's dtype": Apply.make("lt", (x, x), (), x.dtype),
    "a condition is boolean": apply("where", x, x, 0),
    "no op computes in a half type": -x.to(torch.float16),
    "a bitwise op takes integers": x & x,
    "a real function takes no integers": apply("exp", i),
    "an operand is one number": x + ARRAY,
    "each axis has one index": Scatter([i], x, [i, i], (3,)),
    "an index is int64": Read(SOURCE, [x]),
    "a read has its source's dtype": Read.make(SOURCE, (i,), (), torch.float64),
    "a call takes arrays": Call(FUNCTION, [x]),
    "a pick reads an array or a call": Pick(x, SOURCE, [i]),
    "a pick reads a result that exists": Pick(Call(FUNCTION, [ARRAY]), SOURCE._replace(slot=1), [i]),
    "a pick has its result's dtype": Pick(ARRAY, SOURCE._replace(dtype=torch.float64), [i]),
    "a reduction is in the table": Reduce("mean", [i], x),
    "a reduction has one loop": Reduce("sum", [i, j], x),
    "a binder has its body's dtype": Reduce.make("sum", (x,), (i,), torch.float64),
    "only variables are bound": Array([Const(0)], x),
    "only a binder binds": Apply.make("neg", (x,), (i,), x.dtype),
    "a variable is bound once": Array([i, i], x),
    "every variable is bound": Array([j], x),
}


@pytest.mark.parametrize("rule", MALFORMED)
def test_a_malformed_formula_is_rejected(rule):
    with pytest.raises(MalformedFormula, match=rule):
        verify([MALFORMED[rule]])


def test_a_fault_is_found_deep_inside_and_every_time():
    formula = Array([i], Read(SOURCE, [TopK(j, Read(SOURCE, [j, j]), i, True)]) + 1)
    for _ in range(2):
        with pytest.raises(MalformedFormula, match="each axis has one index"):
            verify([formula])


def test_a_faulty_derivative_is_caught_in_its_pass(monkeypatch):
    faulty = dataclasses.replace(OPS["asinh"], partials=(lambda g, y, x: apply("mul", g),))
    monkeypatch.setitem(OPS, "asinh", faulty)
    a = torch.rand(17, requires_grad=True)
    total = le.ein(lambda i, j: torch.asinh(a[i] - 3 * a[j])).sum().evaluate(backend="tiled")
    with pytest.raises(MalformedFormula, match="number of operands") as caught:
        total.backward()
    assert "pullback" in caught.value.__notes__[0]

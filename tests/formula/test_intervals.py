"""Each interval rule holds every value that torch computes from the points of a box."""

import math
from itertools import product

import pytest
import torch

from lazyein.backends.tiled.program import TorchProgram
from lazyein.formula.expr import COMPARISONS, Array, Const, Read, Reduce, Source, Var, apply, where
from lazyein.formula.intervals import Bounds, between
from lazyein.formula.intervals.interval import is_nan
from lazyein.formula.intervals.rules import LOGIC, RULES
from lazyein.formula.ops import OPS
from lazyein.formula.printing import describe

BOX, POINT, AXIS = Var("lane", 0, 1500), Var("row", 0, 6), Var("bound", 0, 3)
ON_INTEGERS = ("neg", "add", "sub", "mul", "abs", "square", "sign", "relu", "maximum", "minimum", *sorted(COMPARISONS))
DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")


def clouds(dtype):
    """Of every width and magnitude, with some special values."""
    shape = BOX.size, POINT.size, AXIS.size
    if dtype == torch.bool:
        return torch.rand(shape) < torch.randint(3, (BOX.size, 1, 1)) / 2
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    centres, widths = 3 * torch.randn(BOX.size, 1, AXIS.size), 10 ** (2 - 6 * torch.rand(BOX.size, 1, 1))
    scales = float(limits.max) ** (2 * torch.rand(BOX.size, 1, 1, dtype=torch.float64) - 1)
    x = (centres + widths * torch.randn(shape)) * torch.where(torch.rand(BOX.size, 1, 1) < 0.3, scales, 1)
    x = x.to(dtype) if dtype.is_floating_point else x.clamp(limits.min / 2, limits.max / 2).to(dtype)
    special = [0, 1, -1, limits.max, limits.min]
    special += [-0.0, math.inf, -math.inf, math.nan, limits.tiny / 4] if dtype.is_floating_point else []
    special = torch.tensor(special, dtype=dtype)
    x = torch.where(torch.rand(shape) < 0.02, special[torch.randint(len(special), shape)], x)
    return torch.where(torch.rand(BOX.size, 1, 1) < 0.1, special[torch.randint(len(special), (BOX.size, 1, 1))], x)


class Boxes:
    def __init__(self):
        self.tensors, self.intervals = [], {}

    def stored(self, x, *indices):
        self.tensors.append(x)
        return Read(Source(len(self.tensors) - 1, tuple(x.shape), x.dtype), indices)

    def ranging(self, x):
        leaf = self.stored(x, BOX, POINT, AXIS)
        low, high = (self.stored(end, BOX, AXIS) for end in (x.amin(1), x.amax(1)))
        self.intervals[leaf] = between(low, high, is_nan(low))
        return leaf

    def operands(self, dtype):
        """The forms that the rules tell apart: a box, one known to be positive, a point, and constants."""
        x, y = self.ranging(clouds(dtype)), self.stored(clouds(dtype)[:, 0], BOX, AXIS)
        if dtype == torch.bool:
            return [x, y]
        constants = (2, -3, 0, 0.5, math.inf) if dtype.is_floating_point else (2, -3, 0)
        return [x, abs(self.ranging(clouds(dtype))), y, *(Const(value, dtype) for value in constants)]

    def tight_share(self, formula):
        """Checks the formula's interval, and gives the share of the boxes in which it says anything."""
        found = Bounds(self.intervals, (POINT,))[formula]
        arrays = [Array((BOX, POINT, AXIS), part) for part in (formula, *found[:5])]
        value, low, high, wild, near, far = TorchProgram(arrays, torch.device("cpu"))(self.tensors)
        holds = (low <= value) & (value <= high)
        if value.is_floating_point():
            holds &= (near <= value.abs()) & (value.abs() <= far) & ~(value.signbit() & found.is_positive)
        wrong = ~(wild | holds)
        assert not wrong.any(), (describe(formula), [x[wrong][:3] for x in (value, low, high, near, far)])
        return float((low == high if value.dtype == torch.bool else ~wild).float().mean())

    def assert_bounded(self, formulas):
        shares = [self.tight_share(formula) for formula in formulas if POINT in formula.free]
        assert max(shares) > 0.1


def on_all_forms(op, dtype):
    boxes, arity = Boxes(), len(OPS[op].partials)
    forms = [boxes.operands(torch.bool if op == "where" and not n else dtype) for n in range(arity)]
    boxes.assert_bounded(apply(op, *operands) for operands in product(*forms))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("op", RULES)
def test_on_floats(op, dtype):
    on_all_forms(op, dtype)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
@pytest.mark.parametrize("op", [*ON_INTEGERS, "where"])
def test_on_integers(op, dtype):
    on_all_forms(op, dtype)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
@pytest.mark.parametrize("op", DIVISIONS)
def test_integer_division(op, dtype):
    boxes = Boxes()
    boxes.assert_bounded(apply(op, x, divisor) for x in boxes.operands(dtype)[:2] for divisor in (1, 7, 100, -3))


@pytest.mark.parametrize("op", LOGIC)
def test_on_booleans(op):
    on_all_forms(op, torch.bool)


@pytest.mark.parametrize("source", [torch.bool, torch.int8, torch.int64, torch.float32, torch.float64], ids=str)
def test_casts(source):
    boxes, targets = Boxes(), (torch.bool, torch.uint8, torch.int32, torch.float16, torch.float32, torch.float64)
    boxes.assert_bounded(x.to(target) for x in boxes.operands(source) for target in targets)


@pytest.mark.parametrize("kind", ["sum", "prod", "amax", "amin", "argmax"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_reductions(kind, dtype):
    boxes = Boxes()
    boxes.assert_bounded(Reduce(kind, [AXIS], x) for x in boxes.operands(dtype)[:2])


PERIODIC = {
    "round": lambda d: d - 2.5 * apply("round", d / 2.5),
    "floor": lambda d: d - 2.5 * apply("floor", d / 2.5 + 0.5),
    "remainder": lambda d: (d + 1.25) % 2.5 - 1.25,
    "where": lambda d: where(d > 1.25, d - 2.5, where(d < -1.25, d + 2.5, d)),
    "clamp": lambda d: where(d < 1.25, 1.25, d),
}


@pytest.mark.parametrize("name", PERIODIC)
@pytest.mark.parametrize("op", ["abs", "square"])
def test_values_that_jump(name, op):
    boxes = Boxes()
    x, _, y, *_ = boxes.operands(torch.float32)
    boxes.assert_bounded([apply(op, PERIODIC[name](y - x))])

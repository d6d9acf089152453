"""Finding the two factors of a Kronecker product, in a formula that takes its indices apart with `//` and `%`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import mul
from typing import NamedTuple

from lazyein.formula.expr import ZERO, Apply, Const, Expr, Var
from lazyein.formula.walk import postorder, replace
from lazyein.shapes.sizes import example, is_known

# A factor of a Kronecker product: its row and column, and its entry.
Factor = tuple[tuple[Var, Var], Expr]


class Digit(NamedTuple):
    """One part of an index that is written in a mixed radix: var // stride % size."""

    var: Var
    stride: int
    size: int

    def is_above(self, block: int) -> bool:
        return self.size == 1 or is_known(self.stride % block == 0)

    def is_below(self, block: int) -> bool:
        return self.size == 1 or is_known(block % (self.stride * self.size) == 0)

    def of(self, var: Var, block: int) -> Expr:
        """The same digit, taken from `self.var // block` or from a remainder, which `var` stands for."""
        if self.size == 1:
            return ZERO
        stride = self.stride // block
        return var // stride if is_known(stride * self.size == var.size) else var // stride % self.size


def split(factors: Sequence[Expr], row: Var, col: Var) -> tuple[Factor, Factor] | None:
    """The factors as one that depends on the block, and one that depends on the place within it."""
    uses = [_digits_in(factor, (row, col)) for factor in factors]
    digits = [digit for use in uses for digit in use.values()]
    strides = [dict.fromkeys([1, var.size, *(d.stride for d in digits if d.var is var)]) for var in (row, col)]
    cuts = [sorted(each, key=example) for each in strides]
    for height, width in product(*cuts):
        if height in {1, row.size} and width in {1, col.size}:
            continue
        block = {row: height, col: width}
        above = [all(digit.is_above(block[digit.var]) for digit in use.values()) for use in uses]
        below = [all(digit.is_below(block[digit.var]) for digit in use.values()) for use in uses]
        if not all(a or b for a, b in zip(above, below, strict=True)):
            continue
        # What depends on neither index goes with the blocks, unless nothing else is left for the places.
        is_outer = [a and (not b or not all(above)) for a, b in zip(above, below, strict=True)]
        if any(is_outer) and not all(is_outer):
            groups = [[pair for *pair, side in zip(factors, uses, is_outer, strict=True) if side == s] for s in (1, 0)]
            outer = _factor(groups[0], {var: (var.size // size, size) for var, size in block.items()})
            return outer, _factor(groups[1], {var: (size, 1) for var, size in block.items()})
    return None


def _factor(group: Sequence[Sequence], layout: dict[Var, tuple[int, int]]) -> Factor:
    """The group's product over new indices. `layout` has each one's size, and its stride in the old index."""
    new = {var: Var("digit", place, size) for place, (var, (size, _)) in enumerate(layout.items())}
    factors = [
        replace([factor], {node: digit.of(new[digit.var], layout[digit.var][1]) for node, digit in use.items()})[0]
        for factor, use in group
    ]
    row, col = new.values()
    return (row, col), reduce(mul, factors)


def _digits_in(factor: Expr, variables: Sequence[Var]) -> dict[Expr, Digit]:
    """Every way in which the factor uses the variables. A bare use is one digit that spans the whole."""
    found = ((node, _as_digit(node, variables)) for node in postorder([factor], lambda n: not _as_digit(n, variables)))
    return {node: digit for node, digit in found if digit is not None}


def _as_digit(node: Expr, variables: Sequence[Var]) -> Digit | None:
    match node:
        case Var() if node in variables:
            return Digit(node, 1, node.size)
        case Apply("floor_divide" | "trunc_divide" | "remainder" | "fmod" as op, [inner, Const(base)]) if (
            digit := _as_digit(inner, variables)
        ):
            if base > 0 and digit.size % base == 0:
                if op.endswith("divide"):
                    return Digit(digit.var, digit.stride * base, digit.size // base)
                return digit._replace(size=base)
    return None

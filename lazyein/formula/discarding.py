"""Keeping what a `where` discards out of derivatives.

The chain rule would multiply the zero of a discarded branch by that branch's own derivatives, and 0 × ∞ is NaN. So a
derivative carries its conditions beside its value, and they are written around the finished product. There they also
show which terms of a sum are 0.

A sum over a condition's variable loses the condition, as does a value that an earlier step has stored. What remains is
that the derivative is exactly 0 where all was discarded, so from there on a NaN is dropped wherever it was 0.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import reduce
from operator import add, or_
from typing import NamedTuple

from lazyein.formula.expr import Apply, Const, Expr, Pick, Reduce, Var, apply, where
from lazyein.formula.reductions import total
from lazyein.formula.walk import postorder

# The ops whose derivatives are finite whatever their operands are.
_HARMLESS = frozenset(
    {"add", "sub", "neg", "cast", "conj", "real", "imag", "complex", "where", "relu", "maximum", "minimum", "sum"}
)


class Condition(NamedTuple):
    """If it `is_exact`, a value is 0 unless the test holds. Otherwise a NaN stands for 0 where the test holds."""

    test: Expr
    is_exact: bool


class Masked(NamedTuple):
    """A derivative under conditions, the outermost first."""

    value: Expr
    conditions: tuple[Condition, ...] = ()

    @property
    def formula(self) -> Expr:
        tests = [test for test, is_exact in reversed(self.conditions) if is_exact]
        return reduce(lambda value, test: where(test, value, 0), tests, self.value)

    def without_nan(self) -> Masked:
        """This follows each product, so that no hoisting can part the two."""
        tests = [test for test, is_exact in self.conditions if not is_exact]
        return self.with_value(apply("drop_nan", self.value, reduce(or_, tests))) if tests else self

    def under(self, *conditions: Condition) -> Masked:
        return Masked(self.value, tuple(dict.fromkeys((*self.conditions, *conditions))))

    def with_value(self, value: Expr) -> Masked:
        return Masked(value, self.conditions)

    def summed(self, variables: Sequence[Var]) -> Masked:
        inner = tuple(each for each in self.conditions if any(var in each.test.free for var in variables))
        value = total(variables, Masked(self.value, inner).formula)
        result = Masked(value, tuple(each for each in self.conditions if each not in inner))
        return result.under(zero_stays_zero(value)) if inner else result


def zero_stays_zero(derivative: Expr) -> Condition:
    return Condition(derivative.eq(0), is_exact=False)


def condition_on(node: Expr, place: int) -> Condition | None:
    """The condition under which the node passes on that operand, if it selects."""
    match node:
        case Apply("where", [test, _, _]):
            return Condition(test if place == 1 else _negation(test), is_exact=True)
        case Apply("drop_nan", [_, test]):
            return Condition(test, is_exact=False)
    return None


def _negation(test: Expr) -> Expr:
    return test.args[0] if test.label == "bitwise_not" else ~test


def is_zero(value: Expr) -> bool:
    return isinstance(value, Const) and value.value == 0


def added(terms: Sequence[Masked]) -> Masked:
    """The sum, with the conditions that all terms share still outside it."""
    terms = [term for term in terms if not is_zero(term.value)] or terms[:1]
    shared = tuple(each for each in terms[0].conditions if all(each in term.conditions for term in terms))
    own = [tuple(each for each in term.conditions if each not in shared) for term in terms]
    value = reduce(add, (Masked(term.value, conditions).formula for term, conditions in zip(terms, own, strict=True)))
    alone = {conditions[0].test for conditions in own if len(conditions) == 1 and conditions[0].is_exact}
    is_always_used = not all(own) or any(_negation(test) in alone for test in alone)
    return Masked(value, shared if is_always_used else (*shared, zero_stays_zero(value)))


def in_branches(roots: Sequence[Expr], moving: Collection[Expr]) -> list[Expr]:
    """The moving nodes that some `where` may discard."""
    branches = (arg for node in postorder(roots) if node in moving and condition_on(node, 1) for arg in node.args)
    return [node for node in postorder(branches, moving.__contains__) if node in moving]


def may_spoil(node: Expr) -> bool:
    """Whether the node's derivative may be infinite or NaN, and so turn a zero into NaN."""
    match node:
        case Apply("mul", [_, Const(factor)] | [Const(factor), _]) | Apply("div", [_, Const(factor)]):
            return not 0 < abs(factor) < math.inf
        case Pick():
            return True
    return isinstance(node, Apply | Reduce) and node.label not in _HARMLESS

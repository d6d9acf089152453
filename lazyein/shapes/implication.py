"""Which guards follow from the others. Torch's solver knows each symbol's range, but does not chain inequalities."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, combinations
from typing import Any

import sympy

from lazyein._torch import FloorDiv, Mod, PythonMod

# An integer expression that is at least 0, as the coefficient of each of its terms.
Margin = dict[Any, Any]

# How many earlier guards may be added up to prove one: a < b, b < c and c < d give a < d.
MAX_CHAIN = 3


def without_implied(guards: Sequence[Any], least: int) -> list[Any]:
    """The guards that do not follow from earlier ones, when no symbol is below `least`."""
    kept: list[Any] = []
    facts: list[Margin] = []
    for guard in guards:
        margins = _margins(guard, least)
        combine = any if isinstance(guard, sympy.Ne) else all
        known = facts + [margin for bound in _division_bounds(guard, least) for margin in _margins(bound, least)]
        if not (margins and combine(_follows(margin, known) for margin in margins)):
            kept.append(guard)
            facts += [] if isinstance(guard, sympy.Ne) else margins
    return kept


def _division_bounds(guard: Any, least: int) -> Iterator[Any]:
    """What is true of the quotients and remainders in a guard."""

    def is_at_least(expr: Any, bound: int) -> bool:
        return any(_follows(margin, []) for margin in _margins(sympy.Ge(expr, bound, evaluate=False), least))

    for term in guard.atoms(FloorDiv, Mod, PythonMod):
        dividend, divisor = term.args
        if not is_at_least(divisor, 1):
            continue
        if not isinstance(term, FloorDiv):
            yield sympy.Lt(term, divisor, evaluate=False)
        if is_at_least(dividend, 0):
            shrinks = isinstance(term, FloorDiv) and is_at_least(dividend, 1) and is_at_least(divisor, 2)
            yield sympy.Le(term, dividend - int(shrinks), evaluate=False)


def _margins(guard: Any, least: int) -> list[Margin]:
    """For ≠, either one proves it. For the others, all together are the guard. Symbols are shifted to start at 0."""
    if not (isinstance(guard, sympy.Rel) and guard.lhs.is_integer and guard.rhs.is_integer):
        return []
    gap = guard.lhs - guard.rhs
    forms = {"==": [gap, -gap], "!=": [gap - 1, -gap - 1], ">=": [gap], ">": [gap - 1], "<=": [-gap], "<": [-gap - 1]}
    shifted = {symbol: sympy.Symbol(symbol.name, integer=True, nonnegative=True) + least for symbol in gap.free_symbols}
    return [dict(sympy.expand(form.xreplace(shifted)).as_coefficients_dict()) for form in forms[guard.rel_op]]


def _follows(margin: Margin, facts: Sequence[Margin]) -> bool:
    for some in chain.from_iterable(combinations(facts, count) for count in range(MAX_CHAIN + 1)):
        rest = Counter(margin)
        for fact in some:
            rest.subtract(fact)
        if all(scale == 0 or (scale > 0 and term.is_nonnegative) for term, scale in rest.items()):
            return True
    return False

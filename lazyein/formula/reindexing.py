"""Other loops over the same indices, for an axis that was made by joining or flattening.

Each function gives candidates. One pays where the work on a part no longer depends on all the loops.
"""

from __future__ import annotations

from collections.abc import Iterator

from lazyein.formula.expr import Apply, Array, Binder, Const, Expr, Pick, Reduce, Source, Var
from lazyein.formula.ranges import linear
from lazyein.formula.reductions import total
from lazyein.formula.walk import postorder, seal, substitute
from lazyein.shapes.sizes import is_symbolic


def other_sums(node: Reduce) -> Iterator[Expr]:
    """The same sum in two parts, or over two variables."""
    var = node.var
    for divisor in _divisors(node, var):
        quotient, remainder = _digits(node, var, divisor)
        yield total([quotient, remainder], substitute(node.body, {var: quotient * divisor + remainder}))
    for cut in _cuts(node, var)[:1]:  # The second part is cut again, if there are more.
        first, second = (Var("bound", node.height + 1, size) for size in (cut, var.size - cut))
        head, tail = substitute(node.body, {var: first}), substitute(node.body, {var: second + cut})
        yield total([first], head) + total([second], tail)


def other_arrays(array: Array) -> Iterator[Array]:
    """The array, read from a stored one that has two axes for one of its own."""
    for place, var in enumerate(array.binds):
        for divisor in _divisors(array, var):
            quotient, remainder = _digits(array, var, divisor)
            before, after = array.binds[:place], array.binds[place + 1 :]
            body = substitute(array.body, {var: quotient * divisor + remainder})
            stored = seal(Array((*before, quotient, remainder, *after), body))
            indices = (*before, var // divisor, var % divisor, *after)
            yield Array(array.binds, Pick(stored, Source(0, stored.shape, stored.dtype), indices))


def _divisors(node: Binder, var: Var) -> list[int]:
    found = {number for index, number in _operands(node, var, "floor_divide") if index is var}
    return sorted(number for number in found if 1 < number < var.size and var.size % number == 0)


def _cuts(node: Binder, var: Var) -> list[int]:
    """The places at which a concatenation along the variable goes from one part to the next."""
    forms = ((linear(index), number) for index, number in _operands(node, var, "lt"))
    found = {number - form.offset for form, number in forms if form.terms == {var: 1} and not is_symbolic(form.offset)}
    return sorted(number for number in found if 0 < number < var.size)


def _operands(node: Binder, var: Var, op: str) -> Iterator[tuple[Expr, int]]:
    """Where the body applies the op to a function of the variable alone, and to a number."""
    for part in postorder([node.body], lambda part: var in part.free) if not is_symbolic(var.size) else ():
        match part:
            case Apply(label, [index, Const(int(number))]) if label == op and index.free == (var,) and index.index_only:
                yield index, number


def _digits(node: Binder, var: Var, divisor: int) -> tuple[Var, Var]:
    return Var("bound", node.height + 1, var.size // divisor), Var("bound", node.height + 2, divisor)

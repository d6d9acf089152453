"""Faults that depend on where a formula is evaluated: an index or value out of range, an integer division by 0.

A fault counts only where its value is used, not where a `where` discards it. Kernels never raise: they are made
safe here, and the faults that cannot be ruled out become formulas of their own, to be evaluated first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.linalg import LinAlgError

from lazyein.formula.expr import FALSE, TRUE, Apply, Array, Const, Expr, Read, apply, is_inexact, volume, where
from lazyein.formula.ranges import bounds, is_impossible, within
from lazyein.formula.resizing import symbols_in
from lazyein.formula.walk import body_at, postorder, rewrite
from lazyein.shapes.sizes import is_known

DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")


class Domain(NamedTuple):
    excludes: Callable[[Expr], Expr]
    error: type[Exception]
    message: str


# By the op that marks a value, where torch requires it to lie.
DOMAINS = {
    "probability": Domain(
        lambda x: ~((x >= 0) & (x <= 1)), RuntimeError, "all elements of input and target should be between 0 and 1"
    ),
    "variance": Domain(lambda x: x < 0, ValueError, "var has negative entry/entries"),
    "pivot": Domain(lambda x: x.eq(0), LinAlgError, "The solver failed because the input matrix is singular."),
    "minor": Domain(lambda x: ~(x > 0), LinAlgError, "linalg.cholesky: the input is not positive-definite."),
}


class Fault(NamedTuple):
    """Something is wrong at any point where both conditions hold."""

    occurs: Expr
    is_used: Expr
    size: int | None  # of the axis that is overrun; None for a division by zero, or a value outside its domain
    domain: Domain | None = None

    def error(self) -> Exception:
        if self.domain is not None:
            return self.domain.error(self.domain.message)
        if self.size is None:
            return RuntimeError("ZeroDivisionError: a formula divides an integer by zero.")
        return IndexError(f"an index is out of range for an axis of size {self.size}.")


def checked(index: Expr, size: int) -> Expr:
    """A user's index into an axis: it may count from the end, and must be in range wherever it is used."""
    if isinstance(index, Const) and within(index, -size, 0):
        return index + size
    return index if within(index, 0, size) else apply("checked", index, size)


def checked_id(index: Expr, size: int) -> Expr:
    """An index that may not count from the end, such as an embedding's: a negative one is sent out of range."""
    return index if within(index, 0, size) else checked(where(index < 0, size, index), size)


def body_with_checks(array: Array, indices: Sequence[Expr]) -> Expr:
    """An entry, which keeps the range checks on axes that the array does not vary along, such as those of size 1."""
    entry = body_at(array, *indices)
    for axis, place in zip(array.binds, indices, strict=True):
        if axis not in array.body.free and place.label == "checked" and not place.index_only:
            entry = where(place >= 0, entry, Const(0, entry.dtype))  # always true once the check is made
    return entry


def as_written(index: Expr, size: Expr) -> Expr:
    """The first operand of a `checked`, without what `checked_id` put around it."""
    match index:
        case Apply("where", [Apply("lt", [raw, Const(0)]), beyond, same]) if beyond is size and same is raw:
            return raw
    return index


def conditions_of_use(roots: Sequence[Expr]) -> dict[Expr, Expr]:
    """For each node, the condition under which its value reaches a root."""
    used: dict[Expr, Expr] = dict.fromkeys(roots, TRUE)
    for node in reversed(list(postorder(roots))):
        here = FALSE if any(var.size == 0 for var in node.binds) else used[node]
        conditions = [here] * len(node.args)
        if isinstance(node, Apply) and node.op == "where":
            conditions[1:] = here & node.args[0], here & ~node.args[0]
        for arg, condition in zip(node.args, conditions, strict=True):
            if used.setdefault(arg, condition) is not condition:
                used[arg] |= condition
    return used


def make_safe(roots: Sequence[Expr], only_static: bool = False) -> tuple[tuple[Any, ...], dict[Expr, Fault]]:
    """The formulas with no access out of range, and the faults to look for, by the node that has them.

    With `only_static`, what depends on data is left as it is, for a later call.
    """
    risky = [node for node in postorder(roots) if _is_risky(node)]
    if not risky:
        return tuple(roots), {}
    used = conditions_of_use(roots)
    safe: dict[Expr, Expr] = {}
    faults: dict[Expr, Fault] = {}
    for node in risky:
        operands = rewrite(node.args, _without_empty_reads, safe.get)
        first, second = operands[0], operands[-1]
        if (domain := DOMAINS.get(node.label)) is not None:
            fault, result = Fault(domain.excludes(first), used[node], None, domain), first
        elif isinstance(second, Const) and node.label == "checked":
            index = as_written(first, second)
            fault = Fault((index < (-second if index is first else 0)) | (index >= second), used[node], second.value)
            may_wrap = index is first and not is_impossible(used[node] & (node.args[0] < 0))
            index = apply("wrap", index, second.value) if may_wrap else index
            result = index if within(index, 0, second.value) else apply("guard", index, second.value)
        else:
            fault = Fault(second.eq(0), used[node], None)
            result = apply(node.label, first, where(second.eq(0), 1, second))
        if only_static and not _is_settled_by_sizes(fault):
            continue
        safe[node] = result
        faults[node] = fault
    possible = {}
    for node, fault in faults.items():
        fault = fault._replace(is_used=rewrite([fault.is_used], _without_empty_reads, safe.get)[0])
        both = fault.occurs & fault.is_used
        if volume(both.free) and not is_impossible(both):
            possible[node] = fault
    return rewrite(roots, _without_empty_reads, safe.get), possible


def _is_settled_by_sizes(fault: Fault) -> bool:
    """Whether it is a read that can be ruled out, or searched for, without data and without knowing a symbol."""
    both = fault.occurs & fault.is_used
    return fault.size is not None and both.index_only and (not symbols_in(both) or is_impossible(both))


def _is_risky(node: Expr) -> bool:
    match node:
        case Apply(op) if op == "checked" or op in DOMAINS:
            return True
        case Apply(_, [_, Apply("where", [Apply("eq", [divisor, Const(0)]), Const(1), other])]) if divisor is other:
            return False  # already made safe
        case Apply(op, [_, divisor]) if op in DIVISIONS and not is_inexact(node.dtype):
            known = (divisor.value, divisor.value) if isinstance(divisor, Const) else bounds(divisor)
            return known is None or not (is_known(known[0] > 0) or is_known(known[1] < 0))
    return False


def _without_empty_reads(node: Expr) -> Expr:
    """An empty axis has no valid index to fall back on."""
    if isinstance(node, Read) and 0 in node.source.shape:
        for inner in postorder(node.args):
            match inner:
                case Apply("guard", [_, Const(0)]):
                    return Const(0, node.dtype)
    return node


def in_range(indices: Sequence[Expr]) -> Expr:
    """The condition that no guard among the indices has stepped in."""
    condition: Expr = TRUE
    for index in indices:
        match index:
            case Apply("guard", [raw, size]):
                condition = condition & (raw >= 0) & (raw < size)
    return condition


def guards_hold(node: Expr) -> Expr:
    """The same for the guards that the node always uses. Where it fails, some `where` must discard the node."""
    guards = [part for part, used in conditions_of_use([node]).items() if part.label == "guard" and used is TRUE]
    return in_range([guard for guard in guards if guard.index_only and set(guard.free) <= set(node.free)])

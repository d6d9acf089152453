"""The sign that a floating-point formula has whatever its inputs hold, unless it is NaN."""

from __future__ import annotations

from functools import lru_cache

from lazyein.formula.expr import Apply, Const, Expr, Reduce
from lazyein.formula.walk import operands_of


@lru_cache(maxsize=1024)
def is_nonnegative(expr: Expr) -> bool:
    match expr:
        case Const(value):
            return not expr.dtype.is_complex and value >= 0
        case Apply("square" | "abs" | "exp" | "sqrt" | "distance"):
            return expr.dtype.is_floating_point
        case Apply("add"):
            return all(map(is_nonnegative, terms_of(expr)))
        case Apply("mul" | "div" | "cast", args):
            return all(map(is_nonnegative, args))
        case Reduce("sum", body):
            return is_nonnegative(body)
    return False


@lru_cache(maxsize=1024)
def is_nonpositive(expr: Expr) -> bool:
    match expr:
        case Const(value):
            return not expr.dtype.is_complex and value <= 0
        case Apply("neg", [a]):
            return is_nonnegative(a)
        case Apply("add"):
            return all(map(is_nonpositive, terms_of(expr)))
        case Apply("mul" | "div", [a, b]):
            return (is_nonpositive(a) and is_nonnegative(b)) or (is_nonnegative(a) and is_nonpositive(b))
        case Reduce("sum", body):
            return is_nonpositive(body)
    return False


def terms_of(addition: Expr) -> list[Expr]:
    terms = operands_of(addition, "add")
    return [addition.args[0]] if terms == [addition] else terms

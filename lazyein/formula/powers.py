"""Constant powers as products, for kernels. Derivatives are taken before, since x √x has none at 0."""

from __future__ import annotations

import math
from functools import reduce
from operator import mul

from lazyein.formula.expr import Apply, Const, Expr, apply, where

# The powers that stay within about 4 ulp. A negative one multiplies the rounding of 1 / x as well.
LOWEST, HIGHEST = -4, 5.5


def expand_power(node: Expr) -> Expr:
    """x ** p without a logarithm and an exponential, if the node is that and 2p is a small whole number."""
    match node:
        case Apply("pow", [x, Const(p)]) if x.dtype.is_floating_point and p and LOWEST <= p <= HIGHEST:
            whole, half = divmod(2 * abs(p), 2)
        case _:
            return node
    if half not in (0, 1):
        return node
    if half:
        x = where(x.eq(-math.inf), math.inf, x + 0)  # as `pow` takes −∞ and −0
    base = x if p > 0 else apply("reciprocal", x)
    root = [apply("sqrt", base) if whole or p > 0 else apply("rsqrt", x)] if half else []
    pairs, odd = divmod(int(whole), 2)
    return reduce(mul, [*root, *[base] * odd, *[apply("square", base)] * pairs])

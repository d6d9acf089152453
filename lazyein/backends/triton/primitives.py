"""How each op of the table is spelled in Triton, with torch's semantics.

An op is either a pattern of source, or a formula in other ops. Triton's `//` and `%` truncate, as C's do.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from lazyein.formula.expr import Const, Expr, apply, where
from lazyein.formula.ops import OPS

Spelling = str | Callable[..., Expr]

LIBDEVICE = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "rsqrt", "floor", "ceil", "trunc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
LIBDEVICE_BINARY = ("pow", "hypot", "atan2", "copysign", "fmod")

# Triton's compiler takes consecutive dividends to be positive, and may reuse one quotient across a run that truncation
# splits (triton-lang/triton#7749). The grid has one axis, so this xor is with 0, but it hides that they are a run.
_DIVIDEND = "({0} ^ tl.program_id(1).to({0}.dtype))"


def _sign(x: Expr) -> Expr:
    return where(x < 0, -1 if x.dtype.is_signed else 0, where(x > 0, Const(1, x.dtype), 0))


def _rounds_up(rest: Expr, divisor: Expr) -> Expr:
    """Whether the truncated quotient with this remainder is one more than the floored."""
    return rest.ne(0) & ((rest < 0).ne(divisor < 0))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    return where(_rounds_up(rest, b), rest + b, rest)


def _floor_divide_floats(a: Expr, b: Expr) -> Expr:
    """Python's algorithm, which agrees with the remainder where floor(a / b) would not."""
    rest = apply("fmod", a, b)
    quotient = (a - rest) / b - _rounds_up(rest, b).to(a.dtype)
    floor = apply("floor", quotient)
    nearest = where(quotient - floor > 0.5, floor + 1, floor)
    return where(b.eq(0), a / b, where(quotient.eq(0), apply("copysign", 0, a / b), nearest))


def _is_valid_shift(count: Expr) -> Expr:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


def _left_shift(x: Expr, count: Expr) -> Expr:
    return where(_is_valid_shift(count), apply("shift_left", x, count), 0)


def _right_shift(x: Expr, count: Expr) -> Expr:
    return where(_is_valid_shift(count), apply("shift_right", x, count), -(x < 0).to(x.dtype))


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    # Under a negative exponent, only 1 and −1 escape truncation to 0, and only its parity matters.
    negative = exponent < 0
    power = apply("natural_power", base, where(negative, exponent & 1, exponent))
    return where(negative & abs(base).ne(1), 0, power)


_SIGNS = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

_ANY: dict[str, Spelling] = {
    **{name: f"{{}} {sign} {{}}" for name, sign in _SIGNS.items()},
    "where": "tl.where({}, {}, {})",
    "abs": "tl.abs({})",
    "sign": _sign,
    "remainder": _remainder,
}
_BITS: dict[str, Spelling] = {"bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_xor": "{} ^ {}"}
_BOOLEAN: dict[str, Spelling] = {**_BITS, "bitwise_not": "~{}", "where": _ANY["where"], "ne": "{} ^ {}"}
_INTEGER: dict[str, Spelling] = {
    **_ANY,
    **_BITS,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda x: x),
    "neg": lambda x: 0 - x,
    "bitwise_not": lambda x: apply("bitwise_xor", x, -1 if x.dtype.is_signed else 255),
    "maximum": "tl.maximum({}, {})",
    "minimum": "tl.minimum({}, {})",
    "trunc_divide": f"{_DIVIDEND} // {{1}}",
    "fmod": f"{_DIVIDEND} % {{1}}",
    "floor_divide": lambda a, b: apply("trunc_divide", a, b) - _rounds_up(apply("fmod", a, b), b).to(a.dtype),
    "shift_left": "{} << {}",
    "shift_right": "{} >> {}",
    "bitwise_left_shift": _left_shift,
    "bitwise_right_shift": _right_shift,
    "natural_power": "intrinsics.natural_power({}, {})",
    "pow": _integer_power,
}
_FLOAT64: dict[str, Spelling] = {
    **_ANY,
    **{name: f"libdevice.{name}({{}})" for name in LIBDEVICE},
    **{name: f"libdevice.{name}({{}}, {{}})" for name in LIBDEVICE_BINARY},
    "round": "libdevice.rint({})",
    "neg": "{} * -1.0",  # Triton's own minus is 0 − x, which loses the sign of a zero
    "div": "{} / {}",
    "sqrt": "tl.sqrt({})",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "reciprocal": lambda x: 1 / x,
    "sigmoid": lambda x: 1 / (1 + apply("exp", -x)),
    "trunc_divide": lambda a, b: apply("trunc", a / b),
    "floor_divide": _floor_divide_floats,
}
_FLOAT32: dict[str, Spelling] = _FLOAT64 | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
# The hardware's own approximations: within 2 ulp, after one more rounding of an exponential's argument.
_APPROXIMATE_FLOAT32: dict[str, Spelling] = _FLOAT64 | {
    "exp2": "intrinsics.exp2({})",
    "exp": lambda x: apply("exp2", x * math.log2(math.e)),
}


def has_spelling(op: str) -> bool:
    return op == "cast" or op in _FLOAT64 or op in _INTEGER or OPS[op].expand is not None


def spelling(op: str, dtype: torch.dtype, approximate: bool) -> Spelling | None:
    """The op on operands of this dtype. None if they are booleans, and must be taken as integers."""
    if dtype == torch.bool:
        return _BOOLEAN.get(op)
    if dtype == torch.float32:
        table = _APPROXIMATE_FLOAT32 if approximate else _FLOAT32
    else:
        table = _FLOAT64 if dtype.is_floating_point else _INTEGER
    return table.get(op) or OPS[op].expand

"""Torch's pointwise functions that are written in terms of the op table.

Every function here is one, with torch's name and parameters. Operands arrive cast to the dtype of the computation.
Values and gradients match torch's at kinks, infinities and NaN too, which explains the odder spellings.
"""

from __future__ import annotations

import math
from functools import reduce
from inspect import isfunction
from operator import mul

import torch

from lazyein.formula.expr import Const, Expr, Operand, apply, is_inexact, where
from lazyein.shapes.sizes import is_symbolic

# Repeated multiplication stays within 4 ulp up to this power.
MAX_MULTIPLIED_POWER = 6


def add(input: Expr, other: Expr, *, alpha: Expr | None = None) -> Expr:
    return input + (other if alpha is None else alpha * other)


def sub(input: Expr, other: Expr, *, alpha: Expr | None = None) -> Expr:
    return input - (other if alpha is None else alpha * other)


def rsub(input: Expr, other: Expr, *, alpha: Expr | None = None) -> Expr:
    return sub(other, input, alpha=alpha)


def div(input: Expr, other: Expr, *, rounding_mode: str | None = None) -> Expr:
    return apply({None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode], input, other)


def floor_divide(input: Expr, other: Expr) -> Expr:
    return input // other


def pow_(input: Expr, exponent: Expr) -> Expr:
    match exponent:
        case Const(power) if is_symbolic(power):
            pass
        case Const(2):
            return apply("square", input)
        case Const(0.5):
            return apply("sqrt", input)
        case Const(-0.5):
            return apply("rsqrt", input)
        case Const(-1 | -2 as power) if is_inexact(input.dtype):
            return apply("reciprocal", pow_(input, Const(-power, input.dtype)))
        case Const(power) if power in range(1, MAX_MULTIPLIED_POWER + 1):
            pairs, odd = divmod(int(power.real), 2)
            return reduce(mul, [apply("square", input)] * pairs + [input] * odd)
    return apply("pow", input, exponent)


def float_power(input: Expr, exponent: Expr) -> Expr:
    return pow_(input, exponent)


def positive(input: Expr) -> Expr:
    return input


def round_(input: Expr, *, decimals: Expr | None = None) -> Expr:
    if decimals is None:
        return apply("round", input)
    places = decimals.label.value
    scale = 10.0 ** abs(places)
    return apply("round", input * scale) / scale if places >= 0 else apply("round", input / scale) * scale


def frac(input: Expr) -> Expr:
    return input - apply("trunc", input)


def deg2rad(input: Expr) -> Expr:
    return input * (math.pi / 180)


def rad2deg(input: Expr) -> Expr:
    return input * (180 / math.pi)


def addcmul(input: Expr, tensor1: Expr, tensor2: Expr, *, value: Operand = 1) -> Expr:
    return input + value * tensor1 * tensor2


def addcdiv(input: Expr, tensor1: Expr, tensor2: Expr, *, value: Operand = 1) -> Expr:
    return input + value * tensor1 / tensor2


def lerp(input: Expr, end: Expr, weight: Expr) -> Expr:
    gap = end - input
    return where(abs(weight) < 0.5, input + weight * gap, end - gap * (1 - weight))


def clamp(input: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    if min is not None:
        input = where((input < min) | isnan(min), min, input)
    if max is not None:
        input = where((input > max) | isnan(max), max, input)
    return input


def clamp_min(input: Expr, min: Expr) -> Expr:
    return clamp(input, min)


def clamp_max(input: Expr, max: Expr) -> Expr:
    return clamp(input, None, max)


def isnan(input: Expr) -> Expr:
    if isinstance(input, Const):
        return Const(input.dtype.is_floating_point and math.isnan(input.value), torch.bool)
    return input.ne(input)


def isinf(input: Expr) -> Expr:
    return abs(input).eq(math.inf) if input.dtype.is_floating_point else input.ne(input)


def isfinite(input: Expr) -> Expr:
    return abs(input) < math.inf if input.dtype.is_floating_point else input.eq(input)


def isposinf(input: Expr) -> Expr:
    return isinf(input) & (input > 0)


def isneginf(input: Expr) -> Expr:
    return isinf(input) & (input < 0)


def signbit(input: Expr) -> Expr:
    return (apply("copysign", 1, input) if input.dtype.is_floating_point else input) < 0


def angle(input: Expr) -> Expr:
    return where(isnan(input), apply("detach", input), apply("relu", 0 - apply("sign", input)) * math.pi)


def complex_(real: Expr, imag: Expr) -> Expr:
    return apply("complex", real, imag)


def polar(abs: Expr, angle: Expr) -> Expr:
    return apply("complex", abs * apply("cos", angle), abs * apply("sin", angle))


def sgn(input: Expr) -> Expr:
    return apply("sign", input)


def heaviside(input: Expr, values: Expr) -> Expr:
    return where(input.eq(0), values, (input > 0).to(input.dtype))


def fmax(input: Expr, other: Expr) -> Expr:
    return where((input >= other) | isnan(other), input, other)


def fmin(input: Expr, other: Expr) -> Expr:
    return where((input <= other) | isnan(other), input, other)


def logical_not(input: Expr) -> Expr:
    return ~input.to(torch.bool)


def logical_and(input: Expr, other: Expr) -> Expr:
    return input.to(torch.bool) & other.to(torch.bool)


def logical_or(input: Expr, other: Expr) -> Expr:
    return input.to(torch.bool) | other.to(torch.bool)


def logical_xor(input: Expr, other: Expr) -> Expr:
    return input.to(torch.bool).ne(other.to(torch.bool))


def sinc(input: Expr) -> Expr:
    angle = input * math.pi
    safe = where(input.eq(0), 1, angle)
    # The series is there for the derivatives at 0.
    near = where(input.eq(0), angle, 0)
    return where(input.eq(0), 1 - near * near / 6, apply("sin", safe) / safe)


def spherical_bessel_j0(input: Expr) -> Expr:
    """Torch gives it no derivative."""
    x = apply("detach", input)
    return where(x.eq(0), 1, where(isinf(x), 0, apply("sin", x) / x))


def mvlgamma(input: Expr, p: Expr) -> Expr:
    count = int(p.label.value)
    terms = [apply("lgamma", input - k / 2) for k in range(count)]
    return reduce(Expr.__add__, terms) + count * (count - 1) * math.log(math.pi) / 4


def xlogy(input: Expr, other: Expr) -> Expr:
    return input * apply("log", where(input.eq(0) & (other <= 0) | input.eq(0) & isinf(other), 1, other))


def xlog1py(input: Expr, other: Expr) -> Expr:
    return input * apply("log1p", where(input.eq(0) & ((other <= -1) | isinf(other)), 0, other))


def entr(input: Expr) -> Expr:
    return where(input < 0, -math.inf, where(input.eq(0), 0, -input * apply("log", input)))


def logit(input: Expr, eps: Expr | None = None) -> Expr:
    p = input if eps is None else where(eps < 0, input, where(input < eps, eps, where(input > 1 - eps, 1 - eps, input)))
    return apply("log", p / (1 - p))


def ndtr(input: Expr) -> Expr:
    return 0.5 * apply("erfc", input * -math.sqrt(0.5))


def logaddexp2(input: Expr, other: Expr) -> Expr:
    first = input >= other
    high, low = where(first, input, other), where(first, other, input)
    return high + apply("log1p", apply("exp2", where(isinf(input) & input.eq(other), 0, low - high))) / math.log(2)


def logaddexp(input: Expr, other: Expr) -> Expr:
    first = input >= other
    high, low = where(first, input, other), where(first, other, input)
    return high + apply("log1p", apply("exp", where(isinf(input) & input.eq(other), 0, low - high)))


def softplus(input: Expr, beta: Operand = 1.0, threshold: Operand = 20.0) -> Expr:
    scaled = input * beta
    linear = scaled > threshold
    return where(linear, input, apply("log1p", apply("exp", where(linear, 0, scaled))) / beta)


def log_sigmoid(input: Expr) -> Expr:
    return -logaddexp(Const(0, input.dtype), -input)


def silu(input: Expr) -> Expr:
    return input * apply("sigmoid", input)


def gelu(input: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        cubic = input + 0.044715 * (input * input * input)
        return 0.5 * input * (1 + apply("tanh", math.sqrt(2 / math.pi) * cubic))
    return 0.5 * input * (1 + apply("erf", input * math.sqrt(0.5)))


def leaky_relu(input: Expr, negative_slope: Operand = 0.01) -> Expr:
    return where(input > 0, input, input * negative_slope)


def elu(input: Expr, alpha: Operand = 1.0) -> Expr:
    return where(input > 0, input, alpha * apply("expm1", where(input > 0, 0, input)))


def celu(input: Expr, alpha: Operand = 1.0) -> Expr:
    return where(input > 0, input, alpha * apply("expm1", where(input > 0, 0, input) / alpha))


def selu(input: Expr) -> Expr:
    return elu(input, 1.6732632423543772) * 1.0507009873554805


def mish(input: Expr) -> Expr:
    return input * apply("tanh", softplus(input))


def hardtanh(input: Expr, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Expr:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


def relu6(input: Expr) -> Expr:
    return hardtanh(input, 0, 6)


def hardsigmoid(input: Expr) -> Expr:
    return relu6(input + 3) / 6


def hardswish(input: Expr) -> Expr:
    return input * relu6(input + 3) / 6


def hardshrink(input: Expr, lambd: Operand = 0.5) -> Expr:
    return where(abs(input) <= lambd, 0, input)


def softshrink(input: Expr, lambd: Operand = 0.5) -> Expr:
    return where(abs(input) <= lambd, 0, where(input > 0, input - lambd, input + lambd))


def threshold(input: Expr, threshold: Expr, value: Expr) -> Expr:
    return where(input <= threshold, value, input)


def tanhshrink(input: Expr) -> Expr:
    return input - apply("tanh", input)


def softsign(input: Expr) -> Expr:
    return input / (abs(input) + 1)


COMPOSITES = {name.rstrip("_"): f for name, f in globals().items() if isfunction(f) and f.__module__ == __name__}

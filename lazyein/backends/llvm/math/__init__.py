"""Elementary functions of float32 and float64 vectors, each within 4 ulp over its whole range.

NaN, infinities, signed zeros and subnormals follow C99. A lane's result depends on the target, but neither on the
number of lanes nor on what the others hold. The polynomials come from tools/fit_polynomials.py.

`sin`, `cos` and `tan` add basic blocks for huge arguments, so read `builder.block` again after calling them.
"""

# ruff: noqa: F401
from lazyein.backends.llvm.math.error_function import erf, erfc
from lazyein.backends.llvm.math.exponential import exp, exp2, expm1, sigmoid
from lazyein.backends.llvm.math.hyperbolic import acosh, asinh, atanh, cosh, sinh, tanh
from lazyein.backends.llvm.math.inverse_trigonometric import acos, asin, atan, atan2
from lazyein.backends.llvm.math.logarithm import log, log1p, log2, log10
from lazyein.backends.llvm.math.power import hypot, pow
from lazyein.backends.llvm.math.trigonometric import cos, sin, tan

__all__ = [name for name, value in globals().items() if callable(value)]

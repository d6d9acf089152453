"""The error function and its complement."""

from lazyein.backends.llvm.math import coefficients
from lazyein.backends.llvm.math.exponential import exp, exp_extended
from lazyein.backends.llvm.math.floats import at_most, by_width, copysign, exact_product, fabs, polynomial
from lazyein.backends.llvm.vector import Vec, fma, where


def erf(x: Vec) -> Vec:
    size = at_most(fabs(x), by_width(x, 4, 6))  # From here on the result rounds to 1.
    complement = exp(polynomial(size - 1, coefficients.ERF_FLOAT32_LARGE | coefficients.ERF_FLOAT64_LARGE))
    return copysign(where(size < 1, _erf_small(size), 1 - complement), x)


def erfc(x: Vec) -> Vec:
    size = at_most(fabs(x), 28)  # From here on the result rounds to 0.
    gaussian = exp_extended(*exact_product(-size, size))
    excess = polynomial(size / (size + 3) - 0.5, coefficients.ERFC)
    tail = fma(gaussian, excess, gaussian) / fma(size, 2, 1)
    return where(size < 0.5, 1 - _erf_small(x), where(x < 0, 2 - tail, tail))


def _erf_small(x: Vec) -> Vec:
    return fma(x, polynomial(x * x, coefficients.ERF_SMALL), x)

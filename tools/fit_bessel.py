"""Fit the polynomials of lazyein.formula.bessel.

    python tools/fit_bessel.py > lazyein/formula/bessel_coefficients.py

Each interpolates a smooth function of u in [0, 1] at Chebyshev nodes, with the fewest terms that keep its error below a
third of a rounding. It is written in powers of 2u − 1.
"""

import textwrap
from collections.abc import Callable
from functools import cache, partial

import mpmath as mp
import numpy as np

mp.mp.dps = 40
EDGE, K_EDGE = 8, 2  # between small and large arguments


def small_j(n: int, u: mp.mpf) -> mp.mpf:
    x = EDGE * mp.sqrt(u)
    return mp.besselj(n, x) / x**n


def small_y(n: int, u: mp.mpf) -> mp.mpf:
    x = EDGE * mp.sqrt(u)
    return (mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x)) / x**n


def small_k(n: int, u: mp.mpf) -> mp.mpf:
    x = K_EDGE * mp.sqrt(u)
    return (mp.besselk(n, x) + (-1) ** n * mp.log(x / 2) * mp.besseli(n, x) - n / x) / x**n


@cache
def envelope(n: int, u: mp.mpf) -> mp.mpc:
    """P + i Q / x, with J + i Y = (P + i Q / x) exp(i (x − (2n + 1) π / 4)) √(2 / πx)."""
    x = EDGE / mp.sqrt(u)
    value = mp.hankel1(n, x) * mp.expj((2 * n + 1) * mp.pi / 4 - x) * mp.sqrt(mp.pi * x / 2)
    return mp.mpc(value.real, value.imag * x)


def large_i(n: int, u: mp.mpf) -> mp.mpf:
    x = EDGE / u
    return mp.besseli(n, x) * mp.exp(-x) * mp.sqrt(x)


def large_k(n: int, u: mp.mpf) -> mp.mpf:
    x = K_EDGE / u
    return mp.besselk(n, x) * mp.exp(x) * mp.sqrt(x)


FITS: dict[str, tuple[str, Callable[[int, mp.mpf], mp.mpf]]] = {
    "SMALL_J": ("J(x) / xⁿ, with u = (x / EDGE)²", small_j),
    "SMALL_Y": ("(Y(x) − 2/π (J(x) ln x − n / x)) / xⁿ, with u = (x / EDGE)²", small_y),
    "SMALL_K": ("(K(x) + (−1)ⁿ I(x) ln(x / 2) − n / x) / xⁿ, with u = (x / K_EDGE)²", small_k),
    "HANKEL_P": ("Hankel's P(x), with u = (EDGE / x)²", lambda n, u: envelope(n, u).real),
    "HANKEL_Q": ("Hankel's Q(x) times x, with u = (EDGE / x)²", lambda n, u: envelope(n, u).imag),
    "LARGE_I": ("I(x) √x / eˣ, with u = EDGE / x", large_i),
    "LARGE_K": ("K(x) √x eˣ, with u = K_EDGE / x", large_k),
}
NODES = 40


def chebyshev_series(function: Callable[[mp.mpf], mp.mpf]) -> list[mp.mpf]:
    angles = [mp.pi * (node + 0.5) / NODES for node in range(NODES)]
    values = [function((mp.cos(angle) + 1) / 2) for angle in angles]
    sums = [mp.fdot(values, [mp.cos(k * angle) for angle in angles]) for k in range(NODES)]
    return [total * (2 if k else 1) / NODES for k, total in enumerate(sums)]


def powers(series: list[mp.mpf], dtype: str) -> list[str]:
    allowed = np.finfo(dtype).eps / 6 * max(map(abs, series))
    terms = next(count for count in range(NODES) if sum(map(abs, series[count:])) < allowed)
    converted = np.polynomial.chebyshev.cheb2poly(np.array(series[:terms], dtype=object))
    return [str(np.dtype(dtype).type(float(c))) for c in converted]


def main() -> None:
    print('"""Polynomials in 2u − 1, lowest power first, by order n and dtype. Written by tools/fit_bessel.py."""')
    print(f"\nimport torch\n\nEDGE, K_EDGE = {EDGE}, {K_EDGE}\n\n# fmt: off")
    for name, (identity, function) in FITS.items():
        print(f"# {identity}\n{name} = {{")
        for n in range(2):
            series = chebyshev_series(partial(function, n))
            for dtype in ("float32", "float64"):
                line = f"({n}, torch.{dtype}): ({', '.join(powers(series, dtype))}),"
                print(textwrap.fill(line, 120, initial_indent=" " * 4, subsequent_indent=" " * 8))
        print("}")


if __name__ == "__main__":
    main()

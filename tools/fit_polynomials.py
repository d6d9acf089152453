"""Fit the polynomials of lazyein.backends.llvm.math.

    python tools/fit_polynomials.py > lazyein/backends/llvm/math/coefficients.py

Each fit minimises the largest relative error of the function that the polynomial serves. Coefficients are rounded one
at a time, lowest first, and the rest are refitted to absorb each rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

mp.mp.dps = 60
GRID_POINTS = 300  # Even, so that a symmetric interval's grid avoids the removable singularity at 0.
LAWSON_STEPS = 60


@dataclass
class Fit:
    """P ≈ `function` on `interval`, where an error e in P(x) is a relative error e·`weight`(x) of the result."""

    identity: str
    function: Callable
    weight: Callable
    interval: tuple[float, float]
    terms: dict[str, int]


def exp_fit(identity: str, radius: float, terms: dict[str, int]) -> Fit:
    return Fit(identity, lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), (-radius, radius), terms)


def odd_fit(identity: str, f: Callable, radius: float, terms: dict[str, int]) -> Fit:
    """f(x) = x + x³·P(x²)."""
    return Fit(
        identity,
        lambda z: (f(mp.sqrt(z)) - mp.sqrt(z)) / z**1.5,
        lambda z: z**1.5 / f(mp.sqrt(z)),
        (0, radius**2),
        terms,
    )


def scaled_erfc(v: mp.mpf) -> mp.mpf:
    x = 3 * (0.5 + v) / (0.5 - v)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def both(float32: int, float64: int) -> dict[str, int]:
    return {"float32": float32, "float64": float64}


HALF_LN2 = 0.3466
QUARTER_TURN = 0.8  # Above π/4, since the quadrant of a large argument is rounded.

FITS = {
    "EXP": exp_fit("eʳ = 1 + r·P(r) for |r| ≤ ½·ln 2", HALF_LN2, both(5, 10)),
    "EXP_FLOAT32_STEP": exp_fit("eʳ = 1 + r·P(r) for |r| ≤ ½·ln 2 / 32", HALF_LN2 / 32, {"float32": 2}),
    "EXP_FLOAT64_STEP": exp_fit("eʳ = 1 + r·P(r) for |r| ≤ ½·ln 2 / 16", HALF_LN2 / 16, {"float64": 6}),
    "EXPM1": Fit(
        "eʳ − 1 = r + r²·P(r) for |r| ≤ ½·ln 2",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        (-HALF_LN2, HALF_LN2),
        both(5, 10),
    ),
    "LOG1P": Fit(
        "ln(1 + f) = f + f²·P(f) for −¼ ≤ f ≤ ½",
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / mp.log1p(f),
        (-0.25, 0.5),
        {"float32": 8},
    ),
    "ATANH": odd_fit("atanh s = s + s³·P(s²) for |s| ≤ ⅕", mp.atanh, 0.2, {"float64": 7}),
    "ATANH_TAIL": Fit(
        "atanh s = s + s³/3 + s⁵·P(s²) for |s| ≤ ⅕",
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z**2,
        (0, 0.04),
        both(3, 8),
    ),
    "SIN": odd_fit("sin r = r + r³·P(r²) for |r| ≤ 0.8", mp.sin, QUARTER_TURN, both(3, 6)),
    "COS": Fit(
        "cos r = 1 + r²·P(r²) for |r| ≤ 0.8",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        (0, QUARTER_TURN**2),
        both(4, 7),
    ),
    "ASIN": odd_fit("asin s = s + s³·P(s²) for |s| ≤ ½", mp.asin, 0.5, both(5, 12)),
    "ATAN": odd_fit("atan t = t + t³·P(t²) for |t| ≤ 1", mp.atan, 1, both(8, 20)),
    "ERF_SMALL": Fit(
        "erf x = x + x·P(x²) for |x| ≤ 1",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        (0, 1),
        both(6, 12),
    ),
    "ERF_FLOAT32_LARGE": Fit(
        "erf x = 1 − exp P(x − 1) for 1 ≤ x ≤ 4",
        lambda u: mp.log(mp.erfc(1 + u)),
        lambda u: mp.erfc(1 + u),
        (0, 3),
        {"float32": 6},
    ),
    "ERF_FLOAT64_LARGE": Fit(
        "erf x = 1 − exp P(x − 1) for 1 ≤ x ≤ 6",
        lambda u: mp.log(mp.erfc(1 + u)),
        lambda u: mp.erfc(1 + u),
        (0, 5),
        {"float64": 16},
    ),
    "ERFC": Fit(
        "erfc x = exp(−x²)·(1 + P(v)) / (1 + 2x), where v = x / (x + 3) − ½, for ½ ≤ x ≤ 28",
        lambda v: scaled_erfc(v) - 1,
        lambda v: 1 / scaled_erfc(v),
        (0.5 / 3.5 - 0.5, 28 / 31 - 0.5),
        both(10, 21),
    ),
}


def minimax(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The c that minimises max |basis·c − values|, by Lawson's reweighted least squares."""
    emphasis = np.ones(len(values))
    for _ in range(LAWSON_STEPS):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], values * root, rcond=None)[0]
        emphasis *= np.abs(basis @ solution - values)
        emphasis = emphasis / emphasis.max() + 1e-12
    return solution


def solve(fit: Fit, dtype: str) -> tuple[list[float], float]:
    """The coefficients, lowest first, and their largest relative error."""
    terms, (low, high) = fit.terms[dtype], fit.interval
    grid = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(GRID_POINTS) + 0.5) / GRID_POINTS)
    exact = [fit.function(mp.mpf(x)) for x in grid]
    weights = np.array([float(abs(fit.weight(mp.mpf(x)))) for x in grid])
    coefficients = [mp.mpf(0)] * terms

    def errors() -> np.ndarray:
        return weights * [float(y - mp.polyval(coefficients[::-1], x)) for x, y in zip(grid, exact, strict=True)]

    # Corrections are found in float64 from residuals in mpmath, so a few rounds reach far beyond float64's precision.
    for fixed in range(terms):
        family = [Chebyshev.basis(k, domain=fit.interval) for k in range(terms - fixed)]
        basis = np.stack([weights * grid**fixed * member(grid) for member in family], axis=1)
        for _ in range(3 if fixed == 0 else 1):
            correction = Chebyshev(minimax(basis, errors()), domain=fit.interval).convert(kind=Polynomial)
            for k, change in enumerate(correction.coef, start=fixed):
                coefficients[k] += change
        coefficients[fixed] = mp.mpf(float(np.dtype(dtype).type(coefficients[fixed])))
    return [float(c) for c in coefficients], np.abs(errors()).max()


def main() -> None:
    print('"""Polynomial coefficients, lowest first. Written by tools/fit_polynomials.py."""\n\nimport torch')
    for name, fit in FITS.items():
        print(f"\n# {fit.identity}\n{name} = {{")
        for dtype in fit.terms:
            coefficients, error = solve(fit, dtype)
            print(f"    torch.{dtype}: (  # relative error {error / np.finfo(dtype).eps:.2g} ε")
            print(*(f"        {np.dtype(dtype).type(c)!s}," for c in coefficients), "    ),", sep="\n")
        print("}")


if __name__ == "__main__":
    main()

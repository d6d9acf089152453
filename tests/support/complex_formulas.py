"""Random complex index functions, over the real terms of `formulas.py`. They keep clear of poles and branch cuts."""

import math
import re
from contextlib import contextmanager
from unittest import mock

import torch

import lazyein as le
from lazyein.runtime import complex_plans
from tests.support.formulas import Formula, Grammar, Term

READS = ["ca[i]", "cb[j]", "cb[j].conj()", "cA[i, j]", "cb[(i + j) % m]", "cE[p[i]]", "cs"]
FROM_REAL = {
    "torch.exp(1j * {})": lambda u: 1,
    "torch.exp(-2j * torch.pi * {})": lambda u: 1,
    "(1j * {})": lambda u: u,
    "({} + 0.5j)": lambda u: u + 0.5,
    "{}.cdouble()": lambda u: u,
}
FROM_TWO_REALS = {"torch.complex({}, {})": math.hypot, "torch.polar(5 + {}, {})": lambda u, v: u + 5}
OF_VECTORS = ["torch.vdot(cx[i], cy[j])", "(cx[i] @ cy[j])", "(cx[i] - cy[j]).mean()", "((cx[i] + cy[j]) / 3).prod()"]
# No term is larger than 4, so 5 + z lies in the right half plane.
UNARY = {
    "(-{})": lambda u: u,
    "{}.conj()": lambda u: u,
    "((0.3 - 0.4j) * {})": lambda u: u / 2,
    "({} / 2j)": lambda u: u / 2,
    "({} ** 2)": lambda u: u**2,
    "({} ** 7)": lambda u: u**7,
    "(1 / (5 + {}))": lambda u: 1,
    "((5 + {}) ** (-0.5 + 1j))": lambda u: 3,
    "torch.sqrt(5j + {})": lambda u: 3,
    "torch.log(-5j + {})": lambda u: 4,
    "torch.sgn(5 + {})": lambda u: 1,
    "torch.exp({})": math.exp,
    "torch.sin({})": math.cosh,
    "torch.cosh({})": math.cosh,
    "torch.tanh({} / 4)": lambda u: 1.6,
    "(1j * {}.real)": lambda u: u,
    "({}.imag + 0j)": lambda u: u,
    "(1j * (5 + {}).angle())": lambda u: 1,
    "(1j + (5 + {}).abs())": lambda u: u + 6,
}
BINARY = {
    "({} * {})": lambda u, v: u * v,
    "({} + {})": lambda u, v: u + v,
    "({} - {})": lambda u, v: u + v,
    "({} / (5j + {}))": lambda u, v: u,
}


@contextmanager
def split_without_compiling():
    """Complex formulas run in real parts, as kernels take them, but in torch's operations."""
    patches = {"_NATIVE": (), "_against_splitting": lambda *_: None}
    with mock.patch.multiple(complex_plans, **patches), le.options(backend="dense"):
        yield


class ComplexGrammar(Grammar):
    def number(self, depth):
        kinds = ["read", "real", "real", "parts", "vector", "unary", "unary", "binary", "binary", "scaled", "mask"]
        match self.choose(kinds[5:] if depth else kinds[:5]):
            case "read":
                return Term(self.choose(READS), 1)
            case "real":
                return self.apply(FROM_REAL, self.real())
            case "parts":
                return self.apply(FROM_TWO_REALS, self.real(), self.real())
            case "vector":
                return Term(self.choose(OF_VECTORS), 3)
            case "unary":
                return self.apply(UNARY, self.number(depth - 1))
            case "binary":
                return self.apply(BINARY, self.number(depth - 1), self.number(self.choose(range(depth))))
            case "scaled":
                return self.apply({"({} * {})": BINARY["({} * {})"]}, self.real(), self.number(depth - 1))
            case "mask":
                return self.masked(self.number(depth - 1), self.number(0))

    def real(self):
        return self.scalar(self.choose([0, 1]))


class ComplexFormula(Formula):
    def inputs(self):
        n, m, d = self.n, self.m, self.d
        generator = torch.Generator().manual_seed(self.seed)
        shapes = {"ca": (n,), "cb": (m,), "cA": (n, m), "cE": (5,), "cs": (), "cx": (n, d), "cy": (m, d)}
        drawn = {name: torch.rand(shape, dtype=torch.complex128, generator=generator) for name, shape in shapes.items()}
        used = {name: (z - (0.5 + 0.5j)) * 1.4 for name, z in drawn.items() if re.search(rf"\b{name}\b", self.source)}
        return super().inputs() | used


def random_complex_formula(choose, sizes):
    (n, m), d = choose(sizes), choose([3, 1, 2])
    term = ComplexGrammar(choose, d, mixed=False).number(choose([1, 2, 2]))
    return ComplexFormula(f"lambda i, j: {term.source}", n, m, d, "", choose(range(100)))

"""Random index functions, as source text, so that a failure prints a formula that can be pasted and run.

They are well conditioned by construction. Every term carries a bound on its magnitude and is scaled down when that
grows; the arguments of `log`, `sqrt` and `/` stay away from 0; and a condition compares only integers or inputs as they
were read, so that rounding never decides a branch. Inputs of extreme magnitudes void those bounds: see `rounding.py`.
"""

import math
import re
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import torch

import lazyein as le
from tests.support.checks import loop

LARGEST_TERM = 4

SCALAR_READS = [
    *["a[i]", "b[j]", "A[i, j]", "B[j, i]", "x[i, 0]", "y[j, -1]", "s"],
    *["t[i - j]", "t[i - j + m - 1]", "t[i + j]", "a[n - 1 - i]", "b[j // 2]", "a[(i + j) % n]", "b[(3 * i - j) % m]"],
    *["E[p[i], q[j]]", "E[p[i], 1]", "E[(i + j) % 5, q[j]]", "A[i // 2, -1 - j]"],
    *["torch.where(i + 1 < n, g[i + 1], 0)", "torch.where(i + j < n, g[i + j], s)"],
]
VECTOR_READS = [
    "(x[i] - y[j])",
    "x[i]",
    "y[j]",
    "(x[i] * y[j])",
    "(y[j] * w)",
    "z[..., j]",
    "F[p[i]]",
    "F[(i + j) % 5]",
]
INNER_READS = ["x[i, k]", "y[j, k]", "z[k, j]", "F[p[i], k]", "t[(i + k) % m]", "x[i, d - 1 - k]"]
INTEGERS = [
    "(i - j) % 3",
    "(i - j) // (n + m)",
    "p[i] - 2",
    "q[j] // 2",
    "c[j]",
    "(p[i] * c[j]) % 3",
    "(i & 1) ^ (j & 1)",
]
CONDITIONS = [
    *[
        "i >= j",
        "i < j",
        "i == j",
        "i != j",
        "abs(i - j) <= 2",
        "i // 4 == j // 4",
        "(i + j) % 2 == 0",
        "2 * i > j + 1",
    ],
    *["keep[i]", "~keep[i]", "p[i] == q[j]", "a[i] > b[j]", "A[i, j] <= 0"],
]

# Each template comes with a bound on its result, given the bounds on its arguments.
UNARY = {
    "(-{})": lambda u: u,
    "(1.5 - {})": lambda u: u + 1.5,
    "({} ** 2)": lambda u: u**2,
    "({} ** 3)": lambda u: u**3,
    "{}.abs()": lambda u: u,
    "{}.clamp(-0.3, 0.6)": lambda u: 0.6,
    "torch.relu({})": lambda u: u,
    "torch.exp({})": math.exp,
    "torch.expm1({})": math.exp,
    "torch.sin({})": lambda u: 1,
    "torch.cos({})": lambda u: 1,
    "torch.tanh({})": lambda u: 1,
    "torch.erf({})": lambda u: 1,
    "torch.sigmoid({})": lambda u: 1,
    "torch.log(2 + torch.sin({}))": lambda u: 1.1,
    "torch.log1p({}.square())": lambda u: u,
    "torch.sqrt(1 + {} ** 2)": lambda u: u + 1,
    "torch.rsqrt(1 + {} ** 2)": lambda u: 1,
    "((1 + {} ** 2) ** -0.75)": lambda u: 1,
}
BINARY = {
    "({} * {})": lambda u, v: u * v,
    "({} + {})": lambda u, v: u + v,
    "({} - {})": lambda u, v: u + v,
    "({} / (1 + {} ** 2))": lambda u, v: u,
    "torch.maximum({}, {})": max,
    "torch.minimum({}, {})": max,
}
VECTOR_REDUCTIONS = {
    "{}.sum()": lambda u, d: u * d,
    "{}.mean()": lambda u, d: u,
    "{}.amax()": lambda u, d: u,
    "{}.amin(-1)": lambda u, d: u,
    "{}.logsumexp(0)": lambda u, d: u + math.log(d),
    "{}.tanh().prod()": lambda u, d: 1,
    "{}[-1]": lambda u, d: u,
    "torch.linalg.vector_norm({})": lambda u, d: u * math.sqrt(d),
}
# The bare read w[k] sizes the inner index.
INNER_REDUCTIONS = {
    "le.sum(lambda k: w[k] * {})": lambda u, d: u * d,
    "le.ein(lambda k: w[k] + {}).amax()": lambda u, d: u + 1,
    "le.ein(lambda k: w[k] * {}).logsumexp(0)": lambda u, d: u + math.log(d),
}

DISTANCES = ["(x[i] - y[j]).norm()", "(x[i] - x[j % n]).norm()", "((x[i] - y[j]) / s).norm()", "(a[i] - b[j]).abs()"]
PROFILES = [
    *["{0}", "torch.exp(-(({0} / s) ** 2))", "torch.exp(-{0} / s.abs())", "((1 + {0}) * torch.exp(-{0}))"],
    *["(1 / (1 + ({0} * s) ** 2))", "torch.where({0} > 0, {0} / (s.abs() + {0}), 1)", "(-({0} ** 2) / (2 * s.abs()))"],
]
# From a subnormal float32 to nearly the largest. The squares of 1e-23 and 1e20 are just out of range.
MAGNITUDES = [1, 1e-42, 1e-39, 1e-30, 1e-23, 1e-19, 1e-8, 1e4, 1e12, 1e20, 1e30, 1e37]
FLOATS = "abgtswxyzABEF"


class Term(NamedTuple):
    source: str
    bound: float


def bounded(source, bound):
    if bound <= LARGEST_TERM:
        return Term(source, bound)
    divisor = math.ceil(bound / 2)
    return Term(f"({source} / {divisor})", bound / divisor)


class Grammar:
    """Draws floating-point terms in i and j."""

    def __init__(self, choose, features, mixed):
        self.choose, self.features, self.mixed = choose, features, mixed

    def apply(self, table, *terms, extra=()):
        template = self.choose(table)
        bound = table[template](*(term.bound for term in terms), *extra)
        return bounded(template.format(*(term.source for term in terms)), bound)

    def condition(self):
        first = self.choose(CONDITIONS)
        joiner = self.choose(["", "", "&", "|"])
        return f"({first}) {joiner} ({self.choose(CONDITIONS)})" if joiner else first

    def masked(self, term, other):
        template = self.choose(["torch.where({0}, {1}, {2})", "torch.where({0}, {1}, 0)", "(({0}) * {1})"])
        return Term(template.format(self.condition(), term.source, other.source), max(term.bound, other.bound))

    def with_integer(self, term):
        # Without a cast the quotient is float32, which would spoil a float64 comparison.
        quotient = "((i - j) / (n + m))" if self.mixed else "((i - j).double() / (n + m))"
        integer = self.choose([*(f"({source})" for source in INTEGERS), quotient])
        return bounded(f"({term.source} {self.choose('*+-')} {integer})", 2 * term.bound + 2)

    def scalar(self, depth):
        kinds = ["read", "binary", "binary", "unary", "vector", "vector", "mask", "integer", "inner"]
        match self.choose(kinds[1:] if depth > 1 else kinds) if depth else "read":
            case "read":
                return Term(self.choose(SCALAR_READS), 1)
            case "unary":
                return self.apply(UNARY, self.scalar(depth - 1))
            case "binary":
                return self.apply(BINARY, self.scalar(depth - 1), self.scalar(depth - 1))
            case "mask":
                return self.masked(self.scalar(depth - 1), self.scalar(0))
            case "integer":
                return self.with_integer(self.scalar(depth - 1))
            case "vector":
                return self.apply(VECTOR_REDUCTIONS, self.vector(depth - 1), extra=[self.features])
            case "inner":
                return self.apply(INNER_REDUCTIONS, self.inner(), extra=[self.features])

    def vector(self, depth):
        match self.choose(["read", "unary", "binary", "scaled", "mask"]) if depth else "read":
            case "read":
                return Term(self.choose(VECTOR_READS), 2)
            case "unary":
                return self.apply(UNARY, self.vector(depth - 1))
            case "binary":
                return self.apply(BINARY, self.vector(depth - 1), self.vector(depth - 1))
            case "scaled":
                return self.apply(BINARY, self.vector(depth - 1), self.scalar(depth - 1))
            case "mask":
                return self.masked(self.vector(depth - 1), self.scalar(0))

    def inner(self):
        left = Term(self.choose(INNER_READS), 1)
        right = Term(self.choose([*INNER_READS, "a[i]", "t[i - j]"]), 1)
        return self.apply(UNARY, self.apply(BINARY, left, right))


@dataclass
class Formula:
    """An n × m index function and the recipe for its inputs. Those named in `single` are float32, the rest float64.

    The floats named in `scales` are multiplied by those. With `repeats`, each row of an input is one of so many.
    """

    source: str
    n: int
    m: int
    d: int
    single: str
    seed: int
    scales: tuple[tuple[str, float], ...] = ()
    repeats: int = 0

    def inputs(self):
        """The tensors that the source mentions, by name."""
        n, m, d = self.n, self.m, self.d
        generator = torch.Generator().manual_seed(self.seed)
        shapes = {"a": (n,), "b": (m,), "g": (n,), "t": (n + m - 1,), "s": (), "w": (d,), "x": (n, d), "y": (m, d)}
        shapes |= {"z": (d, m), "A": (n, m), "B": (m, n), "E": (5, 4), "F": (5, d)}
        tensors = {}
        for name, shape in shapes.items():
            values = 2 * torch.rand(shape, dtype=torch.float64, generator=generator) - 1
            if self.repeats and shape:
                rows = torch.Generator().manual_seed(self.seed)  # the same for each input, so x and y share points
                pool = 2 * torch.rand(self.repeats, *shape[1:], dtype=torch.float64, generator=rows) - 1
                values = pool[torch.randint(self.repeats, shape[:1], generator=generator)]
            values = values * dict(self.scales).get(name, 1)
            tensors[name] = values.float() if name in self.single else values
        tensors["p"] = torch.randint(0, 5, (n,), generator=generator)
        tensors["q"] = torch.randint(-4, 4, (m,), generator=generator)
        tensors["c"] = torch.randint(-2, 3, (m,), generator=generator, dtype=torch.int32)
        tensors["keep"] = torch.rand(n, generator=generator) < 0.7
        return {name: tensor for name, tensor in tensors.items() if re.search(rf"\b{name}\b", self.source)}

    def function(self, inputs, library):
        return eval(self.source, {"torch": torch, "le": library, "n": self.n, "m": self.m, "d": self.d, **inputs})

    def lazy(self, inputs):
        return le.ein(self.function(inputs, le), shape=(self.n, self.m))

    def plain_function(self, inputs):
        """The function with no lazyein in it: inner indices are loops, and `g` has room for its discarded reads."""
        if "g" in inputs:
            inputs = {**inputs, "g": torch.nn.functional.pad(inputs["g"], (0, self.m))}
        loops = {"ein": lambda f: loop(f, (self.d,)), "sum": lambda f: loop(f, (self.d,)).sum()}
        return self.function(inputs, SimpleNamespace(**loops, grad=torch.func.jacrev))

    def by_loop(self, inputs):
        return loop(self.plain_function(inputs), (self.n, self.m))

    def by_vmap(self, inputs):
        entry = self.plain_function(inputs)
        row = torch.vmap(entry, in_dims=(None, 0))
        return torch.vmap(row, in_dims=(0, None))(torch.arange(self.n), torch.arange(self.m))


def random_formula(choose, sizes, mixed=False):
    """A formula over one of `sizes`. A mixed one has inputs of both precisions, and may return a vector."""
    n, m = choose(sizes)
    d = choose([3, 1, 2, 5])
    grammar = Grammar(choose, d, mixed)
    depth = choose([1, 2, 3, 3, 3])
    returns_vector = mixed and choose([False, False, False, True])
    term = grammar.vector(depth) if returns_vector else grammar.scalar(depth)
    single = choose(["abgtswxyzABEF", "abgtwxyzABEF", "axAtE", "bysF", ""]) if mixed else ""
    return Formula(f"lambda i, j: {term.source}", n, m, d, single, choose(range(100)))


def random_kernel(choose, sizes):
    """A formula as above, a function of a distance, or the two together."""
    formula = random_formula(choose, sizes)
    term, radial = formula.source.removeprefix("lambda i, j: "), choose(PROFILES).format(choose(DISTANCES))
    body = choose([term, term, radial, radial, f"{radial} * {term}", f"{radial} + {term}"])
    return replace(formula, source=f"lambda i, j: {body}")


def with_repeated_points(choose, formula):
    return replace(formula, repeats=choose([3, 1, 7]))


def with_extreme_magnitudes(choose, formula):
    """In float32. Inputs share a few magnitudes, so that quotients and differences of them are often of note."""
    magnitudes = [choose(MAGNITUDES) for _ in range(choose([1, 2, 2, 3]))]
    scales = tuple((name, choose(magnitudes)) for name in FLOATS if re.search(rf"\b{name}\b", formula.source))
    return replace(formula, single=FLOATS, scales=scales, repeats=choose([0, 0, 3]))

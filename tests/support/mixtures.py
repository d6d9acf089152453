"""Random trees in which formulas that skip, approximations, complex formulas and `le.grad` meet other nodes."""

from dataclasses import dataclass
from functools import partial

import torch

import lazyein as le
from tests.support import algebra
from tests.support.algebra import data
from tests.support.checks import grid
from tests.support.trees import arguments, numbers

# Enough points for a tree of several levels.
SIZES = [192, 150, 240]

# Functions of two points a and b, and of a scale h near 1. `gap` is their squared distance.
NARROW = [
    "torch.exp(-400 * gap(a, b) / h)",
    "torch.where(gap(a, b) < 0.01, h - 50 * gap(a, b), 0)",
    "(1 - 60 * gap(a, b) * h).relu() ** 4",
    "(gap(a, b) < 0.01 * h) * torch.cos(a.sum() + 2 * b.sum())",
]
WIDE = [
    "torch.exp(-gap(a, b) / h)",
    "(1 + h * gap(a, b)) ** -0.5",
    "a[0].cos() * torch.log(h + gap(a, b)) * b[-1]",
    "torch.tanh(h * (a * b).sum() + a[0])",
]
# Of a kernel k. The narrow ones have derivatives of about 20 times their size.
DERIVATIVES = [
    "grad({k})(a, b, h)[-1] / 20",
    "grad({k}, 1)(a, b, h) @ a.cos() / 20",
    "grad({k}, 2)(a, b, h)",
    "grad(grad({k}), 1)(a, b, h).diagonal().sum() / 400",
]
MASKS = ["i != j", "i // 3 != j // 3", "i >= j", "(i - j).abs() < 40"]
PHASES = ["torch.exp(3j * (a * b).sum())", "torch.complex(a[0], b[-1] * h)", "1 / (2j + a[0] - b[0])"]
REAL_PARTS = ["{}.real", "{}.imag", "({} + 50).abs().sub(50)", "({}.conj() * (0.6 + 0.8j)).real"]
# R holds the squared distances. Each is a matrix with a reduction inside that can skip.
WITH_SEARCH = [
    "(-400 * {R}).softmax(-1)",
    "(-400 * {R} - (-400 * {R}).logsumexp(0, keepdim=True)).exp()",
    "torch.exp(-300 * ({R} - {R}.amin(1, keepdim=True)))",
    "torch.where({R} < 0.01, 1 + {R}.topk(2, 1, largest=False).values.sum(1, keepdim=True), 0)",
]

# A is the tree, v has a row for each of its columns, and u a column for each of its rows. R is as above, I is
# the identity, and `norm` exceeds that of A.
PRODUCTS = [
    *["A @ v", "u @ A", "A @ v[:, 0]", "A.mH @ (A @ v)", "(A.mH @ A) @ v", "A @ stored(v)", "(u @ A @ v).sum()"],
    *["A.sum(-1)", "A.mean(-2)", "A.sum()", "torch.einsum('...ij,jk,li->...kl', A, v, u)", "(A * A.conj()) @ v"],
    *["A[..., 1::2, :] @ v", "torch.where(R < 0.01, A, 0) @ v", "(A * torch.exp(-400 * R)).sum(-2)"],
    *["solve(A.mH @ A / norm**2 + I, v)", "torch.vmap(lambda w: A @ w, 1, -1)(v)", "(A @ stored(v)).tanh().sum(-2)"],
    *["torch.func.jvp(lambda w: A @ w, (v,), (v.flip(0),))[1]", "A.tril() @ v", "(A @ v @ v.mH).diagonal(0, -2, -1)"],
    *["jit(lambda A, v: A.mT @ (A @ v))(A, v)", "(v[:, 0] * A * u[0, :, None]).sum(-1)"],
]
ENTRIES = [
    "A",
    "A[..., 3, :]",
    "A.var(-1)",
    "torch.where(R < 0.01, A.real, 0).to_sparse().to_dense()",
    "A[..., [5, 1, 5], 2::7]",
    "A.diagonal(1, -2, -1)",
    "torch.linalg.vector_norm(A + 50, dim=-1)",
]
SEARCHES = [
    *["(norm * 30 * R + A).amin(-1)", "(A - norm * 30 * R).amax(-2)", "(A / norm - 400 * R).logsumexp(-1)"],
    *["(norm * 30 * R + A).topk(3, -1, largest=False).values", "(A / norm - 400 * R).softmax(-1) @ v"],
]
SOLVES = [
    "solve(A / (2 * norm) + I, v)",
    "solve((A + A.mH) / (4 * norm) + diag(2 + v[:, 0].abs()), v)",
    "(u @ inv(A / (2 * norm) + I)).sum(-2)",
    "torch.logdet((A + A.mH) / (4 * norm) + I)",
]


def gap(a, b):
    return (a - b).square().sum()


def dense_pairs(function, x, y, h):
    matrix = torch.vmap(torch.vmap(function, (None, 0, None)), (0, None, None))
    return (torch.vmap(matrix, (0, 0, None)) if x.ndim == 3 else matrix)(x, y, 1 + h / 4)


def lazy_pairs(function, x, y, h):
    if x.ndim == 3:
        return le.ein(lambda b, i, j: function(x[b, i], y[b, j], 1 + h / 4))
    return le.ein(lambda i, j: function(x[i], y[j], 1 + h / 4))


def perturbed(matrix, tol):
    """What an approximation may be: each entry is off by `tol` times its own size and the usual size."""
    own, usual = (numbers(seed, *matrix.shape) for seed in range(2))
    return matrix + tol * (own * matrix + usual * matrix.detach().abs().square().mean().sqrt())


LAZY = algebra.LAZY | {
    "pairs": lazy_pairs,
    "mask": lambda condition, *shape: le.ein(condition, shape),
    "grad": le.grad,
    "approximate": lambda matrix, tol: matrix.approximate(tol),
    "solve": partial(le.linalg.solve, tol=1e-11),
    "inv": le.linalg.inv,
    "jit": le.jit,
    "gap": gap,
}
DENSE = algebra.DENSE | {
    "pairs": dense_pairs,
    "mask": lambda condition, *shape: condition(*grid(*shape)),
    "grad": torch.func.jacrev,
    "approximate": lambda matrix, tol: matrix,
    "solve": lambda A, b: torch.linalg.solve(A, b.expand(*A.shape[:-2], -1, -1)),
    "inv": torch.linalg.inv,
    "jit": lambda function: function,
    "gap": gap,
}
PERTURBED = DENSE | {"approximate": perturbed}


class Leaves:
    """Draws the leaves of one tree. They share a few clouds of points, so that some are symmetric and some alike."""

    def __init__(self, choose):
        self.choose, self.axes = choose, choose([1, 1, 2])
        self.tol = choose([1e-8, 1e-7, 1e-6]) if self.axes == 1 else 1e-5
        self.is_far = choose([True, False])
        self.kinds = [
            "narrow",
            "narrow",
            "wide",
            "search",
            "part",
            "structured",
            *["approximate"] * (1 + 8 * self.is_far),
        ]

    def pairs(self, body, rows, cols, axes=None, batch=()):
        x, y = (f"data({arguments([self.choose([0, 0, 1]), *batch, n, axes or self.axes])})" for n in (rows, cols))
        return f"pairs(lambda a, b, h: {body}, {x}, {y}, data(2))"

    def kernel(self, kernels):
        body = self.choose(kernels)
        return self.choose([body, self.choose(DERIVATIVES).format(k=f"lambda a, b, h: {body}")])

    def of_points(self, kernels, batch, rows, cols):
        """A derivative's own axes may be the batch, or make blocks."""
        k = f"lambda a, b, h: {self.choose(kernels)}"
        if batch == (2,) and self.choose([True, False]):
            return self.pairs(f"grad({k})(a, b, h) / 20", rows, cols, 2) + ".permute(2, 0, 1)"
        if not (batch or rows % 2 or cols % 2) and self.choose([True, False, False, False]):
            blocks = self.pairs(f"grad(grad({k}), 1)(a, b, h) / 400", rows // 2, cols // 2, 2)
            return f"{blocks}.permute{self.choose([(0, 2, 1, 3), (2, 0, 3, 1)])}.reshape({rows}, {cols})"
        if batch and self.choose([True, False]):
            return self.pairs(self.kernel(kernels), rows, cols, batch=batch)
        source = self.batched(self.pairs(self.kernel(kernels), rows, cols), batch)
        return self.choose([source, source, f"({source} * mask(lambda i, j: {self.choose(MASKS)}, {rows}, {cols}))"])

    def batched(self, source, batch):
        if not batch:
            return source
        return self.choose([f"{source}.expand(*{batch}, -1, -1)", f"({data(self.choose, *batch, 1, 1)} * {source})"])

    def real(self, choose, batch, rows, cols):
        match choose(self.kinds):
            case "narrow":
                return self.of_points(NARROW, batch, rows, cols)
            case "wide":
                return self.of_points(WIDE, batch, rows, cols)
            case "approximate":
                return f"approximate({self.of_points(choose([WIDE, WIDE, NARROW]), batch, rows, cols)}, {self.tol})"
            case "search" if min(rows, cols) > 2:
                return self.batched(choose(WITH_SEARCH).format(R=self.pairs("gap(a, b)", rows, cols)), batch)
            case "part":
                return choose(REAL_PARTS).format(self.complex(choose, batch, rows, cols))
        return algebra.leaf(choose, batch, rows, cols)

    def complex(self, choose, batch, rows, cols):
        match choose(["formula", "formula", "cast", "cast", "structured"]):
            case "formula":
                body = f"({self.kernel(choose([NARROW, WIDE]))}) * {choose(PHASES)}"
                return self.batched(self.pairs(body, rows, cols), batch) + choose(["", ".conj()"])
            case "cast":
                templates = ["{}.to(torch.complex128)", "((0.6 - 0.8j) * {})", "({} * waves({}, {}))"]
                return choose(templates).format(self.real(choose, batch, rows, cols), 3, cols)
        column, row = (f"waves({choose(range(9))}, *{batch}, {size})" for size in (rows, cols))
        return choose(
            [
                f"toeplitz({column}, {row})",
                f"diag({column})" if rows == cols else f"stored(waves(4, *{batch}, {rows}, {cols}))",
            ]
        )


@dataclass
class Mixture:
    tree: str
    use: str
    distances: str
    is_complex: bool
    tol: float
    options: dict
    order: int  # of the highest derivative that is compared

    def run(self, constructors, inputs, norm=None):
        """The tree, and its use if the tree's `norm` is given. `inputs` collects the tensors, for runs to share."""

        def data(*key):
            return inputs.setdefault(key, numbers(*key).requires_grad_())

        def waves(seed, *shape):
            return torch.complex(data(100 + seed, *shape), data(200 + seed, *shape))

        scope = {"torch": torch, "numbers": numbers, "data": data, "waves": waves, "norm": norm, **constructors}
        A, vectors = eval(self.tree, scope), waves if self.is_complex else data
        if norm is None:
            return A
        rows, cols = A.shape[-2:]
        scope |= {"A": A, "v": vectors(301, cols, 2), "u": vectors(302, 3, rows), "R": eval(self.distances, scope)}
        return eval(self.use, scope | {"I": constructors["eye"](cols).to(A.dtype)})


def random_mixture(choose):
    leaves, is_complex, rows = Leaves(choose), choose([False, False, False, True]), choose(SIZES)
    cols, batch = choose([rows, rows, choose(SIZES)]), choose([(), (), (), (2,)])
    leaf = leaves.complex if is_complex else leaves.real
    tree = algebra.matrix(choose, batch, rows, cols, choose([0, 1, 1, 1, 2]), leaf, SIZES)
    tree = choose([tree] * 5 + [f"approximate({tree}, {leaves.tol})"])
    if not is_complex and choose([True] + [False] * 7):
        tree = choose(REAL_PARTS).format(algebra.matrix(choose, batch, rows, cols, 1, leaves.complex, SIZES))
    uses = [*PRODUCTS, *SOLVES * (rows == cols)] * (1 + 2 * leaves.is_far)
    use = choose([*uses, *ENTRIES, *SEARCHES * 2 * (not is_complex)])
    options = {"backend": choose(["llvm", "llvm", "tiled", "auto"]), "max_memory": choose(["1GB", "1GB", "8MB"])}
    order = 1 if "grad(" in tree else choose([1, 1, 2])  # Third and fourth derivatives are slow to compile.
    return Mixture(tree, use, leaves.pairs("gap(a, b)", rows, cols), is_complex, leaves.tol, options, order)

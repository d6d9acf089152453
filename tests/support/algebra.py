"""Random trees of structured matrices, as source text that runs on lazy and on dense tensors."""

from dataclasses import dataclass

import torch

import lazyein as le
from lazyein.lazy import KroneckerLazyTensor
from lazyein.lazy.block_diag import BlockDiagLazyTensor
from tests.support.checks import grid
from tests.support.nodes import dense_toeplitz
from tests.support.trees import arguments, indexed, numbers, sample

SIZES = [6, 4, 1, 2, 3, 9, 12]
BATCHES = [(), (), (), (2,), (1,), (3, 2), (3, 1)]


def dense_kron(a, b):
    return (a[..., :, None, :, None] * b[..., None, :, None, :]).flatten(-2).flatten(-3, -2)


def dense_blocks(a, b):
    pad = torch.nn.functional.pad
    return pad(a, (0, b.shape[-1], 0, b.shape[-2])) + pad(b, (a.shape[-1], 0, a.shape[-2], 0))


def waves(a, b, i, j):
    return torch.sin(a[i] + 2 * b[j])


def band(c, i, j):
    return torch.where((i - j < 2) & (j - i < 3), c[(i - j + 2).clamp(0, 3)], 0)


LAZY = {
    "stored": le.lazify,
    "sparse": lambda a: le.lazify((a * (a > 0)).to_sparse()),
    "formula": lambda a, b: le.ein(lambda i, j: waves(a, b, i, j)),
    "band": lambda c, *shape: le.ein(lambda i, j: band(c, i, j), shape),
    "diag": le.diag,
    "eye": lambda n: le.eye(n, dtype=torch.float64),
    "toeplitz": le.toeplitz,
    "kron": KroneckerLazyTensor,
    "blocks": BlockDiagLazyTensor,
    "cache": lambda a: a.cache(),
}
DENSE = {
    "stored": lambda a: a,
    "sparse": lambda a: a * (a > 0),
    "formula": lambda a, b: waves(a, b, *grid(len(a), len(b))),
    "band": lambda c, *shape: band(c, *grid(*shape)),
    "diag": torch.diag_embed,
    "eye": lambda n: torch.eye(n, dtype=torch.float64),
    "toeplitz": lambda column, row=None: dense_toeplitz(column, column if row is None else row),
    "kron": dense_kron,
    "blocks": dense_blocks,
    "cache": lambda a: a,
}


@dataclass
class Algebra:
    source: str

    def run(self, constructors, inputs):
        """`inputs` collects the tensors, so that two runs can share them."""

        def data(*key):
            return inputs.setdefault(key, numbers(*key).requires_grad_())

        return eval(self.source, {"torch": torch, "numbers": numbers, "data": data, **constructors})


def data(choose, *shape):
    return f"data({arguments([choose(range(100)), *shape])})"


def leaf(choose, batch, rows, cols):
    def draw(*shape):
        return data(choose, *batch, *shape)

    choices = [f"stored({draw(rows, cols)})", f"sparse({draw(rows, cols)})", f"toeplitz({draw(rows)}, {draw(cols)})"]
    if rows == cols:
        choices += [f"diag({draw(rows)})", f"toeplitz({draw(rows)})"]
    if not batch:
        choices += [f"formula({draw(rows)}, {draw(cols)})", f"band({draw(4)}, {rows}, {cols})"]
    if not batch and rows == cols:
        choices += [f"eye({rows})", f"eye({rows})[{sample(choose, range(rows), rows)}]"]
    return choose(choices)


def matrix(choose, batch, rows, cols, depth, leaf=leaf, sizes=SIZES):
    """A tree whose value has exactly this shape. `sizes` are those of the axes that it hides."""
    if not depth:
        return leaf(choose, batch, rows, cols)

    def part(rows=rows, cols=cols, batch=batch):
        return matrix(choose, batch, rows, cols, choose([depth - 1, depth - 1, 0]), leaf, sizes)

    def broadcast(*shape):
        return part(*shape, batch=tuple(choose([size, 1]) for size in batch[choose([0, 1, 2]) :]))

    def divisor(size):
        return choose([d for d in range(1, size + 1) if size % d == 0])

    kinds = ["sum", "scale", "product", "hadamard", "kron", "blocks", "cat", "slice", "gather", "unary", "batch"]
    match choose(kinds):
        case "sum":
            return choose(["({} + {})", "({} - {})", "({1} - {0})"]).format(part(), broadcast())
        case "scale":
            factor = choose(["2.5", data(choose), *(data(choose, *batch, *s) for s in [(1, 1), (rows, 1), (1, cols)])])
            return choose(["({} * {})", "({1} * {0})", "({} / ({} + 2))", "({} + {})"]).format(part(), factor)
        case "product":
            inner = choose(sizes)
            return f"({part(rows, inner)} @ {broadcast(inner, cols)})"
        case "hadamard":
            return f"({broadcast()} * {part()})"
        case "kron":
            m, n = divisor(rows), divisor(cols)
            return f"kron({broadcast(m, n)}, {part(rows // m, cols // n)})"
        case "blocks" if min(rows, cols) > 1:
            m, n = choose(range(1, rows)), choose(range(1, cols))
            return f"blocks({part(m, n)}, {broadcast(rows - m, cols - n)})"
        case "cat" if rows > 1:
            m = choose(range(1, rows))
            if choose([True, False]):
                return f"torch.cat([{part(m, cols)}, {part(rows - m, cols)}], -2)"
            return f"torch.cat([{part(cols, m)}, {part(cols, rows - m)}], -1).mT"
        case "slice":
            top, left, step = choose([0, 0, 1, 3]), choose([0, 0, 1, 3]), choose([1, 1, 2])
            return f"{part(top + rows * step, left + cols * step)}[..., {top}::{step}, {left}::{step}]"
        case "gather":
            size = choose(sizes)
            return f"{part(size, cols)}[..., {[choose(range(-size, size)) for _ in range(rows)]}, :]"
        case "batch" if len(batch) == 2:
            return f"{part(batch=batch[::-1])}.transpose(0, 1)"
        case "batch" if batch:
            joined = f"torch.cat([{part(batch=(1,))}, {part()}])[1:]"
            return choose([joined, f"{part(batch=())}.expand({batch[0]}, -1, -1)"])
        case "batch":
            return f"{part(batch=(2,))}[-1]"
    return choose(["(-{}).mT", "{}.tril().mT", "{}.mT.triu()", "cache({}).mT"]).format(part(cols, rows))


def random_algebra(choose):
    rows = choose(SIZES)
    source = matrix(choose, choose(BATCHES), rows, choose([rows, choose(SIZES)]), choose([1, 2, 2, 3]))
    return Algebra(source)


def random_selection(choose):
    """A tree, and the same under a random index expression."""
    tree = random_algebra(choose)
    blank = f"numbers({arguments([0, *tree.run(DENSE, {}).shape])})"
    return tree, Algebra(tree.source + indexed(choose, blank).removeprefix(blank))

"""How many pairs each criterion needs, judged from a sample of them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyein.backends.nest import Nest
from lazyein.backends.skipping.criteria import Criterion, over_channels
from lazyein.backends.tiled import estimates
from lazyein.backends.tiled.program import TorchProgram
from lazyein.formula.expr import Array, Const, Expr, Reduce, Var
from lazyein.formula.walk import rewrite

# How many values of each variable are looked at, by its role. They are evenly spaced, so that results repeat.
SAMPLED = {"lane": 16, "row": 128, "outer": 1, "channel": 4}


class Sample:
    """Evaluates the nest's mask and its criteria on a small grid of pairs."""

    def __init__(self, nest: Nest, criteria: Sequence[Criterion], device: torch.device) -> None:
        # A lane knows the rows of the sample. For the k best, the very best stands in for the k-th.
        known = [array.body for array in nest.kind.standings]
        if nest.kind.whole:
            known = [Reduce("amin" if node.label == "amax" else "amax", node.binds, node.args[0]) for node in known]
        tests = [nest.mask, *(criterion.needs(nest, known, nest.row) for criterion in criteria)]
        arrays = [Array((nest.lane, nest.row), over_channels(test, nest)) for test in tests]
        self._program = TorchProgram(rewrite(arrays, _thinned), device)
        self.workspace = estimates.peak_bytes(self._program, {})

    def shares(self, tensors: Sequence[Tensor]) -> list[float]:
        """For each criterion, the share that it needs of the pairs that the mask leaves."""
        left, *needed = torch.stack(self._program(tensors)).sum((1, 2)).tolist()
        return [count / max(left, 1) for count in needed]


def _thinned(node: Expr) -> Expr:
    if isinstance(node, Var) and node.role in SAMPLED:
        if node.role == "outer":
            return Const(node.size // 2)
        # The lanes lie on the rows' grid. A point then meets itself, where no other row may come near its best value.
        few = _few(node)
        count = min(node.size, SAMPLED["row"]) if node.role == "lane" else few.size
        step = (node.size // count - 1) | 1 if node.size > count else 1  # odd, for points that lie on a grid
        place = few * (count // few.size) + count // few.size // 2
        return place * step + (node.size - 1 - (count - 1) * step) // 2
    binds = tuple(_few(var) if var.role in SAMPLED else var for var in node.binds)
    return node.make(node.label, node.args, binds, node.dtype) if binds else node


def _few(var: Var) -> Var:
    return Var(f"sampled {var.role}", var.number, min(var.size, SAMPLED[var.role]))

"""Exponents that are too large for two steps to round them differently.

A softmax takes exp(s − p), where p is the greatest score s. A later step, such as its gradient, computes s again.
Kernels then get the same bits, but products in other tiles do not, and one rounding of a large score changes its weight
by a factor. So products are used only while each p is small, which all of those steps can tell alike.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

import torch
from torch import Tensor

from lazyein.backends.nest import Nest, Refusal
from lazyein.backends.tiled import estimates
from lazyein.backends.tiled.grid import CPU
from lazyein.backends.tiled.program import TorchProgram
from lazyein.formula.expr import Array, Expr, Read
from lazyein.formula.walk import postorder

# What a rounding of p may be at most. In float32, p is then up to 4,096.
MAX_ROUNDING = 2**-11


def shifts_of(nest: Nest, sums: Container[Expr]) -> list[Expr]:
    """What an exponent subtracts from a function of these sums, for each lane or for each row."""
    exponents = [node.args[0] for node in postorder(nest.outputs) if node.label == "exp"]
    differences = (node.args for node in postorder(exponents, lambda node: node not in sums) if node.label == "sub")
    return [
        shift
        for score, shift in differences
        if not (nest.lane in shift.free and nest.row in shift.free) and any(n in sums for n in postorder([score]))
        if any(node.label in ("peak", "shift") or isinstance(node, Read) for node in postorder([shift]))
    ]


def require_small(shifts: Iterable[Tensor]) -> None:
    for each in shifts:
        if each.nan_to_num(0, 0, 0).abs_().max() * torch.finfo(each.dtype).eps > MAX_ROUNDING:
            raise Refusal("its exponents are so large that their rounding shows")


class Shifts:
    """Those that an earlier step has stored. A nest that finds its own peaks checks them as it goes."""

    def __init__(self, nest: Nest, sums: Container[Expr]) -> None:
        stored = [shift for shift in shifts_of(nest, sums) if not any(node.binds for node in postorder([shift]))]
        self._programs = [TorchProgram([Array(tuple(shift.free), shift)], CPU) for shift in dict.fromkeys(stored)]
        self.workspace = max((3 * estimates.peak_bytes(program, {}) for program in self._programs), default=0)

    def require_small(self, tensors: Sequence[Tensor]) -> None:
        require_small(program(tensors, {})[0] for program in self._programs)

"""The first gradient of a tiled nest, by recomputing each tile under autograd.

Derivative formulas need a pass for each shape of gradient, and each pass calls the nest's unfused functions again.
This is one pass for all of them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.kinds.base import cut_to
from lazyein.backends.nest import Nest
from lazyein.backends.tiled.tiles import Tiled
from lazyein.formula.expr import Array, Call, working_type
from lazyein.formula.walk import postorder

# Autograd makes a whole gradient for every tile, so this suits only inputs no larger than a tile.
MAX_INPUT_BYTES = 4 * 2**20


def can_recompute(nest: Nest, wanted: Sequence[Tensor]) -> bool:
    """Whether it calls unfused functions, and each output is the plain sum of its tiles, or their concatenation."""
    if not any(isinstance(node, Call) for node in postorder(nest.outputs)):
        return False
    folds = nest.kind.folds_rows
    adds_up = all(isinstance(out, Array) and (not folds or out.body.label == "sum") for out in nest.outputs)
    return adds_up and sum(tensor.nbytes for tensor in wanted) <= MAX_INPUT_BYTES


def recomputed_gradients(
    tiled: Tiled, tensors: Sequence[Tensor], wanted: Sequence[int], cotangents: Sequence[Tensor]
) -> dict[int, Tensor]:
    """The gradient by each wanted slot that has one."""
    leaves = [tensor.detach().requires_grad_(slot in wanted) for slot, tensor in enumerate(tensors)]
    totals: dict[int, Tensor] = {}
    for windows in tiled.strips():
        for window in tracked(windows):
            with torch.enable_grad():
                parts = tiled.program(leaves, window)
            weights = [g[cut_to(output, window)] for g, output in zip(cotangents, tiled.nest.outputs, strict=True)]
            live = [pair for pair in zip(parts, weights, strict=True) if pair[0].requires_grad]
            if live:
                outputs, directions = zip(*live, strict=True)
                found = torch.autograd.grad(outputs, [leaves[slot] for slot in wanted], directions, allow_unused=True)
                for slot, part in zip(wanted, found, strict=True):
                    if part is not None:
                        totals[slot] = part.to(working_type(part.dtype)) + totals.get(slot, 0)
    return totals

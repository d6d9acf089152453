"""Evaluating under `torch.vmap`, where a tensor is larger than its shape says."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from torch import Tensor

from lazyein._torch import add_batch_dim, unbatched, vmaps
from lazyein.formula.expr import Array, Pick, Program
from lazyein.formula.walk import postorder
from lazyein.runtime.transforms import batched_program


def run_as_one_batch(
    program: Program, tensors: Sequence[Tensor], run: Callable[[Program, list[Tensor]], list[Tensor]]
) -> list[Tensor] | None:
    """The outputs from one program for the whole batch, if the innermost transform is a `vmap` over these tensors.

    Its plan sees the true sizes, and so can order a product and place an intermediate value to suit them.
    """
    vmap = (vmaps() or [None])[-1]
    if vmap is None or _has_stored_arrays(program):
        return None
    level = vmap.level()
    found = [unbatched(tensor, level) for tensor in tensors]
    batched = tuple(dim is not None for _, dim in found)
    if not any(batched):
        return None
    whole = batched_program(program, batched, vmap.batch_size())
    with vmap.lower():
        results = run(whole, [tensor if dim is None else tensor.movedim(dim, 0) for tensor, dim in found])
    return [add_batch_dim(result, 0, level) for result in results]


def batch_size() -> int:
    """How many members the `vmap`s around this call have, all together."""
    return math.prod(vmap.batch_size() for vmap in vmaps() if vmap is not None)


@lru_cache(maxsize=512)
def _has_stored_arrays(program: Program) -> bool:
    """Those have no place for a batch axis until they are steps of their own."""
    return any(isinstance(node, Pick) and isinstance(node.whole, Array) for node in postorder(program))

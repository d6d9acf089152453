"""Evaluating under `torch.vmap`, where a tensor is larger than its shape says."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from torch import Tensor
from torch._C import _functorch
from torch._functorch import pyfunctorch

from lazyein.formula.expr import Array, Pick, Program
from lazyein.formula.walk import postorder
from lazyein.runtime.transforms import batched_program


def run_as_one_batch(
    program: Program, tensors: Sequence[Tensor], run: Callable[[Program, list[Tensor]], list[Tensor]]
) -> list[Tensor] | None:
    """The outputs from one program for the whole batch, if the innermost transform is a `vmap` over these tensors.

    Its plan sees the true sizes, and so can order a product and place an intermediate value to suit them.
    """
    innermost = _functorch.peek_interpreter_stack()
    if innermost is None or innermost.key() != _functorch.TransformType.Vmap or _has_stored_arrays(program):
        return None
    vmap, level = pyfunctorch.coerce_cinterpreter(innermost), innermost.level()
    found = [_functorch._unwrap_batched(_functorch.unwrap_if_dead(tensor), level) for tensor in tensors]
    batched = tuple(dim is not None for _, dim in found)
    if not any(batched):
        return None
    whole = batched_program(program, batched, vmap.batch_size())
    with vmap.lower():
        results = run(whole, [tensor if dim is None else tensor.movedim(dim, 0) for tensor, dim in found])
    return [_functorch._add_batch_dim(result, 0, level) for result in results]


def batch_size() -> int:
    """How many members the `vmap`s around this call have, all together."""
    levels = (
        level for level in _functorch.get_interpreter_stack() or () if level.key() == _functorch.TransformType.Vmap
    )
    return math.prod(pyfunctorch.coerce_cinterpreter(level).batch_size() for level in levels)


@lru_cache(maxsize=512)
def _has_stored_arrays(program: Program) -> bool:
    """Those have no place for a batch axis until they are steps of their own."""
    return any(isinstance(node, Pick) and isinstance(node.whole, Array) for node in postorder(program))

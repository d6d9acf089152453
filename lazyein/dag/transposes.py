"""Telling that a stored node's tensor is another's, transposed, so that a program reads the two as one.

Only then can it share the work of `S` and `S.T`. These views are lazyein's own, so nobody asks for a gradient by one.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from lazyein._torch import is_transformed
from lazyein.formula.expr import Array, Source
from lazyein.tracing.arrays import over
from lazyein.tracing.operands import Operands

# For each view: the tensor that it comes from, and whether it is that one's transpose, or its transpose's.
_origins = WeakIdKeyDictionary()


def transposed(tensor: Tensor) -> Tensor:
    """`tensor.mT`."""
    view = tensor.mT
    if type(tensor) in (Tensor, Parameter) and view is not tensor and not is_transformed():
        origin, is_turned = _origins.get(tensor, (tensor, False))
        _origins[view] = origin, not is_turned
    return view


class Tensors(Operands):
    """Gives one slot to a tensor and its transposes."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[tuple[int, bool], tuple[Tensor, bool]] = {}

    def meaning_of(self, tensor: Tensor) -> Array | Source:
        origin, is_turned = _origins.get(tensor, (tensor, False))
        if (
            origin is tensor or tensor.grad_fn is not None or not tensor.requires_grad
        ):  # so its gradient is the origin's
            first, is_first_turned = self._first.setdefault((id(origin), tensor.requires_grad), (tensor, is_turned))
            if first is not tensor and not is_transformed() and first.data_ptr() == tensor.data_ptr():
                if is_turned == is_first_turned:
                    return self.source_of(first)
                stored = self.read(first)
                return over([*stored.binds[:-2], *stored.binds[:-3:-1]], stored.body)
        return self.source_of(tensor)

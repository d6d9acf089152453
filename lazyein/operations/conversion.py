"""Moving a tree to another device or dtype, or out of autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lazyein.dag.devices import moved
from lazyein.dag.dispatch import operation
from lazyein.dag.products import is_hidden
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.complexified import ComplexifiedLazyTensor
from lazyein.lazy.composite import Composite
from lazyein.lazy.formula import derive
from lazyein.lazy.widened import WidenedLazyTensor, is_widening


@operation("to")
def to(input: LazyTensor, *args: Any, **kwargs: Any) -> LazyTensor:
    """A new device moves every tensor of the tree. A new dtype converts the value, as it would a dense tensor's."""
    blanks: list[Any] = [
        torch.empty([0] * x.ndim, dtype=x.dtype, device=x.device) if isinstance(x, LazyTensor) else x
        for x in (input, *args)
    ]
    target = blanks[0].to(*blanks[1:], **kwargs)
    if target.device != input.device:
        input = moved(input, target.device)
    return cast(input, target.dtype)


def cast(input: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    if dtype == input.dtype:
        return input
    if (converted := input._cast(dtype)) is not None:
        return input._passing_on(converted)
    if isinstance(input, Composite) and input._route and not input._is_tangled and is_widening(input.dtype, dtype):
        return WidenedLazyTensor(input, dtype)
    if dtype in (torch.complex64, torch.complex128) and input.dtype.is_floating_point and is_hidden(input._route):
        real = cast(input, dtype.to_real())
        if is_hidden(real._route) and not real._is_tangled:
            return ComplexifiedLazyTensor(real)
    return derive(Tensor.to, input, dtype)


@operation("detach")
def detach(input: LazyTensor) -> LazyTensor:
    detached = input._passing_on(input._map_tensors(Tensor.detach))
    # A node may also read parameters that it does not hold itself, such as a module's.
    return derive(Tensor.detach, input) if detached.requires_grad else detached

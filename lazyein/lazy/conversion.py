"""Moving a tree to another device or dtype, or out of autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lazyein.lazy.base import LazyTensor
from lazyein.lazy.formula import derive


def to(input: LazyTensor, *args: Any, **kwargs: Any) -> LazyTensor:
    """A new device moves every tensor of the tree. A new dtype converts the value, as it would a dense tensor's."""
    blanks = [
        torch.empty(0, dtype=x.dtype, device=x.device) if isinstance(x, LazyTensor) else x for x in (input, *args)
    ]
    target = blanks[0].to(*blanks[1:], **kwargs)
    if target.device != input.device:
        input = input._passing_on(input._map_tensors(lambda tensor: tensor.to(target.device), target.device))
    return input if target.dtype == input.dtype else derive(Tensor.to, input, target.dtype)


def detach(input: LazyTensor) -> LazyTensor:
    detached = input._passing_on(input._map_tensors(Tensor.detach))
    # A node may also read parameters that it does not hold itself, such as a module's.
    return derive(Tensor.detach, input) if detached.requires_grad else detached

"""The last look at a step's tensors, before code that trusts their sizes reads their memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from lazyein._torch import is_zero_tensor
from lazyein.errors import StaleTensorError
from lazyein.formula.expr import Source


def in_memory(tensor: Tensor, source: Source) -> Tensor:
    """The tensor for a kernel, with its values in memory. Torch has lazy negations and lazy zeros too."""
    require_intact(tensor, source)
    return tensor.clone() if tensor.is_neg() or is_zero_tensor(tensor) else tensor


def require_intact(tensor: Tensor, source: Source) -> None:
    """Raise unless the tensor has the size and dtype that were planned for, and memory for all its entries."""
    if tensor.shape != source.shape or tensor.dtype != source.dtype:
        raise _stale(f"was {source.dtype} of shape {source.shape}, and is {tensor.dtype} of shape {(*tensor.shape,)}")
    reach = tensor.numel()
    if not reach or type(tensor) not in (Tensor, Parameter) or tensor.layout != torch.strided:
        return
    if not tensor.is_contiguous():
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if (tensor.storage_offset() + reach) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise _stale(f"of shape {source.shape} has lost its memory")


def _stale(what: str) -> StaleTensorError:
    return StaleTensorError(
        f"an input {what}. Build the lazy tensor again after changing a tensor, and run any backward pass before."
    )


def can_be_read(tensors: Sequence[Tensor]) -> bool:
    """Whether Python may look at their values."""
    is_captured = any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing()
    return not (is_captured or any(tensor.is_meta for tensor in tensors))

"""The last look at a step's tensors, before code that trusts their sizes reads their memory."""

from __future__ import annotations

from torch import Tensor

from lazyein.errors import StaleTensorError
from lazyein.formula.expr import Source


def in_memory(tensor: Tensor, source: Source) -> Tensor:
    """The tensor that a kernel was planned for, with all its values in memory. Torch has lazy negations and zeros."""
    if tensor.shape != source.shape or tensor.dtype != source.dtype:
        raise _stale(f"was {source.dtype} of shape {source.shape}, and is {tensor.dtype} of shape {(*tensor.shape,)}")
    if tensor._is_zerotensor():
        return tensor.clone()
    reach = tensor.numel()
    if reach and not tensor.is_contiguous():
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if reach and (tensor.storage_offset() + reach) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise _stale(f"of shape {source.shape} has lost its memory")
    return tensor.clone() if tensor.is_neg() else tensor


def _stale(what: str) -> StaleTensorError:
    return StaleTensorError(
        f"an input {what}. Build the lazy tensor again after changing a tensor, and run any backward pass before."
    )

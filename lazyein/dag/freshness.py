"""Telling whether a tensor has changed since a node was built on it, without reading its values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lazyein._torch import coo_indices, coo_values, no_func, no_torch_function, version_of
from lazyein.shapes.fakes import unrecorded

# A tensor's version, shape, dtype and place in memory.
Fingerprint = tuple[int | None, torch.Size, torch.dtype, Any]

_PLAIN = (Tensor, torch.nn.Parameter)
_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)


def fingerprint(tensor: Tensor) -> Fingerprint:
    """The version alone would miss a new `.data` and a resized storage, and an inference tensor has none."""
    with no_torch_function():  # or a recorder would take this for a use of the memory
        try:
            if tensor.layout is not torch.strided:
                memory: Any = [part.data_ptr() for part in _sparse_parts(tensor)]
            else:
                memory = (tensor.data_ptr(), tensor.stride()) if type(tensor) in _PLAIN else None
        except RuntimeError:  # it has no memory of its own, as a wrapper of torch.func's has none
            memory = None
        return version_of(tensor), tensor.shape, tensor.dtype, memory


def _sparse_parts(tensor: Tensor) -> list[Tensor]:
    with no_func(), unrecorded(), torch.no_grad():
        if tensor.is_sparse:
            return [coo_indices(tensor), coo_values(tensor)]
        if tensor.layout in _COMPRESSED_ROWS:
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def change_since(before: Fingerprint, tensor: Tensor) -> str | None:
    """What has happened to the tensor, in words, if anything has."""
    now = fingerprint(tensor)
    if now == before:
        return None
    if now[1] != before[1]:
        return f"was given the shape {tuple(now[1])}"
    if now[2] != before[2]:
        return f"was converted from {before[2]} to {now[2]}"
    if now[0] != before[0]:
        return "was changed in place"
    # Sending a tensor to another process moves its values to shared memory.
    was_shared = tensor.layout == torch.strided and tensor.is_cpu and tensor.is_shared() and now[3][1] == before[3][1]
    return None if was_shared else "had its memory replaced or freed"

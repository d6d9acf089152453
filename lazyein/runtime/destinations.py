"""Evaluating into an array that the user supplies: a tensor, a NumPy array or memmap, or a Zarr or HDF5 array."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

from lazyein._options import Options
from lazyein._progress import showing, tracked
from lazyein.errors import ShapeError
from lazyein.formula.derivatives import varying
from lazyein.formula.expr import Array
from lazyein.runtime.streaming import Stream

Span = tuple[int, int]  # of addresses, the second excluded


def fill(out: Any, array: Array, tensors: Sequence[Tensor], device: torch.device, options: Options) -> None:
    _check(out, array, tensors)
    chunks = None if isinstance(out, Tensor) else getattr(out, "shards", None) or getattr(out, "chunks", None)
    with torch.no_grad(), showing("evaluating", options.progress):
        stream = Stream(array, tensors, device, options, chunks)
        for slices in tracked(stream):
            block = stream.block(slices)
            out[slices] = block if isinstance(out, Tensor) else block.numpy(force=True)
    if isinstance(out, np.memmap):
        out.flush()


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        raise TypeError(f"NumPy has no {dtype}. Convert the lazy tensor first, as with .float().") from None


def _check(out: Any, array: Array, tensors: Sequence[Tensor]) -> None:
    if not all(hasattr(out, name) for name in ("shape", "dtype", "__setitem__")):
        raise TypeError(f"out must be a tensor, or a NumPy, Zarr or HDF5 array, not a {type(out).__name__}.")
    if tuple(out.shape) != array.shape:
        raise ShapeError(f"out has shape {tuple(out.shape)}, and the result has shape {array.shape}.")
    is_tensor = isinstance(out, Tensor)
    if out.dtype != array.dtype if is_tensor else np.dtype(out.dtype).newbyteorder("=") != numpy_dtype(array.dtype):
        raise TypeError(f"out holds {out.dtype}, and the result is {array.dtype}. Convert the lazy tensor with .to().")
    moving = {slot for slot, tensor in enumerate(tensors) if tensor.requires_grad}
    if is_tensor and torch.is_grad_enabled() and (out.requires_grad or array in varying([array], moving)):
        raise RuntimeError("out= records no gradient, and one is required. Use torch.no_grad(), or .detach().")
    if is_tensor and any(stride == 0 and size > 1 for stride, size in zip(out.stride(), out.shape, strict=True)):
        raise ValueError("out is an expanded tensor, whose entries share memory. Pass one with memory of its own.")
    if _overlaps(out, [tensor for tensor in tensors if tensor.numel() and tensor.layout == torch.strided]):
        raise ValueError("out overlaps an input, which later blocks would then read changed. Write somewhere else.")


def _span(array: Tensor | np.ndarray) -> Span:
    if isinstance(array, np.ndarray):
        return byte_bounds(array)
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.stride(), strict=True))
    return array.data_ptr(), array.data_ptr() + (last + 1) * array.element_size()


def _overlaps(out: Any, tensors: Sequence[Tensor]) -> bool:
    """In memory, or as two mappings of the same bytes of a file."""
    if not isinstance(out, Tensor | np.ndarray) or 0 in out.shape:
        return False
    mappings = _file_mappings()

    def places(span: Span) -> list[tuple[str, int, int]]:
        found = [
            (file, span[0] + shift, span[1] + shift) for start, stop, file, shift in mappings if start <= span[0] < stop
        ]
        return [("memory", *span), *found]

    written, read = places(_span(out)), [place for tensor in tensors for place in places(_span(tensor))]
    return any(here == there and a < d and c < b for here, a, b in written for there, c, d in read)


def _file_mappings() -> list[tuple[int, int, str, int]]:
    """(start, stop, file, what turns an address into an offset in it). Only Linux lists these."""
    listing = Path("/proc/self/maps")
    mappings = []
    for line in listing.read_text(errors="replace").splitlines() if listing.exists() else []:
        addresses, _, offset, disk, inode, *_ = line.split()
        if inode != "0":
            start, stop = (int(address, 16) for address in addresses.split("-"))
            mappings.append((start, stop, f"{disk}/{inode}", int(offset, 16) - start))
    return mappings

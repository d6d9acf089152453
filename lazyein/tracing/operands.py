"""The tensors behind a formula's slots."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyein.errors import TraceError
from lazyein.formula.expr import Array, Source
from lazyein.shapes.sizes import shape_of
from lazyein.tracing.arrays import read_all


class Readable:
    """Something other than a tensor that a formula can read: a lazy tensor."""

    shape: Any
    dtype: Any
    device: Any


class Operands:
    """Gives each tensor or lazy tensor one slot."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._sources: dict[int, Source] = {}

    def source_of(self, operand: Tensor | Readable) -> Source:
        source = self._sources.get(id(operand))
        if source is None:
            source = self._sources[id(operand)] = Source(len(self.items), shape_of(operand.shape), operand.dtype)
            self.items.append(operand)
        return source

    def lift(self, value: Any) -> Any:
        """A call's argument, as an array if it is one."""
        if isinstance(value, np.ndarray):
            value = from_numpy(value)
        if isinstance(value, Tensor | Readable):
            return self.read(value)
        if isinstance(value, np.generic):
            return value.item()
        if hasattr(value, "shape"):
            raise TraceError(
                f"a formula reads tensors, lazy tensors and NumPy arrays, not a {type(value).__name__}. "
                "Convert it first, as with torch.tensor(series.to_numpy()), or use le.lazify for a sparse matrix."
            )
        return value

    def read(self, operand: Tensor | Readable) -> Array:
        return read_all(self.source_of(operand))


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor on the array's own memory, or on a copy where torch cannot describe its layout."""
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise TypeError(
            "a masked array has masked entries, and a tensor has no mask. Say what they stand for with .filled(value)."
        )
    strides_fit = all(stride >= 0 and stride % (array.itemsize or 1) == 0 for stride in array.strides)
    if not (strides_fit and array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing here writes to an input
        return torch.from_numpy(array)

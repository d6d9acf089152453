"""The keys that `_getitem` takes: a checked slice or a 1-D index tensor for each axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lazyein.shapes.sizes import is_known
from lazyein.tracing.keys import length_of

Key = slice | Tensor


def own_batch(shape: Sequence[int], batch: Sequence[Any], broadcast: Any = 0) -> list[Any]:
    """A part's share of the batch keys, with `broadcast` on its axes of size 1."""
    keys = batch[len(batch) - len(shape) :]
    return [broadcast if size == 1 else key for key, size in zip(keys, shape, strict=True)]


def whole(size: int) -> slice:
    return slice(0, size, 1)


def is_whole(key: Key, size: int) -> bool:
    return isinstance(key, slice) and is_known(length_of(key) == size)


def count_of(key: Key) -> int:
    return length_of(key) if isinstance(key, slice) else key.shape[0]

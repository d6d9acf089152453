"""Selected entries of another lazy tensor."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.formula import ExpressionLazyTensor, lower_call
from lazyein.lazy.non_lazy import lazify
from lazyein.tracing.keys import check_range, plain_key
from lazyein.tracing.rules.indexing import items_by_axis


class IndexLazyTensor(ExpressionLazyTensor):
    """`base[indices]`, with torch's meaning. Only the selected entries of `base` are computed."""

    def __init__(self, base: LazyTensor | Tensor, *indices: Any) -> None:
        self.base = lazify(base)
        self.indices = tuple(checked_key(self.base.shape, indices))
        super().__init__(*lower_call(operator.getitem, self.base, self.indices))


def checked_key(shape: Sequence[int], key: Any) -> list[Any]:
    """A plain key whose index tensors are in range. Lazy ones are checked when they are evaluated."""
    items = plain_key(shape, key)
    for axis, item in items_by_axis(items):
        if is_inspectable(item) and item.numel():
            check_range(*map(int, torch.aminmax(item)), axis, shape[axis])
    return items


def is_inspectable(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.is_meta and not torch._C._functorch.is_functorch_wrapped_tensor(item)


def select_along_axes(base: LazyTensor, keys: Sequence[Key]) -> LazyTensor:
    """The default `_getitem`. Index tensors apply one at a time, since together torch would pair them up."""
    everything = [slice(None)] * len(keys)
    result = base
    if any(isinstance(key, slice) and key != slice(0, size, 1) for key, size in zip(keys, base.shape, strict=True)):
        result = IndexLazyTensor(base, *(key if isinstance(key, slice) else slice(None) for key in keys))
    for axis, key in enumerate(keys):
        if isinstance(key, Tensor):
            result = IndexLazyTensor(result, *everything[:axis], key)
    return result

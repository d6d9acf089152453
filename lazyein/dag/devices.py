"""Where a tree lives. A portable node, such as `le.eye(n)`, has no data, and moves to whatever it is combined with."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lazyein._torch import has_own_dispatch
from lazyein.dag.node import Node, mapped, operands_among
from lazyein.dag.products import carries_derivatives
from lazyein.shapes.fakes import is_recorded

T = TypeVar("T")

_CPU = torch.device("cpu")
_ARRAYS, _SEQUENCES = (Node, Tensor), (tuple, list)


def on_one_device(values: T) -> T:
    """A sequence of arguments, with the portable nodes among them on the device of the other arrays."""
    return values if _is_on_cpu(values) else _gathered(values)


def call_on_one_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if _is_on_cpu(args) and (not kwargs or _is_on_cpu(kwargs.values())):
        return args, kwargs
    args, values = _gathered((args, list(kwargs.values())))
    return args, dict(zip(kwargs, values, strict=True))


def _is_on_cpu(values: Any) -> bool:
    """Whether every array among them is. Each operation asks, so it is written for speed."""
    for value in values:
        if isinstance(value, _ARRAYS):
            if value.device != _CPU:
                return False
        elif type(value) in _SEQUENCES and not _is_on_cpu(value):
            return False
    return True


def _gathered(values: Any) -> Any:
    arrays = list(operands_among(values))
    portable = {id(x): x for x in arrays if isinstance(x, Node) and x._is_portable}
    if not portable:
        return values
    placed = [x for x in arrays if id(x) not in portable and (len(x.shape) or x.device != _CPU)]
    # What is on the CPU beside another device may be an index.
    device = min((x.device for x in placed or arrays), key=_CPU.__eq__)
    copies = {key: moved(x, device, is_portable=not placed) for key, x in portable.items() if x.device != device}
    return mapped(values, lambda value: copies.get(id(value), value))


def moved(node: Any, device: torch.device, is_portable: bool = False) -> Any:
    """The same tree, with every tensor on the device."""
    copy = node._passing_on(node._map_tensors(partial(_sent, device=device), device))
    copy._is_portable = is_portable
    return copy


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    """One number that is repeated stays one number, and is written there without the wait that a copy takes."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not is_recorded()
    if not is_plain or carries_derivatives(tensor) or any(tensor.stride()) or not tensor.numel():
        return tensor.to(device)
    return torch.full((), tensor[(0,) * tensor.ndim].item(), dtype=tensor.dtype, device=device).expand(tensor.shape)


def read_back(vector: Tensor) -> list[Any]:
    """Its entries as Python's numbers, for one wait."""
    host = vector.cpu()
    return [entry.item() for entry in host] if has_own_dispatch(host) else host.tolist()  # the first has no `tolist`


def indices_on(device: torch.device, items: Sequence[Any]) -> list[Any]:
    """The items, with the CPU's index tensors among them on the device. As in torch, those may index any tensor."""
    return list(items) if device.type == "cpu" else [_indices_on(device, item) for item in items]


def _indices_on(device: torch.device, item: Any) -> Any:
    is_index = isinstance(item, (Node, Tensor)) and not (item.dtype.is_floating_point or item.dtype.is_complex)
    if not is_index or item.device.type != "cpu":
        return item
    return item.to(device) if isinstance(item, Tensor) else moved(item, device)

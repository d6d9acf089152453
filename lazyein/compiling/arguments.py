"""A call's arguments, as its tensors and a pattern of everything else."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein.lazy.base import LazyTensor

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class Arguments(NamedTuple):
    """In `pattern`, a tensor is its place in `tensors`, and anything else is (its type, its contents)."""

    pattern: Any
    tensors: list[Tensor]
    kinds: Hashable

    def over(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The positional and keyword arguments, with other tensors."""
        return [_rebuilt(part, tensors) for part in self.pattern[0]], {
            name: _rebuilt(part, tensors) for name, part in self.pattern[1]
        }

    def objects(self) -> Iterator[Any]:
        """The arguments that are compared whole, such as modules."""
        args, kwargs = self.over([None] * len(self.tensors))  # type: ignore[list-item]
        yield from (*args, *kwargs.values())

    def names(self, function: Callable[..., Any]) -> list[str]:
        """What the function calls each tensor."""
        names = [f"arg{place}" for place in range(len(self.tensors))]
        try:
            signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
            given = signature.bind(*self.pattern[0], **dict(self.pattern[1])).arguments
        except (TypeError, ValueError):
            return names
        for name, part in reversed(given.items()):
            if isinstance(part, int):
                names[part] = name
        return names


def split(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments | None:
    """None if an argument cannot be compared with another call's, or is a tensor of a special kind."""
    tensors: list[Tensor] = []
    try:
        pattern = patterns_of(args, kwargs, tensors)
        kinds = tuple([(kind_of(x), *x.__dict__) if x.__dict__ else kind_of(x) for x in tensors])
        hash(pattern)
    except (TypeError, RuntimeError):
        return None
    return Arguments(pattern, tensors, kinds)


def patterns_of(args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
    positional = tuple([_pattern(arg, tensors) for arg in args])
    return positional, tuple([(name, _pattern(arg, tensors)) for name, arg in kwargs.items()]) if kwargs else ()


def kind_of(tensor: Tensor) -> Hashable:
    """All that a plan depends on."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_conj()


def _pattern(value: Any, tensors: list[Tensor]) -> Any:
    kind = type(value)
    if kind in _PLAIN_TENSORS and value.layout is torch.strided:
        for place, known in enumerate(tensors):
            if known is value:  # a formula of one tensor may be symmetric, where that of two is not
                return place
        tensors.append(value)
        return len(tensors) - 1
    if isinstance(value, Tensor | LazyTensor):
        raise TypeError
    if isinstance(value, tuple | list):
        return kind, tuple([_pattern(item, tensors) for item in value])
    if kind is dict:
        return kind, tuple([(key, _pattern(item, tensors)) for key, item in value.items()])
    return (kind, value) if kind is not float or value else (kind, repr(float(value)))  # 0.0 is not -0.0


def _rebuilt(pattern: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(pattern, int):
        return tensors[pattern]
    kind, contents = pattern
    if issubclass(kind, tuple | list):
        items = [_rebuilt(item, tensors) for item in contents]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if kind is dict:
        return {key: _rebuilt(item, tensors) for key, item in contents}
    return float(contents) if kind is float else contents

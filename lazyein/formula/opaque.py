"""Functions outside the op table. A formula calls them whole, and the tiled backend batches them with vmap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lazyein.errors import TraceError
from lazyein.formula.expr import Source, is_inexact
from lazyein.shapes.sizes import SYMBOLIC, example, hashable, is_known, is_symbolic


@dataclass(frozen=True)
class Opaque:
    """A pure function from tensors to a tuple of tensors."""

    name: str
    results: tuple[Source, ...]
    temporaries: int = field(default=0, kw_only=True)  # the bytes that one call was seen to allocate
    operations: int = field(default=0, kw_only=True)  # of one call, where that is known
    is_formula: ClassVar[bool] = True  # whether the `backend` option governs the work that calls it

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def batched(self, tensors: Sequence[Tensor], in_dims: Sequence[int | None]) -> tuple[Tensor, ...]:
        """The function over the leading axis of those tensors whose `in_dims` entry is 0."""
        return torch.vmap(self.__call__, tuple(in_dims))(*tensors)


@dataclass(frozen=True)
class Lines(Opaque):
    """A node's own code for whole rows or columns, chosen by their numbers. It need not work under vmap."""

    is_formula: ClassVar[bool] = False

    def lines(self, numbers: Tensor, *tensors: Tensor) -> Tensor:
        """One line for each number, along a new first axis."""
        raise NotImplementedError

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (self.lines(tensors[0][None], *tensors[1:])[0],)

    def batched(self, tensors: Sequence[Tensor], in_dims: Sequence[int | None]) -> tuple[Tensor, ...]:
        if any(dim is not None for dim in in_dims[1:]):
            return super().batched(tensors, in_dims)
        return (self.lines(*tensors),)


@dataclass(frozen=True)
class Hole:
    """Where a tensor goes among a call's arguments."""

    number: int


class Frozen(NamedTuple):
    """An argument in a form that hashes, and that tells 1 from 1.0 and True."""

    kind: type
    content: Any


def freeze(value: Any, leaf: Callable[[Any], Any] = lambda value: value) -> Any:
    """Nested arguments made hashable, with `leaf` applied to whatever is not a container or a number."""
    if type(value) is int or value is None or isinstance(value, Tensor):  # This runs for every call that is traced.
        return leaf(value)
    if isinstance(value, (tuple, list)):
        return Frozen(list if isinstance(value, list) else tuple, tuple([freeze(part, leaf) for part in value]))
    if isinstance(value, float):
        return Frozen(float, float(value).hex())
    if isinstance(value, slice):
        return Frozen(slice, tuple([freeze(part, leaf) for part in (value.start, value.stop, value.step)]))
    if isinstance(value, complex):  # as text, since the sign of a zero decides the side of a branch cut
        return Frozen(complex, repr(complex(value)))
    if isinstance(value, bool):
        return Frozen(bool, value)
    if isinstance(value, torch.SymBool):
        return Frozen(bool, bool(value))
    return hashable(value) if isinstance(value, SYMBOLIC) else leaf(value)


def thaw(value: Any, leaf: Callable[[Any], Any] = lambda value: value) -> Any:
    """The inverse of `freeze`, with `leaf` applied to whatever was not frozen."""
    if not isinstance(value, Frozen):
        return leaf(value)
    if value.kind is float:
        return float.fromhex(value.content)
    if value.kind is complex:
        return complex(value.content)
    if value.kind is slice:
        return slice(*(thaw(part, leaf) for part in value.content))
    if value.kind in (tuple, list):
        return value.kind(thaw(part, leaf) for part in value.content)
    return value.content


class Autocast(NamedTuple):
    device_type: str
    dtype: torch.dtype

    def applies_to(self, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point and dtype != torch.float64


# They take leading axes as they are, and their rules for vmap would fix a symbolic size.
_SELF_BATCHING = (torch.nn.functional.layer_norm, torch.layer_norm)


@dataclass(frozen=True)
class TorchCall(Opaque):
    """A torch function with its other arguments fixed."""

    function: Callable[..., Any]
    arguments: Any  # frozen (args, keyword pairs), with holes
    autocast: Autocast | None  # as it was when the call was traced

    def call(self, *tensors: Tensor) -> Any:
        args, kwargs = thaw(self.arguments, lambda value: tensors[value.number] if isinstance(value, Hole) else value)
        with nullcontext() if self.autocast is None else torch.autocast(tensors[0].device.type, self.autocast.dtype):
            return self.function(*args, **dict(kwargs))

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        parts = tensors_in(self.call(*tensors))
        for part, result in zip(parts, self.results, strict=True):
            sizes = zip(part.shape, result.shape, strict=False)
            if any(type(found) is type(traced) is int and found != traced for found, traced in sizes):
                raise TraceError(
                    f"the shape of {self.name}'s result depends on the data, and every entry needs the same one. "
                    "Keep all the places, and mask them with torch.where."
                )
        # The formula has the dtypes of one entry on the CPU. Vmap, or autocast on another device, may give others.
        return tuple(p if p.dtype == r.dtype else p.to(r.dtype) for p, r in zip(parts, self.results, strict=True))

    def batched(self, tensors: Sequence[Tensor], in_dims: Sequence[int | None]) -> tuple[Tensor, ...]:
        count = tensors[in_dims.index(0)].shape[0]
        if not is_symbolic(count):
            return super().batched(tensors, in_dims)
        if self.function in _SELF_BATCHING and 0 not in in_dims[1:]:
            return self(*tensors)
        results = super().batched(tensors, in_dims)
        if is_known(count == example(count)):
            raise TraceError(
                f"{self.name} inside an index function cannot be exported with dynamic sizes, since torch.vmap fixes "
                "them. Write it with arithmetic and sums, or export with static sizes."
            )
        return results


def tensors_in(result: Any) -> tuple[Tensor, ...]:
    """A function's tensors, without any None among them."""
    return (result,) if isinstance(result, Tensor) else tuple(part for part in result if part is not None)


@dataclass(frozen=True)
class Derivative(Opaque):
    """A function's derivative by the operands at `places`. It takes the operands, then the directions."""

    function: Opaque
    places: tuple[int, ...]
    forward: bool

    def __post_init__(self) -> None:
        # It runs the function, keeps what that allocates, and allocates about twice as much again.
        object.__setattr__(self, "temporaries", 3 * self.function.temporaries)

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(self.places) if self.forward else len(inexact_results(self.function))
        operands, directions = tensors[:-count], tensors[-count:]

        def varied(*moving: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(self.places, moving, strict=True))
            results = self.function(*(given.get(place, operand) for place, operand in enumerate(operands)))
            return tuple(results[result.slot] for result in inexact_results(self.function))

        moving = tuple(operands[place] for place in self.places)
        if self.forward:
            return torch.func.jvp(varied, tuple(operand.clone() for operand in moving), directions)[1]
        return torch.func.vjp(varied, *moving)[1](directions)


def inexact_results(function: Opaque) -> list[Source]:
    return [result for result in function.results if is_inexact(result.dtype)]

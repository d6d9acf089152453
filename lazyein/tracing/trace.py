"""The state of one run of an index function."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from types import TracebackType
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from lazyein._torch import (
    SCHEMA,
    Observer,
    is_forward_grad_enabled,
    set_forward_grad_enabled,
    set_grad_enabled,
    version_of,
)
from lazyein.errors import TraceError
from lazyein.formula.derivatives import varying
from lazyein.formula.expr import Array, Source, Var
from lazyein.formula.walk import sources
from lazyein.tracing.operands import Operands, Readable


class _Stack(threading.local):
    current: Trace | None = None


_stack = _Stack()


def current_trace() -> Trace | None:
    return _stack.current


_index = cache(partial(Var, "index"))


class Trace(Operands):
    """Collects what an index function reads, while it is the current trace.

    Attributes:
        reads: Each indexing that it did, as (array, frozen key), for inferring sizes.
        versions: The version of each tensor when it was first read.
        watched: Tensors that it used in ordinary torch calls. What was computed from them is stale once they change.
        sizes: What an earlier run of the same function found out about its indices.
        is_provisional: Whether an inner index had to be given a made-up size, so that another run is needed.
        is_final: Whether this is that other run.
        expired: The stand-ins for the arguments of each `le.grad` that has returned.
    """

    def __init__(self, sizes: dict[Var, int] | None = None, is_final: bool = False) -> None:
        super().__init__()
        self.reads: list[tuple[Any, Any]] = []
        self.versions: dict[int, int | None] = {}
        self.watched: list[ref[Tensor]] = []
        self.device = torch.device("cpu")
        self.sizes = dict(sizes or {})
        self.is_provisional, self.is_final = False, is_final
        self.indices: dict[Var, str] = {}
        self.expired: set[Source] = set()
        self._stand_in_slots = count(-2, -1)  # slot -1 is taken by the passes that differentiate
        self._watcher = _Watcher(self.watched)

    def new_index(self, name: str) -> Var:
        var = _index(len(self.indices))
        self.indices[var] = name
        return var

    @contextmanager
    def standing_in(self, arrays: Sequence[Array]) -> Iterator[list[Source]]:
        """A source for each array. Their slots are negative, and have no operand."""
        stand_ins = [Source(next(self._stand_in_slots), array.shape, array.dtype) for array in arrays]
        try:
            yield stand_ins
        finally:
            self.expired.update(stand_ins)

    def source_of(self, operand: Tensor | Readable) -> Source:
        source = super().source_of(operand)
        if source.slot not in self.versions:
            self.versions[source.slot] = version_of(operand) if isinstance(operand, Tensor) else None
            if (device := operand.device).type != "cpu":
                self.device = device
        return source

    def has_gradient(self, array: Array) -> bool:
        """Whether torch would record a gradient for this formula, in the mode that the function was called in."""
        slots = {slot for slot, _, _ in sources([array]) if slot < 0 or self.items[slot].requires_grad}
        return self._modes[0] and array in varying([array], slots)

    def __enter__(self) -> Trace:
        self._outer, _stack.current = _stack.current, self
        # The function is traced as differentiable, whatever mode it is later evaluated in. That also shows when it
        # turns gradients off itself, and when it enters a custom autograd.Function, which turns off both kinds.
        self._modes = torch.is_grad_enabled(), is_forward_grad_enabled()
        _set_modes(True, True)
        self._watcher.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._watcher.__exit__(None, None, None)
        _set_modes(*self._modes)
        _stack.current = self._outer
        if kind is None and any(v is not None and v != version_of(self.items[s]) for s, v in self.versions.items()):
            raise TraceError("the function changes a tensor in place after reading it. Compute a new tensor instead.")


def _set_modes(backward: bool, forward: bool) -> None:
    set_grad_enabled(backward)
    set_forward_grad_enabled(forward)


class _Watcher(Observer):
    """Sees the ordinary torch calls of an index function, which involve no index and so run only once."""

    def __init__(self, watched: list[ref[Tensor]]) -> None:
        super().__init__()
        self.watched = watched

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags and _draws(func, args, kwargs):
            raise TraceError(
                f"{func.__name__.partition('.')[0]} is random, and every entry would get the same draw. "
                "Draw a tensor outside the function and index it, and put modules in eval() mode. "
                "Dropout also applies to the lazy tensor itself."
            )
        for arg in args:
            self.watched += (ref(t) for t in (arg if isinstance(arg, list) else [arg]) if isinstance(t, Tensor))
        return func(*args, **kwargs)


def _draws(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Attention, recurrent layers and dropout count as random, but draw nothing in evaluation mode."""
    schema = getattr(func, SCHEMA).arguments
    given = {p.name: p.default_value for p in schema} | {p.name: a for p, a in zip(schema, args, strict=False)} | kwargs
    return not any(given.get(switch, True) == 0 for switch in ("train", "training", "dropout", "dropout_p"))

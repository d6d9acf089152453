"""Where calls enter lazyein from code that a compiler is tracing."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from lazyein.errors import TraceError

F = TypeVar("F", bound=Callable[..., Any])


class Recorder(Protocol):
    def defer(self, function: Callable[..., Any], blanks: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Note a call for later, and return what `blanks` gives for it."""


class _State(threading.local):
    recorder: Recorder | None = None  # set while `le.jit` traces


state = _State()


def entry_point(function: F) -> F:
    """`torch.compile` leaves the function alone, and calls it between two graphs.

    `torch.compiler.disable` alone would do that, but it imports the compiler, which takes seconds.
    """

    @wraps(function)
    def enter(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, enter)


def deferrable(blanks: Callable[..., Any]) -> Callable[[F], F]:
    """An entry point that computes tensors, and that `le.jit` records as one step.

    `blanks` takes the same arguments, and gives empty tensors like the results.
    """

    def decorate(function: F) -> F:
        @wraps(function)
        def enter(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return torch.compiler.disable(function)(*args, **kwargs)
            if state.recorder is not None:
                return state.recorder.defer(function, blanks, args, kwargs)
            return function(*args, **kwargs)

        return cast(F, enter)

    return decorate


def refuse_to_record(what: str) -> None:
    if state.recorder is not None:
        raise TraceError(f"{what} cannot be recorded.")

"""The calls that `le.jit` records as one step, and does not look into."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol, cast

from lazyein.errors import TraceError
from lazyein.runtime.eager import F, entry_point


class Recorder(Protocol):
    def defer(self, function: Callable[..., Any], blanks: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Note a call for later, and return what `blanks` gives for it."""


class _State(threading.local):
    recorder: Recorder | None = None  # set while `le.jit` traces


state = _State()


def deferrable(blanks: Callable[..., Any]) -> Callable[[F], F]:
    """For a function that computes tensors. `blanks` takes the same arguments, and gives empty ones like those."""

    def decorate(function: F) -> F:
        @entry_point
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if state.recorder is None:
                return function(*args, **kwargs)
            return state.recorder.defer(function, blanks, args, kwargs)

        return cast(F, call)

    return decorate


def refuse_to_record(what: str) -> None:
    if state.recorder is not None:
        raise TraceError(f"{what} cannot be recorded.")

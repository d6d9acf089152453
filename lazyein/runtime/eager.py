"""Keeping `torch.compile` out of lazyein's own Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])

_SKIP = eval_frame._FrameAction.SKIP


def entry_point(function: F) -> F:
    """The compiler ends its graph at a call of the function, and leaves alone all that the function calls.

    `torch.compiler.disable` has that effect too, but imports the compiler, which takes seconds, and slows each call.
    """
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function

"""Telling when a container or a transform has failed on a traced value, which it reports in terms of its own."""

from __future__ import annotations

import inspect
import traceback

import torch
from torch import Tensor

from lazyein.errors import TraceError
from lazyein.tracing.operands import Readable
from lazyein.tracing.value import has_values

_TRANSFORM_FILES = frozenset(inspect.getfile(inspect.unwrap(f)) for f in (torch.func.vmap, torch.func.jacrev))


def raise_if_foreign(error: Exception) -> None:
    if _is_from_transform(error):
        raise TraceError(
            "a transform of torch.func met a value that depends on an index. "
            "For a derivative inside an index function, use le.grad. In place of vmap, nest le.ein."
        ) from error
    if (container := _container_behind(error)) is not None:
        raise TraceError(
            f"a value that depends on an index was given to {container}, and only tensors can take one. "
            "Make it a tensor outside the function, as with torch.tensor(series.to_numpy()), "
            "or use le.lazify for a sparse matrix."
        ) from error


def _is_from_transform(error: Exception) -> bool:
    """Whether the index function itself called a transform, which failed with a traced value at hand."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    for place, frame in enumerate(frames):
        if frame.f_code.co_filename in _TRANSFORM_FILES:
            return any(has_values(list(inner.f_locals.values())) for inner in frames[place:])
        if frame.f_globals.get("__package__") == __package__:
            break
    return False


def _container_behind(error: Exception) -> str | None:
    """The kind of container whose own code raised the error, if it was handed a traced value."""
    found = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package, names = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_locals
        if package in ("lazyein", "torch"):
            found = None  # a container that passes the value on to torch is not at fault
        elif found is None and "self" in names and has_values(list(names.values())):
            owner = names["self"]
            is_array = hasattr(type(owner), "__array_priority__") and not isinstance(owner, Tensor | Readable)
            found = f"{package}.{type(owner).__name__}" if is_array or frame.f_code.co_name == "__getitem__" else None
    return found or ("a dict" if isinstance(error, KeyError) and has_values(error.args) else None)

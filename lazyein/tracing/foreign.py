"""Telling when another library's container has failed on a traced value, which it reports in terms of its own."""

from __future__ import annotations

import traceback

from torch import Tensor

from lazyein.errors import TraceError
from lazyein.tracing.operands import Readable
from lazyein.tracing.value import has_values


def raise_if_foreign(error: Exception) -> None:
    if (container := _container_behind(error)) is not None:
        raise TraceError(
            f"a value that depends on an index was given to {container}, and only tensors can take one. "
            "Make it a tensor outside the function, as with torch.tensor(series.to_numpy()), "
            "or use le.lazify for a sparse matrix."
        ) from error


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

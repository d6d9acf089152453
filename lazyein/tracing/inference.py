"""Inference tensors in an index function, which is traced as differentiable even where gradients are off."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lazyein._torch import pytree
from lazyein.tracing.keywords import keywords_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def accepts_inference_tensors(trace: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """If autograd refuses to save an inference tensor, trace once more, and give it copies."""

    @wraps(trace)
    def retrying(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return trace(*args, **kwargs)
        except RuntimeError as error:
            if not _is_refusal(error):
                raise
        with _Copying():  # which would slow every call if it were always on
            return trace(*args, **kwargs)

    return retrying


def _is_refusal(error: RuntimeError) -> bool:
    return "Inference tensors cannot be saved for backward" in str(error)


class _Copying(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = keywords_of(func, kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not _is_refusal(error):
                raise
        args, kwargs = pytree.tree_map_only(Tensor, lambda t: t.clone() if t.is_inference() else t, (args, kwargs))
        return func(*args, **kwargs)

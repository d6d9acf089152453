"""The table of rules, and the probes that let torch itself decide each result's dtype and each error."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein.formula.expr import Array, free_in
from lazyein.formula.opaque import freeze, thaw
from lazyein.formula.resizing import symbols_in
from lazyein.shapes.fakes import faking
from lazyein.shapes.sizes import example

# With more axes than this among its operands, a probe of size 2 along each would no longer be tiny.
MAX_PROBE_AXES = 12
PAIR = 2


class Unsupported(Exception):
    """The rule does not cover these arguments, so the function is called whole."""


class Invocation(NamedTuple):
    """A torch call, with arrays in place of its tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def over(self, change: Callable[[Array], Any], other: Callable[[Any], Any] = lambda value: value) -> Invocation:
        """The same call, with each array changed."""
        frozen = freeze((self.args, list(self.kwargs.items())))
        args, kwargs = thaw(frozen, lambda value: change(value) if isinstance(value, Array) else other(value))
        return Invocation(self.function, args, dict(kwargs))

    def arrays(self) -> list[Array]:
        found: list[Array] = []
        self.over(found.append)
        return found

    def run(self, stand_in: Callable[[Array], Any]) -> Any:
        """The function's result, with each array replaced, and each symbolic number by its example."""
        function, args, kwargs = self.over(stand_in, example)
        return function(*args, **kwargs)

    def on_tiny(self, fill: Callable[..., Tensor] = torch.ones) -> Any:
        """The result for tensors of the same ranks and dtypes. Sizes are cut to 2, which unlike 1 never broadcasts."""
        most = 2 if sum(array.ndim for array in self.arrays()) <= MAX_PROBE_AXES else 1
        return self.run(lambda x: fill([min(example(size), most) for size in x.shape], dtype=x.dtype, device="cpu"))

    def on_alike(self, fill: Callable[..., Tensor] = torch.ones) -> Any:
        """The same, with sizes that are equal where the true ones are, so that torch checks the shapes too."""
        shapes = [array.shape for array in self.arrays()]
        sizes = {example(size): size for shape in shapes for size in shape}
        all(size == sizes[example(size)] for shape in shapes for size in shape)  # records a guard on symbolic ones
        small = {size: place for place, size in enumerate(sorted({0, 1, *sizes}))}
        try:
            return self.run(lambda x: fill([small[example(n)] for n in x.shape], dtype=x.dtype, device="cpu"))
        except (RuntimeError, ValueError, IndexError) as error:
            if any(size != tiny for size, tiny in small.items()):
                error.args = (f"{error} (on smaller tensors, in place of those of shapes {shapes})",)
            raise

    def on_views(self) -> Any:
        """The result for tensors of the true shapes that take no memory. Only for functions that return views."""
        if not (symbols := symbols_in(self.over(lambda array: array.shape))):
            return self.run(lambda array: ones([], array.dtype).expand(array.shape))
        with faking(symbols[0]):
            function, args, kwargs = self.over(lambda array: torch.empty(array.shape, dtype=array.dtype, device="cpu"))
            return function(*args, **kwargs)


def ones(shape: list[int], dtype: torch.dtype) -> Tensor:
    return torch.ones(shape, dtype=dtype, device="cpu")


class Rule(NamedTuple):
    """`lower` takes the invocation, then the torch function's own arguments."""

    lower: Callable[..., Any]
    is_view: bool  # whether torch's result may share memory with an operand


RULES: dict[str, Rule] = {}


def rule(*names: str, is_view: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, Rule(lower, is_view)))
        return lower

    return register


def require_pairs(*arrays: Array) -> None:
    """For a rule that pays only inside a kernel. What depends on one index is hoisted, and torch's own call is best."""
    if len(free_in(arrays)) < PAIR:
        raise Unsupported


def call_if_it_binds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise Unsupported from None
    return function(*args, **kwargs)

"""An evaluation or a solve, as one step of a recorded function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lazyein._options import Options, use_options
from lazyein.formula.resizing import resized, symbols_in
from lazyein.lazy.base import evaluate, program_of
from lazyein.lazy.blueprint import Blueprint, take_apart
from lazyein.lazy.node import Node, common_device, walk
from lazyein.runtime.execution import plan_for, run_plan
from lazyein.shapes.sizes import hashable

Step = Callable[..., Sequence[Tensor]]


class _Arguments(Node):
    """A call's arguments as one tree, so that lazy tensors among them keep sharing their parts."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__(*args, **kwargs)
        self.args, self.kwargs = args, kwargs

    def _over_dense_tensors(self) -> _Arguments:
        return self


class DeferredCall:
    """A call without its tensors, and with symbolic sizes. How it is computed is decided when sizes are known."""

    def __init__(self, function: Callable[..., Any], blueprint: Blueprint, options: Options) -> None:
        self._function, self._blueprint, self._options = function, blueprint, options
        self.symbols = symbols_in(blueprint)

    def at(self, symbols: Sequence[Any], values: Sequence[Any]) -> Step:
        """The function from its tensors to its results, when the symbols have these values."""
        sizes = dict(zip(map(hashable, symbols), values, strict=True))
        return _Sized(self._function, resized(self._blueprint, sizes.__getitem__), self._options)


def defer(function: Any, args: Any, kwargs: Any, options: Options) -> tuple[DeferredCall, list[Tensor]]:
    """The call, and the tensors that it takes."""
    arguments = _Arguments(args, kwargs)
    arguments._check_fresh()
    blueprint, tensors = take_apart(arguments)
    return DeferredCall(function, blueprint, options), tensors


class _Sized:
    """Its caller keeps it for tensors of one kind, and one state of autograd, so a plan once made stays good."""

    def __init__(self, function: Callable[..., Any], blueprint: Blueprint, options: Options) -> None:
        self._function, self._blueprint, self._options = function, blueprint, options
        self._planned: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        with use_options(self._options):
            if self._planned is not None:
                return self._planned(tensors)
            arguments = self._blueprint.build(tensors)
            result = self._function(*arguments.args, **arguments.kwargs)
            if self._function is evaluate.__wrapped__ and not arguments.kwargs:  # type: ignore[attr-defined]
                self._keep_plan(arguments, tensors)
            return (result,) if isinstance(result, Tensor) else result

    def _keep_plan(self, arguments: _Arguments, tensors: Sequence[Tensor]) -> None:
        """Unless the tree does more than read its tensors: a user's node may compute, and a cache does."""
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        is_plain = all(type(node).__module__.startswith("lazyein.") for node in walk([arguments]))
        if not is_plain or arguments._needs_preparing or len(places) < len(tensors):
            return
        program, read = program_of(arguments.args)
        if all(id(tensor) in places for tensor in read):
            order, device, options = [places[id(t)] for t in read], common_device(arguments.args), self._options
            device = device or arguments.args[0].device
            plan = plan_for(program, read, device, options)
            self._planned = lambda given: run_plan(plan, [given[place] for place in order], device, options)

"""An evaluation or a solve, as one step of a recorded function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein._options import Options, use_options
from lazyein.dag.blueprint import Blueprint, take_apart
from lazyein.dag.node import Node, common_device, walk
from lazyein.formula.resizing import resized, symbols_in
from lazyein.lazy.base import evaluate, program_of
from lazyein.runtime.execution import plan_for, run_plan
from lazyein.shapes.sizes import hashable

Step = Callable[..., Sequence[Tensor]]
Planned = Callable[[Sequence[Tensor]], Sequence[Tensor]]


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
        self._planned: Planned | None = None

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        with use_options(self._options):
            if self._planned is None:
                arguments = self._blueprint.build(tensors)
                self._planned = self._plan(arguments, tensors)
                if self._planned is None:
                    result = self._function(*arguments.args, **arguments.kwargs)
                    return (result,) if isinstance(result, Tensor) else result
            return self._planned(tensors)

    def _plan(self, arguments: _Arguments, tensors: Sequence[Tensor]) -> Planned | None:
        """For an evaluation whose tree does no more than read its tensors. A user's node may compute; a cache does."""
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        if self._function is not inspect.unwrap(evaluate) or arguments.kwargs or len(places) < len(tensors):
            return None
        if arguments._needs_preparing or any(node._is_users() for node in walk([arguments])):
            return None
        program, read = program_of(arguments.args)
        if not all(id(tensor) in places for tensor in read):
            return None
        order, options = [places[id(tensor)] for tensor in read], self._options
        device = common_device(arguments.args) or torch.device("cpu")
        plan = plan_for(program, read, device, options, is_repeated=True)
        return lambda given: run_plan(plan, [given[place] for place in order], device, options)

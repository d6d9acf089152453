"""Running a function on tensors without data, and writing down what it does as an FX graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from lazyein._options import current_options
from lazyein._torch import (
    FakeTensor,
    FakeTensorMode,
    Observer,
    enable_python_dispatcher,
    is_forward_grad_enabled,
    is_func_active,
    no_torch_function,
    pytree,
    set_grad_enabled,
)
from lazyein.compiling.deferred import DeferredCall, defer
from lazyein.dag import deferral
from lazyein.errors import TraceError
from lazyein.shapes.env import ShapeEnv
from lazyein.shapes.sizes import SYMBOLIC, hashable
from lazyein.tracing.keywords import keywords_of

aten = torch.ops.aten

# What reads data or memory, or reads or changes autograd's graph, without passing the dispatcher.
_UNSEEN = frozenset({
    "tolist", "numpy", "__array__", "data_ptr", "backward", "register_hook", "retain_grad", "requires_grad_", "detach_",
    "grad", "__set__", "is_leaf", "storage_offset",
})  # fmt: skip


class _Gate(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _UNSEEN:
            raise TraceError(f"it uses {name}, which a recording would leave out.")
        return func(*args, **keywords_of(func, kwargs))


class Recorder(Observer):
    """The graph takes four sequences: the arguments, what was captured, the sizes and the deferred steps.

    Attributes:
        captured: The tensors and generators that the function reached by itself.
        sizes: The symbolic numbers that the graph and its steps use.
        calls: The deferred calls, and the blank results of each.
    """

    def __init__(self, env: ShapeEnv) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.captured: list[Any] = []
        self.sizes: list[Any] = []
        self.calls: list[tuple[DeferredCall, list[Tensor]]] = []
        self._env, self._fake_mode = env, FakeTensorMode(shape_env=env._solver, allow_non_fake_inputs=True)
        self._inputs = {name: self.graph.placeholder(name) for name in ("arguments", "captured", "sizes", "steps")}
        self._nodes: dict[int, tuple[Any, fx.Node]] = {}  # by id, with the object, which keeps that id its own
        self._size_nodes: dict[Any, fx.Node] = {}
        self._grad_mode, self._is_paused = torch.is_grad_enabled(), False

    def argument(self, place: int, example: Tensor, name: str) -> Tensor:
        shape, strides = self._env._layout(example, name)
        with self._fake_mode, enable_python_dispatcher():
            blank = torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)
            blank = _with_history(blank) if example.requires_grad else blank
        self._nodes[id(blank)] = blank, self._input("arguments", place)
        return blank

    def record(self, function: Callable[[], Any]) -> pytree.TreeSpec:
        """Run the function, and return the structure of its result, whose leaves are the graph's outputs."""
        deferral.state.recorder = self
        try:
            with self._fake_mode, enable_python_dispatcher(), self, _Gate():
                leaves, structure = pytree.tree_flatten(function())
        finally:
            deferral.state.recorder = None
        for leaf in leaves:
            if not isinstance(leaf, (Tensor, *SYMBOLIC, int, float, str, type(None))):
                raise TraceError(f"it returns a {type(leaf).__name__}, and only tensors and numbers can be returned.")
        self.graph.output(self._spelled(leaves))
        # Only views are dropped. Any other call may be there to raise an error.
        self.graph.eliminate_dead_code(
            lambda node: not getattr(node.target, "is_view", node.target is operator.getitem)
        )
        return structure

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or func.namespace == "prim":
            return func(*args, **kwargs)
        self._follow_autograd()
        if func is aten.as_strided.default and (len(args) > 3 or kwargs):
            raise TraceError("it uses as_strided with an offset, which depends on where its input lies in memory.")
        spelled = self._spelled(args), self._spelled(kwargs)
        # A real tensor that the function changes must be changed by the replay alone.
        with no_torch_function():
            args, kwargs = pytree.tree_map_only(Tensor, self._blank_of, (args, kwargs))
        result = (aten.alias.default if func is aten.lift_fresh.default else func)(*args, **kwargs)
        if func is aten.lift_fresh.default:  # torch.tensor(...) is new in each call, and a NumPy array is not
            func = aten.clone.default if self.captured[-1].untyped_storage().resizable() else aten.alias.default
        if result is None or any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result)):
            self._track(result, self.graph.call_function(func, tuple(spelled[0]), spelled[1]))
        return result

    def defer(self, function: Callable[..., Any], blanks: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._follow_autograd()
        call, tensors = defer(function, args, kwargs, current_options())
        for lazy in pytree.tree_leaves((args, kwargs)):
            getattr(lazy, "dtype", None)  # which may trace a user's node, and that cannot be done while paused
        self._is_paused = True
        try:
            with no_torch_function():
                result = blanks(*args, **kwargs)
                if self._grad_mode and any(tensor.requires_grad for tensor in tensors):
                    result = pytree.tree_map(lambda x: _with_history(x) if x.dtype.is_floating_point else x, result)
        finally:
            self._is_paused = False
        results = pytree.tree_leaves(result)
        self._spelled([*call.symbols, *(size for blank in results for size in blank.shape)])
        operands = self._input("steps", len(self.calls)), *self._spelled(tensors)
        self.calls.append((call, results))
        self._track(results, self.graph.call_function(_apply, operands))
        return result

    def _follow_autograd(self) -> None:
        if is_func_active():
            raise TraceError("it applies one of torch.func's transforms. Apply that around the jitted function.")
        if not (is_forward_grad_enabled() or torch.is_inference_mode_enabled()):
            raise TraceError("it applies a custom autograd.Function, whose backward a recording would lose.")
        if self._grad_mode != torch.is_grad_enabled():
            self._grad_mode = not self._grad_mode
            self.graph.call_function(set_grad_enabled, (self._grad_mode,))

    def _blank_of(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self._fake_mode.from_tensor(tensor, static_shapes=True)

    def _input(self, name: str, place: int) -> fx.Node:
        return self.graph.call_function(operator.getitem, (self._inputs[name], place))

    def _spelled(self, value: Any) -> Any:
        """Arguments as the graph has them."""
        if isinstance(value, tuple | list):
            return [self._spelled(item) for item in value]
        if isinstance(value, dict):
            return {key: self._spelled(item) for key, item in value.items()}
        if isinstance(value := hashable(value), SYMBOLIC):
            if value not in self._size_nodes:
                self._size_nodes[value] = self._input("sizes", len(self.sizes))
                self.sizes.append(value)
            return self._size_nodes[value]
        if isinstance(value, torch.SymBool):
            return bool(value)
        if not isinstance(value, Tensor | torch.Generator):
            return value
        if id(value) not in self._nodes:
            if isinstance(value, Tensor) and not is_plain(value):
                raise TraceError(f"it uses a {type(value).__name__} with layout {value.layout} from outside.")
            self._nodes[id(value)] = value, self._input("captured", len(self.captured))
            self.captured.append(value)
        return self._nodes[id(value)][1]

    def _track(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[id(result)] = result, node
        elif isinstance(result, tuple | list):
            for place, part in enumerate(result):
                self._track(part, self.graph.call_function(operator.getitem, (node, place)))


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _with_history(blank: Tensor) -> Tensor:
    """It requires a gradient, and is no leaf, so that it may be changed in place."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.empty((), dtype=blank.dtype, device=blank.device, requires_grad=True)
        return torch.empty_strided(blank.shape, blank.stride(), dtype=blank.dtype, device=blank.device).add_(leaf)


def _apply(step: Callable[..., Any], *tensors: Tensor) -> Any:
    return step(*tensors)

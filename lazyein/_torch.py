"""All that lazyein uses of torch's private interfaces, any of which a release of torch may move.

Most are second names for torch's own objects, so a call costs nothing more, and `torch.compile` still knows them.
"""

# ruff: noqa: F401
import importlib
from collections.abc import Callable
from functools import cache, reduce
from operator import attrgetter, methodcaller, or_
from typing import Any

import torch
from torch import _C, Tensor
from torch._C import _functorch as functorch
from torch._C._dynamo import eval_frame
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.pyfunctorch import coerce_cinterpreter
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as no_transforms
from torch._ops import OperatorBase, OpOverloadPacket
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.passes.shape_prop import _extract_tensor_metadata as tensor_metadata
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as no_dispatch_modes

# Tensors, operators and modules
TensorBase, make_wrapper_subclass, is_zero_tensor = _C.TensorBase, Tensor._make_wrapper_subclass, Tensor._is_zerotensor
base_of, coo_indices, coo_values = attrgetter("_base"), Tensor._indices, Tensor._values
assert_async = torch._assert_async
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default
SCHEMA, IS_ALL_TRUE, FUNCTIONS_CLASS = "_schema", "_is_all_true", "_VariableFunctionsClass"
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_STATE = ("_parameters", "_buffers", "_modules", *MODULE_HOOKS)
GLOBAL_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)

# Modes
set_grad_enabled, set_forward_grad_enabled = _C._set_grad_enabled, _C._set_fwd_grad_enabled
is_forward_grad_enabled, forward_grad_mode = _C._is_fwd_grad_enabled, forward_ad._set_fwd_grad_enabled
is_autocast_on, no_autocast = _C._is_any_autocast_enabled, _C._DisableAutocast
is_jit_tracing = _C._is_tracing
no_torch_function, no_subclass_function = _C.DisableTorchFunction, _C.DisableTorchFunctionSubclass
count_function_modes, function_modes = _C._len_torch_function_stack, torch.overrides._get_current_function_mode_stack
count_dispatch_modes, dispatch_mode = _C._len_torch_dispatch_stack, _C._get_dispatch_mode
FAKE_MODE, PROXY_MODE = _C._TorchDispatchModeKey.FAKE, _C._TorchDispatchModeKey.PROXY

# The precision of float32 products, by backend and operation, and the nodes of autograd's graph
get_precision, set_precision = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
next_node_number, node_number = _C._autograd._get_sequence_nr, methodcaller("_sequence_nr")
after_backward = torch.autograd.Variable._execution_engine.queue_callback

# torch.func
is_func_active, no_func = _C._are_functorch_transforms_active, _C._DisableFuncTorch
is_wrapped, get_unwrapped = functorch.is_functorch_wrapped_tensor, functorch.get_unwrapped
is_legacy_batched, add_batch_dim = functorch.is_legacy_batchedtensor, functorch._add_batch_dim

# These take seconds to import, so each is imported when it is first named.
_SLOW = {
    "torch._dynamo.comptime": ["comptime"],
    "torch._dynamo.guards": ["install_guard"],
    "torch._dynamo.source": ["ConstantSource", "GlobalStateSource"],
    "torch._dynamo.variables": ["BaseListVariable", "NewGlobalVariable", "SymNodeVariable", "TensorVariable"],
    "torch.utils._sympy.functions": ["FloorDiv", "Mod", "PythonMod"],
    "torch.utils._sympy.interp": ["sympy_interp"],
    "torch.utils._sympy.reference": ["PythonReferenceAnalysis"],
}


def __getattr__(name: str) -> Any:
    for module, names in _SLOW.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class Observer(TorchDispatchMode):
    """A dispatch mode that starts quickly."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import the compiler, which takes seconds


def version_of(tensor: Tensor) -> int | None:
    """The counter that in-place changes advance. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def is_transformed() -> bool:
    """Whether this runs under torch.func or forward-mode autograd, where `requires_grad` does not tell all."""
    return is_func_active() or forward_ad._current_level >= 0


def is_only_differentiated() -> bool:
    """Whether every transform around this call, if there is any, is a reverse-mode one."""
    levels = functorch.get_interpreter_stack() or ()
    return forward_ad._current_level < 0 and all(level.key() == functorch.TransformType.Grad for level in levels)


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor within all of torch.func's wrappers."""
    while is_wrapped(tensor):
        tensor = get_unwrapped(tensor)
    return tensor


def vmaps() -> list[Any]:
    """The `vmap`s around this call, innermost last, with None for each transform of another kind."""
    stack = functorch.get_interpreter_stack() or ()
    return [coerce_cinterpreter(level) if level.key() == functorch.TransformType.Vmap else None for level in stack]


def unbatched(tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
    """The whole batch of a `vmap` at this level, and its axis if the tensor has one."""
    return functorch._unwrap_batched(functorch.unwrap_if_dead(tensor), level)


@cache
def _key_set(names: tuple[str, ...]) -> Any:
    return reduce(or_, (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names))


def dispatching(*names: str) -> Any:
    """Within this, those stages of torch's dispatcher are switched on."""
    excluded = _C._dispatch_tls_local_exclude_set() - _key_set(names)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


def hide_from_compiler(function: Callable[..., Any]) -> None:
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]


def compiler_variable(context: Any, name: str) -> Any:
    """A local of the function that called `comptime`."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def compiler_output(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that computes in its own way, so that its memory cannot be read directly."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__

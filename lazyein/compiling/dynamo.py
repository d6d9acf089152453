"""A jitted function inside `torch.compile`, with no graph break.

The compiler is shown the recorded graph and its guards, which are plain Python. Each deferred step becomes a call of
one custom operator, so the compiler can fuse the torch calls around it, and lazyein still plans the step itself.
"""

from __future__ import annotations

import inspect
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CellType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._torch import (
    BaseListVariable,
    GlobalStateSource,
    NewGlobalVariable,
    SymNodeVariable,
    TensorVariable,
    compiler_output,
    compiler_variable,
    comptime,
    dispatching,
    install_guard,
    is_autocast_on,
    pytree,
    set_grad_enabled,
)
from lazyein.compiling.arguments import Arguments, kind_of, patterns_of
from lazyein.compiling.bindings import MISSING, is_same
from lazyein.compiling.deferred import DeferredCall, Step
from lazyein.compiling.recording import Recording
from lazyein.formula.expr import is_inexact
from lazyein.shapes.sizes import SYMBOLIC, example, hashable


class _Operation(NamedTuple):
    """A deferred call. A shape holds numbers, and (n,) for the n-th of the recording's sizes."""

    call: DeferredCall
    symbols: Sequence[Any]
    results: Sequence[tuple[list[Any], torch.dtype, torch.device]]


# Compiled graphs refer to these by number. The numbers are random, since the compiler's disk cache outlives them.
_OPERATIONS: dict[int, _Operation] = {}
_RECORDINGS: list[tuple[Recording, list[int]]] = []
_latest: list[int | None] = [None]

# The stages of torch's dispatcher that a step needs, and that may be switched off while an operator runs.
_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
_TRANSFORM_KEYS = (
    "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchVmapMode", "FuncTorchBatched",
    "FuncTorchBatchedDecomposition", "FuncTorchGradWrapper", "Conjugate", "Negative", "ZeroTensor",
)  # fmt: skip


def call_in_graph(jitted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The compiler traces this function, so it runs once for each graph."""
    tensors: list[Tensor] = []
    pattern = patterns_of(args, kwargs, tensors)  # noqa: F841  (read by _record)
    comptime(_record)
    number = _latest_recording()
    if number is not None:
        recording, handles = _RECORDINGS[number]
        if recording.accepts(*tensors) and current_options() == recording.options:
            sizes = recording.sizes_for(*tensors)
            steps = [_step(handle, sizes) for handle in handles]
            grad_mode = torch.is_grad_enabled()
            leaves = recording.forward(tensors, recording.captured, sizes, steps)
            set_grad_enabled(grad_mode)
            return leaves[0] if recording.is_single else pytree.tree_unflatten(leaves, recording.structure)
    return jitted._call(args, kwargs)


def _record(context: Any) -> None:
    """Runs while compiling, and finds or makes the recording for the compiler's example sizes."""
    jitted, pattern, examples = (_value_of(compiler_variable(context, n)) for n in ("jitted", "pattern", "tensors"))
    _latest[0] = None
    try:
        recording = jitted._recording_for(Arguments(pattern, examples, ()), may_change_state=False)
    except Exception:  # it then runs between two graphs, where it explains itself
        return
    compiler = compiler_output(context)
    if recording is None or is_autocast_on() or _has_pending_change(compiler, recording):
        return
    _guard_on(recording.is_current)
    known = [place for place, (other, _) in enumerate(_RECORDINGS) if other is recording]
    if not known:
        _RECORDINGS.append((recording, [_register(recording, *pair) for pair in recording.calls]))
    _latest[0] = known[0] if known else len(_RECORDINGS) - 1


def _guard_on(condition: Callable[[], bool]) -> None:
    """The compiled code is reused only while the condition holds. The compiler's own guards skip some state."""

    def add(builder: Any, guard: Any) -> None:
        reason = "the state that a jitted function reads is unchanged"
        builder.guard_manager.root.add_lambda_guard(lambda _: condition(), [reason], None)

    install_guard(GlobalStateSource().make_guard(add))


def _has_pending_change(compiler: Any, recording: Recording) -> bool:
    """Whether the compiled function has changed what the trace reads. The compiler makes such changes at its end."""
    effects, owners = compiler.side_effects, {id(binding.owner) for binding in recording.bindings}
    for item in effects.keepalive:
        variable = effects.id_to_variable.get(id(item))
        if variable is None or not effects.is_modified(variable):
            continue
        if isinstance(item, dict | list | deque | set) and id(item) in owners:
            return True
        for name, new in effects.store_attr_mutations.get(variable, {}).items():
            owner = compiler.global_scope if isinstance(variable, NewGlobalVariable) else item
            scope = vars(owner) if isinstance(owner, ModuleType) else owner
            if isinstance(scope, dict | CellType):
                old = next((b.value for b in recording.bindings if b.holder is scope and b.key == name), MISSING)
                is_read = old is not MISSING or (id(owner) in owners and owner is not scope and recording.counts(name))
            else:
                old = inspect.getattr_static(owner, name, MISSING)
                is_read = id(owner) in owners and recording.counts(name)
            if is_read and not (new.is_python_constant() and is_same(new.as_python_constant(), old)):
                return True
    return False


def _value_of(variable: Any) -> Any:
    """What one of the compiler's variables stands for. Asking makes the compiler guard on a number."""
    if isinstance(variable, BaseListVariable):
        return tuple(_value_of(item.realize()) for item in variable.items)
    if isinstance(variable, TensorVariable):
        return _like(variable.as_proxy().node.meta["example_value"])
    if isinstance(variable, SymNodeVariable):
        return variable.evaluate_expr()
    return variable.as_python_constant() if variable.is_python_constant() else variable.value


def _like(blank: Tensor) -> Tensor:
    shape, strides = ([example(size) for size in sizes] for sizes in (blank.shape, blank.stride()))
    tensor = torch.empty_strided(shape, strides, dtype=blank.dtype, device=blank.device)
    return tensor.requires_grad_(blank.requires_grad)


@torch.compiler.assume_constant_result
def _latest_recording() -> int | None:
    return _latest[0]


def _register(recording: Recording, call: DeferredCall, blanks: Sequence[Tensor]) -> int:
    symbols = [hashable(size) for size in recording.sizes]
    places = {size: (place,) for place, size in enumerate(symbols) if isinstance(size, SYMBOLIC)}
    results = [([places.get(n, n) for n in map(hashable, x.shape)], x.dtype, x.device) for x in blanks]
    _OPERATIONS[handle := secrets.randbits(62)] = _Operation(call, symbols, results)
    return handle


def _step(handle: int, sizes: Sequence[Any]) -> Callable[..., Sequence[Tensor]]:
    return lambda *tensors: _deferred(handle, list(sizes), list(tensors))


@lru_cache(maxsize=256)
def _sized(handle: int, sizes: tuple[Any, ...], kinds: Any, grad_mode: bool, threads: int) -> Step:
    call, symbols, _ = _OPERATIONS[handle]
    return call.at(symbols, sizes)


def _run(handle: int, sizes: Sequence[Any], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    kinds = tuple(map(kind_of, tensors))
    return _sized(handle, tuple(sizes), kinds, torch.is_grad_enabled(), torch.get_num_threads())(*tensors)


@torch.library.custom_op(
    "lazyein::deferred", mutates_args=(), schema="(int handle, Scalar[] sizes, Tensor[] tensors) -> Tensor[]"
)
def _deferred(handle: int, sizes: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    with dispatching(*_TRANSFORM_KEYS), torch.no_grad():
        return _fresh(_run(handle, sizes, tensors))


@_deferred.register_fake
def _(handle: int, sizes: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.empty([sizes[n[0]] if isinstance(n, tuple) else n for n in shape], dtype=dtype, device=device)
        for shape, dtype, device in _OPERATIONS[handle].results
    ]


@torch.library.custom_op(
    "lazyein::deferred_backward",
    mutates_args=(),
    schema="(int handle, Scalar[] sizes, Tensor[] tensors, bool[] wanted, Tensor[] cotangents) -> Tensor[]",
)
def _deferred_backward(
    handle: int, sizes: Sequence[Any], tensors: Sequence[Tensor], wanted: Sequence[bool], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    """It runs the step again under autograd, since a compiled graph can save nothing but tensors."""
    with dispatching(*_TRANSFORM_KEYS, *_AUTOGRAD_KEYS), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_(is_wanted) for tensor, is_wanted in zip(tensors, wanted, strict=True)]
        results = [result for result in _run(handle, sizes, leaves) if is_inexact(result.dtype)]
        pairs = [pair for pair in zip(results, cotangents, strict=True) if pair[0].requires_grad]
        moving = [leaf for leaf in leaves if leaf.requires_grad]
        if not pairs:
            return [leaf.new_zeros(leaf.shape) for leaf in moving]
        outputs, directions = zip(*pairs, strict=True)
        return _fresh(torch.autograd.grad(outputs, moving, directions, materialize_grads=True))


@_deferred_backward.register_fake
def _(handle: int, sizes: Any, tensors: Sequence[Tensor], wanted: Sequence[bool], cotangents: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]


def _fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    """An operator's results may share no memory, and must be laid out as was promised."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.handle, ctx.sizes, tensors = inputs
    ctx.wanted, ctx.moving = [tensor.requires_grad for tensor in tensors], [is_inexact(x.dtype) for x in output]
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, cotangents: Sequence[Tensor]) -> tuple[Any, ...]:
    given = [cotangent for cotangent, moves in zip(cotangents, ctx.moving, strict=True) if moves]
    found = iter(_deferred_backward(ctx.handle, ctx.sizes, list(ctx.saved_tensors), ctx.wanted, given))
    return None, None if ctx.sizes else [], [next(found) if is_wanted else None for is_wanted in ctx.wanted]


_deferred.register_autograd(_differentiate, setup_context=_save)

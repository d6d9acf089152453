"""Asking torch about shapes and dtypes without that showing in a graph that is being recorded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from lazyein._torch import (
    FAKE_MODE,
    PROXY_MODE,
    FakeTensorMode,
    dispatch_mode,
    enable_python_dispatcher,
    is_jit_tracing,
    no_dispatch_modes,
    no_torch_function,
)
from lazyein.errors import TraceError


def is_recorded() -> bool:
    """Whether torch calls are being recorded into a graph, and not run."""
    return dispatch_mode(FAKE_MODE) is not None or dispatch_mode(PROXY_MODE) is not None


def refuse_jit_trace() -> None:
    """That tracer turns sizes into tensors, and would record what kernels and solvers return as constants."""
    if is_jit_tracing():
        raise TraceError(
            "torch.jit.trace cannot record lazy tensors, solvers or fused kernels. For speed, use le.jit or "
            "torch.compile. To deploy a formula, use lazyein.export.export; for a GP, trace the model without fuse."
        )


def unrecorded() -> AbstractContextManager[Any]:
    """Within this, torch calls make real tensors, and no recorder sees them."""
    return _without_modes() if is_recorded() else nullcontext()


@contextmanager
def _without_modes() -> Iterator[None]:
    with no_dispatch_modes(), no_torch_function():
        yield


@contextmanager
def faking(size: Any) -> Iterator[None]:
    """Within this, torch calls make tensors without data, which can have this symbolic size and others of its kind."""
    with FakeTensorMode(shape_env=size.node.shape_env, allow_non_fake_inputs=True), enable_python_dispatcher():
        yield


def show_to_recorder(sizes: Iterable[Any]) -> None:
    """Compute symbolic numbers again from their symbols. A graph can use only those that it has seen computed."""
    from lazyein._torch import PythonReferenceAnalysis, sympy_interp

    for size in sizes:
        create = size.node.shape_env.create_symintnode
        sympy_interp(PythonReferenceAnalysis, {s: create(s, hint=None) for s in size.expr.free_symbols}, size.expr)

"""Asking torch about shapes and dtypes without that showing in a graph that is being recorded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from lazyein.errors import TraceError


def is_recorded() -> bool:
    """Whether torch calls are being recorded into a graph, and not run."""
    modes, active = torch._C._TorchDispatchModeKey, torch._C._get_dispatch_mode
    return active(modes.FAKE) is not None or active(modes.PROXY) is not None


def refuse_jit_trace() -> None:
    """That tracer turns sizes into tensors, and would record what kernels and solvers return as constants."""
    if torch.jit.is_tracing():
        raise TraceError(
            "torch.jit.trace cannot record lazy tensors, solvers or fused kernels. For speed, use le.jit or "
            "torch.compile. To deploy a formula, use lazyein.export.export; for a GP, trace the model without fuse."
        )


def unrecorded() -> AbstractContextManager[Any]:
    """Within this, torch calls make real tensors, and no recorder sees them."""
    return _without_modes() if is_recorded() else nullcontext()


@contextmanager
def _without_modes() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def faking(size: Any) -> Iterator[None]:
    """Within this, torch calls make tensors without data, which can have this symbolic size and others of its kind."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(shape_env=size.node.shape_env, allow_non_fake_inputs=True), enable_python_dispatcher():
        yield


def show_to_recorder(sizes: Iterable[Any]) -> None:
    """Compute symbolic numbers again from their symbols. A graph can use only those that it has seen computed."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    for size in sizes:
        create = size.node.shape_env.create_symintnode
        sympy_interp(PythonReferenceAnalysis, {s: create(s, hint=None) for s in size.expr.free_symbols}, size.expr)

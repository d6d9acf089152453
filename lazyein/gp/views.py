"""One kernel under two classes. Views share their attributes, so parameters, priors and state dicts are the same."""

from __future__ import annotations

from typing import Any

from gpytorch.kernels import Kernel


def view_as(kernel: Kernel, kind: type) -> Any:
    view: Any = object.__new__(kind)
    object.__setattr__(view, "__dict__", kernel.__dict__)
    return view


def plain_class(kernel: Kernel) -> type:
    """The class that the kernel had before it was fused."""
    return getattr(type(kernel), "_plain_class", type(kernel))


def plain(kernel: Kernel) -> Kernel:
    return view_as(kernel, plain_class(kernel))

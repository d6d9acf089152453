"""Float32 matrix products in full precision, for work that the TF32 or bfloat16 which a user has allowed would spoil.

Torch's setting belongs to the process. So it is switched by the first thread that needs that, and restored by the last.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

from lazyein._torch import after_backward, get_precision, next_node_number, node_number, pytree, set_precision
from lazyein.runtime.eager import F

_PRODUCTS = (("cuda", "matmul"), ("mkldnn", "matmul"))
# A setting of "none" reads as the one above it does.
_ABOVE = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))


class _Switch:
    """While it is switched, `users` has the user's settings: that of torch's older interface, and each backend's."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.RLock(), 0
        self.users: tuple[str, list[str]] | None = None

    def acquire(self) -> None:
        with self._lock:
            self._holders += 1
            if self.users is None and any(get_precision(*key) in ("tf32", "bf16") for key in _PRODUCTS):
                own = _own_settings()
                for key in _PRODUCTS:  # or the older interface would refuse to answer
                    set_precision(*key, "ieee")
                self.users = torch.get_float32_matmul_precision(), own
                torch.set_float32_matmul_precision("highest")

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders and self.users is not None:
                (older, own), self.users = self.users, None
                torch.set_float32_matmul_precision(older)
                for key, setting in zip(_PRODUCTS, own, strict=True):
                    set_precision(*key, setting)


def _own_settings() -> list[str]:
    """Those of the products, without what they inherit."""
    settings = {}
    for key in _ABOVE:
        settings[key] = get_precision(*key)
        set_precision(*key, "none")
    own = [get_precision(*key) for key in _PRODUCTS]
    for key, setting in settings.items():
        set_precision(*key, setting)
    return own


class _State(threading.local):
    def __init__(self) -> None:
        self.is_inside = False
        self.releases: list[Callable[[], Any]] = []


_switch, _state = _Switch(), _State()


def in_full_precision(function: F) -> F:
    """For the call, and for the part of a later backward pass that differentiates it."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _state.is_inside:
            return function(*args, **kwargs)
        _switch.acquire()
        try:
            _state.is_inside, first = True, next_node_number()
            result = function(*args, **kwargs)
            if _switch.users is not None and torch.is_grad_enabled():
                _guard_graph(result, first)
            return result
        finally:
            _state.is_inside = False
            _switch.release()

    return cast(F, call)


def _guard_graph(result: Any, first: int) -> None:
    """Make autograd's nodes behind the result, from the one with this number on, run in full precision."""
    leaves = pytree.tree_leaves(result)
    tensors = [x for leaf in leaves for x in (leaf._tensors() if hasattr(leaf, "_tensors") else [leaf])]
    pending, seen = [x.grad_fn for x in tensors if isinstance(x, Tensor)], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.next_functions and node_number(node) >= first:
            seen.add(node)
            node.register_prehook(_before_node)
            node.register_hook(_after_node)
            pending += [earlier for earlier, _ in node.next_functions]


def _before_node(*_: Any) -> None:
    """If the node raises, no hook follows. But autograd then drops the pass's callbacks, and that releases too."""

    def callback() -> None: ...

    _switch.acquire()
    _state.releases.append(weakref.finalize(callback, _switch.release))
    after_backward(callback)


def _after_node(*_: Any) -> None:
    _state.releases.pop()()

"""What is built while gradients are off is a constant, as a dense tensor would be.

Such a node holds detached aliases of its tensors, and so do the nodes below it. No rule that takes it apart later can
then find a way back to the gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lazyein._torch import get_unwrapped, is_transformed, is_wrapped
from lazyein.dag.devices import call_on_one_device
from lazyein.dag.freshness import fingerprint
from lazyein.dag.node import Node, mapped, walk
from lazyein.shapes.fakes import is_recorded

T = TypeVar("T")

# A tensor has one alias at a time, since formulas share work and prove symmetry only where they read the same tensor.
_aliases: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()


def following_gradient_mode(constructor: Callable[..., None]) -> Callable[..., None]:
    """A node's `__init__`, which gets its operands on one device, and makes a constant if gradients are off."""

    @wraps(constructor)
    def construct(self: Node, *args: Any, **kwargs: Any) -> None:
        if type(self).__init__ is not construct:  # a subclass has called it
            return constructor(self, *args, **kwargs)
        args, kwargs = call_on_one_device(args, kwargs)
        constructor(self, *args, **kwargs)
        if not torch.is_grad_enabled() and not self._is_alias:
            _make_constant(self)
        return None

    return construct


def as_built_now(result: T) -> T:
    """The result of an operation, which may be a node that existed before, as a constant if gradients are off."""
    if not torch.is_grad_enabled() and isinstance(result, Node):
        return constant(result)
    return result


def constant(operand: Any) -> Any:
    """A tensor or a node with the same value, through which no gradient flows back."""
    if isinstance(operand, Tensor):
        return _without_history(operand) if _has_history(operand) else operand
    if not operand._is_constant:
        _make_constant(operand := operand._shallow_copy())
    return operand


def _make_constant(root: Node) -> None:
    """Change a new node in place. Those below it may have other users, and are copied if they must change."""
    done: dict[int, Any] = {}
    for node in [root] if root._visits == 1 else walk([root], _variable_children):
        new = [x for x in node._operands if isinstance(x, Tensor) and id(x) not in done and _has_history(x)]
        done.update({id(tensor): _without_history(tensor) for tensor in new})
        has_changed = bool(done) and any(id(operand) in done for operand in node._operands)
        if node is root or has_changed or node._is_users():
            copy = done[id(node)] = node if node is root else node._shallow_copy()
            copy._is_constant = True
            if has_changed:
                vars(copy).update(mapped(node._own_state(), lambda value: done.get(id(value), value)))
                copy._watch(copy._operands)


def _variable_children(node: Node) -> list[Node]:
    return [child for child in node._children() if not child._is_constant]


def _has_history(tensor: Tensor) -> bool:
    """Under `vmap` or `jvp`, only the tensor within the wrappers knows."""
    while not tensor.requires_grad and is_wrapped(tensor):
        tensor = get_unwrapped(tensor)
    return tensor.requires_grad


def _without_history(tensor: Tensor) -> Tensor:
    if is_transformed():
        with torch.no_grad():
            return tensor.clone()  # unlike `detach`, `no_grad` lets forward-mode derivatives through
    if is_recorded() or tensor.layout != torch.strided:
        return tensor.detach()
    key = id(tensor), fingerprint(tensor), tensor.is_conj(), tensor.is_neg()
    if (alias := _aliases.get(key)) is None or alias.requires_grad:
        alias = _aliases[key] = tensor.detach()
    return alias

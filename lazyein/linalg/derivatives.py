"""Derivatives through a tree of lazy tensors, and a guard for results that have only a first one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lazyein._options import current_options, use_options
from lazyein._torch import forward_grad_mode, is_func_active, is_transformed
from lazyein.dag.node import walk
from lazyein.lazy.base import LazyTensor
from lazyein.runtime.eager import entry_point
from lazyein.runtime.precision import in_full_precision


@contextmanager
def undifferentiated() -> Iterator[None]:
    """As `torch.no_grad`, which alone would let forward-mode derivatives through."""
    with torch.no_grad(), forward_grad_mode(False):
        yield


def rebuilt(A: LazyTensor, tensors: Sequence[Tensor]) -> LazyTensor:
    """The tree over these tensors, given in the order of `A._tensors()`."""
    new = {id(old): tensor for old, tensor in zip(A._tensors(), tensors, strict=True) if tensor is not old}
    return A._map_tensors(lambda old: new.get(id(old), old)) if new else A


def _has_user_nodes(A: LazyTensor) -> bool:
    return any(node._is_users() for node in walk([A]))


def may_vary(A: LazyTensor) -> bool:
    """Whether autograd could record a product with `A`. It computes nothing, and errs towards yes."""
    if is_transformed():
        return True
    return torch.is_grad_enabled() and (any(tensor.requires_grad for tensor in A._tensors()) or _has_user_nodes(A))


def reads_other_parameters(A: LazyTensor) -> bool:
    """Whether a user's node depends on parameters that it did not pass to `super().__init__`, such as a module's."""
    if not (torch.is_grad_enabled() and _has_user_nodes(A)):
        return False
    detached = rebuilt(A, [tensor.detach() for tensor in A._tensors()])
    return (detached @ torch.zeros(A.shape[-1], 1, dtype=A.dtype, device=A.device)).requires_grad


def pullback(function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor) -> Sequence[Tensor]:
    """The partial derivatives of `function` by its arguments alone, even if they or its closure share a history."""
    if is_func_active():
        return torch.func.vjp(function, *inputs)[1](cotangent)
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [x.clone() if is_recorded and x.requires_grad else x.detach().requires_grad_() for x in inputs]
        output = function(*aliases)
    if not output.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(
        output, aliases, cotangent, retain_graph=True, create_graph=is_recorded, materialize_grads=True
    )


def first_order(value: Tensor, what: str) -> Tensor:
    """`value`, whose graph gives the right first derivative only. Taking a second raises."""
    return _FirstOrder.apply(value, what) if value.requires_grad or is_transformed() else value


def with_higher_orders(value: Tensor, exact: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """`value`, whose own graph gives its gradient, unless that is to be differentiated: then `exact(*tensors)` does."""
    return _HigherOrders.apply(value, exact, *tensors) if value.requires_grad else value


class _HigherOrders(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, exact: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.exact, ctx.options = exact, current_options()
        ctx.set_materialize_grads(False)
        return value.clone()

    @staticmethod
    @entry_point
    @in_full_precision
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if gradients[0] is None or not torch.is_grad_enabled():
            return gradients[0], None, *[None] * len(tensors)
        places = [place for place, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted]

        def exact(*moving: Tensor) -> Tensor:
            given = dict(zip(places, moving, strict=True))
            return ctx.exact(*(given.get(place, tensor) for place, tensor in enumerate(tensors)))

        with use_options(ctx.options):
            found = pullback(exact, [tensors[place] for place in places], gradients[0])
        return None, None, *map(dict(zip(places, found, strict=True)).get, range(len(tensors)))


class _FirstOrder(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, what: str) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])
        ctx.set_materialize_grads(False)
        ctx.what = inputs[1]

    @staticmethod
    @entry_point
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None]:
        return None if gradients[0] is None else _Final.apply(gradients[0], *ctx.saved_tensors, ctx.what), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _Final.apply(tangents[0], *ctx.saved_tensors, ctx.what)


class _Final(torch.autograd.Function):
    """A derivative that also depends on the value, so that every path to a second derivative passes through here."""

    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: Tensor, value: Tensor, what: str) -> Tensor:
        return derivative.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
        ctx.what = inputs[2]

    @staticmethod
    @entry_point
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(f"{ctx.what} has no second derivative. For one, use torch on A.evaluate().")

    jvp = backward

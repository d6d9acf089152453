"""How a node multiplies: by its entry formula, or by a route of its own, within the memory budget.

A node declares what its route takes in `_route`. Whether a product goes that way is one question, `_route_for`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._torch import is_transformed
from lazyein.formula.expr import working_type
from lazyein.runtime.memory import budget_for, narrowed
from lazyein.shapes.sizes import greatest, is_symbolic


class Route(NamedTuple):
    """A way to multiply other than by the entry formula. The figures are for one matrix and one column.

    Attributes:
        operations: About how many it takes, where the formula takes one for each entry.
        workspace: How many numbers it holds at once, besides its result.
        is_hidden: Whether the planner cannot find it in the formula, as it can for a diagonal or a product.
    """

    operations: int
    workspace: int
    is_hidden: bool


class ThroughParts:
    """For a node whose route, `_product`, calls on the nodes below it. A tangled tree multiplies by its formula."""

    def _route_for(self: Any, transposed: bool = False) -> Route | None:
        return None if self._is_tangled else self._route

    def _t_product(self: Any, rhs: Tensor) -> Tensor:
        return self._transpose_nonbatch()._matmul(rhs)

    def _matmul(self: Any, rhs: Tensor) -> Tensor:
        return self._product(rhs) if self._route_for() else self._by_formula(rhs)

    def _t_matmul(self: Any, rhs: Tensor) -> Tensor:
        return self._t_product(rhs) if self._route_for(transposed=True) else self._by_formula(rhs, transposed=True)


def is_hidden(route: Route | None) -> bool:
    """Whether a formula that only reads the node's entries would lose a faster product."""
    return route is not None and route.is_hidden


def offers_shortcuts(node: Any) -> bool:
    """Whether the node, or one below it, may have something for a formula to call."""
    return node._has_shortcut_below or node._assembles or is_hidden(node._route)


def route_of(node: Any) -> Route:
    """The node's own route, or the figures of its formula."""
    if node._route is not None:
        return node._route
    array = getattr(node, "_array", None)
    is_broadcast = array is not None and any(axis not in array.body.free for axis in array.binds[-2:])
    return Route(sum(node.matrix_shape) if is_broadcast else math.prod(node.matrix_shape), 0, is_hidden=False)


def workspace_bytes(node: Any, matrices: int) -> int:
    """What a product with one column in each of so many matrices holds, its own result included."""
    return (route_of(node).workspace + greatest(*node.matrix_shape)) * matrices * working_type(node.dtype).itemsize


def within_budget(
    node: Any, multiply: Callable[[Tensor], Tensor], rhs: Tensor, shape: tuple[int, ...], share: int = 1
) -> Tensor | None:
    """`multiply(rhs)`, of this shape, taking as many columns at a time as fit in `1 / share` of the budget.

    None if not even one column fits.
    """
    settings = current_options()
    budget, columns = budget_for(settings, rhs.device) // share, shape[-1]
    result_bytes, each = math.prod(shape) * node.dtype.itemsize, workspace_bytes(node, math.prod(shape[:-2]))
    if is_symbolic(each, columns) or not route_of(node).workspace:
        return multiply(rhs)
    if each * columns < budget:
        if settings.max_memory is None:
            return multiply(rhs)
        with narrowed(budget - route_of(node).workspace * math.prod(shape[:-2]) * columns * rhs.itemsize, rhs.device):
            return multiply(rhs)
    step = (budget - result_bytes) // 2 // max(each, 1)  # the other half is for the formulas among the parts
    if step < 1:
        return None
    result = None
    with narrowed(budget - result_bytes - step * each, rhs.device):
        for start in range(0, columns, step):
            piece = multiply(rhs[..., start : start + step])
            result = piece.new_empty(shape) if result is None else result
            result[..., start : start + step] = piece
    return result


def carries_derivatives(tensor: Tensor) -> bool:
    """Whether a route must treat the tensor's values as variables, whatever they are now."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or is_transformed()

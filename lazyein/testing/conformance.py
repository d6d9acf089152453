"""Every hook of a node, compared with the same operation on its dense value."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyein._options import options
from lazyein.formula.expr import is_inexact
from lazyein.lazy import LazyTensor

Operation = Callable[[Any], Any]

# Errors are measured against the result's largest entry, in multiples of the dtype's precision to this power. That
# allows for FFTs and reordered sums, and is far below what any mistake in a rule gives.
PRECISION_POWER = 2 / 3


def check_lazy(lazy: LazyTensor, dense: Tensor) -> None:
    """Raise AssertionError, naming the operation, unless `lazy` behaves as `dense` does.

    It checks facts, entries, indexing, transposes, batch operations, diagonals, sums and products on both sides.
    Gradients are checked too, against `dense`, for each of the node's tensors from which `dense` was computed.
    """
    for fact in ("shape", "dtype", "device"):
        if getattr(lazy, fact) != getattr(dense, fact):
            raise AssertionError(f"{fact} is {getattr(lazy, fact)}, and should be {getattr(dense, fact)}.")
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        if is_inexact(dense.dtype):
            return torch.randn(shape, generator=generator, dtype=dense.dtype).to(dense.device)
        return torch.randint(0, 3, shape, generator=generator).to(dense)

    with torch.no_grad():
        for backend in ("auto", "tiled"):
            with options(backend=backend):
                for name, operation in (("evaluate()", lambda a: a), *_products(dense, draw), *_selections(dense)):
                    _compare(f"{name}, with the {backend} backend", operation(lazy), operation(dense))
    if dense.requires_grad:
        with torch.enable_grad():
            _check_gradients(lazy, dense, draw)


def _selections(dense: Tensor) -> Iterator[tuple[str, Operation]]:
    yield "sum()", lambda a: a.sum()
    yield "expand()", lambda a: a.expand(2, *dense.shape)
    for axis, size in enumerate(dense.shape):
        repeats = torch.tensor([size - 1, 0, -1, size // 2, 0], device=dense.device)
        keys: dict[str, Any] = {"1:": slice(1, None), ":-1:2": slice(None, -1, 2), ":0": slice(0)}
        for text, key in (keys | ({"-1": -1, "a tensor": repeats} if size else {})).items():
            yield f"indexing axis {axis} by {text}", lambda a, key=(*[slice(None)] * axis, key): a[key]  # type: ignore[misc]
        yield f"sum({axis})", lambda a, axis=axis: a.sum(axis)  # type: ignore[misc]
    if dense.ndim and dense.numel():
        paired = tuple(torch.arange(-3, 4, device=dense.device) * (a + 1) % n for a, n in enumerate(dense.shape))
        yield "paired index tensors", lambda a: a[paired]
    if dense.ndim >= 2:
        yield "a principal block", lambda a: a[..., 1:, 1:]
        yield "mT", lambda a: a.mT
        for offset in (-1, 0, 1):
            yield f"diagonal({offset})", lambda a, offset=offset: a.diagonal(offset, -2, -1)  # type: ignore[misc]
    if dense.ndim >= 4:
        yield "permute()", lambda a: a.permute(*range(1, dense.ndim - 2), 0, -2, -1)


def _products(dense: Tensor, draw: Callable[..., Tensor]) -> Iterator[tuple[str, Operation]]:
    if dense.ndim < 2 or dense.dtype == torch.bool:
        return
    *batch, rows, columns = dense.shape
    vector, matrix, batched, left = draw(columns), draw(columns, 3), draw(2, *batch, columns, 2), draw(3, rows)
    yield "a product with a vector", lambda a: a @ vector
    yield "a product with a matrix", lambda a: a @ matrix
    yield "a product with a larger batch", lambda a: a @ batched
    yield "a product from the left", lambda a: left @ a
    yield "a product of mT", lambda a: a.mT @ left.mT
    yield "a product after indexing", lambda a: a[..., 1:, ::2] @ matrix[::2]


def _check_gradients(lazy: LazyTensor, dense: Tensor, draw: Callable[..., Tensor]) -> None:
    tensors = lazy._tensors()
    leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
    pairs = [("evaluate()", lazy.evaluate(), dense)]
    if dense.ndim >= 2:
        right = draw(dense.shape[-1], 2)
        pairs.append(("a product", lazy @ right, dense @ right))
    for name, result, expected in pairs:
        if not result.requires_grad:
            raise AssertionError(f"{name} has no gradient, and the dense value has.")
        weights = draw(*expected.shape)
        grad = partial(torch.autograd.grad, inputs=leaves, grad_outputs=weights, retain_graph=True, allow_unused=True)
        for number, (found, wanted) in enumerate(zip(grad(result), grad(expected), strict=True) if leaves else ()):
            if wanted is not None:
                gradient = torch.zeros_like(wanted) if found is None else found
                _compare(f"the gradient of {name} by tensor {number}", gradient, wanted)
    if dense.ndim >= 2 and not dense.dtype.is_complex:
        left, right = draw(*dense.shape[:-1], 2), draw(*dense.shape[:-2], dense.shape[-1], 2)
        own, default = lazy._quad_form_derivative(left, right), LazyTensor._quad_form_derivative(lazy, left, right)
        for number, (claimed, derived) in enumerate(zip(own, default, strict=True)):
            if derived is not None and tensors[number].requires_grad:
                _compare(f"_quad_form_derivative for tensor {number}", claimed, derived)


def _compare(name: str, found: Any, wanted: Tensor) -> None:
    found = found.evaluate() if isinstance(found, LazyTensor) else found
    if wanted.layout != torch.strided:
        found, wanted = found.to_dense(), wanted.to_dense()
    rtol = atol = 0.0
    if is_inexact(wanted.dtype) and wanted.numel():
        rtol = torch.finfo(wanted.dtype).eps ** PRECISION_POWER
        atol = rtol * max(wanted.detach().abs().nan_to_num(0, 0).max().item(), 1.0)
    torch.testing.assert_close(found, wanted, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{name}: {text}")

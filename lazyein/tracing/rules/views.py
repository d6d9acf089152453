"""Rules that rearrange an array, or convert its entries, and do no arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from lazyein.formula.expr import ZERO, Array, Const, Expr, apply, is_inexact, where, working_type
from lazyein.formula.simplify import unravel
from lazyein.shapes.sizes import example, is_symbolic, shape_of
from lazyein.tracing.arrays import at, build, stretched
from lazyein.tracing.rules.registry import Invocation, Unsupported, ones, rule


def reshape(array: Array, shape: Sequence[int]) -> Array:
    """Only the axes that merge or split pay for index arithmetic."""
    shape = shape_of(shape)

    def entry(indices: list[Expr]) -> Expr:
        if 0 in shape:  # no entry is ever read, but gradients stay connected
            empty = indices[list(shape).index(0)]
            return at(array, [empty if size == 0 else ZERO for size in array.shape])
        new = list(zip(indices, shape, strict=True))
        old = list(array.shape)
        chosen: list[Expr] = []
        while old:
            group = [old.pop(0)]
            flat: Expr = ZERO
            covered, needed = 1, group[0]
            while covered != needed:
                if covered < needed:
                    index, size = new.pop(0)
                    flat, covered = flat * size + index, covered * size
                else:
                    group.append(old.pop(0))
                    needed *= group[-1]
            chosen += unravel(flat, group)
        return at(array, chosen)

    return build(shape, entry)


def permute(array: Array, dims: Sequence[int]) -> Array:
    return build([array.shape[dim] for dim in dims], lambda new: at(array, [new[dims.index(a)] for a in sorted(dims)]))


@rule("reshape", "reshape_as", "view", "view_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", is_view=True)
def _reshape(call: Invocation, input: Array, *args: Any, **kwargs: Any) -> Array:
    if any(isinstance(argument, torch.dtype) for argument in (*args, *kwargs.values())):
        raise Unsupported
    return reshape(input, call.on_views().shape)


@rule("expand", "expand_as", "broadcast_to", is_view=True)
def _expand(call: Invocation, input: Array, *_: Any, **__: Any) -> Array:
    return stretched(input, call.on_views().shape)


@rule("broadcast_tensors", is_view=True)
def _broadcast(call: Invocation, *tensors: Array) -> tuple[Array, ...]:
    return tuple(stretched(array, view.shape) for view, array in zip(call.on_views(), tensors, strict=True))


@rule("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT", is_view=True)
def _permute(call: Invocation, input: Array, *_: Any, **__: Any) -> Array:
    # Axis a is given the size a + 2, so the result's shape spells the permutation.
    result = call.run(lambda array: ones([], array.dtype).expand(list(range(2, array.ndim + 2))))
    return permute(input, [size - 2 for size in result.shape])


@rule("mH", "H", "adjoint", is_view=True)
def _adjoint(call: Invocation, input: Array) -> Array:
    return conj(call, _permute(call, input))


@rule("conj", "conj_physical", is_view=True)
def conj(call: Invocation, input: Array) -> Array:
    return Array(input.binds, apply("conj", input.body)) if input.dtype.is_complex else input


@rule("real", "imag", is_view=True)
def _part(call: Invocation, input: Array) -> Array:
    call.on_tiny()
    return Array(input.binds, apply(call.function.__name__, input.body)) if input.dtype.is_complex else input


@rule("view_as_real", is_view=True)
def _as_real(call: Invocation, input: Array) -> Array:
    call.on_tiny()

    def entry(indices: list[Expr]) -> Expr:
        z = at(input, indices[:-1])
        return where(indices[-1].eq(0), apply("real", z), apply("imag", z))

    return build([*input.shape, 2], entry)


@rule("view_as_complex", is_view=True)
def _as_complex(call: Invocation, input: Array) -> Array:
    if input.shape[-1:] != (2,) or input.dtype not in (torch.float32, torch.float64):
        raise Unsupported
    return build(input.shape[:-1], lambda place: apply("complex", *(at(input, [*place, Const(k)]) for k in range(2))))


@rule("diagonal", is_view=True)
def _diagonal(call: Invocation, input: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    def entry(indices: list[Expr]) -> Expr:
        *others, place = indices
        fixed = {dim1 % input.ndim: place + max(-offset, 0), dim2 % input.ndim: place + max(offset, 0)}
        return at(input, [fixed[axis] if axis in fixed else others.pop(0) for axis in range(input.ndim)])

    return build(call.on_views().shape, entry)


@rule("resolve_conj", "resolve_neg", is_view=True)
@rule("clone", "contiguous")
def _same(call: Invocation, input: Array, **_: Any) -> Array:
    call.on_tiny()
    return input


@rule("dropout")
def _dropout(call: Invocation, input: Array, p: float = 0.5, training: bool = True) -> Array:
    if training and p:
        raise Unsupported
    return _same(call, input)


@rule("detach", "data", is_view=True)
def detach(call: Invocation | None, input: Array) -> Array:
    return Array(input.binds, apply("detach", input.body)) if is_inexact(input.dtype) else input


@rule("nan_to_num")
def _finite(call: Invocation, input: Array, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Array:
    """Unlike a composite, it needs the limits of a half type."""
    if not call.on_tiny().is_floating_point():
        raise Unsupported
    x, largest = input.body.to(working_type(input.dtype)), torch.finfo(input.dtype).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    body = where(x.ne(x), nan or 0, where(x.eq(math.inf), high, where(x.eq(-math.inf), low, x)))
    return Array(input.binds, body.to(input.dtype))


CASTS = ("float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool", "cfloat", "cdouble")


@rule("to", "type", "type_as", "as_tensor", *CASTS)
def _cast(call: Invocation, input: Array, *_: Any, **__: Any) -> Array:
    result = call.on_tiny()
    if not isinstance(result, torch.Tensor):
        raise Unsupported
    return Array(input.binds, input.body.to(result.dtype))


@rule("zeros_like", "ones_like", "full_like")
def _filled(call: Invocation, input: Array, fill_value: Any = None, *, device: Any = None, **options: Any) -> Array:
    if isinstance(fill_value, Array):
        raise Unsupported
    filler = call.function(ones([], input.dtype), *([] if fill_value is None else [example(fill_value)]), **options)
    return Array(input.binds, Const(fill_value if is_symbolic(fill_value) else filler.item(), filler.dtype))

"""Rules for sums of products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import Any

import torch

from lazyein.errors import ShapeError
from lazyein.formula.expr import Array, Expr, Var, working_type
from lazyein.formula.reductions import total
from lazyein.tracing.arrays import at, broadcast_shapes, build, indices_of, over
from lazyein.tracing.rules.registry import Invocation, Unsupported, require_pairs, rule
from lazyein.tracing.rules.views import conj, permute


def _contract(variables: Sequence[Var], factors: Sequence[Expr], dtype: torch.dtype) -> Expr:
    return total(variables, reduce(mul, (factor.to(dtype).to(working_type(dtype)) for factor in factors))).to(dtype)


def product_shape(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...]:
    """The shape of `left @ right`."""
    if not left or not right or left[-1] != right[-min(len(right), 2)]:
        raise ShapeError(f"cannot multiply shapes {tuple(left)} and {tuple(right)}: their inner sizes must agree.")
    return (*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


def matmul(left: Array, right: Array, dtype: torch.dtype) -> Array:
    shape, inner = product_shape(left.shape, right.shape), Var("inner", 0, left.shape[-1])

    def entry(indices: list[Expr]) -> Expr:
        column = [indices.pop()] if right.ndim > 1 else []
        row = [indices.pop()] if left.ndim > 1 else []
        return _contract([inner], [at(left, [*indices, *row, inner]), at(right, [*indices, inner, *column])], dtype)

    return build(shape, entry)


@rule("matmul", "linalg_matmul", "mm", "bmm", "mv", "dot")
def _matmul(call: Invocation, input: Array, other: Array) -> Array:
    product_shape(input.shape, other.shape)
    return matmul(input, other, call.on_tiny().dtype)


@rule("inner", "vdot")
def _inner(call: Invocation, input: Array, other: Array) -> Array:
    if input.ndim != 1 or other.ndim != 1:
        raise Unsupported
    return _matmul(call, conj(call, input) if call.function.__name__ == "vdot" else input, other)


@rule("outer")
def _outer(call: Invocation, input: Array, vec2: Array) -> Array:
    dtype = call.on_tiny().dtype
    return build([*input.shape, *vec2.shape], lambda ij: _contract([], [at(input, ij[:1]), at(vec2, ij[1:])], dtype))


@rule("linear")
def _linear(call: Invocation, input: Array, weight: Array, bias: Array | None = None) -> Array:
    product_shape(input.shape, weight.shape[::-1])
    dtype = call.on_tiny().dtype
    product = matmul(input, permute(weight, range(weight.ndim)[::-1]), working_type(dtype))
    if bias is None:
        return Array(product.binds, product.body.to(dtype))
    if broadcast_shapes(product.shape, bias.shape) != product.shape:
        raise Unsupported
    return Array(product.binds, (product.body + at(bias, indices_of(product.binds)).to(product.dtype)).to(dtype))


@rule("bilinear")
def _bilinear(call: Invocation, input1: Array, input2: Array, weight: Array, bias: Array | None = None) -> Array:
    require_pairs(input1, input2, weight)
    dtype = call.on_alike().dtype
    left, right = (Var("inner", place, size) for place, size in enumerate(weight.shape[1:]))

    def entry(indices: list[Expr]) -> Expr:
        *batch, output = indices
        row = _contract([left], [at(input1, [*batch, left]), at(weight, [output, left, right])], working_type(dtype))
        value = _contract([right], [row, at(input2, [*batch, right])], row.dtype)
        return (value if bias is None else value + at(bias, [output]).to(row.dtype)).to(dtype)

    return build([*input1.shape[:-1], weight.shape[0]], entry)


@rule("tensordot")
def _tensordot(call: Invocation, a: Array, b: Array, dims: Any = 2) -> Array:
    require_pairs(a, b)
    if not isinstance(dims, int) or a.shape[a.ndim - dims :] != b.shape[:dims]:
        raise Unsupported
    dtype, kept = call.on_tiny().dtype, a.ndim - dims
    inner = [Var("inner", place, size) for place, size in enumerate(b.shape[:dims])]

    def entry(indices: list[Expr]) -> Expr:
        return _contract(inner, [at(a, [*indices[:kept], *inner]), at(b, [*inner, *indices[kept:]])], dtype)

    return build([*a.shape[:kept], *b.shape[dims:]], entry)


@rule("einsum")
def _einsum(call: Invocation, equation: Any, *operands: Any) -> Array:
    from opt_einsum.parser import parse_einsum_input  # here, since most programs have no einsum

    dtype = call.on_tiny().dtype
    arrays: Sequence[Array] = operands[0] if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or dtype == torch.bool:
        raise Unsupported
    try:
        inputs, output, _ = parse_einsum_input([equation, *([1] * array.ndim for array in arrays)], shapes=True)
    except ValueError:
        raise Unsupported from None
    terms = list(zip(inputs.split(","), arrays, strict=True))
    sizes: dict[str, list[tuple[int]]] = {}
    for letters, array in terms:
        for letter, size in zip(letters, array.shape, strict=True):
            sizes.setdefault(letter, []).append((size,))
    variables = {letter: Var("letter", ord(letter), *broadcast_shapes(*found)) for letter, found in sizes.items()}
    factors = [at(array, indices_of(variables[letter] for letter in letters)) for letters, array in terms]
    summed = [var for letter, var in variables.items() if letter not in output]
    return over([variables[letter] for letter in output], _contract(summed, factors, dtype))

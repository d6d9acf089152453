"""The torch operations that have a node of their own, or under which some structure survives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from lazyein.dag.dispatch import operation
from lazyein.dag.products import is_hidden
from lazyein.errors import ShapeError
from lazyein.formula.callers import note_caller
from lazyein.formula.expr import HALF_TYPES, NUMBERS, Const
from lazyein.formula.reductions import PLAIN_REDUCTIONS
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.block_diag import BlockDiagLazyTensor
from lazyein.lazy.complexified import ConjugateLazyTensor
from lazyein.lazy.composite import Composite, promoted
from lazyein.lazy.diag import DiagLazyTensor
from lazyein.lazy.formula import DerivedLazyTensor, derive
from lazyein.lazy.kronecker import KroneckerLazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.lazy.rescaled import RescaledLazyTensor
from lazyein.lazy.scaled import ScaledLazyTensor, is_scale
from lazyein.lazy.sum import SumLazyTensor
from lazyein.lazy.triangular import TriangularLazyTensor
from lazyein.operations.conversion import cast
from lazyein.operations.hadamard import hadamard
from lazyein.shapes.sizes import hashable, may_assume
from lazyein.tracing.lowering import meaning_of
from lazyein.tracing.rules.losses import LOSSES
from lazyein.tracing.rules.views import CASTS

# Each rule takes the operation's plain result, which has torch's shape and dtype, and then its arguments.
Rule = Callable[..., LazyTensor | None]
# Besides the pointwise functions, these become a node that is a formula of its operands.
REDUCTIONS = (*PLAIN_REDUCTIONS, "mean", "argmax", "argmin", "logsumexp", "any", "all", "trace")
STATISTICS = ("var", "std", "nansum", "count_nonzero", "norm", "linalg_norm", "linalg_vector_norm", "normalize")
DISTANCES = ("cdist", "pairwise_distance", "cosine_similarity")
SELECTIONS = ("diagonal", "tril", "triu", "gather", "take_along_dim", "flip", "roll")
DERIVED = (*REDUCTIONS, *STATISTICS, *DISTANCES, *SELECTIONS, *LOSSES, "softmax", "log_softmax", "mH", "conj", *CASTS)


@operation("pointwise", *DERIVED, takes_function=True)
def derived(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The formula of this operation, or a better node with its value."""
    name, swapped, _, _ = meaning_of(function)
    args = tuple(lazify(x) if isinstance(x, torch.Tensor) and x.layout != torch.strided else x for x in args)
    plain, rule = derive(function, *args, **kwargs), _RULES.get(name)
    if isinstance(plain, DerivedLazyTensor):
        note_caller(name, plain._array)
    if rule is None or not args or (name in _ARITHMETIC and (plain.ndim < 2 or plain.dtype == torch.bool)):
        return plain
    if name in _ARITHMETIC and (kwargs.keys() - {"alpha"} or len(args) != _ARITHMETIC[name]):
        return plain
    better = rule(plain, *map(_operand, args[::-1] if swapped else args), **kwargs)
    return plain if better is None else better


def _operand(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return lazify(value) if isinstance(value, torch.Tensor | np.ndarray) else hashable(value)


def _is_matrix_of(plain: LazyTensor, value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.ndim > 1 and value.matrix_shape == plain.matrix_shape


def _add(plain: LazyTensor, a: Any, b: Any, alpha: Any = 1, sign: int = 1) -> LazyTensor | None:
    """A number, a row or a column is a term too, if that spares a structure beside it."""
    matrices = [term for term in (a, b) if _is_matrix_of(plain, term)]
    if len(matrices) < 2:
        if not matrices or not matrices[0]._route or matrices[0]._is_stored or plain.dtype in HALF_TYPES:
            return None
        a, b = (term if term is matrices[0] else _spread(term, plain) for term in (a, b))
    b = cast(b, plain.dtype)
    return SumLazyTensor(cast(a, plain.dtype), b if alpha * sign == 1 else ScaledLazyTensor(b, alpha * sign))


def _spread(value: Any, plain: LazyTensor) -> LazyTensor:
    if isinstance(value, NUMBERS):
        value = lazify(torch.full((), Const(value, plain.dtype).value, dtype=plain.dtype, device=plain.device))
    value = cast(value.to(plain.device), plain.dtype)
    return value.expand(*value.shape[:-2], *plain.matrix_shape)


def _mul(plain: LazyTensor, a: Any, b: Any) -> LazyTensor | None:
    for base, factor in ((a, b), (b, a)):
        if _is_matrix_of(plain, base) and is_scale(factor):
            return ScaledLazyTensor(base, factor)
    if isinstance(a, LazyTensor) and isinstance(b, LazyTensor):
        return None if (found := hadamard(plain, a, b)) is None else plain._passing_on(found)
    return None


def _div(plain: LazyTensor, a: Any, b: Any) -> LazyTensor | None:
    if not _is_matrix_of(plain, a):
        return None
    if is_scale(b):
        return ScaledLazyTensor(a, b, divides=True)
    is_vector = b.ndim == 1 or 1 in b.matrix_shape
    is_plain = a.dtype == b.dtype == plain.dtype not in HALF_TYPES and plain.numel() and not plain._is_tangled
    return RescaledLazyTensor(a, b, divides=True) if is_vector and is_plain and is_hidden(a._route) else None


def _triangle(plain: LazyTensor, input: LazyTensor, diagonal: int = 0, *, upper: bool) -> LazyTensor | None:
    if diagonal != 0 or not may_assume(input.shape[-2] == input.shape[-1]):
        return None
    if isinstance(input, DiagLazyTensor) or (isinstance(input, TriangularLazyTensor) and input.upper == upper):
        return input
    return TriangularLazyTensor(input, upper)


def _diagonal(plain: LazyTensor, input: LazyTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    is_main = offset == 0 and {dim1 % input.ndim, dim2 % input.ndim} == {input.ndim - 2, input.ndim - 1}
    return input._passing_on(input._diagonal()) if is_main and input._route else None


def _trace(plain: LazyTensor, input: LazyTensor) -> LazyTensor | None:
    return input.diagonal().sum() if is_hidden(input._route) else None


def _conj(plain: LazyTensor, input: LazyTensor) -> LazyTensor | None:
    if not input.dtype.is_complex:
        return input
    if not input._route or input._is_tangled:
        return None
    if not isinstance(input, Composite):
        return ConjugateLazyTensor(input) if is_hidden(input._route) else None
    if isinstance(input, ScaledLazyTensor):
        factor = input.factor.conj() if isinstance(input.factor, LazyTensor) else input.factor.conjugate()
        return input._passing_on(ScaledLazyTensor(input.base.conj(), factor, input.divides))
    return input._passing_on(input._rebuilt(lambda part, _: part.conj()))


# With the number of operands that each takes.
_ARITHMETIC = {"add": 2, "sub": 2, "mul": 2, "div": 2, "neg": 1}
_RULES: dict[str, Rule] = {
    "add": _add,
    "sub": partial(_add, sign=-1),
    "mul": _mul,
    "div": _div,
    "neg": lambda plain, input: ScaledLazyTensor(input, -1),
    "positive": lambda plain, input: input,
    "tril": partial(_triangle, upper=False),
    "triu": partial(_triangle, upper=True),
    "diagonal": _diagonal,
    "trace": _trace,
    "conj": _conj,
    "mH": lambda plain, input: input.mT.conj() if input.ndim > 1 else None,
    **dict.fromkeys(CASTS, lambda plain, input, *_, **__: cast(input, plain.dtype)),
}


@operation("kron")
def kron(input: Any, other: Any) -> LazyTensor:
    """`torch.kron`, which multiplies the sizes of every axis, batch axes included."""
    a, b = lazify(input), lazify(other)
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape(*[1] * (rank - x.ndim), *x.shape) if x.ndim < rank else x for x in (a, b))
    shape = [m * n for m, n in zip(a.shape, b.shape, strict=True)]
    if rank > 1 and all(1 in sizes for sizes in zip(a.batch_shape, b.batch_shape, strict=True)):
        return KroneckerLazyTensor(a, b)
    if not rank:
        return a * b
    outer = a.reshape([n for size in a.shape for n in (size, 1)])
    inner = b.reshape([n for size in b.shape for n in (1, size)])
    return derive(operator.mul, outer, inner).reshape(shape)


@operation("block_diag")
def block_diag(*tensors: Any) -> LazyTensor:
    """`torch.block_diag`, in which a number or a vector is a block of one row."""
    blocks = [lazify(tensor) for tensor in tensors]
    if any(block.ndim > 2 for block in blocks):
        raise ShapeError(f"block_diag takes at most two axes, not shapes {[tuple(block.shape) for block in blocks]}.")
    return BlockDiagLazyTensor(*(block if block.ndim == 2 else block.reshape(1, block.numel()) for block in blocks))


@operation("einsum")
def einsum(equation: Any, *operands: Any) -> LazyTensor:
    """`torch.einsum`. A chain of matrices is a product node. Anything else is a formula, which the planner orders."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    parts = promoted([lazify(operand) for operand in operands])
    plain = derive(torch.einsum, equation, *map(lazify, operands))
    chain = _as_chain(equation.replace(" ", ""), parts)
    return plain if chain is None else reduce(operator.matmul, chain)


def _as_chain(equation: str, parts: Sequence[LazyTensor]) -> list[LazyTensor] | None:
    """The operands in the order of a matrix product, transposed as needed, if the equation is one."""
    inputs, _, output = equation.partition("->")
    terms = list(zip(inputs.split(","), parts, strict=True))
    if len(output) != 2 or "." in equation or any(len(set(letters)) != 2 or part.ndim != 2 for letters, part in terms):
        return None
    chain: list[LazyTensor] = []
    letter = output[0]
    while terms:
        found = [place for place, (letters, _) in enumerate(terms) if letter in letters]
        if len(found) != 1 or letter == output[1]:
            return None
        letters, part = terms.pop(found[0])
        part, letter = (part, letters[1]) if letters[0] == letter else (part.mT, letters[0])
        if chain and chain[-1].shape[1] != part.shape[0]:  # einsum broadcasts a size of 1
            return None
        chain.append(part)
    return chain if letter == output[1] else None

"""A formula as a straight line of torch calls. Each node becomes a tensor with one axis for each free variable."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, singledispatchmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein.backends.tiled.blas import matrix_product
from lazyein.backends.tiled.reads import Dims, Reader, Window, aligner, extent, row_major, span, spread
from lazyein.backends.tiled.rounding import calls_to_sum, ordered_sum, rounded_root
from lazyein.formula.checks import in_range
from lazyein.formula.expr import (
    HALF_TYPES,
    TRUE,
    Apply,
    Array,
    Call,
    Const,
    Expr,
    Pick,
    Read,
    Reduce,
    Scatter,
    SymbolicNumber,
    TopK,
    Var,
    is_inexact,
    points,
)
from lazyein.formula.opaque import Derivative, Opaque
from lazyein.formula.ops import OPS
from lazyein.formula.ranking import TopValue
from lazyein.formula.reductions import REDUCTIONS
from lazyein.formula.rounding import ROOTS, delicate_values, factors_of, sum_blocks
from lazyein.formula.walk import postorder, size_in_bytes
from lazyein.shapes.fakes import is_recorded
from lazyein.shapes.sizes import example

# Torch's loops are slow along a last axis this short, so such axes are laid out first.
SHORT_AXIS = 16
# BLAS sums a matrix-vector product in one pass, which is only accurate enough up to about this length.
LONGEST_DOT = 2**15
# A longer product with no more entries than this is treated alike. BLAS ran such shapes 10 times below its peak.
SKINNY_ENTRIES = 1024
# What a function that is called whole may allocate unseen, in multiples of its operands and results.
CALL_TEMPORARIES = 2


class Frame(NamedTuple):
    tensors: Any  # by slot
    window: Window
    device: torch.device


class Instruction(NamedTuple):
    """One torch call. `makes` lists what it allocates as (variables, bytes for each of their values), result first."""

    node: Expr
    function: Callable[..., Any]  # of the frame and the operands' values
    operands: Sequence[Expr]
    makes: Sequence[tuple[Sequence[Var], int]] = ()
    is_product: bool = False
    calls: int = 1


class TorchProgram:
    """Computes arrays, whole or for a window of their variables. It is differentiable like any torch code."""

    def __init__(self, outputs: Sequence[Expr], device: torch.device, windowed: Iterable[Var] = ()) -> None:
        self.device, self._outputs, self._windowed = device, tuple(outputs), set(windowed)
        nodes = list(postorder(outputs))
        axes = dict.fromkeys(var for output in outputs for var in output.binds)
        inner = dict.fromkeys(var for node in reversed(nodes) for var in node.binds if var not in axes)
        self._delicate = set() if is_recorded() else delicate_values(outputs)
        features = {var for node in self._delicate if node.label == "sum" for var in node.binds}
        self._short = [var for var in inner if example(var.size) <= SHORT_AXIS or var in features]
        self._rank = {var: rank for rank, var in enumerate(dict.fromkeys((*self._short, *axes, *inner)))}
        self.instructions = self._schedule()
        place = {instruction.node: n for n, instruction in enumerate(self.instructions)}
        last_use = {place[operand]: n for n, step in enumerate(self.instructions) for operand in step.operands}
        self._results = [place[output] for output in outputs]
        self.frees: list[list[int]] = [[] for _ in self.instructions]
        for value, n in last_use.items():
            if value not in self._results:
                self.frees[n].append(value)
        self._lines = [
            (instruction.function, [place[operand] for operand in instruction.operands], frees)
            for instruction, frees in zip(self.instructions, self.frees, strict=True)
        ]

    def __call__(self, tensors: Any, window: Window | None = None) -> list[Tensor]:
        """The outputs, which may be views of the inputs. A scatter gives its values and their flat places."""
        frame = Frame(tensors, window or {}, self.device)
        values: list[Any] = []
        for function, operands, frees in self._lines:
            values.append(function(frame, *[values[operand] for operand in operands]))
            for dead in frees:
                values[dead] = None
        return [values[result] for result in self._results]

    def _order(self, variables: Iterable[Var]) -> Dims:
        return tuple(sorted(variables, key=self._rank.__getitem__))

    def _dims(self, node: Expr) -> Dims:
        return self._order(node.free)

    def _schedule(self) -> list[Instruction]:
        """Depth first, over the operands that the instructions really have: a product skips its full-size body."""
        made: dict[Expr, Instruction] = {}
        ordered: dict[Expr, Instruction] = {}
        stack, translate = list(reversed(self._outputs)), self._translate  # which is slow to look up
        while stack:
            node = stack[-1]
            if node in made:
                ordered.setdefault(stack.pop(), made[node])
            else:
                made[node] = translate(node)
                stack.extend(operand for operand in reversed(made[node].operands) if operand not in made)
        return list(ordered.values())

    @singledispatchmethod
    def _translate(self, node: Expr) -> Instruction:
        raise NotImplementedError(type(node))

    @_translate.register
    def _constant(self, node: Const | SymbolicNumber) -> Instruction:
        value, dtype = node.value, node.dtype
        return Instruction(node, lambda frame: torch.scalar_tensor(value, dtype=dtype, device=frame.device), ())

    @_translate.register
    def _variable(self, node: Var) -> Instruction:
        def count(frame: Frame) -> Tensor:
            part = span(node, frame.window)
            return torch.arange(part.start, part.stop, device=frame.device)

        return Instruction(node, count, (), [((node,), 8)])

    @_translate.register
    def _read(self, node: Read) -> Instruction:
        slot = node.source.slot
        read, operands, makes = self._reader(node, node.args, ())
        transposes = any(var in self._short for var in node.free) and len(node.free) > 1

        def run(frame: Frame, *indices: Tensor) -> Tensor:
            return read(frame, frame.tensors[slot], *indices)

        return Instruction(node, run, operands, makes or ([_size_of(node)] if transposes else []))

    @_translate.register
    def _pick(self, node: Pick) -> Instruction:
        read, operands, makes = self._reader(node, node.indices, self._dims(node.whole))
        slot = node.result.slot

        def run(frame: Frame, results: Sequence[Tensor], *indices: Tensor) -> Tensor:
            return read(frame, results[slot], *indices)

        # Even as a view it counts, since it keeps the call's result alive.
        return Instruction(node, run, (node.whole, *operands), makes or [_size_of(node)])

    def _reader(self, node: Expr, indices: Sequence[Expr], leading: Dims) -> tuple[Any, list[Expr], list[Any]]:
        reader = Reader(indices, node.label.shape, leading, self._order)
        count, valid = len(reader.gathered), in_range(reader.gathered) if is_inexact(node.dtype) else TRUE
        valid_dims = self._dims(valid)

        def read(frame: Frame, tensor: Tensor, *values: Tensor) -> Tensor:
            mask = spread(values[count], valid_dims, reader.joint, frame.window) if valid is not TRUE else None
            return reader(tensor, frame.window, values[:count], mask)

        makes = [_size_of(node), _size_of(node), (reader.joint, 8 * (count + 1))] if count else []
        return read, [*reader.gathered, *([valid] if valid is not TRUE else [])], makes

    @_translate.register
    def _apply(self, node: Apply) -> Instruction:
        dims, dtype = self._dims(node), node.dtype
        function: Callable[..., Tensor] = OPS[node.op].spelling
        if node.op == "cast":
            to_real = node.args[0].dtype.is_complex and dtype.is_floating_point
            function = (lambda x: x.real.to(dtype)) if to_real else (lambda x: x.to(dtype))
        if node.op in ROOTS and node in self._delicate and dtype not in HALF_TYPES:
            function = partial(rounded_root, function)
        changes = [(place, change) for place, arg in enumerate(node.args) if (change := self._fitter(arg, dims))]

        def run(frame: Frame, *operands: Tensor) -> Tensor:
            fitted = list(operands)
            for place, change in changes:
                fitted[place] = change(fitted[place])
            return function(*fitted)

        return Instruction(node, run, node.args, [_size_of(node)] * (3 if node.op in ("distance", "wrap") else 1))

    def _fitter(self, operand: Expr, dims: Dims) -> Callable[[Tensor], Tensor] | None:
        own = self._dims(operand)
        align = aligner(own, dims)
        if isinstance(operand, Read) and 1 < len(own) < len(dims) and own[0] in self._short:
            return (lambda x: align(x.contiguous())) if align else Tensor.contiguous
        return align

    @_translate.register
    def _reduce(self, node: Reduce) -> Instruction:
        if node.kind == "sum" and node in self._delicate:
            return self._distance(node)
        if (factors := self._as_product(node)) is not None:
            return self._product(node, *factors)
        own, full = self._dims(node.body), self._order({*node.free, node.var})
        reduce, dim = REDUCTIONS[node.kind].spelling, full.index(node.var)
        return Instruction(node, lambda f, x: reduce(spread(x, own, full, f.window), dim), node.args, [_size_of(node)])

    def _distance(self, node: Reduce) -> Instruction:
        factors, full = factors_of(node.body), (node.var, *self._dims(node))
        dims = {factor: self._dims(factor) for factor in factors}

        def run(frame: Frame, *operands: Tensor) -> Tensor:
            terms = {part: spread(x, dims[part], full, frame.window) for part, x in zip(dims, operands, strict=True)}
            return ordered_sum([terms[factor] for factor in factors])

        # The partial sums of blocks, and padded copies of the factors to fill the last one.
        blocks, length = sum_blocks(node.var.size), node.var.size
        partial_sums = (node.free, node.dtype.itemsize * (4 * -(-length // blocks[-1]) if blocks else 1))
        padded = [(node.free, node.dtype.itemsize * (length + blocks[-1]))] if blocks and length % blocks[-1] else []
        makes = [_size_of(node), partial_sums, *padded * len(dims)]
        return Instruction(node, run, list(dims), makes, calls=calls_to_sum(length))

    def _product(self, node: Reduce, left: Expr, right: Expr) -> Instruction:
        dims, left_dims, right_dims = self._dims(node), self._dims(left), self._dims(right)
        if dims[-1] not in right.free:  # so that the result needs no transposing
            left, right, left_dims, right_dims = right, left, right_dims, left_dims
        batch = tuple(var for var in dims if var in left.free and var in right.free)
        rows, columns = (tuple(var for var in dims if var not in other.free) for other in (right, left))

        def matrices(x: Tensor, own: Dims, groups: Sequence[Dims], window: Window) -> Tensor:
            if not batch and len(own) == 2 and len(groups[1]) == 1:
                return x if own[0] is groups[1][0] else x.mT
            sizes = [math.prod(extent(var, window) for var in group) for group in groups]
            return spread(x, own, sum(groups, ()), window).reshape(sizes if batch else sizes[1:])

        def run(frame: Frame, a: Tensor, b: Tensor) -> Tensor:
            window, found = frame.window, (*batch, *rows, *columns)
            a = matrices(a, left_dims, (batch, rows, node.binds), window)
            b = matrices(b, right_dims, (batch, node.binds, columns), window)
            product = matrix_product(a, b)
            return spread(product.view([extent(var, window) for var in found]), found, dims, window)

        copies = [_size_of(factor) for factor in (left, right) if len(factor.free) > 2]
        return Instruction(node, run, (left, right), [_size_of(node), *copies], is_product=True, calls=4)

    def _as_product(self, node: Reduce) -> tuple[Expr, ...] | None:
        """The two factors, if BLAS should do this sum."""
        body = node.body
        if not (node.kind == "sum" and isinstance(body, Apply) and body.op == "mul"):
            return None
        if not (is_inexact(node.dtype) or self.device.type == "cpu") or any(node.var not in a.free for a in body.args):
            return None
        smaller = sum(len(factor.free) < len(body.free) for factor in body.args)
        short = example(node.var.size) <= LONGEST_DOT or node.var in self._windowed
        is_wide = smaller == 2 and points(node.free) > SKINNY_ENTRIES
        return body.args if is_wide or (smaller and short) else None

    @_translate.register
    def _topk(self, node: TopK) -> Instruction:
        own, dims = self._dims(node.body), self._dims(node)
        full = (*(var for var in node.free if var is not node.rank), node.var)

        def run(frame: Frame, scores: Tensor) -> Tensor:
            part = span(node.var, frame.window)
            best = spread(scores, own, full, frame.window).topk(node.rank.size, largest=node.largest)
            return spread(
                best.values if isinstance(node, TopValue) else best.indices + part.start,
                (*full[:-1], node.rank),
                dims,
                frame.window,
            )

        return Instruction(node, run, [node.body], [(node.free, 8), (node.free, 16), ((node.var,), 64)])

    @_translate.register
    def _array(self, node: Array) -> Instruction:
        own, full = self._dims(node.body), (*self._dims(node), *node.binds)
        return Instruction(node, lambda frame, body: spread(body, own, full, frame.window), node.args)

    @_translate.register
    def _scatter(self, node: Scatter) -> Instruction:
        dims, full = [self._dims(arg) for arg in node.args], self._order(node.binds)

        def run(frame: Frame, *operands: Tensor) -> tuple[Tensor, Tensor]:
            body, *places = (spread(x, own, full, frame.window) for x, own in zip(operands, dims, strict=True))
            return body.reshape(-1), row_major(places, node.shape).reshape(-1)

        return Instruction(node, run, node.args, [(full, node.dtype.itemsize + 8), (full, 24)])

    @_translate.register
    def _call(self, node: Call) -> Instruction:
        function, batch = node.function, self._dims(node)
        dims = [self._dims(arg) for arg in node.args]

        def run(frame: Frame, *operands: Tensor) -> Sequence[Tensor]:
            if not batch:
                return function(*operands)
            sizes = [extent(var, frame.window) for var in batch]
            if 0 in sizes:
                return [torch.empty((*sizes, *r.shape), dtype=r.dtype, device=frame.device) for r in function.results]
            flat = [_flatten_batch(x, own, batch, sizes) if own else x for x, own in zip(operands, dims, strict=True)]
            results = function.batched(flat, [0 if own else None for own in dims])
            return [result.unflatten(0, sizes) for result in results]

        results = size_in_bytes(*function.results)
        operands = [
            (batch if arg.free else (), math.prod(v.size for v in arg.binds) * arg.dtype.itemsize)
            for place, arg in enumerate(node.args)
            if arg.free or arg.dtype in HALF_TYPES or _may_copy(function, place)
        ]
        unseen = CALL_TEMPORARIES if function.is_formula else 1  # a node's own route states what it takes
        temporaries = [(variables, size * unseen) for variables, size in [(batch, results), *operands]]
        return Instruction(node, run, node.args, [(batch, results), (batch, function.temporaries), *temporaries])


def _may_copy(function: Opaque, place: int) -> bool:
    """Whether an operand may be copied unseen. A node's own route reads all but the first in place."""
    if isinstance(function, Derivative):
        return place in function.places or _may_copy(function.function, place)
    return function.is_formula or place == 0


def _size_of(node: Expr) -> tuple[Sequence[Var], int]:
    return node.free, node.dtype.itemsize


def _flatten_batch(tensor: Tensor, own: Dims, batch: Dims, sizes: Sequence[int]) -> Tensor:
    entry = tensor.shape[len(own) :]
    aligned = tensor if own == batch else tensor[tuple(slice(None) if var in own else None for var in batch)]
    return aligned.expand(*sizes, *entry).contiguous().view(math.prod(sizes), *entry)

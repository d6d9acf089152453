"""A matrix whose products may be off by a tolerance, and in return take linear time."""

from __future__ import annotations

import logging
import numbers
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import count, product
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._torch import has_own_dispatch, is_only_differentiated
from lazyein.backends.inputs import can_be_read
from lazyein.backends.nest import Refusal
from lazyein.dag.dispatch import operation
from lazyein.dag.keys import Key, is_whole
from lazyein.dag.linking import link
from lazyein.dag.node import Node, mapped, walk
from lazyein.dag.products import Route, is_hidden, route_of
from lazyein.errors import MemoryBudgetError, ShapeError
from lazyein.formula.expr import Array
from lazyein.lazy.base import LazyTensor, Wrapper
from lazyein.runtime.execution import run
from lazyein.runtime.memory import narrowed
from lazyein.shapes.fakes import is_recorded
from lazyein.shapes.sizes import example, is_symbolic
from lazyein.tracing.operands import Operands

if TYPE_CHECKING:
    from lazyein.farfield.products import Request

logger = logging.getLogger("lazyein")

# With fewer pairs than this, or fewer for each point, the exact product takes less time than building the blocks.
MIN_PAIRS, MIN_PAIRS_PER_POINT = 5 * 10**8, 2000
# A far field waits for the device, so on a GPU it takes this many times the pairs: an estimated 10 ms at the least.
DEVICE_FACTOR = 20
# About the pairs that a product visits for each point. Only routes are compared by it.
PAIRS_PER_POINT = 1000


class _Memory(dict[tuple[int, ...], Any]):
    """The designs for each matrix of the batch."""


# Nodes are rebuilt over other tensors by solvers, and from plans that outlive them. A ticket lets each copy find the
# designs of the node that it came from, for as long as that node lives. Designs check the tensors for themselves.
_memories: WeakValueDictionary[int, _Memory] = WeakValueDictionary()
_tickets = count()


class ApproximateLazyTensor(Wrapper, LazyTensor):
    """Its entries are those of `base`. Its products, and so its sums along a matrix axis, come from the far field."""

    _fields = ("base", "tol")
    _is_alias = True
    _transient = Wrapper._transient | {"_memory"}

    def __init__(self, base: LazyTensor, tol: float) -> None:
        super().__init__(base)
        self.base, self.tol, self._ticket = base, tol, next(_tickets)
        self._memory = _memories[self._ticket] = _Memory()
        own = Route(PAIRS_PER_POINT * sum(base.matrix_shape), 0, is_hidden=True)
        self._route = base._route if self._reason_by_shape() else own

    @cached_property
    def _memory(self) -> _Memory:
        return _memories.setdefault(self._ticket, _Memory())

    def _label(self) -> str:
        return f"approximate({self.tol:g})"

    def _formula(self) -> tuple[Array, Sequence[Any]]:
        return Operands().read(self.base), [self.base]

    def _getitem(self, *keys: Key) -> LazyTensor:
        return self if all(map(is_whole, keys, self.shape)) else self.base._getitem(*keys)

    def _cast(self, dtype: torch.dtype) -> LazyTensor | None:
        return ApproximateLazyTensor(self.base.to(dtype), self.tol) if dtype.is_floating_point else None

    def _diagonal(self) -> LazyTensor:
        return self.base._diagonal()

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._product(rhs, is_transposed=False)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self._product(rhs, is_transposed=True)

    def _product(self, rhs: Tensor, is_transposed: bool) -> Tensor:
        members = []
        try:
            members = self._members(rhs)
        except Refusal as refusal:
            level = logging.DEBUG if self._reason_by_shape() else logging.INFO
            logger.log(level, "a product is exact, since %s", str(refusal))
        if not members:  # The refusal's traceback holds the features, so neither this call nor a log may keep it.
            return self._exact_product(rhs, is_transposed)
        from lazyein.farfield.products import products

        # The batch axes along which the matrix stays the same become more vectors.
        batch = torch.broadcast_shapes(self.batch_shape, rhs.shape[:-2])
        own = [axis - self.ndim for axis, size in enumerate(self.batch_shape) if size > 1]
        stacked = rhs.expand(*batch, -1, -1).mT.movedim(own, list(range(len(own))))
        results: list[Tensor] = []
        for (request, features), vectors in zip(members, stacked.reshape(len(members), -1, rhs.shape[-2]), strict=True):
            results += products(request._replace(products=((0, is_transposed, 0),)), *features, vectors)
        result = torch.stack(results) if len(results) > 1 else results[0]
        return result.reshape(*stacked.shape[:-1], -1).movedim(list(range(len(own))), own).mT.contiguous()

    def _exact_product(self, rhs: Tensor, is_transposed: bool) -> Tensor:
        rooms = [designs.room(self.device) for designs in self._memory.values()]
        with narrowed(min(rooms), self.device) if rooms else nullcontext():
            return self.base._t_matmul(rhs) if is_transposed else self.base._matmul(rhs)

    def _reason_by_shape(self) -> str:
        rows, columns = map(example, self.base.matrix_shape)
        if is_hidden(self.base._route) and route_of(self.base).operations <= PAIRS_PER_POINT * (rows + columns):
            return "its structure gives a faster product"
        least = max(least_pairs(self.device), MIN_PAIRS_PER_POINT * (rows + columns))
        is_small = rows * columns < least or not example(self.numel())
        return f"a tree does not pay for a matrix of {rows:,} × {columns:,}" if is_small else ""

    def _members(self, *operands: Tensor) -> list[tuple[Request, list[Tensor]]]:
        """For each matrix of the batch, what its products need. Raises a Refusal unless all have a design."""
        if reason := self._reason_by_shape():
            raise Refusal(reason)
        from lazyein.farfield.designs import Designs
        from lazyein.farfield.extraction import extracted
        from lazyein.farfield.products import Request

        (array,), tensors = link([self.base])
        if not _are_plain_data([*tensors, *operands]) or is_symbolic(*self.shape) or self.device.type == "meta":
            raise Refusal("its data cannot be read")
        if isinstance(extraction := extracted(array), str):
            raise Refusal(extraction)
        settings = current_options()._replace(backend="auto", group=None)
        try:
            values = run(extraction.features, tensors, self.device, settings, is_discardable=True)
        except (MemoryBudgetError, IndexError) as error:  # A `where` over the pairs may discard a read out of range.
            raise Refusal(f"its points cannot be stored: {error}") from None
        members, indices = [], list(product(*map(range, self.batch_shape)))
        for index in indices:
            features = [
                x[tuple(index[axis] for axis in axes)] for x, axes in zip(values, extraction.batches, strict=True)
            ]
            designs = self._memory.setdefault(index, Designs(len(indices)))
            designs.of((extraction.function,), features, self.tol)
            shape = self.shape[-2], self.shape[-1]
            members.append((Request(designs, (extraction.function,), shape, self.tol, (), len(features)), features))
        return members

    def _designs(self) -> list[Any]:
        with torch.no_grad():
            return [each.designs.of(each.functions, features, self.tol) for each, features in self._members()]

    def _pairs(self) -> int:
        """How many a product visits."""
        try:
            return sum(design.pairs for design in self._designs())
        except Refusal as refusal:
            logger.info("products to a tolerance of %.1g are exact, since %s", self.tol, str(refusal))
            return self.numel()

    def _remarks(self) -> list[str]:
        try:
            first, *others = self._designs()
        except Refusal as refusal:
            return [f"{self._label()} is exact, because {refusal}."]
        return [f"{self._label()} interpolates{' its first matrix' * bool(others)}: {first}."]


def least_pairs(device: torch.device) -> int:
    """A smaller matrix multiplies exactly."""
    return MIN_PAIRS if device.type == "cpu" else DEVICE_FACTOR * MIN_PAIRS


def _are_plain_data(tensors: Sequence[Tensor]) -> bool:
    is_plain = all(not has_own_dispatch(x) and x.numel() for x in tensors)
    return is_plain and is_only_differentiated() and can_be_read(tensors) and not is_recorded()


def approximations_in(A: LazyTensor) -> list[ApproximateLazyTensor]:
    return [node for node in walk([A]) if isinstance(node, ApproximateLazyTensor)]


def is_approximate(A: LazyTensor) -> bool:
    """Whether its products may differ from those of its entries."""
    return any(not node._reason_by_shape() for node in approximations_in(A))


def exact(A: LazyTensor) -> LazyTensor:
    """The same tree, with each approximate node replaced by its base."""
    done: dict[int, LazyTensor] = {}
    for node in walk([A]):
        if isinstance(node, ApproximateLazyTensor):
            done[id(node)] = done.get(id(node.base), node.base)
        elif any(id(child) in done for child in node._children()):
            done[id(node)] = copy = object.__new__(type(node))
            Node.__setstate__(copy, mapped(node._own_state(), lambda value: done.get(id(value), value)))
    return done.get(id(A), A)


@operation("approximate")
def approximate(input: LazyTensor, tol: float) -> LazyTensor:
    if not (isinstance(tol, numbers.Real) and 0 < tol < 1):
        raise ValueError(f"tol must be a number between 0 and 1, such as 1e-4, not {tol!r}.")
    if input.ndim < 2:
        raise ShapeError(f"approximate() takes a matrix or a batch of them, not shape {tuple(input.shape)}.")
    return ApproximateLazyTensor(input.base if isinstance(input, ApproximateLazyTensor) else input, float(tol))

"""A lazy tensor that keeps its value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._torch import is_transformed
from lazyein.dag.dispatch import operation
from lazyein.dag.linking import link
from lazyein.dag.products import Route
from lazyein.formula.expr import Array, Program
from lazyein.lazy.base import LazyTensor, Wrapper
from lazyein.lazy.non_lazy import NonLazyTensor
from lazyein.runtime.eager import entry_point
from lazyein.runtime.execution import run
from lazyein.shapes.fakes import is_recorded
from lazyein.tracing.operands import Operands

# An input is compared at each use if it has at most so many entries, or this share of the value's, and so costs little.
SMALL_INPUT, INPUT_SHARE = 4096, 1 / 8


class _Memory:
    """The value, without its history, and whether it had one. Copies of a node share this."""

    value: Tensor | None = None
    has_history = False
    # Copies of the small inputs, by their place among the node's tensors.
    inputs: Sequence[tuple[int, Tensor]] = ()


class CachedLazyTensor(Wrapper, LazyTensor):
    """`base`, computed whole when it is first needed, and read from memory after that."""

    _fields = ("base",)
    _needs_preparing = _is_alias = True
    _transient = Wrapper._transient | {"_memory"}

    def __init__(self, base: LazyTensor) -> None:
        super().__init__(base)
        self.base, self._memory = base, _Memory()
        self._route = Route(math.prod(base.matrix_shape), 0, is_hidden=False) if base.ndim > 1 else None

    @cached_property
    def _memory(self) -> _Memory:
        """A tree of other tensors starts without a value."""
        return _Memory()

    def _prepare(self) -> None:
        if is_transformed() or is_recorded():
            return
        memory, tensors = self._memory, self._tensors()
        # A fused optimiser, or a write through `.data`, NumPy or an inference tensor, shows only in the values.
        if memory.value is None or not all(_is_equal(tensors[place], old) for place, old in memory.inputs):
            with torch.inference_mode(False), torch.no_grad():  # so that it can take part in autograd later
                memory.value = None
                memory.has_history = self._is_constant or self.base.requires_grad  # which a copy of it may
                memory.inputs = [(place, t.clone()) for place, t in enumerate(tensors) if self._can_compare(t)]
                memory.value = self.base.evaluate()

    def _can_compare(self, tensor: Tensor) -> bool:
        """Not on a GPU, which would have to be waited for."""
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.is_cpu
        return is_plain and tensor.numel() <= max(SMALL_INPUT, INPUT_SHARE * self.numel())

    def _recalled(self) -> Tensor | None:
        """The value, attached to the inputs anew, so that each use can have a backward pass of its own."""
        value = self._memory.value
        if value is None or is_transformed():
            return None
        if not (self._memory.has_history or any(tensor.requires_grad for tensor in self._tensors())):
            return value
        with torch.enable_grad():
            program, tensors = link([self.base])
            return _Recall.apply(value, program, current_options(), *tensors) if self.base.requires_grad else value

    def _over_dense_tensors(self) -> LazyTensor:
        return self if (value := self._recalled()) is None else NonLazyTensor(value)

    def _formula(self) -> tuple[Array, Sequence[Any]]:
        value = self._recalled()
        operand = self.base if value is None else value
        return Operands().read(operand), [operand]

    def _matmul(self, rhs: Tensor) -> Tensor:
        self._prepare()
        return self.base._matmul(rhs) if (value := self._recalled()) is None else value @ rhs

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        self._prepare()
        return self.base._t_matmul(rhs) if (value := self._recalled()) is None else value.mT @ rhs


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


class _Recall(torch.autograd.Function):
    """A value that is known already, with the derivatives of the program that gave it."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, program: Program, options: Any, *tensors: Tensor) -> Tensor:
        ctx.program, ctx.options = program, options
        ctx.save_for_backward(*tensors)
        return value.detach()

    @staticmethod
    @entry_point
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        is_recorded, wanted = torch.is_grad_enabled(), ctx.needs_input_grad[3:]
        with torch.enable_grad():
            # Aliases keep one input's gradient apart from that of another which was computed from it.
            aliases = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            (value,) = run(ctx.program, aliases, cotangent.device, ctx.options)
        moving = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
        found = iter(torch.autograd.grad(value, moving, cotangent, create_graph=is_recorded, allow_unused=True))
        return None, None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


@operation("cache")
def cache(input: LazyTensor) -> LazyTensor:
    return input if isinstance(input, CachedLazyTensor | NonLazyTensor) else CachedLazyTensor(input)

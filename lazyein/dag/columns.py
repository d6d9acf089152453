"""The entries of a node that only knows how to multiply: column j is its product with the j-th unit vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lazyein.dag.blueprint import Blueprint, take_apart
from lazyein.formula.expr import Call, Pick, Source
from lazyein.formula.opaque import Lines
from lazyein.formula.walk import seal
from lazyein.tracing.arrays import scalar
from lazyein.tracing.trace import current_trace
from lazyein.tracing.value import Value


@dataclass(frozen=True)
class _Columns(Lines):
    """From a column number and the node's tensors to that column."""

    blueprint: Blueprint
    width: int

    def lines(self, numbers: Tensor, *tensors: Tensor) -> Tensor:
        units = torch.arange(self.width, device=numbers.device)[:, None] == numbers
        return self.blueprint.build(tensors)._matmul(units.to(self.results[0].dtype)).movedim(-1, 0)


def entry_by_products(node: Any, indices: Sequence[Any]) -> Value:
    blueprint, tensors = take_apart(node)
    result = Source(0, tuple(node.shape[:-1]), node.dtype)
    columns = _Columns(type(node).__name__, (result,), blueprint, node.shape[-1])
    return entry_of_line(columns, tensors, indices[-1], indices[:-1])


def entry_of_line(lines: Lines, tensors: Sequence[Tensor], number: Any, indices: Sequence[Any]) -> Value:
    """Within a trace, one entry of the line of that number."""
    trace = current_trace()
    assert trace is not None
    call = Call(lines, [scalar(number.array.body), *(seal(trace.read(tensor)) for tensor in tensors)])
    return Value(scalar(Pick(call, lines.results[0], [index.array.body for index in indices])), trace)

"""Evaluating while torch records a graph: whole arrays and plain ATen calls, which serve any sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein._torch import assert_async, no_autocast
from lazyein.backends.tiled.program import TorchProgram
from lazyein.formula.checks import make_safe
from lazyein.formula.expr import Array, Expr, Pick, Program, Read, Source
from lazyein.formula.simplify import simplify
from lazyein.formula.walk import canonical, rewrite


def run_in_graph(program: Program, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The program's outputs. An index out of range becomes an assertion in the graph."""
    values = [tensor if tensor.device == device else tensor.to(device) for tensor in tensors]
    stored: dict[Expr, Source] = {}

    def compute(array: Array) -> Tensor:
        return TorchProgram([canonical(array)], device)(values)[0]

    def store(node: Expr) -> Expr:
        if not (isinstance(node, Pick) and isinstance(node.whole, Array)):
            return node
        if node.whole not in stored:
            values.append(compute(node.whole))
            stored[node.whole] = Source(len(values) - 1, node.whole.shape, node.whole.dtype)
        return Read(stored[node.whole], node.indices)

    def prepared(arrays: Sequence[Any]) -> Sequence[Any]:
        return rewrite(simplify(arrays, differentiable=True), store)

    with no_autocast():
        program, faults = make_safe(program)
        for fault in faults.values():
            condition = fault.occurs & fault.is_used
            (occurs,) = prepared([Array(condition.free, condition)])
            assert_async(~compute(occurs).any(), str(fault.error()))
        results = TorchProgram([canonical(array) for array in prepared(program)], device)(values)
        return [result.clone(memory_format=torch.contiguous_format) for result in results]

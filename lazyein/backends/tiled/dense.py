"""A nest in one piece."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyein.backends.nest import Nest
from lazyein.backends.tiled import estimates
from lazyein.backends.tiled.program import TorchProgram
from lazyein.formula.expr import Array, Call, Pick, Read
from lazyein.formula.printing import describe
from lazyein.formula.walk import size_in_bytes


class Dense:
    """Ordinary torch on whole arrays, so ordinary autograd differentiates it."""

    compile_seconds = 0.0

    def __init__(self, nest: Nest, device: torch.device, differentiable: bool) -> None:
        self._outputs, self._kind = nest.outputs, nest.kind
        self._program = program = TorchProgram(nest.kind.dense_formulas, device)
        steps = program.instructions
        besides_views = [step for step in steps if not isinstance(step.node, Read | Array) or len(step.makes) > 1]
        is_blas = bool(besides_views) and all(step.is_product for step in besides_views)
        routes = [s.node.function.name for s in steps if isinstance(s.node, Call) and not s.node.function.is_formula]
        self.is_structured = is_blas or bool(routes)
        self.strategy = "structured" if self.is_structured else "dense"
        self.summary = f"{len(steps)} torch calls"
        if self.is_structured:
            self.summary = "a matrix product in BLAS" if is_blas else f"the own route of {' and '.join(routes)}"
        self.seconds = estimates.seconds(program, {})
        self.flops = nest.operations
        # A result that an instruction has just made is handed over as it is. Anything else may be a view of an input.
        made = {step.node for step in steps if step.makes and not isinstance(step.node, Read | Pick)}
        bodies = [output.body for output in nest.outputs]
        self._is_fresh = [
            not isinstance(output, Array) or (body in made and body.label != "detach" and bodies.count(body) == 1)
            for output, body in zip(nest.outputs, bodies, strict=True)
        ]
        self.workspace = estimates.peak_bytes(program, {}, keeps_all=differentiable and not is_blas)
        if is_blas and all(len(out.binds) <= 2 and out.body.free == out.binds for out in nest.outputs):
            self.workspace -= size_in_bytes(*nest.outputs)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            value.contiguous() if is_fresh else value.clone(memory_format=torch.contiguous_format)
            for value, is_fresh in zip(self._kind.from_dense(self._program(tensors)), self._is_fresh, strict=True)
        ]

    def code(self) -> str:
        return "\n".join(describe(output) for output in self._outputs)

"""The CPU's executable for a nest: a kernel, behind whatever takes work off its wide loops."""

from __future__ import annotations

from contextlib import suppress

import torch

from lazyein.backends.llvm.expanding import Expanding, Expansions
from lazyein.backends.llvm.fused import Fused
from lazyein.backends.llvm.mirrored import mirrored_if_it_pays
from lazyein.backends.llvm.target import host
from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.backends.wide.costs import in_a_kernel
from lazyein.backends.wide.crossing import Apart, Crossed
from lazyein.backends.wide.filtering import Filtered
from lazyein.backends.wide.lean import Lean
from lazyein.backends.wide.panels import Panels


def cpu_executable(nest: Nest, device: torch.device, budget: int, threads: int) -> Executable:
    """Each candidate raises a Refusal unless it pays."""

    def fused(part: Nest, room: int = budget) -> Executable:
        return (Expanding if isinstance(part.pairs, Expansions) else Fused)(part, device, room, threads)

    def kernel(part: Nest, room: int = budget) -> Executable:
        with suppress(Refusal):
            if not part.pairs.formulas:
                return mirrored_if_it_pays(part, device, room, threads)
        return fused(part, room)

    def lean_kernel(part: Nest) -> Executable:
        executable, computed = kernel(part), part
        with suppress(Refusal):
            executable = lean = Lean(part, executable, budget, kernel)
            computed = lean.nest
        costs.append(in_a_kernel(computed.outputs, computed) * executable.flops / max(computed.operations, 1))
        return executable

    costs: list[float] = []
    plain = Apart(nest, lean_kernel) if isinstance(nest, Crossed) else lean_kernel(nest)
    with suppress(Refusal):
        return Panels(nest, plain, sum(costs), budget, threads, fused)
    with suppress(Refusal):
        if not host().subtracts_freely:
            return Filtered(nest, plain, device, budget, fused)
    return plain

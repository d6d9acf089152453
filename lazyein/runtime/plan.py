"""What an evaluation will do."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from lazyein._options import format_bytes
from lazyein.backends.nest import Executable
from lazyein.formula.callers import unfused_calls
from lazyein.formula.checks import Fault
from lazyein.formula.expr import Output, Program
from lazyein.formula.printing import describe

# The bookkeeping of a run takes about a hundredth of this.
SLIGHT_SECONDS = 1e-3


@dataclass(frozen=True, eq=False)
class Step:
    """One pass over data.

    Attributes:
        reason: Why it has its strategy.
    """

    reason: str
    _backend: str = field(repr=False)
    _skips: Callable[[], str] = field(repr=False)  # what its data may let it skip, or why nothing
    _executable: Executable = field(repr=False)
    _program: Program = field(repr=False)  # reads slot n for `_inputs[n]`
    _inputs: tuple[int, ...] = field(repr=False)
    _targets: tuple[tuple[int, int], ...] = field(repr=False)  # (slot, the output that goes there)
    _may_skip: bool = field(default=False, repr=False)
    _differentiates: int = field(default=0, repr=False)  # in a backward pass, the number of the forward step
    _names: Mapping[int, str] = field(default_factory=dict, repr=False)  # of slots that are not called t0, t1, ...

    @property
    def strategy(self) -> str:
        """One of "fused", "tiled", "dense" and "structured"."""
        return self._executable.strategy

    @property
    def flops(self) -> int:
        return self._executable.flops

    def code(self) -> str:
        """What the step executes: LLVM IR or Triton source if it is fused, and otherwise its formula."""
        return self._executable.code()

    def _assignments(self) -> str:
        """What it computes, one value a line."""

        def name(slot: int) -> str:
            return self._names.get(slot, f"t{slot}")

        def line(slot: int, output: Output) -> str:
            sign = "+=" if name(slot).startswith("d") else "="
            return f"{name(slot)} {output.shape} {sign} {describe(output, lambda read: name(self._inputs[read.slot]))}"

        return "\n".join(line(slot, self._program[number]) for slot, number in self._targets)

    def _title(self) -> str:
        return self.strategy + (f", backward of step {self._differentiates}" if self._differentiates else "")

    def _how(self) -> str:
        return "; ".join(filter(None, (self._executable.summary, self._skips(), *unfused_calls(self._program))))

    def __str__(self) -> str:
        details = textwrap.indent(f"because {self.reason}\n{self._assignments()}".rstrip(), "  ")
        return f"{self._title()}: {self._how()}\n{details}"


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The steps of an evaluation. Printed, it shows the tree, each choice and its reason.

    Attributes:
        peak_bytes: A bound on what the evaluation allocates, its result included.
    """

    steps: tuple[Step, ...]
    peak_bytes: int
    _results: tuple[int, ...]  # their slots
    _faults: tuple[Fault, ...]
    _moving: frozenset[int]  # the slots that carry derivatives
    _tree: str = ""

    @property
    def flops(self) -> int:
        """The arithmetic operations of all steps, counting a function such as exp as one."""
        return sum(step.flops for step in self.steps)

    def _totals(self) -> list[str]:
        return [f"{self.flops:.3g} operations", f"at most {format_bytes(self.peak_bytes)} of memory"]

    @cached_property
    def _is_slight(self) -> bool:
        """Whether it is one short step whose outputs are the results, so that bookkeeping would be most of its time."""
        if len(self.steps) != 1 or self._faults or self.steps[0]._executable.seconds > SLIGHT_SECONDS:
            return False
        (step,) = self.steps
        return len(self._results) == len(step._program) and step._targets == tuple(zip(self._results, count()))

    def __repr__(self) -> str:
        steps = [f"{number}. {textwrap.indent(str(step), ' ').lstrip()}" for number, step in enumerate(self.steps, 1)]
        return "\n".join([*([self._tree, ""] if self._tree else []), *steps, "", ", ".join(self._totals())])

    def _repr_html_(self) -> str:
        from lazyein._html import Code, card

        columns = ("Step", "Strategy", "Computes", "How", "Why")
        rows = [
            (str(number), step._title(), Code(step._assignments()), step._how(), step.reason)
            for number, step in enumerate(self.steps, 1)
        ]
        return card("Plan", self._totals(), self._tree, columns=columns, rows=rows)

"""Planning a complex program: as it is written, for torch and BLAS, or split into real parts, for kernels."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, fields, replace
from functools import lru_cache

import torch
from torch import Tensor

from lazyein.errors import BackendError, MemoryBudgetError
from lazyein.formula.complex_splitting import SPLIT_TYPES, has_complex, split_complex, why_complex
from lazyein.formula.expr import Program
from lazyein.formula.walk import sources
from lazyein.runtime.plan import Plan
from lazyein.runtime.planner import Context, make_plan

# A split plan has several steps, whose bookkeeping alone takes about this long.
MIN_SPLIT_SECONDS = 1e-4
# Torch is this much slower than estimated on one part of a stored matrix, as measured for sums and products.
STRIDED_SLOWDOWN = 4
# The backends that compute in torch's own complex numbers.
_NATIVE = ("dense", "tiled")

is_complex = lru_cache(maxsize=512)(has_complex)
_split = lru_cache(maxsize=256)(split_complex)


@dataclass(frozen=True, eq=False, repr=False)
class SplitPlan(Plan):
    """A plan whose steps see each complex input and result as a real array, with the two parts along a last axis."""

    _conjugated: frozenset[int] = frozenset()  # the slots whose memory is expected to hold their conjugates
    _are_complex: tuple[bool, ...] = ()  # for each result

    def _split_inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [_view_of_parts(x, slot in self._conjugated) for slot, x in enumerate(tensors)]

    def _joined_results(self, results: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(results, self._are_complex, strict=True)
        return [torch.view_as_complex(x.contiguous()) if is_pair else x for x, is_pair in pairs]

    @property
    def _is_slight(self) -> bool:
        return False


def _view_of_parts(tensor: Tensor, conjugate: bool) -> Tensor:
    if tensor.dtype not in SPLIT_TYPES:
        return tensor
    return torch.view_as_real((tensor.conj() if conjugate else tensor).resolve_conj())


def plan_complex(program: Program, tensors: Sequence[Tensor], context: Context) -> Plan:
    """The faster of the two plans."""
    if context.backend in _NATIVE or not context.is_addressable:
        return make_plan(program, context)
    conjugated = frozenset(slot for slot, tensor in enumerate(tensors) if tensor.is_conj())
    if (objection := _against_splitting(program, conjugated, context)) is not None:
        return _with_objection(make_plan(program, context), objection)
    return _as_split(make_plan(_split(program, conjugated), context), program, conjugated)


@lru_cache(maxsize=256)
def _against_splitting(program: Program, conjugated: frozenset[int], context: Context) -> str | None:
    try:
        plan = make_plan(program, context)
    except (BackendError, MemoryBudgetError):
        native = None
    else:
        if all(step.strategy == "structured" for step in plan.steps):
            return "torch multiplies complex matrices as they are"
        native = _seconds(plan)
    if native is not None and native < MIN_SPLIT_SECONDS:
        return "it is too small to gain from real arithmetic"
    real = _split(program, conjugated)
    try:
        split = _seconds(make_plan(real, context), {s.slot for s in sources(program) if s.dtype.is_complex})
    except (MemoryBudgetError, RecursionError):
        return "it is too large in real arithmetic"
    except BackendError as error:
        if native is not None:
            return why_complex(real) or "the backend cannot run it in real arithmetic"
        if why := why_complex(real):
            raise BackendError(f'backend "{context.backend}" cannot run this formula: {why}. Use "auto".') from error
        raise
    if native is None or split < native:
        return None
    return why_complex(real) or f"in real arithmetic the whole would take {split * 1e3:.3g} ms"


def _seconds(plan: Plan, strided: Set[int] = frozenset()) -> float:
    """`strided` are the slots of which steps read every other number."""
    slow = {step for step in plan.steps if step.strategy != "fused" and not strided.isdisjoint(step._inputs)}
    return sum(step._executable.seconds * (STRIDED_SLOWDOWN if step in slow else 1) for step in plan.steps)


@lru_cache(maxsize=256)
def _with_objection(plan: Plan, objection: str) -> Plan:
    steps = [replace(s, reason=f"{s.reason}; {objection}") if has_complex(s._program) else s for s in plan.steps]
    return replace(plan, steps=tuple(steps))


@lru_cache(maxsize=256)
def _as_split(plan: Plan, program: Program, conjugated: frozenset[int]) -> SplitPlan:
    own = {field.name: getattr(plan, field.name) for field in fields(plan)}
    return SplitPlan(**own, _conjugated=conjugated, _are_complex=tuple(out.dtype in SPLIT_TYPES for out in program))

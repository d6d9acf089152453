"""Keeping the designs of a matrix between its products."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._progress import converging
from lazyein._torch import no_autocast, no_transforms, unwrapped
from lazyein.backends.nest import Refusal
from lazyein.backends.openmp import avoiding_dead_threads
from lazyein.errors import MemoryBudgetError
from lazyein.farfield.blocks import OverBudget
from lazyein.farfield.design import Design
from lazyein.farfield.functions import at, feature
from lazyein.farfield.kernels import kernels_of
from lazyein.formula.expr import Expr
from lazyein.runtime.memory import current_budget, narrowed
from lazyein.runtime.precision import in_full_precision

# A tolerance must be this many roundings of the dtype, or more.
MIN_ROUNDINGS = 16
# A matrix keeps so many designs: its own, and those of sets of its derivatives.
MAX_DESIGNS = 3
# No design fits in fewer times the bytes of its features, so then those are not even copied.
FEATURE_COPIES = 4


class Designs:
    """Those of one of a batch's matrices. They are kept with a copy of the features, and never outlive a change."""

    def __init__(self, batch: int) -> None:
        self._batch, self._lock = batch, threading.RLock()
        self._features: Sequence[Tensor] = ()
        self._known: dict[tuple[tuple[Expr, ...], float], Design | str] = {}
        self._too_small: dict[tuple[tuple[Expr, ...], float], int] = {}

    @in_full_precision
    def of(self, functions: tuple[Expr, ...], features: Sequence[Tensor], tol: float) -> Design:
        """Raises a Refusal if there is none."""
        with self._lock, no_transforms(), torch.inference_mode(False), torch.no_grad(), no_autocast():
            features, key = [unwrapped(x).detach() for x in features], (functions, tol)
            if len(features) != len(self._features) or not all(map(_is_same, features, self._features)):
                self._known, self._too_small, self._features = {}, {}, ()
                if FEATURE_COPIES * self._batch * sum(x.nbytes for x in features) > current_budget(features[0].device):
                    raise OverBudget
                self._features = [x.clone() for x in features]
            if key not in self._known:
                self._add(*key)
            if isinstance(found := self._known[key], str):
                raise Refusal(found)
            return found

    def room(self, device: torch.device) -> int:
        """What the budget leaves, if each matrix of the batch keeps as much as this one."""
        return self._left(device, self._held_bytes() or sum(x.nbytes for x in self._features))

    def _held_bytes(self) -> int:
        """Those of the designs, which count the copy of the features among their own."""
        return sum(design.held_bytes for design in self._known.values() if isinstance(design, Design))

    def _left(self, device: torch.device, held: int) -> int:
        return max(current_budget(device) - held * self._batch, current_budget(device) // 8)

    def _add(self, functions: tuple[Expr, ...], tol: float) -> None:
        while len(self._known) >= MAX_DESIGNS:
            self._known.popitem()
        device = self._features[0].device
        budget = self._left(device, self._held_bytes()) // self._batch
        if budget <= self._too_small.get((functions, tol), 0):
            raise OverBudget
        try:
            with narrowed(max(budget // 4, 1), device):
                self._known[functions, tol] = self._designed(functions, tol, budget)
        except (OverBudget, MemoryBudgetError):
            self._too_small[functions, tol] = budget
            raise OverBudget from None
        except Refusal as refusal:
            self._known[functions, tol] = str(refusal)

    def _designed(self, functions: tuple[Expr, ...], tol: float, budget: int) -> Design:
        features = self._features
        if tol < MIN_ROUNDINGS * torch.finfo(functions[0].dtype).eps:
            raise Refusal(f"rounding in {functions[0].dtype} is too coarse for this tolerance")
        if not all(bool(x.isfinite().all()) for x in features):
            raise Refusal("an input is not finite")
        # Equal features become one, so that equal points are known to be the same.
        firsts = [next(n for n, other in enumerate(features) if _is_same(x, other)) for x in features]
        merged = at(functions, lambda x: feature(firsts[x.source.slot], x.dtype, *x.free) if x.free else x)
        with converging("approximating", current_options().progress) as reach, avoiding_dead_threads():
            return Design(kernels_of(merged), features, tol, budget, reach)


def _is_same(a: Tensor, b: Tensor) -> bool:
    """A NaN never is, but then nothing of value is kept."""
    return a is b or ((a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b))

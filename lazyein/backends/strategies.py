"""The ways to run a nest. The planner asks each for an offer, and takes the fastest that fits."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import torch

from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.backends.tiled.dense import Dense
from lazyein.backends.tiled.tiles import Tiled
from lazyein.backends.wide.crossing import Apart, Crossed
from lazyein.backends.wide.widths import without_wide_channels
from lazyein.formula.attention import widened_from
from lazyein.formula.expr import Expr

if TYPE_CHECKING:
    from lazyein.backends.skipping.criteria import Criterion
    from lazyein.backends.skipping.points import SortedNest
    from lazyein.backends.skipping.search import Search

# A machine that only runs GPU kernels needs no llvmlite. Elsewhere it is loaded now, or the first evaluation would seem
# to take the library's memory on top of its budget. The compilers and searches are imported on first use.
if HAS_LLVM := find_spec("llvmlite") is not None:
    import_module("llvmlite.binding")


class Resources(NamedTuple):
    device: torch.device
    budget: int
    threads: int
    is_differentiated: bool
    forget_plans: Callable[[], None]  # for a kernel that turns out not to compile
    is_forced: bool = False  # whether the user has named the backend, so that no other may stand in


Offer = Callable[[Nest, Resources], Executable]


class Strategy(NamedTuple):
    backend: str  # the value of the `backend` option that selects it
    offer: Offer  # raises a Refusal if it cannot run the nest
    suits: Callable[[torch.device], bool] = lambda device: True  # whether "auto" asks it there
    compiles: bool = False
    search: Callable[[Resources, SortedNest, Criterion, int], Search] | None = None  # how it skips by data
    recomputes: Callable[[Expr], object] = lambda node: False  # picks out values that it would rather not have hoisted


def _cpu_kernel(nest: Nest, given: Resources) -> Executable:
    _require_llvm()
    from lazyein.backends.llvm.choosing import cpu_executable

    return cpu_executable(nest, *given[:3])


def _tiles(nest: Nest, given: Resources) -> Executable:
    """Where they rank distances, behind a matrix product that names the candidates, if that pays."""
    from lazyein.backends.wide.filtering import Filtered

    plain = Tiled(nest, given.device, given.budget)
    with suppress(Refusal):
        return Filtered(nest, plain, given.device, given.budget, lambda part, room: Tiled(part, given.device, room))
    return plain


def _by_halves(offer: Offer) -> Offer:
    """The offer, for a crossed nest too."""

    def either(nest: Nest, given: Resources) -> Executable:
        return Apart(nest, lambda half: offer(half, given)) if isinstance(nest, Crossed) else offer(nest, given)

    return either


def _gpu_kernel(nest: Nest, given: Resources) -> Executable:
    from lazyein.backends.triton.fallback import FusedOrTiled

    return FusedOrTiled(without_wide_channels(nest), given.device, given.budget, given.is_forced, given.forget_plans)


def _descent(given: Resources, points: SortedNest, criterion: Criterion, budget: int) -> Search:
    from lazyein.backends.llvm.descent import Descent

    return Descent(points, criterion, budget, given.threads)


def _lists(given: Resources, points: SortedNest, criterion: Criterion, budget: int, compiles: bool = False) -> Search:
    from lazyein.backends.skipping.lists import Lists

    def offer(nest: Nest, room: int) -> Executable:
        with suppress(Refusal):
            if compiles:
                return _gpu_kernel(nest, given._replace(budget=room))
        return Tiled(nest, given.device, room)

    return Lists(points, criterion, given.device, budget, offer)


def _require_llvm() -> None:
    if not HAS_LLVM:
        raise Refusal("llvmlite is not installed")


def _is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


DENSE = Strategy("dense", lambda nest, given: Dense(nest, given.device, given.is_differentiated))
# Of one backend's strategies, the first that makes an offer stands for them all.
STRATEGIES = (
    DENSE,
    Strategy("tiled", _by_halves(_tiles), search=_lists),
    Strategy("llvm", _cpu_kernel, _is_cpu, compiles=True, search=_descent),
    Strategy(
        "triton",
        _by_halves(_gpu_kernel),
        lambda device: not _is_cpu(device),
        compiles=True,
        search=partial(_lists, compiles=True),
        recomputes=widened_from,  # Tensor cores take a half-precision value as it is, so no float32 copy is stored.
    ),
)


def strategies_for(backend: str, device: torch.device) -> list[Strategy]:
    """The candidates. A named compiler takes the place of the device's own; torch's two ways serve for hoisted work."""
    if backend == "auto":
        return [strategy for strategy in STRATEGIES if strategy.suits(device)]
    return [strategy for strategy in STRATEGIES if strategy.backend == backend or not strategy.compiles]

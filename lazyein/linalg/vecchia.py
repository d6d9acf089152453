"""A sparse inverse Cholesky factor (Vecchia's), in which each row is conditioned on its nearest earlier ones.

It suits the rough or short kernels that a low rank does not. It reads only entries, so it knows no kernel by name.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lazyein._options import current_options, format_bytes, use_options
from lazyein._progress import share, showing, tracked
from lazyein._torch import is_transformed
from lazyein.backends.sorting import gathered
from lazyein.dag.devices import read_back
from lazyein.dag.sparse_product import Layout, sparse_product
from lazyein.lazy import LazyTensor
from lazyein.linalg.costs import READ_COST, product_cost
from lazyein.linalg.derivatives import rebuilt
from lazyein.linalg.neighbours import (
    batch_height,
    blocks_of,
    coarse_first,
    factorised,
    has_scattered_entries,
    nearest_earlier,
    nearness,
    stages,
)
from lazyein.linalg.pivoting import shuffled
from lazyein.linalg.preconditioners import BUILD_PRODUCTS, Preconditioner, affordable_rank, low_rank_logdet
from lazyein.linalg.vectors import is_finite, is_positive
from lazyein.runtime.eager import entry_point
from lazyein.runtime.memory import current_budget
from lazyein.runtime.precision import in_full_precision

logger = logging.getLogger("lazyein")

# With its own row, a block has a multiple of this many, which fills whole vectors.
BLOCK_STEP = 8
# On 14,000 spatial points, 15, 25 and 40 neighbours took 13, 9 and 7 iterations, and in 3-D 33, 14 and 10.
MIN_NEIGHBOURS, MAX_NEIGHBOURS = 7, 47
# More neighbours cost more than they save once all the others would lower log det P / n by less than this.
LAST_GAIN = 0.001
# Finding m neighbours, and evaluating and factorising their block, takes as long as this times m² operations.
BLOCK_COST = 1000
# Below this, the Python of the search and of the trial costs more than the iterations that they could save.
MIN_ROWS = 2000
# An entry of the factor is held twice, with a 32-bit index. The sort that transposes it takes as much again.
ENTRY_BYTES = 48
# The rows on which the two kinds of preconditioner are compared, and the error that leaves in log det P / n.
TRIAL_ROWS, TRIAL_ERROR = 256, 0.02
# Neighbours must beat rank k in log det P by the first figure for each of k directions, plus the second times what the
# farther half gained, which shows how much they miss. That picked the faster on 12 problems in 1 to 9 dimensions.
RANK_MARGIN, SLOPE_MARGIN = 3, 5
# Substitution takes rows in runs that add this share to those before, so that few of a run depend on one another.
RUN_GROWTH = 1 / 8
# A GPU sweeps each run so many times unseen, and then asks whether the last sweeps changed more than this share.
BLIND_SWEEPS, SETTLED = 16, 1e-10
# For the bar: about the order's share of the time at a million points in 2-D, and the searches' share of the rest.
ORDERING_SHARE, SEARCH_SHARE = 0.2, 0.3


class SparseInverse(Preconditioner):
    """P⁻¹ = Gᵀ G, where G is lower triangular once its columns are put in `order`.

    Row k of G has `weights[k]` at `places[k]`, of which the last is k.
    """

    def __init__(self, order: Tensor, places: Tensor, weights: Tensor) -> None:
        (n, width), device = places.shape, places.device
        self.order, self.places, self.weights = order, places, weights
        self.starts = torch.arange(0, n * width + 1, width, dtype=places.dtype, device=device)
        columns, entries = places.flatten().sort(stable=True)
        lines = torch.arange(n + 1, dtype=places.dtype, device=device)
        starts, values = torch.searchsorted(columns, lines).to(places.dtype), gathered(weights.flatten(), 0, entries)
        self.transposed = [starts, entries.div_(width, rounding_mode="floor").to(places.dtype), values]

    def __str__(self) -> str:
        return f"a sparse inverse factor of {self.places.shape[1] - 1} neighbours"

    def _times(self, starts: Tensor, places: Tensor, weights: Tensor, b: Tensor) -> Tensor:
        layout = Layout((len(starts) - 1, len(b)), 0, True, current_budget(b.device))
        return sparse_product(layout, (starts, places.flatten()), weights.flatten(), b, False)

    def _unordered(self, b: Tensor) -> Tensor:
        return torch.empty_like(b).index_copy_(0, self.order, b)

    def whiten(self, r: Tensor) -> Tensor:
        """G r"""
        return self._times(self.starts, self.places, self.weights, r.index_select(0, self.order).to(self.weights.dtype))

    def whiten_transposed(self, noise: Tensor) -> Tensor:
        starts, places, weights = self.transposed
        return self._unordered(self._times(starts, places, weights, noise))

    def solve(self, r: Tensor) -> Tensor:
        return self.whiten_transposed(self.whiten(r)).to(r.dtype)

    def root(self, noise: Tensor) -> Tensor:
        """G⁻¹ noise. Each sweep over a run of rows settles those whose neighbours are settled."""
        x, starts = torch.zeros_like(noise, dtype=self.weights.dtype), [0]
        while starts[-1] < len(x):
            starts.append(min(starts[-1] + 1 + int(starts[-1] * RUN_GROWTH), len(x)))
        sweeps = len(x) if x.is_cpu else BLIND_SWEEPS
        while True:
            with showing("drawing probes", current_options().progress):
                runs = tracked(pairwise(starts), weights=[stop - start for start, stop in pairwise(starts)])
                changes = [self._sweep(x, noise, slice(*ends), sweeps) for ends in runs]
            if not torch.stack(changes).max() > SETTLED * x.abs().max():
                return self._unordered(x)
            sweeps *= 2

    def _sweep(self, x: Tensor, noise: Tensor, run: slice, sweeps: int) -> Tensor:
        """Update a run of `x` up to so many times. Returns the last change, or 0 if no further one can follow."""
        places, pivots = self.places[run], self.weights[run, -1:]
        others = torch.nn.functional.pad(self.weights[run, :-1], (0, 1))
        for count in range(1, len(places) + 1):
            settled = (noise[run] - self._times(self.starts[: len(places) + 1], places, others, x)) / pivots
            if x.is_cpu and torch.equal(settled, x[run]):
                break
            if count == sweeps < len(places):
                change, x[run] = (settled - x[run]).abs().max(), settled
                return change
            x[run] = settled
        return x.new_zeros(())

    def logdet(self) -> Tensor:
        return -2 * self.weights[:, -1].log().sum()

    def control_variate(self, A: LazyTensor, probes: Tensor) -> Tensor:
        """A zero whose gradient has mean 0, and cancels most of the noise in that of an estimate from these probes."""
        return _ControlVariate.apply(self, A, probes, *A._tensors())


class _ControlVariate(torch.autograd.Function):
    """For z = G⁻¹ ε, the estimate (A⁻¹ z)ᵀ dA (P⁻¹ z) is nearly −2 εᵀ dG z, whose mean is d log det P.

    A row g of G comes from a block B of A, and dg = −(B⁻¹ − g gᵀ / 2) dB g.
    """

    @staticmethod
    def forward(ctx: Any, factor: SparseInverse, A: LazyTensor, probes: Tensor, *tensors: Tensor) -> Tensor:
        ctx.factor, ctx.A, ctx.options = factor, A, current_options()
        ctx.save_for_backward(probes, *tensors)
        return probes.new_zeros((), dtype=A.dtype)

    @staticmethod
    @entry_point
    @in_full_precision
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        factor, (probes, *tensors), wanted = ctx.factor, ctx.saved_tensors, ctx.needs_input_grad[3:]
        leaves = [tensor.detach().requires_grad_(is_wanted) for tensor, is_wanted in zip(tensors, wanted, strict=True)]
        with use_options(ctx.options):
            noise, z = factor.whiten(probes) * (2 / probes.shape[-1]), probes[factor.order]
            with torch.enable_grad():
                A = rebuilt(ctx.A, leaves)
            for rows in _batches(factor.places):
                places, g = factor.places[rows].long(), factor.weights[rows, :, None]
                with torch.enable_grad():
                    blocks = blocks_of(A, factor.order[places])
                if not blocks.requires_grad:
                    break
                lower, is_failed = factorised(blocks.detach().clone(), is_used := _precedes(places))
                c = z[places].to(g.dtype) @ noise[rows, :, None]
                c[:, -1] -= 2 / g[:, -1]
                c *= (is_used & ~is_failed[:, None]).unsqueeze(-1)
                halfway = torch.linalg.solve_triangular(lower, c, upper=False)
                h = torch.linalg.solve_triangular(lower.mT, halfway, upper=True) - g * (g.mT @ c) / 2
                blocks.backward((-h * g.mT).to(blocks.dtype), retain_graph=True)
        return None, None, None, *(None if leaf.grad is None else leaf.grad * gradients[0] for leaf in leaves)


def neighbour_preconditioner(A: LazyTensor, room: int) -> SparseInverse | None:
    """One for a symmetric matrix, in `room` bytes, if a trial shows it to be better than a low rank would be."""
    n = A.shape[-1]
    if A.ndim > 2 or n < MIN_ROWS or A.device.type == "mps" or is_transformed() or not has_scattered_entries(A):
        return None
    cost = product_cost(A) / n
    most = min(math.sqrt(BUILD_PRODUCTS * cost / BLOCK_COST), MAX_NEIGHBOURS, n - 1)
    if most < MIN_NEIGHBOURS or cost < READ_COST * n / 2:  # a structured product may cost far less than the search
        return None
    if (most := min(most, room / (ENTRY_BYTES * n) - 1)) < MIN_NEIGHBOURS:
        needed = format_bytes(ENTRY_BYTES * n * (MIN_NEIGHBOURS + 1))
        logger.info("preconditioning by neighbours needs %s, and the budget leaves it %s", needed, format_bytes(room))
        return None
    with showing("preconditioning", current_options().progress):
        with share(0):
            chosen = _chosen(A, int(most + 1) // BLOCK_STEP * BLOCK_STEP - 1, room)
        return None if chosen is None else _built(A, *chosen)


def _chosen(A: LazyTensor, most: int, room: int) -> tuple[LazyTensor, int] | None:
    """The nearness of the rows, and how many neighbours to take, unless a low rank is better."""
    diagonal = A.diag()
    if not is_positive(diagonal):
        return None
    near = nearness(A, diagonal)
    rows, logs = _trial(A, near, most)
    if not _beats_low_rank(A, diagonal, rows, logs, affordable_rank(A, room)):
        return None
    gains = read_back(logs - logs[-1])
    return near, next(count for count in range(MIN_NEIGHBOURS, len(gains), BLOCK_STEP) if not gains[count] > LAST_GAIN)


def _built(A: LazyTensor, near: LazyTensor, count: int) -> SparseInverse | None:
    n = len(A)
    with share(ORDERING_SHARE):
        order = coarse_first(near)  # On spatial data, a random order took up to two thirds more iterations.
    index_type = torch.int32 if n * (count + 1) < 2**31 else torch.int64
    places, weights = (order.new_empty(n, count + 1, dtype=dtype) for dtype in (index_type, torch.float64))
    for stage in stages(n):
        own = torch.arange(stage.start, stage.stop, device=A.device)
        with share(SEARCH_SHARE):
            found = nearest_earlier(near, order, own, stage.stop - 1, count)
        places[stage], weights[stage] = found, _weights(A, order, found)
    return SparseInverse(order, places, weights) if is_finite(weights) else None


def _trial(A: LazyTensor, near: LazyTensor, most: int) -> tuple[Tensor, Tensor]:
    """Some rows, and what they show log det P / n to be for each number of neighbours up to `most`."""
    n, size, order = len(A), min(TRIAL_ROWS, len(A)), shuffled(len(A), A.device, stream=2)
    trial = (2 * torch.arange(size, device=A.device) + 1) * n // (2 * size)
    places = nearest_earlier(near, order, trial, (2 * size - 1) * n // (2 * size), most)
    last = torch.cat([_factors(A, order, places[rows])[:, -1].clone() for rows in _batches(places)])
    return order[trial], last.square().flip(1).cumsum(1).flip(1).log().mean(0)


def _beats_low_rank(A: LazyTensor, diagonal: Tensor, rows: Tensor, logs: Tensor, rank: int) -> bool:
    """Both have tr(P⁻¹ A) ≈ n, so the one with the lower log det P has the lower KL divergence from A."""
    margin = RANK_MARGIN * rank / len(A) + SLOPE_MARGIN * (logs[len(logs) // 2] - logs[-1])
    return bool(low_rank_logdet(A, diagonal, rank, rows) - logs[-1] > margin.clamp(min=TRIAL_ERROR))


def _batches(places: Tensor) -> Iterator[slice]:
    height = batch_height(places.shape[1], places.device)
    return (slice(start, start + height) for start in tracked(range(0, len(places), height)))


def _weights(A: LazyTensor, order: Tensor, places: Tensor) -> Tensor:
    """The rows of G: each is the last row of the inverse of its block's Cholesky factor."""
    weights = torch.zeros(*places.shape, 1, dtype=torch.float64, device=A.device)
    weights[:, -1] = 1
    for rows in _batches(places):
        weights[rows] = torch.linalg.solve_triangular(_factors(A, order, places[rows]).mT, weights[rows], upper=True)
    return weights.squeeze(-1)


def _factors(A: LazyTensor, order: Tensor, places: Tensor) -> Tensor:
    return factorised(blocks_of(A, order[places]), _precedes(places))[0]


def _precedes(places: Tensor) -> Tensor:
    """Which places of each row come before its last, or are the last."""
    is_used = places < places[:, -1:]
    is_used[:, -1] = True
    return is_used

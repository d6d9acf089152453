"""Which rows of a positive definite matrix are near one another, by its formula or its entries, and their blocks."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._progress import showing, tracked
from lazyein.dag.linking import link
from lazyein.formula.expr import Array, Call, Expr, Pick
from lazyein.formula.walk import compact, postorder
from lazyein.lazy import LazyTensor
from lazyein.lazy.formula import FormulaLazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.linalg.pivoting import in_range, shuffled
from lazyein.linalg.structure import has_cheap_entries, split_diagonal, sum_of
from lazyein.linalg.vectors import eps_of, nonzero
from lazyein.runtime.memory import current_budget

# So many rows are searched in one call, since a tree over fewer would not pay.
FIRST_ROWS = 2048
# Blocks are worked on in batches of this many entries, which stay in the cache. Each has up to five copies in float64.
BATCH_ENTRIES, BLOCK_ENTRY_BYTES = 2**20, 40


def has_scattered_entries(A: LazyTensor) -> bool:
    """Whether entries cost as little one by one as they do in whole rows."""
    if not has_cheap_entries(A):
        return False
    return not any(isinstance(node, Call | Pick) for node in postorder(link([A])[0]))


def nearness(A: LazyTensor, diagonal: Tensor, like: LazyTensor | None = None) -> LazyTensor:
    """A matrix whose largest entries in each row are at that row's neighbours.

    If the formula sees a pair only through one distance, that decides. It is cheaper than the entry, has tighter
    bounds, and neither underflows nor ties. Otherwise the correlation does.

    Args:
        A: Covariances, between any points and the points of its columns.
        diagonal: The variances of the columns.
        like: The same covariance among the points of the columns, if `A` is not that itself.
    """
    among = _meeting(_without_diagonal(A if like is None else like))
    if among is not None and not among.diag().any() and (distance := _meeting(_without_diagonal(A))) is not None:
        return -distance.abs()
    sizes = _without_diagonal(A).abs()
    return sizes if (diagonal == diagonal[0]).all() else sizes * lazify(diagonal.rsqrt()[None])


def _without_diagonal(A: LazyTensor) -> LazyTensor:
    diagonal, others = split_diagonal(A)
    return sum_of(others) if diagonal and others else A


def _meeting(A: LazyTensor) -> LazyTensor | None:
    """The first number in the formula that depends on both indices and no others, if there is only one."""
    (array,), tensors = link([A])
    both = set(array.binds)
    found: list[Expr] = []
    above: set[Expr] = set()
    for node in postorder([array.body]):
        if any(arg in above for arg in node.args):
            above.add(node)
        elif set(node.free) == both:
            found.append(node)
            above.add(node)
    if len(found) != 1 or not found[0].dtype.is_floating_point:
        return None
    (inner,), slots = compact([Array(array.binds, found[0])])
    return FormulaLazyTensor(inner, [tensors[slot] for slot in slots], A.device)


def nearest(near: LazyTensor | Tensor, count: int) -> Tensor:
    """The columns of each row's `count` largest entries, the largest first."""
    return near.topk(count).indices


def nearest_earlier(near: LazyTensor, order: Tensor, places: Tensor, last: int, count: int) -> Tensor:
    """For the points at these places in `order`, up to `last`: their nearest predecessors' places, and then their own.

    A point with too few predecessors gets other points in their stead.
    """
    return torch.cat([nearest(_among_earlier(near, order, places, max(last, count)), count), places[:, None]], 1)


def _among_earlier(near: LazyTensor, order: Tensor, places: Tensor, last: int) -> LazyTensor:
    others = torch.arange(last + 1, device=order.device)
    is_late = lazify(others[None]) >= lazify(places[:, None])
    rows, columns = (in_range(order[each], len(order)) for each in (places, others))
    return near[rows][:, columns].masked_fill(is_late, -torch.inf)


def coarse_first(near: LazyTensor) -> Tensor:
    """An order in which the first points are spread evenly, however dense the others are in places.

    Points are shuffled, and then sorted by how far they are from all before them.
    """
    order, places = shuffled(len(near), near.device, stream=2), torch.arange(len(near), device=near.device)
    with showing("ordering", current_options().progress):
        scores = (_among_earlier(near, order, places[run], run.stop - 1) for run in stages(len(near)))
        closest = [each.amax(1).evaluate() for each in scores]
    own = near.diag()[order]  # 0 for a distance, and otherwise what makes its row one of correlations
    return order[(torch.cat(closest) / nonzero(own)).argsort(stable=True)]


def stages(n: int) -> Iterable[slice]:
    """Runs of places, in each of which at least half of the points up to its end precede any one of its own."""
    stops = [n]
    while stops[-1] > FIRST_ROWS:
        stops.append(stops[-1] // 2)
    runs = [slice(start, stop) for start, stop in zip([0, *stops[:0:-1]], stops[::-1], strict=True)]
    return tracked(runs, weights=[run.stop - run.start for run in runs])


def blocks_of(A: LazyTensor, indices: Tensor) -> Tensor:
    """The principal submatrix at each row of `indices`."""
    return A[in_range(indices[:, :, None], len(A)), in_range(indices[:, None, :], len(A))].evaluate()


def batch_height(width: int, device: torch.device) -> int:
    """How many blocks of this width to work on at once."""
    return max(min(BATCH_ENTRIES, current_budget(device) // (2 * BLOCK_ENTRY_BYTES)) // width**2, 1)


def factorised(blocks: Tensor, is_used: Tensor) -> tuple[Tensor, Tensor]:
    """Cholesky factors in float64, and which blocks have none, whose diagonals stand for them.

    Rows that are not used keep only their diagonal entry. It overwrites blocks that are in float64.
    """
    margin = 1 + blocks.shape[-1] * eps_of(blocks.dtype)  # or rounding would make repeated points indefinite
    blocks = blocks.double()
    diagonal = blocks.diagonal(0, -2, -1).mul_(margin).clone()
    if not (blocks.is_cpu and is_used.all()):  # a look would wait for a GPU, here and below
        blocks.mul_(is_used[:, :, None] & is_used[:, None, :]).diagonal(0, -2, -1).copy_(diagonal)
    lower, failures = torch.linalg.cholesky_ex(blocks.mT)
    is_failed = failures > 0
    if not lower.is_cpu or is_failed.any():
        lower = torch.where(is_failed[:, None, None], torch.diag_embed(diagonal.sqrt()), lower)
    return lower, is_failed

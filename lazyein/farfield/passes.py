"""A pass: weights go up one tree, through the kernels, and down the other tree."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.farfield.blocks import OverBudget
from lazyein.farfield.functions import evaluated
from lazyein.farfield.interactions import Interactions
from lazyein.formula.expr import Const, Expr

# A pass takes at most so many vectors of each job, which bounds its tables and the kernels that are compiled.
MAX_VECTORS = 16
# For each vector and term, it holds so many copies of the tables and of the moments.
COPIES = 3


class Job(NamedTuple):
    """The product of one of the matrices, or of its transpose, with the rows of `vectors`."""

    matrix: int
    is_transposed: bool
    vectors: Tensor


class _Weights(NamedTuple):
    """A one-sided factor, times the vectors of the first job that has them."""

    factor: Expr
    job: int


def multiply(interactions: Interactions, jobs: Sequence[Job], room: int, places: Tensor | None = None) -> list[Tensor]:
    """Jobs that go one way, with as many vectors each. Results are at these sorted places, or in the user's order."""
    each = COPIES * sum(len(interactions.points.kernels.terms[job.matrix]) for job in jobs)
    each *= max(interactions.targets.column_bytes, interactions.sources.column_bytes)
    if (most := min(room * 3 // 4 // each, MAX_VECTORS)) < 1:
        raise OverBudget
    count = len(jobs[0].vectors)
    step = -(-count // -(-count // most))  # as few passes as possible, of even width
    size, like = interactions.targets.tree.size if places is None else len(places), jobs[0].vectors
    results = [like.new_empty_strided((count, size), (1, count)) for _ in jobs]  # as the user's columns are laid out
    for part in tracked([slice(start, start + step) for start in range(0, count, step)]):
        for result, values in zip(results, _pass(interactions, jobs, part, room - step * each, places), strict=True):
            result[part] = values
    return results


def _pass(
    interactions: Interactions, jobs: Sequence[Job], part: slice, room: int, places: Tensor | None
) -> list[Tensor]:
    """A term is outer · (kernel @ weights). Each such field is computed once, whichever terms have it."""
    targets, sources, points = interactions.targets, interactions.sources, interactions.points
    terms: list[tuple[int, Expr, Expr, _Weights]] = []
    wanted: dict[Expr, dict[_Weights, None]] = {}
    for number, job in enumerate(jobs):
        owner = next(n for n, other in enumerate(jobs) if other.vectors is job.vectors)
        for term in points.kernels.terms[job.matrix]:
            outer, kernel, inner = term[::-1] if job.is_transposed else term
            terms.append((number, outer, kernel, _Weights(inner, owner)))
            wanted.setdefault(kernel, {})[_Weights(inner, owner)] = None

    # Kernels that want the same weights read the same rows of one table.
    groups, count = list(dict.fromkeys(map(tuple, wanted.values()))), len(jobs[0].vectors[part])
    ends = pairwise(accumulate((count * len(group) for group in groups), initial=0))
    rows = {group: range(*own) for group, own in zip(groups, ends, strict=True)}
    weights = [_times(factor, jobs[n].vectors[part], points.features) for group in groups for factor, n in group]
    table = sources.up(sources.tree.sorted(_joined(weights)))
    table = _joined(interactions.sums(table, {kernel: rows[tuple(own)] for kernel, own in wanted.items()}, room))
    table, order = targets.down(table), targets.tree.order
    table = torch.empty_like(table).scatter_(1, order.expand_as(table), table) if places is None else table[:, places]

    names = [(kernel, weights) for kernel, own in wanted.items() for weights in own]
    fields, results = dict(zip(names, table.split(count), strict=True)), dict[int, Tensor]()
    for number, outer, kernel, name in terms:
        value = _times(outer, fields[kernel, name], points.features, None if places is None else order[places])
        results[number] = results[number] + value if number in results else value
    return list(results.values())


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _times(factor: Expr, vectors: Tensor, features: Sequence[Tensor], rows: Tensor | None = None) -> Tensor:
    if factor is Const(1, factor.dtype):
        return vectors
    values = evaluated(factor, features)
    return vectors * (values if rows is None or not values.ndim else values[rows])

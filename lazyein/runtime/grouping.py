"""Joining jobs that have the same loops and share work, such as all the gradients along one axis.

Jobs whose loops are exchanged join too, where they share a sum over many features.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import cast

from lazyein.backends.kinds import Reduction
from lazyein.backends.nest import Nest
from lazyein.backends.wide.crossing import Crossed, in_terms_of, only_sums, shared_sums
from lazyein.formula.accumulator import Accumulator
from lazyein.formula.expr import Apply, Array, Reduce, TopK
from lazyein.formula.symmetry import reusing
from lazyein.formula.walk import postorder, sources
from lazyein.runtime.jobs import Job


class Group:
    """Jobs that run as one nest."""

    def __init__(self, job: Job) -> None:
        self.jobs = [job]
        self.needs: dict[Group, None] = {}
        nodes = postorder(job.nest.outputs if job.nest.kind.is_joinable else ())
        work = (node for node in nodes if isinstance(node, Apply | Reduce) and not node.index_only)
        self.work: set[object] = {n for n in work if job.nest.row in (*n.free, *n.binds) and n.label != "cast"}
        if isinstance(body := job.nest.outputs[0].body, TopK):  # which finds positions and values at once
            self.work = {(body.largest, body.args)}

    @property
    def nest(self) -> Nest:
        """The jobs' outputs, then any running peak, which a backward pass would otherwise have to find again."""
        first = self.jobs[0].nest
        outputs = [job.nest.outputs[0] for job in self.jobs]
        if isinstance(first.kind, Reduction):
            fields = Accumulator([output for output in outputs if isinstance(output, Array)]).fields
            outputs += [field for field in fields if field.body.label == "peak"]
            if any(first.lane in output.body.binds for output in outputs):
                outputs.sort(key=lambda output: first.lane in output.body.binds)
                return Crossed(tuple(dict.fromkeys(outputs)), first.lane, first.row, first.outer)
        return replace(first, outputs=tuple(dict.fromkeys(outputs)))

    def is_upstream_of(self, groups: Sequence[Group]) -> bool:
        pending, seen = list(groups), set()
        while pending and self not in seen:
            if (group := pending.pop()) not in seen:
                seen.add(group)
                pending += group.needs
        return self in seen


def _in_terms_of(nest: Nest, groups: Sequence[Group]) -> Nest:
    """The nest, with the groups' own nodes for what they provably compute too, such as (b − a)² for their (a − b)²."""
    if not (groups and nest.is_square_sum):
        return nest
    known = postorder(job.nest.outputs[0] for group in groups for job in group.jobs)
    (output,) = nest.outputs
    terms = reusing(output.body.args, known, nest.is_worth_sharing)
    return replace(nest, outputs=(cast(Array, output.with_args([output.body.with_args(terms)])),))


def _crossing(job: Job, groups: Sequence[Group], needs: Sequence[Group]) -> Group | None:
    """A group along the job's other loop that computes the same wide sum. The job is then written in its terms."""
    for group in groups if shared_sums(job.nest) else ():
        if not group.is_upstream_of(needs) and (nest := in_terms_of(job.nest, shared_sums(group.nest))) is not None:
            job.nest = nest
            return group
    return None


def group_jobs(jobs: Sequence[Job]) -> list[Group]:
    """The jobs in groups, each after those that it reads."""
    by_loops: dict[object, list[Group]] = {}
    by_slot: dict[int, Group] = {}
    for job in jobs:
        needs = [by_slot[source.slot] for source in sources(job.nest.outputs) if source.slot in by_slot]
        lanes, rows, rest = job.nest.lane.size, job.nest.row.size, (job.nest.outer, type(job.nest.kind))
        alike = by_loops.setdefault((lanes, rows, rest), [])
        job.nest = _in_terms_of(job.nest, alike)
        group = Group(job)
        partner = next((g for g in alike if not g.work.isdisjoint(group.work) and not g.is_upstream_of(needs)), None)
        if partner is not None and (only_sums(job.nest) or not isinstance(partner.nest, Crossed)):
            partner.work |= group.work
        elif (partner := _crossing(job, by_loops.get((rows, lanes, rest), ()), needs)) is None:
            alike.append(group)
        if partner is not None:
            partner.jobs.append(job)
            group = partner
        group.needs |= dict.fromkeys(needs)
        by_slot[job.target.slot] = group
    return list(TopologicalSorter({group: group.needs for group in by_slot.values()}).static_order())

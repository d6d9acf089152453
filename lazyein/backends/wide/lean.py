"""A kernel whose wide loops hold nothing but a multiply-add.

Conditions and factors that the columns share move onto each pair's weight. On a processor that subtracts no faster than
it multiplies, squared distances become inner products of centred points.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import mul
from typing import Any, cast

import torch
from torch import Tensor

from lazyein.backends.llvm.close_pairs import MAX_CANCELLATION
from lazyein.backends.llvm.expanding import Expansion, Expansions
from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.backends.tiled.grid import CPU
from lazyein.backends.wide import costs
from lazyein.backends.wide.attempts import Attempt
from lazyein.backends.wide.crossing import only_sums
from lazyein.backends.wide.operands import Clouds, require_finite
from lazyein.backends.wide.shifts import shifts_of
from lazyein.backends.wide.terms import PairSum, as_weighted_sums, decisive_values, pair_sums
from lazyein.formula.expr import Array, Const, Expr, Read, Reduce, Source, Var, volume
from lazyein.formula.reductions import running_peak
from lazyein.formula.walk import replace as replace_nodes

# The points are held as they are, and centred, which takes a third copy for a moment.
COPIES = 3


class Lean(Attempt):
    """Stands in for the `plain` kernel, and leaves to it the data that would not give the same.

    Attributes:
        nest: What its own kernel computes. `offer` makes that, within a budget.
    """

    _method = "lean kernel"

    def __init__(self, nest: Nest, plain: Executable, budget: int, offer: Callable[[Nest, int], Executable]) -> None:
        if not only_sums(nest):
            raise Refusal("it does not only add up")
        super().__init__(nest, plain)
        lean = replace(nest, outputs=tuple(_with_one_weight(cast(Array, output), nest) for output in nest.outputs))
        # A kernel that visits each pair once has halved its distances already.
        distances = _worth_expanding(lean) if plain.flops > costs.SYMMETRIC_SHARE * nest.operations else {}
        self._clouds = [
            Clouds(cast(Any, term.difference), term.scale, axes, nest, CPU) for axes, term in distances.values()
        ]
        expansions = [self._expansion(number, nest) for number in range(len(distances))]
        if expansions:
            outputs = replace_nodes(
                lean.outputs, {node: each.product for node, each in zip(distances, expansions, strict=True)}
            )
            lean = replace(lean, outputs=outputs, pairs=Expansions(sum(expansions, ())))
        if lean.outputs == nest.outputs:
            raise Refusal("its loops are lean already")
        points = volume(nest.outer) * (nest.lane.size + nest.row.size)
        held = sum(COPIES * points * (c.width + 1) * c.dtype.itemsize + c.workspace({}) for c in self._clouds)
        self.nest, self._kernel = lean, offer(lean, budget - held)
        self.workspace = max(held + self._kernel.workspace, plain.workspace)
        if self.workspace > budget:
            raise Refusal("its centred points do not fit the budget")
        self.strategy, self.flops, self.code = plain.strategy, self._kernel.flops, self._kernel.code
        self.seconds = self._kernel.seconds + costs.preparing_seconds(points, [c.width for c in self._clouds])
        self.compile_seconds = self._kernel.compile_seconds
        self.summary = self._kernel.summary + "; only close pairs subtract first" * bool(expansions)

    def _expansion(self, number: int, nest: Nest) -> Expansion:
        """It reads what `_operands` gives."""
        clouds, slots = self._clouds[number], iter(range(self._slots + 7 * number, self._slots + 7 * number + 7))
        feature = Var("feature", number, clouds.width)

        def read(*axes: Var) -> Expr:
            return Read(Source(next(slots), tuple(var.size for var in axes), clouds.dtype), axes)

        sides = [(*nest.outer, var) for var in (nest.lane, nest.row)]
        product = Reduce("sum", [feature], read(*sides[0], feature) * read(*sides[1], feature))
        norms, points = [read(*side) for side in sides], [read(*side, feature) for side in sides]
        return Expansion(product, norms[0], norms[1], points[0], points[1], read(feature))

    def _operands(self, clouds: Clouds, tensors: Sequence[Tensor]) -> list[Tensor]:
        frame, share = clouds.survey(tensors, dict.fromkeys(self._nest.outer, range(1)), MAX_CANCELLATION)
        if not costs.expanding_pays(clouds.width, share):
            raise Refusal(f"{share:.0%} of its pairs are close")
        shape = (*(var.size for var in self._nest.outer), -1, clouds.width)
        x, y = (side(tensors, {}).contiguous().view(shape) for side in clouds.sides)
        (a, a_norms), (b, b_norms) = frame.place(x), frame.place(y)
        return [a.mul_(-2), b, a_norms, b_norms, x, y, frame.scale.contiguous()]

    def _attempt(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = self._in_memory(tensors)
        operands = [operand for clouds in self._clouds for operand in self._operands(clouds, inputs)]
        results = self._kernel.run([*inputs, *operands])
        require_finite(self.nest.outputs, results)
        return results


def _with_one_weight(output: Array, nest: Nest) -> Array:
    """The output as Σ weight · columns, if that takes less work for each column."""
    total, terms = output.body, as_weighted_sums(output, nest)
    if len(terms) != 1 or running_peak(total) is not None:
        return output
    weight, scale, of_lane, of_row, difference, power = terms[0]
    limits = torch.finfo(total.dtype)
    if weight is None or not (isinstance(scale, Const) and limits.eps < abs(scale.value) < 1 / limits.eps):
        return output
    differences = [difference.of_lane - difference.of_row] * power if difference else []
    columns = [part for part in (of_lane, of_row, *differences) if part is not None]
    term = reduce(mul, columns, weight if scale.value == 1 else weight * scale.value)
    lean = Array(output.binds, total.with_args([term]))
    return lean if costs.in_a_kernel([lean], nest) < costs.in_a_kernel([output], nest) else output


def _worth_expanding(nest: Nest) -> dict[Expr, PairSum]:
    decisive = decisive_values(nest.outputs)
    return {
        node: each
        for node, each in pair_sums(nest).items()
        if each.term.power and node not in decisive and not any(var in each.term.scale.free for var in nest.outer)
        if costs.expanding_pays(volume(each.features), 0, costs.in_a_kernel([node], nest))
        if min(nest.lane.size, nest.row.size) >= costs.MIN_EXPANDED_SIDE and not shifts_of(nest, {node})
    }

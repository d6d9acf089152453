"""Ordering a chain of products by cost: (A B) v becomes A (B v)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import mul

from lazyein.formula.expr import Expr, Reduce, Var, free_in, points, volume
from lazyein.formula.reductions import total
from lazyein.formula.walk import body_at, operands_of
from lazyein.shapes.sizes import example

# Reordering changes rounding, so it must save at least this factor of the work.
MIN_GAIN = 2
# Longer chains are ordered in pieces, which bounds the search, and the size of a chain of repeated squarings.
MAX_FACTORS = 12


def reorder_chain(node: Reduce) -> Expr:
    """Nested sums of products, in the cheapest order."""
    if not any(factor.label == "sum" for factor in operands_of(node.body, "mul")):
        return node
    factors: list[Expr] = []
    summed: list[Var] = []
    work = 0
    pending: list[Expr] = [node]
    while pending:
        factor = pending.pop()
        if isinstance(factor, Reduce) and factor.kind == "sum" and len(factors) + len(pending) < MAX_FACTORS:
            work += points((*factor.free, factor.var))
            summed.append(Var("chain", len(summed), factor.var.size))
            pending.extend(reversed(operands_of(body_at(factor, summed[-1]), "mul")))
        else:
            factors.append(factor)
    if len(summed) < 2 or not 1 < len(factors) <= 2 * MAX_FACTORS or not volume(summed) or not volume(node.free):
        return node
    result, new_work = _contract(factors, summed, node.free)
    return result if new_work * MIN_GAIN <= work else node


def _contract(factors: list[Expr], summed: Sequence[Var], kept: Sequence[Var]) -> tuple[Expr, int]:
    import opt_einsum  # here, since most programs have no chain

    work = 0
    left = list(summed)

    def join(group: Sequence[Expr], rest: Sequence[Expr]) -> Expr:
        """The group's product, summed over the variables that nothing else uses."""
        nonlocal work
        product, elsewhere = reduce(mul, group), free_in(rest)
        finished = [var for var in left if var in product.free and var not in elsewhere]
        work += points(product.free) if finished or len(group) > 1 else 0
        left[:] = [var for var in left if var not in finished]
        return total(finished, product)

    for place, factor in enumerate(factors):
        factors[place] = join([factor], factors[:place] + factors[place + 1 :])
    letters = {var: opt_einsum.get_symbol(place) for place, var in enumerate(free_in(factors))}
    inputs = ",".join("".join(letters[var] for var in factor.free) for factor in factors)
    equation = f"{inputs}->{''.join(letters[var] for var in kept)}"
    shapes = [tuple(example(var.size) for var in factor.free) for factor in factors]
    for places in opt_einsum.contract_path(equation, *shapes, shapes=True)[0]:
        group = [factors[place] for place in sorted(places)]
        factors = [factor for place, factor in enumerate(factors) if place not in places]
        factors.append(join(group, factors))
    # A variable that no factor has is still a loop. Uncounted, it would make every new order seem a gain.
    return total(left, factors[0]), work + (points((*kept, *left)) if left else 0)

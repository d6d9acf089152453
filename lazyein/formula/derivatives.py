"""Derivatives of formulas, as formulas.

Every node is an array over its free variables, so the chain rule reads as it does for tensors: going backwards, a
variable that a child lacks is summed over. Complex values follow torch's convention.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from lazyein.formula.checks import guards_hold, in_range
from lazyein.formula.discarding import Masked, added, condition_on, is_zero, may_spoil, zero_stays_zero
from lazyein.formula.expr import (
    INDEX_TYPE,
    Apply,
    Array,
    Call,
    Const,
    Expr,
    Output,
    Pick,
    Program,
    Read,
    Reduce,
    Scatter,
    Source,
    Var,
    apply,
    is_inexact,
    where,
    working_type,
)
from lazyein.formula.opaque import Derivative, inexact_results
from lazyein.formula.ops import OPS, RADII
from lazyein.formula.reductions import REDUCTIONS, total
from lazyein.formula.walk import postorder, seal, substitute

# What a step function such as `round` passes back is 0, and these leave it so.
_KEEPING_ZERO = frozenset({"add", "sub", "neg", "mul", "div"})


def varying(roots: Sequence[Expr], slots: Collection[int]) -> dict[Expr, None]:
    """The nodes that have a derivative by the sources in these slots, children first."""
    found: dict[Expr, None] = {}
    for node in postorder(roots):
        if isinstance(node, Read):
            moves = node.source.slot in slots
        else:
            moves = any(node.args[place] in found for place in _differentiable_places(node))
        if moves and (is_inexact(node.dtype) or isinstance(node, Call)):
            found[node] = None
    return found


def _differentiable_places(node: Expr) -> Sequence[int]:
    if isinstance(node, Apply):
        return [place for place, rule in enumerate(OPS[node.op].partials) if rule is not None]
    if isinstance(node, Reduce) and REDUCTIONS[node.kind].partial is None:
        return []
    return range(len(node.args))


def _through(node: Expr, place: int, g: Masked) -> Masked:
    """g times the derivative of an op or a reduction by one child."""
    condition = condition_on(node, place)
    if is_zero(g.value) and node.label in _KEEPING_ZERO and not may_spoil(node):
        return g
    g = g.with_value(_times_partial(node, place, g.value)) if condition is None else g.under(condition)
    return g.without_nan() if may_spoil(node) else g


def _times_partial(node: Expr, place: int, g: Expr) -> Expr:
    if isinstance(node, Reduce):
        rule = REDUCTIONS[node.kind].partial
        assert rule is not None
        return rule(g, node)
    assert isinstance(node, Apply)
    by_operand = OPS[node.op].partials[place]
    assert by_operand is not None
    return by_operand(g, node, *node.args)


def _conj(g: Masked) -> Masked:
    match g.value:
        case Apply("conj", [inner]):
            return g.with_value(inner)
    return g.with_value(apply("conj", g.value)) if g.value.dtype.is_complex else g


def _working(g: Masked, like: Expr) -> Masked:
    return g.with_value(g.value.to(working_type(like.dtype)))


def pullback(
    program: Program, cotangents: Sequence[Source | None], slots: Collection[int], is_discardable: bool = False
) -> list[tuple[int, Output]]:
    """Terms of the gradient by the sources in these slots, as (slot, array). A slot's terms add up.

    If the program `is_discardable`, a cotangent of 0 may mean that a later `where` has discarded that entry.
    """
    moving = varying(program, slots)
    incoming: dict[Expr, list[Masked]] = {}
    picked: dict[Expr, list[tuple[Pick, Masked]]] = {}
    terms: list[tuple[int, Output]] = []

    def send(child: Expr, g: Masked, variables: Sequence[Var]) -> None:
        if child in moving:
            lacking, g = [var for var in variables if var not in child.free], _working(g, child)
            is_finished = isinstance(child, Read)
            incoming.setdefault(child, []).append(
                Masked(total(lacking, g.formula)) if is_finished else g.summed(lacking)
            )

    for output, cotangent in zip(program, cotangents, strict=True):
        if cotangent is not None:
            indices = output.targets if isinstance(output, Scatter) else output.binds
            g = _working(Masked(Read(cotangent, indices)), output)
            send(output.body, g.under(zero_stays_zero(g.value)) if is_discardable else g, output.binds)
    for node in reversed(moving):
        if node in picked:
            for array, g in _through_call(node, picked[node], moving):
                send(array.body, g, (*node.free, *array.binds))
        if node not in incoming:
            continue
        g = added(incoming[node])
        if isinstance(node, Read):
            terms.append((node.source.slot, _gradient_of(node, g.formula)))
        elif isinstance(node, Pick):
            picked.setdefault(node.whole, []).append((node, g))
        else:
            for place in _differentiable_places(node):
                if node.args[place] in moving:
                    value = _conj(g) if node.label == "conj" else _conj(_through(node, place, _conj(g)))
                    send(node.args[place], value, (*node.free, *node.binds))
    return terms


def _gradient_of(read: Read, g: Expr) -> Output:
    shape = read.source.shape
    axes = [
        Var("unit", place, 1) if size == 1 and isinstance(index, Const) else index
        for place, (index, size) in enumerate(zip(read.args, shape, strict=True))
    ]
    plain = [axis for axis, size in zip(axes, shape, strict=True) if isinstance(axis, Var) and axis.size == size]
    if len(set(plain)) == len(shape):
        return Array(plain, g)
    return Scatter(read.free, where(in_range(read.args), g, 0), read.args, shape)


def _through_call(call: Expr, picks: list[tuple[Pick, Masked]], moving: Collection[Expr]) -> list[tuple[Array, Masked]]:
    """For each operand of a call, the gradient by its entries."""
    assert isinstance(call, Call)
    cotangents = [_result_cotangent(result, picks) for result in inexact_results(call.function)]
    operands = {place: arg for place, arg in enumerate(call.args) if isinstance(arg, Array) and arg in moving}
    results = tuple(Source(slot, array.shape, array.dtype) for slot, array in enumerate(operands.values()))
    function = Derivative(f"{call.function.name}_backward", results, call.function, tuple(operands), forward=False)
    backward = Call(function, (*call.args, *cotangents))
    # The function is differentiated whole, so it is discarded where all its results are.
    uses = added([g.with_value(g.value.ne(0).to(INDEX_TYPE)).summed(_own_variables(pick)) for pick, g in picks])
    pairs = zip(operands.values(), results, strict=True)
    return [(array, uses.with_value(Pick(backward, result, array.binds)).without_nan()) for array, result in pairs]


def _own_variables(pick: Pick) -> list[Var]:
    return [var for var in pick.free if var not in pick.whole.free]


def _result_cotangent(result: Source, picks: list[tuple[Pick, Masked]]) -> Array:
    """The gradient by each entry of one result, gathered from the places that pick from it."""
    axes = [Var("result", place, size) for place, size in enumerate(result.shape)]
    body: Expr = Const(0, working_type(result.dtype))
    for pick, masked in picks:
        if pick.result == result:
            body = body + added_at(axes, pick.indices, _own_variables(pick), masked.formula)
    return seal(Array(axes, body.to(result.dtype)))


def added_at(axes: Sequence[Var], targets: Sequence[Expr], variables: Sequence[Var], value: Expr) -> Expr:
    """The entry at `axes` of an array of zeros, to which the value is added at `targets` over all the variables."""
    renamed: dict[Var, Expr] = {}
    for index, axis in zip(targets, axes, strict=True):
        if isinstance(index, Var) and index in variables and index not in renamed and index.size == axis.size:
            renamed[index] = axis
        else:
            value = where(guards_hold(index), where(index.eq(axis), value, 0), 0)
    return total([var for var in variables if var not in renamed], substitute(value, renamed))


def pushforward(program: Program, tangents: Mapping[int, Source]) -> tuple[Any, ...]:
    """The program's derivative along the tangents, which are given by the slot of the source that each moves."""
    moved = _tangents(program, tangents, lambda read: Read(tangents[read.source.slot], read.args))
    return tuple(
        _whole(moved, out).value if out in moved else out.with_args((Const(0, out.dtype), *out.args[1:]))
        for out in program
    )


def slope(formula: Expr, source: Source) -> Expr:
    """The derivative of a formula by the entry that it reads of the source."""
    return _whole(_tangents([formula], {source.slot}, lambda read: Const(1, read.dtype)), formula).formula


# A node's tangent in parts: its derivative by each distance within it, and under None the rest. The distance's own
# tangent joins last, so that g′(r) / r is one quotient here, as it is in a gradient.
_Tangent = dict[Expr | None, Masked]


def _tangents(roots: Sequence[Expr], slots: Collection[int], seed: Callable[[Read], Expr]) -> dict[Expr, _Tangent]:
    moved: dict[Expr, _Tangent] = {}
    for node in varying(roots, slots):
        if isinstance(node, Read):
            moved[node] = {None: _working(Masked(seed(node)), node)}
        elif node.label in RADII:
            moved[node.args[0]] = {None: _whole(moved, node.args[0])}
            moved[node] = {node: Masked(Const(1, node.dtype))}
        elif isinstance(node, Apply) and not node.dtype.is_complex:
            terms: dict[Expr | None, list[Masked]] = {}
            for place in _differentiable_places(node):
                for radius, part in moved.get(node.args[place], {}).items():
                    terms.setdefault(radius, []).append(_through(node, place, part))
            moved[node] = {radius: _working(added(parts), node) for radius, parts in terms.items()}
        else:
            places = [place for place in _differentiable_places(node) if node.args[place] in moved]
            moved[node] = {None: _tangent_of(node, {place: _whole(moved, node.args[place]) for place in places})}
    return moved


def _whole(moved: Mapping[Expr, _Tangent], node: Expr) -> Masked:
    terms = []
    for radius, part in moved[node].items():
        if radius is not None:
            inner, factor = moved[radius.args[0]][None], _through(radius, 0, _working(part, radius))
            part = _working(factor.with_value(factor.value * inner.value).under(*inner.conditions).without_nan(), node)
        terms.append(part)
    return added(terms)


def _tangent_of(node: Expr, moved: Mapping[int, Masked]) -> Masked:
    """From the tangents of the node's children, by their places."""
    if isinstance(node, Array | Scatter):
        return Masked(node.with_args((moved[0].formula.to(node.dtype), *node.args[1:])))
    if isinstance(node, Call):
        results = tuple(r._replace(slot=slot) for slot, r in enumerate(inexact_results(node.function)))
        function = Derivative(f"{node.function.name}_forward", results, node.function, tuple(moved), forward=True)
        return Masked(Call(function, (*node.args, *(tangent.value for tangent in moved.values()))))
    if isinstance(node, Pick):
        forward = moved[0].value
        assert isinstance(node.whole, Call) and isinstance(forward, Call)
        result = forward.function.results[inexact_results(node.whole.function).index(node.result)]
        return _working(Masked(Pick(forward, result, node.indices)), node)
    term = added([_through(node, place, tangent) for place, tangent in moved.items()])
    return _working(_conj(term) if node.label == "conj" else term.summed(node.binds), node)

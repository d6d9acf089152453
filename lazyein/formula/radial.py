"""Derivatives of a function of a distance r, at and near r = 0.

The chain rule gives g′(r) / r times a difference of points. Where g is smooth, g′(r) is a sum whose terms cancel as r
falls, so the quotient is rounding error near 0, and 0 / 0 at 0. The difference hides that from a first derivative, but
not from a second. So before the quotient is differentiated, it is written without the division wherever r is small:

    g′(r) / r = the mean of g″ over [0, r],  if g′(0) = 0.

The formula itself tests that identity, so a kink keeps the plain quotient, and its derivative of 0. That form is
slower, and often needless: where the terms visibly cancel, the quotient is taken once and for all.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache, reduce
from itertools import product
from operator import add, and_

import torch

from lazyein.formula.derivatives import varying
from lazyein.formula.discarding import is_zero, may_spoil
from lazyein.formula.expr import TRUE, Apply, Const, Expr, Program, Read, Reduce, Var, apply, where
from lazyein.formula.ops import RADII
from lazyein.formula.profiles import ROUNDINGS, Profile, folded, magnitude
from lazyein.formula.walk import postorder, rewrite

# A polynomial with more terms than this is not multiplied out. A Matérn 7/2 has seven.
MAX_TERMS = 24

_POLYNOMIAL_OPS = frozenset({"add", "sub", "mul", "div", "neg", "square", "where"})
_SCALINGS = frozenset({"mul", "div", "neg", "cast"})

# Factors with their powers, and for each such product its coefficient and the magnitudes that were added up to that.
_Polynomial = dict[frozenset[tuple[Expr, int]], tuple[float, float]]


def _cancelled_slope(node: Expr) -> Expr:
    """g′(r) / 2r with no division, if the terms of g′ that have no factor r cancel. A Matérn kernel's do."""
    if (parts := as_slope(node)) is None or parts[1].label != "distance" or not (profile := Profile(*parts)).varies:
        return node
    terms = [
        (dict(factors), coefficient / 2)
        for factors, (coefficient, size) in _multiplied_out(profile).items()
        if not abs(coefficient) <= ROUNDINGS / 2 * profile.eps * size
    ]
    if not terms or any(powers.get(profile.variable, 0) < 1 for powers, _ in terms):
        return node
    by_tests: dict[tuple[Expr, ...], list[tuple[dict[Expr, int], float]]] = {}
    tests = [part for part in postorder([profile.function]) if part.dtype == torch.bool]
    for powers, coefficient in terms:
        powers[profile.variable] -= 1
        by_tests.setdefault(tuple(test for test in tests if powers.pop(test, 0)), []).append((powers, coefficient))
    sums = (where(reduce(and_, held, TRUE), _factored(group, profile), 0) for held, group in by_tests.items())
    quotient = profile.at(profile.radius, reduce(add, sums))
    return where(profile.radius.ne(0) | (abs(quotient) < math.inf), quotient, 0)  # at 0, it multiplies a zero


def _multiplied_out(profile: Profile) -> _Polynomial:
    """The function as a sum of products. A product of two sums stays one factor, since (1 − r)⁴ would lose digits.

    The test of a `where` that otherwise gives 0 is a factor too.
    """
    found: dict[Expr, _Polynomial] = {}
    for node in postorder([profile.function], lambda node: node.label in _POLYNOMIAL_OPS):
        terms: _Polynomial | None = None
        match node:
            case Const(value) if math.isfinite(value):
                terms = {frozenset(): (value, abs(value))}
            case Apply("neg", [a]):
                terms = _times(found[a], {frozenset(): (-1, 1)})
            case Apply("add" | "sub" as op, [a, b]) if node in profile.moving:
                terms = dict(found[a])
                for factors, (value, size) in found[b].items():
                    old, old_size = terms.get(factors, (0, 0))
                    terms[factors] = old + (value if op == "add" else -value), old_size + size
            case Apply("mul" | "square", args) if min(len(found[arg]) for arg in args) == 1:
                terms = _times(found[args[0]], found[args[-1]])
            case Apply("where", [test, a, Const(0)]) if node in profile.moving:
                terms = _times(found[a], {frozenset({(test, 1)}): (1, 1)})
            case Apply("div", [a, b]) if len(found[b]) == 1 and not _has_tests(found[b]):
                ((factors, (value, _)),) = found[b].items()
                inverse = frozenset((factor, -power) for factor, power in factors)
                terms = _times(found[a], {inverse: (1 / value, abs(1 / value))}) if value else None
        is_tame = terms and len(terms) <= MAX_TERMS and all(1e-15 < size < 1e15 for _, size in terms.values())
        found[node] = terms if terms and is_tame else {frozenset({(node, 1)}): (1, 1)}
    return found[profile.function]


def _has_tests(terms: _Polynomial) -> bool:
    return any(factor.dtype == torch.bool for factors in terms for factor, _ in factors)


def _times(first: _Polynomial, second: _Polynomial) -> _Polynomial:
    """One of them has a single term."""
    terms = {}
    for (a, (a_value, a_size)), (b, (b_value, b_size)) in product(first.items(), second.items()):
        powers = Counter(dict(a))
        powers.update(dict(b))
        terms[frozenset(pair for pair in powers.items() if pair[1])] = a_value * b_value, a_size * b_size
    return terms


def _factored(terms: Sequence[tuple[dict[Expr, int], float]], profile: Profile) -> Expr:
    """The sum, with common factors taken out. Functions of r multiply first: one that has decayed to 0 then stays 0."""
    order = {node: place for place, node in enumerate(postorder([profile.function]))}
    factors = sorted({f for powers, _ in terms for f in powers}, key=lambda f: (f not in profile.moving, order[f]))
    common = {f: min((powers.get(f, 0) for powers, _ in terms), key=abs) for f in factors}

    def times(value: Expr, powers: dict[Expr, int]) -> Expr:
        for factor, power in powers.items():
            for _ in range(abs(power)):
                value = value * factor if power > 0 else value / factor
        return value

    dtype = profile.function.dtype
    rests = (times(Const(c, dtype), {f: powers.get(f, 0) - common[f] for f in factors}) for powers, c in terms)
    return times(reduce(add, rests), common)


def _over_distance(profile: Profile) -> Expr:
    """g′(r) / 2r, the derivative by r²."""
    r = apply("root", profile.radius.args[0])
    plain, mean, start, rounding = profile.at(r), profile.mean_slope(r), profile.at_zero(), profile.rounding(r)
    is_smooth = profile.is_near(r) & (abs(mean * r - plain) <= rounding)
    if not is_zero(start):
        # A kink whose weight is too slight to show still has a derivative by that weight.
        may_hide_a_kink = r.ne(0) & (magnitude(start, set(postorder([start])), least=True) <= rounding)
        mean = mean + where(may_hide_a_kink, (start - apply("detach", start)) / r, 0)
    return where(is_smooth, mean, where(r.eq(0), 0, plain / r)) * 0.5


def _times_sign(profile: Profile, plain: Expr) -> Expr:
    """g′(|x|) sign(x), the same in one dimension. No division spoils it, so only x = 0 needs care."""
    (x,), curvature = profile.radius.args, profile.at_zero(profile.slope())
    is_smooth = (abs(profile.at_zero()) <= profile.rounding(Const(0, x.dtype))) & (abs(curvature) < math.inf)
    return where(x.eq(0) & is_smooth, curvature * x, plain)


def as_slope(node: Expr) -> tuple[Expr, Expr] | None:
    """g′(r) and r, if the node is what the op table writes for the derivative of `distance` or `abs`."""
    match node:
        case Apply(
            "where", [zero, Const(0), Apply("div", [g, Apply("where", [same, Const(1), Apply("add", [r, _])])])]
        ):
            return (g, r) if zero is same and r.label == "distance" else None
        case Apply("mul", [g, Apply("sign", [x])]) if node.dtype.is_floating_point:
            return g, abs(x)
    return None


def _steady_slope(node: Expr) -> Expr:
    if (parts := as_slope(node)) is None or not (profile := Profile(*parts)).varies:
        return node
    return _over_distance(profile) if profile.radius.label == "distance" else _times_sign(profile, node)


def _steady_quotient(node: Expr) -> Expr:
    """A quotient such as sin(r) / r, whose own terms are 0 at r = 0, as the quotient of their mean slopes."""
    if not (node.label == "div" and node.dtype.is_floating_point):
        return node
    for radius in _radii_within(node.args[1], _SCALINGS | {"where"}):
        top, bottom = (Profile(arg, radius) for arg in node.args)
        if top.varies and bottom.varies and _may_be_zero(top.at_zero()) and _may_be_zero(bottom.at_zero()):
            r = radius if radius.label == "abs" else apply("root", radius.args[0])
            ratio = top.mean_slope(radius) / bottom.mean_slope(radius)
            agrees = abs(ratio * node.args[1] - node.args[0]) <= top.rounding(radius)
            return where(radius.ne(0) & top.is_near(radius) & agrees, ratio, top.at(r) / bottom.at(r))
    return node


def _may_be_zero(start: Expr) -> bool:
    """Whether it is 0 in the branches that are not a stand-in, such as the 1 in where(r == 0, 1, r)."""

    def visit(node: Expr) -> Expr:
        return Const(0, node.dtype) if node.label == "where" and any(map(is_zero, node.args[1:])) else folded(node)

    return is_zero(rewrite([start], visit)[0])


def _radii_within(root: Expr, ops: Collection[str]) -> list[Expr]:
    nodes = postorder([root], lambda node: node.label in ops and node.dtype.is_floating_point)
    return [node for node in nodes if node.label in RADII and node.dtype.is_floating_point]


def with_cancelled_slopes(derivatives: Program) -> Program:
    """The results of `pullback` or `pushforward`, without the divisions by a distance that can be done exactly."""
    return rewrite(derivatives, _cancelled_slope)


@lru_cache(maxsize=512)
def has_stored_squares(derivatives: Program) -> bool:
    """Whether some g′(r) / r is itself a result, since the differences that it multiplies belong to another step."""
    radii = (parts[1] for parts in map(as_slope, postorder(derivatives)) if parts and parts[1].label == "distance")
    return any(
        isinstance(node, Read) and set(node.free) >= set(radius.free)
        for radius in radii
        for node in postorder([radius], lambda node: node.label != "square")
    )


@lru_cache(maxsize=512)
def has_slopes(derivatives: Program) -> bool:
    return any(Profile(*parts).varies for parts in map(as_slope, postorder(derivatives)) if parts is not None)


@lru_cache(maxsize=512)
def with_steady_slopes(derivatives: Program) -> Program:
    """The same, in the form whose own derivatives are right at a small distance."""
    return rewrite(derivatives, _steady_slope)


def with_steady_signs(derivatives: Program) -> Program:
    """The steady form of the slopes through `abs` alone, which costs next to nothing."""
    return rewrite(derivatives, lambda node: _steady_slope(node) if node.label == "mul" else node)


def with_steady_distances(formulas: Program, slots: Collection[int]) -> Program:
    """Formulas about to be differentiated by these slots, with the slopes that `le.grad` left in them made steady."""

    def visit(node: Expr) -> Expr:
        parts = as_slope(node) if node.label == "where" else None
        return _steady_slope(node) if parts and parts[1] in varying(parts[1:], slots) else node

    return rewrite(formulas, visit) if slots else formulas


def with_steady_quotients(formulas: Program) -> Program:
    """Formulas that are about to be differentiated, with no quotient that tends to 0 / 0 with a distance."""
    return rewrite(formulas, _steady_quotient)


def has_radial_function(moving: Collection[Expr]) -> bool:
    """Whether a distance among these nodes goes on into a function that is not linear."""
    operands = (arg for node in moving if may_spoil(node) for arg in node.args)
    nodes = postorder(operands, lambda node: not isinstance(node, Reduce))
    return any(node.label in RADII and node in moving for node in nodes)


def split_by_hoisting(roots: Sequence[Expr], loops: Sequence[Var], slots: Collection[int]) -> set[Expr]:
    """What must stay in the loops, so that one step holds the whole of a function of a moving distance."""
    nodes = list(postorder(roots))
    is_inside = {node for node in nodes if all(var in node.free for var in loops) or node in roots}
    distances = [node for node in nodes if node.label == "distance" and node not in is_inside]
    moving, kept = varying(distances, slots), set()
    hoisted = {arg for node in is_inside for arg in node.args} - is_inside
    for distance in filter(moving.__contains__, distances):
        parts = {distance}
        for node in nodes:
            if isinstance(node, Apply) and set(node.free) == set(distance.free) and not parts.isdisjoint(node.args):
                parts.add(node)
        ends = [part for part in parts & hoisted if part.dtype.is_floating_point]
        if len(ends) > 1 or (ends and all(_is_scaling(part, parts) for part in parts - {distance})):
            kept |= parts
    return kept


def _is_scaling(node: Expr, parts: Collection[Expr]) -> bool:
    return node.dtype == torch.bool or (node.label in _SCALINGS and sum(arg in parts for arg in node.args) == 1)

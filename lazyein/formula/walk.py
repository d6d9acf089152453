"""Traversal and substitution. Nothing here recurses on a formula's depth, and shared nodes are visited once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from lazyein.formula.expr import Apply, Binder, Call, Expr, Pick, Read, Reduce, Source, TopK, Var, free_in, points
from lazyein.shapes.sizes import example

E = TypeVar("E", bound=Expr)

# The depth of nested reductions, times the ways in which one tensor is read. A 5 × 5 stencil, a module of a dozen
# layers on a pair of points, and a layer of attention all stay below it.
MAX_INTRICACY = 30


def postorder(roots: Iterable[Expr], enter: Callable[[Any], bool] = lambda node: True) -> Iterator[Expr]:
    """Each node once, children first. The children of a node that `enter` refuses are not visited through it."""
    seen: set[Expr] = set()
    stack: list[Any] = list(roots)[::-1]
    while stack:
        node = stack.pop()
        if node is None:  # which lies between a node and its children
            yield stack.pop()
        elif node not in seen:
            seen.add(node)
            if node.args and enter(node):
                stack += node, None
                stack += node.args[::-1]
            else:
                yield node


def rewrite(
    roots: Sequence[Expr],
    after: Callable[[Any], Expr] = lambda node: node,
    before: Callable[[Any], Expr | None] = lambda node: None,
) -> tuple[Any, ...]:
    """The roots rebuilt from the leaves up, with `after` applied to each rebuilt node.

    Where `before` returns a formula, that replaces the node as it is, children and all.
    """
    done: dict[Expr, Expr] = {}
    stack: list[Any] = list(roots)[::-1]
    while stack:
        node = stack.pop()
        if node is None:  # as in `postorder`
            node = stack.pop()
            args = tuple(map(done.__getitem__, node.args))
            done[node] = after(node if args == node.args else node.with_args(args))
        elif node not in done:
            if (replacement := before(node)) is not None:
                done[node] = replacement
            else:
                stack += node, None
                stack += node.args[::-1]
    return tuple(map(done.__getitem__, roots))


def replace(roots: Sequence[Expr], replacements: Mapping[Any, Expr]) -> tuple[Any, ...]:
    """The roots with whole nodes exchanged, wherever they stand."""
    return rewrite(roots, before=replacements.get)


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """The formula with free variables replaced, all at once and without capture."""
    values = {var: value for var, value in values.items() if var in expr.free and value is not var}
    if not values:
        return expr
    # Names leave out the size, since two symbolic sizes may later be given one value.
    involved = {(var.role, var.number) for var in (*values, *free_in(values.values()))}

    def visit(node: Expr) -> Expr | None:
        if values.keys().isdisjoint(node.free):
            return node
        if isinstance(node, Var):
            return values[node]
        if involved.isdisjoint((var.role, var.number) for var in node.binds):
            return None
        fresh = _fresh(node.binds, (node, *values.values()))
        inner = {**values, **dict(zip(node.binds, fresh, strict=True))}
        return node.make(node.label, tuple(substitute(arg, inner) for arg in node.args), fresh, node.dtype)

    return rewrite([expr], before=visit)[0]


def _fresh(variables: Sequence[Var], avoided: Iterable[Expr]) -> tuple[Var, ...]:
    height = max(expr.height for expr in avoided)
    return tuple(Var("bound", height + 1 + place, var.size) for place, var in enumerate(variables))


def rebind(node: E, variables: Sequence[Var]) -> E:
    """The same binder, with its variables renamed. They must not be free in it."""
    renamed = dict(zip(node.binds, variables, strict=True))
    return node.make(node.label, tuple(substitute(arg, renamed) for arg in node.args), tuple(variables), node.dtype)


def seal(node: E) -> E:
    """The binder with its variables named by depth, so that binders which differ only in names are one node."""
    return rebind(node, _fresh(node.binds, node.args))


def canonical(output: E) -> E:
    """A closed array with its axes named by place, and every inner variable by the depth of binders within its own.

    `seal` gives up that form when substitution or differentiation moves binders into one another.
    """
    depths: dict[Expr, int] = {}
    for node in postorder([output]):
        depths[node] = max((depths[arg] for arg in node.args), default=0) + len(node.binds)
    done: dict[object, Expr] = {}

    def renamed(node: Expr, variables: tuple[Var, ...], names: Mapping[Expr, Var]) -> Any:
        inner: dict[Expr, Var] = dict(names)
        inner.update(zip(node.binds, variables, strict=True))

        def visit(part: Expr) -> Expr | None:
            if not part.binds:
                return inner.get(part)
            key = part, *(inner[var] for var in part.free)
            if key not in done:
                own = tuple(Var("bound", depths[part] - place, var.size) for place, var in enumerate(part.binds))
                done[key] = renamed(part, own, inner)
            return done[key]

        return node.make(node.label, rewrite(node.args, before=visit), variables, node.dtype)

    return renamed(output, tuple(Var("output", place, var.size) for place, var in enumerate(output.binds)), {})


def body_at(node: Binder, *indices: Expr) -> Expr:
    """The body at the given values of the bound variables."""
    return substitute(node.body, dict(zip(node.binds, indices, strict=True)))


def sources(roots: Iterable[Expr]) -> list[Source]:
    """What the formulas read, in order of first appearance."""
    return list(dict.fromkeys(node.source for node in postorder(roots) if isinstance(node, Read)))


def compact(roots: Sequence[Expr]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """The formulas with their slots numbered from 0, and the old slot of each."""
    old = sources(roots)
    new = {source: source._replace(slot=slot) for slot, source in enumerate(old)}
    renumbered = rewrite(roots, lambda node: Read(new[node.source], node.args) if isinstance(node, Read) else node)
    return renumbered, tuple(source.slot for source in old)


def operands_of(expr: Expr, op: str) -> list[Expr]:
    """The leaves of a tree of one associative op, left to right. A subtree that occurs twice is left whole."""
    leaves, stack, seen = [], [expr], set()
    while stack:
        node = stack.pop()
        if isinstance(node, Apply) and node.op == op and node not in seen and node.args[0] is not node.args[1]:
            seen.add(node)
            stack.extend(reversed(node.args))
        else:
            leaves.append(node)
    return leaves


def is_intricate(array: Expr) -> bool:
    """Whether a formula has grown so that writing it into others again and again would make them explode."""
    depths: dict[Expr, int] = {}
    ways: dict[object, set[tuple[Expr, ...]]] = defaultdict(set)
    for node in postorder([array], lambda node: not isinstance(node, Pick)):
        depths[node] = max((depths.get(arg, 0) for arg in node.args), default=0) + isinstance(node, Reduce)
        if node.free and isinstance(node, Read | Pick):
            ways[node.source if isinstance(node, Read) else node.whole].add(tuple(i for i in node.args if i.free))
    return max(depths[array], 1) * max(map(len, ways.values()), default=1) > MAX_INTRICACY


def operations(roots: Iterable[Expr]) -> int:
    """The arithmetic that the formulas take, if each node is computed once for each value of its variables."""
    nodes = (node for node in postorder(roots) if isinstance(node, Apply | Reduce | TopK | Call))
    return sum(
        points((*n.free, *n.binds)) * (example(n.function.operations) if isinstance(n, Call) else 1) for n in nodes
    )


def size_in_bytes(*arrays: Any) -> int:
    """What sources or outputs take together."""
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

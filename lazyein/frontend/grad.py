"""Derivatives inside a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from lazyein._torch import pytree
from lazyein.formula.checks import body_with_checks
from lazyein.formula.expr import Array, Expr, Read, Source
from lazyein.formula.jacobian import jacobian
from lazyein.formula.walk import rewrite
from lazyein.frontend.ein import ein
from lazyein.lazy.base import evaluate
from lazyein.runtime.eager import entry_point
from lazyein.shapes.fakes import is_recorded
from lazyein.tracing.arrays import over, read_all
from lazyein.tracing.rules.views import detach
from lazyein.tracing.trace import Trace, current_trace
from lazyein.tracing.value import Value

Positions = int | tuple[int, ...]


@entry_point
def grad(fn: Callable[..., Any], argnums: Positions = 0) -> Callable[..., Any]:
    """The derivative of `fn` by the argument at that position, with the shape of `torch.func.jacrev`.

    Inside an index function it becomes part of the formula. A tuple of positions gives a tuple of derivatives.
    """
    if not callable(fn):
        raise TypeError(f"le.grad takes a function, not a {type(fn).__name__}. Write le.grad(fn)(x).")
    positions = argnums if isinstance(argnums, tuple) else (argnums,)
    if not positions or not all(isinstance(position, int) for position in positions):
        raise RuntimeError(f"argnums must be an int or a non-empty tuple of ints, not {argnums!r}.")

    @entry_point
    def derivative(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise RuntimeError(f"le.grad got argnums={argnums}, but only {len(args)} positional arguments.")
        places = [position % len(args) for position in positions]
        if len(set(places)) < len(places):
            raise RuntimeError(f"argnums must name each argument once, but is {argnums}.")
        function = partial(fn, **kwargs)
        if (trace := current_trace()) is not None:
            return _traced(trace, function, args, places, isinstance(argnums, tuple))
        if is_recorded():  # where an evaluation is one step, which torch.func cannot look into
            return _as_formula(partial(derivative, **kwargs), torch.func.jacrev(function, argnums), (), *args)
        return torch.func.jacrev(partial(_as_formula, function, function, places), argnums)(*args)

    return derivative


def _as_formula(fn: Callable[..., Any], fallback: Callable[..., Any], places: Sequence[int], *args: Any) -> Any:
    """`fn(*args)` as a formula of the arguments at those places, so that its derivatives are right at distance 0."""
    trees: list[Any] = []

    def traced(tensor: Tensor) -> Any:
        trace = cast(Trace, current_trace())
        return Value(trace.read(tensor), trace, is_aliased=True)

    def part(number: int) -> Any:
        given = (pytree.tree_map_only(Tensor, traced, arg) if n in places else arg for n, arg in enumerate(args))
        leaves, tree = pytree.tree_flatten(fn(*given))
        trees.append(tree)
        return leaves[number].clone()  # which a number cannot do, so that torch refuses it

    try:
        parts = [ein(partial(part, 0))]
    except Exception:  # if the fault is the function's own, the fallback meets it too
        return fallback(*args)
    parts += [ein(partial(part, number)) for number in range(1, trees[0].num_leaves)]
    return pytree.tree_unflatten(evaluate(*parts), trees[0])


def _traced(trace: Trace, fn: Callable[..., Any], args: Sequence[Any], places: Sequence[int], is_tuple: bool) -> Any:
    """`fn` runs on stand-ins, so that two arguments of one value are told apart. The values go back in afterwards."""
    leaves, tree = pytree.tree_flatten(tuple(args[place] for place in places) if is_tuple else args[places[0]])
    values = [_real_array(trace, leaf, "arguments") for leaf in leaves]
    with trace.standing_in(values) as sources, torch.enable_grad():
        stand_ins = pytree.tree_unflatten([Value(read_all(source), trace, is_aliased=True) for source in sources], tree)
        given = dict(zip(places, stand_ins if is_tuple else [stand_ins], strict=True))
        results = fn(*(given.get(place, arg) for place, arg in enumerate(args)))

    def by(result: Array, source: Source) -> Value:
        array = _with_values(jacobian(result, source), tuple(zip(sources, values, strict=True)))
        return Value(array if torch.is_grad_enabled() else detach(None, array), trace)

    def by_each(result: Any) -> Any:
        array = _real_array(trace, result, "results")
        return pytree.tree_unflatten([by(array, source) for source in sources], tree)

    return pytree.tree_map(by_each, results)


def _real_array(trace: Trace, value: Any, role: str) -> Array:
    array = value.array_in(trace) if isinstance(value, Value) else trace.lift(value)
    if not isinstance(array, Array):
        raise RuntimeError(f"le.grad needs {role} that are tensors, not a {type(value).__name__}.")
    if not array.dtype.is_floating_point:
        raise RuntimeError(f"le.grad needs {role} of a real floating-point dtype, not {array.dtype}.")
    return array


@lru_cache(maxsize=512)
def _with_values(array: Array, values: tuple[tuple[Source, Array], ...]) -> Array:
    known = dict(values)

    def visit(node: Expr) -> Expr:
        value = known.get(node.source) if isinstance(node, Read) else None
        return node if value is None else body_with_checks(value, node.args)

    return rewrite([over(array.binds, array.body)], visit)[0]

"""Loops over more features or columns than `INNER_LIMIT`, which only a CPU kernel with room for them keeps inside."""

from __future__ import annotations

from lazyein.backends.nest import INNER_LIMIT, Nest, Refusal
from lazyein.backends.wide.crossing import renamed
from lazyein.formula.expr import Reduce, Var, volume
from lazyein.formula.walk import postorder

# The most features or columns that a CPU kernel is compiled for. Its buffers then take some 10 MB for each thread.
WIDE_LIMIT = 2**16


def wide_loops(nest: Nest) -> set[Var]:
    """Those that are worth compiling in: the channels, and the loops that a pair runs over its features."""
    sums = (node for node in postorder(nest.outputs) if isinstance(node, Reduce))
    features = (node.var for node in sums if nest.lane in node.free and nest.row in node.free)
    return {var for var in (*features, *_wide_channels(nest)) if INNER_LIMIT < var.size <= WIDE_LIMIT}


def _wide_channels(nest: Nest) -> list[Var]:
    """Of each output with too many channels, the longest."""
    channels = ([var for var in output.binds if var.role == "channel"] for output in nest.outputs)
    wide = (max(each, key=lambda var: var.size) for each in channels if volume(each) > INNER_LIMIT)
    return list(dict.fromkeys(wide))


def without_wide_channels(nest: Nest) -> Nest:
    """The nest with such a channel as a batch, which repeats a pair's work for each column."""
    if not (wide := _wide_channels(nest)):
        return nest
    if len(wide) > 1:
        raise Refusal(f"its outputs have different numbers of columns, above {INNER_LIMIT}")
    batch = Var("outer", len(nest.outer), wide[0].size)
    outputs = renamed(nest.outputs, {wide[0]: batch})
    return without_wide_channels(Nest(outputs, nest.lane, nest.row, (*nest.outer, batch), nest.pairs))

"""The form in which a formula is pickled: a numbered format, and a flat list of nodes, children first."""

from __future__ import annotations

import copyreg
from typing import Any

from lazyein.formula.expr import Apply, Array, Call, Const, Expr, Pick, Read, Reduce, Source, Var
from lazyein.formula.walk import postorder

# Raise this, and convert the older rows in `load`, when a node or an op changes its name or meaning.
FORMAT = 1

_CLASSES: dict[str, type[Expr]] = {kind.__name__: kind for kind in (Apply, Array, Call, Const, Pick, Read, Reduce, Var)}


def dump(expr: Expr) -> tuple[int, list[Any]]:
    nodes = list(postorder([expr]))
    place = {node: number for number, node in enumerate(nodes)}
    rows = []
    for node in nodes:
        label = node.value if isinstance(node, Const) else node.label
        parts = [place[arg] for arg in node.args], [var.label for var in node.binds]
        rows.append((type(node).__name__, tuple(label) if isinstance(label, Source) else label, *parts, node.dtype))
    return FORMAT, rows


def load(stored: tuple[int, list[Any]]) -> Any:
    version, rows = stored
    if version > FORMAT:
        raise ValueError(f"this formula is stored in format {version}, which needs a newer lazyein.")
    nodes: list[Expr] = []
    for name, label, args, binds, dtype in rows:
        kind = _CLASSES[name]
        if kind is Const:
            nodes.append(Const(label, dtype))
        else:
            parts = tuple(nodes[arg] for arg in args), tuple(Var(*var) for var in binds)
            nodes.append(kind.make(Source(*label) if kind in (Read, Pick) else label, *parts, dtype))
    return nodes[-1]


for _kind in _CLASSES.values():
    copyreg.pickle(_kind, lambda expr: (load, (dump(expr),)))

"""The form in which a tree is pickled: a flat list of nodes, children first, since pickle would recurse on a tree.

A node whose class lists `_fields` is stored as its constructor's arguments. Any other is stored as its attributes.
"""

from __future__ import annotations

from typing import Any

import torch

from lazyein.dag.node import Node, Place, mapped, walk

# Raise this, and convert the older records in `load`, when the meaning of a node's stored arguments changes.
FORMAT = 2

# A node's class, and either its arguments or its attributes.
Record = tuple[type[Node], list[Any] | None, Any]


def dump(root: Node) -> list[Record]:
    nodes = list(walk([root]))
    places = {id(node): Place(number) for number, node in enumerate(nodes)}
    return [mapped(_record_of(node), lambda value: places.get(id(value), value)) for node in nodes]


def _record_of(node: Node) -> Record:
    if "_fields" not in vars(type(node)):  # a subclass has a constructor of its own
        return type(node), None, node.__getstate__()
    groups = (getattr(node, name[1:]) if name[0] == "*" else [getattr(node, name)] for name in node._fields)
    return type(node), [value for group in groups for value in group], None


@torch.enable_grad()  # a copy keeps its gradient in any mode, as a dense one does
def load(version: int, records: list[Record]) -> Node:
    if version > FORMAT:
        raise ValueError(f"this lazy tensor is stored in format {version}, which needs a newer lazyein.")
    nodes: list[Node] = []
    for record in records:
        kind, fields, state = mapped(record, lambda value: nodes[value.number] if isinstance(value, Place) else value)
        nodes.append(kind._from_state(state) if fields is None else kind._from_fields(*fields))
    return nodes[-1]


def _restore(records: list[tuple[type[Node], Any]]) -> Node:
    """Format 1 has every node's attributes. They are built again, unless that would run a user's code too early."""
    root = load(1, [(kind, None, state) for kind, state in records])
    return root if any(node._is_users() for node in walk([root])) else load(FORMAT, dump(root))

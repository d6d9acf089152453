"""A tree of nodes as a flat list without its tensors, for plans that outlive those tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lazyein.dag.node import Node, Place, mapped, walk
from lazyein.formula.opaque import Hole, freeze
from lazyein.formula.resizing import Resizable


@dataclass(frozen=True)
class _Identical:
    """Stands in a key for something that does not hash."""

    address: int


class Blueprint(Resizable):
    """Equal for trees that differ only in their tensors, so that those share a plan."""

    def __init__(self, records: Sequence[tuple[type, dict[str, Any]]]) -> None:
        self._records = records
        self._key = tuple((kind, freeze(list(state.items()), _hashable)) for kind, state in records)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blueprint) and self._key == other._key

    def resized(self, resize: Callable[[Any], Any]) -> Blueprint:
        return Blueprint(resize(self._records))

    def build(self, tensors: Sequence[Tensor]) -> Any:
        nodes: list[Node] = []

        def fill(value: Any) -> Any:
            if isinstance(value, Hole):
                return tensors[value.number]
            return nodes[value.number] if isinstance(value, Place) else value

        for kind, state in self._records:
            nodes.append(object.__new__(kind))
            Node.__setstate__(nodes[-1], mapped(state, fill))
        return nodes[-1]


def take_apart(root: Any) -> tuple[Blueprint, list[Tensor]]:
    """The tree's blueprint, and the dense tensors that `build` needs."""
    stand_ins: dict[int, Any] = {}
    marks: dict[int, Hole | Place] = {}
    tensors: list[Tensor] = []
    records: list[tuple[type, dict[str, Any]]] = []

    def children(node: Any) -> list[Any]:
        stand_ins[id(node)] = node._over_dense_tensors()
        return stand_ins[id(node)]._children()

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in marks:
            marks[id(value)] = Hole(len(tensors))
            tensors.append(value)
        return marks.get(id(value), value)

    for node in walk([root], children):
        stand_in = stand_ins[id(node)]
        marks[id(node)] = Place(len(records))
        records.append((type(stand_in), mapped(stand_in._own_state(), mark)))
    return Blueprint(records), tensors


def _hashable(value: Any) -> Hashable:
    if isinstance(value, Node):  # whose == compares entries
        return _Identical(id(value))
    try:
        hash(value)
    except TypeError:
        return _Identical(id(value))  # the blueprint keeps it alive, so no other object takes its address
    return value

"""A node of a tree of lazy tensors: what it refers to, and whether that has changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar, cast
from weakref import ref

import torch
from torch import Tensor

from lazyein.dag.freshness import Fingerprint, change_since, fingerprint
from lazyein.dag.products import offers_shortcuts
from lazyein.errors import StaleTensorError
from lazyein.shapes.fakes import refuse_jit_trace
from lazyein.tracing.operands import Readable

N = TypeVar("N", bound="Node")
T = TypeVar("T")

# A printed tree is cut after this many lines.
MAX_TREE_LINES = 40
# Rules recurse at most this deep, at up to ten Python frames a level.
MAX_DEPTH = 48
# Rules visit a shared node once for each path to it. Past this many visits, they may average only so many a node.
FREE_VISITS, MAX_VISITS_PER_NODE = 1024, 16


class Node(Readable):
    """Refers to tensors and other nodes, its operands."""

    # The attributes that are its constructor's arguments, and all that a pickle holds. A `*` spreads one out.
    _fields: ClassVar[tuple[str, ...]]
    # The node that this one was made from by a rule, and that must be as fresh as its own operands.
    _origin: Node | None = None
    # Whether the rules treat a nest of such nodes as one list, without recursion.
    _is_associative: ClassVar[bool] = False
    # How deep a recursion over the tree goes, and how many calls it makes.
    _depth = _visits = 1
    _has_shortcut_below = False
    # Whether it, or a node below it, has something to do before it is evaluated.
    _needs_preparing = False
    # Whether it was built while gradients were off.
    _is_constant = False
    # Whether it reads no tensor but numbers on the CPU, and so takes the device of what it is combined with.
    _is_portable = False
    # Its device, if no operand decides that.
    _home = torch.device("cpu")
    # Whether it only stands for what it is given, and so keeps that one's gradient in any mode.
    _is_alias: ClassVar[bool] = False
    # What is recomputed, and so is not carried over to a tree of other tensors.
    _transient = frozenset({"_versions", "_origin", "shape", "dtype", "device", "_is_tangled", "_is_constant"})

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse_jit_trace()
        self._operands: tuple[Any, ...] = ()
        self._versions: tuple[tuple[ref[Tensor], Fingerprint], ...] = ()
        self._is_portable = True
        self._adopt(*operands_among((*args, *kwargs.values())))

    def _adopt(self, *operands: Any) -> None:
        """Take further operands, while being constructed."""
        self._operands += operands
        for child in operands:
            if isinstance(child, Tensor):
                self._versions += ((ref(child), fingerprint(child)),)
                self._is_portable = self._is_portable and not child.ndim and child.is_cpu
            elif isinstance(child, Node):
                is_merged = self._is_associative and type(child) is type(self)
                self._depth = max(self._depth, child._depth + (not is_merged))
                self._visits = min(self._visits + child._visits, 2**62)
                self._has_shortcut_below |= offers_shortcuts(child)
                self._needs_preparing |= child._needs_preparing
                self._is_portable &= child._is_portable

    @cached_property
    def _is_tangled(self) -> bool:
        """Whether a recursion would go too deep, or reach shared nodes too often. Formulas do neither."""
        if self._depth > MAX_DEPTH:
            return True
        return self._visits > FREE_VISITS and self._visits > MAX_VISITS_PER_NODE * sum(1 for _ in walk([self]))

    def _watch(self, values: Iterable[Any]) -> None:
        self._versions += tuple([(ref(value), fingerprint(value)) for value in values if isinstance(value, Tensor)])

    def _is_users(self) -> bool:
        """A user's node may read tensors that it does not hold, such as a module's parameters."""
        return not type(self).__module__.startswith("lazyein.")

    def _children(self) -> list[Any]:
        return [operand for operand in self._operands if isinstance(operand, Node)]

    def _tensors(self) -> list[Tensor]:
        """All the tensors of the tree, once each, from left to right."""
        found: dict[int, Tensor] = {}
        pending, seen = [self], set()
        while pending:
            item = pending.pop()
            if isinstance(item, Tensor):
                found.setdefault(id(item), item)
            elif id(item) not in seen:
                seen.add(id(item))
                pending += reversed(item._operands)
        return list(found.values())

    def _relatives(self) -> list[Any]:
        return self._children() + ([] if self._origin is None else [self._origin])

    def _check_fresh(self) -> None:
        """Raise if a tensor has changed since it, or a node that it came from, was built."""
        refuse_jit_trace()
        nodes = [self] if self._visits == 1 and self._origin is None else list(walk([self], Node._relatives))
        for node in nodes:
            node._check_own_tensors()
        if torch.is_grad_enabled() and (constants := [node for node in nodes if node._is_constant]):
            for operand in (operand for node in walk(constants) for operand in node._operands):
                if isinstance(operand, Tensor) and operand.requires_grad:
                    raise _stale(operand.shape, "came to require a gradient", "lazy tensor without gradients")

    def _check_before_rule(self) -> None:
        """A rule may read the tensors below a node. It leaves a large tree whole, which then need not be walked."""
        is_whole = self._visits == 1 or self._visits > FREE_VISITS or self._depth > MAX_DEPTH
        for node in [self] if is_whole else walk([self]):
            node._check_own_tensors()

    def _check_own_tensors(self) -> None:
        for reference, before in self._versions:
            if (tensor := reference()) is not None and (change := change_since(before, tensor)):
                raise _stale(before[1], change, type(self).__name__)

    def _shallow_copy(self) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__)
        return copy

    def _passing_on(self, derived: N) -> N:
        """A node that one of this node's rules returned, made to turn stale and to move when this one does."""
        if derived is self:
            return derived
        derived = derived._shallow_copy()
        derived._origin = self
        derived._is_portable |= self._is_portable
        return derived

    def _map_tensors(self, function: Callable[[Tensor], Tensor], device: torch.device | None = None) -> Self:
        """The same tree over `function` of each tensor that a node holds, alone or in a list, tuple or dict."""
        done: dict[int, Any] = {}

        def convert(value: Any) -> Any:
            if isinstance(value, Tensor) and id(value) not in done:
                done[id(value)] = function(value)
            return device if device is not None and isinstance(value, torch.device) else done.get(id(value), value)

        for node in walk([self]):
            done[id(node)] = copy = object.__new__(type(node))
            Node.__setstate__(copy, mapped(node._own_state(), convert))
            if device is not None:
                copy._home, copy._is_portable = device, False
        return done[id(self)]

    def _own_state(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in self._transient}

    def __getstate__(self) -> dict[str, Any]:
        """The shape and dtype are kept, since the hooks that give them may read objects that are unpickled later."""
        state = {name: value for name, value in self._own_state().items() if name not in _OF_THE_TREE}
        return state | {"shape": self.shape, "dtype": self.dtype, "_is_constant": self._is_constant}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._versions = ()
        self._watch(self._operands)

    @classmethod
    def _from_state(cls, state: Any) -> Self:
        node = object.__new__(cls)
        node.__setstate__(state)
        for name in _OF_THE_TREE:
            vars(node).pop(name, None)
        Node.__init__(node, node._operands)
        return node

    @classmethod
    def _from_fields(cls, *fields: Any, **keywords: Any) -> Node:
        return cls(*fields, **keywords)

    def _label(self) -> str:
        return type(self).__name__

    def _tree(self) -> str:
        lines: list[str] = []
        pending: list[tuple[Any, int]] = [(self, 0)]
        while pending and len(lines) < MAX_TREE_LINES:
            item, depth = pending.pop()
            label = item._label() if isinstance(item, Node) else "tensor"
            lines.append(f"{'  ' * depth}{label} {tuple(item.shape)} {str(item.dtype).removeprefix('torch.')}")
            pending += [(operand, depth + 1) for operand in reversed(getattr(item, "_operands", ()))]
        return "\n".join(lines + ["…"] * bool(pending))


def _stale(shape: torch.Size, change: str, kind: str) -> StaleTensorError:
    return StaleTensorError(
        f"a tensor of shape {tuple(shape)} {change} after a {kind} was built on it. "
        "Build the lazy tensor again; in a model, build it in forward()."
    )


# What `_adopt` works out.
_OF_THE_TREE = ("_depth", "_visits", "_has_shortcut_below", "_needs_preparing", "_is_portable")


class settled(Generic[T]):
    """A `cached_property` without the lock that Python 3.11 takes, which shows in the time of a short call."""

    def __init__(self, find: Callable[[Any], T]) -> None:
        self.func, self.__doc__ = find, find.__doc__

    def __get__(self, node: Any, owner: type | None = None) -> T:
        return cast(T, self) if node is None else vars(node).setdefault(self.func.__name__, self.func(node))


@dataclass(frozen=True)
class Place:
    """Stands for a node, in a flat list of them."""

    number: int


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The function applied to a value, or throughout its lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)([mapped(item, function) for item in value])
    if type(value) is dict:
        return {key: mapped(item, function) for key, item in value.items()}
    return function(value)


def operands_among(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (Tensor, Node)):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from operands_among(value)


def walk(roots: Iterable[N], children: Callable[[N], list[Any]] = Node._children) -> Iterator[N]:
    """Each node once, children first, without recursion."""
    seen: set[int] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            if below := children(node):
                stack += [(node, True), *[(child, False) for child in reversed(below)]]
            else:
                yield node


def common_device(operands: Iterable[Any]) -> torch.device | None:
    """The operands' device. As in torch, a scalar on the CPU goes with any."""
    devices = {x.device: x for x in operands if len(x.shape) or x.device.type != "cpu"}
    if len(devices) > 1:
        listed = " and ".join(f"one of shape {tuple(x.shape)} is on {device}" for device, x in devices.items())
        raise RuntimeError(f"the inputs are on different devices: {listed}. Move them to one with .to().")
    return next(iter(devices), None)

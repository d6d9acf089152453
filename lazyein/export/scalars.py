"""An FX pass that turns symbolic numbers into tensors where an operator's schema wants one.

The dispatcher wraps such a number in a 0-d CPU tensor of the widest dtype of its kind, and marks it so that it yields
in type promotion. A graph cannot make that mark, so the pass makes the same tensor and undoes any promotion it causes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from lazyein._torch import SCHEMA, TO_COPY, pytree, tensor_metadata

aten = torch.ops.aten

# bool comes first, being a subclass of int.
_WIDEST = {(bool, torch.SymBool): torch.bool, (int, torch.SymInt): torch.int64, (float, torch.SymFloat): torch.float64}
_TENSOR_TYPES = {"Tensor", "Optional[Tensor]", "List[Tensor]", "List[Optional[Tensor]]"}
# With their in-place forms, these are the ATen operators for which the dispatcher wraps numbers.
_DIVISIONS = {"aten::div", "aten::divide", "aten::true_divide"}
_ARITHMETIC = _DIVISIONS | {f"aten::{name}" for name in ("add", "sub", "subtract", "mul", "multiply", "floor_divide")}
_COPIES = {"aten::copy", "aten::to", "aten::_to_copy", "aten::_conj"}
_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")
_CPU = torch.device("cpu")


class SymToTensorPass(PassBase):
    """Inserts `aten.scalar_tensor` wherever a symbolic int, float or bool stands for a tensor.

    Values and dtypes stay as they were. The module and those nested in it are changed in place. Its nodes need the
    `meta["val"]` that `torch.export` and `make_fx` record. Literal numbers stay, since runtimes make constants of them.
    """

    def call(self, graph_module: GraphModule) -> PassResult:
        if not isinstance(graph_module, GraphModule):
            raise TypeError(
                f"SymToTensorPass takes a GraphModule, not a {type(graph_module).__name__}. "
                "For an ExportedProgram, pass its .graph_module."
            )
        modified = False
        for module in graph_module.modules():
            if isinstance(module, GraphModule) and _Rewriter(module.graph).run():
                module.recompile()
                modified = True
        return PassResult(graph_module, modified)


class _Slot(NamedTuple):
    """An argument that the schema types as a tensor, or as a list of them."""

    key: int | str
    content: Any
    is_output: bool
    is_aliased: bool  # The operator writes to it, or returns a view of it.


class _Rewriter:
    """Rewrites one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.shared: dict[tuple[Any, ...], Node] = {}

    def run(self) -> bool:
        users = [node for node in self.graph.nodes if any(map(_is_number, _nodes_in(_slots(node))))]
        for user in users:
            with self.graph.inserting_before(user):
                self.rewrite(user)
        return bool(users)

    def rewrite(self, user: Node) -> None:
        name, slots = _name(user), _slots(user)
        contents = map_arg([slot.content for slot in slots if not slot.is_output], _value)
        operands = [operand for operand in pytree.tree_leaves(contents) if operand is not None]
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        common = _common_dtype(user, operands)
        # Only arithmetic and copies take a CPU number beside tensors of any device.
        device = tensors[0].device if tensors and name not in _ARITHMETIC | _COPIES else _CPU

        def promotes(number: Node) -> bool:
            return name not in _COPIES and _common_dtype(user, [*operands, _probe(_widest(number), 0)]) != common

        # Half-precision arithmetic may keep the number in float32, so it cannot be rounded beforehand.
        needs_axis = (
            name in _ARITHMETIC
            and common in (torch.float16, torch.bfloat16)
            and all(tensor.ndim == 0 for tensor in tensors)
            and any(promotes(node) for node in _nodes_in(slots) if _is_number(node))
        )

        def replacement(node: Node, slot: _Slot) -> Node:
            if not _is_number(node):
                return self.add(user, aten.unsqueeze.default, (node, 0), {}, (1,), like=node) if needs_axis else node
            dtype = _widest(node)
            if name in _ARITHMETIC and dtype == torch.int64 and common in (torch.float32, torch.float64):
                dtype = common  # The same rounding, and the runtime meets no mixed dtypes.
            tensor = self.convert(user, slot, aten.scalar_tensor.default, node, dtype, device)
            if promotes(node) and not needs_axis:
                # A cast wraps or overflows as the operator would have, where scalar_tensor would raise.
                return self.convert(user, slot, TO_COPY, tensor, common, device)
            return tensor

        for slot in slots:
            content = map_arg(slot.content, lambda node, slot=slot: replacement(node, slot))  # type: ignore[misc]
            if isinstance(slot.key, int):
                user.update_arg(slot.key, content)
            else:
                user.update_kwarg(slot.key, content)
        if needs_axis:
            # The original node becomes the last step, because a program's signature knows its outputs by name.
            result = self.add(user, user.target, user.args, user.kwargs, (1,), like=user)
            user.target, user.args, user.kwargs = aten.squeeze.dims, (result, [0]), {}

    def convert(self, user: Node, slot: _Slot, op: Any, source: Node, dtype: torch.dtype, device: torch.device) -> Node:
        """`source` as a 0-d tensor, shared with other uses unless this one could change it."""
        key, options = (source, dtype, device), {"dtype": dtype, "device": device}
        if key in self.shared and not slot.is_aliased:
            return self.shared[key]
        node = self.add(user, op, (source,), options, (), like=user, **options)
        if not slot.is_aliased:
            self.shared[key] = node
        return node

    def add(self, user: Node, op: Any, args: Any, kwargs: Any, shape: Sequence[int], like: Node, **facts: Any) -> Node:
        """A new node before `user`. Its example is made, not computed, so that no size gains a guard."""
        node = self.graph.call_function(op, args, kwargs)
        node.meta.update({key: user.meta[key] for key in _PROVENANCE if key in user.meta})
        examples = pytree.tree_leaves([other.meta.get("val") for other in (like, *like.all_input_nodes)])
        example = next((leaf for leaf in examples if isinstance(leaf, Tensor)), torch.empty(()))
        node.meta["val"] = example.new_empty(shape, **facts)
        node.meta["tensor_meta"] = tensor_metadata(node.meta["val"])
        return node


def _schema(node: Node) -> Any:
    return getattr(node.target, SCHEMA, None) if node.op == "call_function" else None


def _name(node: Node) -> str:
    return _schema(node).name.removesuffix("_")


def _slots(node: Node) -> list[_Slot]:
    given: dict[Any, Any] = {**dict(enumerate(node.args)), **node.kwargs}
    return [
        _Slot(key, given[key], argument.is_out, argument.alias_info is not None)
        for position, argument in enumerate(_schema(node).arguments if _schema(node) else ())
        for key in (position, argument.name)
        if key in given and str(argument.type) in _TENSOR_TYPES
    ]


def _nodes_in(slots: Sequence[_Slot]) -> list[Node]:
    return [leaf for slot in slots for leaf in pytree.tree_leaves(slot.content) if isinstance(leaf, Node)]


def _value(operand: Any) -> Any:
    if not isinstance(operand, Node):
        return operand
    if "val" not in operand.meta:
        raise ValueError(
            f"SymToTensorPass cannot tell the dtype of node {operand.name}, which has no meta['val']. "
            "Trace with torch.export or make_fx, or run FakeTensorProp first."
        )
    return operand.meta["val"]


def _is_number(node: Node) -> bool:
    if "val" not in node.meta and _schema(node):
        return [str(result.type) for result in _schema(node).returns] in (["int"], ["float"], ["bool"], ["number"])
    return isinstance(node.meta.get("val"), tuple(_WIDEST))


def _widest(number: Any) -> torch.dtype:
    value = _value(number)
    return next((dtype for kinds, dtype in _WIDEST.items() if isinstance(value, kinds)), torch.complex128)


def _probe(dtype: torch.dtype, ndim: int) -> Tensor:
    return torch.empty((1,) * ndim, dtype=dtype, device="meta")


def _zero(dtype: torch.dtype) -> Any:
    """A Python number of that dtype's kind."""
    return 0j if dtype.is_complex else 0.0 if dtype.is_floating_point else False if dtype == torch.bool else 0


def _common_dtype(user: Node, operands: Sequence[Any]) -> torch.dtype:
    """The dtype that `user` computes in. Numbers yield to 0-d tensors, and those to tensors with axes."""
    numbers = [_zero(_widest(value)) for value in operands if not isinstance(value, Tensor)]
    dtype = reduce(torch.promote_types, [torch.result_type(number, number) for number in numbers], torch.bool)
    for ndim in (0, 1):
        dtypes = [value.dtype for value in operands if isinstance(value, Tensor) and min(value.ndim, 1) == ndim]
        if dtypes:
            probe = _probe(reduce(torch.promote_types, dtypes), ndim)
            dtype = torch.result_type(probe, _probe(dtype, 0) if ndim else _zero(dtype))
    is_true_division = _name(user) in _DIVISIONS and user.kwargs.get("rounding_mode") is None
    return torch.result_type(_probe(dtype, 1), 1.0) if is_true_division else dtype

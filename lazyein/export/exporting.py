"""A function that uses lazyein, as a standard graph that runs without it."""

from __future__ import annotations

import operator
import traceback
import warnings
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from lazyein._torch import pytree
from lazyein.errors import LazyEinError, TraceError
from lazyein.export.scalars import SymToTensorPass
from lazyein.lazy.base import LazyTensor
from lazyein.shapes.sizes import example


def export(fn: Callable[..., Any], args: Sequence[Any], dynamic_shapes: Any = None) -> ExportedProgram:
    """`fn` as a graph of ATen operators. Structured products keep their algorithms, and formulas become dense.

    Args:
        fn: A function or a module, from tensors to tensors.
        args: Example arguments.
        dynamic_shapes: The sizes that may vary, as for `torch.export.export`.

    Raises:
        TraceError: A node's work depends on data, or is not done by torch.
    """
    args = (args,) if isinstance(args, Tensor) else tuple(args)
    module = fn if isinstance(fn, torch.nn.Module) else _as_module(fn, len(args))
    try:
        program = torch.export.export(
            module, args, dynamic_shapes=dynamic_shapes, strict=False, prefer_deferred_runtime_asserts_over_guards=True
        )
    except (LazyEinError, IndexError):
        raise
    except Exception as error:
        if (node := _node_at_fault(error)) is None:
            raise
        shape = tuple(map(example, node.shape))
        raise TraceError(
            f"a {type(node).__name__} of shape {shape} cannot be exported here, since its work depends on "
            "data or is not done by torch. Compute that part outside the function, and pass its result in."
        ) from error
    # This decomposes nothing, but spells out vmap and changes of the gradient mode, which are not ATen operators.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's, about its own code
        program = program.run_decompositions({})
    _spell_out_sums(program.graph_module)
    SymToTensorPass()(program.graph_module)
    return program


def _spell_out_sums(module: fx.GraphModule) -> None:
    """Torch records a sum of sizes as `sym_sum`, which it then cannot save."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.sym_sum):
        total, *terms = pytree.tree_leaves(node.args)
        for term in terms:
            left, right = (part.meta["val"] if isinstance(part, fx.Node) else part for part in (total, term))
            with graph.inserting_before(node):
                total = graph.call_function(operator.add, (total, term))
            total.meta = {**node.meta, "val": left + right}
        node.replace_all_uses_with(total)
        graph.erase_node(node)
    module.recompile()


def _as_module(fn: Callable[..., Any], count: int) -> torch.nn.Module:
    def forward(*args: Any) -> Any:
        result = fn(*args)
        if any(isinstance(leaf, LazyTensor) for leaf in pytree.tree_leaves(result)):
            raise TraceError("an exported function must return tensors, not lazy ones. Call .evaluate().")
        return result

    # `dynamic_shapes` has an entry for each argument, by place or by name.
    names = [p.name for p in signature(fn).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    names += [f"arg{place}" for place in range(len(names), count)]
    vars(forward)["__signature__"] = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    return type("Function", (torch.nn.Module,), {"forward": staticmethod(forward)})()


def _node_at_fault(error: Exception) -> LazyTensor | None:
    """The innermost node whose method, or whose solver, was running."""
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    found = (names.get(name) for names in reversed(frames) for name in ("self", "A"))
    return next((value for value in found if isinstance(value, LazyTensor)), None)

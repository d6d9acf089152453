# mypy: disable-error-code="empty-body"
"""The base class of lazy tensors: the hooks that a node defines, its facts, and its evaluation."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, reduce
from types import FunctionType
from typing import Any, ClassVar, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from lazyein._options import current_options, format_bytes, options
from lazyein.dag import pickling
from lazyein.dag.columns import entry_by_products
from lazyein.dag.constants import constant, following_gradient_mode
from lazyein.dag.deferral import deferrable, refuse_to_record
from lazyein.dag.devices import on_one_device
from lazyein.dag.dispatch import delegated
from lazyein.dag.keys import Key
from lazyein.dag.linking import link
from lazyein.dag.members import Members
from lazyein.dag.node import MAX_DEPTH, Node, common_device, settled, walk
from lazyein.dag.products import Route
from lazyein.formula.derivatives import varying
from lazyein.formula.expr import Array, is_inexact
from lazyein.runtime.backward_plan import with_backward
from lazyein.runtime.destinations import fill
from lazyein.runtime.eager import entry_point, entry_points
from lazyein.runtime.execution import plan_for, run
from lazyein.runtime.plan import Plan
from lazyein.runtime.saving import save
from lazyein.runtime.streaming import Stream
from lazyein.shapes.sizes import shape_of
from lazyein.tracing.entries import trace_entry

Out = TypeVar("Out")


@entry_points
class LazyTensor(Node, Members["LazyTensor"]):
    """An immutable tensor that is computed only when asked for.

    A subclass passes its tensors to `super().__init__`, and defines `_size` and either `_get_indices` or `_matmul`.
    The other hooks have correct defaults, and are overridden for speed.
    """

    # Whether it is a tensor that exists already.
    _is_stored: ClassVar[bool] = False
    # Whether it defines `_assembled`.
    _assembles: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(constructor := vars(cls).get("__init__"), FunctionType):
            cls.__init__ = entry_point(following_gradient_mode(entry_point(constructor)))  # type: ignore[method-assign]
        if "_get_indices" in vars(cls):
            _, *parameters = inspect.signature(cls._get_indices).parameters.values()
            if len(parameters) == 3 and parameters[2].kind is inspect.Parameter.VAR_POSITIONAL:
                raise TypeError(
                    f"{cls.__name__}._get_indices takes (row, col, *batch), which is GPyTorch's order. Indices come in "
                    "axis order: write `def _get_indices(self, *indices)` and `*batch, row, col = indices`."
                )

    # Hooks

    def _size(self) -> Sequence[int]:
        raise NotImplementedError(f"{type(self).__name__} must define _size().")

    def _get_indices(self, *indices: Any) -> Any:
        """One entry, written like an index function."""
        if type(self)._formula is not LazyTensor._formula:
            return self[indices]
        if type(self)._matmul is LazyTensor._matmul:
            raise NotImplementedError(f"{type(self).__name__} must define _get_indices(*indices) or _matmul(rhs).")
        return entry_by_products(self, indices)

    @delegated
    def _getitem(self, *keys: Key) -> LazyTensor:
        """One checked, non-negative slice or 1-D index tensor per axis, each selecting along its own axis."""

    def _matmul(self, rhs: Tensor) -> Tensor:
        """`self @ rhs`, where `rhs` has at least two axes."""
        return self._by_formula(rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        """`self.mT @ rhs`, where `rhs` has at least two axes."""
        return self._by_formula(rhs, transposed=True)

    @delegated
    def _transpose_nonbatch(self) -> LazyTensor: ...
    @delegated
    def _expand_batch(self, batch_shape: Sequence[int]) -> LazyTensor: ...

    def _permute_batch(self, *dims: int) -> LazyTensor:
        return self._derived(Tensor.permute, (*dims, len(dims), len(dims) + 1))

    @delegated
    def _squeeze_batch(self, dim: int) -> LazyTensor:
        """Without the batch axis `dim`, whose size is 1."""

    def _diagonal(self) -> LazyTensor:
        """The main diagonal of each matrix."""
        return self._derived(Tensor.diagonal, 0, -2, -1)

    def _cast(self, dtype: torch.dtype) -> LazyTensor | None:
        """The same structure with its entries converted, if there is one."""
        return None

    def _assembled(self) -> Tensor:
        """All the entries as a new tensor, faster than by the entry formula."""
        raise NotImplementedError

    def _over_dense_tensors(self) -> LazyTensor:
        """The same matrix as a node that holds no sparse tensor."""
        return self

    @cached_property
    def _route(self) -> Route | None:
        """What `_matmul` takes, if it is not the entry formula. A user's own is taken to be about linear."""
        if type(self)._matmul is LazyTensor._matmul or self.ndim < 2:
            return None
        return Route(sum(self.matrix_shape), 0, is_hidden=True)

    def _route_for(self, transposed: bool = False) -> Route | None:
        """The route that a product with the node, or with its transpose, takes. None stands for the entry formula."""
        return None if transposed and type(self)._t_matmul is LazyTensor._t_matmul else self._route

    @delegated
    def _by_formula(self, rhs: Tensor, transposed: bool = False) -> Tensor:
        """A product that takes no route of the node's own."""

    @delegated
    def _derived(self, function: Callable[..., Any], *args: Any) -> LazyTensor:
        """`function(self, *args)` as a formula, with no hook called."""

    def _only_multiplies(self) -> bool:
        return type(self)._get_indices is LazyTensor._get_indices and type(self)._formula is LazyTensor._formula

    def _remarks(self) -> list[str]:
        """What `explain` should say about the node's own route."""
        return []

    def _prepare(self) -> None:
        """Whatever must be computed before the tree is linked, in a node that `_needs_preparing`."""

    def _quad_form_derivative(self, left: Tensor, right: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of `(left * (self @ right)).sum()` for each of the node's tensors. Integer ones get None."""
        tensors = self._tensors()
        leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in tensors if is_inexact(tensor.dtype)}
        with torch.enable_grad():
            form = (left * (self._map_tensors(lambda tensor: leaves.get(id(tensor), tensor)) @ right)).sum()
        found = torch.autograd.grad(form, list(leaves.values()), materialize_grads=True) if form.requires_grad else ()
        gradients = dict(zip(leaves, found, strict=False))
        return tuple(gradients.get(id(tensor)) for tensor in tensors)

    def _formula(self) -> tuple[Array, Sequence[Any]]:
        """All the entries as a formula, and the tensor or lazy tensor in each of its slots."""
        array, operands = trace_entry(self._get_indices, self.shape, f"{type(self).__name__}._get_indices")
        return array, [constant(x) for x in operands] if self._is_constant and self._is_users() else operands

    def _dtype(self) -> torch.dtype:
        if not self._only_multiplies():
            return self._formula()[0].dtype
        dtypes = [operand.dtype for operand in self._operands if is_inexact(operand.dtype)]
        return reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()

    def _device(self) -> torch.device:
        return common_device(self._operands) or self._home

    # Facts

    @settled
    def shape(self) -> torch.Size:
        return torch.Size(shape_of(self._fact("shape", self._size)))

    @settled
    def dtype(self) -> torch.dtype:
        return self._fact("dtype", self._dtype)

    @settled
    def device(self) -> torch.device:
        return self._fact("device", self._device)

    def _fact(self, name: str, find: Callable[[], Any]) -> Any:
        """In a large tree the children's facts are settled first, from the leaves up, so that nothing recurses."""
        if self._visits > MAX_DEPTH:
            for node in walk([self], lambda node: [child for child in node._children() if name not in vars(child)]):
                if node is not self:
                    getattr(node, name)
        return find()

    @property
    def requires_grad(self) -> bool:
        (array,), tensors = link([self])
        return array in varying([array], {slot for slot, tensor in enumerate(tensors) if tensor.requires_grad})

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def batch_shape(self) -> torch.Size:
        return self.shape[:-2]

    @property
    def matrix_shape(self) -> torch.Size:
        return self.shape[-2:]

    @overload
    def size(self) -> torch.Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(
                "len() of a 0-d lazy tensor. If this comes from torch.tensor(K) or torch.as_tensor(K), which take a "
                "lazy tensor for a nested list, write K.evaluate()."
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[LazyTensor]:
        return (self[place] for place in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_fresh()
        return pickling.load, (pickling.FORMAT, pickling.dump(self))

    def __getstate__(self) -> dict[str, Any]:
        is_default = self._route == vars(LazyTensor)["_route"].func(self)
        return {name: value for name, value in super().__getstate__().items() if name != "_route" or not is_default}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"

    def _repr_html_(self) -> str:
        from lazyein._html import card

        dtype, size = str(self.dtype).removeprefix("torch."), format_bytes(self.numel() * self.dtype.itemsize)
        return card("Lazy tensor", [str(tuple(self.shape)), dtype, str(self.device), f"{size} if stored"], self._tree())

    # Evaluation

    @overload
    def evaluate(self, out: None = None, **options: Any) -> Tensor: ...
    @overload
    def evaluate(self, out: Out, **options: Any) -> Out: ...
    def evaluate(self, out: Any = None, **options: Any) -> Any:
        """The dense value, as a new tensor. `options` are those of `le.options`.

        With `out`, a tensor or a NumPy, Zarr or HDF5 array, it is written there in blocks, and `out` is returned.
        """
        if out is None:
            return evaluate(self, **options)[0]
        with _setting(options):
            (array,), tensors = program_of([self])
            fill(out, array, tensors, self.device, current_options())
        return out

    to_dense = evaluate

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write the dense value to a `.npy` file, in blocks. If that fails, an earlier file there stays whole."""
        with _setting(options):
            (array,), tensors = program_of([self])
            save(path, array, tensors, self.device, current_options())

    def blocks(self, **options: Any) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """(slices, the dense value there), for blocks that cover the array once."""
        with _setting(options):
            (array,), tensors = program_of([self])
            stream = Stream(array, tensors, self.device, current_options())

        def block(slices: tuple[slice, ...]) -> Tensor:
            self._check_fresh()  # the caller's own code runs between blocks
            return stream.block(slices)

        return ((slices, block(slices)) for slices in stream)

    def explain(self, *, backward: bool = False, **options: Any) -> Plan:
        """What `evaluate` would do, and with `backward`, its backward pass. Nothing is computed or compiled."""
        refuse_to_record("explain()")
        self._check_fresh()
        with _setting(options):
            plan = plan_for(*link([self], shortcuts=True), self.device, current_options())
            remarks = [remark for node in walk([self]) for remark in node._remarks()]
            if backward:
                forward, plan = plan, with_backward(plan, self.device, current_options())
                remarks += ["Nothing in it requires a gradient, so it has no backward pass."] * (
                    plan.steps == forward.steps
                )
        return replace(plan, _tree="\n\n".join([self._tree(), *remarks]))

    @delegated
    def approximate(input, tol: float) -> LazyTensor:
        """The same matrix, whose products and sums may be off by `tol`, and in return take linear time."""

    @delegated
    def cache(input) -> LazyTensor:
        """The same tensor, which keeps its value once that is computed. Gradients are as without it."""

    @delegated
    def to_scipy(self) -> Any:
        """This matrix as a `scipy.sparse.linalg.LinearOperator`."""

    @delegated
    def to_linear_operator(self) -> Any:
        """This matrix, or batch of them, as a differentiable `linear_operator.LinearOperator`."""

    def item(self) -> Any:
        if self.numel() != 1:
            raise RuntimeError(
                f"a lazy tensor with {self.numel()} entries is not one number. Reduce or index it first."
            )
        return self.evaluate().item()

    def numpy(self) -> np.ndarray:
        with torch.no_grad():
            return self.evaluate().numpy(force=True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype=dtype)

    # With this, NumPy's operators defer to the reflected ones here, and its ufuncs refuse, instead of evaluating.
    __array_ufunc__ = None

    def __bool__(self) -> bool:
        if self.numel() != 1:
            raise RuntimeError(
                f"the truth of a lazy tensor with {self.numel()} entries is ambiguous. Use any() or all()."
            )
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())


class Wrapper(Node):
    """For a lazy tensor with one operand, whose shape and dtype it has unless it says otherwise."""

    def _size(self) -> Sequence[int]:
        return self._operands[0].shape

    def _dtype(self) -> torch.dtype:
        return self._operands[0].dtype


def _blanks(*tensors: LazyTensor, **_: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for tensor in tensors)


@deferrable(_blanks)
def evaluate(*tensors: LazyTensor, **options: Any) -> tuple[Tensor, ...]:
    """The dense values of several lazy tensors, computing once what they share."""
    for tensor in tensors:
        if not isinstance(tensor, LazyTensor):
            raise TypeError(f"evaluate() takes lazy tensors, not a {type(tensor).__name__}. See le.lazify.")
    tensors = on_one_device(tensors) if len(tensors) > 1 else tensors
    device = common_device(tensors) or torch.device("cpu")
    with _setting(options):
        return tuple(run(*program_of(tensors), device, current_options()))


def program_of(tensors: Sequence[LazyTensor]) -> tuple[tuple[Array, ...], list[Tensor]]:
    """What evaluates the lazy tensors, and the tensors that it reads."""
    refuse_to_record("writing a result in blocks")
    for tensor in tensors:
        tensor._check_fresh()
    if unprepared := [tensor for tensor in tensors if tensor._needs_preparing]:
        for node in walk(unprepared):
            node._prepare()
    return link(tensors, shortcuts=True)


def _setting(changes: dict[str, Any]) -> AbstractContextManager[None]:
    """The options also hold for the evaluations that the nodes' own routes start."""
    return options(**changes) if changes else nullcontext()

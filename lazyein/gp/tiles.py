"""A kernel without a formula. Its own code computes a few rows at a time, as many as the planner finds room for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import gpytorch
import torch
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from lazyein.errors import TraceError
from lazyein.formula.expr import Call, Pick, Source
from lazyein.formula.opaque import Opaque
from lazyein.formula.walk import seal
from lazyein.gp.views import plain
from lazyein.lazy import LazyTensor
from lazyein.tracing.arrays import scalar
from lazyein.tracing.fallback import _Tally
from lazyein.tracing.trace import current_trace
from lazyein.tracing.value import Value

# A block of this many points by this many shows what an entry allocates, at about the cost of a call's own Python.
PROBE_ROWS, PROBE_COLUMNS = 32, 128
# A kernel that ignores `diag` computes a square of this side, 256 kB in float32, for each part of its diagonal.
DIAGONAL_BLOCK = 256
# Each byte of a temporary is written once and read once, at the solvers' 20 operations for an entry of four.
OPERATIONS_PER_BYTE = 10


def with_parameters(kernel: Kernel, values: dict[str, Tensor], function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, while these values stand in for the kernel's parameters."""
    return torch.func.functional_call(_Holder(kernel), {f"kernel.{k}": v for k, v in values.items()}, (function, *args))


class _Holder(torch.nn.Module):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


def _dense(kernel: Kernel, method: str, x1: Tensor, x2: Tensor, params: dict[str, Any]) -> Tensor:
    with gpytorch.settings.lazily_evaluate_kernels(False):
        return to_dense(getattr(plain(kernel), method)(x1, x2, **{"diag": False, **params}))


def diagonal_in_tiles(kernel: Kernel, method: str, x1: Tensor, x2: Tensor, params: dict[str, Any]) -> Tensor:
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2], kernel.batch_shape)
    blocks = zip(x1.split(DIAGONAL_BLOCK, -2), x2.split(DIAGONAL_BLOCK, -2), strict=True)
    parts = (_dense(kernel, method, a, b, {**params, "diag": True}) for a, b in blocks)
    return torch.cat([part.diagonal(0, -2, -1).clone() if part.ndim > len(batch) + 1 else part for part in parts], -1)


@dataclass(frozen=True)
class _Code:
    """A method of a kernel, as a function of both sets of points and of the parameters that `names` lists."""

    kernel: Kernel
    method: str
    params: tuple[tuple[str, Any], ...]
    names: tuple[str, ...]

    def __call__(self, x1: Tensor, x2: Tensor, values: Sequence[Tensor]) -> Tensor:
        arguments = self.kernel, self.method, x1, x2, dict(self.params)
        return with_parameters(self.kernel, dict(zip(self.names, values, strict=True)), _dense, *arguments)


@dataclass(frozen=True)
class _Rows(Opaque):
    """From a point's number, all the points and the parameters to that point's rows: (*batch, outputs, columns)."""

    is_formula: ClassVar[bool] = False
    code: _Code
    has_own_diagonal: bool  # as white noise has, which knows its diagonal only by x1 being equal to x2

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (self._rows(tensors[0][None], *tensors[1:])[0],)

    def batched(self, tensors: Sequence[Tensor], in_dims: Sequence[int | None]) -> tuple[Tensor, ...]:
        if any(dim is not None for dim in in_dims[1:]):
            return super().batched(tensors, in_dims)
        return (self._rows(*tensors),)  # GPyTorch's kernels compare their inputs, which vmap does not allow

    def _rows(self, numbers: Tensor, x1: Tensor, x2: Tensor, *values: Tensor) -> Tensor:
        *batch, outputs, columns = self.results[0].shape
        chosen, height = x1[..., numbers, :], len(numbers) * outputs
        rows = self.code(chosen, x2, values).expand(*batch, height, columns)
        if self.has_own_diagonal:
            own = (numbers[:, None] * outputs + torch.arange(outputs, device=numbers.device)).flatten()
            square = self.code(chosen, chosen, values).expand(*batch, height, height)
            rows = rows.scatter(-1, own[:, None].expand(*batch, height, 1), square.diagonal(0, -2, -1).unsqueeze(-1))
        return rows.unflatten(-2, (len(numbers), outputs)).movedim(-3, 0)


class TiledKernel(LazyTensor):
    """What `method` of the kernel gives for two sets of points, with its parameters as they are now."""

    def __init__(self, kernel: Kernel, method: str, x1: Tensor, x2: Tensor, params: dict[str, Any]) -> None:
        named = {name: value.clone() for name, value in kernel.named_parameters()}
        self.x1, self.x2, self.values = x1, x2, list(named.values())
        super().__init__(x1, x2, *self.values)
        code = _Code(kernel, method, tuple((k, _hashable(v)) for k, v in params.items()), tuple(named))
        a, b = x1[..., :PROBE_ROWS, :].detach(), x2[..., :PROBE_COLUMNS, :].detach()
        with torch.enable_grad(), _Tally() as tally:
            probe = code(a, b, [value.detach() for value in self.values])
        if probe.requires_grad and torch.is_grad_enabled():
            raise TraceError(
                f"{type(kernel).__name__} reads a tensor that needs a gradient and is not one of its parameters. "
                "In tiles that gradient would be lost: register the tensor, or its module, on the kernel."
            )
        batch = torch.broadcast_shapes(probe.shape[:-2], x1.shape[:-2], x2.shape[:-2])
        outputs = probe.shape[-2] // max(a.shape[-2], 1)
        columns = probe.shape[-1] // max(b.shape[-2], 1) * x2.shape[-2]
        allocated = -(-tally.allocated // max(a.shape[-2] * b.shape[-2], 1)) * x2.shape[-2]
        result = Source(0, (*batch, outputs, columns), probe.dtype)
        costs = {"temporaries": allocated, "operations": OPERATIONS_PER_BYTE * allocated}
        self.rows = _Rows(type(kernel).__name__, (result,), code, x1 is x2 and self._knows_equals(code, a), **costs)

    @torch.no_grad()
    def _knows_equals(self, code: _Code, x: Tensor) -> bool:
        """Whether the diagonal changes when a further point makes x2 differ from x1."""
        alone, among = (code(x, other, self.values) for other in (x, torch.cat([x, x[..., :1, :]], -2)))
        return not torch.allclose(alone.diagonal(0, -2, -1), among.diagonal(0, -2, -1))

    def _size(self) -> Sequence[int]:
        *batch, outputs, columns = self.rows.results[0].shape
        return (*batch, self.x1.shape[-2] * outputs, columns)

    def _dtype(self) -> torch.dtype:
        return self.rows.results[0].dtype

    def _get_indices(self, *indices: Any) -> Value:
        trace, result = current_trace(), self.rows.results[0]
        assert trace is not None
        *batch, row, col = indices
        outputs = result.shape[-2]
        point, *keys = (index.array.body for index in (row // outputs, *batch, row % outputs, col))
        call = Call(self.rows, [scalar(point), *(seal(trace.read(t)) for t in (self.x1, self.x2, *self.values))])
        return Value(scalar(Pick(call, result, keys)), trace)


def _hashable(value: Any) -> Any:
    """Plans are looked up by the formula, of which a kernel's keyword arguments are part."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value

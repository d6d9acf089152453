"""A kernel without a formula. Its own code computes the whole block if that fits, and else a few rows at a time.

Only the first is right for a kernel whose entries depend on more than their two points.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import gpytorch
import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator, operators, to_dense
from torch import Tensor

from lazyein.dag.columns import entry_of_line
from lazyein.errors import TraceError
from lazyein.formula.expr import Source
from lazyein.formula.opaque import Lines
from lazyein.gp.views import plain
from lazyein.lazy import LazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.runtime.memory import current_budget
from lazyein.tracing.fallback import AllocationTally

# A block of this many points by this many shows what an entry allocates, at about the cost of a call's own Python.
PROBE_ROWS, PROBE_COLUMNS = 32, 128
# With this much room for each pair of points, a block is not probed. A kernel would need 500 float64 temporaries.
AMPLE_BYTES = 2**12
# A kernel that ignores `diag` computes a square of this side, 256 kB in float32, for each part of its diagonal.
DIAGONAL_BLOCK = 256
# The whole diagonal may take this many bytes under any budget: it is the only check that tiles can be given.
DIAGONAL_ALLOWANCE = 2**24
# What rounding may do to a kernel's diagonal, as √eps in its distances: many times that, and at the very worst.
DIAGONAL_ROUNDINGS, WORST_DIAGONAL_ERROR = 30, 0.25
# Each byte of a temporary is written once and read once, at the solvers' 20 operations for an entry of four.
OPERATIONS_PER_BYTE = 10

PRODUCTS = (operators.RootLinearOperator, operators.LowRankRootLinearOperator, operators.MatmulLinearOperator)


def with_parameters(kernel: Kernel, values: dict[str, Tensor], function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, while these values stand in for the kernel's parameters."""
    return torch.func.functional_call(_Holder(kernel), {f"kernel.{k}": v for k, v in values.items()}, (function, *args))


class _Holder(torch.nn.Module):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


@dataclass(frozen=True)
class _Code:
    """A method of a kernel with its keyword arguments, as a function of two sets of points."""

    kernel: Kernel
    method: str
    params: tuple[tuple[str, Any], ...]

    def result(self, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor | LinearOperator:
        with gpytorch.settings.lazily_evaluate_kernels(False):
            return getattr(plain(self.kernel), self.method)(x1, x2, **{**dict(self.params), "diag": diag})

    def block(self, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
        return to_dense(self.result(x1, x2, diag))

    def with_values(self, values: Sequence[Tensor], function: Callable[..., Any], *args: Any) -> Any:
        """With these values for the kernel's parameters."""
        names = (name for name, _ in self.kernel.named_parameters())
        return with_parameters(self.kernel, dict(zip(names, values, strict=True)), function, *args)

    def block_with(self, values: Sequence[Tensor], x1: Tensor, x2: Tensor) -> Tensor:
        return self.with_values(values, self.block, x1, x2)

    def probe(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, bool]:
        """The block, and whether it came as a product of features."""
        result = self.result(x1, x2)
        return to_dense(result), _is_product_of_features(result)

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2], self.kernel.batch_shape)
        found = self.block(x1, x2, diag=True)
        return found.diagonal(0, -2, -1).clone() if found.ndim > len(batch) + 1 else found

    def diagonal_in_parts(self, x1: Tensor, x2: Tensor) -> Tensor:
        return torch.cat(list(map(self.diagonal, x1.split(DIAGONAL_BLOCK, -2), x2.split(DIAGONAL_BLOCK, -2))), -1)

    @torch.no_grad()
    def diagonal_fits(self, x1: Tensor, x2: Tensor) -> bool:
        """Many kernels compute a square to get its diagonal. Two sizes tell the linear part of the cost from that."""

        def allocated(points: int) -> int:
            with suppress(Exception), AllocationTally() as tally:  # a kernel that takes only the whole set gets it
                self.diagonal(x1[..., :points, :], x2[..., :points, :])
            return tally.allocated

        if (blocks := x1.shape[-2] / DIAGONAL_BLOCK) <= 1:
            return True
        half, full = allocated(DIAGONAL_BLOCK // 2), allocated(DIAGONAL_BLOCK)
        square = max(2 * full - 4 * half, 0)
        return (full - square) * blocks + square * blocks**2 <= max(current_budget(x1.device), DIAGONAL_ALLOWANCE)


def own_entries(kernel: Kernel, method: str, x1: Tensor, x2: Tensor, params: dict[str, Any], diag: bool) -> Any:
    """What `method` of the kernel gives for two sets of points, with its parameters as they are now."""
    code = _Code(kernel, method, tuple(params.items()))
    if diag:
        return code.diagonal(x1, x2) if code.diagonal_fits(x1, x2) else code.diagonal_in_parts(x1, x2)
    values, budget = list(kernel.parameters()), current_budget(x1.device)
    pairs = max(x1.shape[:-1].numel() * x2.shape[-2], x1.shape[-2] * x2.shape[:-1].numel()) * kernel.batch_shape.numel()
    if not torch.is_grad_enabled() and pairs * AMPLE_BYTES <= budget:
        return _whole(code.result(x1, x2))
    a, b = x1[..., :PROBE_ROWS, :].detach(), x2[..., :PROBE_COLUMNS, :].detach()
    try:
        with torch.enable_grad(), AllocationTally() as tally:
            probe, has_features = code.with_values([value.detach() for value in values], code.probe, a, b)
    except Exception:  # it may take only the whole set, as one with a parameter for each point does
        if x1.shape[:-1].numel() * x2.shape[-2] * x1.itemsize > budget:
            raise
        return code.block(x1, x2)
    if probe.requires_grad and torch.is_grad_enabled():
        raise TraceError(
            f"{type(kernel).__name__} reads a tensor that needs a gradient and is not one of its parameters. "
            "In tiles that gradient would be lost: register the tensor, or its module, on the kernel."
        )
    if has_features and tally.allocated * (x1.shape[-2] + x2.shape[-2]) <= budget * (a.shape[-2] + b.shape[-2]):
        return _whole(code.result(x1, x2))
    row_bytes = -(-tally.allocated // max(a.shape[-2] * b.shape[-2], 1)) * x2.shape[-2]
    is_recorded = torch.is_grad_enabled() and any(t.requires_grad for t in (x1, x2, *values))
    if row_bytes * x1.shape[-2] * (1 + is_recorded) <= budget:  # a backward pass allocates as much again
        return code.block(x1, x2)
    return TiledKernel(code, x1, x2, probe, row_bytes)


def _whole(result: Tensor | LinearOperator) -> Tensor | LazyTensor:
    """A product of features is kept as its two factors, which the solvers and predictions then use."""
    return lazify(result) if _is_product_of_features(result) else to_dense(result)


def _is_product_of_features(result: Any) -> bool:
    if type(result) is operators.ConstantMulLinearOperator:
        return _is_product_of_features(result.base_linear_op)
    return type(result) in PRODUCTS and all(type(part) is operators.DenseLinearOperator for part in result._args)


@dataclass(frozen=True)
class _Rows(Lines):
    """From a point's number, all the points and the parameters to that point's rows: (*batch, outputs, columns)."""

    code: _Code
    has_own_diagonal: bool  # as white noise has, which knows its diagonal only by x1 being equal to x2

    def lines(self, numbers: Tensor, *tensors: Tensor) -> Tensor:
        """GPyTorch's kernels compare their inputs, which vmap does not allow."""
        x1, x2, *values = tensors
        *batch, outputs, columns = self.results[0].shape
        chosen, height = x1[..., numbers, :], len(numbers) * outputs
        rows = self.code.block_with(values, chosen, x2).expand(*batch, height, columns)
        if self.has_own_diagonal:
            own = (numbers[:, None] * outputs + torch.arange(outputs, device=numbers.device)).flatten()
            square = self.code.block_with(values, chosen, chosen).expand(*batch, height, height)
            rows = rows.scatter(-1, own[:, None].expand(*batch, height, 1), square.diagonal(0, -2, -1).unsqueeze(-1))
        return rows.unflatten(-2, (len(numbers), outputs)).movedim(-3, 0)


class TiledKernel(LazyTensor):
    """The block as a formula that calls the code on some rows. `probe` is what the code gave for the first points."""

    def __init__(self, code: _Code, x1: Tensor, x2: Tensor, probe: Tensor, row_bytes: int) -> None:
        code = replace(code, params=tuple((name, _hashable(value)) for name, value in code.params))
        self.x1, self.x2, self.values = x1, x2, [value.clone() for value in code.kernel.parameters()]
        super().__init__(x1, x2, *self.values)
        batch = torch.broadcast_shapes(probe.shape[:-2], x1.shape[:-2], x2.shape[:-2])
        outputs = probe.shape[-2] // min(x1.shape[-2], PROBE_ROWS)
        columns = probe.shape[-1] // min(x2.shape[-2], PROBE_COLUMNS) * x2.shape[-2]
        result = Source(0, (*batch, outputs, columns), probe.dtype)
        is_square = x1 is x2 or torch.equal(x1, x2)
        has_own_diagonal = is_square and self._knows_equals(code, x1[..., :PROBE_ROWS, :])
        costs = {"temporaries": row_bytes, "operations": OPERATIONS_PER_BYTE * row_bytes}
        self.rows = _Rows(type(code.kernel).__name__, (result,), code, has_own_diagonal, **costs)
        if is_square:
            self._check_diagonal(code, outputs)

    @torch.no_grad()
    def _check_diagonal(self, code: _Code, outputs: int) -> None:
        """Compare a tile with the kernel's own diagonal, at the point where that depends most on the other points."""
        if not code.diagonal_fits(self.x1, self.x2):
            return
        try:
            whole, parts = code.diagonal(self.x1, self.x2), code.diagonal_in_parts(self.x1, self.x2)
        except Exception:  # it has no working `diag`, which products do not need
            return
        point = (whole - parts).abs().argmax().view(1) % whole.shape[-1] // outputs
        own = slice(int(point) * outputs, (int(point) + 1) * outputs)
        tiled = self.rows.lines(point, self.x1, self.x2, *self.values)[0, ..., own].diagonal(0, -2, -1)
        rounding = DIAGONAL_ROUNDINGS * torch.finfo(tiled.dtype).eps ** 0.5
        # A kernel that expands its distances can round its own diagonal and a tile's very differently.
        tol = WORST_DIAGONAL_ERROR if torch.allclose(parts, whole, rounding, 0) else rounding
        if ((tiled - whole[..., own]).abs() > tol * whole[..., own].abs()).any():
            raise TraceError(
                f"{self.rows.name} does not fit in max_memory whole, and in tiles its diagonal differs from that of "
                "forward(x, x, diag=True). Make each entry depend only on its two points, put noise in the "
                "likelihood, or set a larger budget with le.options(max_memory=...)."
            )

    @torch.no_grad()
    def _knows_equals(self, code: _Code, x: Tensor) -> bool:
        """Whether the diagonal changes when a further point makes x2 differ from x1."""
        alone, among = (code.block(x, other) for other in (x, torch.cat([x, x[..., :1, :]], -2)))
        return not torch.allclose(alone.diagonal(0, -2, -1), among.diagonal(0, -2, -1))

    def _size(self) -> Sequence[int]:
        *batch, outputs, columns = self.rows.results[0].shape
        return (*batch, self.x1.shape[-2] * outputs, columns)

    def _dtype(self) -> torch.dtype:
        return self.rows.results[0].dtype

    def _get_indices(self, *indices: Any) -> Tensor:
        *batch, row, col = indices
        outputs = self.rows.results[0].shape[-2]
        return entry_of_line(self.rows, (self.x1, self.x2, *self.values), row // outputs, (*batch, row % outputs, col))


def _hashable(value: Any) -> Any:
    """Plans are looked up by the formula, of which a kernel's keyword arguments are part."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value

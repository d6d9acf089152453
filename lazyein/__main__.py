"""A short demonstration: one formula over a million points, and the algorithm that each use of it gets."""

import logging
import sys
import textwrap
import time
from collections.abc import Callable

import torch
from torch import Tensor

import lazyein as le
from lazyein._options import format_bytes

POINTS = 1_000_000
SAMPLED_ROWS = 16

# Each is run on the lazy distances, and then on a few dense rows of them in float64.
USES: dict[str, Callable[..., Tensor]] = {
    "r.topk(10, largest=False).values": lambda r, v: r.topk(10, largest=False).values,
    "torch.exp(-((r / 0.01) ** 2)) @ v": lambda r, v: torch.exp(-((r / 0.01) ** 2)) @ v,
    "torch.where(r > 0, 1 / r, 0).approximate(1e-4) @ v": lambda r, v: _approximate(torch.where(r > 0, 1 / r, 0)) @ v,
}


def _approximate(matrix: Tensor | le.LazyTensor) -> Tensor | le.LazyTensor:
    return matrix.approximate(1e-4) if isinstance(matrix, le.LazyTensor) else matrix


class _Indented(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return textwrap.fill(record.getMessage(), 100, initial_indent="    ", subsequent_indent="    ")


def main() -> None:
    torch.manual_seed(0)
    x, v = torch.rand(POINTS, 3), torch.randn(POINTS)
    r = le.ein(lambda i, j: (x[i] - x[j]).norm())
    print(f"r = le.ein(lambda i, j: (x[i] - x[j]).norm()), for {POINTS:,} points in a cube.")
    print(f"Stored, it would take {format_bytes(r.numel() * r.dtype.itemsize)}.")

    rows = torch.randperm(POINTS)[:SAMPLED_ROWS]
    dense = torch.stack([(point - x.double()).norm(dim=1) for point in x[rows]])
    logger, handler = logging.getLogger("lazyein"), logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Indented())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    for code, use in USES.items():
        print(f"\n{code}")
        start = time.perf_counter()
        result = le.lazify(use(r, v)).evaluate()
        seconds, exact = time.perf_counter() - start, use(dense, v.double())
        error = (result[rows] - exact).norm() / exact.norm()
        print(f"    {seconds:.1f} s, compiling included. Relative error on {SAMPLED_ROWS} rows in float64: {error:.1e}")
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


if __name__ == "__main__":
    main()

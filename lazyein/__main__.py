"""A short demonstration: a kernel product whose matrix would not fit in memory."""

import time

import torch

import lazyein as le
from lazyein._options import format_bytes

POINTS = 100_000
SAMPLED_ROWS = 32


def main() -> None:
    torch.manual_seed(0)
    x, y, v = torch.randn(POINTS, 3), torch.randn(POINTS, 3), torch.rand(POINTS, 1)

    kernel = le.ein(lambda i, j: torch.exp(-0.5 * ((x[i] - y[j]) ** 2).sum()))
    print(f"K[i, j] = exp(-|x[i] - y[j]|^2 / 2), for {POINTS:,} by {POINTS:,} points. The plan for K @ v:\n")
    print((kernel @ le.lazify(v)).explain(), end="\n\n")

    start = time.perf_counter()
    product = kernel @ v
    seconds = time.perf_counter() - start

    rows = torch.randperm(POINTS)[:SAMPLED_ROWS]
    exact = torch.exp(-0.5 * ((x[rows, None].double() - y.double()) ** 2).sum(-1)) @ v.double()
    error = (product[rows] - exact).norm() / exact.norm()
    print(f"Time, compiling included: {seconds:.2f} s ({kernel.numel() / seconds / 1e9:.1f} billion pairs a second)")
    print(f"Dense storage would take: {format_bytes(kernel.numel() * kernel.dtype.itemsize)}")
    print(f"Relative error against float64, on {SAMPLED_ROWS} sampled rows: {error:.1e}")


if __name__ == "__main__":
    main()

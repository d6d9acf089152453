"""Compile kernels for a GPU that is not there, and print what came out as JSON.

    python -m tests.backends.triton.ahead_of_time 90 [family ...]

It runs in a process of its own, because Triton cannot compile once it has been imported for its interpreter. Kernels
go through the planner and Triton's own launcher, up to the point where the driver would load them.
"""

import json
import re
import sys

import torch

import lazyein as le
from benchmarks.gpu.compiled import Kernel, kernels_of
from lazyein.backends.triton.primitives import LIBDEVICE, LIBDEVICE_BINARY
from tests.support.kernels import gaussian

N = 8192


def zeros(*shape, dtype=torch.float32, grad=False):
    return torch.zeros(shape, dtype=dtype, requires_grad=grad)


def finish(result):
    result = result.evaluate() if isinstance(result, le.LazyTensor) else result
    if result.requires_grad:
        result.backward(torch.ones_like(result))


def product(n=N, features=3, columns=1, **kwargs):
    x, y, v = (zeros(n, width, **kwargs) for width in (features, features, columns))
    finish(gaussian(x, y) @ v)


def attention(causal=False, width=64, **kwargs):
    q, k, v = (zeros(2, N, width, **kwargs) for _ in range(3))

    def score(h, i, j):
        scaled = torch.dot(q[h, i], k[h, j]) * width**-0.5
        return torch.where(i >= j, scaled, -torch.inf) if causal else scaled

    finish(le.ein(score).softmax(-1) @ v)


def kernel():
    return gaussian(zeros(N, 3), zeros(N, 3))


def scatter():
    x, bias = zeros(N), zeros(64, grad=True)
    finish(le.ein(lambda i, j: torch.where((i >= j) & (i - j < 64), (x[i] * x[j] + bias[i - j]).exp(), 0)).sum(1))


def every_float_op(dtype):
    a = zeros(8, dtype=dtype)
    unary = [*LIBDEVICE, "round", "neg", "abs", "sign", "sqrt", "reciprocal", "sigmoid", "relu"]
    binary = [*LIBDEVICE_BINARY, "div", "maximum", "minimum", "remainder", "floor_divide"]

    def f(i, j):
        terms = [getattr(torch, name)(a[i] - a[j]) for name in unary]
        return sum([*terms, *(getattr(torch, name)(a[i], a[j]) for name in binary)])

    finish(le.ein(f))


def every_integer_op(dtype):
    a = zeros(8, dtype=dtype)

    def f(i, j):
        x, y = a[i], a[j]
        terms = [x**y, x << y, x >> y, ~(x ^ y), -(x | y), (x - y).abs(), (x - y).sign(), torch.maximum(x, y)]
        return sum(terms) + (x + i) // (j + 1) + (x + i) % (j + 1) + (((x < y) | (x == 3)) > (y > 1))

    finish(le.ein(f))


def long_sum():
    x, y = zeros(40, 2000), zeros(3000, 2000)
    finish(le.ein(lambda i, j: (x[i] - y[j]).abs().sum()).amin(1))


def wide_indices():
    x = zeros(1).expand(3_000_000_000)
    finish(le.ein(lambda i, j: torch.where(j >= i, (x[:3][i] - x[j]).exp(), 0)).sum(1))


# The kernels that `benchmarks.gpu` times.
BENCHMARKED = {
    "gaussian product": lambda: product(1_000_000),
    "small gaussian product": lambda: product(1000),
    "bfloat16 attention": lambda: attention(dtype=torch.bfloat16),
    "causal bfloat16 attention": lambda: attention(causal=True, dtype=torch.bfloat16),
}
FAMILIES = {
    **BENCHMARKED,
    "entries": lambda: finish(gaussian(zeros(500, 3), zeros(500, 3))),
    "extreme and position": lambda: le.evaluate(kernel().amax(1), kernel().argmin(1), (1 + kernel()).prod(1)),
    "boolean": lambda: finish((kernel() > 0.5).any(1)),
    "logsumexp in float64": lambda: finish(gaussian(*[zeros(N, 3, dtype=torch.float64)] * 2).logsumexp(1)),
    "top-k": lambda: kernel().topk(10, largest=False),
    "gradients": lambda: product(features=20, columns=11, grad=True),
    "masked gradients": lambda: attention(causal=True, width=16, dtype=torch.float16, grad=True),
    "scatter": scatter,
    "long inner sum": long_sum,
    "wide indices": wide_indices,
    "float32 ops": lambda: every_float_op(torch.float32),
    "float64 ops": lambda: every_float_op(torch.float64),
    "integer ops": lambda: every_integer_op(torch.int8),
}


def makers_of_dividends(ir):
    """The operations whose results are divided as tiles of signed integers."""
    definitions = {name: rest for name, *rest in re.findall(r"(%\S+) = (\S+) ([^\s,]+)", ir)}

    def maker(name):
        operation, operand = definitions[name]
        return maker(operand) if operation == "tt.broadcast" else operation

    return sorted(set(map(maker, re.findall(r"arith\.(?:div|rem)si (%\S+),.* : tensor", ir))))


def describe(compiled):
    registers, stack = Kernel(compiled, 0).usage
    return {
        "registers": registers,
        "stack": stack,
        "shared": compiled.metadata.shared,
        "dividends": makers_of_dividends(compiled.asm["ttir"]),
        "matrix": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)\S*", compiled.asm["ptx"]))),
    }


def compile_family(run, capability, report=describe):
    """A report on each kernel that `run()` would launch."""
    return [report(kernel.binary) for kernel in kernels_of(run, capability)]


if __name__ == "__main__":
    capability = int(sys.argv[1])
    for name in sys.argv[2:] or FAMILIES:
        reports = compile_family(FAMILIES[name], capability)
        if name in BENCHMARKED:
            reports[0]["instructions"] = kernels_of(FAMILIES[name], capability)[0].instructions_a_pair()
        print(json.dumps([name, reports]), flush=True)

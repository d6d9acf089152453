"""Functions of tensors that use lazyein, each beside the same in dense torch, for tests of tracing and export."""

from typing import NamedTuple

import torch

import lazyein as le
from tests.support.checks import grid, randn
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import dense_toeplitz


class Function(NamedTuple):
    lazy: object
    dense: object
    arguments: object  # from two sizes


def clouds(n, m):
    return randn(n, 3), randn(m, 3)


def clouds_and_columns(n, m):
    return *clouds(n, m), randn(m, 2)


def alike(function, arguments):
    """A function whose first parameter makes a Gaussian matrix, in either form."""
    return Function(lambda *a: function(gaussian, *a), lambda *a: function(dense_gaussian, *a), arguments)


def value(tensor):
    return tensor.evaluate() if isinstance(tensor, le.LazyTensor) else tensor


def band(i, j):
    return torch.where((i - j).abs() <= 1, 2 * (i - j) + 1, 0).double()


FUNCTIONS = {
    "product": alike(lambda K, x, y, v: (K(2 * x, y) @ v).tanh() / x.shape[0], clouds_and_columns),
    "density": alike(lambda K, x, y: value(K(x, y).mean(1)).log(), clouds),
    "attention": alike(lambda K, x, y, v: K(x, y).softmax(-1) @ v, clouds_and_columns),
    "neighbours": alike(lambda K, x, y: K(x, y).topk(2).values, clouds),
    "slices": alike(lambda K, x, y: value(K(x, y)[1:, :-1].flatten()), clouds),
    "joined": alike(lambda K, x, y, v: torch.cat([K(x, y), K(y, y).tril()]) @ v, clouds_and_columns),
    "sizes_as_values": Function(
        lambda x, y: le.ein_arr(lambda i, j: x[i] @ y[j] / y.shape[0] ** 0.5 + x[x.shape[0] - 1 - i, 0]),
        lambda x, y: x @ y.T / len(y) ** 0.5 + x.flip(0)[:, :1],
        clouds,
    ),
    "unfused": Function(
        lambda x, y: le.ein(lambda i, j: (x[i] - y[j]).sort().values[1]).sum(1).evaluate(),
        lambda x, y: (x[:, None] - y).sort().values[..., 1].sum(1),
        clouds,
    ),
    "convolution": Function(
        lambda x, w: le.ein_arr(lambda i: le.sum(lambda k: x[i + k] * w[k])),
        lambda x, w: x.unfold(0, len(w), 1) @ w,
        lambda n, m: (randn(n + m), randn(m)),
    ),
    "gather": Function(
        lambda x, p: le.ein_arr(lambda i: x[p[i]].sum()),
        lambda x, p: x[p].sum(1),
        lambda n, m: (randn(n, 3), torch.randint(-n, n, (m,))),
    ),
    "toeplitz": Function(
        lambda c, v: le.toeplitz(c) @ v, lambda c, v: dense_toeplitz(c, c) @ v, lambda n, m: (randn(n), randn(n, 2))
    ),
    "band": Function(
        lambda v: le.ein(band, shape=(v.shape[0], v.shape[0])) @ v,
        lambda v: band(*grid(len(v), len(v))) @ v,
        lambda n, m: (randn(n),),
    ),
    "kronecker": Function(
        lambda a, b, v: torch.kron(le.lazify(a), le.lazify(b)) @ v,
        lambda a, b, v: torch.kron(a, b) @ v,
        lambda n, m: (randn(n, n), randn(m, m), randn(n * m, 2)),
    ),
    "chain": Function(
        lambda a, b, v: (le.lazify(a) @ le.lazify(b).T) @ v, lambda a, b, v: a @ b.T @ v, clouds_and_columns
    ),
}

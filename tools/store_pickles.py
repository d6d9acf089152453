"""Write the pickles that every later release must open: python -m tools.store_pickles tests/stored/NAME.pkl

Run it once for each release that adds a node or changes a format. Never overwrite an earlier file.
"""

import pickle
import sys

import numpy as np
import torch

import lazyein as le
from lazyein.interop.mapped import ByteSwappedLazyTensor
from tests.support.checks import randn
from tests.support.nodes import NODES, RunningSum, dense_toeplitz


def examples() -> dict[str, tuple[le.LazyTensor, torch.Tensor]]:
    """Lazy tensors with every kind of node and of formula, each with its dense value."""
    torch.manual_seed(0)
    found = {name: build()[:2] for name, build in NODES.items()}
    x, c, p = randn(5, 3), randn(5), torch.tensor([4, -1, 0, 2, 2])
    T, dense, gram = le.toeplitz(c), dense_toeplitz(c, c), x @ x.T + torch.eye(5)
    lower, pairs = c.expand(5, 5).tril(), x[:, None] - x
    return found | {
        "unfused": (le.ein(lambda i, j: (x[i] - x[j]).sort().values[1]), pairs.sort().values[..., 1]),
        "softmax": (le.ein(lambda i, j: (x[p[i]] - x[j]).norm()).softmax(1), pairs[p].norm(dim=-1).softmax(1)),
        "positions": (le.ein(lambda i, j: (x[i] * x[j]).argmax()), (x[:, None] * x).argmax(-1)),
        "widened": ((le.toeplitz(c.float()) * 2 + le.eye(5)).double(), (dense.float() * 2 + torch.eye(5)).double()),
        "transposed": (RunningSum(c).mT, lower.T),
        "rebatched": (RunningSum(c).expand(2, 5, 5), lower.expand(2, 5, 5)),
        "selected": (T[p][:, 1:], dense[p][:, 1:]),
        "divided": (T / c, dense / c),
        "inverse": (le.linalg.inv(le.lazify(gram)), gram.inverse()),
        "factor": (le.linalg.cholesky(le.lazify(gram)), torch.linalg.cholesky(gram)),
        "swapped": (ByteSwappedLazyTensor(x.numpy().astype(np.dtype(">f8"))), x),
    }


if __name__ == "__main__":
    with open(sys.argv[1], "xb") as file:
        pickle.dump({name: (lazy, dense.detach()) for name, (lazy, dense) in examples().items()}, file)

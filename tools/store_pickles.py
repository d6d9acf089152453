"""Write the pickles that every later release must open: python -m tools.store_pickles tests/stored/NAME.pkl

Run it once for each release that adds a node or changes a format. Never overwrite an earlier file.
"""

import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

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
    lower, pairs, z = c.expand(5, 5).tril(), x[:, None] - x, torch.exp(1j * c)
    return found | {
        "unfused": (le.ein(lambda i, j: (x[i] - x[j]).sort().values[1]), pairs.sort().values[..., 1]),
        "softmax": (le.ein(lambda i, j: (x[p[i]] - x[j]).norm()).softmax(1), pairs[p].norm(dim=-1).softmax(1)),
        "positions": (le.ein(lambda i, j: (x[i] * x[j]).argmax()), (x[:, None] * x).argmax(-1)),
        "widened": ((le.toeplitz(c.float()) * 2 + le.eye(5)).double(), (dense.float() * 2 + torch.eye(5)).double()),
        "transposed": (RunningSum(c).mT, lower.T),
        "rebatched": (RunningSum(c).expand(2, 5, 5), lower.expand(2, 5, 5)),
        "conjugated": ((RunningSum(c) * z).conj(), (lower * z).conj()),
        "complexified": (RunningSum(c).to(z.dtype), lower.to(z.dtype)),
        "selected": (T[p][:, 1:], dense[p][:, 1:]),
        "divided": (T / c, dense / c),
        "inverse": (le.linalg.inv(le.lazify(gram)), gram.inverse()),
        "factor": (le.linalg.cholesky(le.lazify(gram)), torch.linalg.cholesky(gram)),
        "swapped": (ByteSwappedLazyTensor(x.numpy().astype(np.dtype(">f8"))), x),
        **derived_examples(x, p),
    }


def derived_examples(x: torch.Tensor, p: torch.Tensor) -> dict[str, tuple[le.LazyTensor, torch.Tensor]]:
    """Formulas that lazyein writes itself: derivatives, complex parts, random masks and the like."""

    def smooth(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (1 + (a - b).square().sum()) ** -0.5

    def on_pairs(function: Callable[..., torch.Tensor]) -> torch.Tensor:
        return torch.stack([torch.stack([function(a, b) for b in x]) for a in x])

    def from_distances(r: Any) -> dict[str, Any]:
        return {
            "cutoff": torch.where((r > 0) & (r < 2), 1 / r, 0),
            "waves": torch.exp(2j * r),
            "bessel": torch.special.bessel_j0(r) + torch.special.i0e(r),
            "rearranged": r.flip(0).roll(2, 1).gather(1, p.abs().expand(5, 5)),
            "standardised": F.log_softmax(r, 1) / r.std(1, keepdim=True),
        }

    lazy, dense = from_distances(torch.cdist(le.lazify(x), x)), from_distances((x[:, None] - x).norm(dim=-1))
    dropped = F.dropout(le.lazify(x), 0.5)
    return {name: (lazy[name], dense[name]) for name in lazy} | {
        "curvature": (
            le.ein(lambda i, j: le.grad(le.grad(smooth, 0), 1)(x[i], x[j])),
            on_pairs(torch.func.jacrev(torch.func.jacrev(smooth, 0), 1)),
        ),
        "dropped": (dropped, 2 * x * (dropped.evaluate() != 0)),  # A stored mask must stay the same mask.
    }


if __name__ == "__main__":
    with open(sys.argv[1], "xb") as file:
        pickle.dump({name: (lazy, dense.detach()) for name, (lazy, dense) in examples().items()}, file)

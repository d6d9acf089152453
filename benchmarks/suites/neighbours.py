"""Nearest neighbours."""

from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import row_error
from ..meters import WARM_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from ..peers import BLOCKED, KEOPS, distance_factors, in_blocks, keops_points

K = 10
KD_TREE = "SciPy k-d tree"
MAX_TREE_FEATURES = 16  # With many more, a tree visits every point, and far more slowly than brute force.


def _lazyein(x: Tensor, y: Tensor) -> Tensor:
    return le.ein(lambda i, j: ((x[i] - y[j]) ** 2).sum()).topk(K, dim=1, largest=False).indices


def _keops(x: Tensor, y: Tensor) -> Tensor:
    xi, yj = keops_points(x, y)
    return xi.sqdist(yj).argKmin(K, dim=1)


def _scikit_learn(x: Tensor, y: Tensor) -> Tensor:
    search = import_module("sklearn.neighbors").NearestNeighbors(n_neighbors=K, algorithm="brute")
    return torch.from_numpy(search.fit(y.numpy()).kneighbors(x.numpy(), return_distance=False))


def _cdist(x: Tensor, y: Tensor) -> Tensor:
    return in_blocks(lambda rows: torch.cdist(rows, y).topk(K, largest=False).indices, x, len(y))


def _blocked(x: Tensor, y: Tensor) -> Tensor:
    """What `cdist` does, without its square roots and with the factors built once."""
    left, right = distance_factors(x, y)
    return in_blocks(lambda rows: (rows @ right).topk(K, largest=False).indices, left, len(y))


def _kd_tree(x: Tensor, y: Tensor) -> Tensor:
    _, indices = import_module("scipy.spatial").KDTree(y.numpy()).query(x.numpy(), K, workers=torch.get_num_threads())
    return torch.from_numpy(indices)


BRUTE_FORCE = {KEOPS: _keops, "scikit-learn": _scikit_learn, "blocked cdist": _cdist, BLOCKED: _blocked}


def _search(d: int, settings: Settings) -> Workload:
    x, y = data.normal((settings.size, d), (settings.size, d))
    searches = {LAZYEIN: _lazyein, **BRUTE_FORCE} | ({KD_TREE: _kd_tree} if d <= MAX_TREE_FEATURES else {})

    def error(indices: Tensor) -> float:
        """Compares distances rather than indices, since near ties may fall either way."""
        a, b = x.double(), y.double()
        found = (a[:, None] - b[indices]).norm(dim=-1)
        return row_error(found, len(a), lambda i: (a[i] - b).norm(dim=-1).topk(K, largest=False).values)

    return Workload({name: partial(search, x, y) for name, search in searches.items()}, error)


def _multiply_adds(d: int, settings: Settings) -> float:
    return settings.size**2 * d


SUITE = Suite(
    "Nearest neighbours",
    "The target is against brute force. The k-d tree's time includes building it; it is left out at d = 64. "
    "The error is that of the true distances to the neighbours found.",
    tuple(
        Case(
            f"k = {K}, d = {d}",
            partial(_search, d),
            WARM_TIME,
            (Speedup(factor, tuple(BRUTE_FORCE)),),
            multiply_adds=partial(_multiply_adds, d),
        )
        for d, factor in ((3, 3), (64, 1.3))
    ),
)

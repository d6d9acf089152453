"""Work in which the data rule out most pairs, beside the specialist for each."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import lazyein as le
from lazyein.backends.skipping.skipping import Skipping

from .. import data
from ..accuracy import relative_error, row_error, sampled_rows, worst
from ..meters import PEAK_MEMORY, WARM_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload

K, NEIGHBOURS = 10, 30
PYKDTREE, SCIPY, VESIN = "pykdtree", "SciPy k-d tree", "vesin"
PER_DOCUMENT = "scaled_dot_product_attention on each"

TENTH, UNLOOKING = "lazyein, a tenth of the points, as dense", "lazyein, with no look at the data"

Outcome = tuple[Tensor, Tensor, Tensor]  # the points, the weights and the result

DENSITY, CUTOFF = 0.8, 2.5
HEADS, FEATURES, DOCUMENT_LENGTHS = 4, 64, (64, 1024)

unlooking = mock.patch.object(Skipping, "run", lambda step, tensors: step._plain.run(tensors))


def nearest(x: Tensor) -> Tensor:
    return le.ein(lambda i, j: (x[i] - x[j]).norm()).topk(K, largest=False).indices


def nearest_error(x: Tensor, indices: Tensor | np.ndarray) -> float:
    """Compares distances rather than indices, since near ties may fall either way."""
    x, rows = x.double(), sampled_rows(len(x))
    found = (x[rows, None] - x[np.asarray(indices)[rows].astype(np.int64)]).norm(dim=-1)
    return relative_error(found, torch.stack([(x[i] - x).norm(dim=-1).topk(K, largest=False).values for i in rows]))


def nearest_workload(x: Tensor) -> Workload:
    def with_scipy() -> np.ndarray:
        tree = import_module("scipy.spatial").KDTree(x.numpy(), balanced_tree=False)  # its faster way to build
        return tree.query(x.numpy(), K, workers=torch.get_num_threads())[1]

    contenders = {
        LAZYEIN: partial(nearest, x),
        PYKDTREE: lambda: import_module("pykdtree.kdtree").KDTree(x.numpy()).query(x.numpy(), K)[1],
        SCIPY: with_scipy,
    }
    return Workload(contenders, partial(nearest_error, x))


def _nearest(points: Callable[[Settings], Tensor], settings: Settings) -> Workload:
    return nearest_workload(points(settings))


def _radius_graph(settings: Settings) -> Workload:
    n = settings.scaled(1_000_000)
    x, radius = data.uniform((n, 3))[0], (NEIGHBOURS / n * 3 / (4 * torch.pi)) ** (1 / 3)

    def with_vesin() -> np.ndarray:
        lists = import_module("vesin").NeighborList(cutoff=radius, full_list=True)
        return lists.compute(x.double().numpy(), np.eye(3), False, "P")[0].view(np.int64)

    def with_scipy() -> np.ndarray:
        tree = import_module("scipy.spatial").KDTree(x.numpy(), balanced_tree=False)
        pairs = tree.query_pairs(radius, output_type="ndarray")
        return np.concatenate([pairs, pairs[:, ::-1]])

    def error(pairs: Tensor | np.ndarray) -> float:
        """Of each point's sum of its neighbours' depths within the radius, which a pair at the edge does not change."""
        i, j = torch.as_tensor(pairs).unbind(1)
        chosen, exact = torch.isin(i, sampled_rows(n)), x.double()
        i, j = i[chosen], j[chosen]
        depths = exact.new_zeros(n).index_add(0, i, radius - (exact[i] - exact[j]).norm(dim=-1))
        return row_error(depths, n, lambda i: (radius - (exact[i] - exact).norm(dim=-1)).relu().sum() - radius)

    contenders = {
        LAZYEIN: lambda: le.ein(lambda i, j: ((x[i] - x[j]).norm() < radius) & (i != j)).nonzero(),
        VESIN: with_vesin,
        SCIPY: with_scipy,
    }
    return Workload(contenders, error)


def _potential(square: Tensor) -> Tensor:
    sixth = 1 / square**3
    return 4 * (sixth * sixth - sixth)


def _lennard_jones(settings: Settings) -> Workload:
    n = max(settings.scaled(100_000), 200)
    side, cells = (n / DENSITY) ** (1 / 3), int(np.ceil(n ** (1 / 3)))
    sites = torch.cartesian_prod(*[torch.arange(cells)] * 3)[data.uniform((cells**3,))[0].argsort()[:n]]
    x = ((sites + 0.4 + 0.2 * data.uniform((n, 3))[0]) * (side / cells)).requires_grad_()

    def pair(d: Tensor, is_other: Tensor) -> Tensor:
        square = (d - side * torch.round(d / side)).square().sum(-1)
        return torch.where(is_other & (square < CUTOFF**2), _potential(square), 0)

    def with_lazyein() -> Tensor:
        energy = le.ein(lambda i, j: pair(x[i] - x[j], i != j)).sum().evaluate() / 2
        return torch.autograd.grad(energy, x)[0]

    def with_vesin() -> Tensor:
        lists = import_module("vesin").NeighborList(cutoff=CUTOFF, full_list=False)
        pairs, shifts = lists.compute(x.detach().double().numpy(), side * np.eye(3), True, "PS", copy=False)
        i, j = torch.from_numpy(pairs.view(np.int64)).T.contiguous()
        d = x.index_select(0, j) - x.index_select(0, i) + side * torch.from_numpy(shifts).float()
        return torch.autograd.grad(_potential(d.square().sum(1)).sum(), x)[0]

    def exact(i: int) -> Tensor:
        others = x.detach().double()[torch.arange(n) != i]
        return torch.func.grad(lambda own: pair(own - others, torch.tensor(True)).sum())(x[i].detach().double())

    contenders = {LAZYEIN: with_lazyein, f"{VESIN} and torch": with_vesin}
    return Workload(contenders, lambda forces: row_error(forces, n, exact), 1e-4)


def _packed_attention(settings: Settings) -> Workload:
    n, (shortest, longest) = settings.size, DOCUMENT_LENGTHS
    doc = torch.repeat_interleave((shortest + (longest - shortest) * data.uniform((n // shortest,))[0]).long())[:n]
    lengths = doc.bincount().tolist()
    *inputs, weights = data.normal(*[(HEADS, n, FEATURES)] * 4)
    q, k, v = (x.requires_grad_() for x in inputs)

    def with_lazyein() -> Tensor:
        def score(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return torch.where((doc[i] == doc[j]) & (j <= i), torch.dot(q[h, i], k[h, j]) * FEATURES**-0.5, -torch.inf)

        return le.ein(score).softmax(-1) @ v

    def on_each(dtype: torch.dtype = torch.float32) -> Tensor:
        documents = zip(*(x.to(dtype)[None].split(lengths, 2) for x in inputs), strict=True)
        return torch.cat([scaled_dot_product_attention(*each, is_causal=True) for each in documents], 2)[0]

    def with_backward(attend: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        result = attend()
        return result, *torch.autograd.grad(result, inputs, weights.to(result.dtype))

    def error(results: tuple[Tensor, ...]) -> float:
        return worst(map(relative_error, results, (x.double() for x in with_backward(partial(on_each, torch.float64)))))

    contenders = {LAZYEIN: partial(with_backward, with_lazyein), PER_DOCUMENT: partial(with_backward, on_each)}
    return Workload(contenders, error, 1e-5)


def _tenfold(settings: Settings) -> Workload:
    def product(n: int) -> Callable[[], Outcome]:
        x, v = data.uniform((n, 3), (n,))
        x *= n ** (1 / 3)
        return lambda: (x, v, le.ein(lambda i, j: torch.exp(-((x[i] - x[j]) ** 2).sum())) @ v)

    n = settings.scaled(1_000_000)
    warm = dict.fromkeys((LAZYEIN, TENTH), product(n // 20))  # so that the memory of compiling is left out
    return Workload({LAZYEIN: product(n), TENTH: product(n // 10)}, _gaussian_error, preparations=warm)


def _gaussian_error(outcome: Outcome) -> float:
    x, v, result = outcome
    return row_error(result, len(x), lambda i: torch.exp(-(x[i].double() - x).square().sum(1)) @ v.double())


def _nothing_to_skip(settings: Settings) -> Workload:
    x, v = data.uniform((settings.size, 3), (settings.size,))

    def product() -> Outcome:
        return x, v, le.ein(lambda i, j: torch.exp(-((x[i] - x[j]) ** 2).sum())) @ v

    return Workload({LAZYEIN: product, UNLOOKING: unlooking(product)}, _gaussian_error)


def _case(name: str, build: Callable[[Settings], Workload], factor: float, *peers: str) -> Case:
    return Case(name, build, WARM_TIME, (Speedup(factor, peers),))


SUITE = Suite(
    "Skipping",
    "Times include building each tree or list. Only lazyein's radius graph is sorted. The documents have "
    f"{DOCUMENT_LENGTHS[0]} to {DOCUMENT_LENGTHS[1]} tokens, with {HEADS} heads of {FEATURES} features.",
    (
        _case(
            f"{K} nearest of 1,000,000 normal points",
            partial(_nearest, lambda settings: data.normal((settings.scaled(1_000_000), 3))[0]),
            3,
            PYKDTREE,
        ),
        _case(f"{K} nearest, bunny", partial(_nearest, lambda s: data.bunny(s.data)), 1.5, PYKDTREE, SCIPY),
        _case(
            f"{K} nearest, protein",
            partial(_nearest, lambda settings: data.protein(settings.data, settings.scaled(data.PROTEIN_ROWS))),
            1.5,
            PYKDTREE,
            SCIPY,
        ),
        _case("periodic Lennard-Jones forces, 100,000 atoms", _lennard_jones, 2, f"{VESIN} and torch"),
        _case("radius graph, 1,000,000 points", _radius_graph, 1.5, VESIN, SCIPY),
        _case("causal attention on packed documents, with backward", _packed_attention, 0.8, PER_DOCUMENT),
        _case("Gaussian product, 1,000,000 points", _tenfold, 1 / 13, TENTH),
        Case("its memory", _tenfold, PEAK_MEMORY, (Speedup(1 / 13, (TENTH,)),)),
        _case("Gaussian product with nothing to skip", _nothing_to_skip, 0.95, UNLOOKING),
    ),
)

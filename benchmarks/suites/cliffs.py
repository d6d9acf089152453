"""Work that is far from a small Gaussian kernel: complex numbers, wide features, long lists and sparse matrices."""

import math
from dataclasses import replace
from functools import cache, partial
from importlib import import_module

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import lazyein as le

from .. import data, jobs
from ..accuracy import relative_error, row_error, worst
from ..meters import FIRST_CALL_TIME, WARM_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from ..peers import BLOCKED, KEOPS, distance_factors, in_blocks, keops, keops_points

REAL, DENSE, SCIPY = f"{LAZYEIN}, real numbers", "dense torch", "SciPy"
PAIRS, WIDTH, SHARPNESS = 8192, 768, 10.0
QUERIES, ITEMS, SPARSE_ROWS, PER_ROW = 4096, 65_536, 1_000_000, 10


def _fourier_sum(settings: Settings) -> Workload:
    k, x, parts = data.normal((settings.size, 2), (settings.size, 2), (settings.size, 2))
    c = torch.view_as_complex(parts)

    def real(i: Tensor, j: Tensor) -> Tensor:
        phase, (a, b) = -math.tau * (k[i] @ x[j]), parts[j]
        return torch.stack([phase.cos() * a - phase.sin() * b, phase.sin() * a + phase.cos() * b])

    def by_keops() -> Tensor:
        frequencies, places = keops_points(k, x)
        return ((-math.tau * (frequencies | places)).exp1j() * keops().LazyTensor(c[None, :, None])).sum(1)[:, 0]

    def exact(i: int) -> Tensor:
        return torch.exp(-2j * math.pi * (x.double() @ k[i].double())) @ c.cdouble()

    contenders = {
        LAZYEIN: lambda: le.ein(lambda i, j: torch.exp(-2j * math.pi * (k[i] @ x[j]))) @ c,
        REAL: lambda: torch.view_as_complex(le.ein(real).sum(1).evaluate()),
        KEOPS: by_keops,
    }
    return Workload(contenders, lambda result: row_error(result, len(k), exact), 1e-5)


def _contrastive_step(a: Tensor, b: Tensor, is_lazy: bool, **options: int) -> tuple[Tensor, ...]:
    a, b, labels = a.detach().requires_grad_(), b.detach().requires_grad_(), torch.arange(len(a))
    with le.options(**options):
        logits = le.ein(lambda i, j: SHARPNESS * (a[i] @ b[j])) if is_lazy else SHARPNESS * a @ b.T
        loss = F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)
        loss = loss.evaluate() if is_lazy else loss
    return loss.detach(), *torch.autograd.grad(loss, (a, b))


@cache
def _embeddings(n: int) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    a, b = map(F.normalize, data.normal((n, WIDTH), (n, WIDTH)))
    return a, b, _contrastive_step(a.double(), b.double(), False)


def _contrastive(is_tight: bool, settings: Settings) -> Workload:
    a, b, exact = _embeddings(settings.scaled(PAIRS))
    options = {"max_memory": max(3 * len(a) ** 2, 8 * a.nbytes)} if is_tight else {}
    contenders = {
        LAZYEIN: partial(_contrastive_step, a, b, True, **options),
        DENSE: partial(_contrastive_step, a, b, False),
    }
    return Workload(contenders, lambda found: worst(map(relative_error, found, exact)), 1e-5)


def _nearest(k: int, d: int, settings: Settings) -> Workload:
    x, y = data.normal((settings.scaled(QUERIES), d), (settings.scaled(ITEMS), d))
    k = min(k, len(y))

    def blocked() -> Tensor:
        left, right = distance_factors(x, y)
        return in_blocks(lambda rows: (rows @ right).topk(k, largest=False).values, left, len(y) // 4)

    def exact(i: int) -> Tensor:
        return (x[i].double() - y.double()).square().sum(1).topk(k, largest=False).values

    contenders = {
        LAZYEIN: lambda: le.ein(lambda i, j: (x[i] - y[j]).square().sum()).topk(k, largest=False).values,
        BLOCKED: blocked,
    }
    return Workload(contenders, lambda result: row_error(result, len(x), exact))


def _mixture(settings: Settings) -> Workload:
    work = jobs.workload(next(job for job in jobs.JOBS if "full covariances" in job.name), settings)
    calls = {name: work.contenders[name] for name in (jobs.PLAIN, BLOCKED)}
    return replace(work, contenders={LAZYEIN: work.contenders[f"{LAZYEIN}, solve"], **calls})


def _sparse_product(is_wrapped_once: bool, settings: Settings) -> Workload:
    n, random = settings.scaled(SPARSE_ROWS), np.random.default_rng(0)
    A = import_module("scipy.sparse").random_array((n, n), density=min(PER_ROW / n, 1), format="csr", rng=random)
    v, wrapped = torch.from_numpy(random.normal(size=n)), le.lazify(A)
    contenders = {LAZYEIN: lambda: (wrapped if is_wrapped_once else le.lazify(A)) @ v, SCIPY: lambda: A @ v.numpy()}
    exact = torch.from_numpy(A.tocoo() @ v.numpy())
    return Workload(contenders, lambda result: relative_error(torch.as_tensor(result), exact), 1e-14)


def _first_attention(settings: Settings) -> Workload:
    inputs = data.normal(*[(4, settings.scaled(1024), 64)] * 3)

    def step(is_lazy: bool, dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
        q, k, v = (tensor.detach().to(dtype).requires_grad_() for tensor in inputs)
        scores = le.ein(lambda h, i, j: q[h, i] @ k[h, j] / 8) if is_lazy else q @ k.mT / 8
        return torch.autograd.grad((scores.softmax(-1) @ v).square().sum(), (q, k, v))

    return Workload(
        {LAZYEIN: partial(step, True)},
        lambda found: worst(map(relative_error, found, step(False, torch.float64))),
        1e-5,
    )


SUITE = Suite(
    "Cliffs",
    f"The contrastive loss is both ways, and its tight budget is three quarters of the logits. The nearest are of "
    f"{ITEMS:,} points, for {QUERIES:,} queries. The sparse matrix has {SPARSE_ROWS:,} rows of {PER_ROW} entries, in "
    "float64. The first call is in a fresh process, on 4 heads × 1,024 tokens × 64 features.",
    (
        Case("Non-uniform Fourier sum", _fourier_sum, WARM_TIME, (Speedup(30, (KEOPS,)), Speedup(1 / 1.2, (REAL,)))),
        *(
            Case(
                f"Contrastive loss, {PAIRS:,} × {WIDTH}, with backward{remark}",
                partial(_contrastive, bool(remark)),
                WARM_TIME,
                (Speedup(factor, (DENSE,)),),
            )
            for remark, factor in (("", 0.9), (", tight budget", 0.7))
        ),
        *(
            Case(f"{k:,} nearest, d = {d}", partial(_nearest, k, d), WARM_TIME, (Speedup(1.5, (BLOCKED,)),))
            for d in (3, 64)
            for k in (100, 500, 2000)
        ),
        Case("Mixture with full covariances", _mixture, WARM_TIME, (Speedup(2, (jobs.PLAIN, BLOCKED)),)),
        Case("SciPy CSR matrix times a vector", partial(_sparse_product, True), WARM_TIME, (Speedup(0.8, (SCIPY,)),)),
        Case("The same, wrapped in each call", partial(_sparse_product, False), WARM_TIME, (Speedup(0.8, (SCIPY,)),)),
        Case("First call of attention, with backward", _first_attention, FIRST_CALL_TIME, limit=1.0),
    ),
)

"""Work under a memory budget: the memory that it really takes, and the time that the budget costs."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import relative_error, row_error
from ..kernels import GAUSSIAN
from ..meters import ONE_RUN_TIME, PEAK_MEMORY, WARM_TIME
from ..model import LAZYEIN, Case, Meter, Settings, Speedup, Suite, Workload

BUDGETS = (64e6, 640e6)
SLACK = 32e6
UNBOUNDED = "lazyein, default budget"

Work = tuple[Callable[[], Any], Callable[[Any], float]]  # The call, and the error of its result.


def _product(settings: Settings) -> Work:
    n = settings.scaled(50_000)
    x, v = data.normal((n, 3), (n, 8))
    return lambda: GAUSSIAN.lazy(x, x) @ v, partial(
        row_error, n=n, oracle=lambda i: GAUSSIAN.exact_row(x, i) @ v.double()
    )


def _mlp(settings: Settings) -> Work:
    """A layer norm this wide keeps it from being fused."""
    torch.manual_seed(0)
    (x,) = data.normal((settings.scaled(1_000), 4))
    layers = torch.nn.Linear(4, 48), torch.nn.LayerNorm(48), torch.nn.Tanh(), torch.nn.Linear(48, 1)
    mlp = torch.nn.Sequential(*layers)

    def gradient() -> Tensor:
        loss = le.ein(lambda i, j: mlp(x[i] - x[j])[0]).sum(1).evaluate().square().sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(mlp.parameters()))])

    def error(found: Tensor) -> float:
        mlp.double()
        for row in x.double():
            mlp(row - x.double()).sum().square().backward()
        exact = torch.cat([parameter.grad.flatten() for parameter in mlp.parameters()])
        mlp.float().zero_grad()
        return relative_error(found, exact)

    return gradient, error


def _diagonal(settings: Settings) -> Work:
    (x,) = data.normal((settings.scaled(50_000), 3))

    def call() -> Tensor:
        kernel = GAUSSIAN.lazy(x, x)
        return (kernel @ kernel).diagonal().evaluate()

    return call, partial(row_error, n=len(x), oracle=lambda i: GAUSSIAN.exact_row(x, i).square().sum())


def _solve(settings: Settings) -> Work:
    n = settings.scaled(20_000)
    x, b = data.normal((n, 3), (n,))

    def residual(solution: Tensor) -> float:
        product = torch.stack([GAUSSIAN.exact_row(x, i) @ solution.double() for i in range(n)])
        return relative_error(product + solution, b.double())

    return lambda: le.linalg.solve(GAUSSIAN.lazy(x, x) + le.eye(n), b, assume="pos"), residual


def _save(settings: Settings) -> Work:
    (x,) = data.normal((settings.scaled(50_000), 3))

    def call() -> Any:
        folder = tempfile.TemporaryDirectory()
        GAUSSIAN.lazy(x, x).save(Path(folder.name, "kernel.npy"))
        return folder

    def error(folder: Any) -> float:
        with folder:
            saved = torch.from_numpy(np.load(Path(folder.name, "kernel.npy"), mmap_mode="c"))
            return row_error(saved, len(x), partial(GAUSSIAN.exact_row, x))

    return call, error


def _workload(build: Callable[[Settings], Work], budget: float, compared: bool, settings: Settings) -> Workload:
    call, error = build(settings)

    def bounded() -> Any:
        with le.options(max_memory=budget):
            return call()

    def warm_up() -> None:
        """The same work on a few hundred points, so that the process has loaded and compiled what it needs."""
        with le.options(backend="tiled" if build is _mlp else "llvm"):
            build(Settings(size=Settings.size // 50))[0]()

    contenders = {LAZYEIN: bounded} | ({UNBOUNDED: call} if compared else {})
    return Workload(contenders, error, 1e-4, dict.fromkeys(contenders, warm_up))


def _cases(name: str, build: Callable[[Settings], Work], timer: Meter = WARM_TIME) -> list[Case]:
    cases = []
    for budget in BUDGETS:
        title = f"{name}, {budget / 1e6:.0f} MB"
        cases.append(
            Case(f"{title}: memory", partial(_workload, build, budget, False), PEAK_MEMORY, limit=budget + SLACK)
        )
        cases.append(
            Case(f"{title}: time", partial(_workload, build, budget, True), timer, (Speedup(1 / 1.5, (UNBOUNDED,)),))
        )
    return cases


SUITE = Suite(
    "Budgets",
    "Memory is the peak growth in resident memory of a fresh process, watched from outside, after a small run of the "
    f"same work has loaded LLVM and torch's own kernels. It may exceed the budget by {SLACK / 1e6:.0f} MB.",
    (
        *_cases("Gaussian product, n = 50,000, 8 columns", _product),
        *_cases("MLP over 1,000 × 1,000 pairs, with backward", _mlp),
        *_cases("(K @ K).diagonal(), n = 50,000", _diagonal),
        *_cases("Solve, n = 20,000", _solve),
        *_cases("Saving 10 GB", _save, ONE_RUN_TIME),
    ),
)

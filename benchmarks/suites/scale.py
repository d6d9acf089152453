"""Work that outgrows one process: saving to disk, several ranks, and long runs."""

import os
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import relative_error, row_error
from ..kernels import GAUSSIAN
from ..meters import ONE_RUN_TIME, PEAK_MEMORY, WARM_TIME
from ..model import LAZYEIN, Case, Meter, Reading, Settings, Speedup, Suite, Workload
from ..peers import distance_factors

BLOCK_BYTES = 16 * 2**20
WRITING, COMPUTING, DASK = "writing the bytes alone", "lazyein, computing alone", "Dask"
ONE_RANK = "lazyein, 1 rank"


def _saving(settings: Settings) -> Workload:
    (x,) = data.normal((settings.scaled(50_000), 3))
    n = len(x)
    rows = max(BLOCK_BYTES // (4 * n), 1)

    def to_disk(write: Callable[[Path], Any]) -> Callable[[], Any]:
        def call() -> Any:
            folder = tempfile.TemporaryDirectory()
            write(Path(folder.name, "kernel.npy"))
            with Path(folder.name, "kernel.npy").open("rb") as file:
                os.fsync(file.fileno())
            return folder

        return call

    def write_alone(path: Path) -> None:
        block = np.random.default_rng(0).random((rows, n), np.float32)
        with path.open("wb") as file:
            for start in range(0, n, rows):
                file.write(block[: n - start].data)

    def compute_alone() -> Tensor:
        for _, block in GAUSSIAN.lazy(x, x).blocks():
            last = block
        return last[-1]

    def by_dask(path: Path) -> None:
        array, (left, right) = import_module("dask.array"), (part.numpy() for part in distance_factors(x, x))
        points = array.from_array(left, (rows, -1))
        squares = points.map_blocks(lambda part: part @ right, chunks=(points.chunks[0], n), dtype=np.float32)
        out = np.lib.format.open_memmap(path, "w+", np.float32, (n, n))
        array.store(array.exp(-0.5 * squares), out, lock=False)
        out.flush()

    def error(result: Any) -> float:
        if isinstance(result, Tensor):
            return relative_error(result, GAUSSIAN.exact_row(x, n - 1))
        with result:
            path = Path(result.name, "kernel.npy")
            if path.stat().st_size == 4 * n * n:  # No header, so these are the bytes alone.
                return 0.0
            return row_error(torch.from_numpy(np.load(path, mmap_mode="c")), n, lambda i: GAUSSIAN.exact_row(x, i))

    contenders = {
        LAZYEIN: to_disk(lambda path: GAUSSIAN.lazy(x, x).save(path)),
        WRITING: to_disk(write_alone),
        COMPUTING: compute_alone,
        DASK: to_disk(by_dask),
    }
    # A file system's first large file after a pause takes several times as long, so each is written once before.
    return Workload(contenders, error, preparations={name: contenders[name] for name in (LAZYEIN, WRITING)})


def _rank(rank: int, count: int, n: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=count)
    x, v = data.normal((n, 3), (n, 1))
    y, times = x.clone(), []
    with le.options(group=dist.group.WORLD):
        for _ in range(6):
            start = time.perf_counter()
            product = GAUSSIAN.lazy(x, y) @ v
            times.append(time.perf_counter() - start)
    if rank == 0:
        torch.save(
            (min(times), row_error(product, n, lambda i: GAUSSIAN.exact_row(x, i) @ v.double())),
            Path(folder, "reading"),
        )
    dist.destroy_process_group()


def _ranks(settings: Settings) -> Workload:
    def launch(count: int) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_rank, (count, settings.scaled(50_000), folder), count)
            return torch.load(Path(folder, "reading"))

    return Workload({LAZYEIN: lambda: launch(2), ONE_RANK: lambda: launch(1)}, lambda reading: reading[1])


def _time_that_it_reports(build: Callable[[], Workload], contender: str) -> Reading:
    return Reading(*build().prepare(contender)())


def _changing_sizes(settings: Settings) -> Workload:
    x, v = data.normal((400, 3), (400, 1))

    def evaluations(start: int, count: int) -> float:
        for number in range(start, start + count):
            n, m = 100 + number % 300, 100 + number // 300
            product = GAUSSIAN.lazy(x[:n], x[:m]) @ v[:m]
        return relative_error(product, GAUSSIAN(x[:n, None].double(), x[:m]) @ v[:m].double())

    first, then = settings.scaled(5_000), settings.scaled(10_000)
    return Workload({LAZYEIN: lambda: evaluations(first, then)}, float, 1e-5, {LAZYEIN: lambda: evaluations(0, first)})


SUITE = Suite(
    "Scale",
    "Saves end with an fsync, and are judged beside writing alone, which is slower than computing. Ranks have one "
    "thread each and talk over Gloo. Their two sides are separate tensors, since only a single rank would use "
    "symmetry. The long run follows 5,000 evaluations that fill the bounded caches.",
    (
        Case("Saving a 10 GB Gaussian kernel", _saving, ONE_RUN_TIME, (Speedup(0.7, (WRITING,)),)),
        Case(
            "Gaussian product, n = 50,000, on 2 ranks",
            _ranks,
            Meter(_time_that_it_reports, WARM_TIME.show),
            (Speedup(1.7, (ONE_RANK,)),),
        ),
        Case("10,000 evaluations of new sizes: memory added", _changing_sizes, PEAK_MEMORY, limit=10e6),
    ),
)

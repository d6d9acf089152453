"""Use from several threads, and from forked and spawned processes."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, randn
from tests.support.kernels import dense_gaussian, gaussian, gaussian_product

# Turns a hang into a failure; no healthy run comes near it.
PATIENCE = 180


class Products(torch.utils.data.Dataset):
    def __init__(self, jobs):
        self.jobs = jobs

    def __len__(self):
        return len(self.jobs)

    def __getitem__(self, position):
        return gaussian_product(*self.jobs[position]).tolist()


def job(features, backend):
    """Arguments for a product large enough to be shared among threads, and its right result."""
    x, y, v = randn(900, features), randn(1100, features), randn(1100, 1)
    return (x.numpy(), y.numpy(), v.numpy(), backend), dense_gaussian(x, y) @ v


@pytest.mark.parametrize("name", ["llvm", "tiled"])
def test_eight_threads_compile_and_run_at_once(name):
    barrier = threading.Barrier(8)
    points = [randn(300 + number, 1 + number % 2) for number in range(8)]

    def work(x):
        barrier.wait(PATIENCE)
        with le.options(backend=name):
            return le.ein(lambda i, j: torch.cos(x[i] - 3 * x[j]).amax()).sum(1).evaluate()

    with ThreadPoolExecutor(8) as pool:
        for x, result in zip(points, pool.map(work, points, timeout=PATIENCE), strict=True):
            assert_matches(result, torch.cos(x[:, None] - 3 * x).amax(-1).sum(1))


def test_threads_share_one_lazy_tensor():
    x, vectors = randn(600, 2), randn(8, 600)
    lazy = gaussian(x, x)

    def work(v):
        with le.options(backend="llvm"):
            return lazy @ v

    with ThreadPoolExecutor(8) as pool:
        assert_matches(torch.stack(list(pool.map(work, vectors, timeout=PATIENCE))), vectors @ dense_gaussian(x, x))


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_thread_count_gives_the_result(threads):
    arguments, expected = job(2, "llvm")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_matches(torch.from_numpy(gaussian_product(*arguments)), expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_loader_worker_runs_inherited_and_new_kernels():
    jobs, expected = zip(job(2, "llvm"), job(6, "llvm"), job(2, "tiled"), strict=True)
    gaussian_product(*jobs[0])  # so that the child inherits a kernel, and threads that no longer exist
    loader = torch.utils.data.DataLoader(
        Products(jobs), batch_size=None, num_workers=1, multiprocessing_context="fork", timeout=PATIENCE
    )
    for result, wanted in zip(loader, expected, strict=True):
        assert_matches(torch.tensor(result, dtype=torch.float64), wanted)


def test_spawned_process_runs_a_kernel():
    arguments, expected = job(2, "llvm")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply_async(gaussian_product, arguments).get(PATIENCE)
    assert_matches(torch.from_numpy(result), expected)

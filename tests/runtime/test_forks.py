"""A child runs kernels although its parent's OpenMP threads are gone."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, torch

def work():
    import lazyein as le
    torch.set_num_threads(2)
    y = x[:100]
    total = le.ein(lambda i, j: (x[i] * x[i] - y[j]).abs()).sum(1).evaluate(backend="llvm")
    assert total[:50].tolist() == (x[:50, None] ** 2 - y).abs().sum(1).tolist()
    r = le.ein(lambda i, j: (x[i] - y[j]).abs())
    assert r.topk(2, largest=False).values[:50].tolist() == [[0, 0]] * 50
    assert (r[:, :7] == 0).nonzero()[-1].tolist() == [len(x) - 1, (len(x) - 1) % 7]
    assert torch.get_num_threads() == 2

def in_child(function):
    if not (child := os.fork()):
        signal.alarm(100)
        function()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

torch.set_num_threads(2)
x = torch.arange(400_000) % 7.0  # in parallel
in_child(lambda: (work(), in_child(lambda: work())))

import lazyein
in_child(lambda: (work(), x.sin(), in_child(lambda: work())))
x.sin()
loader = torch.utils.data.DataLoader(
    [0], num_workers=1, collate_fn=lambda _: work() or 1, multiprocessing_context="fork", timeout=100
)
assert list(loader) == [1]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and GNU's OpenMP")
def test_child_runs_a_kernel_after_its_parent_ran_only_torch():
    subprocess.run([sys.executable, "-W", "ignore", "-c", SCRIPT], check=True, timeout=400)

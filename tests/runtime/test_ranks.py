"""Work shared by real processes, over Gloo on the loopback interface."""

import datetime
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import lazyein as le
from lazyein.runtime import execution
from lazyein.runtime.ranks import Ranks
from tests.support.checks import grid, randn
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.skipping import forced


def launch(scenario, count, folder):
    """The exit code of each rank. A failed assertion gives 1, and a hang None."""
    spawn = torch.multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=as_rank, args=(scenario, rank, count, folder)) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def as_rank(scenario, rank, count, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store, patience = f"file://{folder}/store", datetime.timedelta(seconds=600)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count, timeout=patience)
    with le.options(group=dist.group.WORLD):
        scenario(rank, folder)
    os._exit(0)


def assert_shared(operation, lazy, dense, inputs=()):
    shares = []
    run_shared = execution.run_shared
    execution.run_shared = lambda *args: shares.append(args) or run_shared(*args)
    result, expected = operation(lazy), operation(dense)
    result = result.evaluate() if isinstance(result, le.LazyTensor) else result
    torch.testing.assert_close(result, expected)
    forward = len(shares)
    assert forward
    if inputs and expected.requires_grad:
        weights = torch.randn_like(expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, inputs, weights, retain_graph=True) for y in (result, expected))
        )
    execution.run_shared = run_shared
    return len(shares) - forward


def computes_everything(rank, folder):
    x, y, v, bias = (randn(*shape, requires_grad=True) for shape in [(211, 2), (3001, 2), (3001, 3), (40,)])
    lazy, dense = gaussian(x, y), dense_gaussian(x, y)
    assert assert_shared(lambda k: k @ v, lazy, dense, [x, y, v]), "the backward pass is shared too"
    for rows in (slice(None), slice(2)):  # With two rows, the ranks split the reduced axis and merge.
        for operation in (
            lambda k: k.softmax(-1) @ v,
            lambda k: k.logsumexp(1),
            lambda k: k.amax(1),
            lambda k: k.argmin(1),
            lambda k: k.sum(),
        ):
            assert_shared(operation, lazy[rows], dense[rows], [x, y])
    assert_shared(lambda k: k.topk(3).values, lazy, dense, [x, y])

    i, j = grid(211, 3001)
    banded = le.ein(lambda i, j: torch.where((j >= i) & (j - i < 40), bias[j - i] * lazy[i, j], 0))
    dense_banded = torch.where((j >= i) & (j - i < 40), bias[(j - i).clamp(0, 39)] * dense, 0)
    assert_shared(lambda k: k @ v, banded, dense_banded, [bias, x])

    with forced() as seen, le.options(backend="llvm"):
        assert_shared(lambda k: torch.where(k > 0.98, k, 0) @ v, lazy, dense, [x, y, v])
    assert max(seen.skipped) > 0.25

    lazy.save(folder / "k.npy", max_memory="2MB")
    np.testing.assert_allclose(np.load(folder / "k.npy"), dense.detach())

    points, b = randn(600, 2), randn(600)
    with le.options(max_memory="1MB"):
        solution = le.linalg.solve(gaussian(points, points) + le.eye(600, dtype=b.dtype), b, assume="pos")
    torch.testing.assert_close(dense_gaussian(points, points) @ solution + solution, b, rtol=1e-5, atol=1e-6)


def disagrees(rank, folder):
    x = randn(300, 2)
    kernel = gaussian(x, x)
    with pytest.raises(le.LazyEinError, match="different expressions"):
        (kernel.sin() if rank else kernel.cos()).sum(1).evaluate()
    with pytest.raises(le.LazyEinError, match="different inputs"):
        gaussian(x, x + rank).sum(1).evaluate()
    with pytest.raises(le.LazyEinError, match="different inputs"):
        gaussian(x[:250], torch.cat([x[:150], x[150:250] + rank])).sum(1).evaluate()
    with pytest.raises(le.LazyEinError if rank else FileNotFoundError):
        kernel.save(folder / "missing" / "k.npy")
    torch.testing.assert_close(kernel.sum(1).evaluate(), dense_gaussian(x, x).sum(1))


def loses_a_rank(rank, folder):
    x = randn(300, 2)
    if rank == 1:
        execution.run_shared = lambda *args: os._exit(7)
    with pytest.raises(le.LazyEinError, match="died"):
        gaussian(x, x).sum(1).evaluate()


@pytest.mark.parametrize("count", [pytest.param(2, marks=pytest.mark.thorough), 3])
def test_ranks_share_products_reductions_gradients_solves_and_saves(count, tmp_path):
    assert launch(computes_everything, count, tmp_path) == [0] * count


def test_ranks_that_disagree_all_get_an_error_and_can_go_on(tmp_path):
    assert launch(disagrees, 2, tmp_path) == [0, 0]


def test_dead_rank_ends_in_an_error(tmp_path):
    assert launch(loses_a_rank, 3, tmp_path) == [0, 7, 0]


@pytest.mark.parametrize(
    ("backends", "device"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu"), ("cpu:gloo,cuda:gloo", "cpu")]
)
def test_messages_go_through_a_device_that_the_group_serves(backends, device, monkeypatch):
    answers = {"get_rank": 0, "get_world_size": 2, "get_backend": "undefined", "get_backend_config": backends}
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda group, answer=answer: answer)
    assert Ranks(None)._device.type == device


@pytest.mark.parametrize(
    ("backends", "inputs", "bound", "expected"),
    [
        ("cuda:nccl", "cuda:3", None, "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cuda:1", None, "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda:1", "cpu"),
        ("cpu:gloo", "cuda:1", None, "cpu"),
        ("cuda:nccl", "cpu", "cuda:2", "cuda:2"),
    ],
)
def test_buffers_go_on_the_device_of_the_inputs(backends, inputs, bound, expected, monkeypatch):
    for name, answer in {"get_rank": 0, "get_world_size": 2, "get_backend_config": backends}.items():
        monkeypatch.setattr(dist, name, lambda group, answer=answer: answer)
    group = SimpleNamespace(bound_device_id=bound and torch.device(bound))
    assert Ranks(group, torch.device(inputs))._device == torch.device(expected)


def test_group_must_be_a_process_group():
    with pytest.raises(TypeError, match="process group"), le.options(group=2):
        pass

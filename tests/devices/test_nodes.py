"""Every node and the operations on it, and lazy tensors that have no device of their own."""

import copy
import os
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import lazyein as le
from lazyein._options import Options, use_options
from lazyein.lazy import KroneckerLazyTensor, MatmulLazyTensor
from tests.devices.device import DEVICE, assert_same, on_stand_in, there
from tests.support.checks import cases, dense, grid, randn
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import NODES

N = 6
ROWS, COLUMNS = torch.tensor([[3], [0], [-1]]), torch.tensor([[1, 1, 4, 0]])


def ramp(a, *shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel(), dtype=a.dtype, device=a.device).view(shape).sin()


def identity(a):
    return (le if isinstance(a, le.LazyTensor) else torch).eye(max(a.shape), dtype=a.dtype)[: len(a), : a.shape[1]]


OPERATIONS = {
    "product": lambda a: a @ ramp(a, a.shape[1], 2),
    "whole": lambda a: a,
    "product from the left": lambda a: ramp(a, N) @ a,
    "plus an identity": lambda a: (a + 0.5 * identity(a)) @ ramp(a, a.shape[1]),
    "lists": lambda a: a[[0, 2], [1, 3]],
    "indices of two axes": lambda a: a[ROWS, COLUMNS] @ ramp(a, 4),
    "rows": lambda a: a[ROWS[:, 0]] @ ramp(a, a.shape[1]),
    "mask": lambda a: a[torch.arange(N) % 2 == 0, 1:],
    "indices on the device": lambda a: a[:, COLUMNS[0].to(a.device)].sum(1),
    "slices": lambda a: a[1:5, ::2],
    "diagonal": lambda a: a.diagonal(),
    "scalar from the CPU": lambda a: (a * torch.tensor(1.5) + torch.tensor(2.0)).sum(0),
    "batch": lambda a: a.expand(2, -1, -1).mT @ ramp(a, 2, N, 3),
    "softmax": lambda a: a.softmax(1) @ ramp(a, a.shape[1]),
    "statistics": lambda a: a.logsumexp(0) + a.var(0) + a.norm(dim=0),
    "top": lambda a: (a + ramp(a, *a.shape)).topk(2).values,
    "extreme": lambda a: (a + ramp(a, *a.shape)).min(0).indices,
    "nonzero": lambda a: (a > 0.1).nonzero(),
    "sparse": lambda a: a.detach().to_sparse().values(),
    "joined": lambda a: torch.cat([a, identity(a)]).mT @ ramp(a, 2 * N),
    "rearranged": lambda a: a.flip(0).roll(2, 1).tril().flatten(),
    "loss": lambda a: F.cross_entropy(a, torch.arange(N, device=a.device)),
    "complex": lambda a: (a * 1j).exp().sum(1),
    "square": lambda a: (a @ a.mT).trace(),
}


@cases("build", NODES)
def test_node_under_the_operations(build):
    """Each node takes the first and a few of the others, unless LAZYEIN_EXAMPLES asks for all."""
    lazy, expected, inputs = build()
    lazy, (first, *others) = lazy.to(DEVICE), OPERATIONS.values()
    step = 1 if "LAZYEIN_EXAMPLES" in os.environ else 7
    for number, operation in enumerate([first, *others[list(NODES.values()).index(build) % step :: step]]):
        with le.options(backend="dense" if number % 2 else "tiled"):
            assert_same(operation(lazy), operation(expected), inputs, 1e-9)


class Hilbert(le.LazyTensor):
    def _size(self):
        return N, N

    def _get_indices(self, row, col):
        return 1 / (row + col + 1).double()


def formula(f):
    return le.ein(f, shape=(N, N)), f(*grid(N, N))


def eyes(change):
    return tuple(change(module.eye(N, dtype=torch.float64)) for module in (le, torch))


PORTABLE = {
    "identity": lambda: eyes(lambda a: a),
    "scaled identity": lambda: eyes(lambda a: a * torch.tensor(0.3) / 2),
    "permutation": lambda: eyes(lambda a: a[[1, 0, 2, 5, 4, 3]]),
    "rearranged identity": lambda: eyes(lambda a: a[ROWS.repeat(2, 1), torch.arange(N)].float().double()),
    "copy": lambda: eyes(lambda a: copy.deepcopy(2 * a)),
    "zeros": lambda: eyes(lambda a: torch.kron(a, a)[:N, :N] + a[:3, 3:].sum()),
    "formula": lambda: formula(lambda i, j: (i * j + i).double().cos()),
    "Toeplitz formula": lambda: formula(lambda i, j: 0.5 ** (i - j).abs().double()),
    "user's node": lambda: (Hilbert(), 1 / (sum(grid(N, N)) + 1).double()),
}


def entrywise(a, b):
    return le.ein(lambda i, j: a[i, j] + b[j, i].cos()) if isinstance(a, le.LazyTensor) else a + b.mT.cos()


def by_constructors(a, b):
    if isinstance(a, le.LazyTensor):
        return KroneckerLazyTensor(a, MatmulLazyTensor(b, a))
    return torch.kron(a, b @ a)


COMBINATIONS = {
    "sum": lambda a, b: (a - b) @ ramp(b, N),
    "Hadamard product": lambda a, b: a * b,
    "product with a tensor": lambda a, b: a @ dense(b) + dense(b) @ a,
    "mask": lambda a, b: b.masked_fill(a > 0.4, 0) + torch.where(a > 0.1, b, other=a),
    "scalar": lambda a, b: a * dense(b).sum(),
    "index": lambda a, b: a[:, torch.arange(N, device=b.device).flip(0)],
    "as an index": lambda a, b: b[(a > 0.4).long(), 2],
    "blocks": lambda a, b: torch.block_diag(a, torch.cat([b, a])),
    "einsum": lambda a, b: torch.einsum("ij,ij->j", a, b),
    "index function": entrywise,
    "constructors": by_constructors,
    "solve": lambda a, b: torch.linalg.solve(a + 9 * identity(a), dense(b)),
    "right-hand side": lambda a, b: torch.linalg.solve(b + identity(b), a),
}


@cases("build", PORTABLE)
def test_tensor_without_data_takes_the_device_of_what_it_meets(build):
    (a, dense_a), x = build(), randn(N, 2, requires_grad=True)
    b, dense_b = gaussian(*there(x, x)), dense_gaussian(x, x)
    is_all = "LAZYEIN_EXAMPLES" in os.environ or build is PORTABLE["identity"]
    step = 1 if is_all else 4
    for combine in list(COMBINATIONS.values())[list(PORTABLE.values()).index(build) % step :: step]:
        assert_same(combine(a, b), combine(dense_a, dense_b), [x], 1e-7)
    assert_same(le.evaluate(a, b)[0], dense_a)
    assert a.evaluate().is_cpu


def test_identity_that_has_moved_keeps_its_structure():
    A = le.lazify(torch.ones(1, 1, device=DEVICE)) * le.eye(10**12)
    assert max(tensor.untyped_storage().nbytes() for tensor in A._tensors()) <= 4


@pytest.mark.parametrize("other", [le.eye(N, device="cpu"), le.diag(torch.ones(N)), torch.ones(N, N)])
def test_data_on_the_cpu_are_refused(other):
    with pytest.raises(RuntimeError, match="different devices"):
        gaussian(*there(torch.ones(N, 2)) * 2) + other


def test_lists_and_cpu_indices_in_an_index_function():
    x, order, is_kept = randn(N, 3, requires_grad=True), torch.randperm(N), torch.tensor([True, False, True])
    [y] = there(x)
    assert_same(le.ein(lambda i: y[i][[0, 2]] * y[i][is_kept]), x[:, [0, 2]] ** 2, [x])
    lazy = le.ein(lambda i, j: torch.dot(y[order[i]], y[j]))
    assert_same(lazy, x[order] @ x.T, [x])
    order[0] = 1
    with pytest.raises(le.StaleTensorError):
        lazy.evaluate()


def test_index_out_of_range_is_an_error():
    K = gaussian(*there(randn(N, 2)) * 2)
    for key in ([0, N], ([0], [N]), torch.tensor([[N]], device=DEVICE)):
        with pytest.raises(IndexError):
            K[key]


def test_jit_moves_an_identity_too():
    step = le.jit(lambda x, s: (gaussian(x, x) + s * le.eye(len(x), dtype=x.dtype)) @ x)
    for n in (5, 9):
        x, s = randn(n, 2, requires_grad=True), randn()
        assert_same(step(*there(x), s), dense_gaussian(x, x) @ x + s * x, [x])


def test_ranks_exchange_buffers_on_the_device_of_the_inputs(monkeypatch, tmp_path):
    """Two ranks that have the same share, in a group that serves only this kind of device."""
    used = []

    def all_gather(received, own, group, async_op):
        used.extend(buffer.copy_(own).device for buffer in (own, *received))
        return SimpleNamespace(is_completed=lambda: True, wait=lambda: None)

    answers = {"get_rank": 0, "get_world_size": 2, "get_backend_config": f"{DEVICE.type}:nccl"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.distributed, name, lambda group, answer=answer: answer)
    monkeypatch.setattr(torch.distributed, "all_gather", all_gather)
    group = SimpleNamespace(size=lambda: 2, bound_device_id=torch.device("meta"))  # which stands for another card
    x = randn(100, 2).repeat(2, 1)
    with use_options(Options(group=group)):
        sums = gaussian(*there(x, x)).sum(1)
        assert_same(sums, dense_gaussian(x, x).sum(1))
        sums.save(tmp_path / "sums.npy")
    assert set(used) == {DEVICE}


@on_stand_in
def test_stand_in_refuses_what_cuda_does():
    [x] = there(randn(3))
    assert (x * torch.tensor(2.0))[torch.tensor([0, 1])].device == DEVICE
    for mix in (torch.add, torch.dot, lambda a, b: torch.cat([a, b]), lambda a, b: a.gather(0, b.long())):
        with pytest.raises(RuntimeError, match="same device"):
            mix(x, torch.zeros(3, dtype=x.dtype))

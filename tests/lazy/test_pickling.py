"""What a pickle or a deep copy of a lazy tensor holds, and what it opens as."""

import copy
import pickle
import threading

import pytest
import torch

import lazyein as le
from lazyein.dag import pickling
from lazyein.dag.node import walk
from lazyein.lazy import DiagLazyTensor
from tests.support.checks import assert_matches, cases, randn
from tests.support.nodes import NODES, RunningSum
from tools.store_pickles import examples

CLONES = {"pickle": lambda lazy: pickle.loads(pickle.dumps(lazy)), "deepcopy": copy.deepcopy}
KEPT = torch.tensor([True, False, True, True, False, True])
DERIVATIONS = [
    lambda a: a,
    lambda a: a.mT,
    lambda a: a[KEPT, None, 1::2],
    lambda a: a[[-1, 0], [2, -2]],
    lambda a: a[True, 4:2],
    lambda a: a[None].expand(2, -1, -1)[1:].squeeze(0),
    lambda a: (1j * a + 2).mH,
    lambda a: (a.float() * 2).double()[:, :6].tril(),
]


def structure_of(lazy):
    return [(type(node), node.shape, node.dtype, node._route, node._depth, node._visits) for node in walk([lazy])]


@cases("build", NODES)
def test_copy_has_the_same_structure_and_value(build):
    lazy, dense, _ = build()
    for derive in DERIVATIONS:
        original = derive(lazy.detach())
        cloned = CLONES["pickle"](original)
        assert structure_of(cloned) == structure_of(original)
        assert_matches(cloned, derive(dense), 1e-5)


def test_built_in_nodes_store_no_attribute():
    for lazy, _ in examples().values():
        before = pickle.dumps(lazy)
        for node in walk([lazy]):
            if node._is_users() or type(node).__module__.startswith("lazyein.interop"):
                assert not {"_route", "_depth", "_visits", "_versions"} & node.__getstate__().keys()
            else:
                node._added_later = threading.Lock()
        assert len(pickle.dumps(lazy)) == len(before)


def test_band_of_a_toeplitz_matrix_survives():
    c = randn(9)
    lazy = le.ein(lambda i, j: torch.where((i - j).abs() < 2, c[(i - j).abs()], 0), shape=(9, 9))
    assert CLONES["pickle"](lazy)._reach == lazy._reach == (2, 2)


@cases("clone", CLONES)
def test_copy_made_without_gradients_keeps_them(clone):
    lazy = 2 * le.diag(randn(3, requires_grad=True))
    with torch.no_grad():
        cloned = clone(lazy)
    assert cloned.evaluate().requires_grad


@cases("clone", CLONES)
def test_meaning_does_not_follow_the_default_dtype(clone):
    lazy = le.lazify(torch.arange(4).view(2, 2)) / 3 + le.eye(2)
    torch.set_default_dtype(torch.float64)
    try:
        cloned = clone(lazy)
    finally:
        torch.set_default_dtype(torch.float32)
    assert cloned.dtype == torch.float32
    assert cloned.evaluate().equal(lazy.evaluate())


class Squares(DiagLazyTensor):
    def __init__(self, n):
        super().__init__(torch.arange(n, dtype=torch.float64) ** 2)
        self.note = "kept"


class Locked(RunningSum):
    def __init__(self, weights):
        super().__init__(weights)
        self.lock = threading.Lock()

    def __getstate__(self):
        return {name: value for name, value in super().__getstate__().items() if name != "lock"}

    def __setstate__(self, state):
        super().__setstate__(state)
        self.lock = threading.Lock()


@cases("clone", CLONES)
def test_users_subclasses_keep_their_own_state(clone):
    weights = randn(4)
    squares, locked = clone(Squares(4) + Locked(weights)).terms
    assert (type(squares), squares.note, locked.lock.locked()) == (Squares, "kept", False)
    assert_matches((squares + locked) @ weights, (torch.arange(4).diag() ** 2 + weights.expand(4, 4).tril()) @ weights)
    locked.weights.add_(1)
    with pytest.raises(le.StaleTensorError):
        locked.evaluate()


class Weights(le.LazyTensor):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def _size(self):
        return self.layer.weight.shape

    def _get_indices(self, row, col):
        return self.layer.weight[row, col]


@cases("clone", CLONES)
def test_module_may_hold_a_tree_that_refers_to_it(clone):
    layer = torch.nn.Linear(3, 3)
    layer.shifted = Weights(layer) + le.eye(3)
    assert_matches(clone(layer).shifted, layer.weight + torch.eye(3))


@cases("clone", CLONES)
def test_users_constant_stays_one(clone):
    with torch.no_grad():
        lazy = Weights(torch.nn.Linear(3, 3))
    assert not clone(lazy).evaluate().requires_grad


def test_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "FORMAT", pickling.FORMAT + 1)
        stored = pickle.dumps(le.eye(2))
    with pytest.raises(ValueError, match="newer lazyein"):
        pickle.loads(stored)

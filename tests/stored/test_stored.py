"""What a release has stored opens in every later one. `tools/store_pickles.py` writes the files."""

import pickle
from pathlib import Path

import pytest
import torch

import lazyein as le
import lazyein.linalg
from lazyein.lazy.node import walk
from tests.support.checks import assert_matches

FILES = sorted(Path(__file__).parent.glob("*.pkl"))
# Nodes that are only base classes, that live for one evaluation, or that hold another library's object.
NEVER_ALONE = {"Composite", "ExpressionLazyTensor", "LinearCombination", "Inverse", "CoordinateLazyTensor"}
FOREIGN = {"ScipyLazyTensor", "ForeignLazyTensor"}


def kinds_below(kind):
    return {kind}.union(*map(kinds_below, kind.__subclasses__()))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_stored_lazy_tensors_still_compute(path):
    for lazy, dense in pickle.loads(path.read_bytes()).values():
        assert_matches(lazy, dense)
        assert_matches(lazy.mT[..., 1:, :2], dense.mT[..., 1:, :2])
        v = torch.arange(dense.shape[-1]).to(dense.dtype)
        assert_matches(lazy @ v, dense @ v, 1e-5)


def test_every_kind_of_node_has_been_stored():
    roots = [lazy for path in FILES for lazy, _ in pickle.loads(path.read_bytes()).values()]
    own = {kind for kind in kinds_below(le.LazyTensor) if kind.__module__.startswith(("lazyein.l", "lazyein.interop"))}
    missing = {kind.__name__ for kind in own - {type(node) for node in walk(roots)}}
    assert missing - FOREIGN == NEVER_ALONE | {"LazyTensor"}

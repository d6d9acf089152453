"""Changes to an input that its version counter does not show."""

import pickle
from contextlib import suppress

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, cases, randn
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import NODES

CHANGES = {
    "freed": lambda x: x.untyped_storage().resize_(0),
    "shrunk": lambda x: x.untyped_storage().resize_(x.nbytes // 2),
    "another shape": lambda x: setattr(x, "data", torch.ones(1, 1, 3, dtype=x.dtype)),
    "another dtype": lambda x: setattr(x, "data", x.data.float()),
    "the same bytes as another dtype": lambda x: setattr(x, "data", x.detach().flatten().view(torch.float32)),
    "other values": lambda x: setattr(x, "data", x.data + 1),
    "set": lambda x: x.set_(torch.ones(3, dtype=x.dtype)),
}
USES = [
    lambda a: a.evaluate(),
    lambda a: a @ randn(a.shape[-1]),
    lambda a: torch.ones(6) @ a,
    lambda a: (a[1:, [0, 2]].T + 1).sum(0).evaluate(),
    lambda a: a.diag(),
    lambda a: a.to("meta").evaluate(),
    lambda a: a.topk(1),
    lambda a: list(a.blocks()),
    lambda a: a.explain(),
    lambda a: le.linalg.solve(a[:6, :6], randn(6)),
    pickle.dumps,
]


@cases("build", NODES)
def test_every_use_of_every_node_is_refused(build):
    for change in CHANGES.values():
        lazy, _, inputs = build()
        with torch.no_grad():
            change(inputs[-1])
        for use in USES:
            with pytest.raises(le.StaleTensorError):
                use(lazy)


@cases("change", CHANGES)
def test_inference_tensor_is_watched_too(change, backend):
    with torch.inference_mode():
        x = randn(5, 2)
        lazy = gaussian(x, x)
        change(x)
        with pytest.raises(le.StaleTensorError):
            lazy @ randn(5)


def test_converted_model_is_named_as_the_cause():
    layer, x = torch.nn.Linear(2, 2), torch.randn(5, 2)
    for function in (lambda i, j: layer(x[i] - x[j]).sum(), lambda i, j: (layer(x)[i] - x[j]).abs().sum()):
        layer.float()
        lazy = le.ein(function)
        layer.double()
        with pytest.raises(le.StaleTensorError, match=r"converted from torch\.float32 to torch\.float64"):
            lazy @ randn(5)


def test_freed_indices_are_not_read_by_a_rule():
    order, values = torch.tensor([2, 0, 1]), randn(3)
    sparse = torch.sparse_coo_tensor(torch.stack([order, order]), values, (3, 3), check_invariants=True)
    for lazy, freed in ((le.lazify(sparse), values), (le.eye(3)[order], order)):
        freed.untyped_storage().resize_(0)
        for use in (lambda a: a.mT, lambda a: (2 * a)[1:], lambda a: a.evaluate(), lambda a: a * le.eye(3)):
            with pytest.raises(le.StaleTensorError):
                use(lazy).evaluate()


def test_moving_to_shared_memory_is_no_change():
    x = randn(5, 2)
    lazy = gaussian(x, x)
    x.share_memory_()
    assert_matches(lazy, dense_gaussian(x, x))


def test_cache_follows_a_fused_optimiser():
    x = randn(5, 2, requires_grad=True)
    cached = gaussian(x, x).cache()
    cached.sum().evaluate().backward()
    torch.optim.Adam([x], lr=0.1, fused=True).step()
    with suppress(le.StaleTensorError):  # if this release of torch counts the step as a change
        assert_matches(cached @ x, dense_gaussian(x, x) @ x)


def test_cache_follows_an_inference_tensor_and_keeps_its_value_beside_a_nan():
    with torch.inference_mode():
        x = randn(5, 2)
        cached = gaussian(x, x).cache()
        cached.evaluate()
        x[0] = torch.nan
        assert_matches(cached, dense_gaussian(x, x))
        kept = cached._memory.value
        cached.evaluate()
        assert cached._memory.value is kept

"""A jitted function follows the Python state that it reads, and leaves no tensor without data in it."""

import dataclasses
import functools
from collections import deque
from types import SimpleNamespace

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, cases, randn

pytestmark = pytest.mark.filterwarnings("error:le.jit cannot trace")


def configured():
    return type("Config", (), {"scale": 1.0})()


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


def rescale(state):
    state.scale = 2.0


def scaled(state, x):
    return x * state.scale


def layers():
    return torch.nn.Sequential(torch.nn.LayerNorm(3)).double()


# How to make the state, use it and change it.
CHANGES = {
    "class_attribute": (configured, scaled, lambda state: rescale(type(state))),
    "hidden_class_attribute": (configured, scaled, rescale),
    "slot": (Slotted, scaled, rescale),
    "getattr": (lambda: SimpleNamespace(scale=1.0), lambda state, x: x * getattr(state, "scale", 0), rescale),
    "list": (lambda: [randn(3)], lambda state, x: x * sum(state), lambda state: state.append(randn(3))),
    "tuple": (lambda: [(randn(3), 2)], lambda state, x: x * sum(state[0]), lambda state: state.insert(0, (3, 4))),
    "dict": (dict, lambda state, x: x * state.get("scale", 1), lambda state: state.update(scale=2)),
    "set": (set, lambda state, x: x * ("on" in state), lambda state: state.add("on")),
    "deque": (lambda: deque([1], 1), lambda state, x: x * state[0], lambda state: state.append(2)),
    "layer": (layers, lambda state, x: state(x), lambda state: state.append(torch.nn.Tanh())),
    "hook": (layers, lambda state, x: state(x), lambda state: state.register_forward_hook(lambda *a: 2 * a[-1])),
    "distribution": (
        lambda: torch.distributions.Normal(randn(3), 1, validate_args=False),
        lambda state, x: state.log_prob(x),
        lambda state: setattr(state, "loc", state.loc + 1),
    ),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@cases("case", CHANGES)
def test_a_change_is_seen(case, is_compiled):
    (make, use, change), x = case, randn(4, 3)
    state = make()
    jitted = le.jit(lambda x: use(state, x))
    if is_compiled:
        torch.compiler.reset()
    run = torch.compile(lambda x: jitted(x), fullgraph=True, backend="eager") if is_compiled else jitted
    before = run(x)
    change(state)
    assert_matches(run(x), use(state, x))
    assert not run(x).equal(before)
    assert jitted.cache_info().misses == 2


def test_a_log_of_traces_does_not_void_them():
    log = []
    jitted = le.jit(lambda x: log.append(x.ndim) or 2 * x)
    for x in [randn(3), randn(3, 2)] * 2:
        jitted(x)
    assert log == [1, 2]


def test_a_global_that_only_shares_a_name_is_not_watched(monkeypatch):
    jitted = le.jit(lambda batch: batch["points"].real * 2)
    for step in range(3):
        monkeypatch.setitem(globals(), "points", step)
        monkeypatch.setitem(globals(), "real", step)
        jitted({"points": randn(3)})
    assert jitted.cache_info().misses == 1


def test_stored_tensors_are_real():
    state = SimpleNamespace(calls=0, history=[], is_ready=False)

    def function(x):
        if not state.is_ready:
            state.is_ready, state.weights = True, le.lazify(torch.arange(3.0).double())
        state.calls += 1
        state.history.append(x.sum())
        return (state.weights * x).evaluate()

    jitted, x = le.jit(function), randn(3)
    with pytest.warns(RuntimeWarning, match="stores a tensor"):
        jitted(x)
    assert_matches(jitted(x), x * torch.arange(3))
    assert (state.calls, state.history) == (2, [x.sum()] * 2)


def test_a_memoized_tensor_is_real():
    weights, x = functools.cache(lambda: torch.arange(3.0)), randn(3)
    with pytest.warns(RuntimeWarning, match="stores a tensor"):
        assert_matches(le.jit(lambda x: x * weights())(x), x * torch.arange(3))


def test_a_seed_is_set_in_each_call():
    jitted, x = le.jit(lambda x: x + torch.rand(3, generator=torch.Generator().manual_seed(1))), randn(3)
    with pytest.warns(RuntimeWarning, match="seed"):
        assert_matches(jitted(x), jitted(x))


def test_a_numpy_array_is_read_at_each_call():
    array, x = randn(3, 3).numpy(), randn(3)
    jitted = le.jit(lambda x: le.lazify(array) @ x)
    for _ in range(2):
        array += 1
        assert_matches(jitted(x), torch.from_numpy(array) @ x)

"""Autograd's hooks, flags and modes inside an index function act as they do for one entry, or are refused."""

import pytest
import torch
from torch import nn

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, loop, randn

MODULE_HOOKS = {
    "full": lambda module: module.register_full_backward_hook(lambda *_: None),
    "pre": lambda module: module.register_full_backward_pre_hook(lambda *_: None),
    "old": lambda module: module.register_backward_hook(lambda *_: None),
    "global full": lambda _: nn.modules.module.register_module_full_backward_hook(lambda *_: None),
    "global pre": lambda _: nn.modules.module.register_module_full_backward_pre_hook(lambda *_: None),
}


@pytest.fixture(autouse=True)
def forget_the_kind_of_global_hooks(monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)


@cases("register", MODULE_HOOKS)
@pytest.mark.parametrize("trained", ["input", "module"])
def test_a_backward_hook_is_refused_where_it_would_fire(register, trained):
    x, layer = randn(4, 3, requires_grad=trained == "input"), nn.Linear(3, 2).double()
    layer.requires_grad_(trained == "module")
    with register(layer), pytest.raises(le.TraceError, match="backward hook"):
        le.ein(lambda i, j: layer(x[i] - x[j]))


@cases("register", MODULE_HOOKS)
def test_a_backward_hook_is_harmless_without_gradients(register):
    x, layer = randn(4, 3), nn.Linear(3, 2).double()
    with register(layer):
        with torch.no_grad():
            assert_matches(le.ein(lambda i: layer(x[i])), layer(x))
        layer.requires_grad_(False)
        assert_matches(le.ein(lambda i: layer(x[i])), layer(x))


def test_forward_hooks_and_hooks_on_inputs_act():
    x, layer = randn(4, 3, requires_grad=True), nn.Linear(3, 2).double()
    layer.register_forward_pre_hook(lambda _, args: args[0].sin())
    layer.register_forward_hook(lambda _, args, result: 2 * result)
    x.register_hook(lambda gradient: -gradient)
    assert_matches_with_gradients(le.ein(lambda i: layer(x[i])), layer(x), [x, layer.weight])


ON_THE_GRAPH = {
    "register_hook": lambda a: a.register_hook(lambda gradient: 0 * gradient),
    "register_post_accumulate_grad_hook": lambda a: a.register_post_accumulate_grad_hook(print),
    "hook on grad_fn": lambda a: a.grad_fn.register_prehook(print),
    "retain_grad": lambda a: a.retain_grad(),
    "requires_grad_": lambda a: a.detach().requires_grad_(),
    "assigning requires_grad": lambda a: setattr(a.detach(), "requires_grad", True),
    "assigning data": lambda a: setattr(a, "data", 2 * a),
    "backward": lambda a: a.backward(),
    "autograd.backward": lambda a: torch.autograd.backward(a),
    "autograd.grad": lambda a: torch.autograd.grad(a * a, a),
    "grad": lambda a: a.grad,
    "in place under no_grad": lambda a: torch.no_grad()(a.clamp_)(0, 1),
}


@cases("act", ON_THE_GRAPH)
def test_what_needs_the_graph_is_refused(act):
    x = randn(4, requires_grad=True)

    def entry(i):
        act(a := 2 * x[i])
        return a

    with pytest.raises(le.TraceError, match=r"test_autograd_inside\.py"):
        le.ein(entry)


VALUES = {
    "trained": lambda x, y, i: x[i],
    "fixed": lambda x, y, i: y[i],
    "mixed": lambda x, y, i: (x[i] * y[i]).sum(),
    "index": lambda x, y, i: i,
    "detached": lambda x, y, i: x[i].detach() + y[i],
    "compared": lambda x, y, i: (x[i] > 0).double(),
    "position": lambda x, y, i: y[i][x[i].argmax()],
    "unfused": lambda x, y, i: x[i].sort().values,
    "under no_grad": lambda x, y, i: torch.no_grad()(torch.exp)(x[i]),
    "under inference_mode": lambda x, y, i: torch.inference_mode()(torch.exp)(x[i]),
}


@cases("value", VALUES)
@pytest.mark.parametrize("grad_mode", [True, False])
def test_a_branch_on_autograds_flags_goes_as_for_one_entry(value, grad_mode):
    x, y = randn(4, 3, requires_grad=True), randn(4, 3)

    def entry(i):
        a = value(x, y, i) * 1
        return y[i] + (1 if a.requires_grad else 0) + (2 if a.is_leaf else 0)

    with torch.set_grad_enabled(grad_mode):
        assert_matches(le.ein(entry), loop(entry, [4]))


def test_a_read_of_a_lazy_tensor_requires_grad_as_that_tensor_does():
    x = randn(4, requires_grad=True)
    trained, fixed = le.lazify(x).exp(), le.lazify(x).exp().detach()
    flags = le.ein(lambda i: (trained[i].requires_grad, fixed[i].requires_grad) == (True, False), shape=4)
    assert flags.evaluate().all()


def test_no_grad_detaches_a_nested_function_that_computes_nothing():
    x = randn(4, requires_grad=True)

    def entry(i):
        a = x[i]
        with torch.no_grad():
            copies = le.ein(lambda k: a, shape=3)
        return a * copies.sum()

    assert_matches_with_gradients(le.ein(entry), 3 * x * x.detach(), [x])

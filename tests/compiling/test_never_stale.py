"""However a jitted function reaches its state, it follows a change, or else runs as it is after a warning."""

import argparse
import array
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import types
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lazyein as le
from lazyein.compiling import captured_state
from tests.support.checks import assert_matches, cases, randn

pytestmark = pytest.mark.filterwarnings("error:le.jit cannot trace")

# Each case is a script that defines `use(x)`, and a statement that changes its result.
PRELUDE = """
@dataclasses.dataclass
class Config:
    gamma: float = 1.0
cfg, field = Config(), "".join(["gam", "ma"])
def only(**values): return sum(values.values())
"""
SET = "cfg.gamma = 2.0"
FOLLOWED = {
    "vars": ("use = lambda x: x * only(**vars(cfg))", SET),
    "dunder_dict": ("use = lambda x: x * only(**cfg.__dict__)", "cfg.other = 1"),
    "asdict": ("use = lambda x: x * only(**dataclasses.asdict(cfg))", SET),
    "astuple": ("from dataclasses import astuple; use = lambda x: x * astuple(cfg)[0]", SET),
    "computed_getattr": ("use = lambda x: x * getattr(cfg, field)", SET),
    "joined_getattr": ("end = 'ma'; use = lambda x: x * getattr(cfg, 'gam' + end)", SET),
    "nested_getattr": ("f = lambda *_: cfg; use = lambda x: x * getattr(f('a', 1), field)", SET),
    "computed_hasattr": ("name = 'flag'; use = lambda x: x * hasattr(cfg, name)", "cfg.flag = 1"),
    "partial_getattr": ("get = functools.partial(getattr, cfg); use = lambda x: x * get(field)", SET),
    "attrgetter": ("get = operator.attrgetter(field); use = lambda x: x * get(cfg)", SET),
    "copy": ("use = lambda x: x * copy.copy(cfg).gamma", SET),
    "equality": ("default = Config(); use = lambda x: x * (cfg == default)", SET),
    "namespace_equality": (
        "a, b = argparse.Namespace(p=1), argparse.Namespace(p=1); use = lambda x: x * (a == b)",
        "a.p = 2",
    ),
    "pattern": ("def use(x):\n match cfg:\n  case Config(value): return x * value", SET),
    "user_dict": ("d = collections.UserDict(a=1); use = lambda x: x * d['a']", "d['a'] = 2"),
    "chain_map": ("d = collections.ChainMap({}, {'a': 1}); use = lambda x: x * d['a']", "d['a'] = 2"),
    "proxy": ("d = {'a': 1}; p = types.MappingProxyType(d); use = lambda x: x * p['a']", "d['a'] = 2"),
    "view": ("d = {'a': 1}; values = d.values(); use = lambda x: x * sum(values)", "d['a'] = 2"),
    "builtin_method": ("d = {'a': 1}; get = d.get; use = lambda x: x * get('a')", "d['a'] = 2"),
    "order": ("d = collections.OrderedDict(a=1, b=2); use = lambda x: x * [*d.values()][0]", "d.move_to_end('a')"),
    "key": ("c = type('C', (), {})(); c.p = 1; d = {c: 0}; use = lambda x: x * [*d][0].p", "c.p = 2"),
    "context": ("v = contextvars.ContextVar('v', default=1); use = lambda x: x * v.get()", "v.set(2)"),
    "thread_local": ("t = threading.local(); t.p = 1; use = lambda x: x * t.p", "t.p = 2"),
    "weak_reference": ("r = weakref.ref(cfg); use = lambda x: x * r().gamma", SET),
    "environment": ("use = lambda x: x * int(os.environ['LAZYEIN_SCALE'])", "os.environ['LAZYEIN_SCALE'] = '2'"),
    "getenv": ("use = lambda x: x * int(os.getenv('LAZYEIN_SCALE'))", "os.environ['LAZYEIN_SCALE'] = '2'"),
    "import": ("def use(x):\n from jit_settings import p\n return x * p", "sys.modules['jit_settings'].p = 2"),
    "module_getattr": ("import jit_settings as s; n = 'p'; use = lambda x: x * getattr(s, n)", "s.p = 2"),
    "memoized": ("get = functools.cache(lambda: Config()); use = lambda x: x * get().gamma", "get().gamma = 2"),
    "bounded_memo": ("get = functools.lru_cache(4)(Config); use = lambda x: x * get().gamma", "get().gamma = 2"),
    "operator": ("class C:\n def __getitem__(self, k): return cfg.gamma\nc = C(); use = lambda x: x * c[0]", SET),
    "getattr_hook": (
        "class C:\n def __getattr__(s, n): return getattr(cfg, n)\nc = C(); use = lambda x: x * c.gamma",
        SET,
    ),
    "constructor": ("class C:\n def __init__(self): self.p = cfg.gamma\nuse = lambda x: x * C().p", SET),
    "static_method": ("class C:\n f = staticmethod(lambda: cfg.gamma)\nuse = lambda x: x * C.f()", SET),
    "replaced_method": ("Config.f = lambda s: 1; use = lambda x: x * cfg.f()", "Config.f = lambda s: 2"),
    "new_override": ("class C(Config): pass\nuse = lambda x: x * C.gamma", "C.gamma = 2"),
    "new_class": ("class C(Config): p = 2\nConfig.p = 1; use = lambda x: x * cfg.p", "cfg.__class__ = C"),
    "swapped_attribute": ("cfg.q = 0; use = lambda x: x * getattr(cfg, 'p', 1)", "del cfg.q; cfg.p = 2"),
    "empty_slot": ("class C: __slots__ = 'p'\nc = C(); use = lambda x: x * getattr(c, 'p', 1)", "c.p = 2"),
    "function_attribute": ("only.p = 1; use = lambda x: x * only.p", "only.p = 2"),
    "defaults": ("use = lambda x, p=1: x * p", "use.__defaults__ = (2,)"),
    "reloaded_code": ("use = lambda x: x", "use.__code__ = (lambda x: -x).__code__"),
    "hidden_builtin": ("use = lambda x: x * abs(-1)", "abs = float"),
    "signed_zero": ("z = 0.0; use = lambda x: x * math.copysign(1, z)", "z = -0.0"),
    "shape_alone": ("t = torch.ones(2); use = lambda x: x * len(t)", "t.data = torch.ones(3)"),
    "tensor_attribute": ("t = torch.ones(2); t.p = 1; use = lambda x: x * t.p", "t.p = 2"),
    "layer_setting": ("m = torch.nn.LeakyReLU(); use = lambda x: m(-x.abs())", "m.negative_slope = 0.5"),
    "user_node": (
        "class N(le.LazyTensor):\n def _size(s): return torch.Size([3])\n"
        " def _get_indices(s, i): return s.t[i] * cfg.gamma\n"
        " def __init__(s, t): super().__init__(t); s.t = t\nuse = lambda x: N(x).evaluate()",
        SET,
    ),
}
REFUSED = {
    "iterator": ("steps = itertools.repeat(1); use = lambda x: x * next(steps)", "steps = itertools.count(2, 0)"),
    "array": ("a = array.array('d', [1]); use = lambda x: x * a[0]", "a[0] = 2"),
    "weak_proxy": ("p = weakref.proxy(cfg); use = lambda x: x * p.gamma", SET),
    "globals": ("p = 1; use = lambda x: x * globals()['p']", "p = 2"),
    "eval": ("use = lambda x: x * eval('cfg.gamma')", SET),
    "modules": ("use = lambda x: x * sys.modules['jit_settings'].p", "sys.modules['jit_settings'].p = 2"),
}


@pytest.fixture
def script(monkeypatch):
    """Runs source in globals of its own, and returns them."""
    monkeypatch.setenv("LAZYEIN_SCALE", "1")
    monkeypatch.setitem(sys.modules, "jit_settings", types.ModuleType("jit_settings"))
    sys.modules["jit_settings"].p = 1
    modules = argparse, array, collections, contextvars, copy, dataclasses, functools, itertools, math, operator, os
    scope = {module.__name__: module for module in (*modules, sys, threading, torch, types, weakref)}
    scope |= {"le": le, "__name__": __name__}
    return lambda source: exec(PRELUDE + source, scope) or scope


def assert_follows(run, scope, change):
    x = randn(3)
    before = run(x)
    for _ in range(2):
        assert_matches(run(x), scope["use"](x))
    exec(change, scope)
    assert_matches(run(x), scope["use"](x))
    assert not run(x).equal(before)


@cases("case", FOLLOWED)
def test_a_change_starts_one_new_trace(case, script):
    scope = script(case[0])
    scope["use"](randn(3))  # which fills its caches
    jitted = le.jit(scope["use"])
    assert_follows(jitted, scope, case[1])
    assert jitted.cache_info().misses == 2


@cases("case", {name: FOLLOWED[name] for name in ("vars", "asdict", "user_dict", "context", "order", "new_class")})
def test_a_compiled_function_follows_in_one_graph(case, script):
    torch.compiler.reset()
    scope = script(case[0])
    scope["use"](randn(3))
    jitted = le.jit(scope["use"])
    assert_follows(torch.compile(lambda x: jitted(x), fullgraph=True, backend="eager"), scope, case[1])


@cases("case", REFUSED)
def test_state_that_cannot_be_watched_gives_one_warning(case, script):
    scope = script(case[0])
    with pytest.warns(RuntimeWarning, match="cannot trace") as caught:
        assert_follows(le.jit(scope["use"]), scope, case[1])
    assert len(caught) == 1


def test_too_much_state_gives_a_warning(script, monkeypatch):
    monkeypatch.setattr(captured_state, "MAX_OBJECTS", 100)
    scope = script("many = [cfg, *map(Config, range(100)), cfg]; use = lambda x: x * many[0].gamma")
    with pytest.warns(RuntimeWarning, match="over 100 objects"):
        assert_follows(le.jit(scope["use"]), scope, SET)


PENDING = {
    "attribute": ("use = lambda x: x * cfg.gamma", SET),
    "item": ("d = {'a': 1}; use = lambda x: x * d['a']", "d['a'] = 2"),
    "global": ("p = 1; use = lambda x: x * p", "global p; p = 2"),
    "module": ("import jit_settings as s; use = lambda x: x * s.p", "s.p = 2"),
    "closure": (
        "def make(p):\n def put(q):\n  nonlocal p; p = q\n return put, lambda x: x * p\nput, use = make(1)",
        "put(2)",
    ),
}


@cases("case", PENDING)
def test_a_change_inside_a_compiled_function_is_seen(case, script):
    torch.compiler.reset()
    scope, x = script(f"{case[0]}\njitted = le.jit(use)\ndef step(x):\n {case[1]}\n return jitted(x)"), randn(3)
    assert_matches(torch.compile(scope["step"], backend="eager")(x), 2 * x)


def test_other_changes_inside_a_compiled_function_break_no_graph(script):
    torch.compiler.reset()
    source = "jitted = le.jit(lambda x: x * cfg.gamma)\ndef step(x):\n cfg.gamma, cfg.last = 1.0, x\n return jitted(x)"
    x = randn(3)
    assert_matches(torch.compile(script(source)["step"], backend="eager", fullgraph=True)(x), x)


def test_a_function_that_changes_what_it_reads_runs_as_it_is():
    state, x = SimpleNamespace(step=0), randn(3)

    @le.jit
    def function(x):
        state.step += 1
        return x * state.step

    with pytest.warns(RuntimeWarning, match="also reads"):
        for step in range(1, 6):
            assert_matches(function(x), x * step)


def test_a_first_call_that_differs_is_not_replayed():
    state, x = {"is_first": True}, randn(3)

    @le.jit
    def function(x):
        scale, state["is_first"] = 1 if state["is_first"] else 2, False
        return x * scale

    for scale in 1, 2, 2, 2:
        assert_matches(function(x), x * scale)
    assert function.cache_info() == (2, 2)


def test_counting_traces_does_not_void_them():
    count, counts, state = 0, {"n": 0}, SimpleNamespace(traces=0)

    @le.jit
    def function(x):
        nonlocal count
        count += 1
        counts["n"] += 1
        state.traces += 1
        state.rank = x.dim()
        return 2 * x

    for x in [randn(3), randn(3, 2)] * 2:
        function(x)
    assert (count, counts["n"], state.traces) == (2, 2, 2)


def test_an_argument_that_is_changed_is_changed_in_each_call():
    jitted, x, out = le.jit(lambda x, batch: batch.update(y=2 * x)), randn(3), {}
    with pytest.warns(RuntimeWarning, match="list or dict"):
        jitted(x, out)
    assert_matches(out["y"], 2 * x)


def test_attributes_of_an_argument_are_read():
    jitted, x = le.jit(lambda x: x * getattr(x, "weight", 1)), randn(3)
    jitted(x)
    x.weight = 2
    assert_matches(jitted(x), 2 * x)


def test_the_default_device_is_followed():
    jitted, x = le.jit(lambda x: torch.ones(x.shape[0])), randn(3)
    for _ in range(2):
        assert jitted(x).device.type == "cpu"
        with torch.device("meta"):
            assert jitted(x).is_meta
    assert jitted.cache_info().misses == 2


def test_a_hook_on_all_modules_is_seen():
    layer, x = torch.nn.Identity(), randn(3)
    jitted = le.jit(lambda x: layer(x))
    jitted(x)
    with torch.nn.modules.module.register_module_forward_hook(lambda *args: 2 * args[-1]):
        assert_matches(jitted(x), 2 * x)


def test_what_python_computes_is_fixed():
    entries, generator = np.ones(2), np.random.default_rng(0)
    jitted, x = le.jit(lambda x: x * random.random() * float(entries[0]) * generator.random()), randn(3)
    first = jitted(x)
    entries[0] = 2
    assert jitted(x).equal(first) and jitted.cache_info() == (1, 1)


def test_state_that_is_not_read_may_be_anything_and_may_change():
    class Kind(enum.Enum):
        SMOOTH = 1

    @dataclasses.dataclass
    class Config:
        kind: Kind = Kind.SMOOTH
        epoch: int = 0

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.config, self.batches, self.log = Config(), itertools.count(), logging.getLogger(__name__)
            self.layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.GELU()).double()

        def forward(self, x):
            self.log.debug("tracing")
            return self.layers(x) * getattr(self.config, "scale", math.pi) * (self.config.kind is Kind.SMOOTH)

    model, x = Model(), randn(3)
    jitted = le.jit(model)
    for model.config.epoch in range(3):
        assert_matches(jitted(x), model(x))
    assert jitted.cache_info().misses == 1

"""A new strategy, or a new kind of nest, is one class and one entry in a list, as docs/architecture.md says."""

import torch

import lazyein as le
from lazyein.backends import nest as nests
from lazyein.backends import strategies
from lazyein.backends.kinds import Reduction
from lazyein.backends.nest import Refusal
from lazyein.backends.strategies import Strategy
from lazyein.formula.expr import Const
from lazyein.runtime.planner import make_plan


def teardown_function():
    make_plan.cache_clear()


class Filling:
    """A strategy for arrays that hold one number throughout."""

    strategy, summary = "filled", "one fill"
    seconds = compile_seconds = workspace = flops = 0

    def __init__(self, nest, device):
        if not all(isinstance(output.body, Const) for output in nest.outputs):
            raise Refusal("its entries differ")
        self._outputs, self._device = nest.outputs, device

    def run(self, tensors):
        return [torch.full(out.shape, out.body.value, dtype=out.dtype, device=self._device) for out in self._outputs]

    def code(self):
        return "torch.full"


def test_a_new_strategy_runs_the_nests_that_it_makes_an_offer_for(monkeypatch):
    entry = Strategy("fill", lambda nest, given: Filling(nest, given.device))
    monkeypatch.setattr(strategies, "STRATEGIES", (*strategies.STRATEGIES, entry))
    sevens, sums = le.ein(lambda i, j: 7.0, (31, 17)), le.ein(lambda i, j: i + j, (31, 17))

    assert [step.strategy for step in sevens.explain().steps] == ["filled"]
    assert torch.equal(sevens.evaluate(), torch.full((31, 17), 7.0))
    assert "fill cannot run it (its entries differ)" in sums.explain().steps[0].reason
    assert torch.equal(sums.evaluate(), torch.arange(31)[:, None] + torch.arange(17))


class Existence(Reduction):
    """A kind for `any`, which leaves a strip of tiles once every lane has found a row."""

    is_joinable = False
    tiles_left_out = 0

    @staticmethod
    def matches(output, row):
        return row in output.body.binds and output.body.label == "amax" and output.dtype == torch.bool

    def _blocks(self, windows, compute):
        (found,), rest = compute(windows[0]), list(windows[1:])
        while rest and not found.all():
            found = found | compute(rest.pop(0))[0]
        Existence.tiles_left_out += len(rest)
        return [(windows[0], [found])]


def test_a_new_kind_runs_in_tiles_with_its_own_merge(monkeypatch):
    monkeypatch.setattr(nests, "KINDS", (Existence, *nests.KINDS))
    x, y = torch.randn(601), torch.randn(2003)
    x[-1] = 100
    is_near = le.ein(lambda i, j: (x[i] - y[j]).abs() < 0.5).any(1)

    with le.options(max_memory="200KB"):
        (step,) = is_near.explain().steps
        assert torch.equal(is_near.evaluate(), ((x[:, None] - y).abs() < 0.5).any(1))
    assert step.strategy == "tiled"
    assert "existence has no fused form" in step.reason
    assert Existence.tiles_left_out > 0

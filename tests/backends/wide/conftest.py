"""Small inputs would never pay for a matrix product, so these fixtures take the choice away from the estimates."""

import logging

import pytest

import lazyein as le
from lazyein.runtime.planner import make_plan


@pytest.fixture
def products(monkeypatch, caplog):
    """Every wide step takes products, in several ragged tiles. Gives the reasons for which some went without."""
    pytest.importorskip("llvmlite")
    from lazyein.backends.llvm.target import Target
    from lazyein.backends.wide import costs, crossing, filtering, panels

    monkeypatch.setattr(costs.Costs, "pays", lambda self, share=0: True)
    monkeypatch.setattr(panels, "SIDES", ((64, 64),))
    monkeypatch.setattr(crossing, "MIN_PAIRS", 0)
    monkeypatch.setattr(filtering, "MIN_GAIN", 0)
    monkeypatch.setattr(Target, "subtracts_freely", False)
    caplog.set_level(logging.DEBUG, "lazyein")
    make_plan.cache_clear()
    with le.options(backend="llvm"):
        yield Log(caplog)
    make_plan.cache_clear()


@pytest.fixture(params=["tiles", "kernels"])
def expanding(request, products, monkeypatch):
    """Distances are inner products, of BLAS or within a kernel."""
    from lazyein.backends.wide import costs

    if request.param == "kernels":
        monkeypatch.setattr(costs.Costs, "pays", lambda self, share=0: False)
        monkeypatch.setattr(costs, "expanding_pays", lambda *_: True)
        monkeypatch.setattr(costs, "MIN_EXPANDED_SIDE", 0)
    return products


class Log:
    def __init__(self, caplog):
        self._caplog = caplog

    def count(self, text):
        """How often the plans that ran say this."""
        return self._caplog.text.count(text)

    @property
    def refusals(self):
        return [message for message in self._caplog.messages if message.startswith("no ")]

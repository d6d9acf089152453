"""The GPU benchmark's workloads, shrunk until the interpreter can run them."""

from dataclasses import replace

import pytest

from benchmarks.gpu import cases
from benchmarks.model import LAZYEIN, Settings
from benchmarks.peers import BLOCKED
from benchmarks.runner import run
from tests.support.backends import DEVICE


@pytest.mark.parametrize("number", range(4))
def test_case_is_accurate_for_lazyein_and_the_peers_that_need_no_compiler(number, monkeypatch):
    monkeypatch.setattr(cases, "SECONDS", 1e-9)
    monkeypatch.setattr(cases, "LARGE", 50_000)
    monkeypatch.setattr(cases, "HEADS", 2)
    case = cases.suite(DEVICE).cases[number]

    def without_compilers(settings):
        workload = case.build(settings)
        kept = (LAZYEIN, BLOCKED, cases.DENSE, cases.SDPA)
        return replace(workload, contenders={name: call for name, call in workload.contenders.items() if name in kept})

    rows = run(replace(case, build=without_compilers), Settings(size=128))
    assert [row.problem for row in rows] == [None, None]

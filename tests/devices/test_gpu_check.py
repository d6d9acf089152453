"""The workloads of `make gpu-check`, at tiny sizes."""

import sys

import pytest

import lazyein as le
from benchmarks.gpu import algebra, cases, timing
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.parts import SUITES
from tests.devices.device import DEVICE
from tests.support import far_field, skipping

ARGUMENTS = ["--device", str(DEVICE), "--size", "4"]


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(timing, "seconds_of", lambda call: 1.0)
    monkeypatch.setattr(cases, "HEADS", 2)
    monkeypatch.setitem(sys.modules, "pykeops", None)
    for module in (cases, sys.modules["benchmarks.kernel_product"]):
        monkeypatch.setattr(module, "compiled", lambda function: function)


@pytest.mark.parametrize("part", [part for part in SUITES if part != "trees"])
def test_part_is_accurate(part, capsys):
    assert main(["--here", part, *ARGUMENTS]) == 0
    failures = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert all(cases.FLEX in line for line in failures)  # which knows its devices by name


def test_trees_say_what_they_skipped(capsys):
    with skipping.forced(), far_field.forced(), le.options(backend="tiled"):
        assert main(["--here", "trees", *ARGUMENTS]) == 0
    assert "neighbours: of 244 × 244 pairs, skipped" in capsys.readouterr().out


def test_missing_gpytorch_is_no_failure_and_a_broken_case_stops_no_other(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gpytorch", None)
    monkeypatch.setattr(algebra, "_solve", lambda device, settings: 1 / 0)
    assert main(["--here", "solvers", *ARGUMENTS]) == 1
    output = capsys.readouterr().out
    assert "ZeroDivisionError" in output and "skipped: GPyTorch" in output and "eigsh" in output
    assert "Failed lazyein rows: 1." in output

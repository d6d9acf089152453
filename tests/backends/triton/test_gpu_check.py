"""What `make gpu-check` does around its workloads, which tests/devices runs: its deadline, totals and constants."""

import sys
import time

import pytest

from benchmarks.gpu import __main__ as check
from benchmarks.gpu import constants, deadline, tests, timing
from benchmarks.gpu.deadline import Command
from lazyein.backends.tiled.estimates import Rates
from lazyein.backends.triton import timing as model
from tests.support.backends import DEVICE


def python(code):
    return Command([sys.executable, "-S", "-c", code])


def test_every_constant_is_fitted(monkeypatch, capsys):
    monkeypatch.setattr(timing, "SECONDS", 0)
    monkeypatch.setattr(constants, "CALLS", 1)
    assert check.main(["--here", "constants", "--device", str(DEVICE), "--size", "1"]) == 0
    output = capsys.readouterr().out
    for name in [*filter(str.isupper, vars(model).keys() - {"OPS"}), *Rates._fields[:-1]]:
        assert f"| {name} |" in output


@pytest.mark.no_kernel
def test_fit_finds_the_constant_that_gave_the_time(monkeypatch):
    def product():
        return constants.le.ein(lambda i, j: (i * j).sin(), shape=(900, 900)).sum(1).explain(backend="triton")

    monkeypatch.setattr(model, "LAUNCH_SECONDS", 0)
    monkeypatch.setattr(model, "FINISH_SECONDS", 0)
    constants.make_plan.cache_clear()
    seconds = 7 * product().steps[-1]._executable.seconds
    monkeypatch.setattr(constants, "_best", lambda call: seconds)
    fitted = constants._fitted("SECONDS_PER_INSTRUCTION", product, {})
    constants.make_plan.cache_clear()
    assert fitted == pytest.approx(7 * model.SECONDS_PER_INSTRUCTION, rel=0.02, abs=0)


def test_part_that_crashes_or_hangs_stops_no_other(monkeypatch, capsys):
    hangs = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    codes = {"products": "import os; os._exit(9)", "attention": hangs, "solvers": "pass", "trees": "pass"}
    monkeypatch.setattr(check, "_command", lambda part, _: python(codes[part]))
    monkeypatch.setattr(check, "PARTS", {"tests": 60, "products": 60, "attention": 0.5, "solvers": 60, "trees": 0})
    for module in (check, deadline):
        monkeypatch.setattr(module, "GRACE_SECONDS", 0.1)
    assert check.main(["--no-tests", "--device", str(DEVICE)]) == 1
    outcomes = [line.split()[2].strip(",") for line in capsys.readouterr().out.splitlines()[-4:]]
    assert outcomes == ["FAILED", "STOPPED", "passed", "NOT"]


def test_tests_are_added_up_over_their_processes(monkeypatch, capsys):
    assert {shard.variables["LAZYEIN_DEVICE"] for shard in tests._shards("cuda")} == {"cuda"}
    shards = [python("print('3 passed, 1 skipped in 1s')"), python("print('1 failed, 2 passed'); raise SystemExit(1)")]
    monkeypatch.setattr(tests, "_shards", lambda device: shards)
    assert not tests.run_tests("cuda", time.monotonic() + 60)
    assert "5 passed, 1 skipped, 1 failed" in capsys.readouterr().out


def test_the_files_that_it_names_exist():
    paths = [path for path in (*tests.KERNELS, *tests.WHOLE_LIBRARY) if path.startswith("tests/")]
    assert paths and all((deadline.ROOT / path).exists() for path in paths)

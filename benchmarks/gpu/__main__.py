"""Test the Triton backend on this machine's GPU, then measure it beside whichever peers are installed.

The exit status is 1 if a test fails or does not finish, or if lazyein raises or misses an accuracy bound. A missed
speed target is only reported.
"""

import argparse
import importlib.util
import sys

import torch

from .. import report
from ..model import Settings
from ..runner import run
from .tests import run_tests

OPTIONAL = {
    "llvmlite": "the random formulas are not also run on the CPU backend",
    "pykeops": "KeOps is not measured",
    "pytest": "THE TESTS ARE NOT RUN",
}


def _problem() -> str | None:
    if not torch.cuda.is_available():
        return f"This check needs a CUDA GPU, and torch {torch.__version__} finds none."
    for module in ("triton", "lazyein"):
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            return f"This check needs the package {error.name}, which {sys.executable} lacks."
    return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    parser.add_argument("--no-peers", action="store_true", help="measure lazyein alone")
    arguments = parser.parse_args()
    if problem := _problem():
        sys.exit(problem)
    from .cases import suite  # which imports lazyein

    print(f"# lazyein on {torch.cuda.get_device_name()}\n")
    print(f"- torch {torch.__version__}, Triton {sys.modules['triton'].__version__}")
    for package, consequence in OPTIONAL.items():
        if importlib.util.find_spec(package) is None:
            print(f"- {package} is missing: {consequence}", flush=True)
    passed = arguments.no_tests or (importlib.util.find_spec("pytest") is not None and run_tests())

    chosen, rows = suite(torch.device("cuda")), []
    report.table(chosen)
    for case in chosen.cases:
        finished = run(case, Settings(peers=not arguments.no_peers))
        report.rows(case, finished)
        rows += finished
    report.summary(rows)
    return int(not passed or any(row.failed for row in rows))


if __name__ == "__main__":
    sys.exit(main())

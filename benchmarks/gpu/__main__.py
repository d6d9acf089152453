"""Test lazyein on this machine's GPU, then measure it beside whichever peers are installed.

The exit status is 1 if a test fails, if a part does not finish, or if lazyein raises or misses an accuracy bound. A
missed speed target is only reported.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Sequence

from ..model import FULL_SIZE, Settings
from .deadline import GRACE_SECONDS, Command, run_until
from .tests import run_tests

# With the start and the end of this process, 8 minutes.
SECONDS = 470
# The parts, the most important first, and the seconds that each may take of what is left.
PARTS = {
    "tests": 210,
    "products": 60,
    "attention": 75,
    "constants": 45,
    "solvers": 90,
    "trees": 90,
    "complex": 30,
    "compilers": 150,
}
OPTIONAL = {
    "llvmlite": "the random formulas are not also run on the CPU backend",
    "gpytorch": "no GP is tested or measured",
    "pykeops": "KeOps is not measured",
    "pytest": "THE TESTS FAIL",
}


def _introduce(device: str) -> None:
    """Print what the check runs on, or exit if it cannot run."""
    try:
        modules = {name: importlib.import_module(name) for name in ("torch", "triton", "lazyein")}
    except ModuleNotFoundError as error:
        sys.exit(f"This check needs the package {error.name}, which {sys.executable} lacks.")
    torch = modules["torch"]
    if device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit(f"This check needs a CUDA GPU, and torch {torch.__version__} finds none.")
    print(f"# lazyein on {torch.cuda.get_device_name(device) if device.startswith('cuda') else device}\n")
    print(f"- torch {torch.__version__}, Triton {modules['triton'].__version__}", flush=True)
    for package, consequence in OPTIONAL.items():
        if importlib.util.find_spec(package) is None:
            print(f"- {package} is missing: {consequence}", flush=True)


def _command(part: str, arguments: argparse.Namespace) -> Command:
    options = ["--device", arguments.device, "--size", str(arguments.size), *["--no-peers"] * arguments.no_peers]
    return Command([sys.executable, "-m", "benchmarks.gpu", "--here", part, *options])


def _outcome(part: str, arguments: argparse.Namespace, end: float) -> str:
    deadline = min(time.monotonic() + PARTS[part] * arguments.seconds / SECONDS, end)
    if deadline - time.monotonic() <= GRACE_SECONDS:
        return "NOT RUN, for lack of time"
    if part == "tests":
        return "passed" if run_tests(arguments.device, deadline) else "FAILED"
    (status,) = run_until(deadline, [_command(part, arguments)])
    return {0: "passed", None: "STOPPED at its deadline"}.get(status, "FAILED")


def main(argv: Sequence[str] | None = None) -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="run these parts")
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    parser.add_argument("--no-peers", action="store_true", help="measure lazyein alone")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the deadline; each part's grows with it")
    parser.add_argument("--size", type=int, default=FULL_SIZE, help="scale the sizes by this over its default")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--here", choices=list(PARTS)[1:], help="run one part in this process, with no deadline")
    arguments = parser.parse_args(argv)
    if arguments.here:
        from .parts import run_part  # which imports lazyein

        return int(
            not run_part(arguments.here, arguments.device, Settings(arguments.size, peers=not arguments.no_peers))
        )
    _introduce(arguments.device)
    left_out = {"tests": arguments.no_tests, "compilers": arguments.no_peers}
    chosen = [part for part in PARTS if part in arguments.only and not left_out.get(part)]
    outcomes = {part: _outcome(part, arguments, start + arguments.seconds) for part in chosen}
    print(f"\n## After {time.monotonic() - start:.0f} s\n")
    for part, outcome in outcomes.items():
        print(f"- {part}: {outcome}")
    return int(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())

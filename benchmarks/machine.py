"""The hardware and software that a run's figures belong to."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from .meters import best_time

PACKAGES = ("lazyein", "torch", "llvmlite", "pykeops", "scikit-learn", "scipy")
SPEED_VARIABLES = ("OMP_", "MKL_", "OPENBLAS_", "CXXFLAGS")  # Prefixes of those that change a contender's speed.
SGEMM_SIZE = 2048  # Large enough for BLAS to reach its peak.


def describe() -> dict[str, str]:
    versions = [f"Python {platform.python_version()}", *map(_version, PACKAGES)]
    variables = [f"`{name}={value}`" for name, value in sorted(os.environ.items()) if name.startswith(SPEED_VARIABLES)]
    return {
        "CPU": f"{_cpu_name()}, {torch.backends.cpu.get_cpu_capability()}",
        "Threads": str(torch.get_num_threads()),
        "sgemm": f"{_sgemm_rate() / 1e9:.0f} GFLOP/s (`torch.mm`)",
        "Versions": ", ".join(versions),
        "Environment": ", ".join(variables) or "no thread, BLAS or compiler variables set",
    }


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.processor() or platform.machine()


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} missing"


def _sgemm_rate() -> float:
    a = torch.randn(SGEMM_SIZE, SGEMM_SIZE)
    seconds, _ = best_time(lambda: a @ a)
    return 2 * SGEMM_SIZE**3 / seconds

"""The hardware and software that a run's figures belong to."""

import os
import platform
import re
from collections.abc import Mapping
from functools import partial
from importlib import metadata
from operator import matmul
from pathlib import Path

import torch

from .meters import best_time

PACKAGES = ("lazyein", "torch", "llvmlite", "pykeops", "scikit-learn", "scipy")
SPEED_VARIABLES = ("OMP_", "MKL_", "OPENBLAS_", "CXXFLAGS")  # Prefixes of those that change a contender's speed.
SGEMM_SIZE = 2048  # Large enough for BLAS to reach its peak.


def sgemm_rates() -> dict[str, float]:
    """In floating-point operations a second. Torch and NumPy use different BLAS libraries, and either may be faster."""
    a = torch.randn(SGEMM_SIZE, SGEMM_SIZE)
    matrices = {"NumPy": a.numpy(), "torch": a}  # NumPy's threads spin on afterwards, so it is not the last.
    return {name: 2 * SGEMM_SIZE**3 / best_time(partial(matmul, m, m))[0] for name, m in matrices.items()}


def describe(rates: Mapping[str, float]) -> dict[str, str]:
    versions = [f"Python {platform.python_version()}", *map(_version, PACKAGES)]
    variables = [f"`{name}={value}`" for name, value in sorted(os.environ.items()) if name.startswith(SPEED_VARIABLES)]
    return {
        "CPU": f"{_cpu_name()}, {torch.backends.cpu.get_cpu_capability()}",
        "Threads": str(torch.get_num_threads()),
        "sgemm": ", ".join(f"{rate / 1e9:.0f} GFLOP/s ({name})" for name, rate in rates.items()),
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

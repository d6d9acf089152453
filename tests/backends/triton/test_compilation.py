"""Every family of kernels compiles for real GPUs, with none present."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.triton.ahead_of_time import BENCHMARKED, FAMILIES
from tests.support.backends import HAS_GPU

# The most that a block may have. The code for sm_80 also stands for sm_86, sm_89 and sm_120, which have the least.
SHARED_MEMORY = {80: 99 * 2**10, 90: 227 * 2**10}


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile for the GPU that is here")
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
def test_kernels_compile_and_the_benchmarked_ones_are_lean(capability, instruction):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.backends.triton.ahead_of_time", str(capability)]
    finished = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    kernels = dict(map(json.loads, finished.stdout.splitlines()))

    assert [name for name in FAMILIES if not kernels[name]] == []
    assert [
        name for name in FAMILIES if any(each["shared"] > SHARED_MEMORY[capability] for each in kernels[name])
    ] == []
    assert [name for name in BENCHMARKED if any(kernel["stack"] for kernel in kernels[name])] == []  # spills go there
    if capability == 80:
        limits = {"gaussian product": 10, "bfloat16 attention": 10, "causal bfloat16 attention": 11}
        assert [name for name, limit in limits.items() if kernels[name][0]["instructions"] > limit] == []
    assert kernels["gradients"][0]["matrix"] == []  # float32 stays off the tensor cores
    assert kernels["integer ops"][-1]["dividends"] == ["arith.xori"]  # the compiler has kept what hides them
    for name in ("bfloat16 attention", "causal bfloat16 attention"):
        (kernel,) = kernels[name]
        assert kernel["matrix"]
        assert all(found.startswith(instruction) and "bf16" in found for found in kernel["matrix"])

"""Runs tests/devices on the stand-in device, in a process of its own. Like some GPU machines, that has no llvmlite."""

import os
import subprocess
import sys
from pathlib import Path

WITHOUT_LLVMLITE = "import sys; sys.modules['llvmlite'] = None; import pytest; sys.exit(pytest.main(sys.argv[1:]))"


def test_on_the_stand_in_device():
    environment = {**os.environ, "LAZYEIN_DEVICE": "standin", "LAZYEIN_SHARD": "0/1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", WITHOUT_LLVMLITE, "-q", "--tb=short", "-p", "no:cacheprovider", "tests/devices"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

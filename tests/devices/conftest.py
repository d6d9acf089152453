"""Tests of tensors that are not on the CPU. They run only if LAZYEIN_DEVICE names a device: "standin" or "cuda".

The stand-in changes torch for a whole process, so tests/test_devices.py starts one for them.
"""

import os

if "LAZYEIN_DEVICE" not in os.environ:
    collect_ignore_glob = ["test_*.py"]

"""From source to something that can be launched. This is where Triton is imported."""

from __future__ import annotations

import hashlib
import importlib
import linecache
import os
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from lazyein.backends.nest import Refusal
from lazyein.backends.triton.kernel import Stage, Variant, source

OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (8, 0)  # Triton's own limit
# For compute capability 10, Triton 3.6 and 3.7 compile a float32 product to TF32, whatever precision is asked, if an
# operand comes from a load of fewer than 32 bits (triton-lang/triton#10176). Capability 11 has the same tensor cores.
TF32_CAPABILITIES, OLDEST_WITHOUT_TF32 = (10, 11), (3, 8)

# The interpreter keeps its state in globals.
_interpreter_lock = threading.Lock()


class KernelError(Exception):
    """A kernel could not be compiled or loaded."""


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def check_device(device: torch.device) -> None:
    """Raise a Refusal unless kernels can run there."""
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreted()):
        raise Refusal(f"the inputs are on {device}, and Triton kernels need CUDA")
    if (problem := _installation_problem()) is not None:
        raise Refusal(problem)
    if device.type == "cuda" and torch.version.hip is not None:
        raise Refusal("the kernels are written for NVIDIA GPUs")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        raise Refusal("Triton needs a GPU of compute capability 8.0 or later")


def check_widened_products(device: torch.device) -> None:
    """Raise a Refusal if `tl.dot` would not keep float32's precision there, on operands made from narrower inputs."""
    is_affected = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in TF32_CAPABILITIES
    if is_affected and _version() < OLDEST_WITHOUT_TF32:
        raise Refusal("on this GPU, Triton before 3.8 rounds a float32 matrix product of narrower inputs to TF32")


def _version() -> tuple[int, ...]:
    return tuple(int(part) for part in importlib.import_module("triton").__version__.split(".")[:2])


@cache
def _installation_problem() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except ImportError:
        return "Triton is not installed: pip install 'lazyein[gpu]'"
    if _version() < OLDEST_TRITON:
        return f"Triton {version} is too old: pip install --upgrade 'lazyein[gpu]'"
    return None


@lru_cache(maxsize=512)
def load(stage: Stage, variant: Variant) -> Any:
    """The kernel as a Triton function, which compiles on its first launch."""
    text = source(stage, variant)
    name = f"<lazyein kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)  # Triton reads the source back
    namespace: dict[str, Any] = {"__name__": "lazyein_kernel"}
    exec(compile(text, name, "exec"), namespace)
    if is_interpreted():
        namespace.update(importlib.import_module("lazyein.backends.triton.interpreted").STAND_INS)
    return namespace["kernel"]


def compiler_options(variant: Variant) -> dict[str, Any]:
    """Products are fused with sums only where the source says so, and libdevice keeps subnormal numbers."""
    _, _, warps, stages = variant.tiles
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False, "enable_reflect_ftz": False}


def launch(stage: Stage, variant: Variant, programs: int, arguments: Sequence[Any], device: torch.device) -> None:
    """Start the kernel on the device's current stream, without waiting for it."""
    try:
        kernel = load(stage, variant)[(programs,)]
        if is_interpreted():
            with _interpreter_lock, np.errstate(all="ignore"):
                kernel(*arguments)
        else:
            with torch.cuda.device(device):
                kernel(*arguments, **compiler_options(variant))
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # Triton's passes, ptxas and the C compiler of its launcher each raise their own
        last_line = (str(error).strip().splitlines() or [""])[-1]
        raise KernelError(f"its kernel failed to compile ({type(error).__name__}: {last_line})") from error

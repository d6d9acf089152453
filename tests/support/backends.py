"""Which compiled backends this machine can test, and where Triton's kernels run."""

import importlib.util
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from lazyein._options import current_options
from lazyein.backends.triton import fallback
from lazyein.runtime import execution

COMPILERS = [
    name for name, package in [("llvm", "llvmlite"), ("triton", "triton")] if importlib.util.find_spec(package)
]
HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


class OnGpu(fallback.FusedOrTiled):
    """Lets tests that are written for CPU tensors run compiled kernels, on copies with the same strides."""

    def __init__(self, nest, device, *args, **kwargs):
        self._home = device
        super().__init__(nest, DEVICE if device.type == "cpu" else device, *args, **kwargs)

    def run(self, tensors):
        if self._home.type != "cpu":
            return super().run(tensors)
        return [result.cpu() for result in super().run([_copied(tensor) for tensor in tensors])]


def _copied(tensor):
    tensor = tensor.detach().clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor.detach()
    memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return memory.to(DEVICE).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def prepare_triton():
    """Call this before Triton is imported."""
    if HAS_GPU:
        fallback.FusedOrTiled = OnGpu
    else:
        os.environ["TRITON_INTERPRET"] = "1"


@contextmanager
def allowing_tf32():
    previous = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous


# What each compiler calls to start a kernel.
LAUNCHERS = {"llvm": ("llvm.fused", "run_on_threads"), "triton": ("triton.compilation", "launch")}


@contextmanager
def watching_kernels():
    """Yields the backends that are forced, already or for some evaluation inside, and those that launch a kernel."""
    forced, launched = {current_options().backend}, set()

    def watched(module, name, note):
        def call(*args, function=getattr(module, name), **kwargs):  # noqa: B008
            note(*args)
            return function(*args, **kwargs)

        return mock.patch.object(module, name, call)

    with ExitStack() as stack:
        stack.enter_context(watched(execution, "make_plan", lambda program, context: forced.add(context.backend)))
        for compiler in COMPILERS:
            path, name = LAUNCHERS[compiler]
            module = importlib.import_module(f"lazyein.backends.{path}")
            stack.enter_context(watched(module, name, lambda *_, compiler=compiler: launched.add(compiler)))
        yield forced, launched

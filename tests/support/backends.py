"""Which compiled backends this machine can test, and where Triton's kernels run."""

import importlib.util
import os

import torch

from lazyein.backends.triton import fallback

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

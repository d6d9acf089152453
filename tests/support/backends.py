"""Which compiled backends this machine can test, and where Triton's kernels run."""

import hashlib
import importlib.util
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from lazyein.backends.triton import fallback
from lazyein.runtime import execution, jobs
from lazyein.runtime.planner import make_plan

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


def share_object_code(folder):
    """Compile a kernel once in a run of the suite, whichever worker meets it, and however often a cache drops it."""
    from lazyein.backends.llvm import fused, jit

    def stored(module, target, compile=jit._object_code):
        path = folder / hashlib.sha256(f"{target!r}{module}".encode()).hexdigest()
        if not path.exists():
            (own := path.with_suffix(f".{os.getpid()}")).write_bytes(compile(module, target))
            own.replace(path)
        return path.read_bytes()

    def compile_module(module, target):
        with jit._lock, mock.patch.object(jit, "_object_code", stored):  # The tests of `jit` get the real one.
            return jit.compile_module(module, target)

    return mock.patch.object(fused, "compile_module", compile_module)


@contextmanager
def allowing_tf32():
    previous = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous


@contextmanager
def nothing_stored():
    """Keep wide features and columns inside a kernel. With few pairs, the planner would store them and call BLAS."""

    def first_and_reduced(body, axes, reduced, must_reduce, choose=jobs.choose_pair):
        return choose(body, axes if reduced is None else axes[:1], reduced, must_reduce=True)

    def is_nest(node, within_reduction, original=jobs._is_a_nest_itself):
        return node.label != "sum" and original(node, within_reduction)

    make_plan.cache_clear()
    try:
        with mock.patch.multiple(jobs, choose_pair=first_and_reduced, _is_a_nest_itself=is_nest):
            yield
    finally:
        make_plan.cache_clear()


# What each compiler calls to start a kernel.
LAUNCHERS = {"llvm": ("llvm.fused", "run_on_threads"), "triton": ("triton.compilation", "launch")}


@contextmanager
def watching_kernels():
    """Yields the backends that are forced on some plan, and those that launch a kernel."""
    forced, launched = set(), set()

    def watched(module, name, note):
        def call(*args, function=getattr(module, name), **kwargs):  # noqa: B008
            note(*args)
            return function(*args, **kwargs)

        return mock.patch.object(module, name, call)

    with ExitStack() as stack:
        stack.enter_context(watched(execution, "budget_for", lambda options, device: forced.add(options.backend)))
        for compiler in COMPILERS:
            path, name = LAUNCHERS[compiler]
            module = importlib.import_module(f"lazyein.backends.{path}")
            stack.enter_context(watched(module, name, lambda *_, compiler=compiler: launched.add(compiler)))
        yield forced, launched

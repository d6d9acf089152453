"""These tests force the Triton backend, on CUDA tensors if there is a GPU."""

from dataclasses import replace

import pytest
from triton.runtime.interpreter import interpreter_builder

import lazyein as le
from lazyein.backends.triton import fused, tiling
from lazyein.runtime.planner import make_plan

# The interpreter spends a sixth of its time on testing integers for overflow, and heeds the outcome only to debug.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=interpreter_builder.options.debug)


@pytest.fixture(autouse=True)
def triton_backend():
    with le.options(backend="triton"):
        yield


@pytest.fixture
def fresh_plans(monkeypatch):
    """For a test that changes what plans depend on."""
    monkeypatch.setattr(fused, "_failures", {})
    make_plan.cache_clear()
    yield
    make_plan.cache_clear()


@pytest.fixture
def gpu_tiles(monkeypatch, fresh_plans):
    """Make the interpreter, too, use the small tiles and many chunks of a GPU."""
    monkeypatch.setattr(fused, "interpreted_tiles", fused.choose_tiles)
    monkeypatch.setattr(fused, "INTERPRETED_PROGRAMS", fused.MIN_PROGRAMS)


@pytest.fixture
def large_work(monkeypatch, gpu_tiles):
    """Give small problems the kernels of large ones."""
    monkeypatch.setattr(tiling, "MANY_PAIRS", 0)

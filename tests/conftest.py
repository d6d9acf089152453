"""Fixtures and Hypothesis settings for the whole suite.

The property tests replay the same examples on every run. To search further, from fresh seeds:

    LAZYEIN_EXAMPLES=2000 pytest tests/properties
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import lazyein as le

pytest.register_assert_rewrite("tests.support")

EXAMPLES = os.environ.get("LAZYEIN_EXAMPLES")

settings.register_profile(
    "lazyein",
    max_examples=int(EXAMPLES or 15),
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
)
settings.load_profile("lazyein")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["llvm", "tiled", "dense"])
def backend(request):
    """Force each backend in turn: left alone, the planner sends every small problem to the dense one."""
    with le.options(backend=request.param):
        yield request.param


@pytest.fixture(params=["llvm", "tiled"])
def streaming_backend(request):
    """Force each backend that never stores the whole array."""
    with le.options(backend=request.param):
        yield request.param


@pytest.fixture(params=["llvm", "tiled"])
def small_budget(request):
    """The streaming backends under a budget so tight that a 65 × 203 array takes many tiles."""
    with le.options(backend=request.param, max_memory="48KB"):
        yield request.param

"""Fixtures and Hypothesis settings for the whole suite.

Without LAZYEIN_THOROUGH=1, the slowest repetitions are left out: see tests/support/tiers.py.

The property tests replay the same examples on every run. To search further, from fresh seeds:

    LAZYEIN_EXAMPLES=2000 pytest tests/properties

That variable also runs every sample of torch's operator database, in tests/frontend/test_op_db.py.

Triton kernels run on the GPU if there is one, and otherwise in Triton's interpreter. LAZYEIN_SHARD=2/8 runs the third
eighth of the tests, for machines without pytest-xdist.

Forcing a backend does not force it on plain matrix products or on hoisted work. So in the backend suite, a test that
forces Triton or LLVM fails unless one of its kernels ran. Mark a test that means none to run `no_kernel`.
"""

import gc
import importlib.util
import os
from contextlib import nullcontext

import pytest
import torch

import lazyein as le

pytest.register_assert_rewrite("tests.support")

from tests.support import tiers  # noqa: E402
from tests.support.backends import COMPILERS, prepare_triton, share_object_code, watching_kernels  # noqa: E402
from tests.support.verifier import verify_after_each_pass  # noqa: E402

EXAMPLES = os.environ.get("LAZYEIN_EXAMPLES")
# Triton's interpreter is slow, so the backend fixtures include it only here, unless LAZYEIN_EXAMPLES asks for more.
ON_TRITON = ("tests/backends/", "tests/runtime/test_gradients.py")
# A tree needs hundreds of points, so of these tests it gets only the first case, and only if marked `on_triton`.
BARELY_ON_TRITON = "tests/backends/skipping/"
# These run first. Near the end, one of them would leave the other workers idle.
LONGEST = ("tests/test_devices.py", "tests/frontend/test_op_db.py", "tests/backends/triton/test_compilation.py")

# At Python's thresholds, the collector takes a fifth of the suite's time, on modules and caches that are never garbage.
gc.set_threshold(100_000, 20, 20)
prepare_triton()
verify_after_each_pass()
collect_ignore = [] if "triton" in COMPILERS else ["backends/triton"]

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "lazyein",
        max_examples=int(EXAMPLES or 15 // tiers.THINNING),
        derandomize=not EXAMPLES,
        deadline=None,
        database=None,
        print_blob=True,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
    )
    settings.load_profile("lazyein")


def _forces_triton(item):
    return hasattr(item, "callspec") and any(
        item.callspec.params.get(name) == "triton" for name in ("backend", "streaming_backend", "small_budget")
    )


def _affordable(items):
    taken = set()
    for item in items:
        if not _forces_triton(item):
            yield item
        elif not item.nodeid.startswith(BARELY_ON_TRITON):
            yield from [item] * item.nodeid.startswith(ON_TRITON)
        elif item.get_closest_marker("on_triton") and item.function not in taken:
            taken.add(item.function)
            yield item


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if not EXAMPLES:
        items[:] = _affordable(list(items))
    if not tiers.IS_THOROUGH:
        items[:] = tiers.quick(items)
    shard, shards = map(int, os.environ.get("LAZYEIN_SHARD", "0/1").split("/"))
    items[:] = sorted(items[shard::shards], key=lambda item: not item.nodeid.startswith(LONGEST))
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not item.nodeid.startswith(ON_TRITON):
        return (yield)
    with watching_kernels() as (forced, launched):
        result = yield
    if (idle := forced.intersection(COMPILERS) - launched) and not item.get_closest_marker("no_kernel"):
        pytest.fail(f"the test forces {' and '.join(sorted(idle))}, which ran no kernel", pytrace=False)
    return result


@pytest.fixture(autouse=True, scope="session")
def object_code(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "object-code"
    folder.mkdir(exist_ok=True)
    with share_object_code(folder) if "llvm" in COMPILERS else nullcontext():
        yield


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[*COMPILERS, "tiled", "dense"])
def backend(request):
    """Force each backend in turn: left alone, the planner sends every small problem to the dense one."""
    with le.options(backend=request.param):
        yield request.param


@pytest.fixture(params=[*COMPILERS, "tiled"])
def streaming_backend(request):
    """Force each backend that never stores the whole array."""
    with le.options(backend=request.param):
        yield request.param


@pytest.fixture(params=[*COMPILERS, "tiled"])
def small_budget(request):
    """The streaming backends under a budget so tight that a 65 × 203 array takes many tiles."""
    with le.options(backend=request.param, max_memory="48KB"):
        yield request.param

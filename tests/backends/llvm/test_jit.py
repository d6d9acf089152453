"""The life cycle of compiled code."""

import ctypes
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from llvmlite import ir

from lazyein.backends.llvm.jit import compile_module
from lazyein.backends.llvm.target import host
from lazyein.backends.llvm.vector import Builder
from tests.backends.llvm.targets import AVX2, NEON

DOUBLE = ir.DoubleType()


def adder(number, through=None):
    """f(x) = x + number, or `through` of that."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(DOUBLE, [DOUBLE]), "f")
    builder = Builder(function.append_basic_block(), host())
    total = builder.fadd(function.args[0], DOUBLE(number))
    builder.ret(builder.intrinsic(through, DOUBLE, [total]) if through else total)
    return module


def call(compiled, x):
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(compiled.address("f"))(x)


def works(number):
    return call(compile_module(adder(number), host()), 1) == number + 1


def test_code_outlives_its_neighbours():
    kept = compile_module(adder(2), host())
    assert all(works(number) for number in range(5))
    gc.collect()
    assert works(0)
    assert call(kept, 1) == 3


def test_libm_resolves():
    assert call(compile_module(adder(2, through="cbrt"), host()), 6) == 2


def test_an_unresolved_symbol_raises():
    with pytest.raises(RuntimeError):
        compile_module(adder(0, through="no_such_function"), host())
    assert works(1)


def test_a_foreign_target_is_refused():
    with pytest.raises(ValueError, match="cannot run"):
        compile_module(adder(0), AVX2 if NEON.runs_here else NEON)


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(works, range(40)))


def test_dropped_code_is_freed():
    count = 200
    assert all(works(number) for number in range(20))
    before = psutil.Process().memory_info().rss
    assert all(works(number) for number in range(count))
    assert psutil.Process().memory_info().rss - before < 5_000 * count


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_amid_compiles_can_compile():
    inherited, stop = compile_module(adder(2), host()), threading.Event()

    def keep_compiling():
        while not stop.wait(0.001):
            works(0)

    thread = threading.Thread(target=keep_compiling)
    thread.start()
    try:
        for _ in range(3):
            if (child := os.fork()) == 0:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(20)
                    os._exit(0 if works(5) and call(inherited, 1) == 3 else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()

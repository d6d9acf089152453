"""Compiling a kernel that is written directly in LLVM, and not made from a formula."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from lazyein.backends.llvm.control import started
from lazyein.backends.llvm.jit import Compiled, compile_module
from lazyein.backends.llvm.memory import POINTER
from lazyein.backends.llvm.target import Target
from lazyein.backends.llvm.threads import Worker
from lazyein.backends.llvm.vector import Builder


def compile_worker(write: Callable[[Builder], None], target: Target) -> tuple[Any, Compiled]:
    """A worker with the body that `write` emits, and its code, which must outlive it. It takes one pointer."""
    module = ir.Module()
    builder = started(ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER]), "worker"), target)
    write(builder)
    builder.ret_void()
    code = compile_module(module, target)
    return Worker(code.address("worker")), code

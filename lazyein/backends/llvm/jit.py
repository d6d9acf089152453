"""From an LLVM module to machine code in this process."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterator

import llvmlite.binding as llvm
from llvmlite import ir

from lazyein.backends.llvm.target import Target

# LLVM's level-1 function simplification is SROA, CSE, instcombine, CFG simplification and the loop passes (LICM among
# them). It has no inliner and no vectoriser, which explicitly vectorised kernels have no use for.
SIMPLIFICATION_LEVEL = 1
CODEGEN_LEVEL = 2

_lock = threading.RLock()
# Code whose owner has died, for the next compile to free. The garbage collector may run in any thread that holds any
# lock, or during interpreter exit, so it must not enter LLVM itself.
_retired: list[tuple[llvm.ResourceTracker, llvm.LLJIT]] = []


class Compiled:
    """The machine code of one module. Its addresses are valid while this object lives."""

    def __init__(self, library: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
        self._library = library
        weakref.finalize(self, _retired.append, (library, linker))

    def address(self, name: str) -> int:
        """Where the externally visible function `name` starts."""
        return self._library[name]


def compile_module(module: ir.Module, target: Target) -> Compiled:
    """Compile and load `module`. A symbol that this process cannot supply raises RuntimeError."""
    if not target.runs_here:
        raise ValueError(f"This machine cannot run code for {target.cpu} ({target.triple}).")
    with _lock:
        while _retired:
            for resource in _retired.pop():
                resource.close()
        return _link(_object_code(module, target), module)


def _object_code(module: ir.Module, target: Target) -> bytes:
    with _optimised(module, target) as optimised:
        return _machine(target).emit_object(optimised)


@contextlib.contextmanager
def _optimised(module: ir.Module, target: Target) -> Iterator[llvm.ModuleRef]:
    machine = _machine(target)
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.triple = target.triple
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        for function in parsed.functions:
            if not function.is_declaration:
                _simplify(function, machine)
        yield parsed


def _simplify(function: llvm.ValueRef, machine: llvm.TargetMachine) -> None:
    with llvm.create_pipeline_tuning_options(speed_level=SIMPLIFICATION_LEVEL) as options:
        options.loop_unrolling = False
        # A run leaves dangling callbacks in its pass builder, which therefore serves only once.
        with llvm.create_pass_builder(machine, options) as builder:
            passes = builder.getFunctionPassManager()
            passes.run(function, builder)
            _free(passes)


def _free(passes: llvm.FunctionPassManager) -> None:
    """Free a pass manager, whose own `close` inherits a `_dispose` that does nothing."""
    if type(passes)._dispose is llvm.ffi.ObjectRef._dispose:
        llvm.ffi.lib.LLVMPY_DisposeNewFunctionPassManger(passes)
    passes.close()


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_native_target()  # the others' code would be paged in for nothing
    llvm.initialize_native_asmprinter()
    # The small code model addresses constants relative to the instruction pointer, which costs no register.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=CODEGEN_LEVEL, reloc="pic", codemodel="small"
    )


def _link(code: bytes, module: ir.Module) -> Compiled:
    # ORC reports an unresolved symbol, where MCJIT would leave a call to address zero. JITLink keeps code and constants
    # together, as the small code model needs. A shared linker would keep 8 kB of every library that it ever held.
    linker = llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for function in module.functions:
        if not function.is_declaration and function.linkage not in ("internal", "private"):
            library.export_symbol(function.name)
    return Compiled(library.link(linker, "kernel"), linker)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # Forking waits for a compile in progress, so that the child inherits LLVM in a consistent state.
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock
    )

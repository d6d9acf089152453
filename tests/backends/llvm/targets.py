"""Processors to compile for, besides this machine's."""

import llvmlite.binding as llvm

from lazyein.backends.llvm.target import Target


def _triple(architecture):
    """This process's own triple where the architecture matches, so that the code can also be run."""
    here = Target(llvm.get_process_triple(), "", "")
    return here.triple if here.architecture == architecture else f"{architecture}-unknown-linux-gnu"


SSE2 = Target(_triple("x86_64"), "x86-64", "+sse2")
AVX2 = Target(_triple("x86_64"), "x86-64-v3", f"{SSE2.features},+sse4.1,+avx,+avx2,+fma,+f16c")
AVX512 = Target(_triple("x86_64"), "x86-64-v4", f"{AVX2.features},+avx512f,+avx512bw,+avx512dq,+avx512vl")
NEON = Target(_triple("aarch64"), "generic", "+neon")

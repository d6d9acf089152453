"""The processors that kernels are compiled for."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """A processor as LLVM names it. `features` reads like "+avx2,+fma,-avx512f"."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    @property
    def architecture(self) -> str:
        name = self.triple.partition("-")[0]
        return "aarch64" if name == "arm64" else name

    @property
    def vector_bytes(self) -> int:
        """The width of a vector register."""
        return 64 if self.has("avx512f") else 32 if self.has("avx2") else 16

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.has("avx512f") or self.architecture == "aarch64" else 16

    @property
    def divides_slowly(self) -> bool:
        """Whether the divider is much narrower than a register, as on Intel's AVX-512 cores."""
        return self.has("avx512dq") and not self.cpu.startswith("znver")

    @property
    def subtracts_freely(self) -> bool:
        """Whether it subtracts on other units than it multiplies on, as AMD's Zen cores do."""
        return self.cpu.startswith("znver")

    @property
    def runs_here(self) -> bool:
        """Whether this machine can execute the target's code."""
        return self.architecture == host().architecture and self._enabled <= host()._enabled

    @functools.cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(flag[1:] for flag in self.features.split(",") if flag.startswith("+"))


@functools.cache
def host() -> Target:
    """The processor of this machine."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every operating system.
        features = ""
    return Target(triple, llvm.get_host_cpu_name(), features)

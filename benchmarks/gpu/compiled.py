"""Kernels compiled for a GPU that need not be there, and what their machine code holds.

Triton cannot compile in a process that has imported it for its interpreter.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import lazyein as le
from lazyein.backends.skipping.skipping import Skipping
from lazyein.backends.triton import compilation

WARP = 32


class Kernel(NamedTuple):
    binary: Any  # what Triton's launcher would load
    pairs: int  # in one block
    role: str = "main"

    @property
    def usage(self) -> tuple[int, int]:
        """Each thread's registers, and the bytes of its stack, where spilled registers go."""
        found = dict(re.findall(r"([A-Z]+):(\d+)", self._dump("-res-usage")))
        return int(found["REG"]), int(found["STACK"])

    @property
    def threads(self) -> int:
        return self.binary.metadata.num_warps * WARP

    def instructions_a_pair(self) -> float | None:
        """In the shortest loop that takes an exponential for each pair of a thread, if there is one."""
        pairs = self.pairs / self.threads
        return min((len(loop) / pairs for loop in self.loops() if loop.count("MUFU.EX2") >= pairs), default=None)

    def loops(self) -> list[list[str]]:
        """For each branch backwards, the opcodes from its target up to it."""
        opcodes: list[str] = []
        places, found = {}, []
        for line in self._dump("-sass").splitlines():
            if parts := re.match(r"\s*/\*(\w+)\*/\s+(?:@\S+\s+)?([\w.]+)([^;]*);", line):
                address, opcode, operands = parts.groups()
                places[int(address, 16)] = len(opcodes)
                opcodes.append(opcode)
                if opcode.split(".")[0] == "BRA" and (target := int(operands.split()[-1], 16)) in places:
                    found.append(opcodes[places[target] :])
        return found

    def _dump(self, option: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(self.binary.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
            return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def target(capability: int) -> None:
    """Have Triton compile for such a GPU from now on."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, WARP),
    )
    triton.runtime.driver.set_active(driver)


def kernels_of(run: Callable[[], object], capability: int) -> list[Kernel]:
    """What `run()` would launch, if its CPU tensors were on such a GPU. Its results are meaningless."""
    kernels = []

    def launch(stage: Any, variant: Any, programs: int, arguments: Any, device: torch.device) -> None:
        options, tiles = compilation.compiler_options(variant), variant.tiles
        binary = compilation.load(stage, variant).warmup(*arguments, grid=(programs,), **options)
        kernels.append(Kernel(binary, tiles.lanes * tiles.rows, stage.role))
        for buffer in arguments:
            if isinstance(buffer, torch.Tensor) and buffer.dtype == torch.int64:
                buffer.zero_()  # positions, which later steps may read

    target(capability)
    with (
        patch.multiple(compilation, launch=launch, check_device=lambda device: None),
        # Nothing may act on results that no kernel has written: neither a search, nor a second try at gradients.
        patch.object(Skipping, "run", lambda self, tensors: self._plain.run(tensors)),
        patch("lazyein.runtime.autograd._are_readable", lambda *_: False),
        le.options(backend="triton"),
    ):
        run()
    return kernels

"""What happens when a kernel fails to compile, which shows only on its first run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazyein.backends.nest import Nest
from lazyein.backends.tiled.tiles import Tiled
from lazyein.backends.triton.compilation import KernelError
from lazyein.backends.triton.fused import Fused
from lazyein.errors import BackendError


class FusedOrTiled(Fused):
    """Runs in tiles once its kernel has failed, unless the backend `is_forced`.

    Later plans do not choose that kernel, and say why. `on_failure` should drop the plans that already have.
    """

    def __init__(
        self, nest: Nest, device: torch.device, budget: int, is_forced: bool, on_failure: Callable[[], None]
    ) -> None:
        super().__init__(nest, device, budget)
        self._budget, self._is_forced, self._on_failure = budget, is_forced, on_failure

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.failure is None:
            try:
                return super().run(tensors)
            except KernelError as error:
                self._on_failure()
                if self._is_forced:
                    raise self._error() from error
                warnings.warn(
                    f"lazyein runs a formula in tiles, which is slower: {error}.", RuntimeWarning, stacklevel=1
                )
        if self._is_forced:
            raise self._error()
        return Tiled(self._nest, self._device, self._budget).run(tensors)

    def _error(self) -> BackendError:
        return BackendError(f'backend "triton" cannot run this formula: {self.failure}. Use "auto".')

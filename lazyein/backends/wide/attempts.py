"""What the executables of this package share: each looks at the data, and may leave them to the plain step."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from lazyein.backends.inputs import in_memory
from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.formula.walk import sources

logger = logging.getLogger("lazyein")


class Attempt(ABC):
    """Runs a nest in place of the `plain` executable, unless the data would not give the same."""

    _method: str  # its name in the log

    def __init__(self, nest: Nest, plain: Executable) -> None:
        self._nest, self._plain, self._sources = nest, plain, sources(nest.outputs)
        self._slots = 1 + max((source.slot for source in self._sources), default=0)

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        try:
            with torch.no_grad():
                return self._attempt(tensors[: self._slots])
        except Refusal as refusal:
            logger.debug("no %s, since %s", self._method, refusal)
        return self._plain.run(tensors)  # outside the handler, whose traceback holds the attempt's memory

    @abstractmethod
    def _attempt(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The nest's outputs, or a `Refusal` that says what is amiss with the data."""

    def _in_memory(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = list(tensors)
        for source in self._sources:
            inputs[source.slot] = in_memory(tensors[source.slot], source).detach()
        return inputs

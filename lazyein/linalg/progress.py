"""Following an iteration whose length is not known: when to look at its errors, and its progress bar."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from lazyein._options import current_options
from lazyein._progress import converging
from lazyein.dag.devices import read_back

# With so many rows, a GPU's product with a kernel matrix is estimated at 10 ms, which is dearer than any wait.
LONG_COLUMNS = 50_000
# Otherwise the next look comes after this share of the iterations that seem to be left, and at most after that share
# of those so far. On kernel matrices, 20 to 100 iterations then take 8 to 14 looks, and few are done in vain.
SHARE_OF_REST, SHARE_OF_PAST = 3 / 4, 1 / 2


class Watch:
    """A look makes the host wait for a GPU. So there the iteration runs on between looks, with finished columns frozen.

    It stops only on a look, so this changes when convergence is noticed, and never what counts as converged.
    """

    def __init__(self, b: Tensor, max_iter: int, reach: Callable[[float], None]) -> None:
        self._is_sparing, self._max_iter, self._reach = not b.is_cpu and b.shape[-2] < LONG_COLUMNS, max_iter, reach
        self._count, self._due = 0, 1
        self._looks: list[tuple[int, float]] = []  # the first and the latest: the iteration, and the digits to go

    def is_due(self) -> bool:
        """Call it once in each iteration. The last that is allowed is always due."""
        self._count += 1
        return self._count >= min(self._due, self._max_iter)

    def look(self, excess: Tensor) -> list[float]:
        """Each column's largest in the batch, of errors as multiples of their targets. One that is finished is 0."""
        rows = excess if excess.ndim == 2 else excess.reshape(-1, excess.shape[-1])
        errors = read_back(rows[0] if len(rows) == 1 else rows.amax(0))
        if 1 < (worst := max(errors)) < math.inf:
            self._note(math.log(worst))
        return errors

    def _note(self, digits: float) -> None:
        if self._is_sparing:
            gap = max(SHARE_OF_PAST * self._count, 2)
            rate = max(((then - digits) / max(self._count - count, 1) for count, then in self._looks), default=0)
            self._due = self._count + math.ceil(min(gap, SHARE_OF_REST * digits / rate) if rate > 0 else gap)
        self._looks[1:] = [(self._count, digits)]
        self._reach(max(1 - digits / self._looks[0][1], 0))


@contextmanager
def closing_in(label: str, b: Tensor, max_iter: int) -> Iterator[Watch]:
    """For an iteration on columns like `b`. The bar shows the share of digits gained."""
    with converging(label, current_options().progress) as reach:
        yield Watch(b, max_iter, reach)

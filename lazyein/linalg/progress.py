"""A progress bar for iterations whose number is not known."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from lazyein._options import current_options
from lazyein._progress import converging


@contextmanager
def closing_in(label: str) -> Iterator[Callable[[Tensor], None]]:
    """Yields a function that takes each error as a multiple of its target. The bar shows the share of digits gained."""
    digits: list[float] = []

    with converging(label, current_options().progress) as reach:

        def report(excess: Tensor) -> None:
            worst = float(excess.nan_to_num(0).max())
            if worst > 1:
                digits[1:] = [math.log(worst)]
                reach(max(1 - digits[-1] / digits[0], 0))

        yield report

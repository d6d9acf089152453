"""One progress bar for a piece of work, however many loops it has inside one another."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

# Unless a bar was asked for, work that ends sooner shows none.
DELAY_SECONDS = 2.0
# A longer step that visits every pair logs why, since more memory or another formula may save nearly all of its time.
LONG_SECONDS = 60


class _Work:
    """A bar, and the share of it that the innermost running loop stands for."""

    def __init__(self, label: str, wanted: bool | None) -> None:
        self.label, self.began, self.wanted = label, time.monotonic(), wanted
        self.start, self.width = 0.0, 1.0
        self.bar: Any = None

    def reach(self, fraction: float) -> None:
        if self.wanted is None and time.monotonic() - self.began >= DELAY_SECONDS:
            self.wanted = _is_interactive()
        if self.bar is None and self.wanted:
            with warnings.catch_warnings(action="ignore"):  # A notebook without ipywidgets gets a bar of text.
                from tqdm.auto import tqdm  # 50 ms that most programs never need

            layout = "{l_bar}{bar}| {elapsed}<{remaining}"
            # By default tqdm waits for a step as large as the last ones, and stands still where work gets slower.
            self.bar = tqdm(desc=self.label, total=1.0, initial=fraction, bar_format=layout, leave=False, miniters=0)
        if self.bar is not None:
            self.bar.update(max(min(fraction, 1.0) - self.bar.n, 0.0))


class _State(threading.local):
    work: _Work | None = None


_state = _State()


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class showing:
    """Lets the loops inside move a bar. Within other work, they move that work's bar."""

    def __init__(self, label: str, wanted: bool | None) -> None:
        self._label, self._wanted = label, wanted

    def __enter__(self) -> None:
        self._work = None
        if _state.work is None:
            _state.work = self._work = _Work(self._label, self._wanted)

    def __exit__(self, *_: object) -> None:
        if self._work is not None:
            _state.work = None
            if self._work.bar is not None:
                self._work.bar.close()


def tracked(items: Iterable[T], count: int | None = None, weights: Sequence[float] | None = None) -> Iterable[T]:
    """The items, with the bar moving on as each is finished. `weights` says how long each takes."""
    work = _state.work
    if work is None:
        return items
    if weights is not None:
        whole = sum(weights)
        return _advancing(work, items, (weight / whole for weight in weights))
    total = max(len(items) if count is None and isinstance(items, Sized) else count or 1, 1)
    return _advancing(work, items, (1 / total for _ in range(total)))


def meanwhile(items: Iterable[T]) -> Iterable[T]:
    """The items of a loop that stands for no share of the bar. The bar still appears, and its clock runs."""
    work = _state.work
    return items if work is None else _advancing(work, items, iter(()))


def _advancing(work: _Work, items: Iterable[T], shares: Iterator[float]) -> Iterator[T]:
    start, width = work.start, work.width
    try:
        done = start
        for item in items:
            work.start, work.width = done, width * next(shares, 0.0)
            done += work.width
            yield item
            work.reach(done)
    finally:
        work.start, work.width = start, width


@contextmanager
def share(fraction: float) -> Iterator[None]:
    """The loops inside stand for this fraction of what is left of the current share, and later ones for the rest."""
    work = _state.work
    if work is None:
        yield
        return
    start, width = work.start, work.width
    work.width = fraction * width
    try:
        yield
    finally:
        work.start, work.width = start + fraction * width, (1 - fraction) * width


@contextmanager
def converging(label: str, wanted: bool | None) -> Iterator[Any]:
    """For work of unknown length: yields a function that takes the fraction done. Inner loops leave the bar alone."""
    with showing(label, wanted):
        work = _state.work
        assert work is not None
        start, width = work.start, work.width
        work.width = 0.0
        try:
            yield lambda fraction: work.reach(start + width * fraction)
        finally:
            work.width = width

"""What every kind of nest answers, with the answers of the plainest: each entry is stored in its own place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import or_
from typing import ClassVar

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.tiled.merging import State
from lazyein.backends.tiled.reads import Window, span
from lazyein.formula.expr import TRUE, Array, Expr, Output, Program, Reduce, TopK, Var


class Kind:
    """Owns a nest's buffers and their merge, for tiles and kernels alike.

    Attributes:
        terms: (formula, blank) pairs. A pair at which each formula equals its blank need not be visited.
        tile_formulas: What torch computes for each tile.
        dense_formulas: What it computes for the nest in one piece.
        shapes: Those of the buffers that a CPU kernel fills.
        whole: The axes of the outputs that are never cut.
        standings: What a lane knows from some of its rows that lets it pass over others, such as its best value.
    """

    # Whether the rows are folded away, so that each chunk of them gives a part, and the parts are merged.
    folds_rows: ClassVar[bool] = False
    # Whether buffers start as zeros and any pair may add to any place, so that each thread needs a copy.
    adds_anywhere: ClassVar[bool] = False
    # Whether several outputs can share one nest.
    is_joinable: ClassVar[bool] = True
    # The memory that the parts and their merge take, in multiples of the parts.
    merge_copies: ClassVar[int] = 2

    def __init__(self, outputs: Program, row: Var) -> None:
        self.outputs, self.row = outputs, row
        self.terms: Sequence[tuple[Expr, Expr]] = ()
        self.tile_formulas: Sequence[Expr] = outputs
        self.dense_formulas: Sequence[Expr] = outputs
        self.shapes = [output.shape for output in outputs]
        self.whole: tuple[Var, ...] = ()
        self.standings: Sequence[Array] = ()

    @staticmethod
    def matches(output: Output, row: Var) -> bool:
        return True

    def matters(self, standings: Sequence[Expr], position: Expr) -> Expr:
        """A condition on a pair. Given the standings of other rows, those that fail it may all be left out."""
        return reduce(or_, (term.ne(blank.to(term.dtype)) for term, blank in self.terms)) if self.terms else TRUE

    def promise(self) -> Expr | None:
        """A value that is high for the pairs which raise the standings most."""
        return None

    def standings_from(self, stored: Callable[[Array], Expr], position: Expr) -> Sequence[Expr]:
        """The standings, from arrays that were computed over some of the rows. `stored` asks for one, and reads it."""
        return ()

    def combined(self, total: Tensor, part: Tensor) -> Tensor:
        """For an output that is no `Array`, the result over two sets of pairs."""
        raise NotImplementedError

    def merged(self, parts: Sequence[Tensor]) -> State:
        """One set of buffers, from several along a first axis."""
        return parts

    def finish(self, buffers: State) -> Sequence[Tensor]:
        """The outputs."""
        return buffers

    def from_dense(self, values: State) -> Sequence[Tensor]:
        """The outputs, from the values of `dense_formulas`."""
        return values

    def tile_bytes(self, lengths: dict[Var, int]) -> int:
        """What `from_tiles` allocates besides the outputs and the tiles."""
        return 0

    def tile_operations(self, lengths: dict[Var, int]) -> float:
        """What `from_tiles` computes for each tile, besides its formulas, in units of an op's cost."""
        return 0

    def from_tiles(
        self, strips: Iterable[Sequence[Window]], compute: Callable[[Window], State], device: torch.device
    ) -> Sequence[Tensor]:
        """The outputs. The windows of a strip differ only in their rows, and `compute` gives `tile_formulas` there."""
        results = [torch.empty(output.shape, dtype=output.dtype, device=device) for output in self.outputs]
        for windows in strips:
            for window, values in self._blocks(windows, compute):
                for result, output, value in zip(results, self.outputs, values, strict=True):
                    result[cut_to(output, window)] = value
        return results

    def _blocks(self, windows: Sequence[Window], compute: Callable[[Window], State]) -> Iterable[tuple[Window, State]]:
        """The finished blocks of the outputs that one strip gives."""
        return ((window, compute(window)) for window in tracked(windows))


def cut_to(output: Output, window: Window) -> tuple[slice, ...]:
    return tuple(slice(part.start, part.stop) for part in (span(var, window) for var in output.binds))


def finds_rows(output: Output) -> bool:
    """Whether its values are the numbers of rows."""
    body = output.body
    is_choice = type(body) is TopK or (isinstance(body, Reduce) and body.kind.startswith("arg"))
    return is_choice and body.binds[0].role == "row"


def lower_first(value: Expr) -> Expr:
    """A promise that is highest where the value is lowest."""
    return -(value if value.dtype.is_floating_point else value.to(torch.float32))

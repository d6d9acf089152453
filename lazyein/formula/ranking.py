"""The best values themselves, beside their positions."""

from __future__ import annotations

from typing import Self

from lazyein.formula.expr import Expr, TopK, Var


class TopValue(TopK):
    """The body's `rank`-th largest or smallest value. It has no derivative.

    A program lists it after the `TopK` of the same body, and one step then finds both.
    """

    __slots__ = ()

    def __new__(cls, var: Var, body: Expr, rank: Var, largest: bool) -> Self:
        return cls.make(largest, (body, rank), (var,), body.dtype)

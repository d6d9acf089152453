"""Errors in an index function, in the user's own terms: their names, their line, and what to do."""

from __future__ import annotations

import contextlib
import linecache
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lazyein.errors import ShapeError
from lazyein.formula.callers import LIBRARIES
from lazyein.formula.expr import Expr, Var
from lazyein.frontend.sizes import BareUse, fits, largest, limits_of


def located(error: Exception, function: Callable[..., Any]) -> Exception:
    """Put the user's line after the error's first sentence: where it was raised, or else where `function` starts."""
    if getattr(error, "_is_located", False) or len(error.args) != 1:
        return error
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [place for place in places if not place[0].startswith(LIBRARIES)]
    if not places and (code := getattr(function, "__code__", None)) is not None:
        places = [(code.co_filename, code.co_firstlineno)]
    if places:
        (path, line), (what, stop, advice) = places[-1], str(error).partition(". ")
        source = linecache.getline(path, line).strip()
        error.args = (f"{what}{stop.strip()}\n  {os.path.basename(path)}:{line}: {source}\n{advice}".rstrip(),)
        error._is_located = True  # type: ignore[attr-defined]
    return error


def _name_of(operand: Any, function: Callable[..., Any]) -> str:
    """The name under which the function sees a tensor, if it sees it directly."""
    code = getattr(function, "__code__", None)
    names: dict[str, Any] = {}
    if code is not None:
        names = {name: function.__globals__.get(name) for name in code.co_names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # a name that is not assigned yet
                names[name] = cell.cell_contents
    found = (name for name, value in names.items() if value is operand)
    return next(found, f"a tensor of shape {tuple(operand.shape)} ")


def _shape_text(indices: Sequence[Var], sizes: Mapping[Var, Any]) -> str:
    return "shape=(" + ", ".join(str(sizes.get(index)) for index in indices) + ("," if len(indices) == 1 else "") + ")"


def conflict(
    uses: Sequence[BareUse], indices: Sequence[Var], names: Mapping[Var, str], operands: Sequence[Any], function: Any
) -> ShapeError:
    index, smaller = uses[0].var, min(use.size for use in uses)

    def origin(use: BareUse) -> str:
        tensor = "a value " if use.slot is None else _name_of(operands[use.slot], function)
        return f"{use.size} from {tensor}[{names[index]}] (axis {use.axis})"

    hint = _shape_text(indices, {index: smaller}) if index in indices else "shape= where it is defined"
    return ShapeError(
        f"index {names[index]} has two sizes: {' and '.join(map(origin, uses))}. "
        f"To use only the first {smaller}, pass {hint}."
    )


def unsized(missing: Sequence[Var], indices: Sequence[Var], names: Mapping[Var, str]) -> ShapeError:
    listed = " and ".join(names[index] for index in missing)
    example = _shape_text(indices, {index: f"size_of_{names[index]}" for index in missing})
    return ShapeError(f"the size of index {listed} does not follow from the reads. Pass {example}.")


def out_of_range(size: int | None, body: Expr, indices: Sequence[Var], sizes: dict[Var, int]) -> IndexError:
    limits = limits_of(body)
    advice = "Pass a smaller shape=, or discard the read with torch.where."
    for index in indices:
        fitting = largest(lambda size: fits(limits, sizes | {index: size}, may_wrap=True))  # noqa: B023
        if 0 < fitting < sizes[index]:
            advice = f"Pass {_shape_text(indices, sizes | {index: fitting})}, or discard the read with torch.where."
            break
    shape = tuple(sizes[index] for index in indices)
    return IndexError(f"with indices of sizes {shape}, a read is out of range for an axis of size {size}. {advice}")

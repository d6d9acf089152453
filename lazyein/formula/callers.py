"""Where the user's code called a function that has no formula. Formulas are shared, so they cannot hold that."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch

from lazyein.formula.expr import Array, Call, Expr, Pick
from lazyein.formula.opaque import Opaque, TorchCall
from lazyein.formula.walk import postorder

LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))

# For each function with its shapes and options, the latest file and line to call it.
_callers: WeakKeyDictionary[Opaque, str] = WeakKeyDictionary()


def note_caller(name: str, array: Array) -> None:
    """Record the user's line, if the array is what the function of this name has just given by being called whole."""
    if isinstance(array.body, Pick) and isinstance(call := array.body.whole, Call) and call.function.name == name:
        places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        path, line = next((place for place in places if not place[0].startswith(LIBRARIES)), ("?", 0))
        _callers[call.function] = f"{os.path.basename(path)}:{line}"


def unfused_calls(formulas: Iterable[Expr]) -> list[str]:
    functions = dict.fromkeys(node.function for node in postorder(formulas) if isinstance(node, Call))
    names = (" at ".join(filter(None, (f.name, _callers.get(f)))) for f in functions if isinstance(f, TorchCall))
    return [f"{name} has no fused form" for name in names]

"""The keywords of a call that torch hands to `__torch_function__`."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch.nn.functional as F


def keywords_of(function: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """All of them. `F.l1_loss` does not pass on its `weight`, so that is read from its frame."""
    if function is F.l1_loss and kwargs and "weight" not in kwargs:
        for frame, _ in traceback.walk_stack(sys._getframe()):  # each mode in between calls it again, without one
            if frame.f_code is function.__code__ and (weight := frame.f_locals.get("weight")) is not None:
                return {**kwargs, "weight": weight}
    return kwargs or {}

"""Symbolic sizes, and the guards under which what was decided about them still holds."""

from lazyein.shapes.env import ShapeEnv
from lazyein.shapes.sizes import SymInt, contiguous_strides

__all__ = ["ShapeEnv", "SymInt", "contiguous_strides"]

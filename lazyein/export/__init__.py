"""Leaving Python as a standard graph."""

from lazyein.export.scalars import SymToTensorPass

__all__ = ["SymToTensorPass"]

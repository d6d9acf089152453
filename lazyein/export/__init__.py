"""Leaving Python as a standard graph."""

from lazyein.export.exporting import export
from lazyein.export.scalars import SymToTensorPass

__all__ = ["SymToTensorPass", "export"]

"""Interval arithmetic: formulas that bound a formula's values while some of its leaves range over boxes."""

from lazyein.formula.intervals.bounds import Bounds
from lazyein.formula.intervals.interval import Interval, between

__all__ = ["Bounds", "Interval", "between"]

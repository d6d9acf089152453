"""The expression language: immutable scalar formulas of index variables, and the passes over them."""

from lazyein.formula import storage as _storage  # noqa: F401  (makes formulas picklable)

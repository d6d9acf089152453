"""Torch's operations on lazy tensors: which node each one builds."""

# Importing a module enters its `@operation`s in the table.
from lazyein.lazy import cached, rebatched, transposed  # noqa: F401
from lazyein.operations import algebra, conversion, dropout, extremes, rearrangement, sparse, structural  # noqa: F401

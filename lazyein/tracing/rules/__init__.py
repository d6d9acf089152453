"""How each torch function becomes a formula. A function with no rule is called whole."""

from lazyein.tracing.rules import (
    assembly,
    elimination,
    indexing,
    layers,
    lookups,
    losses,
    matrices,
    products,
    reductions,
    statistics,
    views,
)

__all__ = [
    "assembly",
    "elimination",
    "indexing",
    "layers",
    "lookups",
    "losses",
    "matrices",
    "products",
    "reductions",
    "statistics",
    "views",
]

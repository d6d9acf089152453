"""A conformance check for nodes, built in or a user's own."""

from lazyein.testing.conformance import check_lazy

__all__ = ["check_lazy"]

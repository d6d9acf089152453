"""Forcing the far field at sizes where the exact product would be faster."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

from lazyein.farfield import blocks, grades
from lazyein.lazy import approximate


@contextmanager
def forced(leaf=32):
    """A node must be built inside this. Leaves are small, so that a thousand points make a tree of several levels."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(approximate, MIN_PAIRS=0, MIN_PAIRS_PER_POINT=0, PAIRS_PER_POINT=1))
        stack.enter_context(mock.patch.multiple(grades, MIN_LEAF=leaf, MAX_LEAF=leaf))
        stack.enter_context(mock.patch.object(blocks, "MAX_WORK", math.inf))
        yield

"""Forcing a search at sizes where visiting every pair would be faster, and seeing what it skipped."""

import logging
import math
import re
from contextlib import contextmanager
from unittest import mock

from lazyein.backends.skipping import skipping
from lazyein.runtime.planner import make_plan

FORCED = {
    "MIN_OPERATIONS": 0,
    "MIN_DEVICE_SECONDS": 0,
    "OPERATIONS_PER_POINT": 0,
    "MAX_SAMPLED_SHARE": 1,
    "MAX_VISITED_SHARE": math.inf,
    "NEGLIGIBLE_TREE": 0,
}


class Shares(logging.Handler):
    """Collects the share of its pairs that each search skipped, and counts the trees that were built."""

    def __init__(self):
        super().__init__()
        self.skipped, self.messages = [], []

    @property
    def trees(self):
        return sum("a new tree" in message for message in self.messages)

    def emit(self, record):
        if record.msg.startswith("running a plan"):
            return
        self.messages.append(record.getMessage())
        if found := re.search(r"skipped ([\d.]+)%", self.messages[-1]):
            self.skipped.append(float(found[1]) / 100)


@contextmanager
def watching(**settings):
    """Yields what is skipped inside, under these settings of the module that decides it."""
    logger, shares = logging.getLogger("lazyein"), Shares()
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(shares)
    make_plan.cache_clear()
    try:
        with mock.patch.dict(vars(skipping), settings):
            yield shares
    finally:
        make_plan.cache_clear()
        logger.removeHandler(shares)
        logger.setLevel(level)


def forced(**settings):
    return watching(**{**FORCED, **settings})


def never():
    return watching(MIN_OPERATIONS=math.inf, MIN_DEVICE_SECONDS=math.inf)


def sized(backend):
    """Enough points for a tree to leave most of them out. Triton's interpreter gets fewer."""
    return 517 if backend == "triton" else 1201

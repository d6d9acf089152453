"""Property tests over generators that are written as plain functions of `choose(options)`."""

import inspect
import os
import random

import pytest

from tests.support.tiers import THINNING

try:
    import hypothesis
    from hypothesis import strategies as st
except ImportError:
    hypothesis = None


def seeds(fixed):
    """The given seeds. A search with LAZYEIN_EXAMPLES gets that many fresh ones instead."""
    examples = os.environ.get("LAZYEIN_EXAMPLES")
    if examples is None:
        return list(fixed)
    # The workers of pytest-xdist must all collect the same tests.
    start = random.Random(os.environ.get("PYTEST_XDIST_TESTRUNUID")).randrange(10**9)
    return range(start, start + int(examples))


def seeded(generate, seed):
    source = random.Random(seed)
    return generate(lambda options: source.choice(list(options)))


def for_all(generate, spread):
    """Run a test of one argument on `spread` fixed, independent results of `generate`, and then under Hypothesis.

    Hypothesis shrinks what fails, but spends most of a short run on variations of a few examples. The fixed ones give
    that run its breadth. Without Hypothesis, or when the suite is shared out, each fixed one is a test of its own.
    A search with LAZYEIN_EXAMPLES gains nothing from replaying them, and draws them afresh.
    """

    def drawn(draw):
        return generate(lambda options: draw(st.sampled_from(list(options))))

    def decorate(test):
        is_search = "LAZYEIN_EXAMPLES" in os.environ
        fixed = [
            seeded(generate, None if is_search else f"{test.__name__} {seed}") for seed in range(0, spread, THINNING)
        ]
        if hypothesis is None or "LAZYEIN_SHARD" in os.environ:
            return pytest.mark.parametrize(*inspect.signature(test).parameters, fixed)(test)
        for case in fixed:
            test = hypothesis.example(case)(test)
        return hypothesis.given(st.composite(drawn)())(test)

    return decorate

"""Property tests over generators that are written as plain functions of `choose(options)`."""

import random

from hypothesis import example, given
from hypothesis import strategies as st


def for_all(generate, spread):
    """Run a test of one argument on `spread` fixed, independent results of `generate`, and then under Hypothesis.

    Hypothesis shrinks what fails, but spends most of a short run on variations of a few examples. The fixed ones give
    that run its breadth.
    """

    @st.composite
    def drawn(draw):
        return generate(lambda options: draw(st.sampled_from(list(options))))

    def seeded(seed):
        source = random.Random(seed)
        return generate(lambda options: source.choice(list(options)))

    def decorate(test):
        for seed in range(spread):
            test = example(seeded(f"{test.__name__} {seed}"))(test)
        return given(drawn())(test)

    return decorate

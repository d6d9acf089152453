"""What `make test` leaves to `make test-all`, so that it ends within 15 minutes on 2 cores."""

import os
from collections import defaultdict

IS_THOROUGH = "LAZYEIN_THOROUGH" in os.environ or "LAZYEIN_EXAMPLES" in os.environ
# A property test replays one in so many of its fixed examples.
THINNING = 1 if IS_THOROUGH else 3
# A test that crosses several parameters in this many cases runs about half of them.
MANY_CASES = 12


def quick(items):
    """The tests without the `thorough` mark, and the black squares of each large cross of parameters."""
    groups = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("thorough"):
            groups[item.nodeid.partition("[")[0]].append(item)
    return [item for cases in groups.values() for item in (_chequered(cases) if len(cases) >= MANY_CASES else cases)]


def _chequered(cases):
    """Every value of each parameter still runs, and in the backend suite so does every case of the CPU's compiler."""
    numbers, kept, covered = defaultdict(dict), set(), set()
    labels = [list(enumerate(case.callspec._idlist)) for case in cases]
    for case, own in zip(cases, labels, strict=True):
        square = sum(numbers[axis].setdefault(value, len(numbers[axis])) for axis, value in own)
        if square % 2 == 0 or (case.nodeid.startswith("tests/backends/") and "llvm" in dict(own).values()):
            kept.add(case)
            covered.update(own)
    for case, own in zip(cases, labels, strict=True):
        if not covered.issuperset(own):
            kept.add(case)
            covered.update(own)
    return [case for case in cases if case in kept]

"""Running one check under every way of scheduling the work."""

import lazyein as le
from tests.support.backends import COMPILERS


def on_every_schedule(check, tensors=()):
    """Call `check()` under each backend, and again in small tiles.

    The small budget has room for `tensors` (inputs and results), their gradients and hoisted copies, and little else.
    """
    tight = 32_000 + 4 * sum(tensor.nbytes for tensor in tensors)
    schedules = [{"backend": backend} for backend in ("dense", "tiled", *COMPILERS, "auto")]
    for options in [*schedules, {"backend": "tiled", "max_memory": tight}]:
        try:
            with le.options(**options):
                check()
        except Exception as error:
            error.add_note(f"with options {options}")
            raise

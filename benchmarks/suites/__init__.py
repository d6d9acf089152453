"""The suites, in the order in which they run. To add one, write a module that defines `SUITE` and list it here."""

from importlib import import_module

_NAMES = (
    "growth skipping far_field hard_data spatial products attention gradients sinkhorn neighbours latency gp algebra "
    "cliffs memory transport symmetry solve scale budgets routes spellings planner underflow"
)

SUITES = tuple(import_module(f"{__name__}.{name}").SUITE for name in _NAMES.split())

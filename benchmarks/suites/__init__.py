"""The suites, in the order in which they run. To add one, write a module that defines `SUITE` and list it here."""

from importlib import import_module

_NAMES = (
    "products symmetry underflow latency planner sinkhorn neighbours skipping transport far_field "
    "gradients attention memory algebra solve budgets scale gp spatial routes spellings cliffs"
)

SUITES = tuple(import_module(f"{__name__}.{name}").SUITE for name in _NAMES.split())

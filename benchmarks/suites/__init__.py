"""The suites, in the order in which they run. To add one, write a module that defines `SUITE` and list it here."""

from . import attention, gradients, latency, memory, neighbours, planner, products, sinkhorn

SUITES = tuple(
    module.SUITE for module in (products, latency, planner, sinkhorn, neighbours, gradients, attention, memory)
)

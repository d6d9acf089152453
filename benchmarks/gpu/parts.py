"""Runs one measuring part of the check."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .. import report
from ..model import LAZYEIN, Case, Settings, Suite
from ..runner import Row, run
from . import algebra, cases, constants

SUITES = {
    "products": cases.products,
    "attention": cases.attention,
    "solvers": algebra.solvers,
    "trees": algebra.trees,
    "complex": algebra.complex_formulas,
    "compilers": cases.against_compilers,
}
# Of what lazyein logs in a case, so many different lines are printed.
NOTES = 3


def run_part(name: str, device: str | torch.device, settings: Settings) -> bool:
    """Whether lazyein ran, and was accurate, throughout."""
    device = torch.empty(0, device=device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if name == "constants":
        return constants.report(device, settings)
    return run_suite(SUITES[name](device), settings)


def run_suite(suite: Suite, settings: Settings) -> bool:
    rows, notes = [], []
    report.table(suite)
    for case in suite.cases:
        with _logged() as lines:
            finished = _rows(case, settings)
        report.rows(case, finished)
        rows += finished
        notes += [f"- {case.name}: {line}" for line in list(dict.fromkeys(lines))[:NOTES]]
    report.summary(rows)
    print("", *notes, sep="\n", flush=True)
    return not any(row.failed for row in rows)


def _rows(case: Case, settings: Settings) -> list[Row]:
    try:
        return run(case, settings)
    except Exception as error:  # in making its inputs
        traceback.print_exc()
        return [Row(LAZYEIN, problem=f"FAILED: {type(error).__name__}: {error}", failed=True)]


@contextmanager
def _logged() -> Iterator[list[str]]:
    """Yields the lines that say which routes the solvers took, and what the trees skipped."""
    logger, handler, lines = logging.getLogger("lazyein"), logging.Handler(logging.INFO), []
    handler.emit = lambda record: lines.append(record.getMessage())
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)

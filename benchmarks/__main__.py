"""Measure lazyein beside its peers and print Markdown tables.

The exit status is 1 if lazyein raises or misses an accuracy bound. A missed speed or memory target is only reported,
since it depends on the machine and on what else runs there.
"""

import argparse
import sys
from pathlib import Path

from . import machine, report
from .data import PROTEIN_FILE
from .model import FULL_SIZE, Settings
from .runner import run
from .suites import SUITES

MIN_SIZE = 64  # Every workload, scaled down, still has enough points to sample and to rank.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help=f"the folder of {PROTEIN_FILE} (default: synthetic)")
    parser.add_argument(
        "--only", nargs="+", action="extend", metavar="SUBSTRING", help="keep the suites and cases with these in a name"
    )
    parser.add_argument(
        "--size", type=int, default=FULL_SIZE, metavar="N", help="n = m; other large sizes scale with it (%(default)s)"
    )
    parser.add_argument("--no-peers", action="store_true", help="measure lazyein alone")
    arguments = parser.parse_args()
    if arguments.size < MIN_SIZE:
        parser.error(f"--size must be at least {MIN_SIZE}")
    if arguments.data and not (arguments.data / PROTEIN_FILE).is_file():
        parser.error(f"{arguments.data} holds no {PROTEIN_FILE}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    suites = [chosen for suite in SUITES if (chosen := suite.select(arguments.only)).cases]
    if not suites:
        sys.exit(f"No case matches {arguments.only}. The suites are: {', '.join(suite.title for suite in SUITES)}.")

    rates = machine.sgemm_rates()
    settings = Settings(arguments.size, arguments.data, peers=not arguments.no_peers, sgemm_rate=max(rates.values()))
    report.header(machine.describe(rates), settings)
    rows = []
    for suite in suites:
        report.table(suite)
        for case in suite.cases:
            finished = run(case, settings)
            report.rows(case, finished)
            rows += finished
    report.summary(rows)
    return int(any(row.failed for row in rows))


if __name__ == "__main__":
    sys.exit(main())

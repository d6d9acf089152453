"""That the natural way to write a job is the fast way."""

from functools import partial

from ..jobs import JOBS, PLAIN, workload
from ..meters import QUICK_TIME
from ..model import Case, Speedup, Suite
from ..peers import BLOCKED

SUITE = Suite(
    "Spellings",
    "Each job is written in several ways, which `benchmarks/jobs` holds with their sizes. Ratios are over lazyein's "
    "slowest spelling. The error is the worst of the result's and its gradients', against plain torch in float64.",
    tuple(
        Case(job.name, partial(workload, job), QUICK_TIME, (Speedup(0.8, (PLAIN, BLOCKED)),), spread=1.5)
        for job in JOBS
    ),
)

"""Products whose matrices would not fit in memory."""

from .. import data
from ..kernel_product import KernelProduct
from ..kernels import GAUSSIAN, MATERN52
from ..meters import PEAK_MEMORY
from ..model import Case, Settings, Suite, Workload

LIMIT = 100e6
SYNTHETIC_ROWS = 450_000


def _protein(settings: Settings) -> Workload:
    points = data.protein(settings.data, settings.scaled(data.PROTEIN_ROWS))
    return KernelProduct.symmetric(MATERN52, points, columns=11).workload()


def _synthetic(settings: Settings) -> Workload:
    return KernelProduct.random(GAUSSIAN, settings.scaled(SYNTHETIC_ROWS), 3).workload()


SUITE = Suite(
    "Memory",
    "The peak growth in resident memory of a fresh process over its first `K @ v`, compilation and result included.",
    (
        Case(f"Matérn 5/2, protein, n = {data.PROTEIN_ROWS:,}, 11 columns", _protein, PEAK_MEMORY, limit=LIMIT),
        Case(f"Gaussian, d = 3, n = {SYNTHETIC_ROWS:,}", _synthetic, PEAK_MEMORY, limit=LIMIT),
    ),
)

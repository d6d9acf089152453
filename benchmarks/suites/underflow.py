"""Narrow kernels, whose entries underflow, beside wide ones."""

from functools import partial

from torch import Tensor

from ..kernel_product import KernelProduct
from ..kernels import GAUSSIAN, MATERN52, Kernel
from ..meters import WARM_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload

WIDE = "lazyein, lengthscale 1"
# As fast, but for the noise between two timings of one kernel.
AS_FAST = (Speedup(0.95, (WIDE,)),)


def _narrow_and_wide(kernel: Kernel, lengthscale: float, settings: Settings) -> Workload:
    def multiply(product: KernelProduct) -> tuple[KernelProduct, Tensor]:
        return product, product.lazyein()

    narrow, wide = (KernelProduct.random(kernel, settings.size, 3, scale) for scale in (lengthscale, 1))
    contenders = {LAZYEIN: partial(multiply, narrow), WIDE: partial(multiply, wide)}
    return Workload(contenders, lambda result: result[0].error(result[1]))


def _case(name: str, kernel: Kernel, lengthscale: float) -> Case:
    return Case(
        f"{name}, d = 3, lengthscale {lengthscale}",
        partial(_narrow_and_wide, kernel, lengthscale),
        WARM_TIME,
        AS_FAST,
        multiply_adds=lambda settings: KernelProduct.random(kernel, settings.size, 3).multiply_adds,
    )


SUITE = Suite(
    "Underflow",
    "`K @ v` over normal points. At these lengthscales about a third of the exponentials round to 0, and 8% or 16% "
    "are subnormal.",
    (_case("Gaussian", GAUSSIAN, 0.18), _case("Matérn 5/2", MATERN52, 0.055)),
)

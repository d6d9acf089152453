"""How far a float32 result may be from the true one, for inputs on which a fixed tolerance means nothing."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.checks import dense

FLOAT32 = torch.finfo(torch.float32)
SMALLEST = FLOAT32.tiny * FLOAT32.eps
TRIALS = 6
# A result may be this many times further off than the worst trial: the trials are few, and round once for a whole sum.
MARGIN = 32


class _Rounding(TorchDispatchMode):
    """Moves the result of each computation at random, by as much as rounding it to float32 might."""

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.Tag.pointwise not in func.tags or not result.is_floating_point():
            return result
        noise = torch.randn(result.shape, dtype=result.dtype, generator=self.generator)
        moved = result + noise * (result.abs() * FLOAT32.eps).clamp(min=SMALLEST)
        return torch.where(moved * result.sign() > 0, moved, result * (result.abs() > SMALLEST))


def within_rounding(compute, inputs):
    """A check that a result is `compute(inputs)`, wherever dense torch in float32 gets that right.

    The truth is computed in float64. An entry is not judged if dense torch overflows or underflows on the way to it.
    """
    doubles = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    single, exact = compute(inputs), compute(doubles)
    spread = (exact.abs() * FLOAT32.eps).clamp(min=SMALLEST)
    for seed in range(TRIALS):
        with _Rounding(seed):
            trial = compute(doubles)
        spread = torch.maximum(spread, (trial - exact).abs())
    is_judged = ((single - exact).abs() <= MARGIN / 4 * spread) & (exact.abs() + MARGIN * spread < FLOAT32.max)

    def check(actual):
        actual = dense(actual)
        assert (actual.shape, actual.dtype) == (single.shape, single.dtype)
        is_wrong = is_judged & ~((actual - exact).abs() <= MARGIN * spread)
        assert not is_wrong.any(), (
            f"{actual[is_wrong][:4]} should be {exact[is_wrong][:4]} ± {MARGIN * spread[is_wrong][:4]}"
        )

    return check

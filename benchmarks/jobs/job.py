"""What a job is: inputs, a version in plain torch, and its spellings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lazyein as le

from ..accuracy import relative_error, worst
from ..model import LAZYEIN, Settings, Workload
from ..peers import BLOCKED

PLAIN = "plain torch"
BLOCKS = 32  # The blocks of most jobs then take 2 to 8 MB, and stay in cache.
MIN_ROWS = 256  # Every job, scaled down, still has enough rows to rank.


@dataclass
class Draw:
    """Makes a job's inputs. They have the same values in either dtype."""

    settings: Settings
    dtype: torch.dtype = torch.float32
    leaves: list[Tensor] = field(default_factory=list)
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def size(self, full: int) -> int:
        return max(self.settings.scaled(full), min(full, MIN_ROWS))

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=self.generator)).to(self.dtype)

    def uniform(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.rand(shape, generator=self.generator)).to(self.dtype)

    def complex(self, *shape: int) -> Tensor:
        return torch.complex(self.normal(*shape), self.normal(*shape))

    def labels(self, rows: int, classes: int) -> Tensor:
        return torch.randint(classes, (rows,), generator=self.generator)

    def learned(self, tensor: Tensor) -> Tensor:
        """The job then includes the gradient of its result's sum by this tensor."""
        self.leaves.append(tensor.requires_grad_())
        return tensor


class Spellings(NamedTuple):
    """Where the result has `rows`, `plain` takes a slice of them, and also runs in blocks."""

    plain: Callable[..., Tensor]
    lazy: dict[str, Callable[[], Any]]
    rows: int = 0

    def in_torch(self, is_blocked: bool = False) -> Tensor:
        if not self.rows:
            return self.plain()
        height = -(-self.rows // BLOCKS) if is_blocked else self.rows
        blocks = [self.plain(slice(first, first + height)) for first in range(0, self.rows, height)]
        return torch.cat(blocks)


class Job(NamedTuple):
    name: str
    spell: Callable[[Draw], Spellings]
    tolerance: float


JOBS: list[Job] = []


def job(name: str, tolerance: float = 1e-4) -> Callable[[Callable[[Draw], Spellings]], None]:
    return lambda spell: JOBS.append(Job(name, spell, tolerance))


@lru_cache(maxsize=1)
def _expected(job: Job, settings: Settings) -> list[Tensor]:
    draw = Draw(settings, torch.float64)
    return finished(draw, job.spell(draw).in_torch(is_blocked=True))


def workload(job: Job, settings: Settings) -> Workload:
    """Each spelling and plain torch, checked against plain torch in float64."""
    draw = Draw(settings)
    spellings = job.spell(draw)
    calls = {f"{LAZYEIN}, {name}": call for name, call in spellings.lazy.items()} | {PLAIN: spellings.in_torch}
    if spellings.rows:
        calls[BLOCKED] = partial(spellings.in_torch, is_blocked=True)

    def error(found: list[Tensor]) -> float:
        return worst(map(relative_error, found, _expected(job, settings)))

    return Workload(
        {name: lambda call=call: finished(draw, call()) for name, call in calls.items()}, error, job.tolerance
    )


def finished(draw: Draw, result: Any) -> list[Tensor]:
    """The result as a tensor, and then its gradients."""
    value = result.evaluate() if isinstance(result, le.LazyTensor) else result
    return [value.detach(), *(torch.autograd.grad(value.sum(), draw.leaves) if draw.leaves else ())]


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """As fast torch code has them, by a matrix product."""
    return (x.square().sum(-1)[..., None] + y.square().sum(-1)[..., None, :] - 2 * x @ y.mT).clamp(min=0)


def by_formula(x: Tensor, y: Tensor) -> le.LazyTensor:
    """Squared distances, as an index function."""
    return le.ein(lambda i, j: ((x[i] - y[j]) ** 2).sum())


def by_broadcasting(x: Tensor, y: Tensor) -> le.LazyTensor:
    """Squared distances, as KeOps's users write them."""
    return (le.lazify(x)[..., :, None, :] - le.lazify(y)[..., None, :, :]).pow(2).sum(-1)

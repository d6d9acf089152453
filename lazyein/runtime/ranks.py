"""Talking to the other ranks of a process group, so that trouble on one ends in an error on all."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lazyein._torch import no_func, unwrapped
from lazyein.errors import GroupError
from lazyein.formula.expr import Call, Program
from lazyein.formula.walk import postorder

# Inputs are compared by this many entries each, spread evenly...
SAMPLED_ENTRIES = 256
# ...and to this relative tolerance, since machines of different kinds round differently.
SAMPLE_TOLERANCE = 1e-3
LONGEST_PAUSE_SECONDS = 0.002


class Ranks:
    """Messages go through `device`, the inputs', if the group serves it. NCCL needs each rank on a GPU of its own."""

    def __init__(self, group: Any, device: torch.device | None = None) -> None:
        self._group, self.rank, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        # The backend's name would not do: by default it is "undefined", and is NCCL alone on a machine with a GPU.
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        if device is None or device.type not in kinds:
            bound = getattr(group, "bound_device_id", None)  # the `device_id` of `init_process_group`
            device = torch.device("cpu") if "cpu" in kinds else bound or torch.device(kinds[0])
        self._device = device

    def share(self, size: int, rank: int | None = None) -> range:
        """A rank's part of a range, by default this one's."""
        rank = self.rank if rank is None else rank
        return range(size * rank // self.count, size * (rank + 1) // self.count)

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor of this shape. They travel as bytes, so any dtype will do."""
        flat = tensor.new_empty(tensor.numel(), device=self._device)
        flat.view(tensor.shape).copy_(tensor.detach())  # a view as bytes takes neither strides nor a lazy conjugate
        flat = flat.view(torch.uint8)
        received = [torch.empty_like(flat) for _ in range(self.count)]
        try:
            work, began = dist.all_gather(received, flat, self._group, async_op=True), time.monotonic()
            while not work.is_completed():  # a plain wait would not notice Ctrl-C
                time.sleep(min((time.monotonic() - began) / 10, LONGEST_PAUSE_SECONDS))
            work.wait()
        except RuntimeError as error:
            raise GroupError(f"another rank has died or stopped answering: {error}") from error
        return [part.to(tensor.device).view(tensor.dtype).view(tensor.shape) for part in received]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Work that each rank does alone. If it raises on one, it raises on all."""
        try:
            yield
        except Exception:
            self.gather(torch.tensor([True], device="cpu"))
            raise
        failed = [rank for rank, flag in enumerate(self.gather(torch.tensor([False], device="cpu"))) if flag.item()]
        if failed:
            raise GroupError(f"rank {failed[0]} failed in its share of the work. Its own error says why.")

    def require_agreement(self, programs: tuple[Program, ...], tensors: Sequence[Tensor]) -> None:
        """Raise on every rank unless all are about to run these programs on the same inputs."""
        with no_func(), torch.no_grad(), torch.device("cpu"):
            samples = sum(
                ((slot + 1) * _sample(tensor) for slot, tensor in enumerate(tensors)), torch.zeros(2).double()
            )
            first, *others = self.gather(torch.cat([torch.tensor([_digest(programs)], dtype=torch.float64), samples]))
            for rank, other in enumerate(others, 1):
                if other[0] != first[0]:
                    raise GroupError(
                        f"ranks 0 and {rank} are evaluating different expressions, or have planned them differently. "
                        "Every rank must do the same evaluations, in the same order, with the same max_memory."
                    )
                if (other[1:] - first[1:]).abs().max() > SAMPLE_TOLERANCE * first[1].abs():
                    raise GroupError(
                        f"ranks 0 and {rank} have different inputs. Seed them alike, or broadcast the inputs."
                    )


@lru_cache(maxsize=256)
def _digest(programs: tuple[Program, ...]) -> int:
    """48 bits, which a float64 holds, that are the same in every process."""
    nodes = list(postorder(output for program in programs for output in program))
    place = {node: number for number, node in enumerate(nodes)}
    rows = []
    for node in nodes:
        label = node.function.name if isinstance(node, Call) else node.label
        rows.append((label, node.dtype, [place[arg] for arg in node.args], [var.label for var in node.binds]))
    return int.from_bytes(hashlib.blake2b(repr(rows).encode(), digest_size=6).digest())


def _sample(tensor: Tensor) -> Tensor:
    """The size of some of its entries, and a signed mix of them."""
    tensor = unwrapped(tensor).detach()
    count = min(tensor.numel(), SAMPLED_ENTRIES)
    places = torch.arange(count) * (tensor.numel() - 1) // max(count - 1, 1)
    picked = tensor[torch.unravel_index(places, tensor.shape)] if tensor.ndim and count else tensor.flatten()
    values = (picked.real if picked.is_complex() else picked).cpu().double().nan_to_num(0, 0, 0)
    values = values / values.abs().sum().clamp_min(1e-300) * (1 + values.abs().sum().log1p())  # all tensors count alike
    return torch.stack([values.abs().sum(), values @ torch.arange(count).double().sin()])

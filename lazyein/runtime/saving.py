"""Writing an array to a `.npy` file, which appears under its name only once it is whole."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import secrets
import shutil
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from lazyein._options import Options, format_bytes
from lazyein._progress import showing, tracked
from lazyein.backends.tiled.reads import row_major
from lazyein.formula.expr import Array
from lazyein.formula.walk import size_in_bytes
from lazyein.runtime.destinations import numpy_dtype
from lazyein.runtime.ranks import Ranks
from lazyein.runtime.streaming import Stream


def save(
    path: str | os.PathLike[str], array: Array, tensors: Sequence[Tensor], device: torch.device, options: Options
) -> None:
    """With a group, each rank writes its share of the blocks, so all must see the same file system."""
    target, header = Path(path).resolve(), _header(array)
    ranks = None if options.group is None else Ranks(options.group, device)
    rank, count = (0, 1) if ranks is None else (ranks.rank, ranks.count)
    together = contextlib.nullcontext if ranks is None else ranks.together
    token = torch.tensor([secrets.randbits(48)], device="cpu")
    partial = target.with_name(f".{target.name[:200]}.{int(token if ranks is None else ranks.gather(token)[0]):x}.part")
    try:
        with together():
            if rank == 0:
                _create(partial, target, header, size_in_bytes(array))
        with torch.no_grad(), showing("saving", options.progress):
            stream = Stream(array, tensors, device, options)
            stream.options = stream.options._replace(group=None)
            with together(), partial.open("r+b") as file:
                _write_blocks(file, len(header), stream, rank, count)
        with together():
            if rank == 0:
                partial.replace(target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def _header(array: Array) -> bytes:
    description = {"descr": numpy_dtype(array.dtype).str, "fortran_order": False, "shape": array.shape}
    text = io.BytesIO()
    np.lib.format.write_array_header_1_0(text, description)
    return text.getvalue()


def _create(partial: Path, target: Path, header: bytes, size: int) -> None:
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "only a regular file can be replaced by a saved array", str(target))
    free = shutil.disk_usage(target.parent).free
    if size + len(header) > free:
        raise OSError(
            errno.ENOSPC, f"the array needs {format_bytes(size)}, and {format_bytes(free)} is free", str(target)
        )
    with partial.open("xb") as file:
        file.write(header)
    if target.exists():
        shutil.copymode(target, partial)


def _write_blocks(file: BinaryIO, start: int, stream: Stream, rank: int, count: int) -> None:
    """One block is written while the next is computed. Being whole rows or part of one, each is a run of bytes."""

    def write(offset: int, block: np.ndarray) -> None:
        file.seek(offset)
        file.write(block.reshape(-1).view(np.uint8).data)
        if hasattr(os, "posix_fadvise"):  # This starts the disk on it now, instead of leaving it all for the end.
            os.posix_fadvise(file.fileno(), offset, block.nbytes, os.POSIX_FADV_DONTNEED)

    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as writer:
        for slices in tracked(islice(stream, rank, None, count), len(range(rank, len(stream), count))):
            block = stream.block(slices).numpy(force=True)
            first = row_major([part.start for part in slices], stream.shape) if slices else 0
            if writing is not None:
                writing.result()
            writing = writer.submit(write, start + first * block.itemsize, block)
        if writing is not None:
            writing.result()
    file.flush()
    os.fsync(file.fileno())

"""Inputs, the same in every run and every process."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

PROTEIN_FILE = "protein.csv.gz"  # No header; the target is the last column.
PROTEIN_ROWS, PROTEIN_FEATURES = 45_730, 9


def normal(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """One independent standard normal tensor for each shape."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def protein(folder: Path | None, rows: int) -> Tensor:
    """Up to `rows` rows of the standardised protein features, or normal points of that shape without a folder."""
    if folder is None:
        features = np.random.default_rng(0).standard_normal((PROTEIN_ROWS, PROTEIN_FEATURES))
    else:
        features = np.loadtxt(folder / PROTEIN_FILE, delimiter=",", usecols=range(PROTEIN_FEATURES))
    return torch.from_numpy((features - features.mean(0)) / features.std(0))[:rows].float()

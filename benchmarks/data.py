"""Inputs, the same in every run and every process."""

from datetime import date
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

PROTEIN_FILE, POL_FILE = "protein.csv.gz", "pol.csv.gz"  # No header; the target is the last column.
PROTEIN_ROWS, PROTEIN_FEATURES = 45_730, 9
SHAPES = {PROTEIN_FILE: (PROTEIN_ROWS, PROTEIN_FEATURES), POL_FILE: (15_000, 26)}
BUNNY_FILE, BUNNY_ROWS = "bunny.csv.gz", 35_947
CO2_FILE, CO2_ROWS = "co2.csv", 2_225  # A header, then "YYYYMMDD,ppm". Weeks without a reading are not counted.


def normal(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """One independent standard normal tensor for each shape."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def uniform(*shapes: tuple[int, ...]) -> list[Tensor]:
    """One independent tensor for each shape, uniform from 0 to 1."""
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator) for shape in shapes]


def bunny(folder: Path | None) -> Tensor:
    """The vertices of the Stanford bunny, or as many points on a sphere without a folder."""
    if folder is None:
        return torch.nn.functional.normalize(normal((BUNNY_ROWS, 3))[0])
    return torch.from_numpy(np.loadtxt(folder / BUNNY_FILE, delimiter=",")).float()


def protein(folder: Path | None, rows: int) -> Tensor:
    """Up to `rows` rows of the standardised protein features, or normal points of that shape without a folder."""
    if folder is None:
        features = np.random.default_rng(0).standard_normal((PROTEIN_ROWS, PROTEIN_FEATURES))
    else:
        features = np.loadtxt(folder / PROTEIN_FILE, delimiter=",", usecols=range(PROTEIN_FEATURES))
    return torch.from_numpy((features - features.mean(0)) / features.std(0))[:rows].float()


def regression(folder: Path | None, name: str) -> tuple[Tensor, Tensor]:
    """Features and target in float64, in a fixed random order. Without a folder, a noisy ridge function's."""
    rows, features = SHAPES[name]
    random = np.random.default_rng(0)
    if folder is None:
        x = random.standard_normal((rows, features))
        table = np.column_stack([x, np.sin(x.sum(1) / features**0.5) + 0.1 * random.standard_normal(rows)])
    else:
        table = random.permutation(np.loadtxt(folder / name, delimiter=","))
    return torch.from_numpy(table[:, :-1]), torch.from_numpy(table[:, -1])


def co2(folder: Path | None) -> tuple[Tensor, Tensor]:
    """Decimal years and parts per million in float64. Without a folder, a trend with a season and noise."""
    if folder is None:
        years = np.linspace(1958.24, 2001.99, CO2_ROWS)
        noise = np.random.default_rng(0).standard_normal(CO2_ROWS)
        ppm = 315 + 1.3 * (years - 1958) + 3 * np.sin(2 * np.pi * years) + 0.3 * noise
    else:
        table = np.genfromtxt(folder / CO2_FILE, delimiter=",", skip_header=1)
        dates, ppm = table[~np.isnan(table[:, 1])].T
        days = np.array([date.fromisoformat(f"{day:.0f}").toordinal() for day in dates])
        years = 2000 + (days - date(2000, 1, 1).toordinal()) / 365.2425
    return torch.from_numpy(years), torch.from_numpy(ppm)

"""Formulas as ordinary torch calls: whole, or in tiles of bounded size. Runs anything, on any device."""

import torch

# MKL 2024.2, which torch bundles, picks its vector math routines on first use. If threads race to do that, one may get
# routines that are thousands of ulp off (pytorch/pytorch#188792). One entry is too few for threads.
torch.ones(1, dtype=torch.float32, device="cpu").exp()

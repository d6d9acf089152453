"""Exact Gaussian processes in GPyTorch, with fused kernels and checked solves."""

from importlib.util import find_spec as _find_spec

if _find_spec("gpytorch") is None:
    raise ModuleNotFoundError('lazyein.gp needs GPyTorch. Install it with: pip install "lazyein[gp]"', name="gpytorch")

from lazyein.gp.kernels import FormulaKernel, fuse

__all__ = ["FormulaKernel", "fuse"]

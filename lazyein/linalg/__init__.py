"""Solves, determinants, spectra and factors of lazy matrices: by structure, by factorisation, or matrix-free."""

from lazyein.linalg.determinant import inv_quad_logdet, logdet
from lazyein.linalg.factors import cholesky, pivoted_cholesky
from lazyein.linalg.inverse import inv
from lazyein.linalg.roots import sample, sqrt_matmul
from lazyein.linalg.solving import solve
from lazyein.linalg.spectra import eigsh, svds

__all__ = [
    "cholesky",
    "eigsh",
    "inv",
    "inv_quad_logdet",
    "logdet",
    "pivoted_cholesky",
    "sample",
    "solve",
    "sqrt_matmul",
    "svds",
]

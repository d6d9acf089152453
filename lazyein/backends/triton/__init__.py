"""Fused GPU kernels, generated as Triton source. Triton itself is imported only when a kernel first runs."""

"""Torch's operations on lazy tensors: which node each one builds."""

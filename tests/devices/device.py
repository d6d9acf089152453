"""The device under test, and comparisons of what it computes with dense torch on the CPU."""

import os

import pytest
import torch

from lazyein.dag import sparse_product
from tests.support.checks import assert_matches, dense, gradients

IS_STAND_IN = os.environ["LAZYEIN_DEVICE"] == "standin"
if IS_STAND_IN:
    from tests.support.stand_in import DEVICE

    sparse_product.CSR_DEVICES += (DEVICE.type,)
else:
    DEVICE = torch.empty(0, device=os.environ["LAZYEIN_DEVICE"]).device

# Small steps would otherwise go to the dense backend.
STREAMING = "triton" if DEVICE.type == "cuda" else "tiled"

on_stand_in = pytest.mark.skipif(not IS_STAND_IN, reason="only the stand-in device can tell")


def there(*tensors, dtype=None):
    """Copies on the device, through which gradients flow back."""
    return [tensor.to(DEVICE, dtype) for tensor in tensors]


def assert_same(found, expected, inputs=(), tolerance=None):
    """The result is on the device, and has the values and the gradients of the CPU's."""
    stated, found = found.device, dense(found)
    assert stated == found.device == DEVICE
    assert_matches(found.cpu(), expected, tolerance)
    if inputs and expected.requires_grad:
        weights = torch.randn_like(expected)
        for got, wanted in zip(*(gradients(x, inputs, weights) for x in (found.cpu(), expected)), strict=True):
            assert_matches(got, wanted, tolerance)


def relative_error(found, expected):
    assert found.device == DEVICE
    return float((found.detach().cpu().double() - expected.detach()).norm() / expected.detach().norm())


def relative_errors(found, expected, inputs):
    """Of the values, and of each gradient."""
    weights = torch.randn_like(expected)
    pairs = zip(*(gradients(x, inputs, weights) for x in (found.cpu().double(), expected)), strict=True)
    return [relative_error(found, expected), *(float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs)]

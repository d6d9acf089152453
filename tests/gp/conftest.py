import pytest
import torch


@pytest.fixture(autouse=True)
def float64():
    """Comparisons in float64 are tight enough to show one wrong term."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def float32(float64):
    torch.set_default_dtype(torch.float32)

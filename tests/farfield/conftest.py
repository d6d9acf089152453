import pytest

from tests.support.far_field import forced


@pytest.fixture(autouse=True)
def far_field():
    with forced():
        yield

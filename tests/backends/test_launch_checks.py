"""A tensor that changes between planning and a launch is refused, and its memory is not read."""

import pytest
import torch

import lazyein as le
from tests.support.backends import COMPILERS
from tests.support.checks import cases
from tests.support.kernels import gaussian

CHANGES = {
    "storage freed": lambda x: x.untyped_storage().resize_(0),
    "storage shortened": lambda x: x.untyped_storage().resize_(x.nbytes - 4),
    "another shape": lambda x: setattr(x, "data", torch.ones(3, 3)),
    "another dtype": lambda x: setattr(x, "data", x.data.double()),
}


@cases("change", CHANGES)
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.no_kernel
def test_a_kernel_checks_its_inputs(change, compiler, transposed):
    x = torch.randn(3, 40).mT if transposed else torch.randn(40, 3)
    (step,) = gaussian(x, x).sum(1).explain(backend=compiler).steps
    change(x)
    with pytest.raises(le.StaleTensorError, match="Build the lazy tensor again"):
        step._executable.run([x])


@cases("change", CHANGES)
def test_a_change_before_the_backward_pass_is_refused(change, streaming_backend):
    x, y = torch.randn(40, 3, requires_grad=True), torch.randn(50, 3)
    result = gaussian(x, y).sum(1).evaluate()
    change(y)
    with pytest.raises(le.StaleTensorError):
        result.sum().backward()

"""Every op and composite: its value against torch, and its first and second derivatives against finite differences."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F

import lazyein as le
from lazyein.formula.composites import COMPOSITES
from lazyein.formula.ops import OPS
from tests.support.tiers import IS_THOROUGH

SPELLINGS = {
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "conj": lambda a: a.conj(),
    "real": lambda a, b: ((a + 1j * b) ** 3).real,
    "imag": lambda a, b: ((a + 1j * b) ** 3).imag,
    "complex": lambda a, b: torch.complex(a, b).square().real,
    "polar": lambda a, b: torch.polar(a, b).square().imag,
    "modulus": lambda a, b: (a + 1j * b).abs(),
    "angle": lambda a, b: (a + 1j * b).angle() + (a - 0.3).angle(),
    "mvlgamma": lambda a: torch.mvlgamma(a + 1, 3),
    "round": lambda a: a.round() + a.round(decimals=2) + (100 * a).round(decimals=-1),
    "cast": lambda a: a.double() * (a > 0.5).float().double(),
    "distance": lambda a, b: torch.sqrt(a**2 + b**2),
    "where": lambda a, b: torch.where(a > b, a, b * b),
    "acosh": lambda a: torch.acosh(1 + a),
    "clamp": lambda a, b: torch.clamp(a, b / 2, b),
    "threshold": lambda a: F.threshold(a, 0.3, 2.0),
    "heaviside": lambda a, b: torch.heaviside((a - 0.3).detach(), b.detach()),
    "log_sigmoid": lambda a: F.logsigmoid(a),
    "gelu": lambda a: F.gelu(a) + F.gelu(a, approximate="tanh"),
}
# Ops that no user calls. Tests of indexing, log-sum-exp, ties, the divider, masks and curvature reach them.
INTERNAL = {"checked", "wrap", "guard", "shift", "detach", "contender", "times_sum", "drop_nan", "root", "detach_up_to"}
INTERNAL |= {"probability", "variance", "pivot", "minor", "half_product"}
BITWISE = {name for name in OPS if name.startswith("bitwise")}
# Torch gives these no derivative, and its own values lose digits. test_bessel.py compares them with SciPy's.
UNDIFFERENTIATED = {name for name in (*OPS, *COMPOSITES) if "bessel" in name}
NAMES = sorted({*OPS, *COMPOSITES} - INTERNAL - BITWISE - UNDIFFERENTIATED)


def torchs(name):
    return next(getattr(module, name) for module in (torch, F, torch.special) if hasattr(module, name))


def as_function_of_a_pair(name):
    function = SPELLINGS.get(name) or torchs(name)
    written = SPELLINGS.get(name) or COMPOSITES.get(name)
    count = _required(written) if written else len(OPS[name].partials)
    # Every operand depends on both indices, so that the op is not hoisted out of the kernel.
    return lambda a, b: function(*(a * b, (a + b) / 2, b / (1 + a))[:count])


@pytest.mark.parametrize("name", NAMES)
def test_op_is_differentiable_twice(name, streaming_backend):
    entry = as_function_of_a_pair(name)
    x, y = (torch.rand(size, dtype=torch.float64).mul(0.8).add(0.1).requires_grad_() for size in (3, 4))

    def row_sums(x, y):
        return le.ein(lambda i, j: entry(x[i], y[j]) * x[i] * y[j]).sum(1).evaluate()

    torch.testing.assert_close(row_sums(x, y), (entry(x[:, None], y) * x[:, None] * y).sum(1))
    if name not in OPS and streaming_backend != "tiled":
        return  # its derivatives are made of ops, which are compiled in their own turn
    assert torch.autograd.gradcheck(row_sums, (x, y), fast_mode=True, check_forward_ad=streaming_backend == "tiled")
    if IS_THOROUGH or streaming_backend == "tiled":  # Every backend gets the same formula, and a compiler is slow.
        assert torch.autograd.gradgradcheck(row_sums, (x, y), fast_mode=True)


SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 30.0, -120.0, math.inf, -math.inf, math.nan])
AT_KINKS = ["relu", "abs", "maximum", "minimum", "clamp_min", "clamp_max", "leaky_relu", "elu", "softplus", "softsign"]
AT_KINKS += ["hardtanh", "hardshrink", "softshrink", "celu", "fmax"]


@pytest.mark.parametrize("name", sorted({*COMPOSITES, *AT_KINKS} - {*SPELLINGS, "addcmul", "addcdiv", "lerp"}))
def test_special_values_are_torchs(name, streaming_backend):
    function = torchs(name)
    is_binary = name in ("maximum", "minimum") or (name in COMPOSITES and _required(COMPOSITES[name]) == 2)
    a, b = torch.broadcast_tensors(SPECIAL[:, None], SPECIAL)
    operands = (a, b) if is_binary else (a,)
    result = le.ein_arr(lambda i, j: function(*(operand[i, j] for operand in operands)))
    torch.testing.assert_close(result, function(*operands), equal_nan=True)


@pytest.mark.parametrize("name", AT_KINKS)
def test_gradient_at_a_kink_is_torchs(name, streaming_backend):
    function = torchs(name)
    is_binary = name in ("maximum", "minimum", "clamp_min", "clamp_max", "fmax")
    values = SPECIAL[:8]
    operands = [part.clone().requires_grad_() for part in torch.broadcast_tensors(values[:, None], values)][
        : 1 + is_binary
    ]
    result = le.ein_arr(lambda i, j: function(*(operand[i, j] for operand in operands)))
    expected = torch.autograd.grad(function(*operands).sum(), operands)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), operands), expected)


@pytest.mark.parametrize("name", sorted(BITWISE))
def test_bitwise_op_is_torchs(name, streaming_backend):
    a, b = torch.arange(-4, 5), torch.arange(6)
    function = getattr(torch, name)
    entry = (lambda a, b: function(a + b)) if name == "bitwise_not" else function
    assert torch.equal(le.ein_arr(lambda i, j: entry(a[i], b[j])), entry(a[:, None], b))


def _required(function):
    return sum(parameter.default is parameter.empty for parameter in inspect.signature(function).parameters.values())

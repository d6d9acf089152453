"""Attention in a half type, whose scores stay in float32 and whose products go to the tensor cores."""

import pytest
import torch
from torch import inf, nan
from torch.nn.functional import scaled_dot_product_attention

import lazyein as le
from tests.support.checks import assert_matches, cases, grid

HALVES = [torch.float16, torch.bfloat16]


def attention(q, k, v, score):
    return le.ein(lambda i, j: score(torch.dot(q[i], k[j]), i, j)).softmax(-1) @ v


def dense_attention(q, k, v, score):
    return score(q @ k.mT, *grid(len(q), len(k))).softmax(-1) @ v


def with_gradients(function, inputs, weights, dtype):
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [each.detach().double() for each in (output, *torch.autograd.grad(output, leaves, weights.to(dtype)))]


def scaled(t, i, j):
    return t / 32**0.5


def causal(t, i, j):
    return torch.where(i >= j, scaled(t, i, j), -inf)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("score", "spread", "size"), [(scaled, 1, 1), (causal, 3, 1), (scaled, 1, 2**-10)])
def test_error_is_no_larger_than_that_of_torchs_fused_attention(score, spread, size, dtype, backend):
    *inputs, weights = (torch.randn(150, 32).mul(factor).to(dtype) for factor in (spread, 1, 1, size))

    def fused(*tensors):
        return scaled_dot_product_attention(*(x[None, None] for x in tensors), is_causal=score is causal)[0, 0]

    exact = with_gradients(fused, inputs, weights, torch.float64)
    ours = with_gradients(lambda *tensors: attention(*tensors, score), inputs, weights, dtype)
    for name, found, torchs, wanted in zip(
        "oqkv", ours, with_gradients(fused, inputs, weights, dtype), exact, strict=True
    ):
        # On tensor cores, the output has the very roundings of torch's, so chance decides which is closer.
        assert (found - wanted).norm() <= (torchs - wanted).norm() * (1.02 if name == "o" else 1), name


@cases(
    "score",
    {
        "unscaled": lambda t, i, j: t,
        "negative scale": lambda t, i, j: torch.where(i + 3 < j, -inf, t * -0.3),
        "zero scale": lambda t, i, j: torch.where(i >= j, t * 0.0, -inf),
        "scaled after the mask": lambda t, i, j: torch.where(i >= j, t, -inf) * 0.3,
        "capped and biased": lambda t, i, j: 4 * (t / 4).tanh() - (i - j).abs().to(t.dtype),
        "huge": lambda t, i, j: t * 3e11,
        "huge and negative at first": lambda t, i, j: t + torch.where(j < 33, -3e38, 0.0).to(t.dtype),
    },
)
def test_scores_of_any_form(score, streaming_backend):
    q, k, v = torch.randn(3, 40, 16).bfloat16()
    expected = dense_attention(q.double(), k.double(), v.double(), score)
    assert_matches(attention(q, k, v, score), expected.bfloat16(), 1e-2)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("place", "value"), [(0, nan), (1, inf), (2, inf), (3, inf), (3, nan)])
def test_what_is_not_finite_spreads_as_in_torch(place, value, dtype, streaming_backend):
    *inputs, weights = tensors = torch.randn(4, 20, 16).to(dtype)
    tensors[place, 7, 3] = value
    found = with_gradients(lambda *tensors: attention(*tensors, scaled), inputs, weights, dtype)
    expected = with_gradients(lambda *tensors: dense_attention(*tensors, scaled), inputs, weights, torch.float64)
    # The gradients of the scores are differences of infinities, in another order than torch's.
    for name, ours, torchs in zip("oqkv", found, expected, strict=True):
        assert torch.equal(ours.isfinite(), torchs.isfinite()), name
        assert_matches(*(x.nan_to_num(0, 0, 0) if name in "qk" else x for x in (ours, torchs)), 3e-2)


def test_mean_of_the_largest_values_does_not_overflow(streaming_backend):
    q, v = torch.zeros(50, 16, dtype=torch.bfloat16), torch.full((50, 16), 3e38, dtype=torch.bfloat16)
    assert_matches(attention(q, q, v, scaled), v)


def test_row_that_is_all_masked_is_nan(streaming_backend):
    q, k, v = torch.randn(3, 20, 16).bfloat16()
    result = attention(q, k, v, lambda t, i, j: torch.where(i > j, t / 3, -inf))
    assert result[0].isnan().all()
    assert result[1:].isfinite().all()


def test_weights_that_are_a_result_still_have_torchs_roundings(backend):
    q, k = torch.randint(-9, 9, (2, 20, 16)).bfloat16()
    weights = le.ein(lambda i, j: torch.dot(q[i], k[j]) * 0.07).softmax(-1)
    assert_matches(weights, (q @ k.T * 0.07).softmax(-1), 2**-8)

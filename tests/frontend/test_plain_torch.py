"""Less usual torch, which an index function must follow all the same."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lazyein as le
from tests.support.checks import points


def assert_matches_loop(f, *shape):
    expected = torch.stack(
        [f(*index) for index in torch.cartesian_prod(*map(torch.arange, shape)).view(-1, len(shape))]
    )
    assert_close(le.ein_arr(f, shape), expected.unflatten(0, shape))


@pytest.mark.parametrize(
    "view", [lambda a: a.narrow(0, 0, 4), torch.atleast_2d, lambda a: a.unfold(0, 2, 2), torch.real]
)
def test_a_result_never_shares_memory_with_an_input(view):
    x = torch.ones(5, 4)
    le.ein_arr(lambda i: view(x[i])).zero_()
    assert x.all()


def test_a_rounding_that_the_user_wrote_is_kept():
    x, y = torch.randn(5, 3), torch.randn(6, 3)
    assert_matches_loop(lambda i, j: (x[i] * y[j]).bfloat16().float().sum(), 5, 6)


def test_distributions_work_with_their_default_validation():
    x, y = points(5), points(6)
    assert_matches_loop(lambda i, j: torch.distributions.Normal(x[i], 1.0).log_prob(y[j]).sum(), 5, 6)


def test_a_module_takes_autocast_activations():
    x, layer = torch.randn(5, 4), nn.Linear(4, 4)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        q = layer(x)
        assert le.ein_arr(lambda i, j: layer(q[i] - q[j])).dtype == torch.bfloat16


@pytest.mark.parametrize("middle", [nn.LayerNorm(3), nn.Dropout()])
def test_an_inplace_activation_may_follow_any_layer(middle):
    x, y = points(5), points(6)
    net = nn.Sequential(nn.Linear(3, 3), middle, nn.ReLU(inplace=True)).double().eval()
    assert_matches_loop(lambda i, j: net(x[i] - y[j]), 5, 6)


def test_rotary_embeddings_may_use_view_as_complex():
    x, angle = points(5, 4), points(1, 2)[0]

    def rotated(i):
        return torch.view_as_real(torch.view_as_complex(x[i].reshape(2, 2)) * torch.polar(angle**0, i * angle))

    assert_matches_loop(rotated, 5)


def test_a_function_may_return_none_among_its_results():
    x, layer = points(5, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).double().eval()
    assert_matches_loop(lambda i, j: layer(torch.stack([x[i], x[j]])[None]), 5, 5)


def test_as_tensor_casts_a_value():
    x = points(5)
    assert_matches_loop(lambda i: torch.as_tensor(x[i], dtype=torch.float32), 5)


def test_torch_embedding_takes_its_weight_first():
    w, p = points(4), torch.tensor([0, 3, 1])
    assert_matches_loop(lambda i: torch.embedding(w, p[i]), 3)


def test_a_lazy_matrix_multiplies_autocast_activations():
    a, layer = torch.randn(5, 5), nn.Linear(5, 4)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_close(le.lazify(a).cos() @ layer(a), a.cos() @ layer(a))


def test_a_nested_size_that_is_needed_before_it_is_known_asks_for_shape():
    z, u, w = torch.randn(10), torch.randn(8), torch.randn(3)
    assert le.ein(lambda i: u[i] * (le.ein(lambda k: z[i + k]) @ w)).shape == (8,)
    with pytest.raises(le.ShapeError, match="shape="):
        le.ein(lambda i: (le.ein(lambda k: z[i + k]) @ w) * u[i])


PAIRS = {
    "cosine_similarity": lambda a, b: F.cosine_similarity(a, b, dim=0),
    "normalize": lambda a, b: F.normalize(a + b, dim=0) @ a,
    "pairwise_distance": F.pairwise_distance,
    "dist": lambda a, b: torch.dist(a, b, 3),
    "vecdot": torch.linalg.vecdot,
    "var": lambda a, b: (a - b).var(),
    "std": lambda a, b: (a * b).std(0, correction=0),
}


@pytest.mark.parametrize("name", PAIRS)
def test_distances_and_spreads_fuse(name):
    x, y = points(5), points(6)
    with le.options(backend="llvm"):
        assert_matches_loop(lambda i, j: PAIRS[name](x[i], y[j]), 5, 6)

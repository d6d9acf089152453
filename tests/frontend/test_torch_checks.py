"""What torch refuses for one entry is refused in an index function, and what it accepts has the same meaning."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, loop, randn

# Of a 3 × 3 table and one id.
LOOKUPS = {
    "embedding": lambda table, id: F.embedding(id, table),
    "torch.embedding": lambda table, id: torch.embedding(weight=table, indices=id),
    "embedding of int32": lambda table, id: F.embedding(id.int(), table),
    "embedding with padding": lambda table, id: F.embedding(id, table, padding_idx=-1),
    "embedding by frequency": lambda table, id: F.embedding(
        torch.stack([id, id * 0, id]), table, scale_grad_by_freq=True
    ),
    "embedding_bag": lambda table, id: F.embedding_bag(id.view(1, 1), table),
    "one_hot": lambda table, id: F.one_hot(id, 3) * table,
    "index_select": lambda table, id: table.index_select(0, id),
    "gather": lambda table, id: table.gather(0, id.view(1, 1)),
    "take": lambda table, id: table.take(3 * id),
    "take_along_dim": lambda table, id: table.take_along_dim(id.view(1, 1), 0),
    "scatter": lambda table, id: table.scatter(0, id.view(1, 1), 1.0),
    "index_add": lambda table, id: table.index_add(0, id[None], table[:1]),
    "index_copy": lambda table, id: table.index_copy(0, id[None], table[:1]),
    "index_fill": lambda table, id: table.index_fill(0, id[None], 1.0),
    "cross_entropy": lambda table, id: F.cross_entropy(table[0], id),
}


@cases("lookup", LOOKUPS)
@pytest.mark.parametrize("id", [2, -1, 3, -4])
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_an_id_is_accepted_only_if_torch_accepts_it(lookup, id, is_shared):
    tables, ids = randn(3, 3, 3, requires_grad=True), torch.tensor([0, id, 1])

    def entry(i):
        return lookup(tables[0 if is_shared else i], ids[i])

    try:
        expected = loop(entry, [3])
    except (IndexError, RuntimeError):
        with pytest.raises((IndexError, RuntimeError)):
            le.ein_arr(entry)
    else:
        assert_matches_with_gradients(le.ein(entry), expected, [tables])


@pytest.mark.parametrize("name", ["embedding by frequency", "one_hot", "index_select", "index_fill"])
def test_lookups_fuse(name, streaming_backend):
    tables, ids = randn(4, 3, 3, requires_grad=True), torch.tensor([0, 2, 1, 2, 2])

    def entry(i, j):
        return LOOKUPS[name](tables[i], ids[j]).sin().sum()

    assert_matches_with_gradients(le.ein(entry).sum(1), loop(entry, [4, 5]).sum(1), [tables])


def test_a_negative_id_is_refused_on_every_backend(backend):
    table, ids = nn.Embedding(5, 2), torch.tensor([0, 4, -1])
    with pytest.raises(IndexError):
        le.ein(lambda i, j: table(ids[i]) @ table(j)).sum(1).evaluate()
    guarded = le.ein(lambda i, j: torch.where(ids[i] >= 0, table(ids[i]) @ table(j), 0)).sum(1)
    assert_matches(guarded, (table.weight[ids] @ table.weight.T).sum(1) * (ids >= 0))


def test_an_id_that_follows_from_the_indices_is_checked_when_built():
    table, w = nn.Embedding(5, 1), torch.randn(2)
    with pytest.raises(IndexError):
        le.ein(lambda i, j: table(i - j), shape=(3, 3))
    assert le.ein(lambda i, k: table(i + k) * w[k]).shape == (4, 2, 1)
    huge = le.ein(lambda i, j: torch.where((i >= j) & (i - j < 5), table(i - j)[0], 0), shape=(10**7, 10**7))
    assert_matches(huge[7, 3], table.weight[4, 0])


ON_A_CONSTANT_AXIS = {
    "one row": lambda x, id: x[:1][id],
    "one embedding": lambda x, id: F.embedding(id, x[:1]),
    "one entry of a value": lambda x, id: x[id * 0, :1][id],
    "an expanded value": lambda x, id: x[id * 0].expand(2, 3)[id],
    "index_select": lambda x, id: x[id * 0, :1].index_select(0, id),
    "a mask": lambda x, id: x[id * 0] * ~(x[id * 0] > 0).expand(2, 3)[id],
}


@cases("read", ON_A_CONSTANT_AXIS)
def test_a_read_is_checked_where_its_index_makes_no_difference(read, backend):
    x, valid, invalid = randn(3, 3, requires_grad=True), torch.tensor([0, 0]), torch.tensor([0, 2])
    expected = loop(lambda i: read(x, valid[i]), [2])
    assert_matches_with_gradients(le.ein(lambda i: read(x, valid[i])), expected, [x])
    with pytest.raises(IndexError):
        le.ein_arr(lambda i: read(x, invalid[i]))


def test_a_read_of_a_lazy_tensor_is_checked_where_its_index_makes_no_difference():
    x, ids = randn(3), torch.tensor([0, 2])
    rows = le.ein(lambda i, j: x[j].exp(), shape=(2, 3))
    with pytest.raises(IndexError):
        le.ein_arr(lambda i, j: 2 * rows[ids[i], j])


def test_an_axis_of_size_one_limits_an_index():
    one = randn(1)
    assert le.ein(lambda i: one[2 * i]).shape == (1,)
    with pytest.raises(IndexError):
        le.ein(lambda i: one[i], shape=3)


INVALID = {
    "ids that are floats": lambda table, ids, i: F.embedding(ids[i].float(), table),
    "ids that are bytes": lambda table, ids, i: F.embedding(ids[i].byte(), table),
    "a table of three axes": lambda table, ids, i: F.embedding(ids[i], table[None]),
    "padding out of range": lambda table, ids, i: F.embedding(ids[i], table, padding_idx=3),
    "one_hot of int32": lambda table, ids, i: F.one_hot(ids[i].int(), 3),
    "bmm that would broadcast": lambda table, ids, i: torch.bmm(table[i].view(1, 1, 3), table.view(3, 3, 1)),
    "a diagonal that would broadcast": lambda table, ids, i: torch.einsum("ii", table[i][None]),
    "dropout of more than all": lambda table, ids, i: F.dropout(table[i], 2.0, training=False),
    "select_scatter of another shape": lambda table, ids, i: table.select_scatter(table[i, :1], 0, 0),
}


@cases("entry", INVALID)
def test_arguments_that_torch_refuses_are_refused(entry):
    table, ids = randn(3, 3), torch.tensor([0, 2, 1])
    errors = AssertionError, IndexError, RuntimeError, ValueError
    with pytest.raises(errors):
        entry(table, ids, torch.tensor(0))
    with pytest.raises(errors):
        le.ein(lambda i: entry(table, ids, i))


SELF_UPDATING = {
    "max_norm": lambda: (nn.Embedding(3, 2, max_norm=0.1), torch.tensor([[0], [2]])),
    "max_norm in a bag": lambda: (nn.EmbeddingBag(3, 2, max_norm=0.1), torch.tensor([[[0]], [[2]]])),
    "batch norm": lambda: (nn.BatchNorm1d(2), torch.randn(1, 4, 2)),
    "instance norm": lambda: (nn.InstanceNorm1d(2, track_running_stats=True), torch.randn(2, 2, 4)),
}


@cases("make", SELF_UPDATING)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_layer_that_updates_its_own_tensors_is_refused(make):
    layer, x = make()
    with pytest.raises(le.TraceError):
        le.ein(lambda i: layer(x[i]))

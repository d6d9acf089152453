"""Results that go out in blocks: blocks(), out= and save()."""

import errno
import math
import os
import resource
import shutil
import signal

import h5py
import numpy as np
import pytest
import torch
import zarr

import lazyein as le
from lazyein.runtime import streaming
from tests.support.checks import randn
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import NODES

TIGHT = {"max_memory": "200KB"}


@pytest.fixture
def kernel():
    """650 kB, in both forms."""
    x, y = randn(203, 2), randn(401, 2)
    return gaussian(x, y), dense_gaussian(x, y)


OPERATIONS = {
    "itself": lambda k: k,
    "softmax down the columns": lambda k: k.softmax(0),
    "masked": lambda k: k.tril(5),
    "transposed": lambda k: k.mT,
    "flat": lambda k: k.flatten(),
    "batched": lambda k: k.expand(3, 1, *k.shape),
    "product": lambda k: k.mT @ k[:, :150],
    "reduced": lambda k: k.logsumexp(1),
    "one number": lambda k: k.sum(),
    "empty": lambda k: k[:0],
    "booleans": lambda k: k > 0.5,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_blocks_cover_the_array_once(kernel, name, streaming_backend):
    lazy, dense = map(OPERATIONS[name], kernel)
    result, visits = torch.zeros_like(dense), torch.zeros(dense.shape)
    for slices, block in lazy.blocks(**TIGHT):
        assert block.numel() * block.element_size() <= 200_000 / 8
        result[slices] = block
        visits[slices] += 1
    assert (visits == 1).all()
    torch.testing.assert_close(result, dense)


@pytest.mark.parametrize("name", NODES)
def test_every_node_can_be_saved_and_read_in_blocks(name, tmp_path):
    example = NODES[name]()
    example.lazy.save(tmp_path / "node.npy")
    np.testing.assert_allclose(np.load(tmp_path / "node.npy"), example.dense.detach(), atol=1e-12)
    ((slices, block),) = example.lazy.blocks()
    torch.testing.assert_close(block, example.dense[slices])


def test_blocks_carry_gradients():
    x = randn(150, 2, requires_grad=True)
    total = sum(block.square().sum() for _, block in gaussian(2 * x, x).blocks(max_memory="400KB"))
    expected = dense_gaussian(2 * x, x).square().sum()
    torch.testing.assert_close(torch.autograd.grad(total, x), torch.autograd.grad(expected, x))


def test_first_block_of_a_huge_array_comes_at_once():
    x = randn(1_000_000, 2)
    (rows, columns), block = next(iter(gaussian(x, x).blocks(max_memory="8MB")))
    torch.testing.assert_close(block, dense_gaussian(x[rows], x[columns]))


@pytest.mark.parametrize("name", OPERATIONS)
def test_saved_file_is_a_standard_npy(kernel, name, tmp_path):
    lazy, dense = map(OPERATIONS[name], kernel)
    lazy.save(tmp_path / "k.npy", **TIGHT)
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "k.npy")), dense)
    assert os.listdir(tmp_path) == ["k.npy"]


DESTINATIONS = {
    "tensor": lambda folder, shape: torch.empty(shape, dtype=torch.float64),
    "transposed tensor": lambda folder, shape: torch.empty(shape[::-1], dtype=torch.float64).T,
    "big-endian array": lambda folder, shape: np.empty(shape, ">f8"),
    "memmap": lambda folder, shape: np.lib.format.open_memmap(folder / "k.npy", "w+", "f8", shape),
    "zarr": lambda folder, shape: zarr.create_array(folder / "k.zarr", shape=shape, chunks=(32, 50), dtype="f8"),
    "hdf5": lambda folder, shape: h5py.File(folder / "k.h5", "w").create_dataset("k", shape, "f8", chunks=(32, 50)),
}


@pytest.mark.parametrize("name", DESTINATIONS)
def test_result_goes_into_out(kernel, name, tmp_path):
    lazy, dense = kernel
    out = DESTINATIONS[name](tmp_path, tuple(dense.shape))
    assert lazy.evaluate(out=out, **TIGHT) is out
    np.testing.assert_allclose(np.asarray(out[...]), dense)


def test_blocks_are_aligned_with_chunks(kernel):
    written = []

    class Chunked:
        shape, dtype, chunks = (203, 401), np.dtype("f8"), (16, 30)

        def __setitem__(self, slices, block):
            written.append(slices)

    kernel[0].evaluate(out=Chunked(), **TIGHT)
    assert len(written) > 13
    assert all(rows.start % 16 == 0 and columns.start % 30 == 0 for rows, columns in written)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (torch.empty(3, 3, dtype=torch.float64), le.ShapeError, "shape"),
        (np.empty((203, 401), "f4"), TypeError, "float32"),
        (torch.empty(1, 401, dtype=torch.float64).expand(203, 401), ValueError, "expanded"),
        (torch.empty(203, 401, dtype=torch.float64, requires_grad=True), RuntimeError, "gradient"),
        ("k.npy", TypeError, "str"),
    ],
)
def test_unfit_out_is_refused(kernel, out, error, message):
    with pytest.raises(error, match=message):
        kernel[0].evaluate(out=out)


def test_out_that_overlaps_an_input_is_refused_untouched(tmp_path):
    a = randn(300, 300)
    np.save(tmp_path / "a.npy", a)
    mapped = [np.load(tmp_path / "a.npy", mmap_mode=mode) for mode in ("r", "r+")]
    for source, out in [(a.clone(),) * 2, mapped]:
        with pytest.raises(ValueError, match="overlaps"):
            le.lazify(source).mT.evaluate(out=out, **TIGHT)
        np.testing.assert_array_equal(out, a)


def test_out_may_be_beside_an_input():
    a = torch.arange(8.0).view(2, 4)
    (2 * le.lazify(a[0])).evaluate(out=a[1])
    assert a[1].tolist() == [0, 2, 4, 6]


def test_array_can_be_saved_over_its_own_input(tmp_path):
    a, path = randn(300, 300), tmp_path / "a.npy"
    np.save(path, a)
    path.chmod(0o600)
    le.lazify(np.load(path, mmap_mode="r")).mT.save(path, **TIGHT)
    np.testing.assert_array_equal(np.load(path), a.T)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.fixture
def earlier(tmp_path):
    """A file that must outlive a failed save, with nothing left beside it."""
    path = tmp_path / "k.npy"
    np.save(path, np.arange(3))
    yield path
    assert np.load(path).tolist() == [0, 1, 2]
    assert os.listdir(tmp_path) == ["k.npy"]


def test_interrupted_save_leaves_the_earlier_file(kernel, earlier, monkeypatch):
    compute = streaming.Stream.block

    def interrupted(self, slices):
        if slices[0].start > 50:
            raise KeyboardInterrupt
        return compute(self, slices)

    monkeypatch.setattr(streaming.Stream, "block", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kernel[0].save(earlier, **TIGHT)


def test_write_that_fails_leaves_the_earlier_file(kernel, earlier):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            kernel[0].save(earlier, **TIGHT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_array_larger_than_the_disk_is_refused_at_once(earlier):
    with pytest.raises(OSError, match="is free") as refusal:
        le.eye(math.isqrt(shutil.disk_usage(earlier.parent).total)).save(earlier)
    assert refusal.value.errno == errno.ENOSPC


def test_dtype_that_numpy_lacks_is_refused(earlier):
    with pytest.raises(TypeError, match="bfloat16"):
        le.eye(3, dtype=torch.bfloat16).save(earlier)


@pytest.mark.parametrize("dtype", ["<f8", ">f8", ">i2", ">c8"])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, ::-2]], ids=["forwards", "reversed"])
def test_mapped_file_is_read_in_place_whatever_its_layout(dtype, view, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(90_000).reshape(300, 300).astype(dtype))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r+")
    lazy = le.lazify(mapped[view])
    mapped[-1, -1] = 7  # A copy would not see this.
    np.testing.assert_allclose(lazy.sum(0).evaluate(**TIGHT), mapped[view].sum(0), rtol=1e-6)


def test_input_that_changes_between_blocks_is_noticed():
    a = randn(300, 300)
    blocks = le.lazify(a).exp().blocks(**TIGHT)
    next(blocks)
    a += 1
    with pytest.raises(le.StaleTensorError):
        next(blocks)

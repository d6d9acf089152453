"""A device that computes on the CPU, and behaves as a CUDA GPU does where that matters to lazyein.

It refuses to mix its tensors with the CPU's, runs backward passes in a thread of its own, rounds matrix products to
TF32 where torch allows that, and notes each call for which a GPU would make the host wait. Its tensors are plain ones,
with real strides and shared storage, so lazyein takes the paths that it takes on a GPU without Triton.

Importing this module changes torch for the whole process, and must come before the first backward pass. The
device's tensors cannot be pickled or deep-copied, and its sparse ones can only be built, taken apart and multiplied.
"""

import traceback
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin", 0)

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_SEQUENCES, _NUMBERS = (list, tuple), (int, float, complex)
# With the views, these touch only a tensor's description.
_DESCRIBING = {"set_", "is_set_to"}
_TAKE_CPU_INDICES = {"index", "_index_put_impl_"}
# Besides the pointwise operators, these take a 0-d tensor from the CPU. Some pointwise ones do not.
_TAKE_CPU_SCALARS, _REFUSE_CPU_SCALARS = (
    {"fill_", "masked_fill_", "index_fill_"},
    {"addcmul", "addcdiv", "clamp", "lerp"},
)
_ON_TENSOR_CORES = {"mm", "bmm", "addmm", "baddbmm", "addbmm"}
_SPARSE_PRODUCTS = {"mm", "addmm", "addmv"}
# These give a Python number or a size that depends on data, or check for a failure themselves.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "isin"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("_linalg_eigh", "_linalg_svd", "linalg_eig", "cholesky_inverse", "_cholesky_solve_helper"),
}

_waits = []


@contextmanager
def counting_waits():
    """Yields a list, which gets the operator and the caller of each wait for the device."""
    _waits.append(found := [])
    try:
        yield found
    finally:
        _waits.pop()


def _on_host(value):
    """The CPU tensor behind one of the device's, on the same memory."""
    if isinstance(value, _SEQUENCES):
        return [_on_host(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, Tensor) or value.is_cpu:
        return value
    if value.layout == torch.sparse_csr:
        parts = _on_host([value.crow_indices(), value.col_indices(), value.values()])
        return torch.sparse_csr_tensor(*parts, value.shape, check_invariants=False)
    host = torch.empty(0, dtype=value.dtype, device="cpu")
    host.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(host, value.is_conj())
    torch._C._set_neg(host, value.is_neg())
    return host


def _on_device(value):
    if isinstance(value, _SEQUENCES):
        return type(value)(map(_on_device, value))
    if isinstance(value, Tensor) and value._is_zerotensor():  # which has no memory
        value = value.clone()
    return _showing(torch._C._acc.create_empty_tensor((0,), value.dtype), value) if isinstance(value, Tensor) else value


def _showing(tensor, host):
    """The tensor, made to describe the host's memory as the device's own."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host = memory
    _SET.redispatch(_CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def _tensors(value):
    if isinstance(value, _SEQUENCES):
        return [item for item in value if isinstance(item, Tensor)]
    return [value] if isinstance(value, Tensor) else []


class _Schema(NamedTuple):
    arguments: list[str]
    tensors: list[str]
    written: list[str]
    returns_an_argument: bool


@cache
def _schema_of(operator):
    """Torch's own takes as long to read as a small operator does to run."""
    arguments = operator._schema.arguments
    return _Schema(
        [each.name for each in arguments],
        [each.name for each in arguments if type(each.type) is torch.TensorType],
        [each.name for each in arguments if each.is_write],
        any(each.alias_info for each in operator._schema.returns),
    )


def _refuse_mixing(name, operator, given):
    for argument, value in given.items():
        if type(value) is torch.Generator:
            raise RuntimeError(f"Expected a 'standin' device type for generator but found 'cpu', in {operator}")
        for tensor in _tensors(value):
            if tensor.is_cpu and not _may_be_on_cpu(name, operator, given, argument, tensor):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {argument} of {operator} is on cpu"
                )


def _may_be_on_cpu(name, operator, given, argument, tensor):
    if name == "copy_" or (argument == "indices" and name in _TAKE_CPU_INDICES and not given["self"].is_cpu):
        return True
    is_pointwise = torch.Tag.pointwise in operator.tags and name.rstrip("_") not in _REFUSE_CPU_SCALARS
    takes_scalars = is_pointwise or name in _TAKE_CPU_SCALARS | _TAKE_CPU_INDICES
    is_read = argument != "out" and not (argument == "self" and name.endswith("_"))
    return takes_scalars and is_read and not tensor.ndim


def _would_wait(name, given):
    if name in _TAKE_CPU_INDICES:
        return any(index.dtype == torch.bool and not index.is_cpu for index in _tensors(given["indices"]))
    if name == "repeat_interleave":
        return given.get("output_size") is None
    return given["self"].is_cpu if name == "copy_" else name in _WAITING


def _in_tf32(matrix):
    """With 10 bits after the point."""
    if matrix.dtype != torch.float32:
        return matrix
    return ((matrix.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def _run(name, operator, *args, **kwargs):
    schema = _schema_of(operator)
    given = dict(zip(schema.arguments, args, strict=False)) | kwargs
    _refuse_mixing(name, operator, given)
    if _waits and _would_wait(name, given):
        caller = next(frame for frame in reversed(traceback.extract_stack()) if frame.filename != __file__)
        _waits[-1].append(f"{name} at {caller.filename}:{caller.lineno}")
    hosts = {key: _on_host(value) for key, value in given.items()}
    values = list(hosts.values())[: len(args)]
    if name.rstrip("_") in _ON_TENSOR_CORES and torch.backends.cuda.matmul.fp32_precision == "tf32":
        values[-2:] = map(_in_tf32, values[-2:])
    # Python gets a number where torch had wrapped one in a tensor, and another overload may have to take it.
    is_unwrapped = any(isinstance(given[key], _NUMBERS) for key in schema.tensors)
    result = (operator.overloadpacket if is_unwrapped else operator)(*values, **{key: hosts[key] for key in kwargs})
    written = schema.written
    for key in written:
        for tensor, host in zip(_tensors(given.get(key)), _tensors(hosts.get(key)), strict=True):
            if (tensor.shape, tensor.stride(), tensor.data_ptr()) != (host.shape, host.stride(), host.data_ptr()):
                _showing(tensor, host)  # it has been resized
    if result is None or not schema.returns_an_argument:
        return _on_device(result)
    return given[written[0]] if len(written) == 1 else tuple(given[key] for key in written)


def _operators_of(backend):
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key(backend):
        space, _, short_name = full_name.partition("::")
        name, _, overload = short_name.partition(".")
        if space == "aten":
            yield name, getattr(getattr(torch.ops.aten, name), overload or "default")


def _register():
    """Every operator that has a CPU kernel of its own. Torch composes the others from these, as it does on a GPU."""
    library = torch.library.Library("aten", "IMPL")
    for name, operator in {*_operators_of("CPU"), ("copy_", torch.ops.aten.copy_.default)}:
        is_described = operator.is_view or name in _DESCRIBING
        kernel = partial(operator.redispatch, _CPU_KERNEL) if is_described else partial(_run, name, operator)
        library.impl(operator, kernel, "PrivateUse1")
    for layout in ("Sparse", "SparseCsr"):  # Their kernels work through the dense parts, except for products.
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, f"{layout}CPU"))
        for name, operator in _operators_of(f"{layout}CPU"):
            kernel = partial(_run, name, operator) if name in _SPARSE_PRODUCTS else partial(operator.redispatch, keys)
            library.impl(operator, kernel, f"{layout}PrivateUse1")
    return library


_library = _register()

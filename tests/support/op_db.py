"""Torch's operator database as an oracle: where torch gives a value, lazyein gives the same value and gradients or
says that it cannot, and where torch raises, lazyein raises.

    python -m tests.support.op_db                 # a few samples of each function that has a formula
    python -m tests.support.op_db --all           # every sample of every function
    python -m tests.support.op_db --all sum topk  # every sample of these

It runs as a program because importing the database changes torch's and Hypothesis's global settings.
"""

import argparse
import gc
import itertools
import sys
import warnings
from collections import Counter

import torch
from torch import Tensor
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.utils._pytree import tree_leaves, tree_map

import lazyein as le
from lazyein.tracing.lowering import meaning_of
from lazyein.tracing.pointwise import is_pointwise
from lazyein.tracing.rules import registry
from lazyein.tracing.rules.registry import RULES
from tests.support.checks import TOLERANCE, assert_matches, dense, gradients

# Each result of a call is a lazy tensor of its own, and a split may have dozens.
MAX_RESULTS = 3
QUICK_SAMPLES = 2
# How many of a function's samples are also tried with indices that may be out of range.
SPOILT_SAMPLES = 6
DTYPES = (torch.float64, torch.int64, torch.bool, torch.complex128, torch.float32)

# Functions that have no one right answer to compare with.
UNDEFINED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}
# Functions whose integers torch itself does not check, so that bad ones may crash it.
UNCHECKED = ("_unsafe", "_segment_reduce", "nn.functional.ctc_loss")
# Samples on which lazyein is known to differ: the function, and words of the difference.
KNOWN = {
    "cholesky_solve": "gradient",  # torch also gives one to the triangle that it does not read
    "diag": "Supports 1D or 2D",  # a lazy tensor gives the diagonal of each matrix in a batch
    "linalg.cholesky": "cholesky works in",  # a lazy factor is real
    "nn.functional.dropout": "not close",  # it draws another mask
    "nn.functional.instance_norm": "running_mean",  # with a momentum of 0, only vmap notices the update in place
    "nn.functional.layer_norm": "1 / 2 (50.0%)",  # for one float32 entry, torch rounds a gradient of 0 to 6e-5
    "nn.functional.scaled_dot_product_attention": "attn_mask",  # under vmap, torch refuses a gradient for the mask
}


class Disagreement(Exception):
    pass


def tensors_of(arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def call(op, arguments, tensors):
    """The function's first results, with these in place of the sample's tensors."""
    supply = iter(tensors)
    args, kwargs = tree_map(lambda leaf: next(supply) if isinstance(leaf, Tensor) else leaf, arguments)
    results = tree_leaves(op.op(*args, **kwargs))
    return [result for result in results if isinstance(result, Tensor | le.LazyTensor)][:MAX_RESULTS]


def in_index_function(op, arguments, other, count):
    """Two entries, one from each draw of the sample. Its first `count` tensors depend on the index."""
    tensors = tensors_of(arguments)
    stacks = [torch.stack(pair) for pair in zip(tensors[:count], tensors_of(other), strict=False)]
    inputs = [leaf(tensor) for tensor in (*stacks, *tensors[count:])]

    def entry(i):
        return call(op, arguments, [*(stack[i] for stack in inputs[:count]), *inputs[count:]])

    def expected():
        return [torch.stack(pair) for pair in zip(entry(0), entry(1), strict=True)]

    def actual(results):
        return [le.ein(lambda i, place=place: entry(i)[place], shape=2) for place in range(results)]

    return inputs, expected, actual


def as_member(op, arguments, other, count):
    """The sample's first `count` tensors are lazy."""
    inputs = [leaf(tensor) for tensor in tensors_of(arguments)]

    def actual(results):
        return call(op, arguments, [*map(le.lazify, inputs[:count]), *inputs[count:]])

    return inputs, lambda: call(op, arguments, inputs), actual


def leaf(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def is_refusal(error):
    """Whether lazyein says that it cannot do this, as its documentation allows."""
    is_unbound_method = str(error).startswith("descriptor")  # as in Tensor.uniform_(lazy), which never reaches lazyein
    return isinstance(error, le.TraceError) or ".evaluate()" in str(error) or is_unbound_method


def tolerance_of(tensor):
    """Wider than for a formula alone: the samples of solvers and special functions are not well conditioned."""
    return 1e-7 if tensor.dtype in (torch.float64, torch.complex128) else TOLERANCE.get(tensor.dtype, 0)


def compare(inputs, expected, actual):
    try:
        wanted = expected()
    except Exception as error:
        try:
            [dense(result) for result in actual(1)]
        except Exception:
            return "raise in both"
        raise Disagreement(f"only torch raises: {error}") from None
    if not wanted:
        return "give no tensor"
    try:
        lazies = actual(len(wanted))
        found = [dense(result) for result in lazies]
    except Exception as error:
        if is_refusal(error):
            return "are refused"
        raise
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    for lazy, result, right in zip(lazies, found, wanted, strict=True):
        assert (lazy.shape, lazy.dtype) == (right.shape, right.dtype)
        assert_matches(result, right, tolerance_of(right))
        if right.requires_grad:
            compare_gradients(result, right, inputs)
    return "agree"


def compare_gradients(result, right, inputs):
    weights = torch.randn_like(right)
    try:
        wanted = gradients(right, inputs, weights)
    except RuntimeError:  # torch has no such derivative
        return
    for found, gradient in zip(gradients(result, inputs, weights), wanted, strict=True):
        try:
            assert_matches(found, gradient, max(tolerance_of(right), tolerance_of(gradient)))
        except AssertionError as error:
            raise Disagreement(f"gradient: {error}") from None


def has_formula(op):
    name = op.name.removeprefix("nn.functional.").removeprefix("special.").replace(".", "_")
    name = meaning_of(type(name, (), {"__module__": "torch"})).name
    return name in RULES or is_pointwise(name) or name in ("topk", "diag", "kron", "block_diag")


def dtypes_of(op):
    """One dtype shows that a function is called rightly. A formula of lazyein's own is tried on each kind."""
    supported = [dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")]
    return supported if has_formula(op) else supported[:1] or sorted(op.supported_dtypes("cpu"), key=str)[:1]


def arguments_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def layout_of(arguments):
    return repr(tree_map(lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf, arguments))


def draws(op, dtype):
    """Each sample's arguments, beside another draw of them if that has the same shapes and options."""
    is_differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    options = {"requires_grad": is_differentiable, "set_seed": False}
    for first, second in zip(*(op.sample_inputs("cpu", dtype, **options) for _ in range(2)), strict=False):
        first, second = arguments_of(first), arguments_of(second)
        yield first, second if layout_of(first) == layout_of(second) else first


def with_bad_indices(arguments):
    """Copies of a sample whose tensor of indices starts with -1, or with the size of an axis."""
    tensors = tensors_of(arguments)
    sizes = sorted({size for tensor in tensors for size in tensor.shape})
    for indices in (tensor for tensor in tensors if tensor.dtype == torch.int64 and tensor.numel()):
        for bad in (-1, *sizes):
            spoilt = indices.clone(memory_format=torch.contiguous_format)
            spoilt.view(-1)[0] = bad
            yield tree_map(lambda leaf: spoilt if leaf is indices else leaf, arguments)  # noqa: B023


def samples_of(op, limit):
    """(label, arguments, another draw), for samples, error inputs and bad indices. A limit picks evenly among them."""
    groups = {dtype: list(draws(op, dtype)) for dtype in dtypes_of(op)[: 1 if limit else None]}
    if op.error_inputs_func is not None:
        groups["error"] = [(arguments_of(error.sample_input),) * 2 for error in op.error_inputs("cpu")]
    if limit is None and not op.name.startswith(UNCHECKED):
        valid = groups.get(torch.float64, [])
        valid = valid[:: len(valid) // SPOILT_SAMPLES + 1]
        groups["bad index"] = [(spoilt, other) for first, other in valid for spoilt in with_bad_indices(first)]
    for kind, group in groups.items():
        step = max(len(group) // limit, 1) if limit else 1
        for number, pair in itertools.islice(enumerate(group), step - 1, None, step):
            yield f"{kind} {number}", *pair


def check(op, limit, counts):
    torch.manual_seed(0)
    for number, (label, arguments, other) in enumerate(samples_of(op, limit)):
        tensors = tensors_of(arguments)
        if not tensors or any(tensor.layout != torch.strided or not tensor.is_cpu for tensor in tensors):
            continue
        for route in (in_index_function, as_member):
            try:
                outcome = compare(*route(op, arguments, other, 1 if number % 2 else len(tensors)))
            except Exception as error:
                if op.name in KNOWN and KNOWN[op.name] in str(error):
                    counts[route.__name__, "differ as known"] += 1
                    continue
                outcome = "disagree"
                print(op.full_name, route.__name__, label, layout_of(arguments)[:200])
                print(f"    {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
            counts[route.__name__, outcome] += 1


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--all", action="store_true")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    registry.PAIR = 1  # Samples have one index, and should meet the rules that are kept for pairs too.
    gc.freeze()  # or each full collection would walk the whole database
    gc.set_threshold(100_000, 20, 20)  # as in conftest.py
    # Torch would search the stack for a test of its own to label the samples with, which takes most of the time.
    common_utils.extract_test_fn = core.extract_test_fn = lambda: None
    counts = Counter()
    for op in op_db:
        is_chosen = op.name in options.names if options.names else options.all or has_formula(op)
        if is_chosen and op.name not in UNDEFINED:
            check(op, None if options.all else QUICK_SAMPLES, counts)
    for (route, outcome), count in sorted(counts.items()):
        print(f"{route}: {count} {outcome}")
    return any(outcome == "disagree" for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main())

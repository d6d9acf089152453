"""A verifier for formulas, and the means to run it on the result of every pass."""

import importlib
import sys
from functools import wraps
from weakref import WeakSet

import torch

from lazyein.backends.nest import Nest
from lazyein.backends.template import Symbol
from lazyein.formula.expr import (
    COMPARISONS,
    HALF_TYPES,
    INDEX_TYPE,
    Apply,
    Array,
    Binder,
    Call,
    Const,
    Expr,
    Listing,
    Pick,
    Read,
    Reduce,
    Scatter,
    SymbolicNumber,
    TopK,
    Var,
    is_inexact,
)
from lazyein.formula.ops import OPS
from lazyein.formula.printing import describe
from lazyein.formula.ranking import TopValue
from lazyein.formula.reductions import REDUCTIONS
from lazyein.formula.walk import postorder

# Half types are read, cast and selected, and never computed with.
ON_HALVES = {"cast", "where", "detach", "contender"}
ON_INDICES = {"checked", "wrap", "guard"}
BETWEEN_REAL_AND_COMPLEX = {"real", "imag", "modulus", "angle", "complex"}
ON_ANY_DTYPE = {
    *("add", "sub", "mul", "neg", "square", "pow", "abs", "sign", "maximum", "minimum", "relu", "conj"),
    *("floor", "ceil", "trunc", "round", "floor_divide", "trunc_divide", "remainder", "fmod"),
    *COMPARISONS,
    *ON_HALVES,
}

_verified = WeakSet()


class MalformedFormula(BaseException):
    """It is no `Exception`, so that neither a fallback nor a test that expects an error can swallow it."""


def verify(formulas, is_closed=True):
    """Raise unless each node is well formed, and each variable of a closed formula is bound."""
    for node in postorder(formulas, lambda node: node not in _verified):
        if node not in _verified:
            for holds, rule in _rules(node):
                if not holds:
                    operands = ", ".join(f"{describe(arg)[:80]} of {arg.dtype}" for arg in node.args)
                    raise MalformedFormula(f"{rule}: {type(node).__name__} {node.label} of {node.dtype} ({operands})")
            _verified.add(node)
    for formula in formulas:
        if is_closed and formula.free:
            raise MalformedFormula(f"every variable is bound: {formula.free[0].label} in {describe(formula)}")


def _rules(node):
    """Each rule as (whether it holds, its text). A rule may assume those before it."""
    yield all(isinstance(var, Var) for var in node.binds), "only variables are bound"
    yield len(set(node.binds)) == len(node.binds), "a variable is bound once"
    yield isinstance(node, Binder) or not node.binds, "only a binder binds"
    numbers = () if isinstance(node, Call) else node.args[isinstance(node, Pick) :]
    yield not any(isinstance(arg, Array | Scatter | Call) for arg in numbers), "an operand is one number"
    match node:
        case Apply():
            yield from _op_rules(node)
        case Read():
            yield node.dtype == node.source.dtype, "a read has its source's dtype"
            yield from _index_rules(node.args, node.source.shape)
        case Pick():
            yield isinstance(node.whole, Array | Call), "a pick reads an array or a call"
            results = node.whole.function.results if isinstance(node.whole, Call) else [node.whole]
            yield node.result.slot < len(results), "a pick reads a result that exists"
            yield node.dtype == results[node.result.slot].dtype, "a pick has its result's dtype"
            yield from _index_rules(node.indices, results[node.result.slot].shape)
        case Call():
            yield all(isinstance(arg, Array) for arg in node.args), "a call takes arrays"
        case Reduce():
            yield node.kind in REDUCTIONS, "a reduction is in the table"
            yield len(node.binds) == 1 or (node.binds and node.kind in ("amax", "amin")), "a reduction has one loop"
            is_position = REDUCTIONS[node.kind].value is not None
            yield node.dtype == (INDEX_TYPE if is_position else node.body.dtype), "a binder has its body's dtype"
        case TopK():
            yield len(node.binds) == 1, "a reduction has one loop"
            yield node.args[1].dtype == INDEX_TYPE, "an index is int64"
            yield node.dtype == (node.body.dtype if isinstance(node, TopValue) else INDEX_TYPE), "an index is int64"
        case Listing():
            yield [arg.dtype for arg in node.args[:2]] == [torch.bool, INDEX_TYPE], "a listing has a test and a key"
        case Array() | Scatter():
            yield node.dtype == node.body.dtype, "a binder has its body's dtype"
            yield from _index_rules(node.args[1:], node.shape if isinstance(node, Scatter) else ())
        case _:
            yield isinstance(node, Const | Var | SymbolicNumber | Symbol), "a node is of a known class"


def _op_rules(node):
    yield node.op in OPS, "an op is in the table"
    yield len(node.args) == len(OPS[node.op].partials), "an op has its number of operands"
    values = list(node.args)
    if node.op in ("where", "drop_nan"):
        yield values.pop(0 if node.op == "where" else 1).dtype == torch.bool, "a condition is boolean"
    dtype = values[0].dtype
    yield all(value.dtype == dtype for value in values), "operands have one dtype"
    expected = torch.bool if node.op in COMPARISONS else dtype
    if node.op in BETWEEN_REAL_AND_COMPLEX:
        yield dtype.is_complex == (node.op != "complex"), "it takes complex numbers to real ones, or the reverse"
        expected = dtype.to_real() if dtype.is_complex else dtype.to_complex()
    yield node.op == "cast" or node.dtype == expected, "an op has its result's dtype"
    yield dtype not in HALF_TYPES or node.op in ON_HALVES, "no op computes in a half type"
    if node.op in ON_INDICES:
        yield dtype == INDEX_TYPE, "an index is int64"
    elif node.op.startswith("bitwise"):
        yield not is_inexact(dtype), "a bitwise op takes integers"
    else:
        yield is_inexact(dtype) or node.op in ON_ANY_DTYPE, "a real function takes no integers"


def _index_rules(indices, shape):
    yield len(indices) == len(shape), "each axis has one index"
    yield all(index.dtype == INDEX_TYPE for index in indices), "an index is int64"


def formulas_in(result):
    if isinstance(result, Expr):
        return [result]
    if isinstance(result, Nest):
        return list(result.outputs)
    return [formula for part in result for formula in formulas_in(part)] if isinstance(result, tuple | list) else []


# Each pass, and whether its results are closed. While an index function is traced, its indices are free.
PASSES = {
    "tracing.lowering:_lower": False,
    "dag.linking:link": True,
    "formula.complex_splitting:split_complex": True,
    "formula.checks:make_safe": False,
    "formula.simplify:simplify": False,
    "formula.derivatives:pullback": True,
    "formula.derivatives:pushforward": True,
    "formula.symmetric_gradients:join_symmetric_terms": True,
    "formula.radial:with_cancelled_slopes": True,
    "formula.radial:with_steady_slopes": True,
    "formula.radial:with_steady_quotients": True,
    "runtime.transforms:batched_program": True,
    "runtime.jobs:Splitter._nest": True,
    "backends.template:generalise": False,
}


def verify_after_each_pass():
    """Wrap each pass, in its own module and in those that have imported it."""
    for path, is_closed in PASSES.items():
        module, _, name = path.partition(":")
        owner, (*classes, name) = importlib.import_module(f"lazyein.{module}"), name.split(".")
        owner = getattr(owner, classes[0]) if classes else owner
        original = getattr(owner, name)
        verified = _verifying(original, is_closed)
        for home in (owner, *(each for key, each in sys.modules.items() if key.startswith("lazyein."))):
            if vars(home).get(name) is original:
                setattr(home, name, verified)


def _verifying(function, is_closed):
    @wraps(function)
    def verified(*args, **kwargs):
        result = function(*args, **kwargs)
        try:
            verify(formulas_in(result), is_closed)
        except MalformedFormula as error:
            error.add_note(f"It was returned by {function.__qualname__}.")
            raise
        return result

    return verified

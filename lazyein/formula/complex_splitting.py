"""A complex program as a real one. Each complex input and output gains a last axis, which holds its two parts.

A real or imaginary factor has a part that is 0, and leaving that part out saves most of the work: exp(i x) is then a
cosine and a sine. But the zero has a sign, which decides the side of a branch cut, and it turns an infinity into NaN.
So each node is split twice: *exactly*, with all of torch's operations on zeros, and *leanly*, without them. Sums and
exponentials, in which the sign of a zero cannot show, take the lean form, and branch cuts the exact one.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import partial, reduce
from operator import mul
from typing import Any, cast

import torch

from lazyein.formula.chains import reorder_chain
from lazyein.formula.complex_parts import FUNCTIONS, Part, Parts, squared_modulus, times
from lazyein.formula.expr import (
    ZERO,
    Apply,
    Array,
    Call,
    Const,
    Expr,
    Output,
    Pick,
    Program,
    Read,
    Reduce,
    Scatter,
    Source,
    Var,
    apply,
    is_inexact,
    volume,
    where,
)
from lazyein.formula.reductions import total
from lazyein.formula.walk import postorder, rewrite, sources, substitute

SPLIT_TYPES = (torch.complex64, torch.complex128)
# A complex product of up to this many factors is written out. Kernels reduce one real number at a time.
MAX_FACTORS = 16

_BLIND_TO_ZEROS = frozenset({"sum", "exp", "exp2", "expm1", "sigmoid", "modulus", "eq", "ne"})
_WITH_CUTS = frozenset({"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "pow", "angle"})
_PART = Var("part", 0, 2)

Split = Parts | Expr  # of a complex node, and of any other


def has_complex(program: Program) -> bool:
    """Whether it has complex numbers, all of a precision that can be split."""
    dtypes = {node.dtype for node in postorder(program) if node.dtype.is_complex}
    return bool(dtypes) and dtypes <= set(SPLIT_TYPES)


def split_complex(program: Program, conjugated: Collection[int] = ()) -> Program:
    """The program in real arithmetic, but for what `why_complex` names. `conjugated` slots hold their conjugates."""
    program = rewrite(program, _prepared)
    splitter = _Splitter(conjugated)
    for node in postorder(program):
        splitter.visit(node)
    outputs = [_stacked(output, splitter.exact) for output in program]
    return tuple(_connected(new, old) for new, old in zip(outputs, program, strict=True))


def why_complex(program: Program) -> str | None:
    """What a split program still computes in complex numbers, besides the functions that it calls whole."""
    for node in postorder(program):
        if isinstance(node, Reduce) and node.dtype.is_complex:
            return f"a complex {node.kind} of over {MAX_FACTORS} entries has no fused form"
    return None


def _prepared(node: Expr) -> Expr:
    """The rewrites that could not be seen in the parts."""
    match node:
        case _ if node.dtype not in SPLIT_TYPES:
            return node
        case Reduce("sum"):
            return reorder_chain(node)
        case Apply("pow", [Const(base), z]) if not base.imag and 0 < base.real < math.inf:  # bᶻ = exp(z log b)
            return apply("exp", z * math.log(base.real))
    return node


def _factors(node: Expr) -> int:
    """How many a product has at most, with those of the complex products within it."""
    return volume(part.binds[0] for part in postorder([node]) if part.label == "prod" and part.dtype.is_complex)


class _Splitter:
    def __init__(self, conjugated: Collection[int]) -> None:
        self.exact: dict[Expr, Any] = {}
        self.lean: dict[Expr, Any] = {}
        self._conjugated = conjugated

    def visit(self, node: Expr) -> None:
        """Split a node whose children have been."""
        if node.dtype not in SPLIT_TYPES or isinstance(node, Array | Scatter | Call):
            self.exact[node] = self.lean[node] = self._real(node)
            return
        exact = Parts(*self._complex(node, self.exact).filled)
        lean = self._complex(node, self.exact if node.label in _WITH_CUTS else self.lean)
        self.lean[node] = lean
        self.exact[node] = _completed(lean, exact) if node.label in _BLIND_TO_ZEROS else exact

    def _real(self, node: Expr) -> Expr:
        """A node that is no complex number, over its children's new forms."""
        if isinstance(node, Apply) and node.args[0].dtype in SPLIT_TYPES:
            z = node.args[0]
            real, imag = _completed(self.lean[z], self.exact[z]).filled
            match node.op:
                case "cast" if node.dtype == torch.bool:
                    return real.ne(0) | imag.ne(0)
                case "real" | "imag" | "cast":
                    return (imag if node.op == "imag" else real).to(node.dtype)
            forms = self.exact if node.op in _WITH_CUTS else self.lean
            return _joined(FUNCTIONS[node.op](*(forms[arg] for arg in node.args)))
        match node:
            case Apply("square", [Apply("modulus", [z])]) if z.dtype in SPLIT_TYPES:  # |z|² = a² + b²
                return squared_modulus(self.lean[z])
            case Apply("mul", [Apply("modulus", [z]) as a, b]) if a is b and z.dtype in SPLIT_TYPES:
                return squared_modulus(self.lean[z])
        return self._rebuilt(node)

    def _rebuilt(self, node: Expr) -> Expr:
        args = tuple(_joined(self.exact[arg]) for arg in node.args)
        return node if args == node.args else node.with_args(args)

    def _complex(self, node: Expr, forms: dict[Expr, Any]) -> Parts:
        dtype, args = node.dtype.to_real(), [forms[arg] for arg in node.args]
        match node:
            case Const(value):
                real, imag = Const(value.real, dtype), Const(value.imag, dtype)
                if forms is self.exact or (value.real and value.imag):
                    return Parts(real, imag)
                return Parts(None, imag) if value.imag else Parts(real, None)
            case Read(source):
                stored = Parts(*(Read(as_real(source), (*args, Const(part))) for part in range(2)))
                return stored.conj() if source.slot in self._conjugated else stored
            case Pick() if isinstance(node.whole, Array):
                whole, result = node.whole, node.result._replace(dtype=dtype)
                return forms[whole.body].each(lambda part: Pick(Array(whole.binds, part), result, args[1:]))
            case Reduce("sum", Apply("mul", [a, b])):  # four sums of products, which fused multiply-adds and BLAS take
                return forms[a].product(forms[b], partial(_sum_of_products, node))
            case Reduce("sum"):
                return args[0].each(partial(Reduce, "sum", node.binds))
            case Reduce("prod") if 0 < _factors(node) <= MAX_FACTORS:
                places = ({node.var: Const(place)} for place in range(node.var.size))
                return reduce(mul, (args[0].each(partial(substitute, values=place)) for place in places))
            case Apply("cast") if isinstance(args[0], Parts):
                return args[0].each(lambda part: part.to(dtype))
            case Apply("cast", [a]) if not a.dtype.is_complex:
                return Parts(args[0].to(dtype), None)
            case Apply("complex"):
                return Parts(*args)
            case Apply("div", [_, Apply("exp", [phase])]) if forms[phase].real is None:  # z / exp(i t) = z exp(−i t)
                return cast(Parts, args[0] * args[1].conj())
            case Apply("where"):
                return _selected(*args)
            case Apply("detach" | "drop_nan" as op):
                return args[0].each(lambda part: apply(op, part, *args[1:]))
            case Apply(op) if op in FUNCTIONS:
                return cast(Parts, FUNCTIONS[op](*args))
        kept = self._rebuilt(node)
        return Parts(apply("real", kept), apply("imag", kept))


def as_real(source: Source) -> Source:
    """What `torch.view_as_real` makes of it."""
    return Source(source.slot, (*source.shape, 2), source.dtype.to_real())


def _sum_of_products(node: Reduce, a: Part, b: Part) -> Part:
    term = times(a, b)
    return None if term is None else Reduce("sum", node.binds, term)


def _selected(condition: Expr, chosen: Parts, other: Parts) -> Parts:
    real, imag = (where(condition, a, b) for a, b in zip(chosen.filled, other.filled, strict=True))
    return Parts(
        None if chosen.real is other.real is None else real, None if chosen.imag is other.imag is None else imag
    )


def _completed(lean: Parts, exact: Parts) -> Parts:
    """A zero that is asked for is computed as torch would, and so has torch's sign, NaN and gradient."""
    return Parts(exact.real if lean.real is None else lean.real, exact.imag if lean.imag is None else lean.imag)


def _joined(value: Split) -> Expr:
    if not isinstance(value, Parts):
        return value
    match value.filled:
        case Apply("real", [z]), Apply("imag", [same]) if z is same:
            return z
    return apply("complex", *value.filled)


def _stacked(output: Output, forms: dict[Expr, Any]) -> Output:
    if output.dtype not in SPLIT_TYPES:
        return forms[output]
    axes, body = (*output.binds, _PART), where(_PART.eq(0), *forms[output.body].filled)
    if isinstance(output, Scatter):
        return Scatter(axes, body, [*(forms[target] for target in output.targets), _PART], (*output.shape, 2))
    return Array(axes, body)


def _connected(output: Any, original: Output) -> Output:
    """With an empty sum over each input whose part has gone unused, so that it still gets its gradient of 0."""
    kept = {source.slot for source in sources([output])}
    lost: Sequence[Source] = [s for s in sources([original]) if s.slot not in kept and is_inexact(s.dtype)]
    body, empty = output.body, Var("empty", 0, 0)
    for source in lost if body.dtype in (torch.float32, torch.float64) else ():
        source = as_real(source) if source.dtype in SPLIT_TYPES else source
        body = body - total([empty], Read(source, [ZERO] * len(source.shape)).to(body.dtype))
    return output.with_args((body, *output.args[1:]))

"""Proofs that two formulas are equal or opposite, such as (a − b)² and (b − a)², and the rewrites that they allow.

Every identity here holds in floating point: none reassociates. But a − b and −(b − a) are zeros of different signs
where a = b, which 1 / x turns into different infinities, so the proofs keep track of where that could show.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from lazyein.formula.expr import COMPARISONS, Apply, Call, Const, Expr, Var
from lazyein.formula.walk import postorder, rewrite, substitute

_COMMUTATIVE = frozenset({"add", "mul", "eq", "ne", "hypot", "bitwise_and", "bitwise_or", "bitwise_xor"})
_EXTREMA = frozenset({"maximum", "minimum"})  # these commute too, except between 0 and −0
_EVEN = frozenset({"square", "abs", "cos", "cosh"})
_ODD = frozenset(
    {"sin", "tan", "sinh", "tanh", "asin", "atan", "asinh", "atanh", "erf", "sign", "round", "trunc", "cast", "sum"}
)
# The operands in which the sign of a zero decides more than the sign of a zero result.
_SIGNED_ZEROS = {
    **dict.fromkeys(("div", "floor_divide", "trunc_divide", "copysign"), (1,)),
    **dict.fromkeys(("reciprocal", "rsqrt", "pow"), (0,)),
    "atan2": (0, 1),
}
_BLIND_TO_ZEROS = frozenset({"exp", "exp2", "log", "sigmoid", *COMPARISONS})


class Form(NamedTuple):
    """Nodes with one `key` are equal up to their `sign`s and the signs of zeros. With one `exact`, they are equal."""

    sign: int
    key: int
    exact: int


class Forms:
    """The normal forms of formulas, which can be compared with one another.

    Args:
        finite: Whether to assume that nothing divides by zero, or otherwise tells 0 from −0.
    """

    def __init__(self, finite: bool = False) -> None:
        self._finite = finite
        self._forms: dict[Expr, Form] = {}
        self._numbers: dict[Hashable, int] = {}

    def __getitem__(self, root: Expr) -> Form:
        for node in postorder([root], lambda node: node not in self._forms):
            if node not in self._forms:
                self._forms[node] = self._form(node, [self._forms[arg] for arg in node.args])
        return self._forms[root]

    def ratio(self, a: Expr, b: Expr) -> int:
        """1 if a = b, −1 if a = −b, and 0 if neither is proved."""
        first, second = self[a], self[b]
        return first.sign * second.sign * (first.key == second.key)

    def _number(self, key: Hashable) -> int:
        return key if isinstance(key, int) else self._numbers.setdefault(key, len(self._numbers))

    def _form(self, node: Expr, args: list[Form]) -> Form:
        signed = [(arg.sign, arg.key) for arg in args]
        exact = [(0, arg.exact) for arg in args]
        if _is_even(node):
            key = self._number(("even", node.label, args[0].key, *(arg.key for arg in args[1:])))
            return Form(1, key, key)
        strict = () if self._finite else _signed_zeros(node)
        sign, loose = _up_to_sign(node, [(1, arg.exact) if n in strict else signed[n] for n, arg in enumerate(args)])
        tight = "exact", _plain(node, signed if _is_blind(node) else exact)
        return Form(sign, self._number(loose), self._number(tight))


def _plain(node: Expr, args: list[tuple[int, int]], commutes: bool = False) -> Hashable:
    ordered = sorted(args) if commutes or node.label in _COMMUTATIVE else args
    return type(node).__name__, node.label, node.binds, node.dtype, *ordered


def _up_to_sign(node: Expr, args: list[tuple[int, int]]) -> tuple[int, Hashable]:
    """A sign and a key, from those of the children."""
    op, signs, keys = node.label, [sign for sign, _ in args], [key for _, key in args]
    if node.dtype.is_signed and all(arg.dtype.is_signed for arg in node.args):
        if op == "neg":
            return -signs[0], keys[0]
        if op in ("add", "sub") and keys[0] != keys[1]:  # a − b = −(b − a)
            (first, sign), (second, other) = sorted([(keys[0], signs[0]), (keys[1], signs[1] * (-1) ** (op == "sub"))])
            return sign, ("add", first, sign * other, second)
        if op in ("mul", "div"):
            return signs[0] * signs[1], (op, *(sorted(keys) if op == "mul" else keys))
        # The lowest integer is its own negative.
        if op in _ODD and all(part.dtype.is_floating_point or part.index_only for part in (node, *node.args)):
            return signs[0], _plain(node, [(1, keys[0])])
    return 1, _plain(node, args, commutes=op in _EXTREMA)


def _is_even(node: Expr) -> bool:
    match node:
        case _ if node.dtype.is_complex:
            return False
        case Apply("mul", [a, b]):
            return a is b
        case Apply("pow", [_, Const(power)]):
            return power % 2 == 0
    return node.label in _EVEN


def _is_blind(node: Expr) -> bool:
    """Whether the node has the same bits whatever the signs of the zeros among its operands."""
    if any(arg.dtype.is_complex for arg in node.args):
        return False
    is_shifted = node.label in ("add", "sub") and any(isinstance(arg, Const) and arg.value for arg in node.args)
    return is_shifted or node.label in _BLIND_TO_ZEROS or _is_even(node)


def _signed_zeros(node: Expr) -> Sequence[int]:
    if isinstance(node, Apply) and not any(arg.dtype.is_complex for arg in node.args):
        return _SIGNED_ZEROS.get(node.op, ())
    return range(len(node.args)) if isinstance(node, Apply | Call) else ()  # branch cuts, and unknown functions


def exchanged(expr: Expr, a: Var, b: Var) -> Expr:
    return substitute(expr, {a: b, b: a})


def reusing(terms: Sequence[Expr], known: Iterable[Expr], is_worth: Callable[[Expr], bool]) -> tuple[Expr, ...]:
    """Terms of sums, with each part that equals or negates a known node written as that node."""
    forms, candidates = Forms(), [node for node in known if is_worth(node)]
    alike = {forms[node].key: node for node in reversed(candidates)}
    equal = {forms[node].exact: node for node in reversed(candidates)}
    delicate: set[Expr] = set()  # where the sign of a zero matters
    for node in reversed(list(postorder(terms))):
        if not _is_blind(node):
            delicate.update(node.args if node in delicate else (node.args[place] for place in _signed_zeros(node)))

    def visit(node: Expr) -> Expr | None:
        twin = equal.get(forms[node].exact)
        if twin is None and node not in delicate and (twin := alike.get(forms[node].key)) is not None:
            return twin if forms.ratio(node, twin) > 0 else -twin
        return twin

    return rewrite(terms, before=visit)

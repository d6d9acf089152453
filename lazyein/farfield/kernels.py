"""Several matrices over the same points, as the kernels that their terms share."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch

from lazyein.backends.nest import Refusal
from lazyein.farfield.functions import COLUMN, ROW, SIDES, features_in, is_pairwise, transposed
from lazyein.farfield.terms import Term, separated
from lazyein.formula.expr import FALSE, Apply, Const, Expr, Read, apply
from lazyein.formula.symmetry import Forms
from lazyein.formula.walk import postorder, rewrite

# In four dimensions a box needs a thousand nodes and has hundreds of neighbours, so few products would gain.
MAX_DIMENSIONS = 4
# Kernels of more operations take too long to bound.
MAX_NODES = 1500

_DTYPES = (torch.float32, torch.float64, torch.bool)


class Kernels:
    """Raises a Refusal if the functions are no formulas of points.

    Attributes:
        terms: Each function's. No two of their kernels are equal or opposite.
        kernels: Those, once each.
        labels: The kernels' tests of whether a row's integer equals a column's, such as i == j.
        coordinates: For the rows and the columns, the other features that the kernels read. They are paired in order.
        far: The kernels where no labels are equal, which is what grids interpolate.
        extras: The features that only `labels` read, or only the pairs whose labels are equal.
        mirrors: If both sides are the same points, which function is each one's transpose.
    """

    mirrors: Sequence[int] = ()

    def __init__(self, functions: Sequence[Expr]) -> None:
        self.functions = rewrite(functions, _with_plain_labels)
        forms, alike = Forms(finite=True), dict[int, Expr]()

        def shared(term: Term) -> Term:
            kernel = alike.setdefault(forms[term.kernel].key, term.kernel)
            return Term(term.left if forms.ratio(kernel, term.kernel) > 0 else -term.left, kernel, term.right)

        self.terms = [list(map(shared, terms)) for terms in separated(self.functions)]
        self.kernels = tuple(alike.values())
        self.labels = tuple(node for node in postorder(self.kernels) if _is_label(node))
        self.far = rewrite(self.kernels, before=lambda node: FALSE if node in self.labels else None)
        rows, columns = (features_in(self.far, side) for side in SIDES)
        self.is_square = set(map(transposed, rows)) == set(columns)
        self.coordinates = rows, [Read(node.source, [COLUMN]) for node in rows] if self.is_square else columns
        self.extras = [node for node in features_in(self.kernels) if node.free and node not in (*rows, *columns)]
        self._require_points()

    def _require_points(self) -> None:
        nodes = list(postorder(self.far, lambda node: isinstance(node, Apply)))
        for node in nodes:
            if node.dtype not in _DTYPES or (isinstance(node, Read) and node.free and node.dtype == torch.bool):
                raise Refusal(f"its pairs depend on {node.dtype} values, which cannot be interpolated")
        if sum(1 for _ in postorder(self.kernels)) > MAX_NODES:
            raise Refusal(f"its formula has more than {MAX_NODES} operations")
        dimensions = list(map(len, self.coordinates))
        if not min(dimensions):
            raise Refusal("it is a sum of a few products, which needs no approximation")
        if max(dimensions) > MAX_DIMENSIONS:
            raise Refusal(f"its points have {max(dimensions)} dimensions, and more than {MAX_DIMENSIONS} do not pay")


@lru_cache(maxsize=128)
def kernels_of(functions: tuple[Expr, ...]) -> Kernels:
    """Between the same points, the transposes join in, so that one set of blocks serves both ways."""
    kernels = Kernels(functions)
    if not kernels.is_square:
        return kernels
    forms, closed = Forms(finite=True), list(kernels.functions)
    for function in rewrite(list(map(transposed, closed)), _with_plain_labels):
        if not any(forms.ratio(function, other) == 1 for other in closed):
            closed.append(function)
    kernels = Kernels(closed)
    mirrored = rewrite(list(map(transposed, closed)), _with_plain_labels)
    kernels.mirrors = [next(n for n, other in enumerate(closed) if forms.ratio(x, other) == 1) for x in mirrored]
    return kernels


def _is_label(node: Expr) -> bool:
    is_test = node.label == "eq" and is_pairwise(node) and not node.args[0].dtype.is_floating_point
    return is_test and all(isinstance(arg, Read) for arg in node.args)


def _with_plain_labels(node: Expr) -> Expr:
    """Each test of labels as the row's == the column's."""
    match node:
        case Apply("eq" | "ne" as op, [Apply("sub", [a, b]), Const(0)] | [a, b]) if is_pairwise(node):
            a, b = (a, b) if ROW in a.free else (b, a)
            if isinstance(a, Read) and isinstance(b, Read) and not a.dtype.is_floating_point:
                return apply("eq", a, b) if op == "eq" else ~apply("eq", a, b)
    return node

"""Formulas as text."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lazyein.formula.expr import (
    Apply,
    Call,
    Const,
    Expr,
    Listing,
    Pick,
    Read,
    Reduce,
    Scatter,
    Source,
    SymbolicNumber,
    TopK,
    Var,
    free_in,
)
from lazyein.formula.walk import postorder

# Longer parts are cut, which also keeps a formula with much sharing from printing at exponential length.
MAX_LENGTH = 160

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floor_divide": "//", "remainder": "%", "pow": "**",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "bitwise_and": "&", "bitwise_or": "|",
}  # fmt: skip
_LETTERS = "ijklmnpqrs"


def describe(expr: Expr, name_of: Callable[[Source], str] = lambda source: f"x{source.slot}") -> str:
    """The formula on one line. Variables are lettered in order, an array's axes first."""
    nodes = list(postorder([expr]))
    variables = free_in([*expr.binds, *expr.free, *(var for node in reversed(nodes) for var in node.binds)])
    text: dict[Expr, str] = {var: _LETTERS[n] if n < len(_LETTERS) else f"i{n}" for n, var in enumerate(variables)}
    for node in nodes:
        if not isinstance(node, Var):
            line = _line(node, text, name_of)
            text[node] = line if len(line) <= MAX_LENGTH or node is expr else line[: MAX_LENGTH - 1] + "…"
    return text[expr]


def _line(node: Expr, text: dict[Expr, str], name_of: Callable[[Source], str]) -> str:
    def listed(parts: Sequence[Expr]) -> str:
        return ", ".join(text[part] for part in parts)

    match node:
        case Const(value):
            return f"{value:.6g}" if isinstance(value, float) else str(value)
        case SymbolicNumber():
            return str(node.value)
        case Read(source, indices):
            return f"{name_of(source)}[{listed(indices)}]" if indices else name_of(source)
        case Apply("cast", [a]):
            return f"{str(node.dtype).removeprefix('torch.')}({text[a]})"
        case Apply("checked" | "guard", [index, _]):
            return text[index]
        case Apply(op, args) if op in _INFIX:
            parts = (f"({text[arg]})" if isinstance(arg, Apply) and arg.op in _INFIX else text[arg] for arg in args)
            return f" {_INFIX[op]} ".join(parts)
        case Apply(op, args):
            return f"{op}({listed(args)})"
        case Reduce(kind, body):
            return f"{kind}({listed(node.binds)}: {text[body]})"
        case TopK():
            return f"topk({listed(node.binds)}: {text[node.body]})[{text[node.rank]}]"
        case Call():
            return f"{node.function.name}({listed(node.args)})"
        case Pick():
            return f"{text[node.whole]}[{listed(node.indices)}]" if node.indices else text[node.whole]
        case Listing():
            return f"list({listed(node.binds)} where {text[node.body]})"
        case Scatter():
            return f"[{listed(node.targets)}] += {text[node.body]}"
    return f"[{listed(node.binds)}] -> {text[node.args[0]]}" if node.binds else text[node.args[0]]

"""Random programs of tensor operations and index expressions, as source text that runs on lazy and on dense tensors."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch

import lazyein as le
from tests.support.checks import grid

SIZES = [4, 5, 1, 2, 3, 7]
LARGEST_RANK = 4
LARGEST_NUMEL = 600


def numbers(seed, *shape):
    return 2 * torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) - 1


def wave(table, *indices):
    return torch.sin(sum((axis + 1.5) * table[index, axis] for axis, index in enumerate(indices)))


def lazy_wave(seed, *shape):
    table = numbers(seed, max(shape), len(shape))
    functions = {
        1: lambda i: wave(table, i),
        2: lambda i, j: wave(table, i, j),
        3: lambda b, i, j: wave(table, b, i, j),
    }
    return le.ein(functions[len(shape)], shape=shape)


LAZY = SimpleNamespace(
    stored=lambda seed, *shape: le.lazify(numbers(seed, *shape)),
    formula=lazy_wave,
    diagonal=lambda seed, size: le.diag(numbers(seed, size)),
    identity=lambda size: le.eye(size, dtype=torch.float64),
)
DENSE = SimpleNamespace(
    stored=numbers,
    formula=lambda seed, *shape: wave(numbers(seed, max(shape), len(shape)), *grid(*shape)),
    diagonal=lambda seed, size: torch.diag(numbers(seed, size)),
    identity=lambda size: torch.eye(size, dtype=torch.float64),
)


@dataclass
class Program:
    source: str

    def run(self, constructors):
        return eval(self.source, {"torch": torch, "numbers": numbers, **vars(constructors)})


def shape_of(source):
    return tuple(Program(source).run(DENSE).shape)


def arguments(values):
    return ", ".join(map(str, values))


def sample(choose, values, count):
    remaining = list(values)
    return [remaining.pop(choose(range(len(remaining)))) for _ in range(count)]


def leaf(choose, shape):
    seed = choose(range(100))
    choices = [f"stored({arguments([seed, *shape])})"]
    if 1 <= len(shape) <= 3 and 0 not in shape:
        choices += [f"formula({arguments([seed, *shape])})"] * 2
    if len(shape) >= 2:
        *batch, rows, columns = shape
        left, right = arguments([seed, *batch, rows, 2]), arguments([seed + 1, 2, columns])
        choices.append(f"(stored({left}) @ stored({right}))")
    if len(shape) == 2 and shape[0] == shape[1] > 0:
        choices += [f"diagonal({seed}, {shape[0]})", f"identity({shape[0]})"]
    return choose(choices)


def axis_key(choose, size, length):
    """A key for one axis. Lists, tensors and masks all select `length` entries, so that they broadcast together."""
    kinds = ["all", "slice", "slice"] + ["int", "list", "tensor", "column", "scalar"] * (size > 0)
    kind = choose(kinds + ["mask"] * (size >= length))
    if kind == "all":
        return ":"
    if kind == "slice":
        ends = range(-size - 1, size + 2)
        return choose(["{0}:", ":{1}", ":", "{0}:{1}"]).format(choose(ends), choose(ends)) + choose(["", ":2", ":3"])
    if kind == "mask":
        selected = sample(choose, range(size), length)
        return f"torch.tensor({[position in selected for position in range(size)]})"
    positions = [choose([*range(size), *range(-size, 0)]) for _ in range(length)]
    return {
        "int": f"{positions[0]}",
        "scalar": f"torch.tensor({positions[0]})",
        "list": f"{positions}",
        "tensor": f"torch.tensor({positions}{choose(['', ', dtype=torch.int32'])})",
        "column": f"torch.tensor({positions})[:, None]",
    }[kind]


def indexed(choose, source):
    """`source` under an index expression that its shape allows."""
    shape = shape_of(source)
    length = choose([1, 2, 3])
    keys = [axis_key(choose, size, length) for size in shape]
    start = choose(range(len(keys) + 1))
    match choose(["whole", "whole", "short", "ellipsis", "wide mask"]):
        case "short":
            keys = keys[: start + 1]
        case "ellipsis":
            keys[start : choose(range(start, len(keys) + 1))] = ["..."]
        case "wide mask" if start + 2 <= len(keys):
            keys = [":"] * start + [f"numbers(0, {arguments(shape[start : start + 2])}) > 0"]
    if choose([False, False, False, True]):
        keys.insert(choose(range(len(keys) + 1)), "None")
    return f"{source}[{arguments(keys) or '...'}]"


def operation(choose, source):
    """`source` under one more operation that its shape allows."""
    shape = shape_of(source)
    rank = len(shape)

    def axis():
        return choose(range(-rank, rank))

    kinds = ["pointwise", "binary", "index"] + ["axes", "reshape", "reduce"] * (rank >= 1)
    match choose(kinds + ["matmul", "matmul", "matrix"] * (rank >= 2)):
        case "index":
            return indexed(choose, source)
        case "pointwise":
            templates = ["(-{})", "(0.5 * {})", "({} + 1)", "(1 - {})", "({} / 3)", "{}.tanh()", "torch.cos({})"]
            return choose(templates).format(source)
        case "binary":
            other_shape = [choose([size, size, 1]) for size in shape[choose([0, 0, 1]) :]]
            other = choose([leaf(choose, other_shape), f"numbers({arguments([7, *other_shape])})"])
            templates = ["({} + {})", "({} * {})", "({1} - {0})", "torch.where({1} > 0.123, {0}, 0.5)"]
            return choose(templates).format(source, other)
        case "matmul":
            *batch, rows, columns = shape
            batch = choose([[], batch, [1] * len(batch)])
            if choose(["right", "left"]) == "right":
                return f"({source} @ {leaf(choose, [*batch, columns, choose([columns, choose(SIZES)])])})"
            return f"({leaf(choose, [*batch, choose([rows, choose(SIZES)]), rows])} @ {source})"
        case "matrix":
            return source + choose([".mT", ".tril({})", ".triu({})", ".diagonal({}, -2, -1)"]).format(
                choose([0, 1, -2])
            )
        case "axes":
            methods = [
                f".permute({arguments(sample(choose, range(rank), rank))})",
                f".transpose({axis()}, {axis()})",
                f".unsqueeze({axis()})",
                f".squeeze({axis()})",
                f".expand(2, {arguments(3 if size == 1 else -1 for size in shape)})",
            ]
            return source + choose(methods)
        case "reshape":
            return source + choose([f".reshape({arguments(sample(choose, shape, rank))})", f".flatten({axis()})"])
        case "reduce":
            name = choose(["sum", "mean", "amax", "amin", "logsumexp", "softmax"]) if 0 not in shape else "sum"
            return f"{source}.{name}({axis()}{'' if name == 'softmax' else choose(['', ', keepdim=True'])})"


def random_indexed_leaf(choose):
    shape = [choose(SIZES) for _ in range(choose([1, 2, 3, 3, 4]))]
    return Program(indexed(choose, leaf(choose, shape)))


def random_program(choose):
    """A leaf under a few operations, and then an index expression."""
    rows, columns = choose(SIZES), choose(SIZES)
    source = leaf(choose, choose([(rows,), (rows, columns), (rows, rows), (2, rows, columns)]))
    for _ in range(choose([1, 2, 3, 4])):
        larger = operation(choose, source)
        shape = shape_of(larger)
        if len(shape) <= LARGEST_RANK and math.prod(shape) <= LARGEST_NUMEL:
            source = larger
    return Program(indexed(choose, source))

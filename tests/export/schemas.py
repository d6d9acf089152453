"""Checks a graph against its operators' schemas as a strict runtime would. It shares no code with lazyein."""

import torch
from torch.fx import GraphModule, Node

BOOLS = (bool, torch.SymBool)
INTS = (int, torch.SymInt)
REALS = (*INTS, float, torch.SymFloat)
CLASSES = {
    "TensorType": torch.Tensor,
    "BoolType": BOOLS,
    "SymBoolType": BOOLS,
    "IntType": INTS,
    "SymIntType": INTS,
    "FloatType": REALS,
    "NumberType": (*BOOLS, *REALS, complex),
    "StringType": str,
    "DeviceObjType": torch.device,
    "ScalarTypeType": torch.dtype,
    "LayoutType": torch.layout,
    "MemoryFormatType": torch.memory_format,
    "GeneratorType": torch.Generator,
}


def example(argument):
    return argument.meta["val"] if isinstance(argument, Node) else argument


def fits(argument, expected, takes_literals):
    kind, value = expected.kind(), example(argument)
    if kind == "OptionalType":
        return value is None or fits(argument, expected.getElementType(), takes_literals)
    if kind == "ListType":
        element = expected.getElementType()
        return isinstance(value, list | tuple) and all(fits(item, element, takes_literals) for item in value)
    if kind == "TensorType" and isinstance(argument, int | float | complex):
        return takes_literals
    return isinstance(value, CLASSES[kind])


def mismatches(node):
    schema = node.target._schema
    # torch.export writes `x + 1` as add.Tensor(x, 1), and runtimes store the literal as a constant.
    takes_literals = torch._C._should_allow_numbers_as_tensors(schema.name.split("::")[1])
    positional = [parameter.name for parameter in schema.arguments if not parameter.kwarg_only]
    given = dict(zip(positional, node.args, strict=False))
    if len(node.args) > len(positional):
        yield "too many positional arguments"
    yield from (f"{name} is given twice" for name in node.kwargs if name in given)
    given |= node.kwargs
    for parameter in schema.arguments:
        if parameter.name in given:
            argument = given.pop(parameter.name)
            if not fits(argument, parameter.real_type, takes_literals):
                found = torch.fx.node.map_aggregate(argument, lambda item: type(example(item)).__name__)
                yield f"{parameter.name} wants {parameter.real_type}, not {found}"
        elif not parameter.has_default_value():
            yield f"{parameter.name} is missing"
    yield from (f"{name} is not a parameter" for name in given)


def assert_matches_schemas(graph_module):
    """Every operator's arguments, in nested graphs too, have the types that its schema declares."""
    problems = [
        f"{node.name} = {node.target}: {problem}"
        for module in graph_module.modules()
        if isinstance(module, GraphModule)
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        for problem in mismatches(node)
    ]
    assert not problems, "\n".join(problems)

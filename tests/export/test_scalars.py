"""SymToTensorPass makes graphs match their schemas, and changes no value and no dtype."""

import io
import itertools

import pytest
import torch
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.infra.pass_base import PassResult

from lazyein.export import SymToTensorPass
from tests.export.schemas import assert_matches_schemas

aten = torch.ops.aten

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16]
DTYPES += [torch.float32, torch.float64, torch.complex64]
NUMBERS = [True, 3, -7, 2049, 70_001, 2**24 + 1, 2_500_000_000, 2**53 + 1, 0.1, -1 / 3, 70_000.7, 2.0**24 + 1, 1e300]
CALLS = {
    "add": lambda x, n: (aten.add.Tensor, (x, n), {}),
    "add with alpha": lambda x, n: (aten.add.Tensor, (x,), {"other": n, "alpha": 3}),
    "subtract from": lambda x, n: (aten.sub.Tensor, (n, x), {}),
    "multiply": lambda x, n: (aten.mul.Tensor, (x, n), {}),
    "multiply on the left": lambda x, n: (aten.mul.Tensor, (n, x), {}),
    "multiply in place": lambda x, n: (aten.mul_.Tensor, (x, n), {}),
    "divide": lambda x, n: (aten.div.Tensor, (x, n), {}),
    "divide by": lambda x, n: (aten.true_divide.Tensor, (n, x), {}),
    "divide and round": lambda x, n: (aten.div.Tensor_mode, (x, n), {"rounding_mode": "trunc"}),
    "floor divide": lambda x, n: (aten.floor_divide.default, (x, n), {}),
    "copy": lambda x, n: (aten.copy_.default, (x, n), {}),
    "two numbers": lambda x, n: (aten.mul.Tensor, (n, n), {}),
    "number and literal": lambda x, n: (aten.add.Tensor, (n, 0.1), {}),
}


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def built(call, *examples):
    """The graph of one call, whose inputs are typed by `examples`."""
    graph = Graph()
    inputs = [graph.placeholder(f"input{number}") for number in range(len(examples))]
    for node, example in zip(inputs, examples, strict=True):
        node.meta["val"] = example
    graph.output(graph.call_function(*call(*inputs)))
    return GraphModule({}, graph)


def exported(function, *args):
    module = type("Function", (torch.nn.Module,), {"forward": lambda self, *args: function(*args)})()
    sizes = tuple({0: torch.export.Dim.DYNAMIC} if arg.ndim else None for arg in args)
    return torch.export.export(module, args, dynamic_shapes=(sizes,))


def converted(module):
    with pytest.raises(AssertionError, match=r"wants .*Tensor"):
        assert_matches_schemas(module)
    result = SymToTensorPass()(module)
    assert isinstance(result, PassResult)
    assert result.modified
    assert_matches_schemas(result.graph_module)
    result.graph_module.graph.lint()
    return result.graph_module


def scalar_tensors(module):
    return module.graph.find_nodes(op="call_function", target=aten.scalar_tensor.default)


def mixture(x, counts, half):
    n = x.shape[0]
    return x / n, x * (n / 7), counts * (n > 3), counts * (n / 3), counts.sum(dtype=torch.int32) + n, half * (1 / n)


def mixture_inputs(n):
    return torch.randn(n), torch.arange(n, dtype=torch.int32), torch.tensor(1234.0).half()


@pytest.mark.parametrize("shape", [(), (9,)], ids=["0-d", "vector"])
@pytest.mark.parametrize("name", CALLS)
def test_every_bit_is_as_the_dispatcher_gives_it(name, shape):
    compared = 0
    for dtype, kind in itertools.product(DTYPES, (bool, int, float)):
        x = (torch.rand(shape, dtype=torch.float64) * 100 + 1).to(dtype)
        module = SymToTensorPass()(built(CALLS[name], x, kind(1))).graph_module
        assert_matches_schemas(module)
        for number in (number for number in NUMBERS if type(number) is kind):
            op, args, kwargs = CALLS[name](x.clone(), number)
            try:
                expected = op(*args, **kwargs)
            except RuntimeError:  # such as subtracting bools
                continue
            same(module(x.clone(), number), expected)
            compared += 1
    assert compared > 50


@pytest.mark.parametrize("trace", ["export", "make_fx"])
def test_traced_graph_holds_at_other_sizes(trace):
    inputs = mixture_inputs(5)
    if trace == "export":
        module = converted(exported(mixture, *inputs).graph_module)
    else:
        module = converted(make_fx(mixture, tracing_mode="symbolic")(*inputs))
    for n in (2, 5, 70_001):
        inputs = mixture_inputs(n)
        same(tuple(module(*inputs)), mixture(*inputs))


def test_product_of_sizes_passes_32_bits():
    program = exported(lambda x: x[:1] + x.shape[0] * x.shape[0], torch.zeros(5, dtype=torch.int64))
    (result,) = converted(program.graph_module)(torch.zeros(50_000, dtype=torch.int64))
    assert result.item() == 2_500_000_000


def test_tenth_is_exact_in_float64():
    program = exported(lambda x: x * (1 / x.shape[0]), torch.ones(5, dtype=torch.float64))
    (result,) = converted(program.graph_module)(torch.ones(10, dtype=torch.float64))
    assert result.tolist() == [0.1] * 10


def test_float_work_takes_an_int_past_63_bits():
    x = torch.randn(3)
    same(converted(built(CALLS["divide"], x, 1))(x, 2**63 + 5), x / (2**63 + 5))


def test_number_read_from_a_tensor_is_converted():
    def function(x):
        return x * x[0].item(), x + (x > 0).sum().item()

    x = torch.randn(8, dtype=torch.float64)
    same(converted(exported(function, x[:5].clone()).graph_module)(x), function(x))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.float64])
@pytest.mark.parametrize("number", [2, 2.1])
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x, n: (aten.lt.Tensor, (x, n), {}), lambda x, n: x < n),
        (lambda x, n: (aten.clamp.Tensor, (x, None, n), {}), lambda x, n: x.clamp(max=n)),
        (lambda x, n: (aten.clamp.Tensor, (x,), {"min": n}), lambda x, n: x.clamp(min=n)),
    ],
    ids=["comparison", "optional", "keyword"],
)
def test_other_operators_treat_it_as_a_python_number(call, expected, number, dtype):
    for x in (torch.arange(5).to(dtype), torch.tensor(3).to(dtype)):
        same(converted(built(call, x, number))(x, number), expected(x, number))


def test_numbers_in_lists_are_converted():
    x, matrix = torch.tensor(1.5), torch.randn(4, 5)
    stack = built(lambda x, n, r: (aten.stack.default, ([x, n, r],), {}), x, 1, 1.0)
    same(converted(stack)(x, 2, 0.1), torch.tensor([1.5, 2, 0.1]))
    index = built(lambda x, n: (aten.index.Tensor, (x, [None, n]), {}), matrix, 1)
    same(converted(index)(matrix, 3), matrix[:, 3])


def test_list_may_come_whole_from_one_node():
    x, indices = torch.arange(4), [torch.tensor([1, 3])]
    module = built(lambda x, indices, n: (aten.index_put.default, (x, indices, n), {}), x, indices, 1)
    same(converted(module)(x, indices, 7), torch.tensor([0, 7, 2, 7]))


def test_out_argument_takes_no_part_in_promotion():
    x, out = torch.arange(5), torch.empty(5, dtype=torch.float64)
    module = built(lambda x, n, out: (aten.mul.out, (x, n), {"out": out}), x, 1.0, out)
    same(converted(module)(x, 0.1, out), (x * 0.1).double())


def test_branches_are_converted():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x / x.shape[0], lambda x: x * (x.shape[0] / 3), (x,))

    module = converted(exported(function, torch.ones(5)).graph_module)
    x = torch.rand(7)
    same(module(x)[0], x / 7)
    same(module(-x)[0], -x * (7 / 3))


def test_one_tensor_serves_every_use_of_a_number():
    program = exported(lambda x: (x / x.shape[0] + x.shape[0]) * x.shape[0], torch.ones(5))
    (node,) = scalar_tensors(converted(program.graph_module))
    assert len(node.users) == 3


def test_tensor_that_is_written_to_is_not_shared():
    module = built(lambda x, n: (aten.add.Tensor, (x, n), {}), torch.tensor(1), 1)
    x, n, add, _ = module.graph.nodes
    with module.graph.inserting_before(add):
        module.graph.call_function(aten.add_.Tensor, (n, x))
    assert converted(module)(torch.tensor(1), 5) == 6


def test_arguments_that_take_numbers_are_left_alone():
    def function(x):
        n = x.shape[0]
        return torch.add(x, x, alpha=n).clamp(max=n).view(n, 1) ** n + 1, x < n

    module = exported(function, torch.ones(5)).graph_module
    code = module.code
    assert not SymToTensorPass()(module).modified
    assert module.code == code
    assert_matches_schemas(module)


def test_second_run_changes_nothing():
    module = converted(exported(mixture, *mixture_inputs(5)).graph_module)
    code = module.code
    assert not SymToTensorPass()(module).modified
    assert module.code == code


def test_metadata_describes_what_each_node_computes():
    inputs = mixture_inputs(5)
    module = exported(mixture, *inputs).graph_module
    fake_mode = next(iter(module.graph.nodes)).meta["val"].fake_mode
    guards = list(fake_mode.shape_env.guards)
    interpreter = torch.fx.Interpreter(converted(module), garbage_collect_values=False)
    interpreter.run(*inputs)
    assert fake_mode.shape_env.guards == guards
    for node, value in interpreter.env.items():
        if isinstance(value, torch.Tensor) and node.op == "call_function":
            example = node.meta["val"]
            assert (example.dtype, example.ndim, example.device) == (value.dtype, value.ndim, value.device)
            assert example.fake_mode is fake_mode
            assert node.meta["tensor_meta"].dtype == value.dtype
            assert node.meta["nn_module_stack"]


def test_program_stays_valid_and_can_be_saved():
    program = exported(mixture, *mixture_inputs(5))
    converted(program.graph_module)
    program.validate()
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    inputs = mixture_inputs(11)
    same(torch.export.load(file).module()(*inputs), mixture(*inputs))


def test_graph_without_metadata_is_refused():
    module = torch.fx.symbolic_trace(lambda x: aten.div.Tensor(x, aten.sym_size.int(x, 0)))
    with pytest.raises(ValueError, match=r"node x, which has no meta\['val'\]"):
        SymToTensorPass()(module)


def test_program_in_place_of_its_module_is_refused():
    with pytest.raises(TypeError, match=r"\.graph_module"):
        SymToTensorPass()(exported(torch.exp, torch.ones(5)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: (aten.add.Tensor, (x,), {}), "other is missing"),
        (lambda x: (aten.add.Tensor, (x, x, 2), {}), "too many"),
        (lambda x: (aten.add.Tensor, (x, x), {"other": x}), "given twice"),
        (lambda x: (aten.add.Tensor, (x, x), {"beta": 2}), "beta is not a parameter"),
        (lambda x: (aten.add.Scalar, (x, x), {}), "other wants number"),
        (lambda x: (aten.maximum.default, (x, 1), {}), "other wants Tensor"),
        (lambda x: (aten.view.default, (x, [1.5]), {}), "size wants"),
    ],
)
def test_checker_finds_mismatches(call, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches_schemas(built(call, torch.ones(3)))

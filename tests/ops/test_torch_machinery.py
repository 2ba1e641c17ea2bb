"""The ops under opcheck, torch.compile, torch.export and torch's other extension points."""

import inspect

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

import torch_metaltile as mt
from torch_metaltile import machine
from torch_metaltile.manifest.calls import build, differentiable, invoke, spared
from torch_metaltile.manifest.verify import check_gradients, check_outputs

from ..helpers import DISTINCT, ENTRIES, assert_same_bits, each, kernels_of, python, typical


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each(ENTRIES)
def test_opcheck(entry, device):
    op = getattr(torch.ops.metaltile, entry.name)
    arguments = build(typical(entry), device)
    call = inspect.signature(entry.wrapper).bind(**arguments)
    if "out" in op.overloads():
        out = torch.empty_like(op(*call.args, **call.kwargs))
        torch.library.opcheck(op.out, call.args, call.kwargs | {"out": out})
    for _, tensor in differentiable(entry, arguments):
        tensor.requires_grad_()
    # opcheck's test of autograd does not know MPS; the accuracy tests cover gradients there.
    tests = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    tests += [] if device == "mps" else ["test_autograd_registration"]
    results = torch.library.opcheck(op.default, call.args, call.kwargs, test_utils=tests)
    assert set(results.values()) == {"SUCCESS"}


@each(DISTINCT)
def test_one_dynamic_graph_serves_other_sizes(entry, device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(entry.wrapper, backend=backend, fullgraph=True, dynamic=True)
    case, grown = typical(entry), entry.independent or next(iter(entry.dims))
    for size in (10, 11):
        sized = case.changed(**{grown: size})
        arguments = build(sized, device)
        graphs.clear()
        check_outputs(sized, arguments, invoke(compiled, spared(entry, arguments)))
    assert graphs == []
    check_gradients(case, build(case, device), compiled)


@each(DISTINCT)
def test_export(entry, device):
    case = typical(entry)
    arguments = build(case, device)
    tensors = {name: arguments[name] for name in entry.inputs}

    class Module(torch.nn.Module):
        def forward(self, tensors):
            return invoke(entry.wrapper, arguments | tensors)

    program = torch.export.export(Module(), (tensors,))
    assert f"metaltile.{entry.name}" in str(program.graph)
    check_outputs(case, arguments, program.module()(spared(entry, tensors)))


def test_an_export_loads_after_our_import(tmp_path):
    class Module(torch.nn.Module):
        def forward(self, x):
            return mt.neg(x)

    torch.export.save(torch.export.export(Module(), (torch.ones(2),)), tmp_path / "program.pt2")
    script = """
import sys, torch
try:
    torch.export.load(sys.argv[1])
except Exception:
    import torch_metaltile
    print(torch.export.load(sys.argv[1]).module()(torch.ones(2)).tolist())
"""
    assert python("-c", script, tmp_path / "program.pt2").stdout.strip() == "[-1.0, -1.0]"


def test_inductor_trains_through_the_ops(device):
    if machine.is_simulated(device):
        pytest.skip("Inductor's Metal output needs Apple's compiler")

    def block(x, residual, weight, gate):
        residual, normed = mt.add_rms_norm(x.t(), residual, weight)
        mixed = mt.sigmoid_scalar_fma(gate, mt.silu_mul(normed, residual), residual)
        return mt.cast_f32_bf16(mt.tanh(mixed))

    shapes = [(24, 5), (5, 24), (24,), (5, 1)]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    results = []
    for function in (block, torch.compile(block, fullgraph=True)):
        y = function(*inputs)
        results.append([y, *torch.autograd.grad(y, inputs, torch.ones_like(y))])
    torch.testing.assert_close(*results)


def test_out_while_compiling(device):
    x, out = torch.randn(3, 9, device=device), torch.zeros(3, 18, device=device)
    compiled = torch.compile(lambda x, out: mt.exp(x, out=out), backend="aot_eager", fullgraph=True)
    compiled(x, out[:, ::2])
    assert_same_bits(out[:, ::2], mt.exp(x))
    with pytest.raises(RuntimeError, match="exp: out must have"):
        torch.compile(lambda x, out: mt.exp(x, out=out), backend="eager")(x[0], out[:, :9])


def test_each_unary_op_compiles_without_using_up_the_others_limit():
    x = torch.rand(4)
    for entry in ENTRIES:
        if entry.family == "unary":
            compiled = torch.compile(entry.wrapper, backend="eager", fullgraph=True)
            assert_same_bits(compiled(x), entry.wrapper(x))


def test_subclasses_and_modes_see_the_op():
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Subclass(torch.Tensor):
        pass

    x = torch.ones(2, 4)
    with Mode():
        mt.rms_norm(x)
    assert seen == [torch.ops.metaltile.rms_norm.default]
    assert type(mt.rms_norm(x.as_subclass(Subclass))) is Subclass


def test_python_arguments_convert_as_for_any_op():
    x = torch.ones(2, 4)
    assert_same_bits(mt.rms_norm(x, None, 0, weight_offset=1), 2 * x)
    with pytest.raises(RuntimeError, match="Expected a value of type 'Tensor'"):
        mt.rms_norm([1.0, 2.0])


def test_forward_mode_raises():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="exp: forward-mode"):
        mt.exp(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_inference_mode(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    with torch.inference_mode():
        x = torch.ones(2, 4, device=device)
        assert_same_bits(mt.neg(mt.rms_norm(x, weight, 0.0), out=x), -torch.ones(2, 4))


def test_changing_a_saved_tensor_is_noticed(device):
    x = torch.ones(4, device=device, requires_grad=True) * 1
    y = mt.exp(x)
    with torch.no_grad():
        mt.neg(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_lazy_views_and_copies():
    x = torch.arange(4.0)
    assert_same_bits(mt.exp(torch._neg_view(x)), mt.exp(-x))
    mt.neg(x, out=x._lazy_clone())
    assert x.tolist() == [0, 1, 2, 3]


def test_recordings_nest_and_end(device):
    x = torch.ones(4, 3, device=device, requires_grad=True)
    with mt.record_launches() as outer:
        y = mt.exp(x)
        assert kernels_of(lambda: y.backward(x)) == ["map_backward_Exp_float_float"]
        assert len(outer) == 2
    assert kernels_of(lambda: mt.exp(x.t())) == ["aten::copy_", "map_Exp_float_float"]
    assert [launch.device for launch in outer] == [str(x.device)] * 2

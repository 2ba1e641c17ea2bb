"""The rules that every op keeps, apart from accuracy."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_metaltile as mt
from benchmarks.memory import peak_bytes
from torch_metaltile.launches import all_launches
from torch_metaltile.manifest.calls import bound, build, differentiable, invoke, mapped, spared
from torch_metaltile.manifest.validate import bad_calls
from torch_metaltile.manifest.verify import check_outputs, verify

from ..helpers import DISTINCT, ENTRIES, assert_same_bits, each, kernels_of, typical

WITH_OUT = [e for e in DISTINCT if "out" in inspect.signature(e.wrapper).parameters]
WITH_GRADIENT = [e for e in DISTINCT if any(spec.gradient for spec in e.inputs.values())]
ONE_LAUNCH = [e for e in DISTINCT if e.one_launch]


def leaves_needing_gradients(entry, arguments):
    return [tensor.requires_grad_() for _, tensor in differentiable(entry, arguments)]


def as_half_of_a_chunk(tensor):
    has_rows = tensor.is_floating_point() and tensor.dim() > 0
    return torch.cat([tensor, tensor], -1).chunk(2, -1)[1] if has_rows else tensor


@each(ONE_LAUNCH)
@pytest.mark.parametrize("layout", [torch.clone, as_half_of_a_chunk])
def test_one_launch_and_no_other_work(entry, layout, device):
    arguments = mapped(build(typical(entry), device), layout)
    with all_launches() as launches:
        invoke(entry.wrapper, arguments)
    assert len(launches) == 1 and not launches[0].startswith("aten::")


@each(ONE_LAUNCH)
def test_forward_allocates_only_its_outputs(entry, device):
    if device == "mps":
        pytest.skip("torch keeps no peak of memory on MPS")
    call = bound(entry, entry.wrapper, build(typical(entry), device))
    assert peak_bytes(call, device) == sum(y.nbytes for y in tree_leaves(call()))


@each(DISTINCT)
def test_bad_input_raises_before_any_launch(entry, device):
    for field, arguments in bad_calls(typical(entry), device):
        with (
            mt.record_launches() as launches,
            pytest.raises(RuntimeError, match=f"^{entry.name}: "),
        ):
            invoke(entry.wrapper, arguments)
        assert launches == [], field


@each(DISTINCT)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_none_for_a_required_tensor_is_refused_by_name(entry, mode):
    arguments = build(typical(entry), "cpu")
    for name, spec in entry.inputs.items():
        if not (spec.optional or spec.nullable) and isinstance(arguments[name], torch.Tensor):
            with mode(), pytest.raises(RuntimeError, match=f"^{entry.name}: {name} .* is None"):
                invoke(entry.wrapper, arguments | {name: None})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: mt.sigmoid_mul(x, None, out=x.clone()),
        lambda x: torch.ops.metaltile.add_rms_norm(x, None, x[0]),
        lambda x: mt.add_rms_norm(x.requires_grad_(), None, x[0]),
        lambda x: torch.compile(mt.add_rms_norm, backend="aot_eager")(x, None, x[0]),
    ],
    ids=["out", "torch.ops", "gradient", "compiled"],
)
def test_none_is_refused_on_every_path(call, mode):
    with mode(), pytest.raises(RuntimeError, match=r"(mul|norm): b must be a tensor, but is None"):
        call(torch.ones(2, 8))


@each(ENTRIES)
def test_float64_is_refused_by_name(entry):
    arguments = build(typical(entry), "cpu")
    name = next(n for n in entry.inputs if tree_leaves(arguments[n])[0].is_floating_point())
    with pytest.raises(
        RuntimeError, match=rf"^{entry.name}: {name}\S* must be float32.* is float64"
    ):
        invoke(entry.wrapper, arguments | {name: mapped(arguments[name], torch.Tensor.double)})


@each([e for e in DISTINCT if len(e.inputs) > 1])
def test_devices_must_agree(entry, device):
    other = "meta" if device == "cpu" else "cpu"
    for name in entry.inputs:
        arguments = build(typical(entry), device)
        arguments[name] = mapped(arguments[name], lambda tensor: tensor.to(other))
        with pytest.raises(RuntimeError, match=f"^{entry.name}: .* must be on the device of"):
            invoke(entry.wrapper, arguments)


@each(DISTINCT)
def test_the_same_call_gives_the_same_bits_and_overwrites_nothing(entry, device):
    arguments = build(typical(entry), device)
    leaves = leaves_needing_gradients(entry, arguments)
    grads = [
        torch.randn(y.shape).to(y) for y in invoke(entry.wrapper, arguments) if y.requires_grad
    ]
    read = [arguments[name] for name in entry.inputs if name not in entry.written]
    given = tree_leaves(read) + grads
    before = [tensor.detach().clone() for tensor in given]

    def results():
        written = {name: arguments[name].clone() for name in entry.written}
        outputs = invoke(entry.wrapper, arguments | written)
        gradients = torch.autograd.grad(outputs[: len(grads)], leaves, grads) if leaves else ()
        return [*outputs, *written.values(), *gradients]

    for got, expected in zip(results() + given, results() + before, strict=True):
        assert_same_bits(got, expected)


@each([e for e in DISTINCT if e not in WITH_GRADIENT])
def test_an_op_without_a_gradient_says_so(entry):
    arguments = build(typical(entry), "cpu")
    for name in entry.inputs:
        if arguments[name].is_floating_point():
            wanting = arguments | {name: arguments[name].clone().requires_grad_()}
            with pytest.raises(RuntimeError, match=f"^{entry.name}: this op has no gradient"):
                invoke(entry.wrapper, wanting)
            with torch.no_grad():
                invoke(entry.wrapper, wanting)


@each([e for e in DISTINCT if e.written])
def test_autograd_notices_a_written_input_and_an_expanded_one_is_refused(entry, device):
    arguments = build(typical(entry), device)
    for name in entry.written:
        tensor, version = arguments[name], arguments[name]._version
        invoke(entry.wrapper, arguments)
        assert tensor._version > version
        with pytest.raises(RuntimeError, match=f"^{entry.name}: .*{name} must not share memory"):
            invoke(entry.wrapper, arguments | {name: tensor[:1].expand_as(tensor)})


@each([e for e in DISTINCT if e.written])
def test_the_checker_sees_an_input_that_was_not_written(entry):
    case = typical(entry)
    before, after = build(case, "cpu"), build(case, "cpu")
    outputs = invoke(entry.wrapper, after)
    for name in entry.written:
        with pytest.raises(AssertionError, match=f"^{name} is wrong"):
            check_outputs(case, before, outputs, after=after | {name: before[name]})


@each(WITH_GRADIENT)
def test_a_gradient_is_the_same_when_other_inputs_are_frozen(entry, device):
    def gradients(wanted):
        arguments = build(typical(entry), device)
        tensors = [tensor for _, tensor in differentiable(entry, arguments)]
        leaves = [tensor.requires_grad_() for tensor in tensors[wanted]]
        outputs = [y for y in invoke(entry.wrapper, arguments) if y.requires_grad]
        return torch.autograd.grad(outputs, leaves, [torch.ones_like(y) for y in outputs])

    for i, expected in enumerate(gradients(slice(None))):
        assert_same_bits(gradients(slice(i, i + 1))[0], expected)


@each([e for e in WITH_GRADIENT if e.helpers])
def test_a_second_derivative_raises(entry, device):
    arguments = build(typical(entry), device)
    leaves = leaves_needing_gradients(entry, arguments)
    loss = sum(y.float().square().sum() for y in invoke(entry.wrapper, arguments))
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    with pytest.raises(RuntimeError, match=r"not implemented|no gradient"):
        sum(g.float().sum() for g in first).backward()


@each(DISTINCT)
def test_autocast_narrows_only_the_ops_with_a_matrix_product(entry, device):
    case = typical(entry)
    case = case.changed(
        **{n: "float32" for n, kinds in entry.dtype_variables.items() if "float32" in kinds}
    )
    arguments = build(case, device)
    with torch.autocast(device, torch.bfloat16):
        got = invoke(entry.wrapper, spared(entry, arguments))
    cast = {name: mapped(arguments[name], torch.Tensor.bfloat16) for name in entry.autocast}
    for y, expected in zip(got, invoke(entry.wrapper, arguments | cast), strict=True):
        assert_same_bits(y, expected)


@each(WITH_OUT)
@pytest.mark.parametrize("layout", ["offset", "rows", "columns", "transposed"])
def test_out_is_written_and_nothing_around_it(entry, layout, device):
    arguments = build(typical(entry), device)
    [expected] = invoke(entry.wrapper, arguments)
    rows, width = expected.shape
    view = {
        "offset": lambda b: b[1 : 1 + rows * width].view(rows, width),
        "rows": lambda b: b.view(rows, -1)[:, 3 : 3 + width],
        "columns": lambda b: b.view(rows, -1)[:, ::2],
        "transposed": lambda b: b[: rows * width].view(width, rows).t(),
    }[layout]
    buffer = torch.full((2 * rows * width,), 7.0, dtype=expected.dtype, device=device)
    wanted = buffer.cpu().clone()
    view(wanted).copy_(expected)
    out = view(buffer)
    assert invoke(entry.wrapper, arguments | {"out": out})[0] is out
    assert_same_bits(buffer, wanted)


def negated_view(tensor):
    """The same values, of which the memory holds the negatives."""
    return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor


@each(DISTINCT)
def test_lazily_negated_inputs_and_gradients(entry, device):
    case = typical(entry)
    verify(case, mapped(build(case, device), negated_view), negated_view)


@each(WITH_OUT)
def test_out_and_its_inputs_may_be_lazily_negated(entry, device):
    arguments = build(typical(entry), device)
    [expected] = invoke(entry.wrapper, arguments)
    for inputs in (arguments, mapped(arguments, negated_view)):
        for out in (torch.zeros_like(expected), negated_view(torch.zeros_like(expected))):
            assert invoke(entry.wrapper, inputs | {"out": out})[0] is out
            assert_same_bits(out.resolve_neg(), expected)


def test_out_may_be_the_imaginary_part_of_a_conjugate():
    x, z = torch.randn(5), torch.ones(5, dtype=torch.complex64)
    mt.sigmoid(x, out=z.conj().imag)
    torch.testing.assert_close(z, torch.complex(torch.ones(5), -x.sigmoid()))
    with pytest.raises(RuntimeError, match="sigmoid: out must be float32"):
        mt.sigmoid(x, out=z.conj())


@each(DISTINCT)
def test_zeros_that_have_no_memory_are_read_as_zeros(entry):
    arguments = build(typical(entry), "cpu")
    name = next(iter(arguments))
    lazy = mapped(arguments[name], lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype))
    stored = mapped(arguments[name], torch.zeros_like)
    got, expected = (
        invoke(entry.wrapper, spared(entry, arguments) | {name: x}) for x in (lazy, stored)
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    "odd",
    [
        lambda x: torch._efficientzerotensor(x.shape),
        torch.Tensor.to_sparse,
        torch.inference_mode()(torch.clone),
    ],
    ids=["without memory", "sparse", "of inference mode"],
)
def test_an_out_that_cannot_be_written_is_refused(odd):
    x = torch.ones(2, 3)
    with pytest.raises(RuntimeError, match=r"immutable|runs on dense|[Ii]nference"):
        mt.exp(x, out=odd(x))


@each(WITH_OUT)
def test_out_may_be_an_input(entry, device):
    case = typical(entry)
    case = case.changed(
        **dict.fromkeys(entry.dtype_variables, entry.outputs["y"].dtype(case.values))
    )
    arguments, original = build(case, device), build(case, device)
    out = tree_leaves(arguments[list(entry.inputs)[-1]])[-1]
    version = out._version
    check_outputs(case, original, invoke(entry.wrapper, arguments | {"out": out}))
    assert out._version > version


@each(WITH_OUT)
def test_bad_out_is_refused(entry, device):
    arguments = build(typical(entry), device)
    [y] = invoke(entry.wrapper, arguments)
    wrong = {
        "must have shape": y[1:],
        "must be .*, but is": y.to(torch.float16 if y.dtype == torch.float32 else torch.float32),
        "must not share memory": y[:1].expand_as(y),
        "has no gradient": y.clone().requires_grad_(),
    }
    for message, out in wrong.items():
        with pytest.raises(RuntimeError, match=f"^{entry.name}: .*out.* {message}"):
            invoke(entry.wrapper, arguments | {"out": out})
    leaves_needing_gradients(entry, arguments)
    with pytest.raises(RuntimeError, match="has no gradient"):
        invoke(entry.wrapper, arguments | {"out": y})
    with torch.no_grad():
        assert len(kernels_of(lambda: invoke(entry.wrapper, arguments | {"out": y}))) == 1

"""The ops under `FlopCounterMode`, `torch.vmap` and `torch.func.grad`."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torch_metaltile as mt
from torch_metaltile.manifest.calls import build, differentiable, invoke, mapped

from ..helpers import DISTINCT, assert_same_bits, each, typical

WITH_PRODUCTS = [
    e
    for e in DISTINCT
    if e.name == "xsa"
    or any(w in e.name for w in ("linear", "attention", "gate_up", "moe_down", "delta", "conv"))
]
BATCHED = [
    e for e in DISTINCT if e.family in ("unary", "cast", "gate", "fma", "norm", "layer_norm")
]
WITH_GRADIENT = [e for e in DISTINCT if any(spec.gradient for spec in e.inputs.values())]


def flops_of(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@each(WITH_PRODUCTS)
def test_products_count_as_the_manifest_says(entry):
    case = typical(entry)
    if entry.family == "conv":  # which would also convolve the state's tokens
        case = case.changed(state=False, cu_seqlens=False)
    arguments = build(case, "cpu")
    forward = entry.flops(case.values | {"is_causal": False})
    assert flops_of(lambda: invoke(entry.wrapper, arguments)) == forward
    if leaves := [t.requires_grad_() for _, t in differentiable(entry, arguments)]:
        outputs = []
        assert flops_of(lambda: outputs.extend(invoke(entry.wrapper, arguments))) == forward
        total = sum(y.sum() for y in outputs)
        # A packed weight has no gradient, and a loss computes its logits again.
        passes = 1 if entry.family == "packed" else 2.5 if entry.family == "attention" else 2
        passes += "target" in arguments
        assert flops_of(lambda: torch.autograd.grad(total, leaves)) == passes * forward


def launches_of(call):
    with mt.record_launches() as launches:
        results = call()
    return results, sum(not launch.kernel.startswith("aten::") for launch in launches)


@each(BATCHED)
def test_vmap_takes_a_batch_of_any_input_in_one_launch(entry, device):
    case = typical(entry)
    first, second = build(case, device), build(case, device, seed=1)
    for name in case.inputs:
        pair = torch.utils._pytree.tree_map(lambda *x: torch.stack(x, 1), first[name], second[name])

        def call(given, name=name):
            return invoke(entry.wrapper, first | {name: given})

        got, count = launches_of(lambda call=call, pair=pair: torch.vmap(call, 1)(pair))
        assert count == (2 if name in ("weight", "bias") else 1)
        for y, *expected in zip(got, call(first[name]), call(second[name]), strict=True):
            assert_same_bits(y, torch.stack(expected))


@pytest.mark.parametrize("value", [(), (4,), (3, 4)])
@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_vmap_promotes_samples_of_no_dimension_as_torch_does(value, dims, dtype):
    shapes = [
        shape if d is None else (2, *shape) for shape, d in zip([(), value], dims, strict=True)
    ]
    scalar, x = torch.randn(shapes[0]), torch.randn(shapes[1]).to(dtype)

    def call(scalar, x):
        return mt.scalar_fma(scalar, x, x)

    samples = [
        [t if d is None else t[i] for t, d in zip((scalar, x), dims, strict=True)] for i in (0, 1)
    ]
    assert_same_bits(torch.vmap(call, dims)(scalar, x), torch.stack([call(*s) for s in samples]))


def test_nested_vmap_has_a_gradient_and_compiles():
    x, scale = torch.randn(2, 3, 5, 8, requires_grad=True), torch.randn(3, 8, requires_grad=True)

    def nested(ops):
        inner = torch.vmap(lambda x, s: ops.silu_mul(ops.layer_norm(x, scale=s), s))
        return torch.vmap(inner, (0, None))

    compiled = torch.compile(nested(mt), backend="aot_eager", fullgraph=True)
    expected, *others = (
        torch.autograd.grad(f(x, scale).square().sum(), (x, scale))
        for f in (nested(mt.reference), nested(mt), compiled)
    )
    for got in others:
        assert_close(got, expected, rtol=1e-4, atol=1e-4)


@each(WITH_GRADIENT)
def test_func_grad_is_right_or_names_an_op_on_every_device(entry, device):
    case = typical(entry)
    arguments = build(case.changed(route="auto") if entry.name == "attention" else case, device)
    name, _ = next(differentiable(entry, arguments))

    def total(given):
        outputs = invoke(entry.wrapper, arguments | {name: given})
        return sum(y.float().square().sum() for y in outputs if y.is_floating_point())

    if entry.name in ("attention", "linear", "moe_route"):
        leaf = mapped(arguments[name], lambda t: t.clone().requires_grad_())
        [expected] = torch.autograd.grad(total(leaf), leaf)
        atol = 0.03 * expected.abs().max().item()
        assert_close(
            torch.func.grad(total)(arguments[name]).cpu(), expected.cpu(), rtol=0, atol=atol
        )
    else:
        with pytest.raises(NotImplementedError, match=rf"^{entry.name}: torch.func cannot"):
            torch.func.grad(total)(arguments[name])

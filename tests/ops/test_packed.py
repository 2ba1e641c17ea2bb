"""Packed weights: what the manifest's generic tests do not reach."""

import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_metaltile as mt
from benchmarks.memory import peak_bytes
from torch_metaltile.launches import all_launches
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.sampling import draw
from torch_metaltile.ops.packed_format import pack_codes, unpack_reference

from ..helpers import FLOATS, assert_same_bits, kernels_of

INTEGERS = ["affine", "symmetric"]
# The kernels' formats: the bits, the kinds and the group sizes of each.
FORMATS = {
    **{f"Int{bits}": (bits, INTEGERS, [16, 32, 64, 128]) for bits in (1, 2, 3, 5, 6, 8)},
    "Int4": (4, INTEGERS, [32, 64, 128]),
    "Int4By16": (4, INTEGERS, [16]),
    "Fp4": (4, ["mxfp4", "nvfp4"], [16, 32, 64, 128]),
    "Iq4": (4, ["iq4"], [16, 32, 64, 128]),
}


def case_of_variant(variant):
    """A call that this variant serves, with what it is told at run time drawn at random."""
    rng = random.Random(variant.name)
    name, (bits, kinds, groups) = variant.kernel.name, FORMATS[variant.arguments[0]]
    fixed = {"bits": bits, "kind": rng.choice(kinds), "G": rng.choice(groups), "O": 9}
    fixed["H"] = fixed["G"] * rng.choice([2, 6] if fixed["G"] < 64 else [1, 3])
    if "tiled" in name:
        dtype = {"half": "float16", "bfloat": "bfloat16"}[variant.arguments[2]]
        fixed |= {"N": 7 if variant.arguments[1] == "1" else 19, "T": dtype, "W": dtype}
    elif "linear" in name:
        # No device takes float32 on tiles.
        fixed |= {"N": 6, "T": "float32"} if variant.arguments[1] == "4" else {}
        fixed.setdefault("N", int(variant.arguments[1]))
    elif "moe" in name:
        fixed |= {"N": 2, "K": 3, "E": 3}
    entry = "packed_to_dense" if name == "unpack" else name.replace("_tiled", "")
    case = draw(entries()[entry], rng, **fixed)
    # A norm that is a launch of its own would leave the product an aligned input.
    return case.changed(norm_weight=False) if "gated" in name and fixed["N"] > 8 else case


def packed(*shape, bits=4, kind="affine", group=32, dtype=torch.float16, factor=False):
    """Random codes. Small whole scales and offsets make the sums of products exact."""
    *rows, width = shape
    groups = (*rows, width // group)
    scales = torch.randint(1, 4, groups)
    if kind in ("mxfp4", "nvfp4"):
        scales = (scales + 126 if kind == "mxfp4" else scales * 8 + 48).to(torch.uint8)
    else:
        scales = scales.to(dtype)
    return mt.Packed(
        pack_codes(torch.randint(0, 2**bits, shape), bits),
        scales,
        torch.randint(-9, 9, groups).to(dtype) if kind == "affine" else None,
        bits,
        kind,
        2.0 ** torch.randint(-1, 2, shape[:-2]) if factor else None,
    )


def small(*shape, **options):
    """Weights of about 0.05."""
    weight = packed(*shape, **options)
    return weight._replace(factor=0.05 / unpack_reference(weight).std())


def layouts_of(name):
    bits, kinds, groups = FORMATS[name]
    return [{"bits": bits, "kind": kind, "group": group} for kind in kinds for group in groups]


def on(device, *values):
    return [v.to(device) if isinstance(v, torch.Tensor | mt.Packed) else v for v in values]


def dense(*values):
    return [unpack_reference(v) if isinstance(v, mt.Packed) else v for v in values]


def assert_close(got, expected):
    for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        torch.testing.assert_close(a.cpu(), b, rtol=1e-5, atol=1e-5 * b.abs().max().item())


@pytest.mark.parametrize("name", FORMATS)
def test_unpack_equals_the_definition(name, device):
    for i, layout in enumerate(layouts_of(name)):
        weight = packed(2, 3, 34 * layout["group"], **layout, factor=i % 2)
        if weight.scales.is_floating_point():
            scales, offsets = torch.randn(2, *weight.scales.shape).to(FLOATS[i % 3])
            offsets = offsets if layout["kind"] == "affine" else None
            weight = weight._replace(scales=scales, offsets=offsets)
        for dtype in FLOATS:
            got = mt.unpack(weight.to(device), dtype).cpu()
            assert torch.equal(got, unpack_reference(weight, dtype)), (layout, dtype)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_every_byte_as_a_scale(kind, device):
    weight = packed(16, 512, kind=kind)._replace(scales=torch.arange(256).byte().view(16, 16))
    # Apple's GPUs flush the subnormal results of the smallest scales.
    least = torch.finfo(torch.float32).tiny * 4 * (device == "mps")
    got, expected = mt.unpack(weight.to(device)).cpu(), unpack_reference(weight)
    torch.testing.assert_close(got, expected, rtol=0, atol=least, equal_nan=True)


def test_subnormal_float16_scales(device):
    weight = packed(3, 64, bits=8, kind="symmetric")
    weight = weight._replace(scales=weight.scales * 2.0**-24)
    assert torch.equal(mt.unpack(weight.to(device)).cpu(), unpack_reference(weight))


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_meets_its_own_input_and_scale(name, device):
    """The widths end within a CPU's register, and within and after its first 32 groups."""
    calls = [(1, torch.float32), (2, torch.bfloat16), (5, torch.float32), (11, torch.float16)]
    for i, layout in enumerate(layouts_of(name)):
        for j, groups in enumerate([1, 3, 9, 35]):
            tokens, dtype = calls[(i + j) % 4]
            width = max(layout["group"], 32) * groups
            weight = packed(53, width, **layout, dtype=FLOATS[j % 3], factor=j % 2)
            x = torch.randint(-1, 2, (tokens, width)).to(dtype)
            got = mt.linear(*on(device, x, weight, None, torch.zeros(tokens, 53)))
            # One misplaced code changes a result by 0.25 or more.
            error = got.cpu() - x.float() @ unpack_reference(weight).T
            assert error.abs().max() < 0.01, (layout, width)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_inputs_of_any_size(size, device):
    x, weight = torch.randn(1, 128) * size, small(5, 128)
    assert_close(mt.linear(*on(device, x, weight)), mt.linear(*dense(x, weight)))


def test_rows_and_experts_may_be_views(device):
    stack = packed(4, 10, 96, bits=5, factor=True)
    for choose in (
        lambda w: w.expert(2),
        lambda w: w.map_rows(lambda part: part[:, 1::2]),
        lambda w: w.map_rows(lambda part: part[1:3])._replace(factor=w.factor[1:3]),
    ):
        view = choose(stack.to(device))
        assert kernels_of(lambda view=view: mt.unpack(view)) == ["unpack_Int5"]
        assert torch.equal(mt.unpack(view).cpu(), unpack_reference(choose(stack)))


def decode_calls(tokens, other):
    """Each op with a Packed, and arguments in which `other` makes the second matrix."""
    x, norm = torch.randn(tokens, 64), torch.rand(64)
    ids, hidden = torch.randint(-1, 4, (tokens, 2)), torch.randn(tokens, 2, 64)
    mixture = hidden, small(3, 7, 64), ids, torch.rand(tokens, 2), torch.randn(tokens, 7)

    def qkv(x, q, k, v, bias, norm):
        return mt.multi_linear(x, [q, k, v], [bias, bias[:5], bias[:3]], norm)

    return {
        "linear": (mt.linear, x, small(7, 64), torch.randn(7), torch.randn(tokens, 7)),
        "multi": (qkv, x, small(7, 64), other(5, 64), small(3, 64), torch.randn(7), norm),
        "gated": (mt.gated_linear, x, small(7, 64), other(7, 64), norm),
        "gate_up": (mt.moe_gate_up, x, small(3, 10, 64), ids, norm),
        "down": (mt.moe_down, *mixture, x, other(7, 64), torch.randn(tokens, 1)),
        "ungated": (mt.moe_down, *mixture, x, other(7, 64)),
        "embedding": (mt.embedding_gather, small(3, 64), ids),
    }


OTHERS = {
    "alike": small,
    "bits": lambda *shape: small(*shape, bits=6, kind="symmetric", group=16),
    "group": lambda *shape: small(*shape, group=64),
    "scales": lambda *shape: small(*shape, dtype=torch.float32),
    "dense": lambda *shape: torch.randn(shape) / 20,
}


@pytest.mark.parametrize("other", OTHERS)
def test_the_ops_take_any_mix_of_formats_with_only_our_kernels(other, device):
    apart = {} if other == "alike" else {"multi": 2, "gated": 3, "down": 3, "ungated": 2}
    for name, (op, *arguments) in decode_calls(2, OTHERS[other]).items():
        given = on(device, *arguments)
        with all_launches() as launches:
            got = op(*given)
        assert len(launches) == apart.get(name, 1), name
        assert not [launch for launch in launches if launch.startswith("aten::")]
        assert_close(got, op(*dense(*arguments)))


@pytest.mark.parametrize("other", ["alike", "bits"])
@pytest.mark.parametrize("tokens", [3, 40])
def test_gradients_pass_through_and_nothing_unpacked_is_saved(other, tokens, device):
    def gradients(op, arguments, frozen):
        leaves = [a.requires_grad_() for a, f in zip(arguments, frozen, strict=True) if not f]
        loss = sum(y.square().sum() for y in tree_leaves(op(*arguments)))
        return loss, torch.autograd.grad(loss, leaves)

    calls = decode_calls(tokens, OTHERS[other])
    calls["loss"] = (
        mt.linear_cross_entropy,
        *(torch.randn(tokens, 64), small(7, 64), torch.randint(0, 7, (tokens,))),
    )
    del calls["embedding"]
    for op, *arguments in calls.values():
        frozen = [isinstance(a, mt.Packed) or not a.is_floating_point() for a in arguments]
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, saved=saved: saved.append(t) or t, lambda t: t
        ):
            got = gradients(op, on(device, *arguments), frozen)
        assert all(len(t) == tokens for t in saved if t.dim() > 1 and 64 in t.shape)
        assert_close(got, gradients(op, dense(*arguments), frozen))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_tokens_unpack_a_slice_at_a_time(dtype):
    weight = packed(2100, 2176, bits=2, kind="symmetric", group=128)
    x, bias = torch.randint(-1, 2, (33, 2176)).to(dtype), torch.randint(-9, 9, (2100,)).to(dtype)
    grad, exact = torch.randint(-1, 2, (33, 2100)).to(dtype), unpack_reference(weight)

    def both():
        y = mt.linear(x.requires_grad_(), weight, bias)
        return y, *torch.autograd.grad(y, x, grad)

    y, dx = both()
    assert torch.equal(y, (x.float() @ exact.T + bias).to(dtype))
    assert torch.equal(dx, (grad.float() @ exact).to(dtype))
    assert peak_bytes(both, "cpu") < exact.nbytes / 3


def test_the_loss_joins_slices_of_the_vocabulary(device):
    weight, hidden = small(1100, 32), torch.randn(200, 32) * 30
    target = torch.randint(0, 1100, (200,)).index_put_(
        (torch.arange(3),), torch.tensor([-100, 0, 1099])
    )

    def results(hidden, weight, target):
        loss = mt.linear_cross_entropy(hidden.requires_grad_(), weight, target, reduction="none")
        return loss, torch.autograd.grad(loss.sum(), hidden)

    given = on(device, hidden, weight, target)
    assert kernels_of(lambda: mt.linear_cross_entropy(*given)).count("unpack_Int4") > 2
    assert_close(results(*given), results(*dense(hidden, weight, target)))


def test_each_chosen_expert_is_unpacked_once_in_each_pass(device):
    x, ids = torch.randn(50, 32), torch.tensor([[0, 3], [3, 9]] * 25)
    x, experts, ids = on(device, x, small(5, 4, 32), ids)
    launched = kernels_of(lambda: mt.moe_gate_up(x.requires_grad_(), experts, ids).sum().backward())
    assert launched.count("unpack_Int4") == 4


def test_a_packed_can_be_compiled_and_replayed(device):
    weights = on(device, small(32, 64), small(32, 64, bits=8), small(64, 32), small(9, 64))

    def block(ids):
        gate, up, down, table = weights
        x = mt.embedding_gather(table, ids)
        return mt.linear(mt.gated_linear(x, gate, up) + mt.gated_linear(x, up, up), down, None, x)

    first, second = on(device, torch.tensor([1]), torch.tensor([7]))
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    for function in (compiled, mt.capture(block, first)):
        assert_same_bits(function(second), block(second))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"codes": w.codes.long()}, "codes must be int32, but is int64"),
        (lambda w: {"codes": w.codes[0]}, r"codes must be \[outputs, words\]"),
        (lambda w: {"codes": w.codes[:, :6]}, "must hold a multiple of 32 codes"),
        (lambda w: {"codes": w.codes[:, :0]}, "must hold a multiple of 32 codes"),
        (lambda w: {"bits": 0}, "bits must be from 1 to 6, or 8, but is 0"),
        (lambda w: {"scales": w.scales[:2]}, r"scales must have shape \[3, 2\]"),
        (lambda w: {"scales": w.scales[:, :0]}, "one for every 16, 32, 64 or 128 weights"),
        (lambda w: {"offsets": None}, "offsets must be given for 'affine'"),
        (lambda w: {"offsets": w.offsets.float()}, "offsets must be float16, but is float32"),
        (lambda w: {"kind": "symmetric"}, "offsets must be None for 'symmetric'"),
        (lambda w: {"kind": "mxfp4", "offsets": None}, "scales must be uint8 for 'mxfp4'"),
        (lambda w: {"factor": torch.ones(3)}, r"factor must have shape \[\]"),
        (lambda w: packed(3, 96)._asdict(), r"weight must have shape \[3, 64\], but has \[3, 96\]"),
        (lambda w: packed(2, 3, 64)._asdict(), r"must be \[outputs, width\]"),
    ],
)
def test_a_malformed_weight_is_refused(change, message):
    weight = packed(3, 64)
    weight = weight._replace(**change(weight))
    for call in (mt.linear, lambda x, w: mt.gated_linear(x, w, w)):
        with pytest.raises(RuntimeError, match=f"^packed_\\w*linear: .*{message}"):
            call(torch.ones(1, 64), weight)


def test_scales_cannot_be_trained():
    weight, x = packed(3, 64), torch.ones(1, 64)
    weight.scales.requires_grad_()
    for y in (mt.linear(x, weight), mt.gated_linear(x, weight, weight)):
        with pytest.raises(RuntimeError, match="packed weights have no gradient, but scales"):
            y.sum().backward()


@pytest.mark.parametrize("activation", ["silu", "clamped_silu"])
def test_a_gated_product_of_few_tokens_is_rounded_once_with_gradients_too(activation, device):
    gate, up = (small(64, 64).to(device) for _ in range(2))
    x, norm = torch.randn(2, 64).to(device, torch.bfloat16), torch.rand(64).to(device)
    wide = x.float().requires_grad_()
    got, expected = (
        mt.gated_linear(each, gate, up, norm, activation=activation)
        for each in (x.requires_grad_(), wide)
    )
    dy = torch.randn_like(got)
    assert torch.equal(got, expected.bfloat16())
    [dx], [exact] = torch.autograd.grad(got, x, dy), torch.autograd.grad(expected, wide, dy.float())
    torch.testing.assert_close(dx, exact.bfloat16(), rtol=2**-7, atol=1e-6)

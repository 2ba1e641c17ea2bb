"""Attention's masks, exclusive self-attention's own properties, and the routes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torch_metaltile as mt
from benchmarks.memory import peak_bytes
from torch_metaltile import machine
from torch_metaltile.manifest.calls import build
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.verify import verify
from torch_metaltile.ops.attention import auto_takes_kernel
from torch_metaltile.tuning import choices

from ..helpers import FLOATS, assert_same_bits, kernels_of, typical

routes = pytest.mark.parametrize("route", ["fused", "torch", "auto"])


def heads(device, tokens=20, width=32, dtype=torch.float32, count=2):
    return [torch.randn(2, count, tokens, width).to(device, dtype).requires_grad_() for _ in "qkv"]


def with_mask(mask, route, device, **values):
    case = typical(entries()["attention"]).changed(
        route=route, S=9, L=21, **{"T": "float32", "sinks": False} | values
    )
    verify(case, build(case, device) | {"attn_mask": mask.to(device)})


@routes
@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_is_zero_with_finite_gradients(route, additive, device):
    inputs, mask = heads(device), torch.ones(20, 20, dtype=torch.bool)
    mask[3] = False
    y = mt.attention(*inputs, (mask.float().log() if additive else mask).to(device), route=route)
    assert y[:, :, 3].eq(0).all() and y[:, :, 4].ne(0).all()
    assert all(g.isfinite().all() for g in torch.autograd.grad(y.sum(), inputs))


@routes
@pytest.mark.parametrize(
    "shape", [(), (21,), (9, 1), (9, 21), (2, 1, 1, 21), (2, 9, 21), (2, 2, 9, 21)]
)
def test_masks_broadcast(route, shape, device):
    with_mask(torch.rand(shape) < 0.8, route, device)
    with_mask(torch.randn(shape), route, device, is_causal=True)


def with_gradients(y, inputs):
    incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [t.cpu() for t in (y, *torch.autograd.grad(y, inputs, incoming))]


@routes
def test_a_row_of_the_lowest_number_attends_evenly(route, device):
    mask = torch.zeros(9, 21)
    mask[2] = mask[4, 3:] = torch.finfo(torch.float32).min
    with_mask(mask, route, device)


@pytest.mark.parametrize("route", ["torch", "auto"])
def test_a_row_of_large_terms_has_the_same_gradients_on_every_route(route, device):
    inputs, mask = heads(device), torch.zeros(20, 20, device=device)
    mask[3] = -1e9
    got, expected = (
        with_gradients(mt.attention(*inputs, mask, route=name), inputs) for name in (route, "fused")
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("fill", "fused"), [(0.0, False), (-torch.inf, False), (-1e4, True)])
def test_on_a_cpu_only_a_row_of_large_terms_keeps_training_from_torchs_kernel(fill, fused):
    inputs, mask = heads("cpu", 8), torch.zeros(8, 8)
    mask[:, 5:], mask[3] = -1e9, fill
    with mt.record_launches() as launches:
        got = with_gradients(mt.attention(*inputs, mask), inputs)
    assert any(launch.kernel.startswith("attention") for launch in launches) == fused
    expected = with_gradients(mt.attention(*inputs, mask, route="fused"), inputs)
    torch.testing.assert_close(got, expected)


@routes
@pytest.mark.parametrize("name", ["attention", "xsa"])
@pytest.mark.parametrize("scale", [-0.2, 0.0, 1e-50])
def test_a_scale_that_is_not_positive(route, name, scale, device):
    case = typical(entries()[name]).changed(
        route=route, scale=scale, is_causal=True, T="float32", attn_mask=False
    )
    case = case.changed(sinks=False) if name == "attention" else case
    verify(case, build(case, device))


@routes
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize(("queries", "keys"), [(3, 8), (8, 8), (8, 3), (1, 8), (70, 90)])
def test_torchs_causal_biases(route, bias, queries, keys, device):
    inputs, mask = heads(device, queries)[:1] + heads(device, keys)[1:], bias(queries, keys)
    y = F.scaled_dot_product_attention(*(t.cpu() for t in inputs), mask)
    expected = with_gradients(y, inputs)
    for attend in (mt.attention, mt.reference.attention):
        got = with_gradients(attend(*inputs, mask, route=route), inputs)
        torch.testing.assert_close(got, expected)


def test_a_causal_bias_must_fit():
    with pytest.raises(RuntimeError, match="attention: attn_mask is for 3 queries and 8 keys"):
        mt.attention(*heads("cpu"), causal_lower_right(3, 8))
    with pytest.raises(RuntimeError, match="attention: is_causal must be False"):
        mt.attention(*heads("cpu"), causal_lower_right(20, 20), is_causal=True)
    with pytest.raises(RuntimeError, match=r"only torch_metaltile\.attention takes"):
        torch.ops.metaltile.attention(*heads("cpu"), causal_lower_right(20, 20))


def test_an_export_leaves_the_length_open_and_chooses_where_it_runs(device):
    class Module(torch.nn.Module):
        def forward(self, q, mask):
            return mt.attention(q, q, q, mask, is_causal=True)

    def arguments(tokens):
        return heads(device, tokens)[0].detach(), torch.ones(tokens, device=device).bool()

    length = torch.export.Dim("length", min=2, max=100_000)
    shapes = ({2: length}, {0: length})
    program = torch.export.export(Module(), arguments(70), dynamic_shapes=shapes).module()
    assert kernels_of(lambda: program(*arguments(9)))[0].startswith("aten::")
    assert kernels_of(lambda: program(*arguments(80)))[0].startswith("attention_")


@pytest.mark.parametrize("width", [1, 20, *range(32, 257, 8)])
def test_every_head_size(width, device):
    case = typical(entries()["attention"]).changed(D=width, B=1, T="float16", attn_mask=False)
    verify(case, build(case, device))


def test_many_tiles_of_keys_with_growing_scores(device):
    case = typical(entries()["attention"]).changed(
        B=1, S=150, L=300, attn_mask=False, is_causal=True
    )
    arguments = build(case, device)
    arguments["k"] *= torch.linspace(0.1, 8, 300)[:, None].to(arguments["k"])
    verify(case, arguments)


@routes
def test_xsa_is_orthogonal_to_the_tokens_own_value(route, device):
    q, k, v = (t.detach() for t in heads(device))
    assert (mt.xsa(q, k, v, route=route) * v).sum(-1).abs().max() < 1e-5


@routes
@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_a_zero_value_leaves_attentions_output(route, eps, device):
    q, k, v = (t.detach() for t in heads(device))
    v[:, :, 5] = 0
    assert_same_bits(
        mt.xsa(q, k, v, eps, route=route)[:, :, 5], mt.attention(q, k, v, route=route)[:, :, 5]
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_single_token_gives_zero(dtype, device):
    q, k, v = (t.detach() for t in heads(device, tokens=1, dtype=dtype))
    assert mt.xsa(q, k, v, route="fused").eq(0).all()
    assert mt.xsa_project(v, v).eq(0).all()


def test_the_untuned_routes(device):
    inputs = heads(device)
    with torch.no_grad():
        assert kernels_of(lambda: mt.attention(*inputs)) == ["aten::scaled_dot_product_attention"]
    [kernel] = kernels_of(lambda: mt.attention(*inputs))
    ours = device == "mps" and not choices.MPS_HAS_EFFICIENT_ATTENTION
    assert kernel.startswith("attention_" if ours else "aten::")
    assert kernels_of(lambda: torch.ops.metaltile.attention(*inputs)) == [kernel]
    assert auto_takes_kernel(*inputs, None, False) == ours


def test_torchs_efficient_attention_is_taken_while_its_scores_are_few(device, monkeypatch):
    monkeypatch.setattr(choices, "MPS_HAS_EFFICIENT_ATTENTION", True)
    assert not auto_takes_kernel(*heads(device), None, True)
    long = heads(device, 4096, 8)
    assert auto_takes_kernel(*long, None, True) == (device == "mps")
    with torch.no_grad():
        assert not auto_takes_kernel(*long, None, True)


def test_the_choice_of_route_compiles_into_one_graph(device):
    def attend(q, k, v, mask, causal):
        return mt.attention(q, k, v, mask, is_causal=causal), auto_takes_kernel(
            q, k, v, mask, causal
        )

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = [t.detach() for t in heads(device, 70)]
    mask = torch.ones(2, 1, 1, 70, dtype=torch.bool, device=device)
    for causal in (False, True):
        y, ours = compiled(*inputs, mask, causal)
        assert ours == causal
        assert_same_bits(y, attend(*inputs, mask, causal)[0])


def test_what_only_torchs_route_can_do(device):
    q, k, v = heads(device, width=264)
    with pytest.raises(RuntimeError, match="attention: on the fused route the head size"):
        mt.attention(q, k, v, route="fused")
    torch.testing.assert_close(mt.attention(q, k, v), mt.reference.attention(q, k, v))
    mask = torch.zeros(20, 20, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient for attn_mask"):
        mt.attention(*heads(device), mask, route="fused")
    assert torch.autograd.grad(mt.attention(*heads(device), mask).sum(), mask)[0].ne(0).any()


def test_torchs_route_takes_a_misaligned_gradient(device):
    inputs = [torch.randn(2, 4, 70, 64).bfloat16().to(device).requires_grad_() for _ in "qkv"]
    y = mt.attention(*inputs, route="torch")
    grad = torch.randn(y.numel() + 1).to(y)[1:].view(y.shape)
    got = torch.autograd.grad(y, inputs, grad, retain_graph=True)
    torch.testing.assert_close(got, torch.autograd.grad(y, inputs, grad.clone()))


def test_a_learnt_mask_over_one_key(device):
    q, k, v = heads(device)
    mask = torch.zeros(20, 1, device=device, requires_grad=True)
    y = mt.attention(q, k[:, :, :1], v[:, :, :1], mask)
    assert torch.autograd.grad(y.sum(), mask)[0].abs().max() < 1e-4


def test_memory_is_linear_in_the_tokens():
    def peak(tokens):
        inputs = heads("cpu", tokens)
        return peak_bytes(lambda: mt.attention(*inputs, route="fused").sum().backward(), "cpu")

    assert peak(1024) <= 8 * peak(128)


PADDING = torch.arange(2000) < 1990


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (PADDING[None, None, None], {"is_causal": True}),
        (PADDING[None, None, None], {"is_causal": True, "width": 12}),
        (PADDING.expand(1, 1, 2000, 2000), {}),
        (PADDING[:, None], {}),
        (PADDING.half().expand(2000, 2000), {}),
        (PADDING.float().expand(2000, 2000), {"is_causal": True, "autocast": True}),
        (causal_lower_right(1999, 2000), {"queries": 1999}),
    ],
    ids=["causal", "odd width", "expanded", "by query", "float16", "autocast", "lower right"],
)
def test_a_small_mask_stays_small(mask, options, training):
    q, k, v = (torch.randn(1, 1, 2000, options.get("width", 16)) for _ in "qkv")
    q = q[:, :, : options.get("queries")].requires_grad_(training)

    def call():
        with torch.autocast("cpu", enabled="autocast" in options):
            y = mt.attention(q, k, v, mask, is_causal="is_causal" in options)
        if training:
            y.sum().backward()

    # Torch's own kernel has about a megabyte of scratch for each thread, whatever the length.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert peak_bytes(call, "cpu") < 2000 * 2000
    finally:
        torch.set_num_threads(threads)


def test_long_work_on_mps_is_sliced_and_committed(device):
    if not machine.is_simulated(device):
        pytest.skip("counts the commits of the virtual mps device; `make verify` runs it there")
    # Causal, with few queries: the host plans for all the keys, but the kernel visits only a few.
    q, k = torch.randn(1, 130, 2, 32), torch.randn(1, 1, 2, 32)
    keys = k.to(device)[:, :, :1].expand(1, 1, 1 << 22, 32)
    before = torch.ops.virtual_mps.commits()
    with mt.record_launches() as launches:
        y = mt.attention(q.to(device), keys, keys, is_causal=True, route="fused")
    assert [launch.groups for launch in launches] == [64, 64, 2]
    assert torch.ops.virtual_mps.commits() - before == 3
    torch.testing.assert_close(y.cpu(), k[:, :, :1].expand_as(q))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("window", "keys"), [(1, 150), (2, 150), (64, 150), (65, 150), (17, 40)])
def test_windows_across_tiles(window, keys, causal, device):
    case = typical(entries()["attention"]).changed(
        B=1, S=150, L=keys, D=8, T="float32", window=window, is_causal=causal
    )
    case = case.changed(attn_mask=False, sinks=window == 2)
    verify(case, build(case, device))


def test_tiles_outside_the_window_are_never_read(device):
    """A NaN there would reach the products, even with a weight of zero."""
    q, k, v = (torch.randn(1, 1, 640, 8) for _ in "qkv")
    q[:, :, -16:] = k[:, :, :16] = v[:, :, :16] = torch.nan
    inputs = [t.to(device).requires_grad_() for t in (q, k, v)]
    y = mt.attention(*inputs, is_causal=True, window=20, route="fused")
    assert all(t[:, :, 256:384].isfinite().all() for t in with_gradients(y, inputs))


@routes
def test_a_window_under_a_lower_right_bias_ends_at_the_querys_last_key(route, device):
    q, k, v = heads(device)
    got = mt.attention(q[:, :, -3:], k, v, causal_lower_right(3, 20), window=6, route=route)
    expected = mt.reference.attention(q, k, v, is_causal=True, window=6)[:, :, -3:]
    torch.testing.assert_close(got, expected)


@routes
def test_a_sink_of_minus_infinity_is_none_and_one_alone_gives_zero(route, device):
    inputs, mask = heads(device), torch.ones(20, 20, dtype=torch.bool, device=device)
    mask[3] = False
    sinks = torch.tensor([-torch.inf, 1.0], device=device, requires_grad=True)
    y = mt.attention(*inputs, mask, sinks=sinks, route=route)
    torch.testing.assert_close(y[:, 0], mt.attention(*inputs, mask)[:, 0])
    assert y[:, :, 3].eq(0).all()
    assert all(t.isfinite().all() for t in with_gradients(y, [*inputs, sinks]))


def test_auto_takes_the_kernel_where_torch_would_need_every_score(device):
    q, k, v = (t.detach() for t in heads(device, 70))
    sinks = torch.zeros(2, device=device)
    for options in ({"window": 69}, {"softcap": 5.0}, {"sinks": sinks}, {"window": 70}):
        ours = options.get("window") != 70
        assert auto_takes_kernel(q, k, v, None, True, **options) == ours
        for attend in (mt.attention, torch.ops.metaltile.attention):
            [kernel] = kernels_of(partial(attend, q, k, v, is_causal=True, **options))
            assert kernel.startswith("attention_") == ours

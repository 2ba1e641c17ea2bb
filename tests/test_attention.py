"""Attention's masks, exclusive self-attention's own properties, and the routes."""

import pytest
import torch

import torch_metaltile as mt
from benchmarks.memory import peak_bytes
from torch_metaltile import machine
from torch_metaltile.manifest.calls import build
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.verify import verify

from .helpers import FLOATS, assert_same_bits, kernels_of, typical

routes = pytest.mark.parametrize("route", ["fused", "torch", "auto"])


def heads(device, tokens=20, width=32, dtype=torch.float32, count=2):
    return [torch.randn(2, count, tokens, width).to(device, dtype).requires_grad_() for _ in "qkv"]


def with_mask(mask, route, device, **values):
    case = typical(entries()["attention"]).changed(
        route=route, S=9, L=21, **{"T": "float32"} | values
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


def test_a_row_of_the_lowest_number_attends_evenly(device):
    mask = torch.zeros(9, 21)
    mask[2] = mask[4, 3:] = torch.finfo(torch.float32).min
    with_mask(mask, "fused", device)


@pytest.mark.parametrize("width", range(32, 257, 8))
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
    assert kernel.startswith("attention_" if device == "mps" else "aten::")


def test_what_only_torchs_route_can_do(device):
    q, k, v = heads(device, width=20)
    with pytest.raises(RuntimeError, match="attention: on the fused route the head size"):
        mt.attention(q, k, v, route="fused")
    torch.testing.assert_close(mt.attention(q, k, v), mt.reference.attention(q, k, v))
    mask = torch.zeros(20, 20, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient for attn_mask"):
        mt.attention(*heads(device), mask, route="fused")
    assert torch.autograd.grad(mt.attention(*heads(device), mask).sum(), mask)[0].ne(0).any()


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

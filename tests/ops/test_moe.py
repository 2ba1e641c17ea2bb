"""The mixture-of-experts ops when they need gradients."""

import pytest
import torch

import torch_metaltile as mt
from benchmarks.memory import peak_bytes


def with_and_without_gradients(op, *arguments, **options):
    """The result, which must be the same both ways, and the gradients."""
    plain = op(*arguments, **options)
    leaves = [t.requires_grad_() for t in arguments if t.is_floating_point()]
    y = op(*arguments, **options)
    torch.testing.assert_close(y, plain, equal_nan=True)
    y = y[0] if isinstance(y, tuple) else y
    return y, torch.autograd.grad(y.sum(), leaves)


@pytest.mark.parametrize("op", [mt.moe_gate_up, mt.moe_down])
def test_no_expert_is_copied_for_each_token(op):
    experts, ids = torch.randn(16, 512, 512, requires_grad=True), torch.randint(16, (80, 4))
    x = torch.randn((80, 512) if op is mt.moe_gate_up else (80, 4, 512), requires_grad=True)
    weights = [] if op is mt.moe_gate_up else [torch.rand(80, 4)]
    peak = peak_bytes(lambda: op(x, experts, ids, *weights).sum().backward(), "cpu")
    assert peak < 1.5 * experts.nbytes  # their gradient, and little else


@pytest.mark.parametrize("outside", [-1, 3])
def test_an_id_outside_the_experts_reads_no_expert_and_no_weight(outside, device):
    experts, ids = torch.randn(3, 4, 8), torch.tensor([[1, outside], [outside, 2]])
    experts[0] = torch.inf
    weights = torch.rand(2, 2).masked_fill(ids == outside, torch.nan)
    for op, arguments in [
        (mt.moe_gate_up, [torch.randn(2, 8), experts, ids]),
        (mt.moe_down, [torch.randn(2, 2, 8), experts, ids, weights]),
    ]:
        y, grads = with_and_without_gradients(op, *(t.to(device, copy=True) for t in arguments))
        assert all(t.isfinite().all() for t in (y, *grads))
        assert grads[1][0].eq(0).all() and grads[1][1:].ne(0).all()


@pytest.mark.parametrize("renormalize", [False, True])
def test_a_nan_logit_makes_its_own_row_nan(renormalize, device):
    logits = torch.randn(3, 6)
    logits[1, 4] = torch.nan
    weights, _ = with_and_without_gradients(
        mt.moe_route, logits.to(device), k=2, renormalize=renormalize
    )
    assert weights.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]


@pytest.mark.parametrize("experts", [40, 512, 700])
def test_routing_orders_ties_in_registers_and_beyond_them(experts, device):
    logits = torch.randn(3, experts).round()
    logits[0, [0, -1]] = 9
    logits[1, 2:-2] = -torch.inf
    got = mt.moe_route(logits.to(device), 35, renormalize=False)
    expected = mt.reference.moe_route(logits, 35, renormalize=False)
    torch.testing.assert_close([t.cpu() for t in got], list(expected))


@pytest.mark.parametrize("k", [0, 2, 7, 8, 11])
def test_each_expert_and_the_shared_one_count_once(k, device):
    """On MPS a threadgroup's SIMD groups share out the experts. Whole numbers sum exactly."""
    hidden, down, weights, shared_hidden, shared_down = (
        torch.randint(-2, 3, shape).float()
        for shape in ((2, k, 136), (5, 6, 136), (2, k), (2, 40), (6, 40))
    )
    ids = torch.randint(5, (2, k))
    expected = torch.einsum("tkf,tkhf,tk->th", hidden, down[ids], weights)
    got = mt.moe_down(
        *(t.to(device) for t in (hidden, down, ids, weights)),
        shared_hidden=shared_hidden.to(device),
        shared_down=shared_down.to(device),
    )
    assert got.cpu().equal(expected + shared_hidden @ shared_down.T)

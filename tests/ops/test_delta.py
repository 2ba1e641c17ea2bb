"""The gated delta rule and the causal convolution, beyond what their manifest entries give."""

import pytest
import torch
import torch.nn.functional as F

import torch_metaltile as mt
from torch_metaltile.manifest.calls import build
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.verify import verify
from torch_metaltile.ops.delta import gated_delta_rule_eager, gated_delta_rule_reference

from ..helpers import assert_same_bits, kernels_of, typical
from ..models import assert_close


def inputs(tokens, device="cpu", batch=1, heads=2, keys=8, values=8):
    """q, k, v, g and beta."""
    q, k = torch.randn(2, batch, tokens, 1, keys)
    g, beta = torch.rand(2, batch, tokens, heads)
    made = q, k, torch.randn(batch, tokens, heads, values), -g, beta
    return [x.to(device).requires_grad_() for x in made]


def gradients(function, given):
    o, state = function(*given)
    weights = torch.randn(o.shape, generator=torch.Generator().manual_seed(1)).to(o.device)
    return torch.autograd.grad((o * weights).sum() + state.sum(), given)


def wide(given):
    return [x.detach().cpu().double().requires_grad_() for x in given]


def test_the_reference_is_transformers_rule_and_so_is_the_chunked_form():
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    q, k, v, g, beta = given = inputs(70, heads=1)
    options = {"initial_state": None, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected = torch_recurrent_gated_delta_rule(q, k, v, g, beta, **options)
    torch.testing.assert_close(gated_delta_rule_reference(*given), expected)
    torch.testing.assert_close(gated_delta_rule_eager(*given), expected)


def test_a_continued_prompt_is_as_one_call(device):
    given, x, weight = inputs(130, device), torch.randn(2, 5, 130).to(device), torch.randn(5, 4)
    state, window, pieces = None, None, []
    for piece in slice(63), slice(63, 65), slice(65, None):
        o, state = mt.gated_delta_rule(*(t[:, piece] for t in given), state)
        y, window = mt.causal_conv1d(x[..., piece], weight.to(device), state=window)
        pieces.append((o, y))
    whole = *mt.gated_delta_rule(*given), *mt.causal_conv1d(x, weight.to(device))
    joined = (
        torch.cat([o for o, _ in pieces], 1),
        state,
        torch.cat([y for _, y in pieces], 2),
        window,
    )
    for got, expected in zip(joined, whole, strict=True):
        assert_same_bits(got, expected)


def test_not_even_a_nan_leaks_between_packed_sequences(device):
    given, cuts = [x.detach() for x in inputs(8, device)], torch.tensor([0, 3, 8]).to(device)
    x, weight = torch.randn(1, 5, 8).to(device), torch.randn(5, 4).to(device)
    given[2][:, 2], x[..., 2] = torch.nan, torch.nan
    o, state = mt.gated_delta_rule(*given, cu_seqlens=cuts)
    y, window = mt.causal_conv1d(x, weight, cu_seqlens=cuts)
    alone = *mt.gated_delta_rule(*(t[:, 3:] for t in given)), *mt.causal_conv1d(x[..., 3:], weight)
    for got, expected in zip((o[:, 3:], state[1:], y[..., 3:], window[1:]), alone, strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("decay", [-30.0, -1e4, -torch.inf])
def test_a_strong_decay_leaves_each_token_to_itself(decay, device):
    q, k, v, g, beta = given = inputs(64, device)
    g.detach().fill_(decay)
    overlap = (F.normalize(q, dim=-1) * F.normalize(k, dim=-1)).sum(-1, keepdim=True)
    assert_close(mt.gated_delta_rule(*given)[0], 8**-0.5 * beta[..., None] * overlap * v)
    expected = gradients(gated_delta_rule_reference, wide(given))
    for got, exact in zip(gradients(mt.gated_delta_rule, given), expected, strict=True):
        assert_close(got, exact.float())  # also that of g, which is e^g times the others'


def test_equal_keys_do_not_amplify_errors(device):
    _, k, _, g, beta = given = inputs(200, device)
    k.detach().copy_(k[:, :1].detach().clone()), g.detach().zero_(), beta.detach().fill_(0.9)
    assert_close(
        mt.gated_delta_rule(*given)[0], gated_delta_rule_reference(*wide(given))[0].float()
    )


def test_many_segments_and_sequences_that_end_inside_them(device):
    case = typical(entries()["gated_delta_rule"])
    case = case.changed(B=1, S=400, N=4, VH=1, DK=8, DV=8, T="float32", W="float32")
    cuts = torch.tensor([0, 128, 128, 261, 400], dtype=torch.int32, device=device)
    verify(case, build(case, device) | {"cu_seqlens": cuts})


def test_a_long_sequence_is_sliced_for_the_watchdog(device):
    given, results = inputs(2060, device, heads=1, keys=4, values=1), []
    launched = kernels_of(lambda: results.extend(gradients(mt.gated_delta_rule, given)))
    assert sum("delta_sweep" in name for name in launched) == (6 if device == "mps" else 3)
    expected = gradients(gated_delta_rule_eager, [x.cpu() for x in given])
    for got, other in zip(results, expected, strict=True):
        assert_close(got, other, 1e-4)


def test_the_backward_pass_is_given_only_the_inputs():
    given, saved = inputs(300), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        mt.gated_delta_rule(*given)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in given]


@pytest.mark.parametrize(
    ("cuts", "bad"), [([1, 8], 1), ([0, 7], 7), ([0, 9], 9), ([0, 5, 3, 8], 3), ([0, -1, 8], -1)]
)
@pytest.mark.parametrize("op", ["gated_delta_rule", "causal_conv1d"])
def test_boundaries_that_do_not_cover_the_tokens_are_refused(op, cuts, bad, device):
    given = inputs(8, device)
    if op == "causal_conv1d":
        given = torch.ones(1, 2, 8, device=device), torch.ones(2, 4, device=device)
    with pytest.raises(RuntimeError, match=f"^{op}: cu_seqlens must rise .* {bad}( |$)"):
        getattr(mt, op)(*given, cu_seqlens=torch.tensor(cuts, device=device))[0].cpu()
        mt.neg(given[0])  # a GPU reports it at a later call

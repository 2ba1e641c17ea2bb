"""A copy of Llama is fused. One that differs where no trial looks stays right."""

import copy
import inspect
import sys
import types

import pytest
import torch
from transformers.models.llama import modeling_llama

import torch_metaltile as mt
from tools.sweep import launches_for_a_token

from ..generation.helpers import assert_generates_alike
from ..models import (
    assert_close,
    assert_same_gradients,
    build,
    no_failed_trials,
    ours_in,
    report_on,
    tokens,
)

pytestmark = no_failed_trials
COPIED = (
    *("LlamaRMSNorm", "LlamaMLP", "LlamaAttention", "LlamaDecoderLayer"),
    *("rotate_half", "apply_rotary_pos_emb", "repeat_kv", "eager_attention_forward"),
)
ROPE = "query_states, key_states = apply_rotary_pos_emb(query_states, key_states, cos, sin)"
GATE, NORM = "self.gate_proj(x))", "hidden_states.pow(2)"
ATTENDED = "attn_output = self.o_proj(attn_output)"
MLP = "hidden_states = self.mlp(hidden_states)"
# What is replaced in Llama's code, and by what. No specimen has large values, 20 tokens or layer 1.
PLANTED = {
    "a clamp in the MLP": (GATE, "self.gate_proj(x).clamp(max=6.0))"),
    "a clamp in the norm": (NORM, "hidden_states.clamp(-9, 9).pow(2)"),
    "a clamp in RoPE": ("return q_embed, k_embed", "return q_embed.clamp(-6, 6), k_embed"),
    "a clamp before RoPE": (ROPE, f"key_states = key_states.clamp(-6, 6); {ROPE}"),
    "a window in RoPE": ("(q * cos)", "(torch.cat((q[:, :, :16], -q[:, :, 16:]), 2) * cos)"),
    "a cap in eager attention": (") * scaling", ").clamp(max=60) * scaling"),
    "a multiplier": (MLP, f"{MLP} * 1.00004"),
    "a multiplier in RoPE": ("(q * cos)", "(q * cos * 1.00004)"),
    "a scale by position": (
        ROPE,
        f"{ROPE}; key_states = key_states * (1 + kwargs['position_ids'] // 16)[:, None, :, None]",
    ),
    "a branch on the length": (ATTENDED, f"{ATTENDED} * (2 if hidden_states.shape[1] > 16 else 1)"),
    "a branch on the values": (GATE, "self.gate_proj(x) * (2 if x.abs().max() > 9 else 1))"),
    "a branch on the gradient mode": (
        NORM,
        f"({NORM} * (2 if torch.is_inference_mode_enabled() else 1))",
    ),
    "dropout": (GATE, "nn.functional.dropout(self.gate_proj(x), 0.5, self.training))"),
    "a layer without RoPE": (
        ROPE,
        f"{ROPE} if self.layer_idx != 1 else (query_states, key_states)",
    ),
    "an attribute that comes later": (GATE, "self.gate_proj(x) * getattr(self, 'gain', 1))"),
    "a global that changes": (MLP, f"{MLP} * GAIN if GAIN != 1 else self.mlp(hidden_states)"),
    "a result that is None": (MLP, f"{MLP}; hidden_states = hidden_states * (1 + (_ is None))"),
    "an item that is None": (
        "hidden_states, _ = self.self_attn(",
        "gain = 1 + (self.self_attn(hidden_states, position_embeddings, None)[1] is None); "
        "residual = residual * gain; hidden_states, _ = self.self_attn(",
    ),
    "a child's state": (MLP, f"{MLP} * self.mlp.calls"),
    "a list that a child fills": (
        MLP,
        "more = []; hidden_states = self.mlp(hidden_states, more) + sum(more)",
    ),
    "a count of calls": (GATE, "self.gate_proj(x) * (CALLS.append(1) or 1 + (len(CALLS) > 6)))"),
}


def copy_of_llama(monkeypatch, old="", new=""):
    """A stock model with classes from outside transformers, and their Python module."""
    source = "\n".join(inspect.getsource(unwrapped(name)) for name in COPIED)
    assert old in source
    source = source.replace(old, new) if old else source
    if "mlp.calls" in new or "more" in new:
        effects = "more.append(x); self.calls = getattr(self, 'calls', 1) % 3 + 1"
        source = source.replace("(self, x):", f"(self, x, more=[]):\n        {effects}")
        source = source.replace(
            "class LlamaMLP(nn.Module):", "class LlamaMLP(nn.Module):\n    calls = 1"
        )
    home = types.ModuleType("modeling_alpaca")
    vars(home).update(vars(modeling_llama) | {"__name__": home.__name__, "GAIN": 1, "CALLS": []})
    monkeypatch.setitem(sys.modules, home.__name__, home)
    exec(source.replace("class Llama", "class Alpaca"), vars(home))
    torch.manual_seed(0)
    model = build("llama")
    for module in model.modules():
        module.__class__ = getattr(
            home, type(module).__name__.replace("Llama", "Alpaca"), type(module)
        )
    return model, home


def unwrapped(name):
    from torch_metaltile.patching.read.code import without_hub

    return without_hub(getattr(modeling_llama, name))


def test_a_copy_of_llama_gets_what_llama_gets(monkeypatch):
    stock, _ = copy_of_llama(monkeypatch)
    ours, llama = copy.deepcopy(stock), build("llama")
    mt.patch(ours), mt.patch(llama)
    assert launches_for_a_token(ours) == launches_for_a_token(llama)
    ids = tokens()
    assert ours_in(lambda: ours(ids)) == ours_in(lambda: llama(ids))
    assert_generates_alike(stock, ours, 3, input_ids=ids)
    assert "2 x AlpacaMLP: gated activation" in report_on(ours)


def outcomes(model, home):
    home.CALLS.clear()
    home.GAIN, ids = 1, torch.arange(1, 41).view(2, 20)
    with torch.no_grad():
        results = [model(ids[:1, :3]).logits, model(ids).logits]
        home.GAIN, model.model.layers[0].mlp.gain = 2, 3
        results += [model(ids[:1, :3]).logits, model(ids).logits]
    with torch.inference_mode():
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        results += model.generate(ids, **options).logits
    torch.manual_seed(1)
    results.append(model.train()(ids, labels=ids).loss)
    results[-1].backward()
    return results


@pytest.mark.parametrize("planted", PLANTED)
def test_a_look_alike_stays_right(planted, monkeypatch):
    stock, home = copy_of_llama(monkeypatch, *PLANTED[planted])
    plain = build("llama")
    with torch.no_grad():
        stock.model.embed_tokens.weight.mul_(60)
        for layer in stock.model.layers:
            layer.input_layernorm.weight.mul_(4), layer.post_attention_layernorm.weight.mul_(4)
    plain.load_state_dict(stock.state_dict())
    for model in (stock, plain) if "eager" in planted else ():
        model.set_attn_implementation("eager")
    ours = copy.deepcopy(stock)
    mt.patch(ours)
    expected, usual = outcomes(stock, home), outcomes(plain, home)
    effect = max((a - b).norm() / a.norm() for a, b in zip(expected, usual, strict=True)).item()
    assert effect > 1e-5
    for got, theirs in zip(outcomes(ours, home), expected, strict=True):
        assert_close(got, theirs, min(effect / 2, 1e-4))
    assert_same_gradients(ours, stock, 1e-3)
    assert "rms_norm" in ours_in(lambda: ours(tokens())) or "norm" in planted or "mode" in planted


def test_what_surrounds_a_difference_is_still_fused(monkeypatch):
    model, _ = copy_of_llama(monkeypatch, *PLANTED["a clamp in the MLP"])
    mt.patch(model)
    with torch.no_grad():
        launched = ours_in(lambda: model(tokens(batch=1, length=1)))
    assert "gated_Silu" in launched and "gated_linear" not in launched
    assert "NOT in use on 2: in mlp, its forward is not a gated MLP" in report_on(model)


def test_the_report_says_why_a_forward_cannot_be_followed(monkeypatch):
    model, _ = copy_of_llama(monkeypatch, *PLANTED["a branch on the length"])
    said = "2 x AlpacaAttention: left as it was, since its forward depends on a size"
    assert said in str(mt.patch(model))


class OwnNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x / (x.square().mean(dim=-1, keepdim=True) + 1e-5).sqrt() * self.scale


class OwnBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(8, 24), torch.nn.Linear(12, 8)

    def forward(self, x):
        gate, up = torch.chunk(self.a(x), 2, dim=-1)
        return self.b(up * torch.nn.functional.gelu(gate))


class InPlace(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.block = modeling_llama.LlamaRMSNorm(8), OwnBlock()

    def forward(self, x):
        h = x * 2
        h += self.block(self.norm(h))
        return h


def test_a_residual_may_be_added_in_place_after_a_16_bit_norm():
    stock, x = InPlace().bfloat16(), torch.randn(5, 8).bfloat16().requires_grad_()
    mt.patch(ours := copy.deepcopy(stock))
    got, expected = (torch.autograd.grad(m(x).sum(), x)[0] for m in (copy.deepcopy(ours), stock))
    assert_close(got, expected, 3e-2)
    assert "rms_norm" in ours_in(lambda: ours(x))


def test_a_forward_finds_the_type_of_its_head():
    class Own(modeling_llama.LlamaForCausalLM):
        def forward(self, x):
            return self.lm_head(x) if isinstance(self.lm_head, torch.nn.Linear) else x

    class Several(modeling_llama.LlamaForCausalLM):
        def forward(self, x):
            return self.lm_head[0](x)

    own, several, x = Own(build("llama").config), Several(build("llama").config), torch.randn(1, 64)
    several.lm_head = torch.nn.ModuleList([several.lm_head])
    for model in own, several:
        expected = model(x)
        mt.patch(model)
        assert_close(model(x), expected)


def test_a_norm_and_an_mlp_in_other_words(device):
    model, x = torch.nn.Sequential(OwnNorm(), OwnBlock()).to(device), torch.randn(5, 8).to(device)
    expected = model(x)
    mt.patch(model)
    assert_close(model(x), expected)
    assert [name[:5] for name in ours_in(lambda: model(x)).split()] == ["rms_n", "gated"]

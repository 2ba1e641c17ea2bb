"""Whatever someone changes in a model or its classes, the patched model does as the stock one."""

import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import activations
from transformers.integrations import moe
from transformers.loss import loss_utils
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_moe import modeling_qwen3_moe

import torch_metaltile as mt

from ..models import (
    assert_close,
    build,
    no_failed_trials,
    ours_in,
    pair,
    report_on,
    tokens,
)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] * 2, *result[1:]) if isinstance(result, tuple) else result * 2

    return wrapper


def outcomes(model, ids):
    """Of a decode step, a prompt and a training step."""
    with torch.no_grad():
        results = [model.eval()(ids[:, :3]).logits, model(ids).logits]
    return [*results, model.train()(ids, labels=ids).loss]


def assert_alike(ours, stock, ids, before):
    expected = outcomes(stock, ids)
    assert not all(map(torch.allclose, expected, before)), "the change has no effect"
    for both in zip(outcomes(ours, ids), expected, strict=True):
        assert_close(*both)


SHARED_CODE = [
    ("llama", modeling_llama.LlamaMLP, "forward"),
    ("llama", modeling_llama.LlamaRMSNorm, "forward"),
    ("llama", modeling_llama.LlamaAttention, "forward"),
    ("llama", modeling_llama.LlamaDecoderLayer, "forward"),
    ("llama", modeling_llama.LlamaMLP, "__call__"),
    ("llama", modeling_llama, "apply_rotary_pos_emb"),
    ("llama", modeling_llama, "rotate_half"),
    ("llama", activations.SiLUActivation, "forward"),
    ("llama", nn.Linear, "forward"),
    ("llama", F, "silu"),
    ("llama", F, "linear"),
    ("llama", F, "scaled_dot_product_attention"),
    ("llama", loss_utils, "fixed_cross_entropy"),
    ("gemma3", modeling_gemma3.Gemma3RMSNorm, "_norm"),
    ("qwen3_moe", modeling_qwen3_moe.Qwen3MoeExperts, "_apply_gate"),
    ("qwen3_moe", modeling_qwen3_moe.Qwen3MoeTopKRouter, "forward"),
    ("qwen3_moe", modeling_qwen3_moe.Qwen3MoeSparseMoeBlock, "forward"),
    ("qwen3_moe", moe, "_grouped_linear"),
]


@no_failed_trials
@pytest.mark.parametrize(
    ("family", "holder", "name"), SHARED_CODE, ids=lambda each: getattr(each, "__name__", each)
)
def test_code_that_is_replaced_after_the_first_call(family, holder, name, monkeypatch):
    stock, ours = pair(family)
    ids = tokens()
    before = outcomes(ours, ids)
    kernels = ours_in(lambda: outcomes(ours, ids))
    original = getattr(holder, name)
    if name == "forward" and holder is modeling_qwen3_moe.Qwen3MoeTopKRouter:
        replacement = lambda self, x: original(self, -x)  # noqa: E731
    else:
        replacement = doubled(original)
    with monkeypatch.context() as patched:
        patched.setattr(holder, name, replacement)
        assert_alike(ours, stock, ids, before)
    outcomes(ours, ids)
    assert ours_in(lambda: outcomes(ours, ids)) == kernels


class Halved(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) / 2


def subclass_in_place(module):
    base = type(module)
    module.__class__ = type("Mine", (base,), {"forward": lambda self, x: -base.forward(self, x)})


def on_instance(module, name):
    setattr(module, name, doubled(getattr(module, name)))


def own_experts(layer):
    layer.mlp.experts.config._experts_implementation_internal = "mine"


ON_A_LAYER = {
    "class": ("llama", lambda m: setattr(m.post_attention_layernorm, "__class__", Halved)),
    "subclass of ours": ("llama", lambda m: subclass_in_place(m.mlp)),
    "subclass of Linear": ("llama", lambda m: subclass_in_place(m.mlp.up_proj)),
    "forward": ("llama", lambda m: on_instance(m.self_attn.o_proj, "forward")),
    "module": ("llama", lambda m: setattr(m, "post_attention_layernorm", nn.Identity())),
    "activation": ("llama", lambda m: setattr(m.mlp, "act_fn", nn.ReLU())),
    "scaling": ("llama", lambda m: setattr(m.self_attn, "scaling", 3.0)),
    "epsilon": ("qwen3", lambda m: setattr(m.self_attn.k_norm, "variance_epsilon", 3.0)),
    "parametrisation": (
        "llama",
        lambda m: nn.utils.parametrize.register_parametrization(
            m.self_attn.v_proj, "weight", nn.Softsign()
        ),
    ),
    "parametrised norm": (
        "llama",
        lambda m: nn.utils.parametrize.register_parametrization(
            m.input_layernorm, "weight", nn.Softsign()
        ),
    ),
    "GELU's function": ("gemma3", lambda m: setattr(m.mlp.act_fn, "act", torch.tanh)),
    "_norm": ("gemma3", lambda m: on_instance(m.input_layernorm, "_norm")),
    "_apply_gate": ("qwen3_moe", lambda m: on_instance(m.mlp.experts, "_apply_gate")),
    "top_k": ("qwen3_moe", lambda m: setattr(m.mlp.gate, "top_k", 1)),
    "experts' function": ("qwen3_moe", own_experts),
}


@no_failed_trials
@pytest.mark.parametrize("change", ON_A_LAYER)
def test_a_module_that_is_changed_after_the_first_call(change, monkeypatch):
    mine = doubled(moe.grouped_mm_experts_forward)
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", mine)
    family, apply = ON_A_LAYER[change]
    stock, ours = pair(family)
    ids = tokens()
    before = outcomes(ours, ids)
    for model in (stock, ours):
        apply(model.model.layers[1])
    assert_alike(ours, stock, ids, before)


@no_failed_trials
@pytest.mark.parametrize("change", [*ON_A_LAYER, "hook", "weight", "function"])
def test_a_change_between_two_steps_of_generate(change, monkeypatch):
    mine = doubled(moe.grouped_mm_experts_forward)
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", mine)
    rotate = modeling_llama.rotate_half
    family, apply = ON_A_LAYER.get(change) or (
        "llama",
        {
            "hook": lambda m: m.mlp.up_proj.register_forward_hook(lambda *call: -call[2]),
            "weight": lambda m: setattr(m.mlp.up_proj, "weight", m.mlp.gate_proj.weight),
            "function": lambda m: setattr(modeling_llama, "rotate_half", doubled(rotate)),
        }[change],
    )
    ids, results = tokens("cpu", 1, 2), []
    for model in pair(family):
        monkeypatch.setattr(modeling_llama, "rotate_half", rotate)

        def meddle(so_far, scores, model=model):
            if so_far.shape[1] == 4:
                apply(model.model.layers[1])
            return scores

        options = {"output_logits": True, "return_dict_in_generate": True}
        output = model.generate(ids, max_new_tokens=5, logits_processor=[meddle], **options)
        results.append(torch.stack(output.logits))
    assert_close(*results)


@no_failed_trials
def test_a_streamer_that_adds_a_hook():
    class Meddler:
        def __init__(self, model):
            self.module, self.steps = model.model.layers[1].mlp.up_proj, 0

        def put(self, ids):
            self.steps += 1
            if self.steps == 3:
                self.module.register_forward_hook(lambda *call: -call[2])

        def end(self):
            pass

    ids, options = tokens("cpu", 1, 2), {"output_logits": True, "return_dict_in_generate": True}
    both = [
        m.generate(ids, max_new_tokens=5, streamer=Meddler(m), **options) for m in pair("llama")
    ]
    assert_close(*(torch.stack(output.logits) for output in both))


@no_failed_trials
def test_guided_generation_records_only_some_of_its_calls():
    _, ours = pair("llama")
    ours.set_attn_implementation("eager")
    options = {"guidance_scale": 1.5, "output_attentions": True, "return_dict_in_generate": True}
    output = ours.generate(tokens("cpu", 1, 20), max_new_tokens=3, **options)
    assert [len(step) for step in output.attentions] == [2, 2, 2]


@no_failed_trials
def test_a_function_mode_sees_the_original_s_calls():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (doubled(func) if func is F.linear else func)(*args, **kwargs or {})

    stock, ours = pair("llama")
    ids = tokens()
    before = outcomes(ours, ids)
    with Doubling():
        assert_alike(ours, stock, ids, before)
    with torch.device("cpu"):
        assert "gated_linear" in ours_in(lambda: outcomes(ours, ids))


@no_failed_trials
def test_a_forward_that_is_set_on_the_class_of_a_patched_module(monkeypatch):
    stock, ours = pair("llama")
    ids = tokens()
    before = outcomes(ours, ids)
    for model in (ours, stock):
        cls = type(model.model.layers[0].mlp)
        monkeypatch.setattr(cls, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
        if model is ours:
            got = outcomes(ours, ids)
    assert not torch.allclose(got[0], before[0])
    for both in zip(got, outcomes(stock, ids), strict=True):
        assert_close(*both)


@no_failed_trials
def test_a_shallow_copy_with_a_new_head():
    stock, ours = pair("llama")
    ids, head = tokens(), nn.Linear(64, 96, bias=False)
    before = outcomes(ours, ids)
    copies = [copy.copy(model) for model in (ours, stock)]
    for model in copies:
        model._modules = {**model._modules, "lm_head": head}
    assert_alike(*copies, ids, before)
    assert all(map(torch.equal, outcomes(ours, ids), before))


@no_failed_trials
def test_a_forward_that_reads_an_attribute_of_the_instance(monkeypatch):
    original = modeling_llama.LlamaMLP.forward
    forward = functools.wraps(original)(lambda m, x: original(m, x) * getattr(m, "gain", 1))
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    stock, ours = pair("llama")
    ids = tokens()
    before = outcomes(ours, ids)
    for model in (stock, ours):
        model.model.layers[0].mlp.gain = 3
    assert_alike(ours, stock, ids, before)
    assert f"NOT in use on 2: LlamaMLP.forward is replaced, by {__name__}" in report_on(ours)


@no_failed_trials
def test_other_code_of_transformers_own_is_read_anew(monkeypatch):
    stock, ours = pair("llama")
    ids = tokens()
    before = outcomes(ours, ids)
    monkeypatch.setattr(modeling_llama, "rotate_half", modeling_cohere.rotate_half)
    assert_alike(ours, stock, ids, before)


@no_failed_trials
def test_code_that_is_executed_in_transformers_own_module_is_not_its_own(monkeypatch):
    namespace = {}
    exec("def forward(self, x): return self.up_proj(x)[..., :64]", vars(modeling_llama), namespace)
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", namespace["forward"])
    assert "LlamaMLP.forward is replaced, by <string>" in report_on(pair("llama")[1])


@torch.no_grad()
def test_the_class_s_forward_on_an_instance_changes_nothing():
    _, ours = pair("llama")
    other, ids = build("llama"), tokens("cpu", 1, 2)
    for module in other.modules():
        module.forward = types.MethodType(type(module).forward, module)
    mt.patch(other)
    assert ours_in(lambda: other(ids)) == ours_in(lambda: ours(ids))

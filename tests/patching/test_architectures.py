"""The architectures that are known only by their structure, and a line of description."""

import copy
import re

import pytest
import torch
import transformers

import torch_metaltile as mt
from benchmarks.memory import peak_bytes
from tools.sweep import launches_for_a_token

from ..generation.helpers import assert_generates_alike
from ..models import (
    MORE_FAMILIES,
    VOCAB,
    assert_close,
    assert_same_gradients,
    build,
    compiled,
    left_padded,
    no_failed_trials,
    ours_in,
    pair,
    report_on,
    tokens,
    train_step,
)
from ..packed_models import packed_pair

pytestmark = no_failed_trials
each_family = pytest.mark.parametrize("family", MORE_FAMILIES)
# Between them, these use every kernel option that the others do.
SAMPLE = ["gemma4", "gpt_oss", "glm4", "olmo2", "lfm2"]


def on(device, family):
    if device == "mps" and family not in SAMPLE:
        return "cpu"  # the simulator is slow
    return device


@each_family
def test_prompts_training_and_replayed_decoding(family, device):
    device = on(device, family)
    stock, ours = pair(family, device)
    inputs = left_padded(device, 2)
    with torch.no_grad():
        for given in inputs, {"input_ids": tokens(device)}:
            assert_close(ours(**given).logits, stock(**given).logits)
    assert_generates_alike(stock, ours, 4, **inputs)
    step = ours_in(lambda: ours.generate(**inputs, max_new_tokens=2, min_new_tokens=2))
    attending = sum(hasattr(layer, "self_attn") for layer in ours.model.layers)
    assert step.count("decode_attention") == attending
    ids = tokens(device)
    assert_close(train_step(ours, ids).loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)
    report = report_on(ours)
    assert "NOT in use" not in report and "left as it was" not in report
    assert (
        "only if they are read\n    " + f"{ours.device} float32, with gradients: in use" in report
    )


@each_family
def test_a_token_takes_two_fifths_of_the_launches_in_16_bits(family):
    kinds = MORE_FAMILIES[family][1].get("layer_types")
    layers = {"layer_types": (kinds * 2)[:4]} if kinds else {}
    stock, ours = pair(family, dtype=torch.bfloat16, num_hidden_layers=4, **layers)
    assert launches_for_a_token(ours) <= 0.4 * launches_for_a_token(stock)


@each_family
def test_quantised(family):
    stock, ours = packed_pair(family)
    assert_generates_alike(stock, ours, 3, input_ids=tokens(batch=1))
    report = report_on(ours)
    assert re.search(r"block and residual\n(    .*\n)*?.* 4-bit affine, 1 token: in use", report)
    assert "NOT in use" not in report


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_cap_or_sinks_train_on_our_attention_unless_the_weights_are_wanted(family, device):
    stock, ours = pair(family, device)
    ids = tokens(device)
    for model in stock, ours:
        model.set_attn_implementation("eager")
    assert "attention_backward" in ours_in(lambda: train_step(ours, ids))
    got, expected = (model.eval()(ids, output_attentions=True) for model in (ours, stock))
    assert_close(torch.stack(got.attentions), torch.stack(expected.attentions))


def biased(model):
    torch.manual_seed(1)
    model.lm_head = torch.nn.Linear(16, 32 * VOCAB)


@pytest.mark.parametrize("family", ["gemma2", "granite", "llama"])
def test_neither_a_cap_nor_a_scale_nor_a_bias_forces_the_logits(family):
    sizes = {"vocab_size": 32 * VOCAB, "hidden_size": 16, "sliding_window": 64}
    stock, ours = pair(family, **sizes)
    for model in (stock, ours) if family == "llama" else ():
        biased(model)
    ids = tokens("cpu", 32, 32)
    got, expected = train_step(ours, ids), train_step(stock, ids)
    assert_close(got.loss, expected.loss)
    assert_same_gradients(ours, stock)
    assert peak_bytes(lambda: train_step(ours, ids), "cpu") < 0.75 * expected.logits.nbytes
    for model in stock, ours:
        model.zero_grad()
        output = model(ids[:2], labels=ids[:2])
        (output.loss + output.logits.square().mean()).backward()
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_the_language_model_of_one_that_also_sees_has_the_fused_loss(family):
    text = build(family).config.to_dict()
    if family == "gemma4":
        config = transformers.Gemma4Config(text_config=text, vision_config=None, audio_config=None)
    else:
        sizes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        config = transformers.Qwen3_5Config(
            text_config=text, vision_config=sizes | {"out_hidden_size": 64}
        )
    stock = transformers.AutoModelForImageTextToText.from_config(config)
    ours, ids = copy.deepcopy(stock), tokens()
    mt.patch(ours)
    got, expected = train_step(ours, ids), train_step(stock, ids)
    assert got.logits.unread is not None
    assert_close(got.loss, expected.loss)
    assert_close(got.logits, expected.logits)


def test_gemma_4_compiles_to_one_graph():
    stock, ours = pair("gemma4")
    ids, graphs = tokens(), []
    got = train_step(compiled(ours, graphs), ids, use_cache=False)
    assert_close(got.loss, train_step(stock, ids).loss)
    assert "metaltile.qk_norm_rope" in graphs[0]


@torch.no_grad()
def test_torch_s_layer_norm_in_any_model():
    model, x = (
        torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.LayerNorm((3, 8), bias=False)),
        torch.randn(2, 3, 8),
    )
    expected = model(x)
    mt.patch(model)
    assert_close(model(x), expected)
    assert ours_in(lambda: model(x)).count("layer_norm") == 2

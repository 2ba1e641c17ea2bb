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


@pytest.mark.parametrize("output", ["router_logits", "hidden_states", "attentions"])
def test_checkpointing_while_outputs_are_recorded(output):
    stock, ours = pair("gpt_oss")
    ids, options = tokens(), {f"output_{output}": True}
    for model in stock, ours:
        model.gradient_checkpointing_enable()
        train_step(model, ids, **options)
    assert_same_gradients(ours, stock)
    launched = ours_in(lambda: train_step(ours, ids, **options))
    assert ("attention_backward" in launched) == (output != "attentions")


def test_checkpointing_with_a_hook_that_goes_before_the_backward_pass():
    stock, ours = pair("llama")
    ids = tokens()
    for model in stock, ours:
        model.train().gradient_checkpointing_enable()
        with model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: None):
            loss = model(ids, labels=ids).loss
        loss.backward()
    assert_same_gradients(ours, stock)


@torch.no_grad()
def test_padding_attends_under_autocast_as_it_does_in_eager_attention(device):
    stock, ours = pair("gemma2", device, rounded=True)
    inputs = left_padded(device)
    with torch.autocast(device, torch.bfloat16):
        assert_close(ours(**inputs).logits, stock(**inputs).logits, 5e-2)


@torch.inference_mode()
def test_a_mask_that_changes_in_place():
    stock, ours = pair("gemma2")
    ids, least = tokens(batch=1, length=6), torch.finfo().min
    mask = torch.full((1, 1, 6, 6), least).triu(1)
    ours(ids, attention_mask=mask)
    mask[..., 3:, :3] = least
    assert_close(ours(ids, attention_mask=mask).logits, stock(ids, attention_mask=mask).logits)


@torch.no_grad()
def test_attention_that_a_trial_cannot_call_is_left_without_a_warning():
    sizes = {"embed_dim": 16, "depths": [1], "num_heads": [2], "window_size": 2, "image_size": 16}
    model, x = (
        transformers.SwinModel(transformers.SwinConfig(**sizes)).eval(),
        torch.randn(1, 3, 16, 16),
    )
    expected = model(x).last_hidden_state
    mt.patch(model)
    assert_close(model(x).last_hidden_state, expected)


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

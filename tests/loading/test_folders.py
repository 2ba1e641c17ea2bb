"""`mt.load` of ordinary checkpoints, and of MLX folders that need no MLX to write."""

import json
import warnings

import pytest
import torch
import transformers

import torch_metaltile as mt
from torch_metaltile.loading import weights
from torch_metaltile.loading.packing import pack
from torch_metaltile.ops.packed_format import unpack_reference

from ..models import SMOLLM2, assert_close, each_family, no_failed_trials
from .checkpoints import assert_same_logits, edit_config, edit_tensors, packed_weights, small

pytestmark = no_failed_trials


def load(path, **options):
    return mt.load(path, **{"device": "cpu"} | options)


@each_family
def test_an_ordinary_checkpoint_loads_as_it_is_or_as_quantize_packs_it(
    family, tmp_path, monkeypatch
):
    monkeypatch.setattr(weights, "_SLICE", 4096)
    dense = small(family)
    dense.save_pretrained(tmp_path, max_shard_size="300KB")
    model = load(tmp_path)
    assert not packed_weights(model) and not model.training and model.name_or_path == str(tmp_path)
    assert all(weight.requires_grad for weight in model.parameters())
    assert_same_logits(model, dense)
    mt.quantize(dense.bfloat16(), bits=3, group_size=32)
    got = packed_weights(load(tmp_path, bits=3, group_size=32, dtype=torch.bfloat16))
    expected = packed_weights(dense)
    assert got.keys() == expected.keys()
    for name, weight in expected.items():
        assert all(map(torch.equal, got[name][:3], weight[:3])), name


@each_family
def test_what_is_saved_loads_with_the_same_logits(family, tmp_path, device):
    packed = small(family)
    mt.quantize(packed)
    packed.save_pretrained(tmp_path)
    model = load(tmp_path, device=device)
    assert packed_weights(model).keys() == packed_weights(packed).keys()
    assert_same_logits(model, packed)


def test_a_width_that_the_group_does_not_divide_stays_dense_and_is_named(tmp_path):
    small("llama", intermediate_size=80).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="down_proj"):
        model = load(tmp_path, bits=4)
    assert "model.layers.1.mlp.down_proj.weight" not in packed_weights(model)
    report = model.load_report
    assert "model.layers.1.mlp.down_proj" in report and "its width, 80" in report
    assert "no group size fits" in report


def test_many_dense_matrices_are_counted_and_a_group_size_is_offered(tmp_path):
    small("llama", hidden_size=192, num_hidden_layers=4).save_pretrained(tmp_path)
    reason = r"its width, 192, is no multiple of the group size, 128 \(group_size=64 would fit\)"
    with pytest.warns(UserWarning, match=rf"{reason}\D*\d\d: (\S+ ){{3}}and \d\d more") as caught:
        load(tmp_path, bits=4, group_size=128)
    assert len(str(caught[0].message)) < 600


@pytest.mark.parametrize("prefix", ["", "language_model.", "elsewhere."])
def test_a_layer_has_its_own_width(prefix, tmp_path):
    model, path = small("llama"), "model.layers.0.mlp.down_proj"
    packed = pack(model.get_submodule(path).weight, 6, 64)
    model.get_submodule(path).weight.data = unpack_reference(packed)
    model.save_pretrained(tmp_path)
    parts = {"weight": packed.codes.view(torch.uint32), "scales": packed[1], "biases": packed[2]}
    edit_tensors(tmp_path, lambda t: t | {f"{path}.{key}": part for key, part in parts.items()})
    own = {prefix + path: {"bits": 6, "group_size": 64}}
    edit_config(tmp_path, quantization={"bits": 4, "group_size": 64} | own)
    loaded = load(tmp_path)
    assert packed_weights(loaded)[f"{path}.weight"].codes.shape == (64, 24)
    assert_same_logits(loaded, model)


@pytest.mark.parametrize("has_mtp", [False, True])
def test_a_converted_hybrid_that_stores_1_25_scales_by_1_25(has_mtp, tmp_path):
    model = small("qwen3_5")
    mt.quantize(model)
    model.save_pretrained(tmp_path)
    changes = {"model.norm.weight": torch.full((64,), 1.25)}
    changes |= {"mtp.norm.weight": torch.ones(64)} if has_mtp else {}
    edit_tensors(tmp_path, lambda t: t | {f"language_model.{k}": v for k, v in changes.items()})
    assert_close(load(tmp_path).model.norm(torch.ones(64)), torch.full((64,), 1.25))


@pytest.mark.parametrize(
    ("family", "kind", "prefix", "tower"),
    [
        ("gemma3", "gemma3", "language_model.model.", "vision_tower"),
        ("qwen3_5", "qwen3_5", "model.language_model.", "model.visual"),
        ("qwen3_5_moe", "qwen3_5_moe", "model.language_model.", "model.visual"),
        ("mistral", "mistral3", "language_model.model.", "multi_modal_projector"),
    ],
)
def test_a_vision_tower_is_left_out(family, kind, prefix, tower, tmp_path):
    dense = small(family)
    dense.save_pretrained(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "text_config": text}))
    extra = {f"{tower}.layers.0.weight": torch.ones(3)}
    edit_tensors(tmp_path, lambda t: {k.replace("model.", prefix): v for k, v in t.items()} | extra)
    model = load(tmp_path)
    assert type(model).__name__ == type(dense).__name__
    assert_same_logits(model, dense)


@pytest.mark.parametrize("change", [0, 1])
def test_a_tied_model_that_stores_a_head_is_tied_only_if_that_is_the_embedding(change, tmp_path):
    small("gemma3").save_pretrained(tmp_path)
    edit_tensors(
        tmp_path, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] + change}
    )
    model = load(tmp_path)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (change == 0)
    assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight + change)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_model_does_not_depend_on_its_file(is_packed, tmp_path):
    original = small("llama")
    if is_packed:
        mt.quantize(original)
    original.save_pretrained(tmp_path)
    model, file = load(tmp_path), tmp_path / "model.safetensors"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert_same_logits(model, original)


def test_another_architecture_loads_dense_and_whole(tmp_path):
    config = transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2)
    dense = transformers.GPT2LMHeadModel(config).eval()
    dense.save_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mt.PatchWarning)
        assert_same_logits(load(tmp_path), dense)
    with pytest.raises(ValueError, match=r"'gpt2'.*mt\.quantize"):
        load(tmp_path, bits=4)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("transformer.ln_f.bias"))
    with pytest.raises(ValueError, match=r"transformer\.ln_f\.bias is missing"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 2**40}, r"has shape \[96, 32\], but the model needs \[1099511627776, 32\]"),
        ({"num_hidden_layers": 1}, r"no place for the tensor model\.layers\.1\."),
        ({"num_hidden_layers": 3}, r"model\.layers\.2\..* is missing"),
    ],
)
def test_another_architecture_is_checked_before_it_is_built(changes, cause, tmp_path):
    """Transformers stacks an OLMoE's experts as it loads them."""
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.OlmoeConfig(**sizes, num_attention_heads=8, num_experts=8, eos_token_id=2)
    dense = transformers.OlmoeForCausalLM(config).eval()
    dense.save_pretrained(tmp_path)
    spare = "vision_tower.norm.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(2) for name in spare})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mt.PatchWarning)
        assert_same_logits(load(tmp_path), dense)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


def test_a_hub_name_with_a_revision():
    sizes = []
    model = load(SMOLLM2, revision="main", progress=lambda *done: sizes.append(done))
    assert (model.dtype, model.name_or_path) == (torch.bfloat16, SMOLLM2)
    assert sizes[0] < sizes[-1] == (2 * model.num_parameters(),) * 2
    assert model.generation_config.eos_token_id == mt.load_tokenizer(SMOLLM2).eos_token_id

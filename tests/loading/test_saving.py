"""What `save_pretrained` writes loads again, here and in mlx-lm."""

import copy
import json

import pytest
import torch
import transformers

import torch_metaltile as mt
from torch_metaltile.nn.packed_state import as_parameter, set_parameter

from ..helpers import ROOT
from ..models import COMMON, assert_close, each_family, no_failed_trials, tokens
from ..packed_models import dense_model, packed_names, packed_pair, random_packed

pytestmark = no_failed_trials

FIXTURE = ROOT / "tests/fixtures/packed-1"
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
QWEN3_5 = {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
# RoPE is never the default of mlx-lm, which would hide a key that it does not read.
FOR_MLX = {
    "llama": {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "bits": 3},
    "mistral": {"rope_parameters": {"rope_theta": 50.0}, "sliding_window": 12, "bits": 5},
    "qwen2": {"rope_parameters": YARN | {"rope_theta": 70.0}, "max_position_embeddings": 256},
    "qwen3": {"rope_parameters": {"rope_theta": 50.0}, "bits": 8},
    "qwen3_moe": {"rope_parameters": {"rope_theta": 50.0}, "bits": 6},
    "qwen3_next": {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5}},
    "qwen3_5": {"rope_parameters": QWEN3_5, "tie_word_embeddings": True, "bits": 5},
    "qwen3_5_moe": {"rope_parameters": QWEN3_5},
    "gemma3": {"rope_parameters": GEMMA, "bits": 2},
}


@torch.no_grad()
def assert_loads_alike(model, folder, **options):
    model.save_pretrained(folder, **options)
    loaded, ids = mt.load(folder, device="cpu"), tokens()
    assert packed_names(loaded) == packed_names(model) and loaded.dtype == model.dtype
    assert_close(loaded(ids).logits, model(ids).logits, 2e-6)
    return loaded


@each_family
def test_what_is_saved_loads_with_the_same_logits(family, tmp_path):
    _, model = packed_pair(family)
    loaded = assert_loads_alike(model, tmp_path, max_shard_size="30KB")
    tied = [m.lm_head.weight is m.model.embed_tokens.weight for m in (loaded, model)]
    assert tied == [family == "gemma3"] * 2


@pytest.mark.parametrize("family", FOR_MLX)
def test_mlx_lm_gives_the_same_logits(family, tmp_path):
    mx, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    stock, model = packed_pair(family, **copy.deepcopy(FOR_MLX[family]))
    model.save_pretrained(tmp_path)
    ids = tokens(length=12)
    theirs, _ = utils.load_model(tmp_path)
    assert_close(torch.tensor(theirs(mx.array(ids.tolist())).tolist()), stock(ids).logits, 1e-4)
    again = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    assert again.rope_parameters == model.config.rope_parameters == stock.config.rope_parameters


def test_a_gemma_with_a_vision_tower_loads_here_and_in_mlx_lm(tmp_path):
    mx, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    text = COMMON | {"intermediate_size": 64, "rope_parameters": copy.deepcopy(GEMMA)}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model, ids = transformers.Gemma3ForConditionalGeneration(config).eval(), tokens()
    mt.quantize(model)
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = model(ids).logits
        assert_close(mt.load(tmp_path, device="cpu")(ids).logits, expected)
    theirs, _ = utils.load_model(tmp_path)
    assert_close(torch.tensor(theirs(mx.array(ids.tolist())).tolist()), expected, 1e-4)


@pytest.mark.parametrize("has_tower", [False, True])
def test_a_qwen3_5_has_mlx_lms_names_for_tensors_and_formats(has_tower, tmp_path):
    mx, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    model, ids = dense_model("qwen3_5", rope_parameters=dict(QWEN3_5)), tokens()
    if has_tower:
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        vision |= {"patch_size": 2, "num_position_embeddings": 4, "out_hidden_size": 64}
        config = transformers.Qwen3_5Config(text_config=model.config, vision_config=vision)
        model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    packed = random_packed(model.lm_head.weight.shape, bits=8, dtype=torch.float32)
    set_parameter(model.lm_head, "weight", as_parameter(packed, model.dtype))
    mt.quantize(model, group_size=32)
    model.save_pretrained(tmp_path)
    theirs, config = utils.load_model(tmp_path)
    assert config["quantization"]["language_model.lm_head"]["bits"] == 8
    with torch.no_grad():
        expected = model(ids).logits
        assert_close(mt.load(tmp_path, device="cpu")(ids).logits, expected)
    assert_close(torch.tensor(theirs(mx.array(ids.tolist())).tolist()), expected, 1e-4)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_saving_leaves_the_models_config_as_it_was(family, tmp_path):
    stock, model = packed_pair(family)
    stock.save_pretrained(tmp_path / "dense")  # Transformers notes the class and the dtype.
    for is_main in True, False:
        model.save_pretrained(tmp_path / str(is_main), is_main_process=is_main)
        assert vars(model.config) == vars(stock.config)
    (tmp_path / "False/config.json").mkdir()
    with pytest.raises(IsADirectoryError) as _kept:
        model.save_pretrained(tmp_path / "False")
    assert vars(model.config) == vars(stock.config)


def test_a_save_in_parts_replaces_a_single_file(tmp_path):
    packed_pair("llama")[1].save_pretrained(tmp_path)
    assert_loads_alike(packed_pair("llama")[1], tmp_path, max_shard_size="20KB")


def test_shared_weights_are_saved_as_tied_or_refused_before_anything_is_written(tmp_path):
    _, model = packed_pair("llama")
    model.lm_head.weight = model.model.embed_tokens.weight
    assert_loads_alike(model, tmp_path / "tied")
    model.generation_config.temperature = 0.5
    with pytest.raises(ValueError, match="temperature"):
        model.save_pretrained(tmp_path / "no")
    model.generation_config.do_sample = True
    model.model.layers[1].mlp = model.model.layers[0].mlp
    with pytest.raises(ValueError, match="is shared with another layer"):
        model.save_pretrained(tmp_path / "no")
    with pytest.raises(ValueError, match="could not read a packed LlamaModel"):
        model.model.save_pretrained(tmp_path / "no")
    assert not list(tmp_path.glob("no/*"))
    with pytest.raises(ValueError, match="this is neither"):
        (other := tmp_path / "tied/model.tuned.safetensors").touch()
        mt.load(other)


def test_a_dequantised_model_can_be_trained():
    model = packed_pair("llama")[1].dequantize()
    assert all(weight.requires_grad for weight in model.parameters())


def every_format():
    _, model = packed_pair(
        "qwen3_moe", num_hidden_layers=1, num_experts=4, tie_word_embeddings=True
    )
    layer = model.model.layers[0]
    for module, name, *format_ in [
        (layer.self_attn.q_proj, "weight", "symmetric", 6, 16),
        (layer.self_attn.k_proj, "weight", "iq4"),
        (layer.self_attn.v_proj, "weight", "mxfp4"),
        (layer.mlp.gate, "weight", "affine", 8, 64),
        (layer.mlp.experts, "gate_up_proj", "nvfp4", 4, 16),
    ]:
        packed = random_packed(getattr(module, name).shape, *format_)
        set_parameter(module, name, as_parameter(packed, model.dtype))
    return model


def test_every_format_is_saved_even_twice_and_in_another_dtype(tmp_path):
    assert_loads_alike(every_format(), tmp_path)
    assert_loads_alike(mt.load(tmp_path, device="cpu", dtype=torch.bfloat16), tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())["quantization"]
    assert (stored["metaltile_format"], stored["bits"], stored["mode"]) == (1, 4, "affine")
    assert stored["model.layers.0.self_attn.k_proj"]["mode"] == "iq4"


@torch.no_grad()
def test_format_1_still_loads():
    """The folder is `every_format`, saved, and the other file one of its layers, pickled."""
    kept = torch.load(FIXTURE / "expected.pt", weights_only=False)
    assert_close(mt.load(FIXTURE, device="cpu")(kept["ids"]).logits, kept["logits"], 1e-4)
    assert_close(kept["layer"](torch.eye(64)), kept["values"].T)
    kept["layer"].load_state_dict(kept["state"])
    assert_close(kept["layer"].weight.dequantize(), kept["values"])


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_transformers_alone_refuses_the_folder(family, tmp_path):
    packed_pair(family)[1].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_model_that_could_not_be_loaded_again_is_not_saved(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(transformers.Starcoder2Config(**COMMON))
    mt.quantize(model)
    with pytest.raises(ValueError, match=r"Starcoder2ForCausalLM.*torch\.save"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())

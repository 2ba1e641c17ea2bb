"""Small models whose widths can be packed, and how to compare what loads with them."""

import json

import torch
from safetensors.torch import load_file, save_file

from torch_metaltile.nn.packed import PackedWeight, stored

from ..models import FAMILIES, assert_close, build, tokens

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
WIDER = {
    "shared_expert_intermediate_size": 64,
    "moe_intermediate_size": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def small(family, **changes):
    own = FAMILIES[family][1]
    settings = SIZES | {key: value for key, value in WIDER.items() if key in own}
    if "linear_key_head_dim" in own:
        settings["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
        } | ({"mrope_section": [2, 1, 1]} if "3_5" in family else {})
        settings["full_attention_interval"] = 2
    if family == "qwen2":
        settings["head_dim"] = 16  # MLX and llama.cpp take it to be the width over the heads
    if family == "gemma3":
        settings |= {"query_pre_attn_scalar": 32, "sliding_window_pattern": 2}
    return build(family, **settings | changes)


@torch.no_grad()
def assert_same_logits(model, expected, bound=2e-5):
    ids = tokens(length=12)
    assert_close(model(ids.to(model.device)).logits, expected(ids).logits, bound)


def packed_weights(model):
    """By the parameter's name."""
    weights = model.named_parameters()
    return {name: stored(weight) for name, weight in weights if isinstance(weight, PackedWeight)}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, change):
    """`change` alters the dict in place, or returns another."""
    file = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    result = change(tensors)
    tensors = result if isinstance(result, dict) else tensors
    save_file({name: value.contiguous() for name, value in tensors.items()}, file, {"format": "pt"})

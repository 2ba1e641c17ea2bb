"""Writes the models of architectures.py as llama.cpp's converter would.

check_llama_cpp.py checks that with llama.cpp.
"""

import math
import re

import gguf
import numpy as np
import torch

from .gguf_files import NAMES, write

ARCHITECTURES = {
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "olmo3": "olmo2",
    "mixtral": "llama",
}
MODULES = NAMES | {
    "model.embedding_norm": "token_embd_norm",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)},
    "post_self_attn_layernorm": "post_attention_norm",
    "post_mlp_layernorm": "post_ffw_norm",
    "router.proj": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.gate_up_proj": "ffn_up",
    **{f"mlp.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.out_proj": "attn_output",
    **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    **{f"feed_forward.w{n}": f"ffn_{x}" for n, x in enumerate(("gate", "down", "up"), 1)},
    **{f"conv.{x}": f"shortconv.{x}" for x in ("conv", "in_proj", "out_proj")},
}
TENSORS = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}
# Each key has the first of these settings that the config has.
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "shortconv.l_cache": "conv_L_cache",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}


def _settings(model):
    """The keys, and the tensors that hold settings."""
    config, layers, tensors = model.config, model.model.layers, {}
    kind, settings = config.model_type, config.to_dict()
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {
        key: next((settings[name] for name in names.split() if name in settings), None)
        for key, names in KEYS.items()
    }
    keys["rope.freq_base"] = float(rope["rope_theta"])
    keys["rope.dimension_count"] = int(settings["head_dim"] * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = "yarn", rope["factor"]
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope":
        short = config.original_max_position_embeddings
        keys["rope.scaling.attn_factor"] = math.log(config.max_position_embeddings, short) ** 0.5
        tensors = {f"rope_factors_{x}.weight": rope[f"{x}_factor"] for x in ("long", "short")}
    if kind in ("gemma4_text", "olmo3"):
        keys["attention.sliding_window_pattern"] = ["sliding" in x for x in config.layer_types]
    if kind == "gpt_oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    if kind == "lfm2":
        keys["feed_forward_length"] = layers[0].feed_forward.w1.out_features
        heads = config.num_key_value_heads
        keys["attention.head_count_kv"] = [heads * (x != "conv") for x in config.layer_types]
    if kind == "gemma4_text":
        each = [config.per_layer_config[n] for n in range(len(layers))]
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            keys[key], keys[f"{key}_swa"] = each[-1].head_dim, each[0].head_dim
        keys["attention.head_count_kv"] = [layer.num_key_value_heads for layer in each]
        keys["feed_forward_length"] = [layer.mlp.up_proj.out_features for layer in layers]
        keys["rope.freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
        half = each[-1].head_dim // 2
        turning = int(half * rope["partial_rotary_factor"])
        tensors = {"rope_freqs.weight": [1.0] * turning + [1e30] * (half - turning)}
    keys = {key: value for key, value in keys.items() if value is not None}
    return keys, {name: np.float32(values) for name, values in tensors.items()}


def _views(architecture, name, weight):
    """The names in the file of a parameter, each with a view of what it holds."""
    if name in TENSORS:
        return {TENSORS[name]: weight}
    if found := re.fullmatch(r"mlp\.experts\.(\w+)_proj(_bias)?", name):
        kinds, ending = found[1].split("_"), "bias" if found[2] else "weight"
        parts = weight.chunk(len(kinds), 1)
        if architecture == "gpt-oss":
            rows = weight if found[2] else weight.mT
            parts = [rows[:, n :: len(kinds)] for n in range(len(kinds))]
        return {f"ffn_{x}_exps.{ending}": part for x, part in zip(kinds, parts, strict=True)}
    module, _, ending = name.rpartition(".")
    is_before_mlp = architecture in ("phi3", "glm4", "llama", "granite", "smollm3")
    stored = "ffn_norm" if is_before_mlp and "post_attention" in name else MODULES[module]
    return {f"{stored}.{ending}": weight.squeeze()}


def save(model, path, kind=None, keys=None):
    """With `kind`, the model's matrices get the values that the file has at that type."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    own, tensors = _settings(model)
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        layer = re.match(r"model\.layers\.(\d+)\.(.*)", name)
        prefix, name = (f"blk.{layer[1]}.", layer[2]) if layer else ("", name)
        for key, view in _views(architecture, name, weight).items():
            data, stored = view.contiguous().numpy(), None
            if kind and view.dim() > 1 and not re.search(r"\.conv\.|gate_inp|bias", key):
                stored = gguf.GGMLQuantizationType[kind]
                data = gguf.quantize(data, stored)
                view.copy_(torch.from_numpy(gguf.dequantize(data, stored)))
            if architecture in ("llama", "granite", "smollm3") and re.match(r"attn_[qk]\.", key):
                halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
                data = halves.swapaxes(1, 2).reshape(data.shape)
            if architecture == "gemma2" and key.endswith("norm.weight"):
                data = data + 1
            tensors[prefix + key] = data, stored
    own = {f"{architecture}.{key}": value for key, value in own.items()}
    write(path, architecture, own | (keys or {"tokenizer.ggml.model": "none"}), tensors)

"""Writes a model as llama.cpp's converter would. check_llama_cpp.py checks that with llama.cpp."""

import copy
import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
}
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


def keys_of(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(config.head_dim * rope.get("partial_rotary_factor", 1)),
    }
    optional = {
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    keys |= {key: getattr(config, name, None) for key, name in optional.items()}
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if keys["ssm.state_size"]:
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["full_attention_interval"] = config.layer_types.index("full_attention") + 1
    if config.model_type.startswith("qwen3_5"):
        keys["rope.dimension_sections"] = [*rope.get("mrope_section", [11, 11, 10]), 0]
    if config.model_type == "gemma3_text" and "full_attention" in config.layer_types[:5]:
        keys["attention.sliding_window_pattern"] = config.layer_types.index("full_attention") + 1
    architecture = ARCHITECTURES[config.model_type]
    return {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}


def _tiled(config, name, weight):
    """Value head h * R + j goes to j * Hk + h."""
    heads, count = config.linear_num_key_heads, config.linear_num_value_heads
    if "out_proj" in name:
        return weight.unflatten(1, (heads, count // heads, -1)).transpose(1, 2).flatten(1)
    start = 2 * heads * config.linear_key_head_dim if re.search("qkv|conv1d", name) else 0
    values = weight[start:].unflatten(0, (heads, count // heads, -1)).transpose(0, 1).flatten(0, 2)
    return torch.cat([weight[:start], values])


def _moved(config, name, weight):
    """The names in the file, and the values there, of a parameter whose numbers do not change."""
    architecture = ARCHITECTURES[config.model_type]
    layer = re.match(r"model\.layers\.(\d+)\.(.*)", name)
    prefix, name = (f"blk.{layer[1]}.", layer[2]) if layer else ("", name)
    if architecture == "llama" and re.search("[qk]_proj", name):
        weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if architecture.startswith("qwen35") and re.search(r"linear_attn\.(?!norm)", name):
        weight = _tiled(config, name, weight)
    if name.endswith("in_proj_qkvz.weight"):
        heads, key = config.linear_num_key_heads, config.linear_key_head_dim
        value = config.linear_num_value_heads // heads * config.linear_value_head_dim
        parts = weight.unflatten(0, (heads, -1)).split([key, key, value, value], 1)
        *qkv, z = (part.flatten(0, 1) for part in parts)
        found = {"attn_qkv.weight": torch.cat(qkv), "attn_gate.weight": z}
    elif name.endswith("gate_up_proj"):
        found = dict(
            zip(("ffn_gate_exps.weight", "ffn_up_exps.weight"), weight.chunk(2, 1), strict=True)
        )
    elif name.endswith(("experts.down_proj", "A_log", "dt_bias")):
        ending = {"j": "ffn_down_exps.weight", "g": "ssm_a", "s": "ssm_dt.bias"}
        found = {ending[name[-1]]: weight}
    else:
        module, _, kind = name.rpartition(".")
        stored = NAMES[module]
        if stored == "post_attention_norm" and not re.match("gemma|qwen3(5|next)", architecture):
            stored = "ffn_norm"
        found = {f"{stored}.{kind}": weight.squeeze()}
    return {prefix + key: value.contiguous() for key, value in found.items()}


def tensors_of(model):
    config, tensors = model.config, {}
    adds_one = re.match("gemma|qwen3_(5|next)", config.model_type)
    for name, weight in model.named_parameters():
        for key, value in _moved(config, name, weight.detach().float()).items():
            if adds_one and key.endswith("norm.weight") and "ssm_norm" not in key:
                value = value + 1
            tensors[key] = (-value.exp() if key.endswith("ssm_a") else value).numpy()
    if config.rope_parameters.get("rope_type") == "llama3":
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        plain = config.rope_parameters["rope_theta"] ** -exponents
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    return tensors


def write(path, architecture, keys, tensors, **split):
    """A tensor is an array of floats, or a pair of its blocks and their type."""
    writer = gguf.GGUFWriter(path, architecture, **split)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in keys.items():
        adders[type(value)](key, value)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(shape, kind, seed=0):
    """The library encodes no K or IQ type, but any bytes are blocks if their scales are tame."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = generator.integers(119, 123, len(blocks))
    elif kind == Type.NVFP4:
        blocks[:, :4] &= 127
    elif kind == Type.IQ1_M:
        blocks[:, -1] = blocks[:, -1] & 15 | 0x10
    else:
        at_end = kind.name in ("Q2_K", "Q3_K", "Q6_K", "TQ1_0", "TQ2_0")
        halves = 2 if kind.name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
        place = slice(size - 2 * halves, None) if at_end else slice(2 * halves)
        blocks[:, place] = np.ones(halves, np.float16).view(np.uint8)
        spread = gguf.dequantize(blocks, kind).std()
        scales = generator.uniform(0.05, 0.15, (len(blocks), halves)) / spread
        scales *= generator.choice([-1, 1], scales.shape)
        blocks[:, place] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def quantised(tensors, choose):
    """Gives each matrix the type that `choose(name)` names, if its width allows."""
    result = dict(tensors)
    for seed, (name, value) in enumerate(tensors.items()):
        kind = Type[choose(name)]
        is_matrix = value.ndim > 1 and not re.search("conv1d|gate_inp", name)
        if is_matrix and value.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            encodes = "_K" not in kind.name and "IQ" not in kind.name
            blocks = (
                gguf.quantize(value, kind) if encodes else random_blocks(value.shape, kind, seed)
            )
            result[name] = blocks, kind
    return result


def decoded(model, tensors):
    """A copy of the model, with the values that the library decodes from the quantised tensors."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        places = torch.arange(weight.numel()).view(weight.shape)
        for key, place in _moved(model.config, name, places).items():
            if isinstance(tensors[key], tuple):
                weight.data.view(-1)[place] = torch.from_numpy(gguf.dequantize(*tensors[key]))
    return model


def save(model, path, choose=None, keys=None, **split):
    """Returns the dense model that the file stands for."""
    tensors = quantised(tensors_of(model), choose) if choose else tensors_of(model)
    keys = keys_of(model.config) | (keys or {"tokenizer.ggml.model": "none"})
    write(path, ARCHITECTURES[model.config.model_type], keys, tensors, **split)
    return decoded(model, tensors) if choose else model


def vocabulary_of(tokenizer, pre):
    """The keys of a byte-level tokenizer."""
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    added = {token["id"]: 3 if token["special"] else 4 for token in state["added_tokens"]}
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer))),
        "token_type": [added.get(number, 1) for number in range(len(tokenizer))],
        "merges": [" ".join(pair) for pair in state["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys["tokenizer.chat_template"] = tokenizer.chat_template
    return {key: value for key, value in keys.items() if value is not None}

"""For each of llama.cpp's architectures: transformers' config, and what the converter changed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..checkpoint import bad
from .blocks import shape_of
from .file import REQUIRED, File

Settings = dict[str, Any]
FREQUENCIES = "rope_freqs.weight"
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
# The tensors that go into the config.
ROPE_TENSORS = FREQUENCIES, _SHORT, _LONG


@dataclass(frozen=True)
class Keys:
    """The keys under an architecture's name."""

    file: File
    architecture: str

    def __call__(self, key: str, kind: type = int, default: Any = REQUIRED) -> Any:
        return self.file.get(f"{self.architecture}.{key}", kind, default)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.file.tensors)

    def per_layer(self, key: str, default: Any = REQUIRED) -> list[int]:
        """A key that has one number for all layers, or one for each."""
        value = self(key, object, default)
        return value if isinstance(value, list) else [self(key, int, default)] * self.layers

    def divisors(self, name: str, count: int) -> np.ndarray:
        """A tensor with a divisor for each of RoPE's frequencies."""
        if name not in self.file.tensors:
            raise bad(self.file.path, f"the tensor {name} is missing")
        path, tensor = self.file.tensors[name]
        if shape_of(tensor) != (count,) or tensor.data.dtype.kind != "f":
            raise bad(path, f"{name} has shape {list(shape_of(tensor))}, and needs {[count]}")
        return tensor.data.astype(np.float64)

    @property
    def layers(self) -> int:
        """The count in the file includes the layers that draft further tokens."""
        return int(self("block_count") - self("nextn_predict_layers", int, 0))

    @property
    def head_dim(self) -> int:
        usual = self("embedding_length") // self("attention.head_count")
        return int(self("attention.key_length", int, usual))


def _common(keys: Keys) -> Settings:
    if not keys("attention.causal", bool, True):
        raise bad(keys.file.path, "its attention is not causal, so it is no language model")
    heads = keys("attention.head_count")
    return {
        "hidden_size": keys("embedding_length"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(keys.per_layer("attention.head_count_kv", heads)),
        "head_dim": keys.head_dim,
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in keys.file.tensors,
    }


def _rope(keys: Keys, theta: float = 10000.0) -> Settings:
    theta, kind = keys("rope.freq_base", float, theta), keys("rope.scaling.type", str, "linear")
    factor = keys("rope.scaling.factor", float, keys("rope.scale_linear", float, 1.0))
    rope: Settings = {"rope_type": "default", "rope_theta": theta}
    if FREQUENCIES in keys.file.tensors:
        return rope | _divided_frequencies(keys, theta)
    if kind == "none" or factor in (0, 1):
        return rope
    if kind not in ("linear", "yarn"):
        raise bad(keys.file.path, f"its scaling of RoPE, {kind!r}, is unknown")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        context = keys("rope.scaling.original_context_length", int, keys("context_length"))
        rope["original_max_position_embeddings"] = context
        optional = {"beta_fast": "beta_fast", "beta_slow": "beta_slow"}
        for name, key in (optional | {"attention_factor": "attn_factor"}).items():
            if value := keys(f"rope.scaling.yarn_{key}", float, 0):
                rope[name] = value
    return rope


def _divided_frequencies(keys: Keys, theta: float) -> Settings:
    """Llama 3's scaling is stored as its result, a divisor for each frequency."""
    half = keys.head_dim // 2
    divisors = keys.divisors(FREQUENCIES, half)
    if (divisors == 1).all():
        return {}
    wavelengths = 2 * math.pi * theta ** (np.arange(half) / half)
    factor = float(divisors.max())
    between = (divisors > 1) & (divisors < factor)
    if between.any():
        kept = (factor / divisors[between] - 1) / (factor - 1)
        context = round(float(np.median(wavelengths[between] * (1 + 3 * kept))))
        kept = np.clip((context / wavelengths - 1) / 3, 0, 1)
        if np.allclose(divisors, 1 / ((1 - kept) / factor + kept), rtol=1e-4):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": context,
            }
    # With two equal lists, this type is any set of divisors.
    return {
        "rope_type": "longrope",
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": keys("context_length"),
    }


def _mlp(keys: Keys) -> Settings:
    return {"intermediate_size": keys("feed_forward_length")}


def _plain_rope(keys: Keys) -> Settings:
    return {"rope_parameters": _rope(keys)}


def _attention_bias(keys: Keys) -> Settings:
    return {"attention_bias": keys.has_tensor(".attn_q.bias")}


def _biases(keys: Keys) -> Settings:
    return _attention_bias(keys) | {"mlp_bias": keys.has_tensor(".ffn_up.bias")}


def _routing(keys: Keys) -> Settings:
    return {
        "num_local_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
    }


def _llama(keys: Keys) -> Settings:
    """Mistral's and Mixtral's files have this architecture too."""
    if keys("expert_count", int, 0) > 1:
        window = keys("attention.sliding_window", int, 0) or None
        return _routing(keys) | {"model_type": "mixtral", "sliding_window": window}
    if window := keys("attention.sliding_window", int, 0):
        return {"model_type": "mistral", "sliding_window": window}
    return _biases(keys)


def _experts(keys: Keys) -> Settings:
    settings = {
        "num_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
        "norm_topk_prob": keys("expert_weights_norm", bool, True),
    }
    dense = [n for n in range(keys.layers) if f"blk.{n}.ffn_up.weight" in keys.file.tensors]
    return settings | (_mlp(keys) | {"mlp_only_layers": dense} if dense else {})


def _shared_expert(keys: Keys) -> Settings:
    return {"shared_expert_intermediate_size": keys("expert_shared_feed_forward_length")}


def _hybrid(keys: Keys) -> Settings:
    value_heads = keys("ssm.time_step_rank")
    rope = _rope(keys) | {"partial_rotary_factor": keys("rope.dimension_count") / keys.head_dim}
    if sections := keys("rope.dimension_sections", list, None):
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    full = (f"blk.{n}.attn_k.weight" in keys.file.tensors for n in range(keys.layers))
    return {
        "layer_types": ["full_attention" if each else "linear_attention" for each in full],
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys("ssm.inner_size") // value_heads,
        "rope_parameters": rope,
    }


def _windows(keys: Keys, period: int) -> Settings:
    """Unless the file says otherwise, the last layer of each `period` has no window."""
    window = keys("attention.sliding_window", int, 0)
    pattern = keys("attention.sliding_window_pattern", object, period if window else 1)
    if not isinstance(pattern, list):
        pattern = [not pattern or (n + 1) % pattern for n in range(keys.layers)]
    return {
        "sliding_window": window or keys("context_length"),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in pattern],
    }


def _gemma2(keys: Keys) -> Settings:
    # No key has the queries' scale. Like llama.cpp, know the 27B model by its 46 layers.
    wide = keys("embedding_length") // keys("attention.head_count")
    return {
        "sliding_window": keys("attention.sliding_window", int, 4096),
        "query_pre_attn_scalar": wide if keys.layers == 46 else keys.head_dim,
        "attn_logit_softcapping": keys("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys("final_logit_softcapping", float, 30.0),
    }


def _gemma3(keys: Keys) -> Settings:
    local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", float, 10000.0)}
    # No key has the queries' scale. Like llama.cpp, know the 27B model by its 62 layers.
    wide = keys("embedding_length") // keys("attention.head_count")
    return _windows(keys, 6) | {
        "rope_parameters": {"full_attention": _rope(keys, 1e6), "sliding_attention": local},
        "query_pre_attn_scalar": wide if keys.layers == 62 else keys.head_dim,
        "final_logit_softcapping": keys("final_logit_softcapping", float, 0) or None,
    }


def _gemma4(keys: Keys) -> Settings:
    settings, tensors = _windows(keys, 6), keys.file.tensors
    sliding, full = (settings["layer_types"].index(f"{x}_attention") for x in ("sliding", "full"))
    heads, widths = keys.per_layer("attention.head_count_kv"), keys.per_layer("feed_forward_length")
    # The channels that RoPE leaves alone have a huge divisor.
    divisors = keys.divisors(FREQUENCIES, keys.head_dim // 2)
    turning = int((divisors == 1).sum())
    if (divisors[turning:] < 1e20).any():
        raise bad(keys.file.path, f"its scaling of RoPE, in {FREQUENCIES}, is unknown")
    wide = {"rope_type": "proportional", "rope_theta": keys("rope.freq_base", float, 1e6)}
    local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", float, 10000.0)}
    if table := tensors.get("per_layer_token_embd.weight"):
        settings["vocab_size_per_layer_input"] = shape_of(table[1])[0]
    if keys("expert_count", int, 0):
        settings |= {
            "enable_moe_block": True,
            "num_experts": keys("expert_count"),
            "top_k_experts": keys("expert_used_count"),
            "moe_intermediate_size": keys("expert_feed_forward_length"),
        }
    return settings | {
        "head_dim": keys("attention.key_length_swa"),
        "global_head_dim": keys.head_dim,
        "num_key_value_heads": heads[sliding],
        "num_global_key_value_heads": heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": keys("attention.shared_kv_layers", int, 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input", int, 0),
        "final_logit_softcapping": keys("final_logit_softcapping", float, 0) or None,
        "rope_parameters": {
            "full_attention": wide | {"partial_rotary_factor": turning / len(divisors)},
            "sliding_attention": local,
        },
    }


def _gpt_oss(keys: Keys) -> Settings:
    rope = _rope(keys, 150000.0)
    # No key says that the ends of its YaRN's ramp are not rounded.
    rope |= {"truncate": False} if rope["rope_type"] == "yarn" else {}
    width = keys("expert_feed_forward_length")
    return _windows(keys, 2) | {"rope_parameters": rope, "intermediate_size": width}


def _partial_rope(keys: Keys) -> Settings:
    share = keys("rope.dimension_count") / keys.head_dim
    return {"rope_parameters": _rope(keys) | {"partial_rotary_factor": share}}


def _phi3(keys: Keys) -> Settings:
    settings = _partial_rope(keys)
    context = keys("rope.scaling.original_context_length", int, keys("context_length"))
    if _SHORT in keys.file.tensors or _LONG in keys.file.tensors:
        count = keys("rope.dimension_count") // 2
        settings["rope_parameters"] |= {
            "rope_type": "longrope",
            "short_factor": keys.divisors(_SHORT, count).tolist(),
            "long_factor": keys.divisors(_LONG, count).tolist(),
            "factor": keys("context_length") / context,
            "attention_factor": keys("rope.scaling.attn_factor", float, 1.0),
            "original_max_position_embeddings": context,
        }
    window = keys("attention.sliding_window", int, 0) or None
    return settings | {"original_max_position_embeddings": context, "sliding_window": window}


def _glm4(keys: Keys) -> Settings:
    if any(keys("rope.dimension_sections", list, [])):
        raise bad(keys.file.path, "its architecture, a GLM-4V with reordered heads, is unknown")
    return _partial_rope(keys)


def _glm4_moe(keys: Keys) -> Settings:
    return {
        "n_routed_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
        "n_shared_experts": keys("expert_shared_count"),
        "first_k_dense_replace": keys("leading_dense_block_count", int, 0),
        "routed_scaling_factor": keys("expert_weights_scale", float, 1.0),
        "norm_topk_prob": keys("expert_weights_norm", bool, False),
        "n_group": keys("expert_group_count", int, 1),
        "topk_group": keys("expert_group_used_count", int, 1),
        "use_qk_norm": keys.has_tensor(".attn_q_norm.weight"),
    }


def _granite(keys: Keys) -> Settings:
    if not keys("rope.scaling.finetuned", bool, True):
        raise bad(keys.file.path, "its architecture, a Granite without RoPE, is unknown")
    return {
        "embedding_multiplier": keys("embedding_scale", float, 1.0),
        "residual_multiplier": keys("residual_scale", float, 1.0),
        "attention_multiplier": keys("attention.scale", float, keys.head_dim**-0.5),
        "logits_scaling": keys("logit_scale", float),
    }


def _olmo(keys: Keys) -> Settings:
    """OLMo 3's files have OLMo 2's architecture, with a window."""
    rope = _rope(keys)
    if not keys("attention.sliding_window", int, 0):
        return {"rope_parameters": rope}
    local = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    ropes = {"full_attention": rope, "sliding_attention": local}
    return _windows(keys, 4) | {"model_type": "olmo3", "rope_parameters": ropes}


def _lfm2(keys: Keys) -> Settings:
    if keys("attention.sliding_window", int, 0):
        raise bad(keys.file.path, "its architecture, an LFM2 with a window, is unknown")
    heads = keys.per_layer("attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if each else "conv" for each in heads],
        "conv_L_cache": keys("shortconv.l_cache"),
        "norm_eps": keys("attention.layer_norm_rms_epsilon", float),
        "block_auto_adjust_ff_dim": False,
    }


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # Each gives some of the config.
    readers: tuple[Callable[[Keys], Settings], ...]
    # In each head of the queries and keys, RoPE's pairs of rows are neighbours.
    interleaves_heads: bool = False
    # A norm holds its whole scale, where transformers holds the difference from 1.
    adds_one_to_norms: bool = False
    # Linear attention's value heads go round the key heads, and are not grouped by them.
    tiles_value_heads: bool = False

    def settings(self, keys: Keys) -> Settings:
        settings: Settings = {"model_type": self.model_type}
        for reader in (_common, *self.readers):
            settings |= reader(keys)
        return settings


_QWEN3_5 = Architecture(
    "qwen3_5_text", (_hybrid, _attention_bias, _mlp), adds_one_to_norms=True, tiles_value_heads=True
)
_HYBRID_EXPERTS = (_hybrid, _attention_bias, _experts, _shared_expert)

# By `general.architecture`. The gguf library knows each one's names for the tensors.
ARCHITECTURES = {
    "llama": Architecture("llama", (_plain_rope, _mlp, _llama), interleaves_heads=True),
    "qwen2": Architecture("qwen2", (_plain_rope, _mlp)),
    "qwen3": Architecture("qwen3", (_plain_rope, _attention_bias, _mlp)),
    "qwen3moe": Architecture("qwen3_moe", (_plain_rope, _attention_bias, _experts)),
    "qwen3next": Architecture("qwen3_next", _HYBRID_EXPERTS, adds_one_to_norms=True),
    "qwen35": _QWEN3_5,
    "qwen35moe": replace(_QWEN3_5, model_type="qwen3_5_moe_text", readers=_HYBRID_EXPERTS),
    "gemma2": Architecture("gemma2", (_plain_rope, _gemma2, _mlp), adds_one_to_norms=True),
    "gemma3": Architecture("gemma3_text", (_gemma3, _mlp), adds_one_to_norms=True),
    "gemma4": Architecture("gemma4_text", (_gemma4,)),
    "gpt-oss": Architecture("gpt_oss", (_gpt_oss, _routing, _attention_bias)),
    "phi3": Architecture("phi3", (_phi3, _mlp)),
    "glm4": Architecture("glm4", (_glm4, _attention_bias, _mlp)),
    "glm4moe": Architecture("glm4_moe", (_partial_rope, _glm4_moe, _attention_bias, _mlp)),
    "granite": Architecture(
        "granite", (_plain_rope, _granite, _biases, _mlp), interleaves_heads=True
    ),
    "olmo2": Architecture("olmo2", (_olmo, _attention_bias, _mlp)),
    "smollm3": Architecture("smollm3", (_plain_rope, _biases, _mlp), interleaves_heads=True),
    "lfm2": Architecture("lfm2", (_plain_rope, _lfm2, _mlp)),
}

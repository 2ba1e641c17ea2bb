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


@dataclass(frozen=True)
class Keys:
    """The keys under an architecture's name."""

    file: File
    architecture: str

    def __call__(self, key: str, kind: type = int, default: Any = REQUIRED) -> Any:
        return self.file.get(f"{self.architecture}.{key}", kind, default)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.file.tensors)

    @property
    def layers(self) -> int:
        """The count in the file includes the layers that draft further tokens."""
        return int(self("block_count") - self("nextn_predict_layers", int, 0))

    @property
    def head_dim(self) -> int:
        usual = self("embedding_length") // self("attention.head_count")
        return int(self("attention.key_length", int, usual))


def _common(keys: Keys) -> Settings:
    heads = keys("attention.head_count")
    return {
        "hidden_size": keys("embedding_length"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys("attention.head_count_kv", int, heads),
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
    path, tensor = keys.file.tensors[FREQUENCIES]
    half = keys.head_dim // 2
    if shape_of(tensor) != (half,) or tensor.data.dtype.kind != "f":
        raise bad(path, f"{FREQUENCIES} has shape {list(shape_of(tensor))}, and needs {[half]}")
    divisors = tensor.data.astype(np.float64)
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


def _llama(keys: Keys) -> Settings:
    """Mistral's files have this architecture too."""
    if keys("expert_count", int, 0) > 1:
        raise bad(keys.file.path, "its architecture, a Llama with experts (Mixtral), is unknown")
    if window := keys("attention.sliding_window", int, 0):
        return {"model_type": "mistral", "sliding_window": window}
    return _attention_bias(keys) | {"mlp_bias": keys.has_tensor(".ffn_up.bias")}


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


def _gemma3(keys: Keys) -> Settings:
    window, layers = keys("attention.sliding_window", int, 0), keys.layers
    pattern = keys("attention.sliding_window_pattern", object, 6 if window else 1)
    if not isinstance(pattern, list):
        pattern = [not pattern or (n + 1) % pattern for n in range(layers)]
    local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", float, 10000.0)}
    # No key has the queries' scale. Like llama.cpp, know the 27B model by its 62 layers.
    wide = keys("embedding_length") // keys("attention.head_count")
    return {
        "sliding_window": window or keys("context_length"),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in pattern],
        "rope_parameters": {"full_attention": _rope(keys, 1e6), "sliding_attention": local},
        "query_pre_attn_scalar": wide if layers == 62 else keys.head_dim,
        "final_logit_softcapping": keys("final_logit_softcapping", float, 0) or None,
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
    "gemma3": Architecture("gemma3_text", (_gemma3, _mlp), adds_one_to_norms=True),
}

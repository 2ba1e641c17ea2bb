"""A small model of each further architecture, with widths that MLX and llama.cpp can pack."""

import copy

import pytest
import torch
import transformers

from ..models import COMMON

WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = WINDOW | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def rope(**more):
    """Never a default, which would hide a key that is not read."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0} | more}


LONG_ROPE = rope(
    rope_type="longrope",
    short_factor=[1 + n / 8 for n in range(8)],
    long_factor=[2.0 + n for n in range(8)],
) | {"original_max_position_embeddings": 256, "max_position_embeddings": 1024}
CONFIGS = {
    "gemma2": rope()
    | {"attn_implementation": "eager"}  # which alone has its soft cap
    | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma4": GEMMA4
    | {"model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"layer_types": WINDOW["layer_types"] * 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": COMMON["vocab_size"]},
    "gemma4_moe": GEMMA4
    | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    # The experts' down is square, as it is in the published models.
    "gpt_oss": WINDOW
    | rope(**YARN)
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
    | {"max_position_embeddings": 256},
    "phi3": rope(partial_rotary_factor=0.75),
    "glm4": rope(),
    "glm4_moe": rope()
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 1.5},
    "granite": rope()
    | {"embedding_multiplier": 3.0, "logits_scaling": 2.0}
    | {"residual_multiplier": 0.5, "attention_multiplier": 0.125},
    "olmo2": rope(),
    "olmo3": WINDOW
    | {"max_position_embeddings": 256}
    | {
        "rope_parameters": {
            "full_attention": rope(**YARN)["rope_parameters"],
            "sliding_attention": rope()["rope_parameters"],
        }
    },
    "smollm3": rope() | {"num_hidden_layers": 4},
    "lfm2": rope() | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 64},
    "mixtral": rope() | {"num_local_experts": 4},
}
each_architecture = pytest.mark.parametrize("name", CONFIGS)


def config_of(name, **changes):
    settings = {"model_type": name} | COMMON | {"intermediate_size": 128} | CONFIGS[name] | changes
    return transformers.AutoConfig.for_model(**copy.deepcopy(settings))


@torch.no_grad()
def randomised(model):
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.add_(torch.randn_like(value), alpha=0.2 if value.dim() == 1 else 0.1)
    return model.eval()


def model_of(name, **changes):
    return randomised(transformers.AutoModelForCausalLM.from_config(config_of(name, **changes)))

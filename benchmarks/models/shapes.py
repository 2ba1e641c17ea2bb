"""The models that are measured. Only SmolLM2 is downloaded; the others have random weights."""

import copy
from typing import Any

import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "eos_token_id": None, "pad_token_id": 0}
_SMALL = _QWEN3 | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "smollm2-135m": ("LlamaConfig", {"eos_token_id": None, "pad_token_id": 0}),
    "qwen3-0.6b": ("Qwen3Config", _SMALL),
    # Of an architecture that `patch` knows only by its structure.
    "unknown-0.6b": ("SeedOssConfig", _SMALL),
    "qwen3-8b": (
        "Qwen3Config",
        _QWEN3
        | {
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "num_hidden_layers": 36,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
        },
    ),
    "qwen3.5-0.8b": (
        "Qwen3_5TextConfig",
        _SMALL
        | {
            "vocab_size": 248320,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
        },
    ),
    "gemma4-small": (
        "Gemma4TextConfig",
        _SMALL
        | {
            "vocab_size": 262144,
            "num_hidden_layers": 12,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
        },
    ),
    "gpt-oss-small": (
        "GptOssConfig",
        _SMALL
        | {
            "vocab_size": 201088,
            "intermediate_size": 1024,
            "num_local_experts": 16,
            "num_hidden_layers": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
        },
    ),
    "phi3-small": (
        "Phi3Config",
        _SMALL
        | {"vocab_size": 32064, "hidden_size": 1536, "head_dim": 96, "num_hidden_layers": 12},
    ),
    "qwen3-30b-a3b-8-layers": (
        "Qwen3MoeConfig",
        _QWEN3
        | {
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "num_hidden_layers": 8,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
        },
    ),
}
SHAPES["qwen3-8b-12-layers"] = "Qwen3Config", SHAPES["qwen3-8b"][1] | {"num_hidden_layers": 12}
_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_experts": 16,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_TINY_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}


def build(shape: str, device: str, tiny: bool) -> Any:
    """The model of that name in SHAPES, in bfloat16 and in evaluation mode."""
    automatic = transformers.AutoModelForCausalLM
    if shape == "smollm2-135m" and not tiny:
        return automatic.from_pretrained(SMOLLM2, dtype=torch.bfloat16).to(device)
    name, sizes = SHAPES[shape]
    if tiny:
        sizes = sizes | _TINY | (_TINY_HYBRID if "linear_num_key_heads" in sizes else {})
    config = getattr(transformers, name)(**sizes)
    torch.manual_seed(0)
    with torch.device(device):
        model = automatic.from_config(config, dtype=torch.bfloat16).eval()
    # Gemma 4 learns its attention's scale in a norm. At 1, roundings would decide the result.
    for module in model.modules():
        if getattr(module, "scaling", None) == 1:
            torch.nn.init.constant_(module.q_norm.weight, module.head_dim**-0.5)
    return model


def twin(model: Any) -> Any:
    """A copy of the model that shares its weights."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})

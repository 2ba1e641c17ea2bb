"""The language models whose folders `mt.load` reads tensor by tensor, and how MLX holds each."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The parameters of a set of experts.
EXPERTS = ("gate_up_proj", "down_proj")


@dataclass(frozen=True)
class Layout:
    # MLX's name for `experts`: the module that holds their stacked projections.
    experts: str = "switch_mlp"
    # The name of a layer's `mlp` in a folder.
    mlp: str = "mlp"
    # Transformers holds experts as [E, in, out], with gate and up in turns, and with biases.
    interleaves_experts: bool = False
    # MLX holds a norm's whole scale, and transformers its difference from 1.
    adds_one_to_norms: bool = False
    # Transformers' implementation of attention, if its default will not do.
    attention: str | None = None


_PLAIN, _HYBRID = Layout(), Layout(adds_one_to_norms=True)

# By the `model_type` of the text's config.
LAYOUTS = {
    "gemma2": Layout(attention="eager"),  # sdpa would leave out its soft cap
    "gemma3_text": _PLAIN,
    "gemma4_text": Layout(experts="experts.switch_glu"),
    "glm4": _PLAIN,
    "glm4_moe": _PLAIN,
    "gpt_oss": Layout(experts="experts", interleaves_experts=True),
    "granite": _PLAIN,
    "lfm2": _PLAIN,
    "llama": _PLAIN,
    "mistral": _PLAIN,
    "mixtral": Layout(mlp="block_sparse_moe"),
    "olmo2": _PLAIN,
    "olmo3": _PLAIN,
    "phi3": _PLAIN,
    "qwen2": _PLAIN,
    "qwen3": _PLAIN,
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_moe": _PLAIN,
    "qwen3_next": _HYBRID,
    "smollm3": _PLAIN,
}


def is_router(path: str) -> bool:
    """Whether the module chooses experts."""
    return f".{path}".endswith((".gate", ".router", ".router.proj", ".shared_expert_gate"))


def holds_transposed(module: nn.Module, name: str) -> bool:
    """Whether the parameter is a stack of experts `[E, in, out]`, which is packed along `in`."""
    return name in EXPERTS and getattr(module, "is_transposed", False)


def shares_keys(config: "PreTrainedConfig", layer: int) -> bool:
    """Whether the layer attends to another's keys. A checkpoint may still hold its `k_proj`."""
    return 0 < config.num_hidden_layers - layer <= getattr(config, "num_kv_shared_layers", 0)


def is_convolution(name: str) -> bool:
    return name.endswith((".linear_attn.conv1d.weight", ".conv.conv.weight"))

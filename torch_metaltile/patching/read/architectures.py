"""The transformers architectures that `patch` fuses, and what their modules do not show."""

from dataclasses import dataclass, replace
from typing import Literal

from ...ops.norm import Rounding


@dataclass(frozen=True)
class Architecture:
    # The Python module that defines its classes.
    module: str
    rounding: Rounding = "llama"
    # Added to a norm's weight.
    weight_offset: float = 0.0
    # Which object holds the `sliding_window` that is passed to the attention function.
    window: Literal["module", "config"] | None = None
    # Each head of q_proj is a query and then a gate for the head's output.
    output_gate: bool = False
    # RoPE may leave the last channels of a head as they are.
    partial_rotary: bool = False
    # q_norm and k_norm are given [B, heads, T, D], and not [B, T, heads, D].
    norms_heads_first: bool = False


def _named(folder: str, like: Architecture) -> Architecture:
    return replace(like, module=f"transformers.models.{folder}.modeling_{folder}")


_LLAMA = Architecture("")
_QWEN = replace(_LLAMA, window="module")
_ZERO_CENTRED = replace(_LLAMA, rounding="gemma", weight_offset=1.0)
_HYBRID = replace(_ZERO_CENTRED, output_gate=True, partial_rotary=True)

ARCHITECTURES = (
    _named("llama", _LLAMA),
    _named("mistral", replace(_LLAMA, window="config")),
    _named("qwen2", _QWEN),
    _named("qwen3", _QWEN),
    _named("qwen3_moe", _QWEN),
    _named("qwen3_next", _HYBRID),
    _named("qwen3_5", _HYBRID),
    _named("qwen3_5_moe", _HYBRID),
    _named("gemma3", replace(_ZERO_CENTRED, window="module", norms_heads_first=True)),
)

_BY_MODULE = {architecture.module: architecture for architecture in ARCHITECTURES}


def architecture_of(cls: type) -> Architecture | None:
    """The architecture whose Python module defines the class. A copy of that code has none."""
    return _BY_MODULE.get(cls.__module__)

"""Models that also take images or sound: what belongs to the prompt alone, and to no step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

_TOKEN_TYPES = frozenset(("token_type_ids", "mm_token_type_ids"))


@dataclass(frozen=True)
class Media:
    # The arguments that change nothing in a step. Transformers drops these for any model.
    arguments: frozenset[str] = frozenset(MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL)
    # Whether its own `prepare_inputs_for_generation` does no more than drop some of those.
    only_drops: bool = False
    # Whether positions are `[axes, batch, tokens]`, of which RoPE takes the last three axes.
    has_axes: bool = False
    # What each prompt sets on the model, and a step that is given its positions does not read.
    attributes: frozenset[str] = frozenset()


def _with(*names: str) -> frozenset[str]:
    return Media.arguments | frozenset(names)


_QWEN = Media(
    _with("mm_token_type_ids", "image_grid_thw", "video_grid_thw"),
    has_axes=True,
    attributes=frozenset(("rope_deltas",)),
)
_GEMMA4 = _with(
    "mm_token_type_ids",
    "image_position_ids",
    "video_position_ids",
    "num_frames_per_video",
    "per_layer_inputs",
)
_KNOWN = {
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma3": Media(_with("token_type_ids"), only_drops=True),
    "gemma4": Media(_GEMMA4, only_drops=True),
}
_BY_MODULE = {f"transformers.models.{name}.modeling_{name}": _KNOWN[name] for name in _KNOWN}


def media_of(model: nn.Module) -> Media:
    """A subclass, or a copy of the code, may do anything with its arguments."""
    return _BY_MODULE.get(type(model).__module__, Media())


def is_text(extras: Mapping[str, Any]) -> bool:
    """Whether these arguments of a prompt could as well be left out."""
    return all(
        not value.any()
        if name in _TOKEN_TYPES and isinstance(value, Tensor)
        else isinstance(value, dict) and not value
        for name, value in extras.items()
    )

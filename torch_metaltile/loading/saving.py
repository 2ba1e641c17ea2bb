"""What `save_pretrained` writes for a packed model: an MLX folder, as docs/quantized.md says."""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from ..nn.packed import stored
from ..ops.packed_format import Packed
from ..patching.read.architectures import architecture_of
from .mlx_names import GLOBAL_SCALE, VERSION, VERSION_KEY, to_mlx


def _tensors_of(path: str, packed: Packed) -> dict[str, Tensor]:
    tensors = {f"{path}.weight": packed.codes.view(torch.uint32), f"{path}.scales": packed.scales}
    if packed.offsets is not None:
        tensors[f"{path}.biases"] = packed.offsets
    if packed.factor is not None:
        tensors[f"{path}.global_scale"] = packed.factor * GLOBAL_SCALE
    return tensors


def _apart(value: Tensor | Packed, is_half: bool) -> Tensor | Packed:
    """A half of the experts' gate and up is copied, to the host, where there is room."""
    if not is_half:
        return value
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True).contiguous()
    return value.map_rows(lambda part: part.to("cpu", copy=True).contiguous())


def quantization_of(formats: dict[str, Packed]) -> dict[str, Any]:
    """The config's `quantization`: the commonest format, and each module that has another."""
    described = {
        path: (("group_size", packed.group_size), ("bits", packed.bits), ("mode", packed.kind))
        for path, packed in formats.items()
    }
    ((commonest, _),) = Counter(described.values()).most_common(1)
    others = {path: dict(each) for path, each in described.items() if each != commonest}
    for path, packed in formats.items():
        if packed.factor is not None:
            others[path] = dict(described[path], global_scale=True)
    return dict(commonest) | {VERSION_KEY: VERSION} | others


def _period(layer_types: list[str]) -> int:
    """MLX knows the layers of full attention only as every nth."""
    full = "full_attention"
    return layer_types.index(full) + 1 if full in layer_types else len(layer_types) + 1


def _keys_for_mlx(config: PreTrainedConfig) -> dict[str, Any]:
    """What mlx-lm reads under other names than transformers writes, or silently does without."""
    keys: dict[str, Any] = {}
    rope = getattr(config, "rope_parameters", None) or {}
    if "full_attention" in rope:
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        keys["sliding_window_pattern"] = _period(config.layer_types)
        rope = rope["full_attention"]
    keys |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default":
        keys["rope_scaling"] = dict(rope)
    if hasattr(config, "linear_num_key_heads"):
        keys["full_attention_interval"] = _period(config.layer_types)
    if hasattr(config, "num_experts"):
        keys["num_experts"] = config.num_experts
    return keys


def has_adapters(model: PreTrainedModel) -> bool:
    return any(hasattr(module, "base_layer") for module in model.modules())


def _beside_a_vision_tower(name: str) -> str:
    """The name that mlx-lm reads in a Gemma 3 that has one."""
    name = re.sub(r"^model\.language_model\.", "language_model.model.", name)
    return re.sub(r"^lm_head\.", "language_model.lm_head.", name).removeprefix("model.")


def prepare_to_save(model: PreTrainedModel) -> dict[str, Tensor]:
    """The folder's tensors. It also brings the model's config up to date with them."""
    config = model.config
    if has_adapters(model):
        raise ValueError(
            "save_pretrained: this packed model has adapters. Save them with the PEFT model's "
            "save_pretrained, or first call its merge_and_unload() or unload()"
        )
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config.get_text_config()), None)
    if causal is None or architecture_of(causal) is None or not hasattr(model, "lm_head"):
        raise ValueError(
            f"save_pretrained: mt.load could not read a packed {type(model).__name__}, as it reads "
            f"only language models of the architectures that mt.patch knows. Use torch.save"
        )
    # Transformers would refuse it only after it had written the config.
    model.generation_config.validate(strict=True)
    # Tied weights are listed once.
    values: dict[str, Tensor] = dict(model.named_parameters())
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in values and name != "lm_head.weight":
            raise ValueError(
                f"save_pretrained: {name} is shared with another layer, which a folder can hold "
                f"only for the head. Use torch.save"
            )
    saved = model.state_dict().keys()
    values |= {name: buffer for name, buffer in model.named_buffers() if name in saved}
    tensors: dict[str, Tensor] = {}
    formats: dict[str, Packed] = {}
    for name, parameter in values.items():
        parts = to_mlx(config.model_type, name, stored(parameter.detach()))
        for key, part in parts.items():
            key = _beside_a_vision_tower(key) if config.model_type == "gemma3" else key
            value = _apart(part, is_half=len(parts) > 1)
            if isinstance(value, Packed):
                path = key.removesuffix(".weight")
                formats[path] = value
                tensors |= _tensors_of(path, value)
            else:
                tensors[key] = value
    # After a merge or a resize, the head may have become a matrix of its own.
    text = config.get_text_config()
    config.tie_word_embeddings = text.tie_word_embeddings = "lm_head.weight" not in values
    # Not with `setattr`, by which `rope_scaling` would replace `rope_parameters`.
    vars(text).update(_keys_for_mlx(text))
    vars(config)["vocab_size"] = text.vocab_size
    default = {"group_size": 64, "bits": 4, VERSION_KEY: VERSION}
    config.quantization = quantization_of(formats) if formats else default
    config.quantization_config = config.quantization
    return tensors

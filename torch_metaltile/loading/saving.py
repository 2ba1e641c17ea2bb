"""What `save_pretrained` writes for a packed model: an MLX folder, as docs/quantized.md says."""

import copy
import re
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..ops.packed_format import Packed
from .layouts import LAYOUTS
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
    if config.model_type == "gemma4_text":  # whose `rope_parameters` it does read
        last = config.per_layer_config[config.num_hidden_layers - 1]
        return {
            "global_head_dim": last.head_dim,
            "num_global_key_value_heads": last.num_key_value_heads,
        }
    keys: dict[str, Any] = {}
    if config.model_type == "glm4_moe":
        usual = config.hidden_size // config.num_attention_heads
        keys = {"rope_scaling": None, "head_dim": getattr(config, "head_dim", usual)}
    if config.model_type == "lfm2":
        keys = {"block_dim": config.hidden_size}
    rope = getattr(config, "rope_parameters", None) or {}
    if "full_attention" in rope:
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        keys["sliding_window_pattern"] = _period(config.layer_types)
        rope = rope["full_attention"]
    keys |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default":
        keys["rope_scaling"] = dict(rope)
        if config.model_type == "phi3":
            keys["rope_scaling"]["type"] = rope["rope_type"]
    if hasattr(config, "linear_num_key_heads"):
        keys["full_attention_interval"] = _period(config.layer_types)
    if hasattr(config, "num_experts"):
        keys["num_experts"] = config.num_experts
    return keys


def has_adapters(model: PreTrainedModel) -> bool:
    return any(hasattr(module, "base_layer") for module in model.modules())


def _name_in_folder(model_type: str, name: str) -> str:
    """mlx-lm holds a Qwen3.5, and a Gemma that has a vision tower, as a `language_model`."""
    if model_type not in ("gemma3", "gemma4") and not model_type.startswith("qwen3_5"):
        return name
    if model_type.endswith("_text") or name.startswith("lm_head."):
        return f"language_model.{name}"
    name = re.sub(r"^model\.language_model\.", "language_model.model.", name)
    return re.sub(r"^model\.visual\.", "vision_tower.", name).removeprefix("model.")


def _config_in_folder(
    live: PreTrainedConfig, formats: dict[str, Packed], is_tied: bool
) -> PreTrainedConfig:
    config = copy.deepcopy(live)
    if config.model_type in ("qwen3_5_text", "qwen3_5_moe_text"):
        # mlx-lm knows it only as the text of a model with a vision tower.
        shared = {key: getattr(live, key) for key in ("architectures", "dtype", "eos_token_id")}
        kind = config.model_type.removesuffix("_text")
        config = AutoConfig.for_model(kind, text_config=config.to_dict(), **shared)
        config.vision_config = None
    text = config.get_text_config()
    config.tie_word_embeddings = text.tie_word_embeddings = is_tied
    # Not with `setattr`, by which `rope_scaling` would replace `rope_parameters`.
    vars(text).update(_keys_for_mlx(text))
    vars(config)["vocab_size"] = text.vocab_size
    default = {"group_size": 64, "bits": 4, VERSION_KEY: VERSION}
    config.quantization = quantization_of(formats) if formats else default
    config.quantization_config = config.quantization
    return config


def _save_instead(
    live: PreTrainedConfig, other: Callable[[], PreTrainedConfig], while_alive: object
) -> None:
    """Has the next `live.save_pretrained` write `other()`.

    Transformers gives a quantiser no say in the config that it writes, and no call afterwards.
    """

    def save(*args: Any, **kwargs: Any) -> None:
        undo()
        other().save_pretrained(*args, **kwargs)

    vars(live)["save_pretrained"] = save
    # A process that is not the main one never calls it.
    undo = weakref.finalize(while_alive, vars(live).pop, "save_pretrained", None)


def prepare_to_save(model: PreTrainedModel) -> dict[str, Tensor]:
    """The folder's tensors. The config that is saved with them describes them."""
    config = model.config
    if has_adapters(model):
        raise ValueError(
            "save_pretrained: this packed model has adapters. Save them with the PEFT model's "
            "save_pretrained, or first call its merge_and_unload() or unload()"
        )
    layout = LAYOUTS.get(config.get_text_config().model_type)
    if layout is None or not hasattr(model, "lm_head"):
        raise ValueError(
            f"save_pretrained: mt.load could not read a packed {type(model).__name__}, as it reads "
            f"only language models of these types: {', '.join(LAYOUTS)}. Use torch.save"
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
    tensors: dict[str, Tensor] = OrderedDict()  # which can have a weak reference
    formats: dict[str, Packed] = {}
    for name, parameter in values.items():
        parts = to_mlx(layout, name, parameter.detach())
        for key, part in parts.items():
            key = _name_in_folder(config.model_type, key.replace(".mlp.", f".{layout.mlp}."))
            value = _apart(part, is_half=len(parts) > 1)
            if isinstance(value, Packed):
                path = key.removesuffix(".weight")
                formats[path] = value
                tensors |= _tensors_of(path, value)
            else:
                tensors[key] = value.contiguous()
    # After a merge or a resize, the head may have become a matrix of its own.
    is_tied = "lm_head.weight" not in values
    _save_instead(config, lambda: _config_in_folder(config, formats, is_tied), tensors)
    return tensors

"""Builds a model around packed weights, and tells transformers and PEFT that it is quantised."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..nn.packed import METHOD, PackedWeight
from ..nn.packed_state import as_parameter, set_parameter
from ..nn.routing import shape_of
from ..ops.packed_format import Packed, unpack_reference
from ..patching import patch
from .layouts import LAYOUTS, holds_transposed
from .saving import has_adapters, prepare_to_save


class PackedQuantizer(HfQuantizer):
    """The weights describe themselves, so this has no state."""

    def __init__(self) -> None:
        super().__init__(QuantizationConfigMixin(METHOD))

    @property
    def is_trainable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        # With an adapter from `add_adapter` or `load_adapter`, transformers saves only that.
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        return prepare_to_save(model), {}

    def _dequantize(
        self, model: PreTrainedModel, dtype: torch.dtype | None = None
    ) -> PreTrainedModel:
        for weight in model.parameters():
            if isinstance(weight, PackedWeight):
                weight.data = weight.dequantize()
                weight.requires_grad_(not has_adapters(model))
        for module in model.modules():
            if module is not model:
                vars(module).pop("hf_quantizer", None)
        del model.hqq_quantized
        return model

    def dequantize(
        self, model: PreTrainedModel, dtype: torch.dtype | None = None
    ) -> PreTrainedModel:
        return super().dequantize(model if dtype is None else model.to(dtype))


def mark_as_packed(model: PreTrainedModel) -> None:
    # The inner models too, so that saving one of those is refused.
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.hf_quantizer = PackedQuantizer()
    model.is_quantized, model.quantization_method = True, METHOD
    # PEFT's `prepare_model_for_kbit_training` knows quantised models by such flags. With this one
    # it turns checkpointing on, and does not convert the whole model to float32.
    model.hqq_quantized = True
    # Or `save_pretrained` would give the tensors the names of the checkpoint that they came from.
    model._weight_conversions = []


def _on_meta(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    attention = LAYOUTS[config.model_type].attention
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
        )


def _needed(model: PreTrainedModel) -> dict[str, Tensor]:
    tied = model.all_tied_weights_keys
    return {name: value for name, value in model.state_dict().items() if name not in tied}


def expected_shapes(config: PreTrainedConfig) -> dict[str, tuple[int, ...]]:
    """The tensors that `assemble` needs. A head that is tied to the embedding is not among them."""
    model = _on_meta(copy.deepcopy(config), torch.float32)
    return {name: tuple(value.shape) for name, value in _needed(model).items()}


def dtype_of(name: str, config: PreTrainedConfig, dtype: torch.dtype) -> torch.dtype:
    """Of a dense tensor in a model of this dtype. Transformers keeps some in float32."""
    cls = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    kept = [*(cls._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        kept += cls._keep_in_fp32_modules or ()
    return torch.float32 if any(part in name for part in kept) else dtype


def _make_buffers(model: PreTrainedModel, device: torch.device) -> None:
    """Those that no checkpoint holds, such as RoPE's frequencies. The weights are not there yet."""
    for module in model.modules():
        names = [n for n in module._non_persistent_buffers_set if module._buffers[n] is not None]
        if not names:
            continue
        for name in names:
            module._buffers[name] = torch.empty_like(module._buffers[name], device="cpu")
        model._init_weights(module)
        for name in names:
            module._buffers[name] = module._buffers[name].to(device)


def _put(
    model: PreTrainedModel,
    name: str,
    value: Tensor | Packed,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    path, _, own_name = name.rpartition(".")
    module = model.get_submodule(path)
    empty, transposed = getattr(module, own_name), holds_transposed(module, own_name)
    shape = shape_of(value, True) if transposed and isinstance(value, Packed) else value.shape
    if shape != empty.shape:
        raise ValueError(
            f"the tensor {name} has the shape {tuple(shape)}, and the config needs "
            f"{tuple(empty.shape)}"
        )
    own_dtype = dtype_of(name, model.config, dtype)
    if isinstance(value, Packed) and (empty.dim() < 2 or isinstance(module, nn.Conv1d)):
        value = unpack_reference(value, own_dtype)
    if isinstance(value, Packed):
        packed = value.to(device).map_rows(Tensor.contiguous)
        set_parameter(module, own_name, as_parameter(packed, dtype, transposed))
    else:
        dense = value.to(device, own_dtype).contiguous()
        setattr(module, own_name, nn.Parameter(dense) if own_name in module._parameters else dense)


@torch.inference_mode(False)
def assemble(
    config: PreTrainedConfig,
    tensors: Iterable[tuple[str, Tensor | Packed]],
    *,
    dtype: torch.dtype,
    device: torch.device | str,
) -> PreTrainedModel:
    """The patched model in evaluation mode, from tensors with transformers' names and layouts.

    Each goes to the device before the next is asked for, and is not copied if it is there already.
    Packed experts are `[E, out, in]`, however transformers holds them.
    Raises `ValueError`, with its name, for one that is missing, unknown or of the wrong shape.
    """
    for key in "quantization", "quantization_config":
        vars(config).pop(key, None)
    model, device = _on_meta(config, dtype), torch.device(device)
    _make_buffers(model, device)
    names = set(model.state_dict())
    missing, tied = dict.fromkeys(_needed(model)), model.all_tied_weights_keys
    for name, value in tensors:
        if name not in names:
            raise ValueError(f"the tensor {name} is no part of a {type(model).__name__}")
        _put(model, name, value, device, dtype)
        missing.pop(name, None)
        if tied.pop(name, None):
            model.config.tie_word_embeddings = False
        del value  # before the next is read
    if missing:
        more = f", and {len(missing) - 1} more" * (len(missing) > 1)
        raise ValueError(f"the tensor {next(iter(missing))} is missing{more}")
    for name, source in tied.items():
        path, _, own_name = name.rpartition(".")
        set_parameter(model.get_submodule(path), own_name, model.get_parameter(source))
    if any(isinstance(weight, PackedWeight) for weight in model.parameters()):
        mark_as_packed(model)
    patch(model.eval())
    return model

"""Reads one of PEFT's LoRA layers into an `Adapted`, or raises `Refusal`."""

from typing import Any

from torch import nn

from ...nn import PackedWeight
from .blocks import Adapted, Refusal
from .leaves import matrix, projection, require_one_dtype
from .modules import LORA, is_bare, own_code


def is_lora_on_packed(module: object) -> bool:
    if type(module).__module__ != LORA or type(module).__name__ != "Linear":
        return False
    base = module._modules["base_layer"]  # type: ignore[attr-defined]
    return type(base._parameters.get("weight")) is PackedWeight


def adapted(parent: nn.Module, name: str) -> Adapted:
    """For a child that `is_lora_on_packed`."""
    module: Any = getattr(parent, name)
    if not is_bare(module.__dict__):
        raise Refusal(f"{name} has a hook, or its own forward")
    own_code(module, name)
    active = [each for each in module.active_adapters if each in module.lora_A]
    if module.merged or module.disable_adapters or len(active) != 1:
        raise Refusal(f"{name} has not exactly one adapter that is active and not merged")
    (adapter,) = active
    if adapter in module.lora_variant:
        raise Refusal(f"{name} has a variant of LoRA, such as DoRA")
    down, up = matrix(module.lora_A, adapter), matrix(module.lora_B, adapter)
    require_one_dtype(down, up)
    base = projection(module, "base_layer")
    return Adapted(base, module.lora_dropout[adapter], down, up, module.scaling[adapter])

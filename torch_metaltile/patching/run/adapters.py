"""A packed projection with its LoRA adapter, in the dtype of the model.

PEFT converts each projection's input to the adapter's float32, keeps that copy for the backward
pass, and adds in float32. Here it is the two small matrices that are converted, as under autocast.
"""

import torch
from torch import Tensor, nn

from ...nn.packed import stored
from ...ops import product
from ...ops.linear import linear
from ..admit import specimens
from ..admit.setting import setting_of
from ..admit.specimens import Arguments
from ..read.adapters import adapted, is_lora_on_packed
from ..read.blocks import Adapted, Refusal
from ..read.code import PATCH, Code, code_of
from .route import Route, part


def _run(block: Adapted, x: Tensor) -> Tensor:
    (weight, bias), dropout, down, up, scaling = block
    dtype = setting_of(x, x.dtype).autocast or x.dtype
    narrow = product(dropout(x), down.to(dtype))
    return linear(x, stored(weight), bias, product(narrow, (up * scaling).to(dtype)))


class AdapterRoute(Route[list[Adapted]]):
    fuses = "packed projections with their LoRA adapters"
    when = "calls outside torch.compile, but in float16 only under autocast or with such adapters"
    specimen = specimens.Adapter()

    def concerns(self, module: nn.Module | None) -> bool:
        return module is not None and any(map(is_lora_on_packed, module.children()))

    def read(self, module: nn.Module, code: Code) -> list[Adapted]:
        names = (name for name, child in module.named_children() if is_lora_on_packed(child))
        return [adapted(module, name) for name in names]

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> Tensor:
        return _run(adapted(module, "projection"), x)


ADAPTERS = AdapterRoute()


def project(module: nn.Module, name: str, x: Tensor) -> Tensor:
    """The result of the projection that is the module's child of that name."""
    child = part(module, name)
    if torch.compiler.is_compiling() or not is_lora_on_packed(child):
        return child(x)
    try:
        block = adapted(module, name)
    except Refusal:
        return child(x)
    setting = setting_of(x, block.down.dtype).with_formats({"base_layer": block.base.weight})
    # Without a loss scale, float16 would lose gradients that a float32 adapter keeps.
    too_narrow = x.dtype == torch.float16 != block.down.dtype and setting.autocast is None
    ledger, stock = module.__dict__[PATCH].ledger, code_of(type(module)).stock
    if too_narrow or x.numel() == 0 or not ledger.admits(ADAPTERS, module, stock, setting):
        return child(x)
    return _run(block, x)

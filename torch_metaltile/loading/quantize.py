"""`mt.quantize`."""

import sys
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..nn.packed import METHOD, PackedWeight
from ..nn.packed_state import as_parameter, set_parameter
from ..patching import Report, patch
from .layouts import EXPERTS, holds_transposed, is_router
from .packing import pack, require_options, why_not_packable


@dataclass(repr=False)
class QuantizeReport:
    """What `quantize` packed, why the rest is dense, and what `patch` fuses."""

    bits: int
    group_size: int
    packed: list[str]
    # Those that were packed before, which are not rounded again.
    kept: list[str]
    # The reason for each matrix that stays dense.
    dense: dict[str, str]
    bytes_before: int
    bytes_after: int
    fusions: Report

    def __repr__(self) -> str:
        lines = [
            f"{len(self.packed)} matrices packed to {self.bits} bits in groups of "
            f"{self.group_size}: the model went from {self.bytes_before / 2**20:,.1f} MiB to "
            f"{self.bytes_after / 2**20:,.1f} MiB"
        ]
        if self.kept:
            lines.append(f"{len(self.kept)} were packed already, and are as they were")
        lines += [f"{name} stays dense: {reason}" for name, reason in self.dense.items()]
        return "\n".join([*lines, str(self.fusions)])


def _why_dense(name: str, module: nn.Module, weight: Tensor, group_size: int) -> str | None:
    path, _, own_name = name.rpartition(".")
    if type(weight) is not nn.Parameter or not weight.is_floating_point():
        return f"it is a {type(weight).__name__} of {weight.dtype}"
    if is_router(path):
        return "it is a router, which is small, and whose rounding would change the experts chosen"
    is_layer = isinstance(module, nn.Linear | nn.Embedding) and own_name == "weight"
    is_experts = own_name in EXPERTS and weight.dim() == 3
    if not (is_layer or is_experts):
        return f"it belongs to a {type(module).__name__}"
    if getattr(module, "max_norm", None) is not None:
        return "it has a max_norm, which writes to it"
    if weight.dtype == torch.float64:
        return "it is float64"
    return why_not_packable(weight.mT if holds_transposed(module, own_name) else weight, group_size)


def _adapters(model: nn.Module) -> set[nn.Module]:
    """The modules that PEFT has put beside a base layer, or copied from one to be trained."""
    found: set[nn.Module] = set()
    for module in model.modules():
        if {"base_layer", "original_module"} & module._modules.keys():
            for name, child in module.named_children():
                if name not in ("base_layer", "original_module"):
                    found.update(child.modules())
    return found


def _size(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def _transformers_models(model: nn.Module) -> list[nn.Module]:
    """The outermost ones."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(model, modeling.PreTrainedModel):
        return [model]
    return [found for child in model.children() for found in _transformers_models(child)]


@torch.inference_mode(False)
def quantize(model: nn.Module, *, bits: int = 4, group_size: int = 64) -> QuantizeReport:
    """Packs a model's linear layers, experts, embedding and head in place, and patches it.

    The format is MLX's affine one: `bits` is 1 to 6 or 8, and `group_size` 32, 64 or 128. The
    printable report names each matrix that stays dense, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize: model must be a torch.nn.Module, but is {type(model).__name__}")
    require_options("quantize", bits, group_size)
    for inner in _transformers_models(model):
        if (method := getattr(inner, "quantization_method", METHOD)) != METHOD:
            raise ValueError(
                f"quantize: this model is quantised with {method}; dequantize it first"
            )
    before, adapters = _size(model), _adapters(model)
    # Tied weights have several places. No weight is held here, so each is freed once it is packed.
    places: dict[int, list[tuple[str, nn.Module, str]]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.dim() > 1 and not name.endswith("_bias") and module not in adapters:
                places[id(weight)].append((f"{path}.{name}".lstrip("."), module, name))
    packed, kept, dense = [], [], {}
    for users in places.values():
        name, module, own_name = users[0]
        weight = getattr(module, own_name)
        label = name.removesuffix(".weight")
        if isinstance(weight, PackedWeight):
            kept.append(label)
        elif reason := _why_dense(name, module, weight, group_size):
            dense[label] = reason
        else:
            transposed = holds_transposed(module, own_name)
            rounded = pack(weight.mT if transposed else weight, bits, group_size)
            parameter = as_parameter(rounded, weight.dtype, transposed)
            for _, module, own_name in users:
                set_parameter(module, own_name, parameter)
            packed.append(label)
    for inner in _transformers_models(model) if packed else ():
        from .quantizer import mark_as_packed

        mark_as_packed(inner)
    return QuantizeReport(bits, group_size, packed, kept, dense, before, _size(model), patch(model))

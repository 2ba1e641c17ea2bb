"""Puts a packed weight into a module, whose state dict then holds it as ordinary tensors."""

from typing import get_args

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..ops.packed_format import Kind, Packed
from .packed import FORMAT, PARTS, PackedWeight, require_format

# A state dict gives a kind by its position here.
_KINDS: tuple[Kind, ...] = get_args(Kind)
# For a parameter that `load_state_dict(assign=True)` replaced in one layer, what replaced it.
_SUCCESSORS = WeakIdKeyDictionary()


def as_parameter(packed: Packed, dtype: torch.dtype, transposed: bool = False) -> nn.Parameter:
    return nn.Parameter(PackedWeight(packed, dtype, transposed), requires_grad=False)


def set_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    setattr(module, name, parameter)
    if type(parameter) is PackedWeight and _split not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_split)
        module.register_load_state_dict_pre_hook(_join)


def _split(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name, weight in module._parameters.items():
        if type(weight) is PackedWeight:
            key = prefix + name
            state[key] = weight.codes
            for part in PARTS[1:]:
                if (tensor := getattr(weight, part)) is not None:
                    state[f"{key}_{part}"] = tensor
            description = [FORMAT, weight.bits, _KINDS.index(weight.kind)] + [1] * weight.transposed
            state[f"{key}_format"] = torch.tensor(description, device=weight.device)


def _is_same(one: object, other: object) -> bool:
    if one is other or not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return one is other or one == other
    is_comparable = (one.dtype, one.device) == (other.dtype, other.device) and not one.is_meta
    return is_comparable and torch.equal(one, other)


def _successor(weight: Tensor, packed: Packed, transposed: bool) -> Tensor:
    """Layers that shared `weight` share its successor, if they are given the same values."""
    earlier = _SUCCESSORS.get(weight)
    if type(earlier) is not PackedWeight or not all(map(_is_same, earlier.packed, packed)):
        _SUCCESSORS[weight] = as_parameter(packed, weight.dtype, transposed)
    return _SUCCESSORS[weight]


def _join(
    module: nn.Module,
    state: dict[str, Tensor],
    prefix: str,
    metadata: dict[str, object],
    *_: object,
) -> None:
    for name, weight in module._parameters.items():
        key = prefix + name
        if weight is not None and f"{key}_format" in state:
            # A tool may have converted every tensor of the state dict to floats.
            if state[key].dtype != torch.int32:
                raise RuntimeError(f"the codes in {key} must be int32, but are {state[key].dtype}")
            version, bits, kind, *flags = state.pop(f"{key}_format").tolist()
            require_format(version)
            scales, offsets, factor = (state.pop(f"{key}_{part}", None) for part in PARTS[1:])
            if scales is None or (offsets is None) == (_KINDS[kind] == "affine"):
                raise RuntimeError(f"the scales or the offsets of {key} are missing")
            packed = Packed(state[key], scales, offsets, bits, _KINDS[kind], factor)
            assigns, transposed = metadata.get("assign_to_params_buffers"), any(flags)
            state[key] = (
                _successor(weight, packed, transposed)
                if assigns
                else PackedWeight(packed, weight.dtype, transposed)
            )

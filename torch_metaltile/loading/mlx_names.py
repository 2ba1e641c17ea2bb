"""Between transformers' parameters and the tensors of an MLX folder, in both directions.

docs/quantized.md describes what is stored.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.packed_format import Packed
from .packing import join_rows

# In a saved config's `quantization`. A folder that MLX itself wrote has no such key.
VERSION_KEY, VERSION = "metaltile_format", 1
# MLX stores nvfp4's factor times the largest E2M1 and the largest E4M3.
GLOBAL_SCALE = 6 * 448

_EXPERTS = {
    "experts.gate_up_proj": ("switch_mlp.gate_proj.weight", "switch_mlp.up_proj.weight"),
    "experts.down_proj": ("switch_mlp.down_proj.weight",),
}
_CONVOLUTION = "linear_attn.conv1d.weight"


def _has_one_added(model_type: str, name: str) -> bool:
    """MLX stores the whole scale of a hybrid's norms, and transformers its difference from 1."""
    is_norm = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    return is_norm and ".visual." not in name and model_type.startswith(("qwen3_5", "qwen3_next"))


def mlx_names(name: str) -> tuple[str, ...]:
    """The tensors that hold a parameter, without the prefix of a folder that has a vision tower."""
    for ending, parts in _EXPERTS.items():
        if name.endswith(ending):
            return tuple(name.removesuffix(ending) + part for part in parts)
    return (name,)


def mlx_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    """The unpacked shape of each of `mlx_names(name)`, for a parameter of this shape."""
    if name.endswith(_CONVOLUTION):
        return shape[0], shape[2], shape[1]
    return (shape[0], shape[1] // 2, shape[2]) if len(mlx_names(name)) == 2 else tuple(shape)


def from_mlx(model_type: str, name: str, parts: Sequence[Tensor | Packed]) -> Tensor | Packed:
    """The parameter `name`, from the tensors that `mlx_names(name)` lists."""
    value = join_rows(*parts) if len(parts) == 2 else parts[0]
    if isinstance(value, Packed):
        return value
    if name.endswith(_CONVOLUTION):
        return value.transpose(1, 2).contiguous()
    return value.float() - 1 if _has_one_added(model_type, name) else value


def to_mlx(model_type: str, name: str, value: Tensor | Packed) -> dict[str, Tensor | Packed]:
    names = mlx_names(name)
    if len(names) == 2:
        half = value.shape[1] // 2
        halves = (lambda t: t[:, :half]), (lambda t: t[:, half:])
        parts = [value.map_rows(cut) if isinstance(value, Packed) else cut(value) for cut in halves]
        return dict(zip(names, parts, strict=True))
    if isinstance(value, Tensor) and name.endswith(_CONVOLUTION):
        value = value.transpose(1, 2)
    elif isinstance(value, Tensor) and _has_one_added(model_type, name):
        value = value.to(torch.float32) + 1  # in 16 bits the sum would round
    return {names[0]: value}

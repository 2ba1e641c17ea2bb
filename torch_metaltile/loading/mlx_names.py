"""Between transformers' parameters and the tensors of an MLX folder, in both directions.

docs/quantized.md describes what is stored.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ..nn.packed import stored
from ..ops.packed_format import Packed
from .arrange import interleave, on_rows, transposed_if_dense
from .layouts import Layout, is_convolution
from .packing import join_rows

# In a saved config's `quantization`. A folder that MLX itself wrote has no such key.
VERSION_KEY, VERSION = "metaltile_format", 1
# MLX stores nvfp4's factor times the largest E2M1 and the largest E4M3.
GLOBAL_SCALE = 6 * 448

_EXPERTS = re.compile(r"(.*\.)experts\.(gate_up|down)_proj(_bias)?")


def _has_one_added(layout: Layout, name: str) -> bool:
    is_norm = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    return layout.adds_one_to_norms and is_norm and ".visual." not in name


def is_transposed(layout: Layout, name: str) -> bool:
    return layout.interleaves_experts and name.endswith("_proj")


def mlx_names(layout: Layout, name: str) -> tuple[str, ...]:
    """The tensors that hold a parameter, without the prefix of a folder that has a vision tower."""
    if not (found := _EXPERTS.fullmatch(name)):
        return (name,)
    ending = "bias" if found[3] else "weight"
    return tuple(f"{found[1]}{layout.experts}.{x}_proj.{ending}" for x in found[2].split("_"))


def mlx_shape(layout: Layout, name: str, shape: Sequence[int]) -> tuple[int, ...]:
    """The unpacked shape of each of the `mlx_names`, for a parameter of this shape."""
    if is_convolution(name) or is_transposed(layout, name):
        shape = shape[0], shape[2], shape[1]
    return (shape[0], shape[1] // 2, *shape[2:]) if ".experts.gate_up" in name else tuple(shape)


def from_mlx(layout: Layout, name: str, *parts: Tensor | Packed) -> Tensor | Packed:
    """The parameter `name`, from the tensors that `mlx_names` lists."""
    join = interleave if layout.interleaves_experts else join_rows
    value = join(*parts) if len(parts) == 2 else parts[0]
    if is_convolution(name) or is_transposed(layout, name):
        return transposed_if_dense(value)
    if isinstance(value, Tensor) and _has_one_added(layout, name):
        return value.float() - 1
    return value


def to_mlx(layout: Layout, name: str, weight: Tensor) -> dict[str, Tensor | Packed]:
    if _has_one_added(layout, name):
        weight = weight.to(torch.float32) + 1  # in 16 bits the sum would round
    value = stored(weight.mT if is_convolution(name) or is_transposed(layout, name) else weight)
    names = mlx_names(layout, name)
    if len(names) == 1:
        return {names[0]: value}
    if layout.interleaves_experts:
        gate, up = slice(0, None, 2), slice(1, None, 2)
    else:
        gate, up = slice(value.shape[1] // 2), slice(value.shape[1] // 2, None)
    return {
        names[0]: on_rows(value, lambda rows: rows[:, gate]),
        names[1]: on_rows(value, lambda rows: rows[:, up]),
    }

"""Reads a quantised module of an MLX folder: its `weight`, `scales` and `biases` as one tensor."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ops import FLOATS
from ..ops.packed_format import BITS, GROUP_SIZES, Kind, Packed
from .checkpoint import Shape, Stock, Stored, bad
from .mlx_names import GLOBAL_SCALE

# The modes whose scales are bytes, by their bits and group size.
_MICRO = {(4, 32): "mxfp4", (4, 16): "nvfp4", (8, 32): "mxfp8"}


def view_of(stored: Stored) -> Tensor:
    view = stored.read()
    assert isinstance(view, Tensor)
    return view


def take_packed(stock: Stock, path: str, shape: Shape, quantization: Mapping[str, Any]) -> Stored:
    """The bits and the group follow from the shapes, since the config need not list the module."""
    listed = quantization.get(path)
    listed = listed if isinstance(listed, dict) else {}
    if listed.get("global_scale") and f"{path}.global_scale" not in stock.tensors:
        raise bad(stock.origin, f"the tensor {path}.global_scale is missing")
    *rows, width = shape
    all_bits = (
        [listed["bits"]] if listed.get("bits") in BITS else _likeliest(BITS, quantization, "bits")
    )
    groups = _likeliest(GROUP_SIZES, quantization, "group_size")
    groups = [listed["group_size"]] if listed.get("group_size") in GROUP_SIZES else groups
    words = [(*rows, width * bits // 32) for bits in all_bits if width * bits % 32 == 0]
    counts = [(*rows, width // group) for group in groups if width % group == 0]
    if not (words and counts and rows):
        raise bad(stock.origin, f"{path} is quantised, which its shape {list(shape)} cannot be")
    parts = [stock.take(f"{path}.weight", *words), stock.take(f"{path}.scales", *counts)]
    codes, scales = map(view_of, parts)
    bits, group = codes.shape[-1] * 32 // width, width // scales.shape[-1]
    kind: Any = listed.get("mode", quantization.get("mode"))
    if scales.dtype == torch.uint8:
        kind = _MICRO.get((bits, group))
    elif f"{path}.biases" in stock.tensors or kind not in ("symmetric", "iq4"):
        kind = "affine"
        parts.append(stock.take(f"{path}.biases", parts[1].shape))
    is_known = kind in _MICRO.values() or all(view_of(p).dtype in FLOATS for p in parts[1:])
    if (
        codes.dtype not in (torch.uint32, torch.int32)
        or not is_known
        or (kind == "iq4" and bits != 4)
    ):
        found = f"{bits} bits in {codes.dtype}, with a {scales.dtype} scale for every {group}"
        raise bad(parts[0].file, f"{parts[0].name} has no known format: {found}")
    nbytes = sum(part.nbytes for part in parts)
    stored = replace(parts[0], shape=shape, nbytes=nbytes)
    if kind == "mxfp8":
        return replace(stored, read=functools.partial(_mxfp8, codes, scales), widened_from=kind)
    offsets = view_of(parts[2]) if kind == "affine" else None
    factor = _factor(stock, path, shape) if kind == "nvfp4" else None
    return replace(
        stored, read=functools.partial(_copy, codes, scales, offsets, bits, kind, factor)
    )


def take_blocks(stock: Stock, name: str, shape: Shape) -> Stored:
    """gpt-oss's published experts: MLX's mxfp4, but as 16 bytes for each group."""
    *rows, width = shape
    if width % 32:
        raise bad(stock.origin, f"{name} is quantised, which its shape {list(shape)} cannot be")
    groups = (*rows, width // 32)
    parts = stock.take(f"{name}_blocks", (*groups, 16)), stock.take(f"{name}_scales", groups)
    for part in parts:
        if (dtype := view_of(part).dtype) != torch.uint8:
            raise bad(part.file, f"{part.name} is {dtype}, and MXFP4 needs uint8")

    def read() -> Packed:
        blocks, scales = (view_of(part).clone() for part in parts)
        return Packed(blocks.flatten(-2).view(torch.int32), scales, kind="mxfp4")

    return replace(parts[0], shape=shape, nbytes=sum(part.nbytes for part in parts), read=read)


def _likeliest(values: tuple[int, ...], quantization: Mapping[str, Any], key: str) -> list[int]:
    """The config's own value first, for an error to name."""
    return sorted(values, key=lambda value: value != quantization.get(key))


def _factor(stock: Stock, path: str, shape: Shape) -> Tensor | None:
    if f"{path}.global_scale" not in stock.tensors:
        return None
    stored = stock.take(f"{path}.global_scale", shape[:-2], (), (1,))
    factor = view_of(stored).float() / GLOBAL_SCALE
    return factor if stored.shape == shape[:-2] else factor.reshape(())


def _copy(
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    bits: int,
    kind: Kind,
    factor: Tensor | None,
) -> Packed:
    """A model must not change, or crash, when its file is written over."""
    if offsets is not None and offsets.dtype != scales.dtype:
        scales, offsets = scales.float(), offsets.float()
    return Packed(codes.view(torch.int32), scales, offsets, bits, kind, factor).map_rows(
        torch.clone
    )


def _mxfp8(codes: Tensor, scales: Tensor) -> Tensor:
    """No `Packed` has 256 uneven values. In bfloat16, they and their products are exact."""
    values = codes.view(torch.float8_e4m3fn).to(torch.bfloat16)
    powers = torch.exp2(scales.float() - 127).to(torch.bfloat16)
    values.unflatten(-1, (scales.shape[-1], -1)).mul_(powers[..., None])
    return values


def with_one_factor(stock: Stock, experts: str) -> Stock:
    """Gives nvfp4 experts' up the factor of their gate, so that the two join at 4 bits.

    The down projection is linear, so its factor makes up the difference.
    """
    names = [f"{experts}.{part}_proj.global_scale" for part in ("gate", "up", "down")]
    parts = [stock.tensors[name] for name in names if name in stock.tensors]
    if len(parts) < 3 or len({part.shape for part in parts}) > 1:
        return stock
    gate, up, down = (view_of(part).float() for part in parts)
    values = gate, torch.where(gate == 0, down, down * (up / gate))
    changed = {
        name: replace(part, read=value.detach)
        for name, part, value in zip(names[1:], parts[1:], values, strict=True)
    }
    return replace(stock, tensors={**stock.tensors, **changed})

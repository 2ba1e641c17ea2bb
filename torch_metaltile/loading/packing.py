"""Rounds dense weights to MLX's affine format, and joins packed ones without rounding."""

import torch
from torch import Tensor

from ..ops.packed_format import (
    BITS,
    TABLES,
    Packed,
    pack_codes,
    unpack_codes,
    unpack_reference,
)

# Those that MLX reads.
GROUP_SIZES = (32, 64, 128)
# How many weights are rounded at a time: on a CPU, as many as stay in its cache.
_CPU_SLICE, _GPU_SLICE = 2**18, 2**22
_REFITS = 2


def require_options(caller: str, bits: int, group_size: int) -> None:
    for name, value, allowed in ("bits", bits, BITS), ("group_size", group_size, GROUP_SIZES):
        if type(value) is not int or value not in allowed:
            raise ValueError(f"{caller}: {name} must be one of {allowed}, but is {value!r}")


def why_not_packable(weight: Tensor, group_size: int) -> str | None:
    if weight.numel() == 0:
        return "it is empty"
    if weight.shape[-1] % group_size:
        return f"its width, {weight.shape[-1]}, is no multiple of the group size, {group_size}"
    if weight.is_meta:
        return "its values are not loaded"
    if not torch.stack(weight.aminmax()).isfinite().all():
        return "it has values that are not finite"
    return None


def _nearest(groups: Tensor, scales: Tensor, offsets: Tensor, top: int) -> Tensor:
    inverse = scales.reciprocal().nan_to_num_(posinf=0, neginf=0)
    return (groups - offsets).mul_(inverse).round_().clamp_(0, top)


def _fitted(groups: Tensor, top: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and offsets for float32 `[n, group_size]`."""
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales, offsets = highest / top - lowest / top, lowest
    scales, offsets = scales.to(dtype), offsets.to(dtype)
    return _nearest(groups, scales.float(), offsets.float(), top), scales, offsets


@torch.no_grad()
def pack(weight: Tensor, bits: int = 4, group_size: int = 64) -> Packed:
    """`[..., out, in]` in the affine format, on its device, with scales in its dtype."""
    require_options("pack", bits, group_size)
    if reason := why_not_packable(weight, group_size):
        raise ValueError(f"pack: this weight cannot be packed, since {reason}")
    *leading, width = weight.shape
    rows = weight.reshape(-1, width)
    dtype = torch.float32 if weight.dtype == torch.float64 else weight.dtype
    codes = rows.new_empty(len(rows), width * bits // 32, dtype=torch.int32)
    scales = rows.new_empty(len(rows), width // group_size, dtype=dtype)
    offsets = torch.empty_like(scales)
    step = max((_CPU_SLICE if weight.is_cpu else _GPU_SLICE) // width, 1)
    for part, *results in zip(
        *(t.split(step) for t in (rows, codes, scales, offsets)), strict=True
    ):
        levels, *others = _fitted(part.float().reshape(-1, group_size), 2**bits - 1, dtype)
        for result, values in zip(results, (pack_codes(levels, bits), *others), strict=True):
            result.copy_(values.view(result.shape))
    return Packed(*(t.view(*leading, -1) for t in (codes, scales, offsets)), bits=bits)  # type: ignore[misc]


def _same_format(a: Packed, b: Packed) -> bool:
    if a.factor is None or b.factor is None:
        same_factor = a.factor is b.factor
    else:
        same_factor = torch.equal(a.factor, b.factor)
    formats = {(p.bits, p.kind, p.group_size, p.scales.dtype) for p in (a, b)}
    return same_factor and len(formats) == 1


def _least_bits(packed: Packed) -> int:
    """What its values need as evenly spaced ones. Twice an fp4 value is an integer up to 12."""
    return 8 if packed.kind == "iq4" else 5 if packed.kind in TABLES else packed.bits


def _widened(packed: Packed, bits: int, group_size: int, affine: bool) -> Packed:
    """The same values in evenly spaced steps, with float32 scales."""
    middle, repeats = 2 ** (bits - 1), packed.group_size // group_size
    codes = unpack_codes(packed.codes, packed.bits)
    factor = 1.0 if packed.factor is None else packed.factor[..., None, None]
    if packed.kind in TABLES:
        unit = 1 if packed.kind == "iq4" else 0.5
        table = torch.tensor(TABLES[packed.kind], device=packed.device) / unit + middle
        codes = table.to(torch.uint8)[codes.int()]
        # What a code for `unit` would stand for.
        index = 8 if packed.kind == "iq4" else 1
        units = torch.full((*packed.scales.shape, 8), index, device=packed.device)
        scales = unpack_reference(packed._replace(codes=pack_codes(units.flatten(-2), 4)))[..., ::8]
    else:
        scales = packed.scales.float() * factor
        if packed.kind == "symmetric":
            codes = codes + (middle - 2 ** (packed.bits - 1))
    offsets = None
    if affine:
        offsets = -middle * scales if packed.offsets is None else packed.offsets.float() * factor
        offsets = offsets.repeat_interleave(repeats, -1)
    scales = scales.repeat_interleave(repeats, -1)
    return Packed(
        pack_codes(codes, bits), scales, offsets, bits, "affine" if affine else "symmetric"
    )


def join_rows(first: Tensor | Packed, second: Tensor | Packed) -> Tensor | Packed:
    """One above the other, as the experts' gate and up are. Two formats give one that holds both."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        dtype = next(part.dtype for part in (first, second) if isinstance(part, Tensor))
        dense = [
            p if isinstance(p, Tensor) else unpack_reference(p, dtype) for p in (first, second)
        ]
        return torch.cat(dense, -2)
    if not _same_format(first, second):
        bits = max(_least_bits(first), _least_bits(second))
        group_size = min(first.group_size, second.group_size)
        affine = "affine" in (first.kind, second.kind)
        first, second = (_widened(part, bits, group_size, affine) for part in (first, second))
    pairs = zip(first[:3], second[:3], strict=True)
    joined = (None if a is None else torch.cat((a, b), -2) for a, b in pairs)  # type: ignore[arg-type]
    return Packed(*joined, *first[3:])  # type: ignore[arg-type]

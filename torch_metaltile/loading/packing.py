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


def require_options(caller: str, bits: int, group_size: int) -> None:
    for name, value, allowed in ("bits", bits, BITS), ("group_size", group_size, GROUP_SIZES):
        if type(value) is not int or value not in allowed:
            raise ValueError(f"{caller}: {name} must be one of {allowed}, but is {value!r}")


def why_not_packable(weight: Tensor, group_size: int) -> str | None:
    if weight.numel() == 0:
        return "it is empty"
    if (width := weight.shape[-1]) % group_size:
        fitting = [size for size in GROUP_SIZES if width % size == 0]
        advice = f"group_size={max(fitting)} would fit" if fitting else "no group size fits"
        return f"its width, {width}, is no multiple of the group size, {group_size} ({advice})"
    if weight.is_meta:
        return "its values are not loaded"
    if not torch.stack(weight.aminmax()).isfinite().all():
        return "it has values that are not finite"
    return None


def _fitted(groups: Tensor, top: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Codes up to `top`, scales and offsets for float32 `[n, group_size]`.

    Code 0 is at the weight of the largest magnitude, and zero a whole number of steps from there.
    Three such numbers are tried, each with its least-squares step, in which large weights count for
    more. On SmolLM2 both an exact zero and that weighting lower the perplexity, while the least
    plain squared error does not.
    """
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    edge = torch.where(-lowest > highest, lowest, highest)
    units = groups / torch.where(edge == 0, 1, edge)
    span = 1 - units.amin(-1, keepdim=True)
    to_zero = torch.where(span > 0, top / span, 1).round_()
    importance = units.abs()
    importance += importance.mean(-1, keepdim=True)
    steps, step, best = to_zero, torch.zeros_like(edge), torch.zeros_like(edge)
    # With one bit, half a step puts the two values on either side of zero.
    for tried in to_zero, to_zero + 1, (to_zero - 1).clamp_(min=0.5):
        levels = tried - torch.addcmul(tried, units, -tried).round_().clamp_(0, top)
        weighted = importance * levels
        overlap = (weighted * units).sum(-1, keepdim=True)
        fitted = overlap / weighted.mul_(levels).sum(-1, keepdim=True)
        is_better = fitted * overlap > best
        best = torch.where(is_better, fitted * overlap, best)
        steps, step = torch.where(is_better, tried, steps), torch.where(is_better, fitted, step)
    # The codes are chosen for the scales and offsets as they are stored.
    most = torch.finfo(dtype).max
    scales = (-step * edge).clamp_(-most, most).to(dtype)
    offsets = (-steps * scales.float()).clamp_(-most, most).to(dtype)
    codes = (groups - offsets).div_(scales).nan_to_num_().round_().clamp_(0, top)
    return codes, scales, offsets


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
    return Packed(codes, scales, offsets, bits).map_rows(lambda part: part.view(*leading, -1))


def same_format(a: Packed, b: Packed) -> bool:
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
    """One above the other, as the experts' gate and up are. Two formats give one for both."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        dtype = next(part.dtype for part in (first, second) if isinstance(part, Tensor))
        dense = [
            p if isinstance(p, Tensor) else unpack_reference(p, dtype) for p in (first, second)
        ]
        return torch.cat(dense, -2)
    if not same_format(first, second):
        bits = max(_least_bits(first), _least_bits(second))
        group_size = min(first.group_size, second.group_size)
        affine = "affine" in (first.kind, second.kind)
        first, second = (_widened(part, bits, group_size, affine) for part in (first, second))
    offsets = [part.offsets for part in (first, second) if part.offsets is not None]
    return first._replace(
        codes=torch.cat((first.codes, second.codes), -2),
        scales=torch.cat((first.scales, second.scales), -2),
        offsets=torch.cat(offsets, -2) if offsets else None,
    )

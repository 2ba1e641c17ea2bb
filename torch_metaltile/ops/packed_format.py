"""A quantised matrix as the ops take it, and what it means in plain torch."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

__all__ = ["Packed"]

Kind = Literal["affine", "symmetric", "mxfp4", "nvfp4", "iq4"]

BITS = (1, 2, 3, 4, 5, 6, 8)
GROUP_SIZES = (16, 32, 64, 128)

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4 = (*_E2M1, *(-value for value in _E2M1))
# What each 4-bit code stands for, in the kinds that have a table.
TABLES: dict[str, tuple[float, ...]] = {
    "mxfp4": _FP4,
    "nvfp4": _FP4,
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


class Packed(NamedTuple):
    """A quantised matrix `[out, in]`, or a stack of them `[E, out, in]`.

    Each run of 16, 32, 64 or 128 weights in a row shares a scale. A code `q` stands for:

    | `kind` | Weight | `scales` |
    |---|---|---|
    | `"affine"` | `q * scale + offset` | float32, float16 or bfloat16 |
    | `"symmetric"` | `(q - 2 ** (bits - 1)) * scale` | the same |
    | `"iq4"` | `table[q] * scale`, with GGUF's IQ4 table | the same |
    | `"mxfp4"` | `E2M1(q) * 2 ** (scale - 127)` | uint8 |
    | `"nvfp4"` | `E2M1(q) * E4M3(scale)` | uint8 |
    """

    codes: Tensor  # int32 [..., out, in * bits / 32]; a row is one little-endian stream of bits
    scales: Tensor  # [..., out, in / group_size]
    offsets: Tensor | None = None  # like `scales`, and only for "affine"
    bits: int = 4
    kind: Kind = "affine"
    factor: Tensor | None = None  # float32 [] or [E], which multiplies a whole matrix

    @property
    def shape(self) -> torch.Size:
        """The shape of the weights that it stands for."""
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * 32 // self.bits))

    @property
    def group_size(self) -> int:
        return self.codes.shape[-1] * 32 // self.bits // self.scales.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        parts = (self.codes, self.scales, self.offsets, self.factor)
        return sum(part.nbytes for part in parts if part is not None)

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        """Applies a slice or a permutation of the rows to the codes, scales and offsets alike."""
        offsets = None if self.offsets is None else function(self.offsets)
        codes, scales = function(self.codes), function(self.scales)
        return Packed(codes, scales, offsets, self.bits, self.kind, self.factor)

    def expert(self, index: int) -> "Packed":
        """One matrix of a stack, as views."""
        codes, scales, offsets, bits, kind, factor = self
        offsets = None if offsets is None else offsets[index]
        factor = factor[index] if factor is not None and factor.dim() else factor
        return Packed(codes[index], scales[index], offsets, bits, kind, factor)

    def to(self, device: torch.device | str) -> "Packed":
        codes, scales, offsets, bits, kind, factor = self
        offsets = None if offsets is None else offsets.to(device)
        factor = None if factor is None else factor.to(device)
        return Packed(codes.to(device), scales.to(device), offsets, bits, kind, factor)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Integers `[..., n]` below `2 ** bits` as int32 `[..., n * bits / 32]`."""
    # Eight codes fill a whole number of bytes at any width.
    eights = codes.to(torch.uint8).unflatten(-1, (-1, 8))
    stream = eights.new_zeros(*eights.shape[:-1], bits)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        stream[..., byte] |= eights[..., index] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= eights[..., index] >> (8 - shift)
    return stream.flatten(-2).view(torch.int32)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_codes`, as uint8."""
    # A new last dimension has a stride of 1, which that of a contiguous one-word row need not.
    stream = (
        words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2).unflatten(-1, (-1, bits))
    )
    eights = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = stream[..., byte] >> shift
        if shift + bits > 8:
            code = code | (stream[..., byte + 1] << (8 - shift))
        eights.append(code & (2**bits - 1))
    return torch.stack(eights, -1).flatten(-2)


def _scale_values(packed: Packed, dtype: torch.dtype) -> Tensor:
    scales = packed.scales
    if packed.kind == "mxfp4":
        powers = [2.0 ** (byte - 127) for byte in range(255)] + [float("inf")]
        return torch.tensor(powers, dtype=dtype, device=scales.device)[scales.long()]
    if packed.kind == "nvfp4":
        values = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn)
        return values.to(dtype).to(scales.device)[scales.long()]
    return scales.to(dtype)


def unpack_reference(packed: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weights, computed in float32, or in float64 if that is asked for, and rounded once."""
    wide = torch.promote_types(dtype, torch.float32)
    codes = unpack_codes(packed.codes, packed.bits)
    if packed.kind in TABLES:
        values = torch.tensor(TABLES[packed.kind], dtype=wide, device=codes.device)[codes.long()]
    else:
        values = codes.to(wide) - (2 ** (packed.bits - 1) if packed.kind == "symmetric" else 0)
    groups = values.unflatten(-1, (packed.scales.shape[-1], -1))
    groups = groups * _scale_values(packed, wide)[..., None]
    if packed.offsets is not None:
        groups = groups + packed.offsets.to(wide)[..., None]
    weights = groups.flatten(-2)
    if packed.factor is not None:
        weights = weights * packed.factor.to(wide)[..., None, None]
    return weights.to(dtype)

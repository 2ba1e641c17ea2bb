"""Turns GGUF's blocks into `Packed`, some rows at a time.

A block holds codes `q`, a float16 scale `d`, and for some types a float16 offset `e`. The K and IQ
types multiply those by small integers `s` and `m` for each group. Such a product is rounded to
float16, which changes the weights by under 0.1%; everything else is exact.
"""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, ReaderTensor, quants
from numpy.typing import NDArray
from torch import Tensor

from ...ops.packed_format import Kind, Packed
from ..checkpoint import Shape, Weight

# Weights in a piece: its temporaries stay in a core's cache.
PIECE = 1 << 19
_THREADS = 4

DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


class Decoded(NamedTuple):
    """Each with a row for each block."""

    codes: NDArray
    scales: NDArray
    offsets: NDArray | None = None


class Blocks:
    """The fields of some blocks, as arrays with a row for each block."""

    def __init__(self, data: NDArray, type: GGMLQuantizationType, layout: dict[str, int]) -> None:
        self._data, self._type = data, type
        self._fields = data.reshape(-1).view([(name, f"V{n}") for name, n in layout.items()])

    def __call__(self, name: str, dtype: str = "u1") -> NDArray:
        return self._fields[name].copy().view(dtype).reshape(len(self._fields), -1)

    def half(self, name: str) -> NDArray:
        return self(name, "f2").astype(np.float32)

    def bits(self, name: str, width: int, run: int) -> NDArray:
        """Fields of `width` bits: each `run` bytes give every byte's lowest, then the next."""
        data = self(name)
        if (width, run) == (1, 1):
            return np.unpackbits(data, bitorder="little").reshape(len(data), -1)
        mask = (1 << width) - 1
        planes = [((data >> shift) & mask).view(f"V{run}") for shift in range(0, 8, width)]
        return np.stack(planes, -1).view(np.uint8).reshape(len(data), -1)

    def on_grid(self, unit: NDArray, zero: float) -> NDArray:
        """The codes `q` for which the library's values are `(q - zero) * unit`."""
        values = quants.dequantize(self._data, self._type).reshape(*unit.shape, -1)
        steps = values / np.where(unit == 0, 1, unit)[..., None]
        return np.rint(steps + zero).astype(np.uint8).reshape(len(unit), -1)


@dataclass(frozen=True)
class Format:
    # The bytes of each field of a block, in order.
    layout: dict[str, int]
    decode: Callable[[Blocks], Decoded]
    kind: Kind
    bits: int
    group_size: int
    # Whether its codes index a grid, and need more bits as plain integers.
    is_widened: bool = False


FORMATS: dict[str, Format] = {}
Decoder = Callable[[Blocks], Decoded]


def _format(
    name: str, kind: Kind, bits: int, group: int, *, widened: bool = False, **layout: int
) -> Callable[[Decoder], Decoder]:
    def register(decode: Decoder) -> Decoder:
        FORMATS[name] = Format(layout, decode, kind, bits, group, widened)
        return decode

    return register


@_format("Q4_0", "symmetric", 4, 32, d=2, q=16)
@_format("IQ4_NL", "iq4", 4, 32, d=2, q=16)
def _q4_0(b: Blocks) -> Decoded:
    return Decoded(b.bits("q", 4, 16), b("d", "f2"))


@_format("Q4_1", "affine", 4, 32, d=2, e=2, q=16)
def _q4_1(b: Blocks) -> Decoded:
    return Decoded(b.bits("q", 4, 16), b("d", "f2"), b("e", "f2"))


@_format("Q5_0", "symmetric", 5, 32, d=2, high=4, q=16)
def _q5_0(b: Blocks) -> Decoded:
    return Decoded(b.bits("q", 4, 16) + b.bits("high", 1, 1) * 16, b("d", "f2"))


@_format("Q5_1", "affine", 5, 32, d=2, e=2, high=4, q=16)
def _q5_1(b: Blocks) -> Decoded:
    return _q5_0(b)._replace(offsets=b("e", "f2"))


@_format("Q8_0", "symmetric", 8, 32, d=2, q=32)
def _q8_0(b: Blocks) -> Decoded:
    return Decoded(b("q") ^ 128, b("d", "f2"))


@_format("Q2_K", "affine", 2, 16, sm=16, q=64, d=2, e=2)
def _q2_k(b: Blocks) -> Decoded:
    sm = b("sm")
    return Decoded(b.bits("q", 2, 32), b.half("d") * (sm & 15), -b.half("e") * (sm >> 4))


@_format("Q3_K", "symmetric", 3, 16, high=32, q=64, s=8, s_high=4, d=2)
def _q3_k(b: Blocks) -> Decoded:
    s = (b.bits("s", 4, 8) + b.bits("s_high", 2, 4) * 16).view(np.int8) - 32
    return Decoded(b.bits("q", 2, 32) + b.bits("high", 1, 32) * 4, b.half("d") * s)


@_format("Q4_K", "affine", 4, 32, d=2, e=2, s=4, m=4, rest=4, q=128)
def _q4_k(b: Blocks) -> Decoded:
    # The first four of `s` and `m` have 6 bits of a byte each. The bits above those, and a nibble
    # of `rest`, make the other four.
    s, m, rest = b("s"), b("m"), b("rest")
    s = np.concatenate([s & 63, (rest & 15) + (s >> 6) * 16], 1)
    m = np.concatenate([m & 63, (rest >> 4) + (m >> 6) * 16], 1)
    return Decoded(b.bits("q", 4, 32), b.half("d") * s, -b.half("e") * m)


@_format("Q5_K", "affine", 5, 32, d=2, e=2, s=4, m=4, rest=4, high=32, q=128)
def _q5_k(b: Blocks) -> Decoded:
    low = _q4_k(b)
    return low._replace(codes=low.codes + b.bits("high", 1, 32) * 16)


@_format("Q6_K", "symmetric", 6, 16, q=128, high=64, s=16, d=2)
def _q6_k(b: Blocks) -> Decoded:
    return Decoded(b.bits("q", 4, 64) + b.bits("high", 2, 32) * 16, b.half("d") * b("s", "i1"))


@_format("IQ4_XS", "iq4", 4, 32, d=2, s_high=2, s=4, q=128)
def _iq4_xs(b: Blocks) -> Decoded:
    s = (b.bits("s", 4, 1) + b.bits("s_high", 2, 1) * 16).view(np.int8) - 32
    return Decoded(b.bits("q", 4, 16), b.half("d") * s)


@_format("MXFP4", "mxfp4", 4, 32, s=1, q=16)
def _mxfp4(b: Blocks) -> Decoded:
    return Decoded(b.bits("q", 4, 16), b("s"))


@_format("NVFP4", "nvfp4", 4, 16, s=4, q=32)
def _nvfp4(b: Blocks) -> Decoded:
    # llama.cpp reads no sign, and reads E4M3's NaN as zero.
    s = b("s") & 127
    return Decoded(b.bits("q", 4, 8), s * (s != 127))


@_format("TQ2_0", "affine", 2, 128, q=64, d=2)
def _tq2_0(b: Blocks) -> Decoded:
    d = b.half("d").repeat(2, 1)
    return Decoded(b.bits("q", 2, 32), d, -d)


@_format("Q1_0", "affine", 1, 128, d=2, q=16)
def _q1_0(b: Blocks) -> Decoded:
    return Decoded(b.bits("q", 1, 1), 2 * b.half("d"), -b.half("d"))


# The types below index a grid, which the library looks up. Within a group the values are whole
# multiples of one unit, so they are codes again once they are divided by it.


def _odd(s: NDArray) -> NDArray:
    return 2 * s.astype(np.float32) + 1


def _symmetric(b: Blocks, unit: NDArray, bits: int) -> Decoded:
    return Decoded(b.on_grid(unit, 2 ** (bits - 1)), unit)


@_format("TQ1_0", "symmetric", 2, 128, widened=True, q=52, d=2)
def _tq1_0(b: Blocks) -> Decoded:
    return _symmetric(b, b.half("d").repeat(2, 1), 2)


@_format("IQ1_S", "affine", 2, 32, widened=True, d=2, q=32, s=16)
def _iq1_s(b: Blocks) -> Decoded:
    """-1, 0 or 1, plus or minus an eighth that a group shares."""
    s = b("s", "u2")
    unit = b.half("d") * _odd((s >> 12) & 7)
    return Decoded(b.on_grid(unit, 1), unit, unit * np.where(s >> 15, -9 / 8, -7 / 8))


@_format("IQ1_M", "symmetric", 5, 16, widened=True, q=48, s=8)
def _iq1_m(b: Blocks) -> Decoded:
    """1, 7 or 9 eighths, of either sign. Each word of `s` has four scales and a nibble of `d`."""
    words = b("s", "u2")
    d = ((words >> 12) << np.array([0, 4, 8, 12], np.uint16)).sum(1, np.uint16, keepdims=True)
    s = ((words[..., None] >> np.array([0, 3, 6, 9], np.uint16)) & 7).reshape(len(words), -1)
    return _symmetric(b, d.view(np.float16) * _odd(s) / 8, 5)


@_format("IQ2_XXS", "symmetric", 8, 32, widened=True, d=2, qs=64)
def _iq2_xxs(b: Blocks) -> Decoded:
    """8, 25 or 43, of either sign."""
    return _symmetric(b, b.half("d") * _odd(b("qs", "u4")[:, 1::2] >> 28) / 8, 8)


@_format("IQ2_XS", "symmetric", 8, 16, widened=True, d=2, q=64, s=8)
@_format("IQ2_S", "symmetric", 8, 16, widened=True, d=2, q=72, s=8)
def _iq2(b: Blocks) -> Decoded:
    return _symmetric(b, b.half("d") * _odd(b.bits("s", 4, 1)) / 8, 8)


@_format("IQ3_XXS", "symmetric", 6, 32, widened=True, d=2, q=64, s=32)
def _iq3_xxs(b: Blocks) -> Decoded:
    """Eight sizes up to 31, of either sign."""
    return _symmetric(b, b.half("d") * _odd(b("s", "u4") >> 28) / 2, 6)


@_format("IQ3_S", "affine", 4, 32, widened=True, d=2, q=104, s=4)
def _iq3_s(b: Blocks) -> Decoded:
    """The odd numbers from -15 to 15."""
    step = 2 * b.half("d") * _odd(b.bits("s", 4, 1))
    return Decoded(b.on_grid(step, 7.5), step, -7.5 * step)


def _stream(codes: NDArray, bits: int) -> NDArray:
    """`pack_codes` in a quarter of its time: closes the gaps in pairs, fours, and then eights."""
    data, used = codes.reshape(-1), bits
    for size in (2, 4, 8):
        if used == 4 * size:
            return data.view(np.uint8)
        lanes, half = data.view(f"u{size}"), 4 * size
        data = (lanes & ((1 << half) - 1)) | (lanes >> half << used)
        used *= 2
        if used == half:
            return data.astype(f"u{size // 2}").view(np.uint8)
    return data.view([("codes", f"V{bits}"), ("gap", f"V{8 - bits}")])["codes"].copy().view("u1")


def shape_of(tensor: ReaderTensor) -> Shape:
    return tuple(reversed(tensor.shape.tolist()))


def read(tensor: ReaderTensor) -> Weight:
    name, shape = tensor.tensor_type.name, shape_of(tensor)
    if name in DENSE:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(tensor.data).view(DENSE[name]).reshape(shape)
    form, width, rows = FORMATS[name], shape[-1], math.prod(shape[:-1])
    data = tensor.data.reshape(rows, -1)
    assert sum(form.layout.values()) == GGML_QUANT_SIZES[tensor.tensor_type][1]

    def empty(columns: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(rows, columns, dtype=dtype, device="cpu")

    codes = empty(width * form.bits // 32, torch.int32)
    scales = empty(width // form.group_size, torch.uint8 if "fp4" in form.kind else torch.float16)
    offsets = torch.empty_like(scales) if form.kind == "affine" else None
    step = max(1, PIECE // width)

    def convert(start: int) -> None:
        piece = slice(start, start + step)
        decoded = form.decode(Blocks(data[piece], tensor.tensor_type, form.layout))
        sources = _stream(decoded.codes, form.bits).view(np.int32), *decoded[1:]
        for target, source in zip((codes, scales, offsets), sources, strict=True):
            if target is not None and source is not None:
                target.numpy()[piece] = source.reshape(-1, target.shape[1])

    with ThreadPoolExecutor(min(_THREADS, torch.get_num_threads())) as pool:
        list(pool.map(convert, range(0, rows, step)))
    packed = Packed(codes, scales, offsets, form.bits, form.kind)
    return packed.map_rows(lambda part: part.view(*shape[:-1], -1))

"""The device, dtypes and modes of a call. A fusion is checked once for each such setting."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...nn import PackedWeight
from ...ops import DEVICES
from ...ops.packed_format import Kind

# A packed matrix's path in a specimen, or the end of that; its bits, kind and group size; the dtype
# of its scales; and whether it has a factor. A plain tuple, which Dynamo takes for a constant.
Format = tuple[str, int, Kind, int, torch.dtype, bool]


class Setting(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    autocast: torch.dtype | None
    gradients: bool
    # The count of tokens for the matrix-vector kernels, where each count is checked apart; else 0.
    tokens: int = 0
    formats: tuple[Format, ...] = ()
    # Constants that a specimen needs, and the module does not show: the width and dtype of RoPE's
    # tables, or which of a layer's children are meant.
    form: tuple[object, ...] = ()

    def with_form(self, *form: object) -> "Setting":
        return Setting(*self[:-1], form)  # type: ignore[call-arg,arg-type]

    def with_formats(self, matrices: dict[str, Tensor]) -> "Setting":
        """Packed matrices run other kernels than dense ones, so each mixture is checked apart."""
        formats = [_format(path, w) for path, w in matrices.items() if type(w) is PackedWeight]
        return Setting(*self[:-2], tuple(formats), self.form) if formats else self  # type: ignore[call-arg,arg-type]

    def __str__(self) -> str:
        packings = dict.fromkeys(f"{bits}-bit {kind}" for _, bits, kind, *_ in self.formats)
        parts = [
            f"{self.device} {self.dtype}",
            f"{self.weight_dtype} weights" if self.weight_dtype != self.dtype else "",
            " and ".join(packings),
            f"autocast to {self.autocast}" if self.autocast else "",
            "with gradients" if self.gradients else "",
            f"{self.tokens} token{'s' * (self.tokens > 1)}" if self.tokens else "",
        ]
        return ", ".join(filter(None, parts)).replace("torch.", "")


def _format(path: str, weight: PackedWeight) -> Format:
    packed = weight.packed
    has_factor = packed.factor is not None
    return path, packed.bits, packed.kind, packed.group_size, packed.scales.dtype, has_factor


def setting_of(x: Tensor, weight_dtype: torch.dtype) -> Setting:
    device = x.device
    autocast = None
    if torch._C._is_any_autocast_enabled() or x.is_mps:  # the former misses MPS autocast
        kind = device.type
        if kind in DEVICES and torch.is_autocast_enabled(kind):
            autocast = torch.get_autocast_dtype(kind)
    return Setting(device, x.dtype, weight_dtype, autocast, torch.is_grad_enabled(), 0)

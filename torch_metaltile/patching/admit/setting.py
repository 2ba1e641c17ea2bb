"""The device, dtypes and modes of a call. A fusion is checked once for each such setting."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import DEVICES


class Setting(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    autocast: torch.dtype | None
    gradients: bool
    # The count of tokens for the matrix-vector kernels, where each count is checked apart; else 0.
    tokens: int = 0

    def __str__(self) -> str:
        parts = [
            f"{self.device} {self.dtype}",
            f"{self.weight_dtype} weights" if self.weight_dtype != self.dtype else "",
            f"autocast to {self.autocast}" if self.autocast else "",
            "with gradients" if self.gradients else "",
            f"{self.tokens} token{'s' * (self.tokens > 1)}" if self.tokens else "",
        ]
        return ", ".join(filter(None, parts)).replace("torch.", "")


def setting_of(x: Tensor, weight_dtype: torch.dtype) -> Setting:
    device = x.device
    autocast = None
    if torch._C._is_any_autocast_enabled() or x.is_mps:  # the former misses MPS autocast
        kind = device.type
        if kind in DEVICES and torch.is_autocast_enabled(kind):
            autocast = torch.get_autocast_dtype(kind)
    return Setting(device, x.dtype, weight_dtype, autocast, torch.is_grad_enabled(), 0)

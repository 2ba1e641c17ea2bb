"""Quantised weights."""

import torch
from torch import Tensor

from .packed_format import Packed, unpack_reference

__all__ = ["unpack"]


def unpack(packed: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weights that a `Packed` stands for, computed in float32 and rounded once."""
    return unpack_reference(packed, dtype)


def dense(weight: Tensor | Packed, dtype: torch.dtype) -> Tensor:
    return unpack(weight, dtype) if isinstance(weight, Packed) else weight

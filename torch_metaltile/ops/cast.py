"""Casts between float32, float16 and bfloat16."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import elementwise
from . import as_dtype

__all__ = ["cast_f32_bf16", "cast_f32_f16", "cast_to_f32", "silu_cast_to_f32"]


def cast_to_f32(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x` in float32, exactly. The result is a new tensor even if `x` is float32."""
    return elementwise("cast_to_f32", out, x)


def cast_f32_f16(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The bits of `x.to(torch.float16)`: ties go to even, and overflow to infinity."""
    return elementwise("cast_f32_f16", out, x)


def cast_f32_bf16(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The bits of `x.to(torch.bfloat16)`: ties go to even, and overflow to infinity."""
    return elementwise("cast_f32_bf16", out, x)


def silu_cast_to_f32(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(x)` in float32, bit for bit `silu(cast_to_f32(x))`."""
    return elementwise("silu_cast_to_f32", out, x)


def cast_to_f32_reference(x: Tensor) -> Tensor:
    return as_dtype(x, torch.float32)


def cast_f32_f16_reference(x: Tensor) -> Tensor:
    return as_dtype(x, torch.float16)


def cast_f32_bf16_reference(x: Tensor) -> Tensor:
    return as_dtype(x, torch.bfloat16)


def silu_cast_to_f32_reference(x: Tensor) -> Tensor:
    return F.silu(as_dtype(x, torch.float32))

"""RMS norms, with or without the residual add before them."""

from typing import Literal

import torch
from torch import Tensor

from .._native import ops
from . import as_dtype

__all__ = ["add_rms_norm", "add_rms_norm_f16norm", "rms_norm"]

Rounding = Literal["once", "gemma", "llama"]


def refuse_shape(name: str, weight: object) -> None:
    """Torch's namesake has `normalized_shape` where ours has the weight."""
    if isinstance(weight, (tuple, list, int)):
        raise TypeError(f"{name}: it takes no normalized_shape, and normalises the last dimension")


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`n(x) * (weight + weight_offset)`, where `n(x) = x * rsqrt(mean(x^2) + eps)`.

    The mean is over the last dimension. No `weight` means ones. The result has the dtype of `x`,
    whatever the weight's, unless `out_dtype` is given. With `rounding="llama"`, `n(x)` is rounded
    to the dtype of `x` before the product.
    """
    refuse_shape("rms_norm", weight)
    return ops().rms_norm(
        x, weight, eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype
    )


def add_rms_norm(
    a: Tensor,
    b: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`(residual, normed)`: `a + b`, and its `rms_norm`.

    Model families round at different points. With `s = a + b` and `w = weight + weight_offset` in
    float32, and `R` rounding to the residual's dtype:

    | `rounding` | `normed`, before the store | Matches |
    |---|---|---|
    | `"once"` | `n(s) * w` | the most accurate |
    | `"gemma"` | `n(R(s)) * w` | Gemma, Qwen3-Next and Qwen3.5 (offset 1); `torch.nn.RMSNorm` |
    | `"llama"` | `R(n(R(s))) * w` | Llama, Mistral, Qwen2, Qwen3 |
    """
    return ops().add_rms_norm(
        a, b, weight, eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype
    )


def add_rms_norm_f16norm(
    a: Tensor, b: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm` of float32 inputs, with a float32 residual and `normed` in float16.

    `normed` is bit for bit `cast_f32_f16(add_rms_norm(a, b, weight, eps)[1])`.
    """
    return ops().add_rms_norm_f16norm(a, b, weight, eps)


def rms_norm_reference(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    y = as_dtype(x, torch.float32)
    y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + eps)
    if rounding == "llama":
        y = y.to(x.dtype)
    if weight is None:
        y = y * (1 + weight_offset) if weight_offset else y
    elif rounding == "llama" and not weight_offset and out_dtype in (None, x.dtype):
        y = weight * y
    else:
        wide = as_dtype(weight, torch.float32)
        y = y * (wide + weight_offset if weight_offset else wide)
    return as_dtype(y, out_dtype or x.dtype)


def add_rms_norm_reference(
    a: Tensor,
    b: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(a.dtype, b.dtype)
    total = as_dtype(a, torch.float32) + b if rounding == "once" else a + b
    normed = rms_norm_reference(
        total,
        weight,
        eps,
        weight_offset=weight_offset,
        rounding=rounding,
        out_dtype=out_dtype or dtype,
    )
    return total.to(dtype), normed


def add_rms_norm_f16norm_reference(
    a: Tensor, b: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    return add_rms_norm_reference(a, b, weight, eps, out_dtype=torch.float16)


def with_sum_rounded(
    a: Tensor, b: Tensor, rounding: Rounding = "once", **_: object
) -> dict[str, Tensor]:
    """The `a` and `b` with which the float64 reference rounds their sum as the op does."""
    return {} if rounding == "once" else {"a": a + b, "b": torch.zeros_like(b)}

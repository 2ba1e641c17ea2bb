"""Layer norms, with adaLN's modulation after them and a gated residual add before them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import ops
from . import as_dtype
from .norm import refuse_shape

__all__ = ["add_layer_norm", "layer_norm"]


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(n(x) * weight + bias) * (1 + scale) + shift`, where `n` standardises the last dimension.

    `n(x) = (x - mean(x)) * rsqrt(variance(x) + eps)`, and is accurate however large the mean is
    beside the spread. `scale` and `shift` broadcast over any dimensions but the last: for `x` of
    `[B, T, C]` they are usually `[B, 1, C]`, `[C]` or `[B, T, C]`. The result has the dtype of `x`,
    whatever the others', unless `out_dtype` is given.
    """
    refuse_shape("layer_norm", weight)
    return ops().layer_norm(x, weight, bias, eps, scale=scale, shift=shift, out_dtype=out_dtype)


def add_layer_norm(
    a: Tensor,
    b: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`(residual, normed)`: `a + gate * b`, and its `layer_norm`.

    `gate` broadcasts as `scale` does. The norm is of the residual as it is returned, after
    rounding.
    """
    return ops().add_layer_norm(
        a, b, weight, bias, eps, scale=scale, shift=shift, gate=gate, out_dtype=out_dtype
    )


def _scaled(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _modulated(y: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    return _scaled(y, None if scale is None else 1 + as_dtype(scale, y.dtype), shift)


def _standardised(x: Tensor, eps: float) -> Tensor:
    x = as_dtype(x, torch.float32)
    x = x - x.mean(-1, keepdim=True)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _residual(a: Tensor, b: Tensor, gate: Tensor | None) -> Tensor:
    dtype = torch.promote_types(a.dtype, b.dtype)
    dtype = dtype if gate is None else torch.promote_types(dtype, gate.dtype)
    return _scaled(as_dtype(b, torch.float32), gate, a).to(dtype)


def layer_norm_reference(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    y = _modulated(_scaled(_standardised(x, eps), weight, bias), scale, shift)
    return as_dtype(y, out_dtype or x.dtype)


def add_layer_norm_reference(
    a: Tensor,
    b: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    residual = _residual(a, b, gate)
    return residual, layer_norm_reference(
        residual, weight, bias, eps, scale=scale, shift=shift, out_dtype=out_dtype
    )


def layer_norm_eager(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    y = _modulated(F.layer_norm(x, x.shape[-1:], weight, bias, eps), scale, shift)
    return as_dtype(y, out_dtype)


def add_layer_norm_eager(
    a: Tensor,
    b: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    residual = _scaled(b, gate, a)
    return residual, layer_norm_eager(
        residual, weight, bias, eps, scale=scale, shift=shift, out_dtype=out_dtype
    )


def layer_norm_terms(x: Tensor, eps: float = 1e-5, **others: Tensor | None) -> Tensor:
    """The sizes of what is summed. The mean is a term too, of about the size of the spread."""
    size = {name: t.abs() for name, t in others.items() if isinstance(t, Tensor)}
    y = _scaled(_standardised(x, eps).abs() + 1, size.get("weight"), size.get("bias"))
    return _modulated(y, size.get("scale"), size.get("shift"))


def add_layer_norm_terms(
    a: Tensor, b: Tensor, eps: float = 1e-5, **others: Tensor | None
) -> tuple[Tensor, Tensor]:
    residual = _residual(a, b, others.get("gate"))
    return residual, layer_norm_terms(residual, eps, **others)


def with_residual_rounded(
    a: Tensor, b: Tensor, gate: Tensor | None = None, **_: object
) -> dict[str, Tensor]:
    """The `a` and `b` with which the float64 reference rounds the residual as the op does."""
    return {"a": _residual(a, b, gate), "b": torch.zeros_like(b)}

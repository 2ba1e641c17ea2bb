"""Rotary position embeddings."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._native import ops
from . import as_dtype
from .norm import Rounding, rms_norm_reference

__all__ = ["qk_norm_rope", "rope", "rope_angles"]


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`(q, k)`, each `x * cos + rotate_half(x) * sin` rounded once.

    `q` and `k` are `[B, heads, T, D]`, of one dtype, and may have different numbers of heads. `cos`
    and `sin` are `[B or 1, T, R]`, as transformers builds them. Channel `i` pairs with `i + R/2`,
    and channels from `R` on pass through. A result is contiguous if its input is, and otherwise
    is stored as `[B, T, heads, D]`, like the transposed view of a projection.
    """
    return ops().rope(q, k, cos, sin)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of each head, rounded to the result's dtype, and then `rope`."""
    return ops().qk_norm_rope(
        q, k, q_weight, k_weight, cos, sin, eps, weight_offset=weight_offset, rounding=rounding
    )


def rope_angles(
    positions: Tensor,
    inv_freq: Tensor,
    scale: float = 1.0,
    *,
    out_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """`(cos, sin)` for `rope`, as transformers' rotary embedding modules compute them.

    An angle is `position * inv_freq`, with both factors and the product rounded to float32. Each
    result holds `scale` times the function of the angles, once in each half.
    """
    return ops().rope_angles(positions, inv_freq, scale, out_dtype=out_dtype)


def rope_angles_reference(
    positions: Tensor,
    inv_freq: Tensor,
    scale: float = 1.0,
    *,
    out_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    angles = positions.float()[..., None] * inv_freq.float()
    angles = torch.cat((angles, angles), -1).to(torch.promote_types(inv_freq.dtype, angles.dtype))
    return as_dtype(angles.cos() * scale, out_dtype), as_dtype(angles.sin() * scale, out_dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, turn: Callable[[Tensor], Tensor]) -> Tensor:
    width = cos.shape[-1]
    first, second = x[..., : width // 2], x[..., width // 2 : width]
    y = x[..., :width] * cos[:, None] + torch.cat((turn(second), first), -1) * sin[:, None]
    return y if width == x.shape[-1] else torch.cat((y, x[..., width:]), -1)


def rope_reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotated(q, cos, sin, torch.neg), _rotated(k, cos, sin, torch.neg)


def rope_terms(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return [_rotated(x.abs(), cos.abs(), sin.abs(), torch.abs) for x in (q, k)]


def _after_norms(then: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    def both(
        q: Tensor,
        k: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        cos: Tensor,
        sin: Tensor,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        rounding: Rounding = "once",
    ) -> Sequence[Tensor]:
        dtype = torch.promote_types(q.dtype, cos.dtype)
        q = rms_norm_reference(
            q, q_weight, eps, out_dtype=dtype, weight_offset=weight_offset, rounding=rounding
        )
        return then(
            q,
            rms_norm_reference(
                k, k_weight, eps, out_dtype=dtype, weight_offset=weight_offset, rounding=rounding
            ),
            cos,
            sin,
        )

    return both


qk_norm_rope_reference = _after_norms(rope_reference)
qk_norm_rope_terms = _after_norms(rope_terms)

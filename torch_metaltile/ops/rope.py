"""Rotary position embeddings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import ops
from . import as_dtype
from .norm import Rounding, rms_norm_reference

__all__ = ["qk_norm_rope", "rope", "rope_angles"]


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    half_tables: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`(q, k)`, each `x * cos + rotate_half(x) * sin` rounded once.

    `q` and `k` are `[B, heads, T, D]`, of one dtype, and may have different numbers of heads. `cos`
    and `sin` are `[B or 1, T, R]`, as transformers builds them, or `[T, R]`. Channel `i` pairs with
    `i + R/2` or, if `interleaved`, channel `2i` with `2i + 1`. Channels from `R` on pass through.
    With `half_tables`, `cos` and `sin` have `R/2` columns, one for each pair.

    A result has the promoted dtype of `q` and `cos`, unless `out_dtype` is given. It is contiguous
    if its input is, and otherwise is stored as `[B, T, heads, D]`, like the transposed view of a
    projection.
    """
    return ops().rope(
        q, k, cos, sin, interleaved=interleaved, half_tables=half_tables, out_dtype=out_dtype
    )


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    interleaved: bool = False,
    half_tables: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of each head, rounded to the promoted dtype of `q` and `cos`, and then `rope`.

    The weights may both be `None`, which means ones. With `interleaved`, a 16-bit weight is first
    copied to float32.
    """
    return ops().qk_norm_rope(
        q,
        k,
        q_weight,
        k_weight,
        cos,
        sin,
        eps,
        weight_offset=weight_offset,
        rounding=rounding,
        interleaved=interleaved,
        half_tables=half_tables,
        out_dtype=out_dtype,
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


def _rotated(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    turn: Callable[[Tensor], Tensor],
    interleaved: bool = False,
    half_tables: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    def joined(first: Tensor, second: Tensor) -> Tensor:
        if interleaved:
            return torch.stack((first, second), -1).flatten(-2)
        return torch.cat((first, second), -1)

    if half_tables:
        cos, sin = joined(cos, cos), joined(sin, sin)
    width = cos.shape[-1]
    first, second = x[..., : width // 2], x[..., width // 2 : width]
    if interleaved:
        first, second = x[..., 0:width:2], x[..., 1:width:2]
    y = x[..., :width] * cos.unsqueeze(-3) + joined(turn(second), first) * sin.unsqueeze(-3)
    return as_dtype(y if width == x.shape[-1] else torch.cat((y, x[..., width:]), -1), out_dtype)


def rope_reference(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **forms: Any
) -> tuple[Tensor, Tensor]:
    return _rotated(q, cos, sin, torch.neg, **forms), _rotated(k, cos, sin, torch.neg, **forms)


def rope_terms(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **forms: Any) -> list[Tensor]:
    return [_rotated(x.abs(), cos.abs(), sin.abs(), torch.abs, **forms) for x in (q, k)]


def _after_norms(then: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    def both(
        q: Tensor,
        k: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        rounding: Rounding = "once",
        **forms: Any,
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
            **forms,
        )

    return both


qk_norm_rope_reference = _after_norms(rope_reference)
qk_norm_rope_terms = _after_norms(rope_terms)

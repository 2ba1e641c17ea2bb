"""Attention, and exclusive self-attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import ops
from ..tuning.choices import tuned_route
from .xsa import repeated, xsa_project_reference

__all__ = ["attention", "xsa"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
) -> Tensor:
    """Torch's `scaled_dot_product_attention` on `[B, heads, T, D]`, in memory linear in `T`.

    It is grouped-query when `k` and `v` have fewer heads. The mask is boolean or additive, and
    broadcasts; it may be given along with `is_causal`. A fully masked row is zero.

    `route` is `"fused"` (our kernel, for head sizes up to 256 in steps of 8), `"torch"`, or
    `"auto"`: once tuned, the faster on this device among those whose memory stays linear.
    """
    route = tuned_route(route, q, k, v, attn_mask, is_causal)
    return ops().attention(q, k, v, attn_mask, is_causal=is_causal, scale=scale, route=route)


def xsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-6,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
) -> Tensor:
    """Exclusive self-attention: `xsa_project(attention(q, k, v), v, eps)`.

    On the fused route it is one launch when no gradient is needed.
    """
    route = tuned_route(route, q, k, v, None, is_causal)
    return ops().xsa(q, k, v, eps, is_causal=is_causal, scale=scale, route=route)


def attention_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
) -> Tensor:
    scores = q @ repeated(k, q).mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if attn_mask is None:
        return scores.softmax(-1) @ repeated(v, q)
    scores = (
        scores + attn_mask if attn_mask.is_floating_point() else scores.where(attn_mask, -math.inf)
    )
    unattended = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(unattended, 0).softmax(-1).masked_fill(unattended, 0)
    return weights.to(v.dtype) @ repeated(v, q)


def attention_eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=grouped
    )


def xsa_reference(q: Tensor, k: Tensor, v: Tensor, eps: float = 1e-6, **options: Any) -> Tensor:
    return xsa_project_reference(attention_reference(q, k, v, **options), v, eps)


def xsa_eager(q: Tensor, k: Tensor, v: Tensor, eps: float = 1e-6, **options: Any) -> Tensor:
    return xsa_project_reference(attention_eager(q, k, v, **options), v, eps)

"""Attention, and exclusive self-attention."""

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import ops
from ..tuning.choices import is_causal_bias, preferred_route, tuned_route
from .xsa import repeated, xsa_project_reference

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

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
    broadcasts; it may be given along with `is_causal`. It may also be torch's `causal_upper_left`
    or `causal_lower_right`. A fully masked row is zero.

    `route` is `"fused"` (our kernel, for head sizes up to 256), `"torch"`, or
    `"auto"`: once tuned, the faster on this device among those whose memory stays linear.
    """
    if is_causal_bias(attn_mask):
        mask = _mask_for_reversed_queries(attn_mask, q, k, is_causal)
        if mask is None:
            return attention(q, k, v, is_causal=True, scale=scale, route=route)
        return attention(q.flip(2), k, v, mask, scale=scale, route=route).flip(2)
    route = tuned_route(route, q, k, v, attn_mask, is_causal)
    return ops().attention(q, k, v, attn_mask, is_causal=is_causal, scale=scale, route=route)


def auto_takes_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool
) -> bool:
    """Whether `"auto"` prefers our kernel to torch's attention, for its speed or its memory."""
    if is_causal_bias(mask):
        mask = _mask_for_reversed_queries(mask, q, k, is_causal)
        is_causal = mask is None
    return preferred_route(q, k, v, mask, is_causal) != "torch"


def _mask_for_reversed_queries(
    bias: "CausalBias", q: Tensor, k: Tensor, is_causal: bool
) -> Tensor | None:
    """A causal bias as a mask for the queries in reverse order; None if `is_causal` says the same.

    Counted from the last, query i sees key j if i + j < keys. So each row of the mask is the one
    before it, shifted by one, and all are views of one vector.
    """
    if is_causal:
        raise RuntimeError("attention: is_causal must be False if attn_mask is a causal bias")
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    if queries == keys or bias.variant.name == "UPPER_LEFT":
        return None
    if (q.shape[2:3], k.shape[2:3]) != ((queries,), (keys,)):
        raise RuntimeError(
            f"attention: attn_mask is for {queries} queries and {keys} keys, "
            f"but q has shape {tuple(q.shape)} and k {tuple(k.shape)}"
        )
    seen = torch.arange(queries + keys, device=q.device) < keys
    return seen.as_strided((queries, keys), (1, 1))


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
    if is_causal_bias(attn_mask):
        mask = _mask_for_reversed_queries(attn_mask, q, k, is_causal)
        attn_mask, is_causal = (None, True) if mask is None else (mask.flip(0), False)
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
    # On MPS, torch's attention has reused the `scale` of an earlier call.
    if scale is not None and q.is_mps:
        q, scale = q * (scale * math.sqrt(q.shape[-1])), None
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=grouped
    )


def xsa_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-6,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
) -> Tensor:
    y = attention_reference(q, k, v, is_causal=is_causal, scale=scale)
    return xsa_project_reference(y, v, eps)


def xsa_eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-6,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
) -> Tensor:
    return xsa_project_reference(attention_eager(q, k, v, is_causal=is_causal, scale=scale), v, eps)
